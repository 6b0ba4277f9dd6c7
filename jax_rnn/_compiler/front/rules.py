"""Translates one of JAX's equations at a time, following the batch axes through it."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_rnn._compiler.emitter import Unsupported
from jax_rnn._compiler.front import (
    convolutions,
    equations,
    indexing,
    indices,
    lookups,
    opaque,
    packed,
    products,
    reductions,
    shared_rules,
    understood,
)
from jax_rnn._compiler.front.equations import Equation, Var
from jax_rnn._compiler.front.layouts import LAYOUTS
from jax_rnn._compiler.front.rows import Builder, Rows, Value, common_axes
from jax_rnn._compiler.ir import nodes as ir
from jax_rnn._compiler.ir.operations import is_integer
from jax_rnn._compiler.ir.shared import Shared


def run(
    builder: Builder, steps: Sequence[Equation], known: Mapping[Var, Value], results: Sequence[Var]
) -> list[Value]:
    """Applies each equation in turn."""
    values = dict(known)

    def read(var: Var) -> Value:
        if var not in values:
            values[var] = shared_rules.constant(var)
        return values[var]

    for equation in steps:
        outputs = apply(builder, equation, list(map(read, equation.inputs)))
        values.update(zip(equation.outputs, outputs, strict=True))
    return list(map(read, results))


def apply(builder: Builder, equation: Equation, values: Sequence[Value]) -> Sequence[Value]:
    """The equation's results. A refusal names the equation and its line."""
    if equations.is_call_with_rule(equation.eqn):
        return _call(builder, equations.function_of(equation.eqn), values, equation.source)
    try:
        return _apply(builder, equation, values)
    except Unsupported as error:
        raise error.about(equation.describe()) from None


def _call(builder: Builder, closed: Any, values: Sequence[Value], source: Any) -> list[Value]:
    arguments = list(map(Var, closed.in_avals))
    inner, outputs = equations.flatten(closed, arguments, keep_rules=False, source=source)
    return run(builder, inner, dict(zip(arguments, values, strict=True)), outputs)


def _apply(builder: Builder, equation: Equation, values: Sequence[Value]) -> Sequence[Value]:
    name, dtype = equation.name, equation.outputs[0].aval.dtype
    if name in understood.IDENTITIES or (
        name == "convert_element_type" and values[0].dtype == dtype
    ):
        understood.check(equation)
        return values
    if len(equation.outputs) == 1 and equation.outputs[0].aval.size == 0:
        return [shared_rules.empty(equation.outputs[0].aval)]  # As `associative_scan` makes.
    shared = [value for value in values if isinstance(value, Shared)]
    if name == packed.PRODUCT and (len(shared) < len(values) or shared[0].is_timed):
        return [products.packed_product(builder, equation, *values)]
    if len(shared) == len(values):
        return shared_rules.apply(equation, shared)
    if name == "conv_general_dilated" and (sums := convolutions.apply(builder, equation, *values)):
        return [sums]
    if name == "top_k" and (ranked := reductions.top_k(builder, equation, *values)):
        return ranked
    if name in opaque.NAMES:
        return opaque.apply(builder, equation, values)
    understood.check(equation)
    if name == "concatenate":
        values = list(itertools.compress(values, (var.aval.size for var in equation.inputs)))
    if name == "dot_general":
        return [products.dot_general(builder, equation, *values)]
    if name in indices.OPERANDS:
        return [_index(builder, equation, values)]
    if name == "pad" and not isinstance(values[0], Rows):
        raise Unsupported("pads a shared array with a row's own value")
    axes = common_axes(values)
    operands = [builder.as_rows(value, axes) for value in values]
    if name in ("le_to", "lt_to"):  # As `jnp.searchsorted` compares.
        compare = functools.partial(_in_total_order, lax.le if name == "le_to" else lax.lt)
        spread = np.broadcast_arrays(*(each.columns for each in operands))
        sides = [Rows(view, axes, values[0].dtype) for view in spread]
        return [_traced(builder, equation, compare, sides)]
    if name in understood.ELEMENTWISE:
        return [_elementwise(builder, equation, operands)]
    if name in reductions.RULES:
        return [reductions.RULES[name](builder, equation, *operands)]
    views, axes = LAYOUTS[name](equation, axes, *(each.columns for each in operands))
    views = views if isinstance(views, list) else [views]
    for view in views:
        builder.check((view.size or 1,), dtype)
    pairs = zip(views, equation.outputs, strict=True)
    return [Rows(v, axes, dtype) if v.size else shared_rules.empty(var.aval) for v, var in pairs]


