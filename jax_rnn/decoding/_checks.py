"""Checks of the tokens, states, step functions and settings that the decoders share."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_rnn._checks import as_array

Step: TypeAlias = Callable[[Any, Array], tuple[Any, Array]]


def is_concrete(array: Any) -> bool:
    """Whether the values of `array` can be read now."""
    return not isinstance(array, jax.core.Tracer) and getattr(array, "is_fully_addressable", True)


def as_integers(name: str, value: Any, *axes: str) -> Any:
    """Returns an integer array with the named axes."""
    array = as_array(name, value)
    if array.size != 0 and not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"`{name}` must be of an integer type, but has type {array.dtype}.")
    if array.ndim != len(axes):
        form = f"[{', '.join(axes)}]" if axes else "a scalar"
        raise ValueError(f"`{name}` has shape {array.shape}, but must be {form}.")
    return array


def as_setting(name: str, value: Any, needed: str, holds: Callable[[float], bool]) -> Any:
    """Returns a number, which may be traced. A concrete one must be finite and pass `holds`."""
    array = as_array(name, value)
    if array.shape != ():
        raise ValueError(f"`{name}` has shape {array.shape}, but must be a scalar.")
    if not is_concrete(array):
        return array
    if not (np.isfinite(number := float(array)) and holds(number)):
        raise ValueError(f"`{name}` must be {needed}, but got {number}.")
    return number


def as_state(state: Any, rows: int) -> Any:
    """Returns a pytree of JAX arrays, or raises if a leaf lacks the batch axis."""

    def convert(path: Any, leaf: Any) -> Array:
        name = "state" + jax.tree_util.keystr(path)
        array = leaf if isinstance(leaf, jax.Array) else jnp.asarray(as_array(name, leaf))
        if array.shape[:1] != (rows,):
            raise ValueError(
                f"`{name}` has shape {array.shape}, but every leaf of the state needs the batch "
                f"axis, of size {rows}, first. Broadcast it, or let `step` close over it."
            )
        return array

    return jax.tree.map_with_path(convert, state)


def call_step(step: Any, state: Any, x: Any) -> tuple[Any, Any]:
    """Calls `step`, and returns its state in the types of the old one, and its output."""
    if not callable(step):
        raise TypeError(f"`step` must be a function (state, x) -> (state, y), but got {step!r}.")
    # The copy keeps `state` whole if `step` updates its containers in place.
    result = step(jax.tree.map(lambda leaf: leaf, state), x)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"`step` must return (state, output), but gave {type(result).__name__}.")
    came: Any = jax.tree.structure(result[0])
    if came != (wanted := jax.tree.structure(state)):
        raise TypeError(
            f"`step` must return (state, output) with the state's structure, {wanted}, but gave "
            f"{came} first."
        )

    def convert(path: Any, old: Array, new: Any) -> Array:
        if new is old:
            return old
        new = jnp.asarray(new)
        kinds = (jnp.floating, jnp.integer)
        alike = any(all(jnp.issubdtype(a.dtype, kind) for a in (old, new)) for kind in kinds)
        if new.shape != old.shape or not (alike or new.dtype == old.dtype):
            raise ValueError(
                f"`step` turned `state{jax.tree_util.keystr(path)}` from {old.dtype} {old.shape} "
                f"into {new.dtype} {new.shape}. A state must keep its shape and kind of type."
            )
        return new.astype(old.dtype) if alike else new

    return jax.tree.map_with_path(convert, state, result[0]), result[1]


def as_end_token(end_token: Any, step: Step, state: Any, tokens: Array) -> tuple[Array, Any]:
    """Traces one step to check its logits. Returns the end token, and the logits' type."""
    end_token = as_integers("end_token", end_token)
    logits = jax.eval_shape(lambda *args: call_step(step, *args)[1], state, tokens)
    rows = tokens.shape[0]
    shape: tuple[int, ...] = getattr(logits, "shape", ())
    if len(shape) != 2 or shape[0] != rows or not jnp.issubdtype(logits.dtype, jnp.floating):
        raise ValueError(
            f"`step` must return float logits of shape [{rows}, vocabulary] for "
            f"{rows} tokens, but gave {logits}."
        )
    known = is_concrete(end_token) and not jax.export.is_symbolic_dim(shape[1])
    if known and not 0 <= int(end_token) < shape[1]:
        raise ValueError(
            f"`end_token` is {int(end_token)}, outside the vocabulary: `step` gives logits for the "
            f"tokens 0..{shape[1] - 1}."
        )
    return jnp.asarray(end_token, jnp.int32), logits
