"""A step as the kernel sees it: planes, and the rounds in which they cross between threads.

A plane is some columns of a node. ffi/cuda/kernel/planes.cuh says which thread holds which. Nothing
here depends on the size of the team.
"""

import collections
import dataclasses
import functools
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from jax_rnn._backends.cuda.formats import Format
from jax_rnn._compiler.ir import nodes as ir
from jax_rnn._compiler.ir.nodes import Ref
from jax_rnn._compiler.ir.order import in_order
from jax_rnn._compiler.ir.shared import Matrix


class Computed(NamedTuple):
    """Each thread does it alone."""

    expression: str  # With a field for each input's name. `r` and `j` say which element.


class Loaded(NamedTuple):
    """From an array that XLA has made."""

    ref: Ref


class Carried(NamedTuple):
    """From the last step."""

    ref: Ref


@dataclasses.dataclass(frozen=True, eq=False)
class Product:
    """One block of a matrix, which multiplies some planes laid end to end."""

    matrix: Matrix
    block: int
    format: Format


class Multiplied(NamedTuple):
    """Columns of a product, from `start`."""

    product: Product
    start: int


class AcrossBlocks(NamedTuple):
    """Reduces what each block of the team has reduced."""

    kind: ir.Reduction


@dataclasses.dataclass(frozen=True, eq=False)
class LookedUp:
    """Each column reduces some of the columns of its inputs, laid end to end."""

    kind: ir.Reduction
    columns: np.ndarray  # [how many, the plane's width]


Crossing: TypeAlias = Multiplied | AcrossBlocks | LookedUp
OriginT = TypeVar("OriginT")


@dataclasses.dataclass(eq=False)
class Plane:
    """Some columns for a tile of rows, and where they come from."""

    origin: Computed | Loaded | Carried | Crossing
    inputs: tuple["Plane", ...]
    width: int
    dtype: np.dtype
    level: int = dataclasses.field(init=False)  # How many rounds must come before it.

    def __post_init__(self) -> None:
        latest = max((plane.level for plane in self.inputs), default=0)
        self.level = latest + isinstance(self.origin, Crossing)


def of_origin(planes: Iterable[Plane], kind: type[OriginT]) -> dict[Plane, OriginT]:
    """Those that have this kind of origin, with it."""
    return {plane: plane.origin for plane in planes if isinstance(plane.origin, kind)}


class Round(NamedTuple):
    """All that crosses between threads at one time, so that it shares the waits."""

    first: list[Plane]  # What is computed since the last round, for this one's sake.
    meanwhile: list[Plane]  # What else can be, while the inputs travel.
    results: list[Plane]

    @property
    def products(self) -> dict[Product, list[Plane]]:
        """The results of each."""
        products = collections.defaultdict(list)
        for plane, origin in of_origin(self.results, Multiplied).items():
            products[origin.product].append(plane)
        return products


class Store(NamedTuple):
    """A plane that leaves the loop at each step."""

    plane: Plane
    written: Ref  # The array.
    start: int  # In it.


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """All that the kernel does for one step."""

    carry: dict[Plane, Plane]  # Each that is `Carried`, and its next value.
    stores: list[Store]

    @functools.cached_property
    def planes(self) -> list[Plane]:
        """Each after its inputs."""
        results = [*self.carry, *self.carry.values(), *(store.plane for store in self.stores)]
        return in_order(results, lambda plane: plane.inputs)

    @functools.cached_property
    def rounds(self) -> list[Round]:
        """In order."""
        rounds = []
        for level in range(max(plane.level for plane in self.planes)):
            results = [p for p in self._at(level + 1) if isinstance(p.origin, Crossing)]
            needed = set(in_order(results, lambda plane: plane.inputs))
            computed = of_origin(self._at(level), Computed)
            first = [plane for plane in computed if plane in needed]
            rounds.append(Round(first, [p for p in computed if p not in needed], results))
        return rounds

    @property
    def last(self) -> list[Plane]:
        """What is computed after the last round."""
        return list(of_origin(self._at(len(self.rounds)), Computed))

    @property
    def products(self) -> list[Product]:
        """Those of all rounds."""
        return [product for each in self.rounds for product in each.products]

    def _at(self, level: int) -> list[Plane]:
        return [plane for plane in self.planes if plane.level == level]
