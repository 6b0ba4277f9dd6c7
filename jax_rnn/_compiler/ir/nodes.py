"""The nodes: each is a vector for one row and one step. None knows how many rows there are."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import numpy as np

from jax_rnn._base.types import Shape
from jax_rnn._compiler.ir.shared import Matrix, Shared

Reduction: TypeAlias = Literal["sum", "max", "min"]


@dataclasses.dataclass(frozen=True)
class Input:
    """An operand of the loop."""

    kind: str  # "carry", "inputs" or "fixed", or in a backward sweep "saved" or "d_" and a result.
    number: int


@dataclasses.dataclass(frozen=True)
class Number:
    """One number. An integer is one that a float64 holds exactly."""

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
    """One of `OPERATIONS`, column by column. On integers it wraps, divides and shifts as XLA."""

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


# An emitter is given the rest only if it lists them in `Target.extras`.


@dataclasses.dataclass(frozen=True)
class ArgReduce:
    """Cuts its floats as `Reduce` does, and finds in each part the first NaN, or else extreme."""

    kind: Literal["max", "min"]


@dataclasses.dataclass(frozen=True)
class Largest:
    """The places that `lax.top_k` gives within each `length` of its floats."""

    length: int


@dataclasses.dataclass(frozen=True)
class RunningSum:
    """The cumulative sums within each `length` of its floats."""

    length: int
    reverse: bool


@dataclasses.dataclass(frozen=True)
class ProductOfParts:
    """Multiplies each of its input's parts by the same matrix of one block."""

    matrix: Matrix
    precision: Hashable


@dataclasses.dataclass(frozen=True)
class OuterOfParts:
    """A total: the sum of the outer products of each pair of its two inputs' parts."""

    parts: int
    precision: Hashable


# The next four cut an array into *entries* of `size` columns. Their first input is int32 indices.


@dataclasses.dataclass(frozen=True)
class Take:
    """Its second input's entry for each index. One that is out of range takes the nearest."""

    size: int


@dataclasses.dataclass(frozen=True)
class Lookup:
    """The same, from a vector that all rows share."""

    size: int
    table: Shared


@dataclasses.dataclass(frozen=True)
class Put:
    """Its third input, with the second's entries written at the indices that are in range."""

    size: int
    adds: bool  # Whether they are added to what is there.


@dataclasses.dataclass(frozen=True)
class SumByIndex:
    """A total: its second input's entries, each added at its index if that is in range."""

    size: int


@dataclasses.dataclass(frozen=True)
class PackedProduct:
    """The product with a matrix that `jax_rnn.pack` laid out, which is read where it lies."""

    place: Any  # A `PackedPlace`: where the matrix is in these two.
    matrices: Shared
    vectors: Shared


@dataclasses.dataclass(frozen=True)
class Opaque:
    """An operation of JAX's that treats rows alike, and that only XLA can run."""

    name: str
    function: Callable[..., Any]  # From `shared` and from one row's vectors, to a vector.
    shared: tuple[Shared, ...]


@dataclasses.dataclass(frozen=True)
class OpaqueSum:
    """A total that only XLA can form, such as the gradient of a convolution's kernel."""

    name: str
    function: Callable[..., Any]  # From `[rows, *shape]` arrays, to a vector.
    shapes: tuple[Shape, ...]


Total: TypeAlias = Sum | Outer | OuterOfParts | SumByIndex | OpaqueSum  # No node reads one.
# A gradient saves the results of these, and never repeats them.
Costly: TypeAlias = Product | ProductOfParts | PackedProduct | Opaque
ByIndex: TypeAlias = Take | Lookup | Put
AlongRow: TypeAlias = Reduce | Fold | ArgReduce | Largest | RunningSum
Op: TypeAlias = Input | Number | Vector | Map | Join | Permute | AlongRow | ByIndex | Costly | Total


def shared_values(op: Op) -> tuple[Shared, ...]:
    """What an operation reads beside its inputs."""
    match op:
        case Vector(value) | Lookup(_, value):
            return (value,)
        case Product(matrix) | ProductOfParts(matrix):
            return (matrix.upright,)
        case PackedProduct(_, matrices, vectors):
            return matrices, vectors
        case Opaque(shared=shared):
            return shared
    return ()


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
