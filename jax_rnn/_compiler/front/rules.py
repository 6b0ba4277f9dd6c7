"""Translates one of JAX's equations at a time, following the batch axes through it."""

from collections.abc import Mapping, Sequence

import numpy as np

from jax_rnn._compiler.emitter import Unsupported
from jax_rnn._compiler.front import equations, indexing, indices, products, shared_rules, understood
from jax_rnn._compiler.front.equations import Equation, Var
from jax_rnn._compiler.front.layouts import LAYOUTS, without_axes
from jax_rnn._compiler.front.rows import (
    Builder,
    MixesRows,
    Rows,
    Value,
    common_axes,
    total_in_shape,
)
from jax_rnn._compiler.ir import nodes as ir
from jax_rnn._compiler.ir.shared import Shared

_REDUCTIONS: dict[str, ir.Reduction] = {
    "reduce_sum": "sum",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_or": "max",  # Of booleans, as integers are refused.
    "reduce_and": "min",
}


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
    if equation.has_rule:
        arguments = [Var(var.aval) for var in equation.inputs]
        function = equations.function_of(equation.eqn)
        inner, outputs = equations.flatten(
            function, arguments, keep_rules=False, source=equation.source
        )
        return run(builder, inner, dict(zip(arguments, values, strict=True)), outputs)
    try:
        return _apply(builder, equation, values)
    except Unsupported as error:
        raise error.about(equation.describe()) from None


def _apply(builder: Builder, equation: Equation, values: Sequence[Value]) -> Sequence[Value]:
    name, dtype = equation.name, equation.outputs[0].aval.dtype
    if name in understood.IDENTITIES or (
        name == "convert_element_type" and values[0].dtype == dtype
    ):
        understood.check(equation)
        return values
    shared = [value for value in values if isinstance(value, Shared)]
    if len(shared) == len(values):
        return shared_rules.apply(equation, shared)
    understood.check(equation)
    if name == "dot_general":
        return [products.dot_general(builder, equation, *values)]
    if equation.indices:
        return [indexing.apply(builder, equation, *values)]
    if name in indices.OPERANDS:
        raise Unsupported("has indices that are not known before the loop runs")
    if name == "pad" and not isinstance(values[0], Rows):
        raise Unsupported("pads a shared array with a row's own value")
    axes = common_axes(values)
    operands = [builder.as_rows(value, axes) for value in values]
    if name in understood.ELEMENTWISE:
        return [_elementwise(builder, equation, operands)]
    if name in _REDUCTIONS:
        return [_reduce(builder, equation, *operands)]
    views, axes = LAYOUTS[name](equation, axes, *(each.columns for each in operands))
    views = views if isinstance(views, list) else [views]
    for view in views:
        builder.check(view.shape, dtype)
    return [Rows(view, axes, dtype) for view in views]


def _elementwise(builder: Builder, equation: Equation, operands: list[Rows]) -> Rows:
    views, dtype = [each.columns for each in operands], equation.outputs[0].aval.dtype
    if equation.name == "polynomial":
        x, *coefficients = views
        result = np.broadcast_arrays(coefficients[-1], x)[0]
        for coefficient in reversed(coefficients[:-1]):
            scaled = builder.map(ir.Map("mul"), [result, x], dtype)
            result = builder.map(ir.Map("add"), [scaled, coefficient], dtype)
    elif equation.name == "select_n" and len(views) != 3:
        raise Unsupported("does not choose between two values")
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


def _reduce(builder: Builder, equation: Equation, rows: Rows) -> Value:
    over, kind = tuple(map(int, equation.params["axes"])), _REDUCTIONS[equation.name]
    of_batch = set(over) & set(rows.axes)
    if of_batch and (kind != "sum" or of_batch != set(rows.axes)):
        raise MixesRows
    columns = builder.reduce(kind, rows.columns, over, rows.dtype)
    if not of_batch:
        return Rows(columns, without_axes(rows.axes, over), rows.dtype)
    node = builder.graph.add(ir.Sum(), [builder.graph.gather(columns)], columns.size, rows.dtype)
    return total_in_shape(node, columns.shape)
