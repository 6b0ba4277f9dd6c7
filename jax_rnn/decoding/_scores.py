"""How beam search ranks its candidates."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_rnn._base.export_names import serializable
from jax_rnn._base.types import PyTree
from jax_rnn._checks.scalars import as_flag
from jax_rnn.decoding._checks import State, as_setting, check_function


@serializable("jax_rnn.decoding.Candidates")
class Candidates(NamedTuple):
    """Every way to extend the beams by one token. Each field is `[batch, beams, vocabulary]`.

    A finished hypothesis has one candidate, at the end token: itself, unchanged.

    Attributes:
        log_probs: The log-probability of the whole candidate; -inf if it is impossible.
        lengths: Its number of tokens, counting the end token.
        finished: Whether it ends with the end token.
        already_finished: Whether it ended at an earlier step.
    """

    log_probs: Array
    lengths: Array
    finished: Array
    already_finished: Array


ScoreFn: TypeAlias = Callable[[Candidates, State], Array]


def penalized_score(
    length_penalty: ArrayLike = 0.0,
    coverage_penalty: ArrayLike = 0.0,
    *,
    delayed: bool = False,
    coverage_fn: Callable[[State], PyTree] | None = None,
) -> ScoreFn[State]:
    """Returns a `score_fn` with the length and coverage penalties of Wu et al. (2016).

    A candidate of `n` tokens scores `log_prob / ((5 + n) / 6) ** length_penalty`. A finished one
    also gets `coverage_penalty * sum(log(min(coverage, 1)))`, over the memory's positions whose
    coverage is not exactly zero, as that of padding is.

    Args:
        length_penalty: Above 0, it favours longer hypotheses.
        coverage_penalty: Above 0, it favours those that attended to all of the memory.
        delayed: Count the end token, and apply the coverage penalty, only from the step after a
            hypothesis ends. This gives TensorFlow's scores.
        coverage_fn: `state -> coverage`, the alignments summed over steps, of shape
            `[batch, beams, positions]`. By default, the `coverage` field of every
            `AttentionWrapperState` in the state. Several arrays' penalties are averaged.
    """
    alpha = as_setting("length_penalty", length_penalty, "finite", lambda _: True)
    beta = as_setting("coverage_penalty", coverage_penalty, "finite", lambda _: True)
    delayed = as_flag("delayed", delayed)
    if coverage_fn is not None:
        check_function("coverage_fn", coverage_fn, "of the state")

    def score(candidates: Candidates, state: State) -> Array:
        log_probs, lengths, finished, already_finished = candidates
        dtype = log_probs.dtype
        if delayed:
            lengths = jnp.where(finished & ~already_finished, lengths - 1, lengths)
            finished = already_finished
        scores = log_probs / ((5 + lengths.astype(dtype)) / 6) ** jnp.asarray(alpha, dtype)
        if isinstance(beta, float) and beta == 0:
            return scores
        coverage = (coverage_fn or _wrapper_coverage)(state)
        penalty = jnp.asarray(beta, dtype) * _log_coverage(coverage, scores.shape[:2], dtype)
        return scores + jnp.where(finished, penalty[..., None], 0)

    return score


def _wrapper_coverage(state: PyTree) -> list[PyTree]:
    nodes = jax.tree.leaves(state, is_leaf=lambda node: hasattr(node, "coverage"))
    return [node.coverage for node in nodes if hasattr(node, "coverage")]


def _log_coverage(coverage: PyTree, leading: tuple[int, ...], dtype: DTypeLike) -> Array:
    arrays = [array.astype(dtype) for array in jax.tree.leaves(coverage)]
    if not arrays or any(array.shape[:-1] != leading for array in arrays):
        raise ValueError(
            f"`coverage_penalty` needs coverage of shape [{leading[0]}, {leading[1]}, positions], "
            f"but found {[array.shape for array in arrays] or 'none'}. Use an "
            "AttentionWrapperState as the state, or pass a `coverage_fn`."
        )
    penalties = [jnp.log(jnp.where(a == 0, 1, jnp.minimum(a, 1))).sum(-1) for a in arrays]
    return jnp.stack(penalties).mean(0)
