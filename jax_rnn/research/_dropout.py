"""Dropout that changes only the arguments of `rnn`, and so keeps its fused kernels."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_rnn._checks import Shape, as_float_array, as_key
from jax_rnn._flat import as_params, is_flat, to_flat
from jax_rnn._spec import Spec, as_flag, as_number, check_spec


def as_rate(name: str, value: Any) -> float:
    """Returns a probability as a Python float."""
    rate = as_number(name, value)
    if not 0 <= rate <= 1:
        raise ValueError(f"`{name}` must be a probability in [0, 1], but got {rate}.")
    return rate


def drop(key: jax.Array, x: jax.Array, rate: float, mask_shape: Shape | None = None) -> jax.Array:
    """Zeroes a share `rate` of `x`, and scales the rest so that the mean stays."""
    kept = jax.random.bernoulli(key, 1 - rate, x.shape if mask_shape is None else mask_shape)
    scale = 1 / (1 - rate) if rate < 1 else 0.0
    # In a half type the scale itself would be rounded, which biases every value the same way.
    scaled = (x.astype(jnp.promote_types(x.dtype, jnp.float32)) * scale).astype(x.dtype)
    return jnp.where(kept, scaled, 0)


def variational_dropout(
    key: jax.Array, inputs: Any, rate: float, *, time_major: bool = False
) -> jax.Array:
    """Drops the same features at every step of a row (Gal and Ghahramani, 2016).

    Args:
        key: A PRNG key. Use a fresh one for each training step.
        inputs: `[*batch, time, features]`: the inputs or the outputs of a stack.
        rate: The probability of dropping a feature. The rest are scaled by `1 / (1 - rate)`.
        time_major: Whether time is the first axis.

    Returns:
        An array of the shape and type of `inputs`.
    """
    inputs = jnp.asarray(as_float_array("inputs", inputs))
    if inputs.ndim < 2:
        raise ValueError(
            f"`inputs` has shape {inputs.shape}, but must be [*batch, time, features]."
        )
    mask_shape = list(inputs.shape)
    mask_shape[0 if as_flag("time_major", time_major) else -2] = 1
    return drop(as_key("key", key), inputs, as_rate("rate", rate), tuple(mask_shape))


def drop_connect(key: jax.Array, spec: Spec, params: Any, rate: float) -> Any:
    """Drops elements of the recurrent matrices, as in the AWD-LSTM (Merity et al., 2018).

    Call it inside the loss function, and pass the result to any function that takes `params`.

    Args:
        key: A PRNG key. Use a fresh one for each training step.
        spec: The stack.
        params: Its parameters, as a tuple or as one vector.
        rate: The probability of dropping a weight. The rest are scaled by `1 / (1 - rate)`.

    Returns:
        Parameters in the form that they came in, with only `w_hh` changed.
    """
    check_spec(spec)
    key, rate = as_key("key", key), as_rate("rate", rate)
    dropped = tuple(
        cell._replace(w_hh=drop(jax.random.fold_in(key, index), jnp.asarray(cell.w_hh), rate))
        for index, cell in enumerate(as_params(spec, params))
    )
    return to_flat(spec, dropped) if is_flat(params) else dropped
