"""Where a Flax cell's arrays have the batch axes, which Flax lets it put anywhere.

A size does not tell, since another axis may have it too. So the cell is traced for another batch.
"""

import dataclasses
from collections.abc import Callable
from typing import Self, TypeAlias

import jax
import jax.numpy as jnp

from jax_rnn._base.types import PyTree, Shape, StepFn, TreeDef

# For each leaf, its shape for the other batch, or None if the cell did not show that.
Shapes: TypeAlias = list[Shape | None]


@dataclasses.dataclass(frozen=True)
class BatchAxes:
    """The batch axes of a tree's leaves. Where nothing is known, they can only come first."""

    batch_shape: Shape
    other_shapes: Shapes | None = None

    def places(self, tree: PyTree) -> list[int | None]:
        """The axis at which each leaf's batch axes start, if it has them."""
        return [self._place(*shapes) for shapes in self._shapes(tree)]

    def come_first(self, tree: PyTree) -> bool:
        """Whether every leaf starts with the batch axes."""
        return all(place == 0 for place in self.places(tree))

    def merged(self, tree: PyTree) -> list[Shape]:
        """The shapes of the leaves that grow with the batch, but have no axes for it alone."""
        return [
            shape
            for shape, other in self._shapes(tree)
            if other not in (None, shape) and self._place(shape, other) is None
        ]

    def rows_of(self, tree: PyTree, like: PyTree) -> PyTree:
        """`tree` with the batch axes first, and None for the leaves that lack them in `like`."""
        structure: TreeDef = jax.tree.structure(like)
        return structure.unflatten(
            None if leaf is None or place is None else self.moved(leaf, place, 0)
            for leaf, place in zip(structure.flatten_up_to(tree), self.places(like), strict=True)
        )

    def with_rows(self, rows: PyTree, whole: PyTree) -> PyTree:
        """Inverts `rows_of`. The leaves without batch axes are those of `whole`."""
        structure: TreeDef
        leaves, structure = jax.tree.flatten(whole)
        triples = zip(structure.flatten_up_to(rows), leaves, self.places(whole), strict=True)
        return structure.unflatten(
            leaf if place is None else self.moved(row, 0, place) for row, leaf, place in triples
        )

    def moved(self, leaf: jax.Array, source: int, destination: int) -> jax.Array:
        """Moves the batch axes from one place to another."""
        if source == destination:
            return leaf
        count = len(self.batch_shape)
        return jnp.moveaxis(leaf, *(range(a, a + count) for a in (source, destination)))

    def _shapes(self, tree: PyTree) -> list[tuple[Shape, Shape | None]]:
        shapes = _shapes_of(tree)
        return list(zip(shapes, self.other_shapes or [None] * len(shapes), strict=True))

    def _place(self, shape: Shape, other: Shape | None) -> int | None:
        batch, count = self.batch_shape, len(self.batch_shape)
        if other is None:
            return 0 if shape[:count] == batch else None
        for axis in range(len(shape) - count + 1):
            if (shape[axis:][:count], other[axis:][:count]) == (batch, _another(batch)):
                return axis
        return None

    @classmethod
    def traced(
        cls,
        batch_shape: Shape,
        carry: PyTree,
        x: jax.ShapeDtypeStruct,
        initialize: Callable[[Shape], PyTree],
        step: StepFn,
    ) -> tuple[Self, Self]:
        """Those of a cell's carry and of its output. The two functions must change no state."""
        count, other_batch = len(batch_shape), _another(batch_shape)
        other_x = jax.ShapeDtypeStruct(other_batch + x.shape[count:], x.dtype)
        structure: TreeDef
        leaves, structure = jax.tree.flatten(carry)
        first, second = (
            _shapes_of(_types_if_any(lambda a: initialize(a.shape), each)) for each in (x, other_x)
        )
        if not len(first) == len(second) == len(leaves):
            first = second = [()] * len(leaves)
        shown: Shapes = [
            b if a == leaf.shape else None for leaf, a, b in zip(leaves, first, second, strict=True)
        ]
        options = [_options(a.shape, b, batch_shape) for a, b in zip(leaves, shown, strict=True)]
        for attempt in range(max(map(len, options), default=1)):
            shapes = [each[min(attempt, len(each) - 1)] for each in options]
            types = map(jax.ShapeDtypeStruct, shapes, (leaf.dtype for leaf in leaves))
            match _types_if_any(step, structure.unflatten(types), other_x):
                case (new, y) if _shapes_of(new) == shapes:
                    return cls(batch_shape, [*shapes]), cls(batch_shape, [*_shapes_of(y)])
        # The cell is tied to this batch, so a leaf that did not grow may have it all the same.
        grown = [b if b != leaf.shape else None for leaf, b in zip(leaves, shown, strict=True)]
        return cls(batch_shape, grown), cls(batch_shape)


def _options(shape: Shape, shown: Shape | None, batch_shape: Shape) -> list[Shape]:
    """The shapes that a leaf may have for the other batch, for the step to choose from."""
    if shown is not None and shown != shape:
        return [shown]
    count = len(batch_shape)
    grown = [
        shape[:axis] + _another(batch_shape) + shape[axis + count :]
        for axis in range(len(shape))
        if shape[axis:][:count] == batch_shape
    ]
    return (grown or [shape]) if shown is None else [shape, *grown]


def _another(batch_shape: Shape) -> Shape:
    """Multiples, so that what splits this batch into groups or over devices splits that one too."""
    return tuple(size * n if size != 0 else n for n, size in enumerate(batch_shape, 2))


def _shapes_of(tree: PyTree) -> list[Shape]:
    return [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]


def _types_if_any(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    try:
        return jax.eval_shape(function, *arguments)
    except Exception:  # A cell that holds an array for this batch may raise anything for another.
        return None
