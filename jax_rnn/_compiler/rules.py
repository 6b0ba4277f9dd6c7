"""What each primitive does to the rows. A new operation is a line in one of these tables."""

import functools
import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_rnn._compiler import equations, indexing, indices, products, understood
from jax_rnn._compiler.emitter import Unsupported
from jax_rnn._compiler.equations import Equation, Var
from jax_rnn._compiler.rows import Axes, Builder, MixesRows, Rows, Value, with_ones
from jax_rnn._compiler.shared import Shared
from jax_rnn._compiler.understood import ELEMENTWISE, IDENTITIES

_REDUCTIONS = {f"reduce_{kind}": kind for kind in ("sum", "max", "min")}
_REDUCTIONS |= {"reduce_or": "max", "reduce_and": "min"}  # Of booleans, as integers are refused.


def apply(
    builder: Builder, equation: Equation, values: Sequence[Value], maps: Collection[str]
) -> list[Value]:
    """The equation's results. `maps` are the elementwise operations that the emitter has."""
    if equation.has_rule:
        arguments = [Var(var.aval) for var in equation.inputs]
        inner, outputs = equations.flatten(
            equation.params["call_jaxpr"], arguments, keep_rules=False, source=equation.source
        )
        return run(builder, inner, dict(zip(arguments, values, strict=True)), outputs, maps)
    try:
        results = _apply(builder, equation, values, maps)
    except Unsupported as error:
        raise Unsupported(f"{equation.describe()} {error}") from None
    return results if isinstance(results, list) else [results]


def run(
    builder: Builder,
    steps: Sequence[Equation],
    known: Mapping[Var, Value],
    results: Sequence[Var],
    maps: Collection[str],
) -> list[Value]:
    """Applies each equation in turn."""
    values = dict(known)

    def read(var: Var) -> Value:
        return values[var] if var in values else values.setdefault(var, constant(var))

    for equation in steps:
        outputs = apply(builder, equation, list(map(read, equation.inputs)), maps)
        values.update(zip(equation.outputs, outputs, strict=True))
    return list(map(read, results))


def constant(var: Var) -> Shared:
    """A value that the jaxpr holds."""
    is_real = var.is_literal and not jnp.iscomplexobj(var.value)
    literal = float(var.value) if is_real else None
    return Shared(var.aval.shape, var.aval.dtype, lambda: jnp.asarray(var.value), literal=literal)


def _apply(
    builder: Builder, equation: Equation, values: Sequence[Value], maps: Collection[str]
) -> Any:
    name, aval = equation.name, equation.outputs[0].aval
    if name in IDENTITIES or (name == "convert_element_type" and values[0].dtype == aval.dtype):
        understood.check(equation)
        return list(values)
    shared = [value for value in values if isinstance(value, Shared)]
    if len(shared) == len(values):
        return _shared_results(equation, shared)
    understood.check(equation)
    if name in ELEMENTWISE and name in maps and (name != "select_n" or len(values) == 3):
        axes = builder.common_axes(values)
        views = [builder.as_rows(value, axes).columns for value in values]
        return Rows(builder.map(equation, views, aval.dtype), axes, aval.dtype)
    if name == "dot_general":
        return products.dot_general(builder, equation, *values)
    if equation.indices:
        return indexing.apply(builder, equation, *values)
    if name in indices.OPERANDS:
        raise Unsupported("has indices that are not known before the loop runs")
    if name in _REDUCTIONS or name in _LAYOUTS:
        axes = builder.common_axes(values)
        if name == "pad" and not isinstance(values[0], Rows):
            raise Unsupported("pads a shared array with a row's own value")
        rows = [builder.as_rows(value, axes) for value in values]
        if name in _REDUCTIONS:
            return _reduce(builder, equation, rows[0])
        views, axes = _LAYOUTS[name](equation, axes, *(each.columns for each in rows))
        views = views if isinstance(views, list) else [views]
        for view in views:
            builder.check(view.shape, aval.dtype)
        return [Rows(view, axes, aval.dtype) for view in views]
    raise Unsupported("is not an operation that can be compiled")


