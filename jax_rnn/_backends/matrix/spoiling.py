"""Finds what is not finite, and how far through its own sequence that reaches.

Flags are `[rows, time, heads, 1]` for steps, and `[rows, heads, 1, 1]` for states.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jax_rnn._backends.matrix.definition import Flags
from jax_rnn._base.types import Shape
from jax_rnn._cells.matrix_step import MatrixInputs, repeat_heads


def with_nan(flags: jax.Array, array: jax.Array) -> jax.Array:
    """The array, with NaN where the flags are set."""
    return jnp.where(flags, jnp.nan, array)


def finite_heads(state: jax.Array) -> jax.Array:
    """The heads whose whole state is finite."""
    return jnp.isfinite(state).all((-2, -1), keepdims=True)


def _all_finite(heads: int, *arrays: jax.Array | None) -> jax.Array:
    first, *others = (
        repeat_heads(jnp.isfinite(array).all(-1, keepdims=True), heads)
        for array in arrays
        if array is not None
    )
    for other in others:
        first &= other
    return first


def usable_steps(inputs: MatrixInputs) -> jax.Array:
    """The steps that write only finite numbers to the state."""
    growth = None if inputs.log_decay is None else jnp.maximum(inputs.log_decay, 0)
    return _all_finite(inputs.value.shape[2], inputs.key, inputs.value, growth, inputs.beta)


class Sequences:
    """The sequences that are packed in each row."""

    def __init__(self, flags: Flags, shape: Shape, reverse: bool) -> None:
        real = jnp.ones(shape, bool) if flags.real is None else flags.real
        self.real = real[..., None, None]
        self.restart = None if flags.restart is None else flags.restart[..., None, None]
        self.has_steps = self.real.any(1, keepdims=True)
        self._reverse = reverse
        # Numbered in the order of running. The given carry belongs to number 0.
        self._numbers = jnp.zeros_like(self.real, jnp.int32)
        if self.restart is not None:
            self._numbers = lax.cumsum(self.restart.astype(jnp.int32), 1, reverse=reverse)
        self._last = self._numbers.max(1, keepdims=True)

    def finite_steps(self, heads: int, *arrays: jax.Array) -> jax.Array:
        """The steps that are skipped, or finite in all of the arrays."""
        return ~self.real | _all_finite(heads, *arrays)

    def onward(self, steps: jax.Array, first_state: jax.Array) -> jax.Array:
        """The flagged steps, and all that follow them or a flagged state in their sequence."""
        latest = lax.cummax(jnp.where(steps, self._numbers, -1), 1, reverse=self._reverse)
        return (latest == self._numbers) | (first_state.swapaxes(1, 2) & (self._numbers == 0))

    def backward(self, steps: jax.Array, last_state: jax.Array) -> jax.Array:
        """The flagged steps, and all that precede them or a flagged state in their sequence."""
        numbers = jnp.where(steps, self._numbers, self._last + 1)
        next_one = lax.cummin(numbers, 1, reverse=not self._reverse)
        in_the_last = self._numbers == self._last
        return (next_one == self._numbers) | (last_state.swapaxes(1, 2) & in_the_last)

    def at_the_start(self, steps: jax.Array) -> jax.Array:
        """The states that a flagged real step starts from."""
        return (steps & self.real & (self._numbers == 0)).any(1)[..., None]

    def at_the_end(self, steps: jax.Array) -> jax.Array:
        """The states that a flagged step leads to."""
        return (steps & (self._numbers == self._last)).any(1)[..., None]
