"""Beam search. Shapes use B for the batch, K for the beams and V for the vocabulary."""

import functools
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_rnn._base.export_names import serializable
from jax_rnn._base.rows import at_least_float32, reshape_rows, split_rows_like
from jax_rnn._base.sharding import vary_like
from jax_rnn._base.tracing import call_cached
from jax_rnn._base.types import ArrayOrList, PyTree
from jax_rnn._base.watch import call_watched
from jax_rnn._checks.scalars import as_flag, as_size
from jax_rnn.decoding._checks import (
    State,
    Step,
    as_end_token,
    as_integers,
    as_start,
    as_state,
    call_step,
    check_function,
)
from jax_rnn.decoding._rows import (
    Tree,
    log_probabilities,
    pick,
    select_rows,
)
from jax_rnn.decoding._scores import Candidates, ScoreFn, penalized_score
from jax_rnn.decoding._tree import backtrack


@serializable("jax_rnn.decoding.BeamTrace")
class BeamTrace(NamedTuple):
    """What the beam held after each step, laid out for `gather_tree`.

    Attributes:
        ids: `[max_steps, batch, beams]`, the token that each slot took.
        parents: `[max_steps, batch, beams]`, the slot that it extended.
        scores: `[max_steps, batch, beams]`, its score.
        num_steps: The steps that ran. Later ones hold the end token, the same slot and -inf.
    """

    ids: Array
    parents: Array
    scores: Array
    num_steps: Array


@serializable("jax_rnn.decoding.BeamResult")
class BeamResult(NamedTuple, Generic[State]):
    """Each row's hypotheses, best first.

    If there are fewer than `beam_size`, the rest are empty and unfinished, and score -inf. A
    hypothesis whose logits ban every token is dropped. One whose logits hold a NaN stops there,
    unfinished, and comes first with a score of NaN.

    Attributes:
        tokens: `[batch, beams, max_steps]`, without the start token. They are padded with the end
            token, or with -1 if there is none.
        lengths: `[batch, beams]`, counting the end token.
        log_probs: `[batch, beams]`, each hypothesis's log-probability under the model.
        finished: `[batch, beams]`, true where the hypothesis took the end token.
        state: Each hypothesis's state after the step that gave its last token, with
            `[batch, beams]` first in each leaf.
        scores: `[batch, beams]`, what they are ranked by.
        trace: The course of the search.
    """

    tokens: Array
    lengths: Array
    log_probs: Array
    finished: Array
    state: State
    scores: Array
    trace: BeamTrace


class _Hypotheses(NamedTuple):
    """K hypotheses a row, with `[B * K]` first in each leaf. An empty slot scores -inf."""

    scores: Array
    log_probs: Array
    lengths: Array
    finished: Array
    last_token: Array
    slot: Array  # Where the trace holds the last token: at step `lengths - 1`, in this slot.
    state: PyTree


class _Search(NamedTuple):
    beam: _Hypotheses
    fallen: _Hypotheses | None  # The best finished hypotheses that have left the beam.
    trace: BeamTrace


def beam_search(
    step: Step[State],
    state: State,
    start_tokens: ArrayOrList,
    *,
    end_token: ArrayLike | None = None,
    max_steps: int,
    beam_size: int,
    length_penalty: ArrayLike = 0.0,
    score_fn: ScoreFn[State] | None = None,
    keep_finished: bool = True,
) -> BeamResult[State]:
    """Keeps each row's best `beam_size` hypotheses at each step, until all of them have ended.

    Finished hypotheses keep competing with the others for a place in the beam.

    Args:
        step: `step(state, tokens) -> (state, logits)`, called on `batch * beam_size` rows, of which
            row `b * beam_size + k` is beam `k` of row `b`. A logit of -inf bans its token. Let it
            close over what does not change, such as an attention memory.
        state: Any pytree with the batch first in each leaf. The search tiles and reorders it.
        start_tokens: `[batch]`, the first tokens that `step` is given.
        end_token: The token that ends a hypothesis. With None, all take `max_steps` tokens.
        max_steps: The most tokens in a hypothesis. Static under `jit`.
        beam_size: Hypotheses kept for each row. Static under `jit`.
        length_penalty: The score is `log_prob / ((5 + n) / 6) ** length_penalty`, where `n` counts
            the end token.
        score_fn: Another score: `(candidates, state) -> [batch, beams, vocabulary]`, given the
            `Candidates` and the state after the step, with `[batch, beams]` first in each leaf.
            A score of -inf drops its candidate. See `penalized_score`.
        keep_finished: Whether a finished hypothesis that was pushed out of the beam may still be
            in the result. If false, the result is the last beam, as in TensorFlow.

    Examples:
        Token 1 is the likelier start, but token 2 is sure to be followed by the end token, 0.

        >>> import jax.numpy as jnp
        >>> from jax_rnn import decoding
        >>> following = jnp.log(jnp.array([[0.0, 0.6, 0.4], [0.4, 0.3, 0.3], [1.0, 0.0, 0.0]]))
        >>> def step(state, tokens):
        ...     return state, following[tokens]
        >>> result = decoding.beam_search(step, (), [0], end_token=0, max_steps=3, beam_size=2)
        >>> result.tokens[0].tolist()
        [[2, 0, 0], [1, 0, 0]]
    """
    start = jnp.asarray(as_integers("start_tokens", start_tokens, "batch"), jnp.int32)
    search = functools.partial(
        _search,
        step=step,
        end_token=end_token,
        max_steps=as_size("max_steps", max_steps),
        beams=as_size("beam_size", beam_size),
        score_fn=_as_score_fn(score_fn, length_penalty),
        keep_finished=as_flag("keep_finished", keep_finished),
    )
    return call_cached(search, as_state(state, start.shape[0]), start)


