"""Decoders for training, which are fed the right tokens: always, or most of the time."""

from collections.abc import Callable
from typing import Generic, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_rnn._api.unroll import Keys, unroll
from jax_rnn._base.export_names import serializable
from jax_rnn._base.rows import laid_out_like, split_rows_like
from jax_rnn._base.types import ArrayOrList, PyTree
from jax_rnn._checks.arrays import as_key, as_lengths
from jax_rnn._checks.scalars import as_flag
from jax_rnn.decoding._checks import (
    Output,
    State,
    as_output,
    as_sequences,
    as_setting,
    as_state,
    call_step,
    check_function,
)
from jax_rnn.decoding._rows import log_probabilities, select_rows


@serializable("jax_rnn.decoding.ForcedResult")
class ForcedResult(NamedTuple, Generic[State, Output]):
    """What `teacher_force` returns.

    Attributes:
        outputs: Each step's output, `[batch, time, ...]`.
        lengths: `[batch]`, the real steps in each row.
        state: The final state.
    """

    outputs: Output
    lengths: Array
    state: State


@serializable("jax_rnn.decoding.ScheduledResult")
class ScheduledResult(NamedTuple, Generic[State, Output]):
    """What `scheduled_sample` returns.

    Attributes:
        outputs: Each step's output, `[batch, time, ...]`.
        lengths: `[batch]`, the real steps in each row.
        state: The final state.
        inputs: What each step was fed, `[batch, time, ...]`.
        sampled: `[batch, time]`, true where that was the model's own sample.
    """

    outputs: Output
    lengths: Array
    state: State
    inputs: PyTree
    sampled: Array


def teacher_force(
    step: Callable[..., tuple[State, Output]],
    state: State,
    inputs: PyTree,
    *,
    seq_lengths: ArrayOrList | None = None,
    impute_finished: bool = True,
    key: Array | None = None,
    checkpoint_every: int | None = None,
) -> ForcedResult[State, Output]:
    """Feeds a decoder the given inputs, whatever it outputs. Differentiable.

    Args:
        step: `step(state, x) -> (state, y)`, over tokens or any other pytrees.
        state: Any pytree with the batch first in each leaf.
        inputs: `[batch, time, ...]`, or a pytree of such arrays: usually the start token followed
            by the targets.
        seq_lengths: Real steps in each row, `[batch]`.
        impute_finished: If true, a row past its length outputs zeros and keeps its state, and its
            padding reaches nothing. If false, it runs on through its padding until the longest
            row ends, as it does by default in TensorFlow.
        key: For a step that draws random numbers, as dropout does. It is then called as
            `step(state, x, key)`, with `fold_in(key, t)` at step `t`.
        checkpoint_every: Keeps one state every so many steps for gradients, and recomputes the
            rest. Start near the square root of the number of steps.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_rnn import decoding
        >>> def step(total, x):
        ...     return total + x, total + x
        >>> state, inputs = jnp.zeros(2), jnp.ones((2, 3))
        >>> result = decoding.teacher_force(step, state, inputs, seq_lengths=[3, 1])
        >>> result.outputs.tolist(), result.state.tolist()
        ([[1.0, 2.0, 3.0], [1.0, 0.0, 0.0]], [3.0, 1.0])
    """
    inputs, rows, steps = as_sequences("inputs", inputs)
    state = as_state(state, rows)
    given = as_lengths(seq_lengths, (rows,), steps)
    lengths = jnp.full(rows, steps, jnp.int32) if given is None else jnp.int32(given).clip(0, steps)
    state, inputs, lengths = split_rows_like((state, inputs, lengths), inputs, state, lengths)
    run_for = lengths
    if not as_flag("impute_finished", impute_finished):
        run_for = jnp.zeros_like(lengths) + lengths.max(initial=0)

    def cell(state: State, *arguments: PyTree) -> tuple[State, Output]:
        state, y = call_step(step, state, *arguments)
        return state, as_output(y, lengths)

    state, outputs = unroll(
        cell,
        state,
        inputs,
        seq_lengths=None if given is None else run_for,
        key=key,
        checkpoint_every=checkpoint_every,
    )
    return ForcedResult(outputs, lengths, state)


