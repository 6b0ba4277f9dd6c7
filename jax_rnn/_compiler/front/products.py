"""The rule for `dot_general`: a product with weights, a weight's gradient, or one within a row."""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_rnn._base.types import Shape
from jax_rnn._compiler.emitter import Unsupported
from jax_rnn._compiler.front.equations import Equation
from jax_rnn._compiler.front.rows import Axes, Builder, MixesRows, Rows, Value, total_in_shape
from jax_rnn._compiler.ir import nodes as ir
from jax_rnn._compiler.ir import strides
from jax_rnn._compiler.ir.nodes import Ref
from jax_rnn._compiler.ir.shared import Matrix, Shared

# A matrix that serves several vectors of a row is held once for each, and so is its gradient,
# unless the emitter has products of parts.
_MOST_COPIED_WEIGHTS = 2**20
_SHORT_RUN = 16  # An outer product is not laid out in runs of fewer columns, if it can help it.


class _Side(NamedTuple):
    """An operand's axes, by what the product does with them."""

    batch: Axes
    free: Axes
    summed: Axes
    shape: Shape  # Of its view, if it has rows.

    def sizes(self, axes: Axes) -> Shape:
        return tuple(self.shape[axis] for axis in axes)


def dot_general(builder: Builder, equation: Equation, *values: Value) -> Value:
    """At least one operand has rows."""
    _check_types(equation)
    summed, batch = (tuple(map(tuple, pair)) for pair in equation.params["dimension_numbers"])
    side = 0 if isinstance(values[0], Rows) else 1  # Of the operand that surely has rows.
    rows, other = values[side], values[1 - side]
    assert isinstance(rows, Rows)
    paired = dict(zip(batch[side] + summed[side], batch[1 - side] + summed[1 - side], strict=True))
    is_per_row = set(rows.axes) <= set(batch[side]) and (rows.axes or isinstance(other, Rows))
    is_total = rows.axes and set(rows.axes) <= set(summed[side])
    if is_per_row or is_total:
        other = builder.as_rows(other, tuple(paired[axis] for axis in rows.axes))
    elif isinstance(other, Rows) or other.is_total or set(rows.axes) & set(paired):
        raise MixesRows
    elif other.is_timed:
        raise Unsupported("multiplies by a matrix that changes from step to step")

    operands = (rows, other) if side == 0 else (other, rows)
    sides = []
    for index, value in enumerate(operands):
        builder.check((1,), value.dtype)
        shape = value.columns.shape if isinstance(value, Rows) else value.shape
        free = tuple(a for a in range(len(shape)) if a not in batch[index] + summed[index])
        sides.append(_Side(batch[index], free, summed[index], shape))
    if isinstance(other, Shared):
        of_rows, of_weights = sides[side], sides[1 - side]
        return _times_weights(builder, equation, rows, other, of_rows, of_weights, side == 0)
    pair = [value for value in operands if isinstance(value, Rows)]
    if is_total:
        return _outer(builder, equation, pair, sides)
    return _within_a_row(builder, equation, pair, sides)


def packed_product(builder: Builder, equation: Equation, v: Value, *weights: Value) -> Rows:
    """A product with weights that `pack` has laid out."""
    fixed = [each for each in weights if isinstance(each, Shared) and not each.is_timed]
    if len(fixed) < len(weights):
        raise Unsupported("multiplies by packed weights that change between steps")
    if isinstance(v, Shared):  # XLA has worked on it, as on an embedding.
        v = builder.as_rows(v, tuple(range(len(builder.batch_shape))))
    *leading, _ = v.columns.shape
    if len(leading) in v.axes:
        raise MixesRows
    op = ir.PackedProduct(equation.params["static"], *fixed)
    vectors = v.columns.reshape(math.prod(leading), -1)
    nodes = [builder.extra(op, [vector], op.place.columns, v.dtype) for vector in vectors]
    columns = np.stack([builder.graph.columns(node.whole) for node in nodes])
    return v._replace(columns=columns.reshape(*leading, -1))


def _check_types(equation: Equation) -> None:
    """Emitters multiply floats as they are. XLA would first cast them to a narrower result."""
    *factors, result = (var.aval.dtype for var in (*equation.inputs, *equation.outputs))
    for dtype in (*factors, result):
        if not jnp.issubdtype(dtype, jnp.floating):
            raise Unsupported(f"is a product in {dtype}")
    if any(dtype != result and dtype.itemsize >= result.itemsize for dtype in factors):
        raise Unsupported(f"rounds its factors to {result}")


def _check_copies(repeats: int, size: int) -> None:
    if repeats > 1 and repeats * size > _MOST_COPIED_WEIGHTS:
        raise Unsupported(f"multiplies {repeats} vectors of a row by so large a matrix")


