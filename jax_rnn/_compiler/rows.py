"""Follows the batch axes through a step's equations, and turns those into a graph for one row."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np

from jax_rnn._base.types import Shape
from jax_rnn._compiler.emitter import Unsupported
from jax_rnn._compiler.equations import Equation
from jax_rnn._compiler.graph import MOST_COLUMNS, Graph, Node, Op, Ref
from jax_rnn._compiler.shared import Shared

_MOST_PIECES = 8  # An elementwise operation on a view of more pieces gathers them first.

Axes: TypeAlias = tuple[int, ...]


class Rows(NamedTuple):
    """An array that differs from row to row."""

    columns: np.ndarray  # A view of the array's rank, whose batch axes have size 1.
    axes: Axes  # Where the batch axes are, in their order.
    dtype: np.dtype


Value: TypeAlias = Rows | Shared


class MixesRows(Unsupported):
    """An operation whose result for one row depends on another."""

    def __init__(self) -> None:
        super().__init__("mixes the rows of the batch")


def with_ones(shape: Shape, axes: Axes) -> Shape:
    """The shape of an array's view."""
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


class Builder:
    """The operations that rules are made of.

    Args:
        batch_shape: The sizes of the batch axes, none of which is 1.
        accepts: Whether the emitter has a type.
        lift: Turns a value that was taken for shared into rows along some axes, or raises.
    """

    def __init__(
        self,
        batch_shape: Shape,
        accepts: Callable[[np.dtype], bool],
        lift: Callable[[Shared, Axes], Rows] | None = None,
    ) -> None:
        self.graph, self.batch_shape = Graph(), batch_shape
        self._accepts, self._lift = accepts, lift

    def check(self, shape: Shape, dtype: np.dtype) -> None:
        """Raises unless a view may have this shape and type."""
        if not self._accepts(dtype):
            raise Unsupported(f"works in {dtype}")
        if not 0 < math.prod(shape) <= MOST_COLUMNS:
            raise Unsupported(f"has {math.prod(shape)} values a row, not 1 to {MOST_COLUMNS}")

    def input(self, place: object, shape: Shape, dtype: np.dtype, axes: Axes) -> Rows:
        """An operand of the step."""
        self.check(shape := with_ones(shape, axes), dtype)
        return self.view(self.graph.add("input", [], math.prod(shape), dtype, place), shape, axes)

    def view(self, node: Node, shape: Shape, axes: Axes) -> Rows:
        """A whole node, in a shape."""
        return Rows(self.graph.columns(node.whole).reshape(shape), axes, node.dtype)

    def common_axes(self, values: Sequence[Value]) -> Axes:
        """Where the batch axes are in values that must agree on that."""
        found = {value.axes for value in values if isinstance(value, Rows)}
        if len(found) > 1:
            raise MixesRows
        return found.pop()

    def as_rows(self, value: Value, axes: Axes) -> Rows:
        """Lines a value up with rows that have their batch on these axes."""
        if isinstance(value, Rows):
            if value.axes != axes:
                raise MixesRows
            return value
        if value.is_total:
            raise MixesRows
        spans_rows = axes if value.shape else ()
        if value.is_timed or not all(map(value.is_uniform, spans_rows)):
            if self._lift is None or tuple(value.shape[a] for a in spans_rows) != self.batch_shape:
                raise Unsupported("takes a value that is neither shared nor one for each row")
            return self._lift(value, axes)
        self.check(shape := with_ones(value.shape, spans_rows), value.dtype)
        if value.literal is not None:
            key = np.float64(value.literal).tobytes()
            node = self.graph.add("literal", [], 1, value.dtype, value.literal, key)
        else:
            node = self.graph.add(
                "shared", [], value.distinct.shape[0], value.dtype, value.distinct
            )
        distinct = [1 if value.is_uniform(axis) else size for axis, size in enumerate(shape)]
        columns = np.broadcast_to(self.graph.columns(node.whole).reshape(distinct), shape)
        return Rows(columns, axes, node.dtype)

    def map(self, equation: Equation, views: Sequence[np.ndarray], dtype: np.dtype) -> np.ndarray:
        """An elementwise operation on views that broadcast, one for each of their pieces."""
        views = np.broadcast_arrays(*views)
        self.check(views[0].shape, dtype)
        runs = [self.graph.runs(view, _MOST_PIECES) for view in views]
        pieces = [own or [self.graph.gather(view)] for own, view in zip(runs, views, strict=True)]
        starts = [list(itertools.accumulate((r.width for r in own), initial=0)) for own in pieces]
        results = []
        for start, end in itertools.pairwise(sorted(set().union(*starts))):
            refs = []
            for own, firsts in zip(pieces, starts, strict=True):
                index = np.searchsorted(firsts, start, side="right") - 1
                refs.append(own[index].part(start - firsts[index], end - start))
            results.append(self.graph.columns(self._map_piece(equation, refs, dtype)))
        return np.concatenate(results).reshape(views[0].shape)

    def _map_piece(self, equation: Equation, refs: list[Ref], dtype: np.dtype) -> Ref:
        # The gradient of a slice is padded with zeros, which then cost nothing to add.
        neutral = {"add": 0, "add_any": 0, "mul": 1}.get(equation.name)
        for one, other in itertools.permutations(refs) if neutral is not None else ():
            if one.node.op == "literal" and one.node.detail == neutral:
                return other
        width, repeated = refs[0].width, all(ref.repeated for ref in refs)
        if repeated or width == 1:
            refs = [Ref(ref.node, ref.start, 1) for ref in refs]
        key = equation.name, repr(equation.params)
        node = self.graph.add("map", refs, refs[0].width, dtype, equation, key)
        return Ref(node, 0, width, repeated and width > 1)

    def reduce(self, kind: str, view: np.ndarray, over: Axes, dtype: np.dtype) -> np.ndarray:
        """Reduces a view over some of its axes."""
        kept = [axis for axis in range(view.ndim) if axis not in over]
        shape = tuple(view.shape[axis] for axis in kept)
        if math.prod(shape) == view.size:
            return view.reshape(shape)
        ways: dict[Op, np.ndarray] = {
            "reduce": view.transpose([*kept, *over]),
            "fold": view.transpose([*over, *kept]),
        }
        op = min(ways, key=lambda way: self.graph.breaks(ways[way]))
        node = self.graph.add(op, [self.graph.gather(ways[op])], math.prod(shape), dtype, kind)
        return self.graph.columns(node.whole).reshape(shape)

    def total(self, node: Node, shape: Shape) -> Shared:
        """The value of a node that adds up over rows and steps."""
        return Shared((node.width,), node.dtype, leaf=node, is_total=True).derive(
            lambda array: jnp.reshape(array, shape), shape
        )
