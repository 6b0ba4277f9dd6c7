"""Reading whole hypotheses out of a beam search's parent pointers."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_rnn._base.sharding import vary_like
from jax_rnn._base.types import ArrayOrList
from jax_rnn.decoding._checks import as_integers, is_concrete


def gather_tree(
    step_ids: ArrayOrList,
    parent_ids: ArrayOrList,
    max_sequence_lengths: ArrayOrList,
    end_token: ArrayLike,
) -> Array:
    """Follows each final beam back through its parents, and returns the tokens on the way.

    Args:
        step_ids: `[time, batch, beams]`, the token that each beam took at each step.
        parent_ids: `[time, batch, beams]`, the beam that it extended.
        max_sequence_lengths: `[batch]`, the steps to read in each row, at most all of them.
        end_token: Fills the later steps, and everything after a first end token.

    Returns:
        `[time, batch, beams]` tokens, in which each beam is one hypothesis.

    Examples:
        >>> from jax_rnn import decoding
        >>> ids, parents = [[[1, 2]], [[3, 4]]], [[[0, 0]], [[1, 0]]]
        >>> decoding.gather_tree(ids, parents, [2], 0)[:, 0].T.tolist()
        [[2, 3], [1, 4]]
    """
    ids = as_integers("step_ids", step_ids, "time", "batch", "beams")
    parents = as_integers("parent_ids", parent_ids, "time", "batch", "beams")
    lengths = as_integers("max_sequence_lengths", max_sequence_lengths, "batch")
    end = as_integers("end_token", end_token)
    if parents.shape != ids.shape or lengths.shape != ids.shape[1:2]:
        raise ValueError(
            f"`parent_ids` has shape {parents.shape} and `max_sequence_lengths` {lengths.shape}, "
            f"but `step_ids` of shape {ids.shape} needs {ids.shape} and {ids.shape[1:2]}."
        )
    steps, _, beams = ids.shape
    if is_concrete(parents) and is_concrete(lengths):
        read = np.asarray(parents)[np.arange(steps)[:, None] < np.asarray(lengths)]
        if (wrong := read[(read < 0) | (read >= beams)]).size:
            raise ValueError(
                f"`parent_ids` must lie in 0..{beams - 1}, but holds {wrong[:8].tolist()}."
            )
    ids, parents, lengths, end = (jnp.asarray(a, jnp.int32) for a in (ids, parents, lengths, end))
    slots = 0 * parents.sum(0, dtype=jnp.int32) + jnp.arange(beams, dtype=jnp.int32)[None]
    tokens = backtrack(ids, parents, slots, lengths[:, None], end)
    return jnp.where(jnp.cumsum(tokens == end, 0) > 0, end, tokens)


@jax.jit
def backtrack(ids: Array, parents: Array, slots: Array, steps: Array, end: Array) -> Array:
    """The `[time, batch, n]` tokens of the hypotheses that were in `slots` after `steps` steps."""

    def back(slots: Array, step: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        time, ids, parents = step
        return (
            jnp.where(time < steps, jnp.take_along_axis(parents, slots, 1), slots),
            jnp.where(time < steps, jnp.take_along_axis(ids, slots, 1), end),
        )

    trace = (jnp.arange(ids.shape[0], dtype=jnp.int32), ids, parents)
    return lax.scan(back, vary_like(slots, trace, steps), trace, reverse=True)[1]
