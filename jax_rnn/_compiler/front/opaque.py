"""The rule for operations that the IR does not have, but that are known to treat rows alike.

They are bound again as they are, so only their batch axes need to be understood.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_rnn._base.types import Shape
from jax_rnn._compiler.emitter import Unsupported
from jax_rnn._compiler.front.equations import Equation
from jax_rnn._compiler.front.rows import (
    Axes,
    Builder,
    MixesRows,
    Rows,
    Value,
    total_in_shape,
    with_ones,
)
from jax_rnn._compiler.ir import nodes as ir
from jax_rnn._compiler.ir.shared import Shared
from jax_rnn._engine.rows_apart import AXIS_RULES

# No parameter of these holds a size of the batch.
NAMES = frozenset(
    """bessel_i0e bessel_i1e cholesky conv_general_dilated cumlogsumexp digamma eigh igamma igammac
    lu lu_pivots_to_permutation nextafter polygamma qr reduce_window_max
    reduce_window_min reduce_window_sum reduce_xor regularized_incomplete_beta
    select_and_scatter_add sort svd top_k triangular_solve zeta""".split()  # noqa: SIM905
)


def apply(builder: Builder, equation: Equation, values: Sequence[Value]) -> list[Value]:
    """At least one operand has rows."""
    if _is_gradient_of_a_kernel(equation, values):
        return [_sum_over_rows(builder, equation, values)]
    move = functools.partial(AXIS_RULES[equation.name], equation.eqn)
    places = {
        tuple(move(number, axis) for axis in value.axes)
        for number, value in enumerate(values)
        if isinstance(value, Rows)
    }
    found = places.pop()
    axes = tuple(axis for axis in found if axis is not None)
    if places or len(axes) < len(found):
        raise MixesRows

    def lined_up(number: int, value: Value) -> Value:
        if isinstance(value, Rows):
            return value
        sources = {move(number, axis): axis for axis in range(len(value.shape))}
        if value.is_timed and not axes:
            return builder.as_rows(value, ())
        if axes and set(axes) <= set(sources):
            return builder.as_rows(value, tuple(sources[axis] for axis in axes))
        if value.is_total or value.is_timed:
            raise Unsupported("takes a value that all rows share, and that changes between steps")
        return value

    operands = [lined_up(number, value) for number, value in enumerate(values)]
    return [_result(builder, equation, operands, n, axes) for n in range(len(equation.outputs))]


def _result(
    builder: Builder, equation: Equation, operands: Sequence[Value], number: int, axes: Axes
) -> Rows:
    shared = tuple(value for value in operands if isinstance(value, Shared))
    views = [value.columns for value in operands if isinstance(value, Rows)]
    shapes = [value.columns.shape if isinstance(value, Rows) else None for value in operands]

    def of_one_row(*arrays: jax.Array) -> jax.Array:
        weights, vectors = iter(arrays[: len(shared)]), iter(arrays[len(shared) :])
        arguments = [next(weights) if s is None else next(vectors).reshape(s) for s in shapes]
        return equation.run_anywhere(*arguments)[number].ravel()

    aval = equation.outputs[number].aval
    shape, op = with_ones(aval.shape, axes), ir.Opaque(equation.name, of_one_row, shared)
    node = builder.extra(op, views, math.prod(shape), aval.dtype)
    return Rows(builder.view(node, shape), axes, aval.dtype)


def _is_gradient_of_a_kernel(equation: Equation, values: Sequence[Value]) -> bool:
    """Whether it is a convolution that has the rows for the features which it adds up."""
    if equation.name != "conv_general_dilated" or equation.params["feature_group_count"] > 1:
        return False
    pairs = zip(values, equation.params["dimension_numbers"], strict=False)
    return all(value.axes == (spec[1],) for value, spec in pairs if isinstance(value, Rows))


def _sum_over_rows(builder: Builder, equation: Equation, values: Sequence[Value]) -> Shared:
    axes = [spec[1] for spec in equation.params["dimension_numbers"][:2]]
    views = [builder.as_rows(v, (axis,)).columns for v, axis in zip(values, axes, strict=True)]
    shapes: tuple[Shape, ...] = tuple(v.squeeze(a).shape for v, a in zip(views, axes, strict=True))

    def of_all_rows(*arrays: jax.Array) -> jax.Array:
        arguments = [jnp.moveaxis(array, 0, axis) for array, axis in zip(arrays, axes, strict=True)]
        return equation.run_anywhere(*arguments)[0].ravel()

    aval, op = equation.outputs[0].aval, ir.OpaqueSum(equation.name, of_all_rows, shapes)
    return total_in_shape(builder.extra(op, views, aval.size, aval.dtype), aval.shape)
