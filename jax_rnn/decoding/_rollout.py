"""The decoder for models that generate vectors, as in forecasting and speech synthesis."""

from collections.abc import Callable
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_rnn._api.unroll import unroll
from jax_rnn._base.export_names import serializable
from jax_rnn._base.rows import laid_out_like, split_rows_like
from jax_rnn._base.types import PyTree
from jax_rnn._checks.arrays import as_key
from jax_rnn._checks.scalars import as_size
from jax_rnn._checks.trees import as_arrays, as_next_carry
from jax_rnn._engine import padding
from jax_rnn.decoding._checks import (
    Input,
    Output,
    State,
    as_output,
    as_sequences,
    as_state,
    call_step,
    check_function,
    check_structure,
)
from jax_rnn.decoding._rows import select_rows


@serializable("jax_rnn.decoding.RolloutResult")
class RolloutResult(NamedTuple, Generic[State, Input, Output]):
    """What `rollout` returns.

    Attributes:
        outputs: Each step's output, `[batch, max_steps, ...]`, zero after a row's end.
        inputs: What each step was fed, likewise. The first is `first_input`.
        lengths: `[batch]`, the steps that each row took, counting the one that ended it.
        finished: `[batch]`, true where `stop_fn` ended the row.
        state: Each row's state after its last step.
    """

    outputs: Output
    inputs: Input
    lengths: Array
    finished: Array
    state: State


class _Progress(NamedTuple):
    state: PyTree
    x: PyTree
    lengths: Array
    finished: Array


def rollout(
    key: Array,
    step: Callable[[State, Input], tuple[State, Output]],
    state: State,
    first_input: Input,
    *,
    max_steps: int,
    feed_fn: Callable[[Array, Output, PyTree], Input],
    covariates: PyTree = None,
    stop_fn: Callable[[Output], ArrayLike] | None = None,
) -> RolloutResult[State, Input, Output]:
    """Runs a model on inputs that are made from its own outputs. Differentiable.

    Input `t + 1` is `feed_fn(fold_in(key, t), outputs[:, t], covariates[:, t])`.

    Args:
        key: A PRNG key.
        step: `step(state, x) -> (state, y)`, over any pytrees with the batch first in each leaf.
        state: The state before the first step.
        first_input: The first `x`.
        max_steps: The most steps in a row. All of them run, even if every row ends earlier. Static
            under `jit`.
        feed_fn: `(key, y, covariate) -> x`, such as a draw from the distribution that `y`
            describes. Without `covariates`, its last argument is None.
        covariates: What is known in advance, such as the time of year: `[batch, time, ...]` or a
            pytree of such arrays, with at least `max_steps` steps. Those from a row's last step on
            reach no result and no gradient.
        stop_fn: `y -> [batch]` booleans, true where this output is a row's last.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from jax_rnn import decoding
        >>> result = decoding.rollout(
        ...     jax.random.key(0),
        ...     lambda state, x: (state, 2 * x),
        ...     (),
        ...     jnp.array([1.0, 3.0]),
        ...     max_steps=4,
        ...     feed_fn=lambda key, y, covariate: y,
        ...     stop_fn=lambda y: y > 10,
        ... )
        >>> result.outputs.tolist(), result.lengths.tolist()
        ([[2.0, 4.0, 8.0, 16.0], [6.0, 12.0, 0.0, 0.0]], [4, 2])
    """
    key, max_steps = as_key("key", key), as_size("max_steps", max_steps)
    check_function("feed_fn", feed_fn, "(key, output, covariate)")
    if stop_fn is not None:
        check_function("stop_fn", stop_fn, "of the output")
    first_input, rows = _as_first_input(first_input)
    if covariates is not None:
        covariates = _as_covariates(covariates, rows, max_steps)

    def for_live_rows(live: Array, arguments: PyTree) -> PyTree:
        """Discarding a row's result is not enough, as a zero cotangent times NaN is NaN."""
        if stop_fn is None:
            return call_step(step, *arguments)
        first = start.state, start.x
        return padding.call_for_rows(
            lambda a: call_step(step, *a), live, arguments, arguments, first
        )

    def advance(before: _Progress, covariate: PyTree, key: Array) -> tuple[_Progress, PyTree]:
        live = ~before.finished
        lengths = before.lengths + live.astype(jnp.int32)
        state, y = for_live_rows(live, (before.state, before.x))
        y = as_output(y, live)
        finished = before.finished
        if stop_fn is not None:
            finished |= _as_stops(stop_fn(y), rows)
        goes_on = ~finished & (lengths < max_steps)
        # Ones, unlike the zeros or NaN of padding, are safe to divide by.
        shown = y, jax.tree.map(jnp.ones_like, covariate)
        x = padding.call_for_rows(lambda a: feed_fn(key, *a), goes_on, (y, covariate), shown)
        x = _as_next_input(x, before.x)
        x, results = select_rows(goes_on, x, before.x), (y, before.x)
        if stop_fn is not None:
            state = select_rows(live, state, before.state)
            results = select_rows(live, results, jax.tree.map(jnp.zeros_like, results))
        return _Progress(state, x, lengths, finished), results

    zeros = jnp.zeros(rows, jnp.int32)
    start = _Progress(as_state(state, rows), first_input, zeros, zeros.astype(bool))
    start, covariates = split_rows_like((start, covariates), start, covariates)
    end, (outputs, inputs) = unroll(advance, start, covariates, length=max_steps, key=key)
    return RolloutResult(outputs, inputs, end.lengths, end.finished, end.state)


