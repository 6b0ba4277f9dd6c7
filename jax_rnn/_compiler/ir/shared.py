"""Values that all rows share. XLA computes them, before the loop or after it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_rnn._base.types import Shape
from jax_rnn._compiler.ir.order import in_order


@dataclasses.dataclass(frozen=True, eq=False)
class Shared:
    """An array that is a function of the weights, or of totals over all rows and steps."""

    shape: Shape
    dtype: np.dtype
    function: Callable[..., Any] | None = None  # Of `inputs`.
    inputs: tuple["Shared", ...] = ()
    leaf: Hashable = None  # Without a function: a weight's number, or the node of a total.
    # What the front knows of it.
    uniform: frozenset[int] = frozenset()  # Axes along which it repeats.
    literal: float | None = None  # If it holds one number everywhere.
    compact: "Shared | None" = None  # What it is a broadcast of.
    transposed: "Shared | None" = None  # The matrix whose transpose it is.
    is_total: bool = False
    is_timed: bool = False  # Whether it differs between steps, and so cannot stay shared.

    def is_uniform(self, axis: int) -> bool:
        """Whether one slice along the axis stands for all."""
        return self.shape[axis] == 1 or axis in self.uniform

    def derive(self, function: Callable[[jax.Array], jax.Array], shape: Shape) -> "Shared":
        """A function of it."""
        return Shared(shape, self.dtype, function, (self,), is_total=self.is_total)

    @functools.cached_property
    def distinct(self) -> "Shared":
        """Its values as a vector, without the repeats."""
        if self.compact is not None:
            return self.compact.distinct
        sizes = [1 if self.is_uniform(axis) else size for axis, size in enumerate(self.shape)]
        corner = tuple(map(slice, sizes))
        return self.derive(lambda array: jnp.ravel(array[corner]), (math.prod(sizes),))


def as_total(node: Any) -> Shared:
    """The value of a node that adds up over rows and steps."""
    return Shared((node.width,), node.dtype, leaf=node, is_total=True)


def leaves_of(values: Iterable[Shared]) -> list[Any]:
    """The weights or the totals that the values are functions of."""
    parts = in_order(values, lambda value: value.inputs)
    return list(dict.fromkeys(part.leaf for part in parts if part.function is None))


def with_leaves(values: Sequence[Shared], new: Mapping[Any, Shared]) -> tuple[Shared, ...]:
    """The same functions, of other values in place of the leaves that `new` has."""
    rebuilt: dict[Shared, Shared] = {}
    for value in in_order(values, lambda value: value.inputs):
        if value.function is None:
            rebuilt[value] = new.get(value.leaf, value)
        else:
            inputs = tuple(rebuilt[each] for each in value.inputs)
            rebuilt[value] = Shared(value.shape, value.dtype, value.function, inputs)
    return tuple(rebuilt[value] for value in values)


def evaluator(read_leaf: Callable[[Any], jax.Array]) -> Callable[[Shared], jax.Array]:
    """Returns a function that computes shared values, each once."""
    known: dict[Shared, jax.Array] = {}

    def evaluate(result: Shared) -> jax.Array:
        for value in in_order([result], lambda each: () if each in known else each.inputs):
            if value in known:
                continue
            if value.function is None:
                known[value] = read_leaf(value.leaf)
            else:
                known[value] = value.function(*(known[each] for each in value.inputs))
        return known[result]

    return evaluate


@dataclasses.dataclass(frozen=True)
class Matrix:
    """The weights of a product: `blocks` matrices of `depth` by `columns`."""

    value: Shared  # Its elements are `[blocks, depth, columns]`, in any shape.
    blocks: int
    depth: int
    columns: int
    is_transposed: bool  # Then they are `[blocks, columns, depth]`, which spares XLA a copy.

    @functools.cached_property
    def upright(self) -> Shared:
        """As `[blocks, depth, columns]`."""
        shape = blocks, depth, columns = self.blocks, self.depth, self.columns
        if self.is_transposed:
            return self.value.derive(lambda a: a.reshape(blocks, columns, depth).mT, shape)
        return self.value.derive(lambda array: array.reshape(shape), shape)

    def part(self, depths: range, columns: range) -> Self:
        """A rectangle of a matrix of one block."""
        sizes, cuts = (self.depth, self.columns), (depths, columns)
        if tuple(map(len, cuts)) == sizes:
            return self
        if self.is_transposed:
            sizes, cuts = sizes[::-1], cuts[::-1]
        where = tuple(slice(cut.start, cut.stop) for cut in cuts)
        value = self.value.derive(lambda a: a.reshape(sizes)[where], tuple(map(len, cuts)))
        return dataclasses.replace(self, value=value, depth=len(depths), columns=len(columns))


def joined_matrix(matrices: Sequence[Matrix], *, side_by_side: bool) -> Matrix:
    """Matrices of one block, side by side or each on top of the next."""
    depth, columns = matrices[0].depth, matrices[0].columns
    if side_by_side:
        columns = sum(matrix.columns for matrix in matrices)
    else:
        depth = sum(matrix.depth for matrix in matrices)

    def join(*blocks: jax.Array) -> jax.Array:
        return jnp.concatenate(blocks, 2 if side_by_side else 1)

    parts = tuple(matrix.upright for matrix in matrices)
    return Matrix(
        Shared((1, depth, columns), parts[0].dtype, join, parts), 1, depth, columns, False
    )
