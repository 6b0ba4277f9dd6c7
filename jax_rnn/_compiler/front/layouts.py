"""The rules for operations that only move values. A new one is a line in `LAYOUTS`.

Each takes the equation, the batch axes and views, and returns views and their batch axes.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jax_rnn._compiler.emitter import Unsupported
from jax_rnn._compiler.front.equations import Equation
from jax_rnn._compiler.front.rows import Axes, MixesRows, with_ones


def without_axes(axes: Axes, removed: Sequence[int]) -> Axes:
    """Where the batch axes are once others have gone."""
    return tuple(axis - sum(gone < axis for gone in removed) for axis in axes)


def _check_untouched(axes: Axes, *touched: int) -> None:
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
    _check_untouched(axes, *(axis for axis in range(view.ndim) if old[axis] != new[axis]))
    params = equation.params
    strides = params["strides"] or [1] * view.ndim
    return view[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))], axes


def _pad(equation: Equation, axes: Axes, view: np.ndarray, filler: np.ndarray) -> Any:
    for axis, (low, high, gaps) in enumerate(equation.params["padding_config"]):
        if low or high or gaps:
            _check_untouched(axes, axis)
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
        result = function(equation.params, along, *views)
        if change > 0:
            return result, tuple(axis + (axis >= along) for axis in axes)
        _check_untouched(axes, *touched)
        return result, without_axes(axes, touched) if change < 0 else axes

    return rule


def _tile(equation: Equation, axes: Axes, view: np.ndarray) -> Any:
    _check_untouched(
        axes, *(axis for axis, count in enumerate(equation.params["reps"]) if count != 1)
    )
    return np.tile(view, equation.params["reps"]), axes


LAYOUTS: dict[str, Callable[..., Any]] = {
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
