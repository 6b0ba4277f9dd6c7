"""Beam search. Shapes use B for the batch, K for the beams and V for the vocabulary."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_rnn._sharding import vary_like
from jax_rnn._spec import as_flag, as_size
from jax_rnn.decoding._checks import Step, as_end_token, as_integers, as_state, call_step
from jax_rnn.decoding._rows import log_probabilities, select_rows
from jax_rnn.decoding._scores import Candidates, ScoreFn, penalized_score
from jax_rnn.decoding._tree import backtrack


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


class BeamResult(NamedTuple):
    """Each row's hypotheses, best first.

    If there are fewer than `beam_size`, the rest are empty and unfinished, and score -inf.

    Attributes:
        tokens: `[batch, beams, max_steps]`, without the start token and padded with the end token.
        lengths: `[batch, beams]`, counting the end token.
        log_probs: `[batch, beams]`, each hypothesis's log-probability under the model.
        finished: `[batch, beams]`, false where `max_steps` came before an end token.
        state: Each hypothesis's state after the step that gave its last token, with
            `[batch, beams]` first in each leaf.
        scores: `[batch, beams]`, what they are ranked by.
        trace: The course of the search.
    """

    tokens: Array
    lengths: Array
    log_probs: Array
    finished: Array
    state: Any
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
    state: Any


class _Search(NamedTuple):
    beam: _Hypotheses
    fallen: _Hypotheses | None  # The best finished hypotheses that have left the beam.
    trace: BeamTrace


def beam_search(
    step: Step,
    state: Any,
    start_tokens: ArrayLike,
    *,
    end_token: ArrayLike,
    max_steps: int,
    beam_size: int,
    length_penalty: ArrayLike = 0.0,
    score_fn: ScoreFn | None = None,
    keep_finished: bool = True,
) -> BeamResult:
    """Keeps each row's best `beam_size` hypotheses at each step, until all of them have ended.

    Finished hypotheses keep competing with the others for a place in the beam.

    Args:
        step: `step(state, tokens) -> (state, logits)`, called on `batch * beam_size` rows, of which
            row `b * beam_size + k` is beam `k` of row `b`. A logit of -inf bans its token. Let it
            close over what does not change, such as an attention memory.
        state: Any pytree with the batch first in each leaf. The search tiles and reorders it.
        start_tokens: `[batch]`, the first tokens that `step` is given.
        end_token: The token that ends a hypothesis.
        max_steps: The most tokens in a hypothesis. Static under `jit`.
        beam_size: Hypotheses kept for each row. Static under `jit`.
        length_penalty: The score is `log_prob / ((5 + n) / 6) ** length_penalty`, where `n` counts
            the end token.
        score_fn: Another score: `(candidates, state) -> [batch, beams, vocabulary]`, given the
            `Candidates` and the state after the step, with `[batch, beams]` first in each leaf.
            A score of -inf drops its candidate. See `penalized_score`.
        keep_finished: Whether a finished hypothesis that was pushed out of the beam may still be
            in the result. If false, the result is the last beam, as in TensorFlow.
    """
    start = jnp.asarray(as_integers("start_tokens", start_tokens, "batch"), jnp.int32)
    max_steps, beams = as_size("max_steps", max_steps), as_size("beam_size", beam_size)
    score_fn = _as_score_fn(score_fn, length_penalty)
    batch = start.shape[0]
    state, start = jax.tree.map(lambda a: _tile(a, beams), (as_state(state, batch), start))
    end, logits_type = as_end_token(end_token, step, state, start)
    dtype = jnp.promote_types(logits_type.dtype, jnp.float32)

    slots = jnp.tile(jnp.arange(beams, dtype=jnp.int32), batch)
    # All slots start alike, so all but one start empty; otherwise they would stay alike.
    first = jnp.where(slots == 0, 0, -jnp.inf).astype(dtype)
    beam = _Hypotheses(first, first, 0 * slots, jnp.zeros_like(slots, bool), start, slots, state)
    fallen = beam._replace(scores=jnp.full_like(first, -jnp.inf))
    shape = (max_steps, batch, beams)
    trace = BeamTrace(
        ids=jnp.full(shape, end),
        parents=jnp.broadcast_to(slots.reshape(batch, beams), shape),
        scores=jnp.full(shape, -jnp.inf, dtype),
        num_steps=jnp.int32(0),
    )

    def unfinished(search: _Search) -> Array:
        return (search.trace.num_steps < max_steps) & _is_live(search.beam).any()

    search = _Search(beam, fallen if as_flag("keep_finished", keep_finished) else None, trace)
    search = lax.while_loop(
        unfinished,
        lambda search: _advance(search, step, score_fn, end, beams),
        vary_like(search, search, logits_type),
    )
    return _result(search, end, beams)


def _as_score_fn(score_fn: Any, length_penalty: Any) -> ScoreFn:
    if score_fn is None:
        return penalized_score(length_penalty)
    if not callable(score_fn):
        raise TypeError(f"`score_fn` must be a function (candidates, state), but got {score_fn!r}.")
    if isinstance(length_penalty, jax.core.Tracer) or length_penalty != 0:
        raise ValueError(
            "`length_penalty` and `score_fn` are both given, but `score_fn` replaces the default "
            "score. Put the penalty in it, as `penalized_score(length_penalty)` does."
        )
    return score_fn


def _is_live(beam: _Hypotheses) -> Array:
    return ~beam.finished & (beam.scores != -jnp.inf)


def _advance(search: _Search, step: Step, score_fn: ScoreFn, end: Array, beams: int) -> _Search:
    """Runs one step of the model, and keeps the best K of each row's K * V candidates."""
    beam, fallen, trace = search
    state, logits = call_step(step, beam.state, beam.last_token)
    state = select_rows(beam.finished, beam.state, state)
    candidates = _candidates(beam, logits, end)
    scores = _score(score_fn, candidates, state, beams)

    rows, vocabulary = scores.shape
    best, choices = lax.top_k(scores.reshape(rows // beams, beams * vocabulary), beams)  # [B, K]
    parents, tokens = jnp.divmod(choices, vocabulary)
    sources, last_token = _flat_rows(parents, beams), tokens.reshape(rows)
    empty, slots = best.reshape(rows) == -jnp.inf, jnp.arange(rows, dtype=jnp.int32) % beams
    chosen = _Hypotheses(
        scores=best.reshape(rows),
        log_probs=jnp.where(empty, -jnp.inf, candidates.log_probs[sources, last_token]),
        lengths=candidates.lengths[sources, last_token],
        finished=(last_token == end) & ~empty,
        last_token=last_token,
        slot=jnp.where(beam.finished[sources], beam.slot[sources], slots),
        # What `step` passed through is the same in all of a row's beams, and need not move.
        state=jax.tree.map(lambda new, old: new if new is old else new[sources], state, beam.state),
    )
    if fallen is not None:
        stays = jnp.zeros_like(empty).at[jnp.where(empty, rows, sources)].set(True, mode="drop")
        leaving = beam._replace(
            scores=jnp.where(beam.finished & ~stays, scores[:, end], -jnp.inf),
            state=jax.tree.map(
                lambda new, old, kept: kept if new is old else old, state, beam.state, fallen.state
            ),
        )
        fallen = _best_of(fallen, leaving, beams)
    trace = BeamTrace(
        ids=trace.ids.at[trace.num_steps].set(tokens),
        parents=trace.parents.at[trace.num_steps].set(parents),
        scores=trace.scores.at[trace.num_steps].set(best),
        num_steps=trace.num_steps + 1,
    )
    return _Search(chosen, fallen, trace)


def _candidates(beam: _Hypotheses, logits: Array, end: Array) -> Candidates:
    """Every extension of every hypothesis, `[B * K, V]`."""
    ends = jnp.arange(logits.shape[1])[None] == end
    live, done = _is_live(beam)[:, None], beam.finished[:, None]
    added = jnp.where(live, log_probabilities(logits), jnp.where(done & ends, 0, -jnp.inf))
    fields = beam.log_probs[:, None] + added, beam.lengths[:, None] + ~done, done | ends, done
    return Candidates(*jnp.broadcast_arrays(*fields))


def _score(score_fn: ScoreFn, candidates: Candidates, state: Any, beams: int) -> Array:
    shown = _split(candidates, beams)
    scores, log_probs = score_fn(shown, _split(state, beams)), candidates.log_probs
    if getattr(scores, "shape", None) != shown.log_probs.shape:
        raise ValueError(
            f"`score_fn` must return one score a candidate, of shape {shown.log_probs.shape}, but "
            f"gave {getattr(scores, 'shape', type(scores).__name__)}."
        )
    scores = scores.reshape(log_probs.shape).astype(log_probs.dtype)
    # A NaN of either sign has to rank first, where it is seen, instead of passing for no candidate.
    scores = jnp.where(jnp.isnan(scores), jnp.nan, scores)
    return jnp.where(log_probs == -jnp.inf, -jnp.inf, scores)


def _best_of(first: _Hypotheses, second: _Hypotheses, beams: int) -> _Hypotheses:
    """The best K of each row's hypotheses in both sets. Ties go to the first.

    A leaf that both sets share must be the same in all of a row's slots, and does not move.
    """
    scores = jnp.concatenate(_split([first.scores, second.scores], beams), 1)  # [B, 2K]
    which, slots = jnp.divmod(lax.top_k(scores, beams)[1], beams)
    sources = _flat_rows(slots, beams)
    from_first = which.reshape(sources.shape) == 0

    def take(a: Array, b: Array) -> Array:
        return a if a is b else select_rows(from_first, a[sources], b[sources])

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
    batch, *rest = leaf.shape
    return jnp.broadcast_to(leaf[:, None], (batch, beams, *rest)).reshape(batch * beams, *rest)


def _split(tree: Any, beams: int) -> Any:
    """`[B * K, ...]` to `[B, K, ...]`."""
    return jax.tree.map(lambda a: a.reshape(a.shape[0] // beams, beams, *a.shape[1:]), tree)


def _flat_rows(slots: Array, beams: int) -> Array:
    """`[B, K]` slots to their `[B * K]` row numbers."""
    batch = slots.shape[0]
    return (slots + beams * jnp.arange(batch, dtype=slots.dtype)[:, None]).reshape(batch * beams)
