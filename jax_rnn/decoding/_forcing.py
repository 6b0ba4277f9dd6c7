"""Decoders for training, which are fed the right tokens: always, or most of the time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_rnn._checks import as_array, as_key, as_lengths
from jax_rnn._spec import as_flag
from jax_rnn._types import StepFn
from jax_rnn._unroll import unroll
from jax_rnn.decoding._checks import as_setting, as_state, call_step
from jax_rnn.decoding._rows import log_probabilities, select_rows


class ForcedResult(NamedTuple):
    """What `teacher_force` returns.

    Attributes:
        outputs: Each step's output, `[batch, time, ...]`.
        lengths: `[batch]`, the real steps in each row.
        state: The final state.
    """

    outputs: Any
    lengths: Array
    state: Any


class ScheduledResult(NamedTuple):
    """What `scheduled_sample` returns.

    Attributes:
        outputs: Each step's output, `[batch, time, ...]`.
        lengths: `[batch]`, the real steps in each row.
        state: The final state.
        inputs: What each step was fed, `[batch, time, ...]`.
        sampled: `[batch, time]`, true where that was the model's own sample.
    """

    outputs: Any
    lengths: Array
    state: Any
    inputs: Any
    sampled: Array


def teacher_force(
    step: StepFn,
    state: Any,
    inputs: Any,
    *,
    seq_lengths: ArrayLike | None = None,
    impute_finished: bool = True,
) -> ForcedResult:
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
    """
    inputs, rows, steps = _as_inputs(inputs)
    lengths = as_lengths(seq_lengths, (rows,), steps)
    run_for = lengths = None if lengths is None else jnp.clip(jnp.int32(lengths), 0, steps)
    if not as_flag("impute_finished", impute_finished) and lengths is not None:
        run_for = jnp.full_like(lengths, lengths.max(initial=0))
    state, outputs = unroll(
        lambda state, x: call_step(step, state, x),
        as_state(state, rows),
        inputs,
        seq_lengths=run_for,
    )
    if lengths is None:
        lengths = jnp.full((rows,), steps, jnp.int32)
    return ForcedResult(outputs, lengths, state)


def scheduled_sample(
    key: Array,
    step: StepFn,
    state: Any,
    inputs: Any,
    *,
    probability: ArrayLike,
    seq_lengths: ArrayLike | None = None,
    impute_finished: bool = True,
    sample_fn: Callable[[Array, Any], Any] | None = None,
) -> ScheduledResult:
    """Teacher forcing in which some inputs are the model's own samples (Bengio et al., 2015).

    Args:
        key: A PRNG key.
        step: As in `teacher_force`.
        state: As in `teacher_force`.
        inputs: As in `teacher_force`; `[batch, time]` tokens unless there is a `sample_fn`.
        probability: The chance that an input, other than a row's first, is replaced by a sample
            from the previous output. It may be traced, so a schedule needs no recompiling.
        seq_lengths: As in `teacher_force`.
        impute_finished: As in `teacher_force`.
        sample_fn: `(key, y) -> next input`. By default it draws tokens from the logits `y`.
            Gradients pass through a sample that is a differentiable function of `y`.
    """
    inputs, rows, steps = _as_inputs(inputs)
    chance = as_setting("probability", probability, "in [0, 1]", lambda p: 0 <= p <= 1)
    if sample_fn is not None and not callable(sample_fn):
        raise TypeError(f"`sample_fn` must be a function (key, output), but got {sample_fn!r}.")
    coin_key, sample_key = jax.random.split(as_key("key", key))
    times = jnp.broadcast_to(jnp.arange(steps), (rows, steps))
    coins = (jax.random.uniform(coin_key, (rows, steps)) < chance) & (times > 0)

    def sampling_step(carry: Any, xs: Any) -> tuple[Any, Any]:
        (state, own), (given, coin, time) = carry, xs
        x = select_rows(coin, own, given)
        state, y = call_step(step, state, x)
        # A finished row is shown time 0, so the others tell which step this is.
        step_key = jax.random.fold_in(sample_key, time.max(initial=0))
        own = _as_input((sample_fn or _draw_tokens)(step_key, y), given)
        return (state, own), (y, x, coin)

    nothing = jax.tree.map(lambda a: jnp.zeros_like(a, shape=(rows, *a.shape[2:])), inputs)
    (outputs, fed, sampled), lengths, (state, _) = teacher_force(
        sampling_step,
        (as_state(state, rows), nothing),
        (inputs, coins, times),
        seq_lengths=seq_lengths,
        impute_finished=impute_finished,
    )
    return ScheduledResult(outputs, lengths, state, fed, sampled)


def _draw_tokens(key: Array, logits: Any) -> Array:
    if getattr(logits, "ndim", 0) < 2 or not jnp.issubdtype(logits.dtype, jnp.floating):
        raise ValueError(
            f"`step` must output float logits, [batch, vocabulary], but gave {logits}. For other "
            "outputs, pass a `sample_fn`."
        )
    return jax.random.categorical(key, log_probabilities(logits))


def _as_inputs(inputs: Any) -> tuple[Any, int, int]:
    """Returns the inputs as JAX arrays, with their batch size and number of steps."""
    inputs = jax.tree.map(
        lambda leaf: leaf if isinstance(leaf, Array) else jnp.asarray(as_array("inputs", leaf)),
        inputs,
    )
    shapes = [leaf.shape for leaf in jax.tree.leaves(inputs)]
    if not shapes or any(len(shape) < 2 or shape[:2] != shapes[0][:2] for shape in shapes):
        raise ValueError(
            f"`inputs` has leaves of shapes {shapes[:8]}, but must be arrays that all start with "
            "the same [batch, time]."
        )
    return inputs, *shapes[0][:2]


def _as_input(sample: Any, like: Any) -> Any:
    came, wanted = jax.tree.map(np.shape, sample), jax.tree.map(np.shape, like)
    if came != wanted:
        raise ValueError(
            f"A sample has shape {came}, but one step of `inputs` has {wanted}. Pass tokens as "
            "`inputs`, or a `sample_fn` that turns an output into the next input."
        )
    return jax.tree.map(lambda a, b: jnp.asarray(a, b.dtype), sample, like)
