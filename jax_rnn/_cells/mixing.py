"""What the layers with a matrix state share: their equations run on one step or on all at once."""

import abc
import dataclasses
import math
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_rnn._base.export_names import serializable
from jax_rnn._base.types import PyTree, Shape
from jax_rnn._cells.linear import add_bias
from jax_rnn._cells.matrix_step import MatrixInputs, matrix_step
from jax_rnn._cells.protocol import Cell
from jax_rnn._checks.scalars import as_number, as_size
from jax_rnn._spec import Spec, SpecT


@dataclasses.dataclass(frozen=True, kw_only=True)
class MixingSpec(Spec):
    """A stack of layers that each have a short convolution and a matrix for each head."""

    num_heads: int
    conv_size: int = 4
    norm_epsilon: float = 1e-5

    def _check_options(self) -> None:
        self._normalize(as_size, "num_heads", "conv_size")
        self._normalize(as_number, "norm_epsilon")
        if self.norm_epsilon <= 0:
            raise ValueError(f"`norm_epsilon` must be above 0, but got {self.norm_epsilon}.")

    def _check_head_size(self, name: str, expansion: int) -> None:
        """Checks a size that by default shares `expansion * hidden_size` among the heads."""
        if getattr(self, name) is not None:
            self._normalize(as_size, name)
        elif (features := expansion * self.hidden_size) % self.num_heads != 0:
            raise ValueError(
                f"`num_heads` is {self.num_heads}, but must divide the {features} features that "
                f"`hidden_size={self.hidden_size}` gives the heads. Or set `{name}`."
            )

    def _check_divides_heads(self, name: str) -> None:
        self._normalize(as_size, name)
        if self.num_heads % getattr(self, name) != 0:
            raise ValueError(
                f"`{name}` is {getattr(self, name)}, but must divide `num_heads`, {self.num_heads}."
            )


@serializable("jax_rnn.MatrixCarry")
class MatrixCarry(NamedTuple):
    """The state of a Gated DeltaNet or Mamba-2 cell.

    Attributes:
        state: A matrix for each head, as `matrix_scan` has it, `[*batch, heads, K, V]`.
        window: The convolution's last inputs, the oldest first, `[*batch, conv_size - 1, width]`.
    """

    state: jax.Array
    window: jax.Array


class Time(Protocol):
    """The recurrences of a layer. Each takes its part of the carry, and returns that first.

    The other arrays are `[rows, ...]` for a step, and `[rows, time, ...]` for a whole sequence.
    """

    def convolve(
        self, window: jax.Array, x: jax.Array, taps: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """A causal convolution of each feature. `taps` is `[size, features]`, the oldest first."""

    def remember(self, state: jax.Array, inputs: MatrixInputs) -> tuple[jax.Array, jax.Array]:
        """The recurrence of `matrix_scan`."""

    def running_max(
        self, last: jax.Array, drift: jax.Array, floor: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """`m = max(m + drift, floor)`. It also returns `m` before and after each step."""


class OneStep:
    """The `Time` that defines a layer."""

    def convolve(
        self, window: jax.Array, x: jax.Array, taps: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        recent = jnp.concatenate([window, x[:, None]], axis=1)
        return recent[:, 1:], (recent * taps[None]).sum(1)

    def remember(self, state: jax.Array, inputs: MatrixInputs) -> tuple[jax.Array, jax.Array]:
        return matrix_step(state, inputs)

    def running_max(
        self, last: jax.Array, drift: jax.Array, floor: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        new = jnp.maximum(last + drift, floor)
        return new, last, new


class MixingCell(Cell[SpecT]):
    """A cell whose only recurrences are those of `Time`, so it has a whole-sequence form."""

    @abc.abstractmethod
    def mix(
        self, params: PyTree, carry: PyTree, x: jax.Array, time: Time
    ) -> tuple[PyTree, jax.Array]:
        """The layer's equations, for any leading axes of `x`."""

    def step(self, params: PyTree, carry: PyTree, x: jax.Array) -> tuple[PyTree, jax.Array]:
        return self.mix(params, carry, x, OneStep())


def split_heads(features: jax.Array, heads: int) -> jax.Array:
    """`[..., heads * size]` as `[..., heads, size]`."""
    return features.reshape(*features.shape[:-1], heads, features.shape[-1] // heads)


def join_heads(heads: jax.Array) -> jax.Array:
    """Undoes `split_heads`."""
    return heads.reshape(*heads.shape[:-2], heads.shape[-2] * heads.shape[-1])


def scaled(gains: jax.Array, x: jax.Array) -> jax.Array:
    """`gains * x`, which also holds where JAX is told to promote no ranks."""
    return lax.broadcast_to_rank(gains, x.ndim) * x


def rms_normalized(x: jax.Array, epsilon: float) -> jax.Array:
    """The last axis, scaled to a root mean square of 1."""
    return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon)


def time_step_and_log_decay(
    raw: jax.Array, dt_bias: jax.Array, a_log: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Mamba-2's gate, which Gated DeltaNet shares. Both results are `[..., heads, 1]`."""
    time_step = jax.nn.softplus(add_bias(raw, dt_bias))
    return time_step[..., None], scaled(-jnp.exp(a_log), time_step)[..., None]


def draw_dt_bias(key: jax.Array, heads: int, dtype: np.dtype) -> jax.Array:
    """Biases whose softplus runs from 0.001 to 0.1, evenly in its logarithm."""
    time_step = jnp.exp(jax.random.uniform(key, (heads,), dtype, math.log(1e-3), math.log(1e-1)))
    return jnp.log(jnp.expm1(time_step))


def draw_uniform(key: jax.Array, shape: Shape, fan_in: int, dtype: np.dtype) -> jax.Array:
    """As PyTorch's `Linear` and `Conv1d` draw their weights and biases."""
    return jax.random.uniform(key, shape, dtype, -(fan_in**-0.5), fan_in**-0.5)