def _in_total_order(compare: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    def rank(array: jax.Array) -> jax.Array:
        if not jnp.issubdtype(array.dtype, jnp.floating):
            return array
        bits = lax.bitcast_convert_type(array, np.dtype(f"i{array.dtype.itemsize}"))
        return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)

    return compare(*map(rank, arrays))


def _index(builder: Builder, equation: Equation, values: Sequence[Value]) -> Value:
    if equation.indices:
        with contextlib.suppress(indexing.Irregular):
            return indexing.apply(builder, equation, *values)
    operands = list(values)
    for place, array in equation.indices.items():
        operands.insert(place, shared_rules.constant(Var(equation.eqn.invars[place].aval, array)))
    return lookups.apply(builder, equation, operands, functools.partial(_traced, builder, equation))


def _traced(
    builder: Builder, place: Equation, function: Callable[..., jax.Array], values: Sequence[Value]
) -> Value:
    def type_of(value: Value) -> jax.ShapeDtypeStruct:
        if isinstance(value, Shared):
            return jax.ShapeDtypeStruct(value.shape, value.dtype)
        sizes = dict(zip(value.axes, builder.batch_shape, strict=True))
        shape = [sizes.get(axis, size) for axis, size in enumerate(value.columns.shape)]
        return jax.ShapeDtypeStruct(shape, value.dtype)

    closed = jax.make_jaxpr(function)(*map(type_of, values))
    return _call(builder, closed, values, place.source)[0]


def _elementwise(builder: Builder, equation: Equation, operands: list[Rows]) -> Rows:
    views, dtype = [each.columns for each in operands], equation.outputs[0].aval.dtype
    if equation.name == "polynomial":
        x, *coefficients = views
        result = np.broadcast_arrays(coefficients[-1], x)[0]
        for coefficient in reversed(coefficients[:-1]):
            scaled = builder.map(ir.Map("mul"), [result, x], dtype)
            result = builder.map(ir.Map("add"), [scaled, coefficient], dtype)
    elif equation.name == "select_n" and (len(views) != 3 or operands[0].dtype != bool):
        result = np.broadcast_arrays(*views)[1]
        for number, case in enumerate(views[2:], 1):
            least = builder.constant(np.array(number, operands[0].dtype))
            is_chosen = builder.map(ir.Map("ge"), [views[0], least], np.dtype(bool))
            result = builder.map(ir.Map("select_n"), [is_chosen, result, case], dtype)
    elif equation.name == "bitcast_convert_type":
        if operands[0].dtype.itemsize != dtype.itemsize:
            raise Unsupported("changes the size of the elements")
        is_wrapping = is_integer(operands[0].dtype) and is_integer(dtype)
        result = builder.map(ir.Map("convert" if is_wrapping else "bitcast"), views, dtype)
    elif equation.name == "pow" and operands[1].dtype != dtype:
        exponent = builder.map(ir.Map("convert"), views[1:], dtype)
        result = builder.map(ir.Map("pow"), [views[0], exponent], dtype)
    else:
        result = builder.map(_operation(equation), views, dtype)
    return Rows(result, operands[0].axes, dtype)


def _operation(equation: Equation) -> ir.Map:
    params = equation.params
    match equation.name:
        case "add_any":
            return ir.Map("add")
        case "convert_element_type":
            return ir.Map("convert")
        case "integer_pow":
            return ir.Map("integer_pow", (params["y"],))
        case "reduce_precision":
            return ir.Map("reduce_precision", (params["exponent_bits"], params["mantissa_bits"]))
        case "round":
            return ir.Map("round_to_even" if params["rounding_method"] else "round")
        case "square":
            return ir.Map("integer_pow", (2,))
    return ir.Map(equation.name)