def scheduled_sample(
    key: Array,
    step: Callable[..., tuple[State, Output]],
    state: State,
    inputs: PyTree,
    *,
    probability: ArrayLike,
    seq_lengths: ArrayOrList | None = None,
    impute_finished: bool = True,
    sample_fn: Callable[[Array, Output], PyTree] | None = None,
    step_key: Array | None = None,
    checkpoint_every: int | None = None,
) -> ScheduledResult[State, Output]:
    """Teacher forcing in which some inputs are the model's own samples (Bengio et al., 2015).

    Args:
        key: A PRNG key, which draws the samples and where they are used.
        step: As in `teacher_force`.
        state: As in `teacher_force`.
        inputs: As in `teacher_force`; `[batch, time]` tokens unless there is a `sample_fn`.
        probability: The chance that an input, other than a row's first, is replaced by a sample
            from the previous output. It may be traced, so a schedule needs no recompiling.
        seq_lengths: As in `teacher_force`.
        impute_finished: As in `teacher_force`.
        sample_fn: `(key, y) -> next input`. By default it draws tokens from the logits `y`, and
            keeps the given input after logits that hold a NaN or ban every token. Gradients pass
            through a sample that is a differentiable function of `y`.
        step_key: The `key` of `teacher_force`. It does not change what `key` draws.
        checkpoint_every: As in `teacher_force`.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from jax_rnn import decoding
        >>> def count_up(state, tokens):
        ...     return state, jnp.log(jax.nn.one_hot(tokens + 1, 8))
        >>> key, inputs = jax.random.key(0), jnp.zeros((1, 4), int)
        >>> decoding.scheduled_sample(key, count_up, (), inputs, probability=1).inputs.tolist()
        [[0, 1, 2, 3]]
    """
    inputs, rows, steps = as_sequences("inputs", inputs)
    chance = as_setting("probability", probability, "in [0, 1]", lambda p: 0 <= p <= 1)
    if sample_fn is not None:
        check_function("sample_fn", sample_fn, "(key, output)")
    step_keys = [] if step_key is None else [as_key("step_key", step_key)]
    coin_key, sample_key = jax.random.split(as_key("key", key))
    times = jnp.broadcast_to(jnp.arange(steps), (rows, steps))
    uniform = jax.random.uniform(coin_key, (rows, steps))
    coins = (uniform < jnp.asarray(chance, uniform.dtype)) & (times > 0)

    def sampling_step(carry: PyTree, xs: PyTree, key: Array, *keys: Array) -> tuple[PyTree, PyTree]:
        (state, own, usable), (given, coin) = carry, xs
        sampled = coin & usable
        x = select_rows(sampled, laid_out_like(own, given), given)
        state, y = call_step(step, state, x, *keys)
        if sample_fn is None:
            own, usable = _draw_tokens(key, y, given)
        else:
            own = sample_fn(key, y)
        return (state, _as_input(own, given), usable), (y, x, sampled)

    nothing = jax.tree.map(lambda a: jnp.zeros((rows, *a.shape[2:]), a.dtype), inputs)
    (outputs, fed, sampled), lengths, (state, _, _) = teacher_force(
        sampling_step,
        (as_state(state, rows), nothing, jnp.ones(rows, bool)),
        (inputs, coins),
        seq_lengths=seq_lengths,
        impute_finished=impute_finished,
        key=cast(Array, Keys([sample_key, *step_keys])),
        checkpoint_every=checkpoint_every,
    )
    return ScheduledResult(outputs, lengths, state, fed, sampled)


def _draw_tokens(key: Array, logits: PyTree, given: PyTree) -> tuple[Array, Array]:
    """Returns tokens to stand in for `given`, and the rows whose logits could be drawn from."""
    if getattr(logits, "ndim", 0) < 2 or not jnp.issubdtype(logits.dtype, jnp.floating):
        raise ValueError(
            f"`step` must output float logits, [batch, vocabulary], but gave {logits}. For other "
            "outputs, pass a `sample_fn`."
        )
    vocabulary = logits.shape[-1]
    for dtype in (leaf.dtype for leaf in jax.tree.leaves(given)):
        known = jnp.issubdtype(dtype, jnp.integer) and isinstance(vocabulary, int)
        if known and vocabulary - 1 > jnp.iinfo(dtype).max:
            raise ValueError(
                f"`inputs` has type {dtype}, which cannot hold a sample from {vocabulary} tokens. "
                "Cast it to int32."
            )
    log_probs = log_probabilities(split_rows_like(logits, given, logits, gather_rest=True))
    possible = (log_probs > -jnp.inf).any(-1)
    return jax.random.categorical(key, log_probs), possible.all(range(1, possible.ndim))


def _as_input(sample: PyTree, like: PyTree) -> PyTree:
    came, wanted = jax.tree.map(np.shape, sample), jax.tree.map(np.shape, like)
    if came != wanted:
        raise ValueError(
            f"A sample has shape {came}, but one step of `inputs` has {wanted}. Pass tokens as "
            "`inputs`, or a `sample_fn` that turns an output into the next input."
        )
    return jax.tree.map(lambda a, b: jnp.asarray(a, b.dtype), sample, like)
