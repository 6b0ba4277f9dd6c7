"""Checks of the tokens, states, step functions and settings that the decoders share."""

from collections.abc import Callable
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_rnn._base.rows import laid_out_like, split_rows_like
from jax_rnn._base.types import PyTree
from jax_rnn._base.watch import call_watched
from jax_rnn._checks.arrays import as_array
from jax_rnn._checks.trees import as_arrays, as_next_carry, as_pair, check_batch_axes

State = TypeVar("State")
Input = TypeVar("Input")
Output = TypeVar("Output")
Step: TypeAlias = Callable[[State, Array], tuple[State, Array]]

# The end token of a decoder that has none. No token equals it, so it can only be padding.
NO_TOKEN = -1


def is_concrete(array: object) -> bool:
    """Whether the values of `array` can be read now."""
    return not isinstance(array, jax.core.Tracer) and getattr(array, "is_fully_addressable", True)


def as_integers(name: str, value: object, *axes: str) -> Array | np.ndarray:
    """Returns an integer array with the named axes."""
    array = as_array(name, value)
    if array.size != 0 and not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"`{name}` must be of an integer type, but has type {array.dtype}.")
    if array.ndim != len(axes):
        form = f"[{', '.join(axes)}]" if axes else "a scalar"
        raise ValueError(f"`{name}` has shape {array.shape}, but must be {form}.")
    return array


def as_setting(
    name: str, value: object, needed: str, holds: Callable[[float], bool]
) -> Array | float:
    """Returns a number, which may be traced. A concrete one must be finite and pass `holds`."""
    array = as_array(name, value)
    if array.shape != ():
        raise ValueError(f"`{name}` has shape {array.shape}, but must be a scalar.")
    if not is_concrete(array):
        return array
    if not (np.isfinite(number := float(array)) and holds(number)):
        raise ValueError(f"`{name}` must be {needed}, but got {number}.")
    return number


def check_function(name: str, value: object, form: str) -> None:
    """Raises unless `value` can be called."""
    if not callable(value):
        raise TypeError(f"`{name}` must be a function {form}, but got {value!r}.")


def check_structure(tree: PyTree, like: PyTree, demand: str) -> None:
    """Raises unless the two are nested alike."""
    came: object = jax.tree.structure(tree)
    if came != (wanted := jax.tree.structure(like)):
        raise TypeError(f"{demand}, {wanted}, but gave {came}.")


def as_sequences(name: str, tree: PyTree) -> tuple[PyTree, int, int]:
    """Returns `[batch, time, ...]` leaves as JAX arrays, with the sizes of those two axes."""
    tree = as_arrays(name, tree)
    shapes = [leaf.shape for leaf in jax.tree.leaves(tree)]
    if not shapes or any(len(shape) < 2 or shape[:2] != shapes[0][:2] for shape in shapes):
        raise ValueError(
            f"`{name}` has leaves of shapes {shapes[:8]}, but must be arrays that all start with "
            "the same [batch, time]."
        )
    return tree, *shapes[0][:2]


def as_state(state: State, rows: int) -> State:
    """Returns a pytree of JAX arrays, or raises if a leaf lacks the batch axis."""
    state = as_arrays("state", state)
    for path, leaf in jax.tree.leaves_with_path(state):
        if leaf.shape[:1] != (rows,):
            raise ValueError(
                f"`state{jax.tree_util.keystr(path)}` has shape {leaf.shape}, but every leaf of "
                f"the state needs the batch axis, of size {rows}, first. Broadcast it, or let "
                "`step` close over it."
            )
    return state


def call_step(
    step: Callable[..., object], state: State, *arguments: PyTree
) -> tuple[State, PyTree]:
    """Calls `step`, and returns its state in the types and layout of the old one, and its output.

    A leaf that `step` passes through stays the same object.
    """
    check_function("step", step, "(state, x) -> (state, y)")
    result = call_watched(step, state, *arguments)
    new, y = as_pair(result, function="step", name="state")
    check_structure(new, state, "`step` must return (state, output) with the state's structure")
    return laid_out_like(as_next_carry(new, state, function="step", name="state"), state), y


def as_output(y: Output, rows: Array) -> Output:
    """Returns a step's output as arrays that are split over devices as `rows`, `[batch]`, is."""
    y = as_arrays("y", y)
    check_batch_axes("y", y, rows.shape, "Have `step` return the batch first in each leaf.")
    return split_rows_like(y, rows)


def as_start(
    step: Step[State], state: State, tokens: Array
) -> tuple[State, Array, jax.ShapeDtypeStruct]:
    """Traces one step to check its logits.

    Returns the state and tokens with their rows split over devices alike, and the logits' type.
    """
    state, tokens = split_rows_like((state, tokens), tokens, state)
    logits = jax.eval_shape(lambda *args: call_step(step, *args)[1], state, tokens)
    rows = tokens.shape[0]
    shape: tuple[int, ...] = getattr(logits, "shape", ())
    if len(shape) != 2 or shape[0] != rows or not jnp.issubdtype(logits.dtype, jnp.floating):
        raise ValueError(
            f"`step` must return float logits of shape [{rows}, vocabulary] for "
            f"{rows} tokens, but gave {logits}."
        )
    if shape[1] == 0:
        raise ValueError(f"`step` gave logits of shape {shape}, so there is no token to choose.")
    state, tokens = split_rows_like((state, tokens), tokens, logits)
    return state, tokens, logits


def as_end_token(end_token: object, vocabulary: int) -> Array:
    """Returns the end token, or `NO_TOKEN` for None."""
    if end_token is None:
        return jnp.int32(NO_TOKEN)
    end = as_integers("end_token", end_token)
    known = is_concrete(end) and not jax.export.is_symbolic_dim(vocabulary)
    if known and not 0 <= int(end) < vocabulary:
        raise ValueError(
            f"`end_token` is {int(end)}, outside the vocabulary: `step` gives logits for the "
            f"tokens 0..{vocabulary - 1}. If there is no end token, pass None."
        )
    return jnp.asarray(end, jnp.int32)
