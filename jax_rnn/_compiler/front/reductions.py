"""The rules for operations along the axes of a row: reductions, `argmax` and cumulative sums."""

import jax.numpy as jnp
import numpy as np

from jax_rnn._compiler.emitter import Unsupported
from jax_rnn._compiler.front import understood
from jax_rnn._compiler.front.equations import Equation
from jax_rnn._compiler.front.layouts import without_axes
from jax_rnn._compiler.front.rows import Builder, MixesRows, Rows, Value, total_in_shape
from jax_rnn._compiler.ir import nodes as ir

_REDUCTIONS: dict[str, ir.Reduction] = {
    "reduce_sum": "sum",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_or": "max",  # Of booleans.
    "reduce_and": "min",
}
CUMULATIVE = {"cumsum": "add", "cumprod": "mul", "cummax": "max", "cummin": "min"}
_INDEX = np.dtype(np.int32)


def _reduce(builder: Builder, equation: Equation, rows: Rows) -> Value:
    over, kind = tuple(map(int, equation.params["axes"])), _REDUCTIONS[equation.name]
    if equation.name in ("reduce_or", "reduce_and") and rows.dtype != bool:
        raise Unsupported("reduces the bits of integers")
    of_batch = set(over) & set(rows.axes)
    if of_batch and (kind != "sum" or of_batch != set(rows.axes)):
        raise MixesRows
    columns = builder.reduce(kind, rows.columns, over, rows.dtype)
    if not of_batch:
        return Rows(columns, without_axes(rows.axes, over), rows.dtype)
    node = builder.graph.add(ir.Sum(), [builder.graph.gather(columns)], columns.size, rows.dtype)
    return total_in_shape(node, columns.shape)


def _with_axis_last(rows: Rows, axis: int) -> np.ndarray:
    if axis in rows.axes:
        raise MixesRows
    return np.moveaxis(rows.columns, axis, -1)


def _find_extreme(builder: Builder, equation: Equation, rows: Rows) -> Rows:
    (axis,), dtype = equation.params["axes"], equation.outputs[0].aval.dtype
    op = ir.ArgReduce("max" if equation.name == "argmax" else "min")
    view = _with_axis_last(rows, axis)
    *shape, length = view.shape
    if jnp.issubdtype(rows.dtype, jnp.floating):
        places = builder.view(builder.extra(op, [view], view.size // length, _INDEX), tuple(shape))
    else:  # These are exact, so the extreme is sure to equal one of them.
        builder.check(view.shape, _INDEX)
        last = (view.ndim - 1,)
        extreme = builder.reduce(op.kind, view, last, rows.dtype)[..., None]
        is_extreme = builder.map(ir.Map("eq"), [view, extreme], np.dtype(bool))
        numbers = builder.constant(np.arange(length, dtype=_INDEX))
        candidates = builder.map(ir.Map("select_n"), [is_extreme, numbers[-1], numbers], _INDEX)
        places = builder.reduce("min", candidates, last, _INDEX)
    if dtype != _INDEX:
        places = builder.map(ir.Map("convert"), [places], dtype)
    return Rows(places, without_axes(rows.axes, [axis]), dtype)


def _accumulate(builder: Builder, equation: Equation, rows: Rows) -> Rows:
    axis, reverse = equation.params["axis"], equation.params["reverse"]
    view = _with_axis_last(rows, axis)
    if equation.name == "cumsum" and rows.dtype.kind == "f" and builder.has(ir.RunningSum):
        node = builder.extra(ir.RunningSum(view.shape[-1], reverse), [view], view.size, rows.dtype)
        return rows._replace(columns=np.moveaxis(builder.view(node, view.shape), -1, axis))
    # Each round doubles the span that a column has gathered.
    op, span = ir.Map(CUMULATIVE[equation.name]), 1
    while span < view.shape[-1]:
        joined = builder.map(op, [view[..., :-span], view[..., span:]], rows.dtype)
        parts = [joined, view[..., -span:]] if reverse else [view[..., :span], joined]
        view, span = np.concatenate(parts, -1), 2 * span
    return rows._replace(columns=np.moveaxis(view, -1, axis))


def _multiply_along(builder: Builder, equation: Equation, rows: Rows) -> Rows:
    over = tuple(map(int, equation.params["axes"]))
    if set(over) & set(rows.axes):
        raise MixesRows
    view = np.moveaxis(rows.columns, over, range(len(over)))
    view = view.reshape(-1, *view.shape[len(over) :])
    while half := len(view) // 2:
        halves = [view[:half], view[half : 2 * half]]
        view = np.concatenate([builder.map(ir.Map("mul"), halves, rows.dtype), view[2 * half :]])
    return Rows(view.reshape(view.shape[1:]), without_axes(rows.axes, over), rows.dtype)


def top_k(builder: Builder, equation: Equation, rows: Value) -> list[Value] | None:
    """The values and their places. None unless they are floats, and the emitter ranks those."""
    if not (isinstance(rows, Rows) and builder.has(ir.Largest) and understood.is_known(equation)):
        return None
    axis, count = equation.params.get("axis", -1) % rows.columns.ndim, equation.params["k"]
    if not jnp.issubdtype(rows.dtype, jnp.floating) or not count:
        return None
    view = _with_axis_last(rows, axis)
    *shape, length = view.shape
    width = view.size // length * count
    places = builder.view(builder.extra(ir.Largest(length), [view], width, _INDEX), (*shape, count))
    firsts = builder.constant(np.arange(0, view.size, length, dtype=_INDEX).reshape(*shape, 1))
    columns = builder.map(ir.Map("add"), [places, firsts], _INDEX)
    values = builder.view(
        builder.extra(ir.Take(1), [columns, view], width, rows.dtype), places.shape
    )
    pairs = (values, rows.dtype), (places, _INDEX)
    return [Rows(np.moveaxis(each, -1, axis), rows.axes, dtype) for each, dtype in pairs]


RULES = {
    "reduce_prod": _multiply_along,
    **dict.fromkeys(_REDUCTIONS, _reduce),
    **dict.fromkeys(["argmax", "argmin"], _find_extreme),
    **dict.fromkeys(CUMULATIVE, _accumulate),
}