def _reduce(builder: Builder, equation: Equation, rows: Rows) -> Value:
    over, kind = tuple(map(int, equation.params["axes"])), _REDUCTIONS[equation.name]
    if not set(over) & set(rows.axes):
        columns = builder.reduce(kind, rows.columns, over, rows.dtype)
        return Rows(columns, _without(rows.axes, over), rows.dtype)
    if kind != "sum" or not set(rows.axes) <= set(over):
        raise MixesRows
    node = builder.graph.add(
        "sum", [builder.graph.gather(rows.columns)], rows.columns.size, rows.dtype
    )
    total = builder.total(node, rows.columns.shape)
    return total.derive(lambda array: array.sum(over), equation.outputs[0].aval.shape)


# Layouts. Each takes the equation, the batch axes and views, and returns views and the batch axes.


def _without(axes: Axes, removed: Sequence[int]) -> Axes:
    return tuple(axis - sum(gone < axis for gone in removed) for axis in axes)


def _spare(axes: Axes, *touched: int) -> None:
    if set(axes) & set(touched):
        raise MixesRows


def _broadcast(equation: Equation, axes: Axes, view: np.ndarray) -> Any:
    places, shape = equation.params["broadcast_dimensions"], equation.params["shape"]
    axes = tuple(int(places[axis]) for axis in axes)
    sizes = dict(zip(places, view.shape, strict=True))
    view = view.transpose(np.argsort(places)).reshape([sizes.get(a, 1) for a in range(len(shape))])
    return np.broadcast_to(view, with_ones(shape, axes)), axes


def _transpose(order: Sequence[int], axes: Axes, view: np.ndarray) -> Any:
    return view.transpose(order), tuple(list(order).index(axis) for axis in axes)


def _reshape(equation: Equation, axes: Axes, view: np.ndarray) -> Any:
    old, new = equation.inputs[0].aval.shape, equation.outputs[0].aval.shape
    if (order := equation.params["dimensions"]) is not None:
        (view, axes), old = _transpose(order, axes, view), tuple(old[axis] for axis in order)
    # An axis comes through whole if it keeps its size, and so do those before it together.
    places = {(math.prod(new[:axis]), size): axis for axis, size in enumerate(new)}
    try:
        axes = tuple(places[math.prod(old[:axis]), old[axis]] for axis in axes)
    except KeyError:
        raise Unsupported("joins the batch axis with another, or splits it") from None
    return view.reshape(with_ones(new, axes)), axes


def _slice(equation: Equation, axes: Axes, view: np.ndarray) -> Any:
    old, new = equation.inputs[0].aval.shape, equation.outputs[0].aval.shape
    _spare(axes, *(axis for axis in range(view.ndim) if old[axis] != new[axis]))
    params = equation.params
    strides = params["strides"] or [1] * view.ndim
    return view[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))], axes


def _pad(equation: Equation, axes: Axes, view: np.ndarray, filler: np.ndarray) -> Any:
    for axis, (low, high, gaps) in enumerate(equation.params["padding_config"]):
        if low or high or gaps:
            _spare(axes, axis)
            places = low + (gaps + 1) * np.arange(view.shape[axis])
            size = places[-1] + 1 + high
            inside = (places >= 0) & (places < size)
            padded = np.full((size, *np.delete(view.shape, axis)), filler.item())
            padded[places[inside]] = np.moveaxis(view, axis, 0)[inside]
            view = np.moveaxis(padded, 0, axis)
    return view, axes


def _along(parameter: str, function: Callable[..., Any], change: int = 0) -> Callable[..., Any]:
    """A rule that works along the axes that a parameter names, and may add or remove them."""

    def rule(equation: Equation, axes: Axes, *views: np.ndarray) -> Any:
        along = equation.params[parameter]
        touched = [int(axis) for axis in np.ravel(along)]
        if change > 0:
            axes = tuple(axis + (axis >= along) for axis in axes)
        else:
            _spare(axes, *touched)
        return function(equation.params, along, *views), _without(
            axes, touched if change < 0 else ()
        )

    return rule


