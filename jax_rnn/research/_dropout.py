"""Dropout that changes only the arguments of `rnn`, and so keeps its fused kernels."""

import jax
import jax.numpy as jnp

from jax_rnn._api.layers import Features, ParamsLike
from jax_rnn._checks.arrays import as_features, as_key
from jax_rnn._checks.scalars import as_flag, as_rate
from jax_rnn._engine.noise import drop
from jax_rnn._params import Params
from jax_rnn._spec import GatedSpec, check_spec
from jax_rnn._weights.flat import as_params, is_flat, to_flat


def variational_dropout(
    key: jax.Array, inputs: Features, rate: float, *, time_major: bool = False
) -> jax.Array:
    """Drops the same features at every step of a row (Gal and Ghahramani, 2016).

    Args:
        key: A PRNG key. Use a fresh one for each training step.
        inputs: `[*batch, time, features]`: the inputs or the outputs of a stack.
        rate: The probability of dropping a feature. The rest are scaled by `1 / (1 - rate)`.
        time_major: Whether time is the first axis.

    Returns:
        An array of the shape and type of `inputs`, or float32 for integers.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from jax_rnn import research
        >>> x = research.variational_dropout(jax.random.key(0), jnp.ones((2, 5, 8)), 0.5)
        >>> bool((x[:, 0] == x[:, 4]).all())
        True
    """
    inputs = jnp.asarray(as_features("inputs", inputs))
    if not jnp.issubdtype(inputs.dtype, jnp.floating):
        inputs = inputs.astype(jnp.float32)
    if inputs.ndim < 2:
        raise ValueError(
            f"`inputs` has shape {inputs.shape}, but must be [*batch, time, features]."
        )
    mask_shape = list(inputs.shape)
    mask_shape[0 if as_flag("time_major", time_major) else -2] = 1
    return drop(as_key("key", key), inputs, as_rate("rate", rate), tuple(mask_shape))


def drop_connect(
    key: jax.Array, spec: GatedSpec, params: ParamsLike, rate: float
) -> Params | jax.Array:
    """Drops elements of the recurrent matrices, as in the AWD-LSTM (Merity et al., 2018).

    Call it inside the loss function, and pass the result to any function that takes `params`.

    Args:
        key: A PRNG key. Use a fresh one for each training step.
        spec: The stack.
        params: Its parameters, as a tuple or as one vector.
        rate: The probability of dropping a weight. The rest are scaled by `1 / (1 - rate)`.

    Returns:
        Parameters in the form that they came in, with only `w_hh` changed.

    Examples:
        >>> import jax, jax_rnn
        >>> from jax_rnn import research
        >>> spec, key = jax_rnn.GRUSpec(3, 8), jax.random.key(0)
        >>> (cell,) = research.drop_connect(key, spec, jax_rnn.init(key, spec), 0.5)
        >>> bool(cell.w_ih.all()), bool(cell.w_hh.all())
        (True, False)
    """
    check_spec(spec)
    if not isinstance(spec, GatedSpec):
        raise TypeError(f"`drop_connect` masks `w_hh`, which a {type(spec).__name__} lacks.")
    key, rate = as_key("key", key), as_rate("rate", rate)
    dropped = tuple(
        cell._replace(w_hh=drop(jax.random.fold_in(key, index), jnp.asarray(cell.w_hh), rate))
        for index, cell in enumerate(as_params(spec, params))
    )
    return to_flat(spec, dropped) if is_flat(params) else dropped
