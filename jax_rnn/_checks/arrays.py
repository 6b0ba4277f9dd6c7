"""Checks of the array arguments that several public functions share."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_rnn._base.types import Shape

_FLOAT_TYPES = (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)
_MAX_STEPS = 2**31 - 1
_FLOAT_NAMES = "float16, bfloat16, float32 or float64"


def as_array(name: str, value: Any) -> Any:
    """Returns a JAX array as it is, and anything else as a numeric NumPy array.

    Staying in NumPy keeps a concrete value concrete under `jit`, where it can still be checked.
    """
    if isinstance(value, jax.Array):
        array: Any = value
    else:
        try:
            traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
            array = jnp.asarray(value) if traced else np.asarray(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(
                f"`{name}` must be an array, but this {type(value).__name__} is not one: {error}"
            ) from error
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        raise TypeError(
            f"`{name}` must be an array of numbers, but got {type(value).__name__} "
            f"of type {array.dtype}."
        )
    return array


def as_float_array(name: str, value: Any) -> Any:
    """Returns an array of one of the four float types."""
    array = as_array(name, value)
    if array.dtype not in _FLOAT_TYPES:
        raise TypeError(
            f"`{name}` has type {array.dtype}, but must be {_FLOAT_NAMES}. Cast it with `astype`; "
            "token ids need an embedding first."
        )
    return array


def as_features(name: str, value: Any) -> Any:
    """Returns an array of floats, or of integers or booleans, which take the parameters' type."""
    array = as_array(name, value)
    return as_float_array(name, array) if jnp.issubdtype(array.dtype, jnp.inexact) else array


def is_float(array: Any) -> bool:
    """Whether the array, or the type of one, holds real floats."""
    return jnp.issubdtype(array.dtype, jnp.floating)


def check_initializer(name: str, initializer: Any) -> None:
    """Raises unless `initializer` can be called."""
    if not callable(initializer):
        raise TypeError(
            f"`{name}` must be a function (key, shape, dtype) -> array, such as one from "
            f"`jax.nn.initializers`, but got {initializer!r}."
        )


def as_float_dtype(name: str, dtype: Any) -> np.dtype:
    """Returns one of the four float types."""
    try:
        if dtype is not None and jnp.dtype(dtype) in _FLOAT_TYPES:
            return jnp.dtype(dtype)
    except (TypeError, ValueError):
        pass
    raise TypeError(f"`{name}` must be {_FLOAT_NAMES}, but got {dtype!r}.")


def as_key(name: str, key: Any) -> jax.Array:
    """Returns one typed PRNG key, given one from `jax.random.key` or `jax.random.PRNGKey`."""
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    if isinstance(key, jax.Array | np.ndarray):
        if jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key) and shape == ():
            return jnp.asarray(key)
        if dtype == np.uint32 and shape in ((2,), (4,)):
            return jax.random.wrap_key_data(jnp.asarray(key))
    came = type(key).__name__ if shape is None else f"{dtype} of shape {shape}"
    raise TypeError(f"`{name}` must be one key from `jax.random.key(seed)`, but got {came}.")


def as_flags(name: str, flags: Any, shape: Shape) -> Any:
    """Returns `mask` or `resets` as booleans of the given shape, or None.

    A negative or NaN entry is refused. Numbers that cannot be read stay numbers, for `_flags.py`.
    """
    if flags is None:
        return None
    flags = as_array(name, flags)
    if jnp.issubdtype(flags.dtype, jnp.complexfloating):
        raise TypeError(f"`{name}` must be bool, int or float, but has type {flags.dtype}.")
    if flags.shape != shape:
        raise ValueError(
            f"`{name}` has shape {flags.shape}, but needs {shape}: that of the inputs without "
            "their features."
        )
    if flags.dtype == bool:
        return flags
    if jnp.issubdtype(flags.dtype, jnp.unsignedinteger):
        return flags != 0
    if not _is_readable(flags):
        return jax.lax.stop_gradient(flags)
    values = np.asarray(flags)
    if (wrong := values[~(values >= 0)]).size:
        raise ValueError(
            f"`{name}` holds {float(wrong[0]):g}, but a flag must be 0 for false or positive for "
            f"true. For an additive mask, whose zeros mark what it keeps, pass `{name} == 0`."
        )
    return flags != 0


def as_lengths(seq_lengths: Any, batch_shape: Shape, steps: int) -> Any:
    """Returns `seq_lengths` as integers, or None. Concrete ones must lie in `0..steps`.

    With or without them, `steps` must fit in the 32 bits that steps are counted in.
    """
    if not jax.export.is_symbolic_dim(steps) and steps > _MAX_STEPS:
        raise ValueError(
            f"A call takes at most 2**31 - 1 = {_MAX_STEPS} steps, but this one has {steps}. Cut "
            "the sequence into pieces, and start each from the carry of the one before."
        )
    if seq_lengths is None:
        return None
    lengths = as_array("seq_lengths", seq_lengths)
    if lengths.size != 0 and not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise TypeError(
            f"`seq_lengths` must be integers, but has type {lengths.dtype}. Cast it, or pass one "
            "flag a step as `mask`."
        )
    if lengths.shape != batch_shape:
        raise ValueError(
            f"`seq_lengths` has shape {lengths.shape}, but needs the inputs' batch shape "
            f"{batch_shape}. If time is the inputs' first axis, pass time_major=True."
        )
    if _is_readable(lengths) and not jax.export.is_symbolic_dim(steps):
        values = np.asarray(lengths)
        wrong = values[(values < 0) | (values > steps)]
        if wrong.size:
            raise ValueError(
                f"`seq_lengths` must lie in 0..{steps}, the inputs' steps, but holds "
                f"{wrong[:8].tolist()}. Clip the lengths, or pad the inputs."
            )
    elif lengths.dtype in (np.uint32, np.uint64):  # Later casts would turn a huge one negative.
        return jnp.minimum(lengths, np.iinfo(np.int32).max).astype(np.int32)
    return lengths


def _is_readable(array: Any) -> bool:
    if isinstance(array, jax.core.Tracer):
        return False
    return not isinstance(array, jax.Array) or array.is_fully_addressable
