"""Row-by-row operations that the decoders share."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def select_rows(flags: Array, on_true: Any, on_false: Any) -> Any:
    """Chooses each row from one of two pytrees. A leaf that both share is returned as it is."""

    def select(a: Array, b: Array) -> Array:
        return a if a is b else jnp.where(flags.reshape(flags.shape + (1,) * (a.ndim - 1)), a, b)

    return jax.tree.map(select, on_true, on_false)


def log_probabilities(logits: Array) -> Array:
    """Normalizes logits in at least float32. A row that bans every token stays at -inf."""
    logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
    return jnp.where(logits == -jnp.inf, -jnp.inf, jax.nn.log_softmax(logits))


def pick(values: Array, indices: Array) -> Array:
    """Returns one entry of the last axis of `values` for each of `indices`."""
    return jnp.take_along_axis(values, indices[..., None], -1)[..., 0]