def _tile(equation: Equation, axes: Axes, view: np.ndarray) -> Any:
    _spare(axes, *(axis for axis, count in enumerate(equation.params["reps"]) if count != 1))
    return np.tile(view, equation.params["reps"]), axes


_LAYOUTS: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": _along("dimension", lambda _, axis, *views: np.concatenate(views, axis)),
    "pad": _pad,
    "reshape": _reshape,
    "rev": _along("dimensions", lambda _, axes, view: np.flip(view, axes)),
    "slice": _slice,
    "split": _along("axis", lambda p, axis, v: np.split(v, np.cumsum(p["sizes"])[:-1], axis)),
    "squeeze": _along("dimensions", lambda _, axes, view: view.squeeze(tuple(axes)), -1),
    "stack": _along("axis", lambda _, axis, *views: np.stack(views, axis), 1),
    "tile": _tile,
    "transpose": lambda equation, *rest: _transpose(equation.params["permutation"], *rest),
    "unstack": _along(
        "axis", lambda _, axis, v: list(map(np.asarray, np.moveaxis(v, axis, 0))), -1
    ),
}


# Equations that touch no rows.


def _shared_results(equation: Equation, values: Sequence[Shared]) -> list[Value]:
    name, is_total = equation.name, any(value.is_total for value in values)
    if is_total and not _is_linear(name, values):
        raise Unsupported("acts on a sum over the rows at each step, and is not linear")
    is_flip = name == "transpose" and tuple(equation.params["permutation"]) == (1, 0)
    if is_flip and values[0].transposed is not None:
        return [values[0].transposed]
    all_results = Shared((), np.dtype(bool), equation.run_anywhere, values)
    literals = {value.literal for value in values}
    results: list[Value] = []
    for index, var in enumerate(equation.outputs):
        result = Shared(
            var.aval.shape,
            var.aval.dtype,
            functools.partial(lambda index, arrays: operator.getitem(arrays, index), index),
            [all_results],
            is_total=is_total,
            is_timed=any(value.is_timed for value in values),
            transposed=values[0] if is_flip else None,
        )
        result.uniform = uniform_axes(equation, [v.uniform for v in values])
        if name == "broadcast_in_dim":
            places = list(equation.params["broadcast_dimensions"])
            result.compact = values[0] if places == sorted(places) else None
        keeps_numbers = name in _LAYOUTS or name == "convert_element_type"
        is_real = jnp.issubdtype(var.aval.dtype, jnp.floating) or var.aval.dtype == bool
        if keeps_numbers and is_real and len(literals) == 1 and None not in literals:
            result.literal = float(np.asarray(values[0].literal).astype(var.aval.dtype))
            result.uniform = frozenset(range(var.aval.ndim))
        results.append(result)
    return results


def uniform_axes(equation: Equation, of_inputs: Sequence[frozenset[int]]) -> frozenset[int]:
    """The axes along which the result repeats, given those along which the inputs do."""
    everywhere = frozenset(range(equation.outputs[0].aval.ndim))

    def repeats(index: int, axis: int) -> bool:
        shape = equation.inputs[index].aval.shape
        return not shape or shape[axis] == 1 or axis in of_inputs[index]

    if equation.name == "broadcast_in_dim":
        places = enumerate(equation.params["broadcast_dimensions"])
        return everywhere - {int(place) for axis, place in places if not repeats(0, axis)}
    is_alike = len(equation.outputs) == 1 and equation.name in ELEMENTWISE | IDENTITIES
    inputs = range(len(equation.inputs))
    return frozenset(a for a in everywhere if is_alike and all(repeats(i, a) for i in inputs))


def _is_linear(name: str, values: Sequence[Shared]) -> bool:
    """Whether adding up over the steps first gives the same."""
    totals = [value.is_total for value in values]
    if name in ("mul", "dot_general"):
        return sum(totals) == 1
    if name == "div":
        return totals == [True, False]
    if name == "select_n" and not totals[0]:
        values = values[1:]
    elif name not in (*_LAYOUTS, "add", "add_any", "sub", "neg", "reduce_sum"):
        return False
    return all(value.is_total or value.literal == 0 for value in values)
