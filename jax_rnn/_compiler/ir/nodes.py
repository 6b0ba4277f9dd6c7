"""The nodes: each is a vector for one row and one step. None knows how many rows there are."""

import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from typing import Literal, NamedTuple, Self, TypeAlias

import numpy as np

from jax_rnn._compiler.ir.shared import Matrix, Shared

Reduction: TypeAlias = Literal["sum", "max", "min"]


@dataclasses.dataclass(frozen=True)
class Input:
    """An operand of the loop."""

    kind: str  # "carry", "inputs" or "fixed", or in a backward sweep "saved" or "d_" and a result.
    number: int


@dataclasses.dataclass(frozen=True)
class Number:
    """One number."""

    text: str  # As numbers, -0.0 would equal 0.0, and NaN nothing.

    @classmethod
    def of(cls, value: float) -> Self:
        """The operation that gives this number."""
        return cls(repr(float(value)))

    @property
    def value(self) -> float:
        """The number."""
        return float(self.text)


@dataclasses.dataclass(frozen=True)
class Vector:
    """A vector that all rows and steps share."""

    value: Shared


@dataclasses.dataclass(frozen=True)
class Map:
    """One of `OPERATIONS`, column by column."""

    name: str
    integers: tuple[int, ...] = ()  # An exponent, or numbers of bits.


@dataclasses.dataclass(frozen=True)
class Join:
    """Its inputs, end to end."""


@dataclasses.dataclass(frozen=True)
class Permute:
    """Any of its input's columns, in any order and any number of times."""

    packed: bytes  # So that it can be compared.

    @classmethod
    def of(cls, columns: np.ndarray) -> Self:
        """The operation that takes these columns."""
        return cls(columns.astype(np.int32).tobytes())

    @property
    def columns(self) -> np.ndarray:
        """The input's column for each of its own."""
        return np.frombuffer(self.packed, np.int32)


@dataclasses.dataclass(frozen=True)
class Reduce:
    """Cuts its input into as many equal parts as it has columns, and reduces each."""

    kind: Reduction


@dataclasses.dataclass(frozen=True)
class Fold:
    """Cuts its input into parts as wide as itself, and reduces across them."""

    kind: Reduction


@dataclasses.dataclass(frozen=True)
class Product:
    """Multiplies each of its input's parts by its block of the matrix."""

    matrix: Matrix
    precision: Hashable


@dataclasses.dataclass(frozen=True)
class Sum:
    """A total: its input, added up over all rows and steps."""


@dataclasses.dataclass(frozen=True)
class Outer:
    """A total: the outer product of each pair of its two inputs' parts."""

    blocks: int
    precision: Hashable


Total: TypeAlias = Sum | Outer  # No node reads one.
Op: TypeAlias = (
    Input | Number | Vector | Map | Join | Permute | Reduce | Fold | Product | Sum | Outer
)


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """An operation on its inputs, and the type of the result."""

    op: Op
    inputs: tuple["Ref", ...]
    width: int
    dtype: np.dtype

    @property
    def whole(self) -> "Ref":
        """All of its columns."""
        return Ref(self, 0, self.width)


class Ref(NamedTuple):
    """Consecutive columns of a node. A `Map` or a `Join` may also read one column repeated."""

    node: Node
    start: int
    width: int
    repeated: bool = False

    @property
    def stop(self) -> int:
        """The end of the node's columns that it reads."""
        return self.start + (1 if self.repeated else self.width)

    @property
    def dtype(self) -> np.dtype:
        """The node's type."""
        return self.node.dtype

    def part(self, start: int, width: int) -> "Ref":
        """Some of its own columns."""
        return self._replace(start=self.start + (0 if self.repeated else start), width=width)


def parts_of(refs: Sequence[Ref], start: int, stop: int) -> list[Ref]:
    """Those columns of the references laid end to end."""
    parts, first = [], 0
    for ref in refs:
        low, high = max(start, first), min(stop, first + ref.width)
        if low < high:
            parts.append(ref.part(low - first, high - low))
        first += ref.width
    return parts


class Graph:
    """Makes nodes, and never the same one twice."""

    def __init__(self) -> None:
        self._nodes: dict[Hashable, Node] = {}

    def add(self, op: Op, inputs: Iterable[Ref], width: int, dtype: np.dtype) -> Node:
        """The node of an operation on these inputs."""
        key = op, tuple(inputs), width, np.dtype(dtype)
        if key not in self._nodes:
            self._nodes[key] = self._new(Node(*key))
        return self._nodes[key]

    def _new(self, node: Node) -> Node:
        return node

    def map(self, name: str, *inputs: Ref) -> Ref:
        """An operation whose result has the type of its inputs."""
        return self.add(Map(name), inputs, inputs[0].width, inputs[0].dtype).whole

    def join(self, refs: Sequence[Ref]) -> Ref:
        """The references end to end, which copies them unless they already lie so."""
        merged: list[Ref] = []
        for ref in refs:
            if merged and _continues(merged[-1], ref):
                merged[-1] = merged[-1]._replace(width=merged[-1].width + ref.width)
            else:
                merged.append(ref)
        if len(merged) == 1 and not merged[0].repeated:
            return merged[0]
        return self.add(Join(), merged, sum(ref.width for ref in merged), refs[0].dtype).whole

    def product(self, vector: Ref, product: Product, dtype: np.dtype) -> Ref:
        """The product of a vector with a matrix."""
        return self.add(
            product, [vector], product.matrix.blocks * product.matrix.columns, dtype
        ).whole


def _continues(first: Ref, second: Ref) -> bool:
    is_plain = not first.repeated and not second.repeated
    return is_plain and first.node is second.node and first.stop == second.start
