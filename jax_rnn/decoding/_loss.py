"""Cross-entropy over padded sequences."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_rnn._base.rows import at_least_float32
from jax_rnn._base.types import ArrayOrList
from jax_rnn._checks.arrays import as_array, as_float_array, as_lengths
from jax_rnn._checks.scalars import as_flag
from jax_rnn._engine.time import real_steps
from jax_rnn.decoding._checks import as_integers, as_setting, is_concrete
from jax_rnn.decoding._rows import pick

_ADDITIVE_BELOW = -1e3  # Additive masks use -1e4, -1e9, the lowest float or -inf.


def sequence_loss(
    logits: ArrayLike,
    targets: ArrayOrList,
    weights: ArrayOrList | None = None,
    *,
    seq_lengths: ArrayOrList | None = None,
    average_across_timesteps: bool = True,
    average_across_batch: bool = True,
    divide_by: Literal["weights", "count"] = "weights",
    label_smoothing: ArrayLike = 0.0,
) -> Array:
    """Returns the weighted cross-entropy of target tokens, in nats.

    A step of weight zero, or past its row's length, reaches neither the loss nor the logits'
    gradient, whatever its logits and target hold. An average over no weight is 0.

    Args:
        logits: `[batch, time, vocabulary]`.
        targets: `[batch, time]` tokens. One outside the vocabulary raises if its value is known,
            and makes the loss NaN if it is traced.
        weights: `[batch, time]` numbers or flags. Ones by default. An additive mask, which holds
            only 0 and one number of -1,000 or less, raises, or gives NaN if it is traced.
        seq_lengths: Real steps in each row, `[batch]`.
        average_across_timesteps: Whether to average over time, or keep that axis.
        average_across_batch: Whether to average over the batch, or keep that axis.
        divide_by: What an average divides by: the sum of the `"weights"`, or the `"count"` of the
            nonzero ones, as TensorFlow's `sum_over_batch` and `sum_over_timesteps` do.
        label_smoothing: The share of each target that is spread evenly over the vocabulary.

    Returns:
        A scalar, `[batch]`, `[time]` or `[batch, time]`, in at least float32.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_rnn import decoding
        >>> logits, targets = jnp.zeros((1, 3, 4)), [[2, 1, -1]]
        >>> loss = decoding.sequence_loss(logits, targets, seq_lengths=[2])
        >>> round(float(jnp.exp(loss)))  # The perplexity of a guess among four tokens.
        4
    """
    scores = as_float_array("logits", logits)
    tokens = as_integers("targets", targets, "batch", "time")
    weight = None if weights is None else as_array("weights", weights)
    if scores.shape[:-1] != tokens.shape or (weight is not None and weight.shape != tokens.shape):
        raise ValueError(
            f"`logits` has shape {scores.shape} and `weights` {getattr(weight, 'shape', None)}, "
            f"but `targets` of shape {tokens.shape} needs one row of logits and one weight each."
        )
    if not isinstance(divide_by, str) or divide_by not in ("weights", "count"):
        raise ValueError(f'`divide_by` must be "weights" or "count", but got {divide_by!r}.')
    smoothing = as_setting("label_smoothing", label_smoothing, "in [0, 1]", lambda s: 0 <= s <= 1)
    batch, steps, vocabulary = scores.shape
    lengths = as_lengths(seq_lengths, (batch,), steps)
    _check_targets(tokens, weight, lengths, vocabulary)

    dtype = at_least_float32(scores.dtype)
    weight = jnp.ones(tokens.shape, dtype) if weight is None else _as_weights(weight, dtype)
    if (real := real_steps(lengths, None, steps)) is not None:
        weight = jnp.where(real, weight, 0)
    counted = weight != 0
    losses = weight * _cross_entropy(
        jnp.where(counted[..., None], jnp.asarray(scores, dtype), 0),
        jnp.where(counted, jnp.asarray(tokens, jnp.int32), 0),
        jnp.asarray(smoothing, dtype),
    )
    axes = (0,) * as_flag("average_across_batch", average_across_batch)
    axes += (1,) * as_flag("average_across_timesteps", average_across_timesteps)
    if not axes:
        return losses
    total = (weight if divide_by == "weights" else counted).sum(axes, dtype=dtype)
    return jnp.where(total == 0, 0, losses.sum(axes) / jnp.where(total == 0, 1, total))


def _as_weights(weights: Array | np.ndarray, dtype: np.dtype) -> Array:
    """Weights may be negative, as rewards are, so only the pattern of an additive mask is wrong."""
    if weights.dtype == bool:
        return jnp.asarray(weights, dtype)
    values = np.asarray(weights, dtype) if is_concrete(weights) else jnp.asarray(weights, dtype)
    least = values.min(initial=0)
    is_additive = (least <= _ADDITIVE_BELOW) & ((values == 0) | (values == least)).all()
    if not is_concrete(weights):
        return values * jnp.where(is_additive & (values != 0).any(1, keepdims=True), jnp.nan, 1.0)
    if is_additive:
        raise ValueError(
            f"`weights` holds only 0 and {least:g}, as an additive mask does, but here 0 leaves a "
            "step out. Pass `weights == 0` to count its zeros."
        )
    return jnp.asarray(weights, dtype)


def _check_targets(
    targets: ArrayOrList, weights: ArrayOrList | None, lengths: ArrayOrList | None, vocabulary: int
) -> None:
    if not all(map(is_concrete, (targets, weights, lengths))):
        return
    targets = np.asarray(targets)
    wrong = (targets < 0) | (targets >= vocabulary)
    if weights is not None:
        wrong &= np.asarray(weights) != 0
    if lengths is not None:
        wrong &= np.arange(targets.shape[1]) < np.asarray(lengths)[:, None]
    if wrong.any():
        raise ValueError(
            f"`targets` must lie in 0..{vocabulary - 1}, the logits' vocabulary, but holds "
            f"{targets[wrong][:8].tolist()}. Give padding a weight of 0, or pass `seq_lengths`."
        )


def _cross_entropy(logits: Array, targets: Array, smoothing: Array) -> Array:
    log_probs = jax.nn.log_softmax(logits)
    known = (targets >= 0) & (targets < logits.shape[-1])
    losses = jnp.where(known, -pick(log_probs, targets), jnp.nan)
    # Without smoothing, another token's logit of -inf must not reach the loss.
    spread = jnp.where(smoothing > 0, -log_probs.mean(-1), 0)
    return (1 - smoothing) * losses + smoothing * spread