def _search(
    state: State,
    start: Array,
    *,
    step: Step[State],
    end_token: ArrayLike | None,
    max_steps: int,
    beams: int,
    score_fn: ScoreFn[State],
    keep_finished: bool,
) -> BeamResult[State]:
    tiled = jax.tree.map(lambda leaf: _tile(leaf, beams), (state, start))
    state, start, logits_type = as_start(step, *tiled)
    end = as_end_token(end_token, logits_type.shape[1])

    slots = _slots(start, beams)
    # All slots start alike, so all but one start empty; otherwise they would stay alike.
    first = jnp.where(slots == 0, 0, -jnp.inf).astype(at_least_float32(logits_type.dtype))
    beam = _Hypotheses(first, first, 0 * slots, jnp.zeros_like(slots, bool), start, slots, state)
    fallen = beam._replace(scores=jnp.full_like(first, -jnp.inf))
    ids, parents, scores = (
        lax.broadcast(array, [max_steps])
        for array in _split([0 * slots + end, slots, fallen.scores], beams)
    )
    trace = BeamTrace(ids, parents, scores, num_steps=jnp.int32(0))

    def unfinished(search: _Search) -> Array:
        return (search.trace.num_steps < max_steps) & _is_live(search.beam).any()

    search = _Search(beam, fallen if keep_finished else None, trace)
    search = lax.while_loop(
        unfinished,
        lambda search: _advance(search, step, score_fn, end, beams),
        vary_like(search, search, logits_type),
    )
    return _result(search, end, beams)


def _as_score_fn(score_fn: ScoreFn[State] | None, length_penalty: ArrayLike) -> ScoreFn[State]:
    if score_fn is None:
        return penalized_score(length_penalty)
    check_function("score_fn", score_fn, "(candidates, state)")
    if isinstance(length_penalty, jax.core.Tracer) or length_penalty != 0:
        raise ValueError(
            "`length_penalty` and `score_fn` are both given, but `score_fn` replaces the default "
            "score. Put the penalty in it, as `penalized_score(length_penalty)` does."
        )
    return score_fn


def _is_live(beam: _Hypotheses) -> Array:
    return ~beam.finished & (beam.scores != -jnp.inf) & ~jnp.isnan(beam.log_probs)


def _advance(search: _Search, step: Step, score_fn: ScoreFn, end: Array, beams: int) -> _Search:
    """Runs one step of the model, and keeps the best K of each row's K * V candidates."""
    beam, fallen, trace = search
    state, logits = call_step(step, beam.state, beam.last_token)
    added = log_probabilities(split_rows_like(logits, beam.scores, logits, gather_rest=True))
    grows = _is_live(beam) & ~jnp.isnan(added).any(1)
    state = select_rows(grows, state, beam.state)
    candidates = _candidates(beam, added, grows, end)
    scores = _score(score_fn, candidates, state, beams)

    best, choices = lax.top_k(_by_row(scores, beams), beams)  # [B, K]
    parents, tokens = jnp.divmod(choices, scores.shape[1])
    empty, grew = _merge(best) == -jnp.inf, _take(grows, parents)

    def of_chosen(values: Array) -> Array:
        return _merge(jnp.take_along_axis(_by_row(values, beams), choices, 1))

    chosen = _Hypotheses(
        scores=_merge(best),
        log_probs=jnp.where(empty, -jnp.inf, of_chosen(candidates.log_probs)),
        lengths=_take(beam.lengths, parents) + grew.astype(jnp.int32),
        finished=jnp.where(grew, _merge(tokens) == end, _take(beam.finished, parents)) & ~empty,
        last_token=_merge(tokens),
        slot=jnp.where(grew, _slots(beam.slot, beams), _take(beam.slot, parents)),
        # What `step` passed through is the same in all of a row's beams, and need not move.
        state=jax.tree.map(
            lambda new, old: new if new is old else _take(new, parents), state, beam.state
        ),
    )
    if fallen is not None:
        kept_from = jnp.where(best == -jnp.inf, -1, parents)
        slots = jnp.arange(beams, dtype=parents.dtype)
        stays = _merge((kept_from[..., None] == slots[None, None]).any(1))
        leaving = beam._replace(
            scores=jnp.where(beam.finished & ~stays, pick(scores, beam.last_token), -jnp.inf),
            state=jax.tree.map(
                lambda new, old, kept: kept if new is old else old, state, beam.state, fallen.state
            ),
        )
        fallen = _best_of(fallen, leaving, beams)
    ids = jnp.where(_split(grew, beams) | (best == -jnp.inf), tokens, end)
    record = functools.partial(lax.dynamic_update_index_in_dim, index=trace.num_steps, axis=0)
    trace = BeamTrace(
        ids=record(trace.ids, ids),
        parents=record(trace.parents, parents),
        scores=record(trace.scores, best),
        num_steps=trace.num_steps + 1,
    )
    return _Search(chosen, fallen, trace)


