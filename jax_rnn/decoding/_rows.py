"""Row-by-row operations that the decoders share."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_rnn._base.rows import Tree, at_least_float32


def select_rows(flags: Array, on_true: Tree, on_false: Tree) -> Tree:
    """Chooses each row from one of two pytrees. A leaf that both share is returned as it is."""

    def select(a: Array, b: Array) -> Array:
        return a if a is b else jnp.where(jnp.expand_dims(flags, range(1, a.ndim)), a, b)

    return jax.tree.map(select, on_true, on_false)


def log_probabilities(logits: Array) -> Array:
    """Normalizes logits in at least float32.

    A logit of -inf stays -inf, even if all do. Those of +inf share all of their row's probability.
    One NaN makes NaN of every token in its row that is not banned.
    """
    logits = logits.astype(at_least_float32(logits.dtype))
    best = lax.stop_gradient(logits.max(-1, keepdims=True))
    shifted = jnp.where(jnp.isinf(best) & (logits == best), 0, logits - best)
    log_probs = shifted - jnp.log(jnp.exp(shifted).sum(-1, keepdims=True))
    return jnp.where(logits == -jnp.inf, -jnp.inf, log_probs)


def pick(values: Array, indices: Array) -> Array:
    """Returns one entry of the last axis of `values` for each of `indices`."""
    return jnp.take_along_axis(values, indices[..., None], -1)[..., 0]