def _as_first_input(first_input: Input) -> tuple[Input, int]:
    first_input = as_arrays("first_input", first_input)
    shapes = [leaf.shape for leaf in jax.tree.leaves(first_input)]
    if not shapes or any(not shape or shape[0] != shapes[0][0] for shape in shapes):
        raise ValueError(
            f"`first_input` has leaves of shapes {shapes[:8]}, but must be arrays that all start "
            "with the same batch axis."
        )
    return first_input, shapes[0][0]


def _as_covariates(covariates: PyTree, rows: int, max_steps: int) -> PyTree:
    covariates, batch, steps = as_sequences("covariates", covariates)
    if batch != rows or steps < max_steps:
        raise ValueError(
            f"`covariates` starts with the axes {(batch, steps)}, but needs {(rows, max_steps)}: "
            "the rows of `first_input`, and at least `max_steps` steps."
        )
    return jax.tree.map(lambda leaf: leaf[:, :max_steps], covariates)


def _as_next_input(x: Input, before: Input) -> Input:
    """What `feed_fn` gave, in the types of the first input. Counts may stand for floats."""
    check_structure(x, before, "`feed_fn` must return the structure of `first_input`")

    def widen(leaf: Array, like: Array) -> Array:
        counts = jnp.issubdtype(leaf.dtype, jnp.integer) or leaf.dtype == bool
        return (
            leaf.astype(like.dtype) if counts and jnp.issubdtype(like.dtype, jnp.floating) else leaf
        )

    x = jax.tree.map(widen, as_arrays("feed_fn's result", x), before)
    return laid_out_like(as_next_carry(x, before, function="feed_fn", name="first_input"), before)


def _as_stops(stops: ArrayLike, rows: int) -> Array:
    flags = as_arrays("stop_fn's result", stops)
    if not isinstance(flags, Array) or flags.shape != (rows,) or flags.dtype != bool:
        came = f"{flags.dtype} {flags.shape}" if isinstance(flags, Array) else type(flags).__name__
        raise ValueError(
            f"`stop_fn` must return one boolean a row, of shape {(rows,)}, but gave {came}. "
            "Compare a stop probability with a threshold, as in `p[:, 0] > 0.5`."
        )
    return flags
