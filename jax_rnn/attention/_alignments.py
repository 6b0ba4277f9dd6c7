"""The ways of turning scores into alignments."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_rnn._base.rows import at_least_float32
from jax_rnn._checks.arrays import as_array
from jax_rnn._checks.scalars import as_flag


def hardmax(logits: ArrayLike, axis: int = -1) -> Array:
    """Returns a one-hot array that marks the first maximum along `axis`.

    The result has the shape and type of `logits`, and passes no gradient.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_rnn import attention
        >>> attention.hardmax(jnp.array([1.0, 3.0, 3.0])).tolist()
        [0.0, 1.0, 0.0]
    """
    logits = _as_reals("logits", logits, axis)
    if logits.shape[axis] == 0:
        return logits
    return jax.nn.one_hot(logits.argmax(axis), logits.shape[axis], dtype=logits.dtype, axis=axis)


def safe_cumprod(
    x: ArrayLike, axis: int = 0, *, exclusive: bool = False, reverse: bool = False
) -> Array:
    """Returns the running product of probabilities, clipped to `[smallest normal float, 1]`.

    Args:
        x: The factors.
        axis: The axis to multiply along.
        exclusive: Leave out each position's own factor, so that the products start at 1.
        reverse: Run from the last position to the first.
    """
    x = _as_reals("x", x, axis)
    exclusive, reverse = as_flag("exclusive", exclusive), as_flag("reverse", reverse)
    dtype = jnp.result_type(x, float)
    factors = jnp.moveaxis(jnp.clip(x, jnp.finfo(dtype).tiny, 1), axis, -1)
    if reverse:
        factors = factors[..., ::-1]
    if exclusive:
        factors = _shift_right(factors)
    products = jnp.cumprod(factors, -1, at_least_float32(dtype)).astype(dtype)
    return jnp.moveaxis(products[..., ::-1] if reverse else products, -1, axis)


def monotonic_alignments(p_choose: ArrayLike, previous: ArrayLike) -> Array:
    """Returns where a left-to-right reader stops, given where it stopped last time.

    The reader starts at its previous position and stops at position `j` with probability
    `p_choose[j]`. With `reached[j] = (1 - p_choose[j - 1]) * reached[j - 1] + previous[j]`, the
    result is `p_choose * reached`. Nothing is divided, so no probability is lost on long memories.

    Args:
        p_choose: `[..., positions]` probabilities. Zeros and ones give hard attention.
        previous: The previous step's alignments, of the same shape.

    Returns:
        Alignments of that shape. They sum to less than 1 if the reader may pass the end.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_rnn import attention
        >>> attention.monotonic_alignments(jnp.full(3, 0.5), jnp.array([0.0, 1.0, 0.0])).tolist()
        [0.0, 0.5, 0.25]
    """
    p_choose, previous = _as_reals("p_choose", p_choose), _as_reals("previous", previous)
    if p_choose.shape != previous.shape:
        raise ValueError(
            f"`p_choose` has shape {p_choose.shape} and `previous` has shape {previous.shape}, "
            "but both must be the same [..., positions]."
        )
    dtype = jnp.result_type(p_choose, previous, float)
    wide = at_least_float32(dtype)
    p_choose = p_choose.astype(wide)
    reached = _linear_recurrence(_shift_right(1 - p_choose), previous.astype(wide))
    return (p_choose * reached).astype(dtype)


def masked_softmax(scores: Array, mask: Array) -> Array:
    """Softmax over the positions in `mask`; zeros, with finite gradients, if there are none."""
    # The filler is finite because a row of -inf would give NaN gradients.
    scores = jnp.where(mask, scores, jnp.finfo(scores.dtype).min)
    return jnp.where(mask, jax.nn.softmax(scores), 0)


def _as_reals(name: str, value: object, axis: object = -1) -> Array:
    """Returns an array of real numbers that has the given axis."""
    array = as_array(name, value)
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError(f"`{name}` must hold real numbers, but has type {array.dtype}.")
    if isinstance(axis, bool) or not isinstance(axis, int | np.integer):
        raise TypeError(f"`axis` must be an int, but got {axis!r}.")
    if not -array.ndim <= axis < array.ndim:
        raise ValueError(f"`{name}` has shape {array.shape}, which has no `axis` {axis}.")
    return jnp.asarray(array)


def _shift_right(factors: Array) -> Array:
    return jnp.concatenate([jnp.ones_like(factors[..., :1]), factors], -1)[..., :-1]


def _linear_recurrence(decay: Array, inflow: Array) -> Array:
    """Solves `y[j] = decay[j] * y[j - 1] + inflow[j]` along the last axis."""
    if jax.export.is_symbolic_dim(inflow.shape[-1]):  # associative_scan needs a known length.

        def advance(y: Array, terms: tuple[Array, Array]) -> tuple[Array, Array]:
            y = terms[0] * y + terms[1]
            return y, y

        terms = jnp.moveaxis(decay, -1, 0), jnp.moveaxis(inflow, -1, 0)
        return jnp.moveaxis(lax.scan(advance, jnp.zeros_like(inflow[..., 0]), terms)[1], 0, -1)

    def compose(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
        return first[0] * second[0], second[0] * first[1] + second[1]

    return lax.associative_scan(compose, (decay, inflow), axis=inflow.ndim - 1)[1]
