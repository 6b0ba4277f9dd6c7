"""Alignments and contexts for queries against a memory."""

from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_rnn._base.rows import at_least_float32, reshape_rows, split_rows_like
from jax_rnn._base.sharding import vary_like
from jax_rnn._base.types import PyTree, StepFn
from jax_rnn._checks.arrays import as_float_array, as_key
from jax_rnn.attention._alignments import hardmax, masked_softmax, monotonic_alignments
from jax_rnn.attention._memory import Memory, check_memory, contract, rows_per_memory
from jax_rnn.attention._params import MechanismParams, check_params
from jax_rnn.attention._scores import content_scores, location_scores
from jax_rnn.attention._spec import Alignment, LocationSensitive, Mechanism, Monotonic


def attend(
    spec: Mechanism,
    params: MechanismParams,
    memory: Memory,
    query: ArrayLike,
    previous: ArrayLike | None = None,
    *,
    coverage: ArrayLike | None = None,
    key: Array | None = None,
) -> tuple[Array, Array]:
    """Attends to a memory with one query a row, or with a whole sequence of them.

    Args:
        spec: The mechanism.
        params: Its parameters, from `init`.
        memory: `B` memories, from `prepare`.
        query: `[rows, query_size]` or `[rows, time, query_size]`. There may be `B * K` rows, as in
            beam search; row `b * K + k` then reads memory `b`, which is not copied.
        previous: `[rows, positions]`, the alignments before the first query, which
            `LocationSensitive` and `Monotonic` read. By default they are zeros, except that
            monotonic ones start at position 0.
        coverage: `[rows, positions]`, the sum of all earlier alignments, `previous` included. Only
            `LocationSensitive` reads it, and by default it is zero. In a sequence of queries, each
            one's alignments are the next one's `previous`, and are added to its `coverage`.
        key: Draws `Monotonic.noise`. Without a key there is no noise.

    Returns:
        `(alignments, context)`: `[rows, positions]` and `[rows, memory_size]`, with a time axis
        second if `query` has one. Their type is the promoted one of `query`, `memory` and `params`.
        Both are zero for a memory with no real position.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from jax_rnn import attention
        >>> spec = attention.Luong(query_size=3, memory_size=4)
        >>> params = attention.init(jax.random.key(0), spec)
        >>> memory = attention.prepare(spec, params, jnp.ones((1, 3, 4)), seq_lengths=[2])
        >>> alignments, context = attention.attend(spec, params, memory, jnp.ones((1, 3)))
        >>> alignments.tolist(), context.shape
        ([[0.5, 0.5, 0.0]], (1, 4))
    """
    params, memory = check_params(spec, params), check_memory(spec, memory)
    query = as_query("query", spec, query, ranks=(2, 3))
    shape = query.shape[0], memory.mask.shape[1]
    previous = _as_alignments("previous", previous, shape)
    coverage = _as_alignments("coverage", coverage, shape)
    keys = None if key is None else jax.random.split(as_key("key", key), shape[0])
    return attend_checked(spec, params, memory, query, previous, coverage, keys)


def _as_alignments(name: str, value: ArrayLike | None, shape: tuple[int, int]) -> Array | None:
    if value is None:
        return None
    array = jnp.asarray(as_float_array(name, value))
    if array.shape != shape:
        raise ValueError(
            f"`{name}` has shape {array.shape}, but needs {shape}: one alignment for each row of "
            "`query`."
        )
    return array


def as_query(name: str, spec: Mechanism, query: object, ranks: tuple[int, ...]) -> Array:
    """Returns queries as a JAX array, or raises if they do not fit the mechanism."""
    array = jnp.asarray(as_float_array(name, query))
    if array.ndim not in ranks or array.shape[-1] != spec.query_size:
        forms = [f"[rows, {'time, ' * (rank - 2)}{spec.query_size}]" for rank in ranks]
        raise ValueError(
            f"`{name}` has shape {array.shape}, but the spec needs {' or '.join(forms)}. Check "
            "`query_size`."
        )
    return array