def _times_weights(
    builder: Builder,
    equation: Equation,
    rows: Rows,
    weights: Shared,
    side: _Side,
    of_weights: _Side,
    is_left: bool,
) -> Rows:
    graph, dtype = builder.graph, equation.outputs[0].aval.dtype
    shape = side.sizes(side.batch + side.free) + of_weights.sizes(of_weights.free)
    builder.check(shape, dtype)
    repeats, precision = math.prod(side.sizes(side.free)), equation.params["precision"]
    vector = graph.gather(rows.columns.transpose(side.batch + side.free + side.summed))
    if repeats > 1 and not side.batch and builder.has(ir.ProductOfParts):
        of_parts = ir.ProductOfParts(_matrix(weights, of_weights, 1), precision)
        result = graph.add(of_parts, [vector], math.prod(shape), dtype).whole
    else:
        product = ir.Product(_matrix(weights, of_weights, repeats), precision)
        result = graph.product(vector, product, dtype)
    columns = graph.columns(result)

    batch, free = len(side.batch), len(side.free)
    order = list(range(len(shape)))
    if not is_left:
        order = order[:batch] + order[batch + free :] + order[batch : batch + free]
    axes = tuple(order.index(batch + side.free.index(axis)) for axis in rows.axes)
    return Rows(columns.reshape(shape).transpose(order), axes, dtype)


def _matrix(weights: Shared, side: _Side, repeats: int) -> Matrix:
    """Each block serves `repeats` vectors of a row."""
    blocks, depth, columns = (
        math.prod(side.sizes(a)) for a in (side.batch, side.summed, side.free)
    )
    _check_copies(repeats, blocks * depth * columns)
    if weights.transposed is not None and not side.batch:
        free, summed = (tuple(1 - axis for axis in axes) for axes in (side.free, side.summed))
        weights, side = weights.transposed, _Side((), free, summed, side.shape[::-1])
    order, in_place = side.batch + side.summed + side.free, tuple(range(len(side.shape)))
    is_transposed = order != in_place and side.batch + side.free + side.summed == in_place
    if order != in_place and not is_transposed:
        weights = weights.derive(lambda array: jnp.transpose(array, order), side.sizes(order))
    if repeats > 1:
        shape = (blocks, repeats, depth * columns)
        weights = weights.derive(lambda a: jnp.broadcast_to(a.reshape(blocks, 1, -1), shape), shape)
    return Matrix(weights, blocks * repeats, depth, columns, is_transposed)


def _outer(builder: Builder, equation: Equation, pair: list[Rows], sides: list[_Side]) -> Shared:
    """A sum over the rows: the gradient of a matrix."""
    aval, (left, right) = equation.outputs[0].aval, sides
    blocks, repeats = math.prod(left.sizes(left.batch)), math.prod(left.sizes(left.summed))
    outer: ir.Op = ir.Outer(blocks * repeats, equation.params["precision"])
    if repeats > 1 and not left.batch and builder.has(ir.OuterOfParts):
        outer, repeats = ir.OuterOfParts(repeats, equation.params["precision"]), 1
    _check_copies(repeats, math.prod(aval.shape))
    refs = [
        builder.graph.gather(rows.columns.transpose(side.batch + side.summed + side.free))
        for rows, side in zip(pair, sides, strict=True)
    ]

    def total(refs: list[Ref], shape: Shape) -> Shared:
        node = builder.graph.add(outer, refs, repeats * math.prod(shape), aval.dtype)
        parts = total_in_shape(node, (blocks, repeats, -1))
        return parts.derive(lambda a: (a.sum(1) if repeats > 1 else a).reshape(shape), shape)

    result = total(refs, aval.shape)
    if not left.batch and len(left.free) == len(right.free) == 1:  # JAX often transposes it next.
        return dataclasses.replace(result, transposed=total(refs[::-1], aval.shape[::-1]))
    return result


def _within_a_row(
    builder: Builder, equation: Equation, pair: list[Rows], sides: list[_Side]
) -> Rows:
    """A product of two of a row's own arrays, as a sum of elementwise products."""
    dtype, (left, right) = equation.outputs[0].aval.dtype, sides
    if any(rows.dtype != dtype for rows in pair):
        raise Unsupported("multiplies a row's own arrays in one type, and adds in another")
    a, b = (
        r.columns.transpose(s.batch + s.free + s.summed) for r, s in zip(pair, sides, strict=True)
    )
    batch, outer = len(left.batch), len(left.batch + left.free + right.free)
    a = np.expand_dims(a, tuple(range(batch + len(left.free), outer)))
    b = np.expand_dims(b, tuple(range(batch, batch + len(left.free))))
    # The terms are formed in the order in which the larger array lies, so that it needs no copy.
    larger = max(a, b, key=np.size)
    summed_first = [*range(batch), *range(outer, a.ndim), *range(batch, outer)]
    order = min(
        range(a.ndim), summed_first, key=lambda o: strides.count_breaks(larger.transpose(o))
    )
    is_outer_product = math.prod(left.sizes(left.summed)) == 1
    if is_outer_product and math.prod(right.sizes(right.free)) < min(
        _SHORT_RUN, math.prod(left.sizes(left.free))
    ):
        middle = batch + len(left.free)  # JAX mostly transposes such a one next.
        order = [*range(batch), *range(middle, a.ndim), *range(batch, middle)]
    terms = builder.map(ir.Map("mul"), [a.transpose(order), b.transpose(order)], dtype)
    terms = terms.transpose(np.argsort(order))
    columns = builder.reduce("sum", terms, tuple(range(outer, terms.ndim)), dtype)
    return Rows(columns, tuple(left.batch.index(axis) for axis in pair[0].axes), dtype)
