"""Values that all rows share. XLA computes them, before the loop or after it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_rnn._base.types import Shape

T = TypeVar("T")


@dataclasses.dataclass(eq=False)
class Shared:
    """An array that is a function of the weights, or of totals over all rows and steps."""

    shape: Shape
    dtype: np.dtype
    function: Callable[..., Any] | None = None  # Of `inputs`. Without one, `leaf` names the value.
    inputs: Sequence["Shared"] = ()
    leaf: Hashable = None
    uniform: frozenset[int] = frozenset()  # Axes along which it is known to repeat.
    literal: float | None = None  # If it is known to hold one number everywhere.
    compact: "Shared | None" = None  # What it is a broadcast of.
    transposed: "Shared | None" = None  # The matrix whose transpose it is.
    is_total: bool = False
    is_timed: bool = False  # Whether it differs between steps, and so cannot stay shared.

    def is_uniform(self, axis: int) -> bool:
        """Whether one slice along the axis stands for all."""
        return self.shape[axis] == 1 or axis in self.uniform

    def derive(self, function: Callable[[jax.Array], jax.Array], shape: Shape) -> "Shared":
        """A function of it."""
        return Shared(shape, self.dtype, function, [self], is_total=self.is_total)

    @functools.cached_property
    def distinct(self) -> "Shared":
        """Its values as a vector, without the repeats."""
        size = math.prod(n for axis, n in enumerate(self.shape) if not self.is_uniform(axis))
        if self.compact is not None:
            return self.compact.distinct
        first = tuple(
            slice(1 if self.is_uniform(axis) else None) for axis in range(len(self.shape))
        )
        return self.derive(lambda array: jnp.ravel(array[first]), (size,))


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


def in_order(results: Iterable[T], inputs_of: Callable[[T], Sequence[T]]) -> list[T]:
    """All that the results need, each after its inputs. It does not recurse: chains can be long."""
    seen: set[T] = set()
    order: list[T] = []
    stack = [(item, False) for item in reversed(list(results))]
    while stack:
        item, is_ready = stack.pop()
        if is_ready:
            order.append(item)
        elif item not in seen:
            seen.add(item)
            stack.append((item, True))
            stack += [(each, False) for each in reversed(inputs_of(item))]
    return order


@dataclasses.dataclass(frozen=True)
class Matrix:
    """The weights of a product: `blocks` matrices of `depth` by `columns`."""

    value: Shared  # Its elements are `[blocks, depth, columns]`, in any shape.
    blocks: int
    depth: int
    columns: int
    is_transposed: bool  # Then they are `[blocks, columns, depth]`, which spares XLA a copy.
    precision: Hashable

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
        if self.is_transposed:
            sizes, cuts = sizes[::-1], cuts[::-1]
        where = tuple(slice(cut.start, cut.stop) for cut in cuts)
        value = self.value.derive(lambda a: a.reshape(sizes)[where], tuple(map(len, cuts)))
        return dataclasses.replace(self, value=value, depth=len(depths), columns=len(columns))
