"""Arrays whose batch axes have been followed, and the operations that rules build on them."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np

from jax_rnn._base.types import Shape
from jax_rnn._compiler.emitter import MOST_COLUMNS, Target, Unsupported
from jax_rnn._compiler.front.columns import NumberedGraph
from jax_rnn._compiler.ir import nodes as ir
from jax_rnn._compiler.ir import strides
from jax_rnn._compiler.ir.nodes import Node, Ref, parts_of
from jax_rnn._compiler.ir.operations import is_integer
from jax_rnn._compiler.ir.shared import Shared, as_total

_MOST_PIECES = 8  # An elementwise operation on a view of more pieces gathers them first.
_NEUTRAL = {"add": 0, "mul": 1}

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


class NotForThisEmitter(Unsupported):
    """An operation that another emitter may have."""

    def __init__(self) -> None:
        super().__init__("is not one of the kernel's operations", by_this_emitter=True)


def with_ones(shape: Shape, axes: Axes) -> Shape:
    """The shape of an array's view."""
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def common_axes(values: Sequence[Value]) -> Axes:
    """Where the batch axes are in values that must agree on that."""
    places = {value.axes for value in values if isinstance(value, Rows)}
    if len(places) > 1:
        raise MixesRows
    return places.pop()


class Builder:
    """Adds nodes to a graph for operations on views.

    Args:
        batch_shape: The sizes of the batch axes, none of which is 1.
        target: The emitter's.
        lift: Turns a value that was taken for shared into rows along some axes, or raises.
    """

    def __init__(
        self,
        batch_shape: Shape,
        target: Target,
        lift: Callable[[Shared, Axes], Rows] | None = None,
    ) -> None:
        self.graph, self.batch_shape = NumberedGraph(), batch_shape
        self._target, self._lift = target, lift

    def check(self, shape: Shape, dtype: np.dtype) -> None:
        """Raises unless a view may have this shape and type."""
        if not self._target.accepts(dtype):
            is_real = jnp.issubdtype(dtype, jnp.floating) or is_integer(dtype)
            raise Unsupported(f"works in {dtype}", by_this_emitter=is_real)
        if not 0 < math.prod(shape) <= MOST_COLUMNS:
            raise Unsupported(f"has {math.prod(shape)} values a row, not 1 to {MOST_COLUMNS}")

    def has(self, kind: type) -> bool:
        """Whether the emitter has this among the kinds of node that it need not."""
        return kind in self._target.extras

    def extra(self, op: ir.Op, views: Sequence[np.ndarray], width: int, dtype: np.dtype) -> Node:
        """A node of such a kind, on views."""
        if not self.has(type(op)):
            raise NotForThisEmitter
        self.check((1 if isinstance(op, ir.Total) else width,), dtype)
        return self.graph.add(op, map(self.graph.gather, views), width, dtype)

    def view(self, node: Node, shape: Shape) -> np.ndarray:
        """All of a node's columns."""
        return self.graph.columns(node.whole).reshape(shape)

    def constant(self, values: np.ndarray) -> np.ndarray:
        """The view of an array that is known now."""
        shared = Shared((values.size,), values.dtype, lambda: jnp.asarray(values.ravel()))
        is_number = values.size == 1 and values.itemsize < 8  # A wider integer may not be a float.
        op = ir.Number.of(values.item()) if is_number else ir.Vector(shared)
        return self.view(self.graph.add(op, [], values.size, values.dtype), values.shape)

    def input(self, op: ir.Input, shape: Shape, dtype: np.dtype, axes: Axes) -> Rows:
        """An operand of the step."""
        shape = with_ones(shape, axes)
        self.check(shape, dtype)
        node = self.graph.add(op, [], math.prod(shape), dtype)
        return Rows(self.graph.columns(node.whole).reshape(shape), axes, node.dtype)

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
            if (
                self._lift is None
                or tuple(value.shape[a] for a in spans_rows if a < len(value.shape))
                != self.batch_shape
            ):
                raise Unsupported("takes a value that is neither shared nor one for each row")
            return self._lift(value, axes)
        shape = with_ones(value.shape, spans_rows)
        self.check(shape, value.dtype)
        if value.literal is not None:
            node = self.graph.add(ir.Number.of(value.literal), [], 1, value.dtype)
        else:
            node = self.graph.add(
                ir.Vector(value.distinct), [], value.distinct.shape[0], value.dtype
            )
        distinct = [1 if value.is_uniform(axis) else size for axis, size in enumerate(shape)]
        columns = np.broadcast_to(self.graph.columns(node.whole).reshape(distinct), shape)
        return Rows(columns, axes, node.dtype)

    def map(self, op: ir.Map, views: Sequence[np.ndarray], dtype: np.dtype) -> np.ndarray:
        """An elementwise operation on views that broadcast: one node for each of their pieces."""
        if op.name not in self._target.operations:
            raise NotForThisEmitter
        views = np.broadcast_arrays(*views)
        self.check(views[0].shape, dtype)
        operands = [self.graph.runs(v, _MOST_PIECES) or [self.graph.gather(v)] for v in views]
        cuts = {0}.union(*(itertools.accumulate(ref.width for ref in refs) for refs in operands))
        results = []
        for start, stop in itertools.pairwise(sorted(cuts)):
            pieces = [parts_of(refs, start, stop)[0] for refs in operands]
            results.append(self.graph.columns(self._map_piece(op, pieces, dtype)))
        return np.concatenate(results).reshape(views[0].shape)

    def _map_piece(self, op: ir.Map, refs: list[Ref], dtype: np.dtype) -> Ref:
        # The gradient of a slice is padded with zeros. Adding those here keeps the result a view.
        if op.name in _NEUTRAL:
            for ref, other in itertools.permutations(refs):
                if isinstance(ref.node.op, ir.Number) and ref.node.op.value == _NEUTRAL[op.name]:
                    return other
        width, repeated = refs[0].width, all(ref.repeated for ref in refs)
        if repeated or width == 1:
            refs = [Ref(ref.node, ref.start, 1) for ref in refs]
        node = self.graph.add(op, refs, refs[0].width, dtype)
        return Ref(node, 0, width, repeated and width > 1)

    def reduce(
        self, kind: ir.Reduction, view: np.ndarray, over: Axes, dtype: np.dtype
    ) -> np.ndarray:
        """Reduces a view over some of its axes, in whichever order needs less copying."""
        kept = [axis for axis in range(view.ndim) if axis not in over]
        shape = tuple(view.shape[axis] for axis in kept)
        if math.prod(shape) == view.size:
            return view.reshape(shape)
        orders: dict[ir.Op, np.ndarray] = {
            ir.Reduce(kind): view.transpose([*kept, *over]),
            ir.Fold(kind): view.transpose([*over, *kept]),
        }
        op = min(orders, key=lambda each: strides.count_breaks(orders[each]))
        node = self.graph.add(op, [self.graph.gather(orders[op])], math.prod(shape), dtype)
        return self.graph.columns(node.whole).reshape(shape)


def total_in_shape(node: Node, shape: Shape) -> Shared:
    """The value of a node that adds up over rows and steps."""
    return as_total(node).derive(lambda array: jnp.reshape(array, shape), shape)
