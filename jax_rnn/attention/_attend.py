"""Scores, alignments and contexts for queries against a memory."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_rnn._checks import as_float_array, as_key
from jax_rnn._sharding import vary_like
from jax_rnn.attention._alignments import hardmax, masked_softmax, monotonic_alignments
from jax_rnn.attention._memory import Memory, check_memory, contract, rows_per_memory
from jax_rnn.attention._params import AttentionParams, check_params
from jax_rnn.attention._spec import Luong, Mechanism, Monotonic


def attend(
    spec: Mechanism,
    params: AttentionParams,
    memory: Memory,
    query: ArrayLike,
    previous: ArrayLike | None = None,
    *,
    key: Array | None = None,
) -> tuple[Array, Array]:
    """Attends to a memory with one query a row, or with a whole sequence of them.

    Args:
        spec: The mechanism.
        params: Its parameters, from `init`.
        memory: `B` memories, from `prepare`.
        query: `[rows, query_size]` or `[rows, time, query_size]`. There may be `B * K` rows, as in
            beam search; row `b * K + k` then reads memory `b`, which is not copied.
        previous: `[rows, positions]`, the alignments before the first query. Only monotonic
            alignments read it, and by default they start at position 0.
        key: Draws `Monotonic.noise`. Without a key there is no noise.

    Returns:
        `(alignments, context)`: `[rows, positions]` and `[rows, memory_size]`, with a time axis
        second if `query` has one. Their type is the promoted one of `query`, `memory` and `params`.
        Both are zero for a memory with no real position.
    """
    params, memory = check_params(spec, params), check_memory(spec, memory)
    query = as_query("query", spec, query, ranks=(2, 3))
    rows, positions = query.shape[0], memory.mask.shape[1]
    if previous is not None:
        previous = jnp.asarray(as_float_array("previous", previous))
        if previous.shape != (rows, positions):
            raise ValueError(
                f"`previous` has shape {previous.shape}, but needs {(rows, positions)}: one "
                "alignment for each row of `query`."
            )
    keys = None if key is None else jax.random.split(as_key("key", key), rows)
    return attend_checked(spec, params, memory, query, previous, keys)


def as_query(name: str, spec: Mechanism, query: Any, ranks: tuple[int, ...]) -> Array:
    """Returns queries as a JAX array, or raises if they do not fit the mechanism."""
    query = jnp.asarray(as_float_array(name, query))
    if query.ndim not in ranks or query.shape[-1] != spec.query_size:
        forms = [f"[rows, {'time, ' * (rank - 2)}{spec.query_size}]" for rank in ranks]
        raise ValueError(
            f"`{name}` has shape {query.shape}, but the spec needs {' or '.join(forms)}. Check "
            "`query_size`."
        )
    return query


def attend_checked(
    spec: Mechanism,
    params: AttentionParams,
    memory: Memory,
    query: Array,
    previous: Array | None,
    row_keys: Array | None,
) -> tuple[Array, Array]:
    """`attend` for checked arguments, with one key a row."""
    batch, positions = memory.mask.shape
    rows, steps = query.shape[0], query.shape[1] if query.ndim == 3 else 1
    # A memory's beams and steps are all just queries against it.
    count = rows_per_memory("query", rows, memory) * steps
    scores = _scores(spec, params, memory.keys, query.reshape(batch, count, spec.query_size))
    mask = memory.mask[:, None]
    if isinstance(spec.alignment, Monotonic):
        if row_keys is not None and spec.alignment.noise:
            shape, dtype = (steps, positions), scores.dtype
            noise = jax.vmap(lambda key: jax.random.normal(key, shape, dtype))(row_keys)
            scores += spec.alignment.noise * noise.reshape(scores.shape)
        p_choose = _step(scores) if spec.alignment.hard else jax.nn.sigmoid(scores)
        p_choose = jnp.where(mask, p_choose, 0).reshape(rows, steps, positions)
        alignments = _read_forward(p_choose, previous).reshape(scores.shape)
    elif spec.alignment == "hardmax":
        alignments = jnp.where(mask, hardmax(jnp.where(mask, scores, -jnp.inf)), 0)
    else:
        alignments = masked_softmax(scores, mask)
    context = contract("bqs,bsm->bqm", alignments, memory.values)
    dtype = jnp.result_type(query, memory.keys, *jax.tree.leaves(params))
    return (
        alignments.reshape(*query.shape[:-1], positions).astype(dtype),
        context.reshape(*query.shape[:-1], spec.memory_size).astype(dtype),
    )


def _scores(spec: Mechanism, params: Any, keys: Array, queries: Array) -> Array:
    """`[batch, queries, positions]` scores, in at least float32."""
    if isinstance(spec, Luong):
        scores = contract("bqu,bsu->bqs", queries, keys)
        if spec.scale:
            scores *= params.gain
    else:
        shifts = contract("bqd,du->bqu", queries, params.query_kernel)
        v = params.v.astype(jnp.result_type(params.v, jnp.float32))
        if spec.normalize:
            shifts += params.bias[None, None]
            squared = jnp.sum(v * v)
            v *= params.gain * lax.rsqrt(jnp.where(squared == 0, 1, squared))
        scores = contract("bqsu,u->bqs", jnp.tanh(keys[:, None] + shifts[:, :, None]), v)
    return scores if params.score_bias is None else scores + params.score_bias


def _step(scores: Array) -> Array:
    """1 where a score is positive and 0 elsewhere. NaN stays NaN, as in soft attention."""
    return lax.stop_gradient(jnp.heaviside(scores, 0).astype(scores.dtype))


def _read_forward(p_choose: Array, previous: Array | None) -> Array:
    """Monotonic alignments for `[rows, time, positions]`; each step starts from the last."""
    rows, steps, positions = p_choose.shape
    if previous is None:
        previous = at_first_position(jnp.zeros((rows, positions), p_choose.dtype))
    previous = previous.astype(p_choose.dtype)
    if steps == 1:
        return monotonic_alignments(p_choose, previous[:, None])

    def advance(previous: Array, p_choose: Array) -> tuple[Array, Array]:
        alignments = monotonic_alignments(p_choose, previous)
        return alignments, alignments

    previous = vary_like(previous, p_choose)
    return lax.scan(advance, previous, p_choose.swapaxes(0, 1))[1].swapaxes(0, 1)


def at_first_position(zeros: Array) -> Array:
    """Alignments like `zeros`, `[rows, positions]`, with all their weight on position 0."""
    return jnp.where(jnp.arange(zeros.shape[1])[None] == 0, 1, zeros)