def _candidates(beam: _Hypotheses, added: Array, grows: Array, end: Array) -> Candidates:
    """Every extension of every hypothesis, `[B * K, V]`.

    One that has ended, or has met a NaN, cannot grow. It is its own only candidate.
    """
    tokens = jnp.arange(added.shape[1], dtype=jnp.int32)[None]
    grows, done, so_far = grows[:, None], beam.finished[:, None], beam.log_probs[:, None]
    is_itself = (tokens == jnp.maximum(end, 0)) & (so_far != -jnp.inf)
    itself = jnp.where(is_itself, jnp.where(done, so_far, jnp.nan), -jnp.inf)
    fields = (
        jnp.where(grows, so_far + added, itself),
        beam.lengths[:, None] + grows.astype(jnp.int32),
        done | (grows & (tokens == end)),
        done,
    )
    return Candidates(*jnp.broadcast_arrays(*fields))


def _score(score_fn: ScoreFn[State], candidates: Candidates, state: State, beams: int) -> Array:
    shown = _split(candidates, beams)
    scores, log_probs = call_watched(score_fn, shown, _split(state, beams)), candidates.log_probs
    if getattr(scores, "shape", None) != shown.log_probs.shape:
        raise ValueError(
            f"`score_fn` must return one score a candidate, of shape {shown.log_probs.shape}, but "
            f"gave {getattr(scores, 'shape', type(scores).__name__)}."
        )
    scores = split_rows_like(_merge(jnp.asarray(scores, log_probs.dtype)), log_probs)
    # A NaN of either sign has to rank first, where it is seen, instead of passing for no candidate.
    scores = jnp.where(jnp.isnan(scores) | jnp.isnan(log_probs), jnp.nan, scores)
    return jnp.where(log_probs == -jnp.inf, -jnp.inf, scores)


def _best_of(first: _Hypotheses, second: _Hypotheses, beams: int) -> _Hypotheses:
    """The best K of each row's hypotheses in both sets. Ties go to the first.

    A leaf that both sets share must be the same in all of a row's slots, and does not move.
    """
    scores = jnp.concatenate(_split([first.scores, second.scores], beams), 1)  # [B, 2K]
    which, slots = jnp.divmod(lax.top_k(scores, beams)[1], beams)
    from_first = _merge(which) == 0

    def take(a: Array, b: Array) -> Array:
        return a if a is b else select_rows(from_first, _take(a, slots), _take(b, slots))

    return jax.tree.map(take, first, second)


def _result(search: _Search, end: Array, beams: int) -> BeamResult:
    beam, fallen, trace = search
    best = _split(beam if fallen is None else _best_of(beam, fallen, beams), beams)
    lengths = jnp.where(best.scores == -jnp.inf, 0, best.lengths)
    tokens = backtrack(trace.ids, trace.parents, best.slot, lengths, end).transpose(1, 2, 0)
    return BeamResult(
        tokens, lengths, best.log_probs, best.finished, best.state, best.scores, trace
    )


def _tile(leaf: Array, beams: int) -> Array:
    """`[B, ...]` to `[B * K, ...]`."""
    return _merge(jnp.moveaxis(lax.broadcast(leaf, [beams]), 0, 1))


def _slots(like: Array, beams: int) -> Array:
    """Each hypothesis's slot, `[B * K]`, laid out over devices as the integers `like` are."""
    return jnp.zeros_like(like) + jnp.arange(like.shape[0], dtype=like.dtype) % beams


def _split(tree: Tree, beams: int) -> Tree:
    """`[B * K, ...]` to `[B, K, ...]`."""
    return jax.tree.map(lambda a: reshape_rows(a, 1, (a.shape[0] // beams, beams)), tree)


def _merge(leaf: Array) -> Array:
    """`[B, K, ...]` to `[B * K, ...]`."""
    return reshape_rows(leaf, 2, (leaf.shape[0] * leaf.shape[1],))


def _by_row(values: Array, beams: int) -> Array:
    """`[B * K, V]` to `[B, K * V]`."""
    return reshape_rows(values, 2, (values.shape[0] // beams, beams * values.shape[1]))


def _take(leaf: Array, slots: Array) -> Array:
    """Reorders `[B * K, ...]` by `[B, K]` slots, row by row, so that no row leaves its device."""
    return _merge(jax.vmap(lambda row, own: row[own])(_split(leaf, slots.shape[1]), slots))
