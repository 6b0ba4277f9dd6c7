"""Checks of sizes, flags, rates and other arguments that must be known while tracing."""

import math
from typing import Any, cast

import jax
import numpy as np

from jax_rnn._base.types import Activation


def _concrete_scalar(name: str, value: Any) -> Any:
    """Returns a rank-0 value as a Python scalar."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        if np.ndim(value) != 0:
            raise ValueError(f"`{name}` must be rank 0, but has shape {np.shape(value)}.")
        raise TypeError(
            f"`{name}` is a tracer, but must be known while tracing. Pass a Python value, and mark "
            "it static under `jax.jit`."
        )
    if isinstance(value, list | tuple) or np.ndim(value) != 0:
        shape = np.shape(np.asarray(value, dtype=object))
        raise ValueError(f"`{name}` must be rank 0, but has shape {shape}. Pass a single value.")
    return value.item() if hasattr(value, "item") else value


def as_size(name: str, value: object, *, least: int = 1) -> int:
    """Returns an int from `least` up, or a symbolic size from `jax.export` as it is."""
    if jax.export.is_symbolic_dim(cast(int, value)):
        return cast(int, value)
    value = _concrete_scalar(name, value)
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"`{name}` must be an int, but got {value!r}.")
    if value < least:
        raise ValueError(f"`{name}` must be at least {least}, but got {value}.")
    return value


def as_flag(name: str, value: object) -> bool:
    """Returns a Python bool."""
    value = _concrete_scalar(name, value)
    if not isinstance(value, int) or value not in (0, 1):
        raise TypeError(f"`{name}` must be True or False, but got {value!r}.")
    return bool(value)


def as_number(name: str, value: object) -> float:
    """Returns a finite Python float."""
    value = _concrete_scalar(name, value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"`{name}` must be a number, but got {value!r}.")
    if not math.isfinite(value):
        raise ValueError(f"`{name}` must be finite, but got {value}.")
    return float(value)


def as_function(name: str, value: object) -> Activation | None:
    """Returns None, or a function that a spec can hold."""
    if value is not None and not (callable(value) and type(value).__hash__ is not None):
        raise TypeError(
            f"`{name}` must be None or a hashable function such as `jax.nn.sigmoid`, "
            f"but got {value!r}."
        )
    return value


def as_rate(name: str, value: Any) -> float:
    """Returns a probability as a Python float."""
    rate = as_number(name, value)
    if not 0 <= rate <= 1:
        raise ValueError(f"`{name}` must be a probability in [0, 1], but got {rate}.")
    return rate


def as_interval(checkpoint_every: Any) -> int | None:
    """Returns `checkpoint_every` as a positive int, or None."""
    return None if checkpoint_every is None else as_size("checkpoint_every", checkpoint_every)