def attend_checked(
    spec: Mechanism,
    params: MechanismParams,
    memory: Memory,
    query: Array,
    previous: Array | None,
    coverage: Array | None,
    row_keys: Array | None,
) -> tuple[Array, Array]:
    """`attend` for checked arguments, with one key a row."""
    batch, positions = memory.mask.shape
    beams = rows_per_memory("query", query.shape[0], memory)
    queries = query if query.ndim == 3 else query[:, None]
    rows, steps, _ = queries.shape
    dtype = jnp.result_type(query, memory.keys, *jax.tree.leaves(params))
    zeros, noise = jnp.zeros((rows, positions), at_least_float32(dtype)), None
    if previous is None:
        previous = at_first_position(zeros) if isinstance(spec.alignment, Monotonic) else zeros
    if isinstance(spec.alignment, Monotonic) and row_keys is not None and spec.alignment.noise:
        draws = jax.vmap(lambda key: jax.random.normal(key, (steps, positions), zeros.dtype))
        noise = spec.alignment.noise * draws(row_keys)
    past = previous.astype(zeros.dtype), zeros if coverage is None else coverage.astype(zeros.dtype)

    # From here on, a memory's beams have an axis of their own: `[batch, beams, ...]`.
    by_row, memory = split_rows_like(((queries, noise, past), memory), queries, memory)
    grouped = jax.tree.map(lambda array: reshape_rows(array, 1, (batch, beams)), by_row)
    align = _align_in_turn if isinstance(spec, LocationSensitive) else _align_at_once
    alignments = align(spec, params, memory, *grouped)
    context = contract("bkts,bsm->bktm", alignments, memory.values)
    return (
        reshape_rows(alignments, 3, query.shape[:-1]).astype(dtype),
        reshape_rows(context, 3, query.shape[:-1]).astype(dtype),
    )


_Past: TypeAlias = tuple[Array, Array]  # The previous alignments, and the coverage.


def _align_at_once(
    spec: PyTree, params: PyTree, memory: Memory, queries: Array, noise: Array | None, past: _Past
) -> Array:
    """`[batch, beams, time, positions]` alignments, where scores need no earlier alignments."""
    scores = content_scores(spec, params, memory.keys, queries)
    weights = _weights(spec.alignment, scores, noise, memory.mask)
    return _read_forward(weights, past[0]) if isinstance(spec.alignment, Monotonic) else weights


@jax.jit  # Otherwise an eager call would compile the loop afresh.
def _align_in_turn(
    spec: PyTree, params: PyTree, memory: Memory, queries: Array, noise: Array | None, past: _Past
) -> Array:
    """The same, where each query's scores depend on the alignments before it."""

    def advance(past: _Past, step: tuple[Array, Array | None]) -> tuple[_Past, Array]:
        (previous, coverage), (query, noise) = past, step
        scores = location_scores(params, memory, query, previous, coverage)
        alignments = _weights(spec.alignment, scores, noise, memory.mask)
        if isinstance(spec.alignment, Monotonic):
            alignments = monotonic_alignments(alignments, previous)
        return (alignments, coverage + alignments), alignments

    return _over_time(
        advance, vary_like(past, past, params, memory, queries, noise), (queries, noise)
    )


def _weights(alignment: Alignment, scores: Array, noise: Array | None, mask: Array) -> Array:
    """Alignments, or for `Monotonic` the chance of stopping at each position."""
    mask = jnp.expand_dims(mask, range(1, scores.ndim - 1))
    if isinstance(alignment, Monotonic):
        scores = scores if noise is None else scores + noise
        return jnp.where(mask, _step(scores) if alignment.hard else jax.nn.sigmoid(scores), 0)
    if alignment == "hardmax":
        return jnp.where(mask, hardmax(jnp.where(mask, scores, -jnp.inf)), 0)
    return masked_softmax(scores, mask)


def _step(scores: Array) -> Array:
    """1 where a score is positive and 0 elsewhere. NaN stays NaN, as in soft attention."""
    return lax.stop_gradient(jnp.heaviside(scores, 0).astype(scores.dtype))


@jax.jit
def _read_forward(p_choose: Array, previous: Array) -> Array:
    """Monotonic alignments over time; each step starts from the last."""

    def advance(previous: Array, p_choose: Array) -> tuple[Array, Array]:
        alignments = monotonic_alignments(p_choose, previous)
        return alignments, alignments

    return _over_time(advance, vary_like(previous, p_choose), p_choose)


def _over_time(advance: StepFn, past: PyTree, steps: PyTree) -> Array:
    """Scans over axis 2. A single step, as in a decoder, needs no loop."""
    steps = jax.tree.map(lambda array: jnp.moveaxis(array, 2, 0), steps)
    if jax.tree.leaves(steps)[0].shape[0] == 1:
        return advance(past, jax.tree.map(lambda array: array[0], steps))[1][:, :, None]
    return jnp.moveaxis(lax.scan(advance, past, steps)[1], 0, 2)


def at_first_position(zeros: Array) -> Array:
    """Alignments like `zeros`, `[rows, positions]`, with all their weight on position 0."""
    return jnp.where(jnp.arange(zeros.shape[1])[None] == 0, 1, zeros)
