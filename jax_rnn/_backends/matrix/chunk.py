"""The steps of a chunk as matrix products.

With `u` for what a step writes, which is its value unless there is a `beta`, and `D[i, j]` for the
decay after step `j` and up to step `i`, a chunk that starts from `S` computes

    y[i] = S^T D[i, start] q[i] + sum over j <= i of (q[i] . D[i, j] k[j]) u[j]
    u[i] = beta[i] (v[i] - S^T D[i, start] k[i] - sum over j < i of (k[i] . D[i, j] k[j]) u[j])

Each `D` is the exponential of a sum of exactly its own steps' logarithms. A difference of running
sums would lose a small decay that follows a large one.
"""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jax_rnn._cells.matrix_step import MatrixInputs

_LEAST_LOG = -1e4  # As good as -inf, and it can be multiplied by 0.
_EXACT = lax.Precision.HIGHEST

# From `x` and a precision to `x[i] . D[i, j] k[j]`. It is right where j <= i.
_Scores: TypeAlias = Callable[[jax.Array, lax.Precision | None], jax.Array]


def run_chunks(
    state: jax.Array, inputs: MatrixInputs, restart: jax.Array | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Runs chunks of C steps, where C is a power of 2. All that can be is done for all at once.

    Args:
        state: `[rows, heads, K, V]`.
        inputs: `[chunks, rows, heads, C, size]`, all finite but for the query and a log of -inf.
        restart: `[chunks, rows, 1, C, 1]`.

    Returns:
        The last state, the outputs, and `[chunks, rows, heads, C, 1]` flags of where the state
        overflowed. That reaches no other sequence, but the results in its own mean nothing.
    """
    query, key, value, log_decay, beta = inputs
    later, earlier = _pairs(key.shape[-2])
    related, sees_start, reaches_end = later >= earlier, None, None
    if restart is not None:
        sequence = related.astype(jnp.float32) @ restart.astype(jnp.float32)
        related = lax.broadcast_to_rank(related, sequence.ndim) & (sequence == sequence.mT)
        sees_start, reaches_end = sequence == 0, sequence == sequence[..., -1:, :]
    from_start, to_end, scores = _decays(log_decay, key)

    # What a step writes is `written - erasers @ S`.
    written, erasers, overflowed = value, None, jnp.zeros_like(value[..., :1], bool)
    if beta is not None:
        overlaps = _only(related & _like(related, later > earlier), beta * scores(key, _EXACT))
        inverse = _unit_inverse(overlaps)
        overflowed = ~(abs(inverse) < _largest_factor(inverse)).all(-1, keepdims=True)
        solver = inverse * beta.mT
        written = _exactly(solver, value)
        erasers = _exactly(solver, _only(sees_start, key * from_start))

    # Only this goes from chunk to chunk. There are few, and a loop would launch more kernels.
    decay, keys_at_end = from_start[..., -1:, :].mT, _only(reaches_end, key * to_end)
    states, writes = [state], []
    for chunk in range(len(value)):
        is_seen, write = None if sees_start is None else sees_start[chunk], written[chunk]
        if erasers is None:
            gain = keys_at_end[chunk].mT @ write
        else:
            write -= _only(is_seen, _exactly(erasers[chunk], state))
            gain = _exactly(keys_at_end[chunk].mT, only_finite(write))
        is_kept = None if is_seen is None else is_seen[..., -1:, :]
        state = _only(is_kept, decay[chunk] * state) + gain
        states.append(state)
        writes.append(write)

    ends_finite = jnp.isfinite(jnp.stack(states[1:])).all((-2, -1), keepdims=True)
    overflowed |= ~ends_finite & _like(ends_finite, later[:, :1] == len(later) - 1)
    if beta is not None:
        overflowed |= ~jnp.isfinite(jnp.stack(writes)).all(-1, keepdims=True)
        written = only_finite(jnp.stack(writes))
    recalled = _only(sees_start, (query * from_start) @ jnp.stack(states[:-1]))
    return state, recalled + _only(related, scores(query, None)) @ written, overflowed


def only_finite(array: jax.Array) -> jax.Array:
    """Zeros in place of NaN and infinities, which a product with zero would not remove."""
    return jnp.where(jnp.isfinite(array), array, 0)


def _exactly(left: jax.Array, right: jax.Array) -> jax.Array:
    """For the delta rule's feedback, which an accelerator's rounding could make diverge."""
    return jnp.matmul(left, right, precision=_EXACT)


def _only(flags: jax.Array | None, array: jax.Array) -> jax.Array:
    return array if flags is None else jnp.where(_like(array, flags), array, 0)


def _like(array: jax.Array, pattern: jax.Array) -> jax.Array:
    return lax.broadcast_to_rank(pattern, array.ndim)


def _pairs(size: int) -> tuple[jax.Array, jax.Array]:
    """The row and the column of each entry of a square."""
    rows = lax.broadcasted_iota(jnp.int32, (size, size), 0)
    return rows, rows.T


def _halves(size: int) -> list[int]:
    return [2**level for level in range(size.bit_length() - 1)]


def _across_the_middle(size: int, half: int) -> jax.Array:
    """The pairs of steps that lie in the second and in the first half of one block."""
    later, earlier = _pairs(size)
    return (later > earlier) & ((later ^ earlier) // half == 1)


def _decays(log_decay: jax.Array | None, key: jax.Array) -> tuple[jax.Array, jax.Array, _Scores]:
    """`D[i, start]`, `D[end, j]`, and the scores under this kind of decay."""
    if log_decay is None:
        ones = jnp.ones_like(key[..., :1])
        return ones, ones, lambda x, precision: jnp.matmul(x, key.mT, precision=precision)
    logs = jnp.where(log_decay < _LEAST_LOG, _LEAST_LOG, log_decay)
    return (_decays_by_head if logs.shape[-1] == 1 else _decays_by_key)(logs, key)


def _decays_by_head(logs: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array, _Scores]:
    size = key.shape[-2]
    step, term = _pairs(size)

    def decay_over(ranges: jax.Array) -> jax.Array:
        ones = ranges.astype(logs.dtype)
        return jnp.exp(jnp.einsum("...m,sm->...s", logs[..., 0], ones, precision=_EXACT))

    ranges = (term <= step)[:, None] & (term > step)[None]
    between = decay_over(ranges.reshape(size * size, size)).reshape(*key.shape[:-1], size)

    def scores(x: jax.Array, precision: lax.Precision | None) -> jax.Array:
        return jnp.matmul(x, key.mT, precision=precision) * between

    return decay_over(term <= step)[..., None], decay_over(term > step)[..., None], scores


def _decays_by_key(logs: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array, _Scores]:
    """These decays must go into a product's factors.

    Each pair of steps lies across the middle of just one block of 2, 4, 8, ... steps, and both can
    decay to that middle.
    """
    size = key.shape[-2]
    step, term = _pairs(size)
    ranges = [term <= step, term > step, *(_to_the_middle(size, half) for half in _halves(size))]
    ones = jnp.concatenate(ranges).astype(logs.dtype)
    # With a batch of matrices, XLA transposes nothing.
    ones = jnp.broadcast_to(ones, (*logs.shape[:-2], *ones.shape))
    decays = jnp.exp(jnp.matmul(ones, logs, precision=_EXACT))
    from_start, to_end, *others = jnp.split(decays, len(ranges), axis=-2)
    to_middles = dict(zip(_halves(size), others, strict=True))
    keys_at_middles = {half: key * decay for half, decay in to_middles.items()}

    def scores(x: jax.Array, precision: lax.Precision | None) -> jax.Array:
        total = jnp.zeros((*key.shape[:-1], size), key.dtype)
        if x is not key:  # Nothing reads a key's score with itself.
            total = jnp.matmul(x, key.mT, precision=precision)
        for half, keys in keys_at_middles.items():
            left = keys if x is key else x * to_middles[half]
            products = jnp.matmul(left, keys.mT, precision=precision)
            total = jnp.where(_like(x, _across_the_middle(size, half)), products, total)
        return total

    return from_start, to_end, scores


def _to_the_middle(size: int, half: int) -> jax.Array:
    """For each step, those whose decays act between it and the middle of its block."""
    step, term = _pairs(size)
    return (step // half == term // half) & ((term <= step) == (step // half % 2 == 1))


def _largest_factor(array: jax.Array) -> float:
    """No product of two chunks' matrices overflows if their entries are this small."""
    return (float(jnp.finfo(array.dtype).max) / (2 * array.shape[-1])) ** 0.5


@jax.custom_vjp
def _unit_inverse(lower: jax.Array) -> jax.Array:
    """The inverse of `1 + lower`, by doubling its diagonal blocks. Huge entries are clipped.

    A gradient through `solve_triangular` can hang on a CPU, where LAPACK's calls wait on the
    thread pool that they fill.
    """
    size, bound = lower.shape[-1], _largest_factor(lower)

    def bounded(array: jax.Array) -> jax.Array:
        return jnp.clip(array, -bound, bound)

    lower = bounded(jnp.where(jnp.isnan(lower), bound, lower))
    inverse = _like(lower, jnp.eye(size, dtype=lower.dtype))
    inverse -= _only(_across_the_middle(size, 1), lower)
    for half in _halves(size)[1:]:
        corners = _only(_across_the_middle(size, half), lower)
        left = bounded(_exactly(inverse, corners))
        inverse = bounded(inverse - _exactly(left, inverse))
    return inverse


def _inverse_gradient(inverse: jax.Array, cotangent: jax.Array) -> tuple[jax.Array]:
    return (-_exactly(_exactly(inverse.mT, cotangent), inverse.mT),)


_unit_inverse.defvjp(lambda lower: (_unit_inverse(lower),) * 2, _inverse_gradient)
