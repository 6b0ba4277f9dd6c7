"""The two log-probabilities that a transducer's loss needs at each node, in little memory.

The logits, `[batch, time, labels + 1, classes]`, are by far the largest array in training. JAX's
own derivative would keep their softmax, and scatter into two more arrays of their size.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_rnn._base.rows import at_least_float32
from jax_rnn.decoding._rows import pick

_PIECES = 8


@jax.custom_jvp
def log_probabilities_of(
    logits: Array, blanks: Array, labels: Array, real: Array
) -> tuple[Array, Array]:
    """Those of two classes at each node. A node that is not `real` has no derivative."""
    return _picked(logits, blanks, labels, *_normalizer(logits))


@log_probabilities_of.defjvp
def _log_probabilities_jvp(
    primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    logits, blanks, labels, real = primals
    best, rest = _normalizer(logits)

    # Its transpose is one pass from the logits to their gradient, and keeps nothing of their size.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def changes(d_logits: Array) -> tuple[Array, Array]:
        d_logits = jnp.where(real[..., None], d_logits.astype(best.dtype), 0)
        log_probs = _shifted(logits, best) - rest[..., None]
        mean = (jnp.exp(jnp.where(real[..., None], log_probs, 0)) * d_logits).sum(-1)
        classes = lax.broadcasted_iota(jnp.int32, (1, 1, 1, logits.shape[3]), 3)

        def change(ids: Array) -> Array:
            return jnp.where(classes == ids[..., None], d_logits, 0).sum(-1) - mean

        return change(blanks), change(labels)

    return _picked(logits, blanks, labels, best, rest), changes(tangents[0])


def _picked(
    logits: Array, blanks: Array, labels: Array, best: Array, rest: Array
) -> tuple[Array, Array]:
    of_blank, of_label = (pick(logits, ids).astype(best.dtype) for ids in (blanks, labels))
    return of_blank - best - rest, of_label - best - rest


def _shifted(logits: Array, best: Array) -> Array:
    return logits.astype(best.dtype) - best[..., None]


def _normalizer(logits: Array) -> tuple[Array, Array]:
    """The log of the summed exponentials, as the largest logit and the rest, to keep its digits."""
    best = lax.stop_gradient(logits).max(-1).astype(at_least_float32(logits.dtype))
    all_banned = best == -jnp.inf
    best = jnp.where(all_banned, 0, best)
    time = logits.shape[1]
    in_pieces = logits.dtype != best.dtype and not jax.export.is_symbolic_dim(time) and time > 1
    total = (_sum_in_pieces if in_pieces else _sum_of_exponentials)(logits, best)
    return best, jnp.log(jnp.where(all_banned, 1, total))


def _sum_of_exponentials(logits: Array, best: Array) -> Array:
    return jnp.exp(_shifted(logits, best)).sum(-1)


@jax.custom_jvp
def _sum_in_pieces(logits: Array, best: Array) -> Array:
    """The same for a half type. XLA's CPU code writes out what it sums, here twice as wide."""
    time = logits.shape[1]
    size = -(-time // _PIECES)
    bits = lax.bitcast_convert_type(logits, jnp.uint16)  # It would widen all bfloat16 beforehand.

    def add_piece(index: Array, totals: Array) -> Array:
        # The last piece is moved back to fit, and so may overlap the one before.
        piece, its_best = (lax.dynamic_slice_in_dim(a, index * size, size, 1) for a in (bits, best))
        total = _sum_of_exponentials(lax.bitcast_convert_type(piece, logits.dtype), its_best)
        return lax.dynamic_update_slice_in_dim(totals, total, index * size, 1)

    return lax.fori_loop(0, -(-time // size), add_piece, jnp.zeros_like(best))


_sum_in_pieces.defjvp(functools.partial(jax.jvp, _sum_of_exponentials))
