"""The Gated DeltaNet layer of Yang, Kautz and Hatamizadeh (2025)."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_rnn._base.export_names import serializable, static_spec
from jax_rnn._base.rows import at_least_float32
from jax_rnn._base.types import Shape
from jax_rnn._cells.linear import linear
from jax_rnn._cells.matrix_step import MatrixInputs
from jax_rnn._cells.mixing import (
    MatrixCarry,
    MixingCell,
    MixingSpec,
    Time,
    draw_dt_bias,
    draw_uniform,
    join_heads,
    rms_normalized,
    scaled,
    split_heads,
    time_step_and_log_decay,
)
from jax_rnn._cells.protocol import all_zeros, register
from jax_rnn._checks.scalars import as_flag
from jax_rnn._checks.trees import cast_floats

_LENGTH_EPSILON = 1e-6  # Added to the squared length of a query or a key.


@static_spec("jax_rnn.GatedDeltaNetSpec")
@dataclasses.dataclass(frozen=True, kw_only=True)
class GatedDeltaNetSpec(MixingSpec):
    """A stack of Gated DeltaNet layers: the delta rule with a decay, between two projections.

    It takes the arguments of `Spec`, and these. A cell's carry is a `MatrixCarry`.

    Attributes:
        num_heads: The heads of the values, each of which has a state.
        conv_size: The steps that the convolution sees, the current one included.
        norm_epsilon: Added to the mean square in the outputs' norm.
        num_key_heads: The heads of the queries and keys. It divides `num_heads`, its default.
        key_size: The features in a head's key. `hidden_size / num_heads` by default.
        value_size: Those in a head's value, with the same default.
        negative_eigenvalues: Whether `beta` goes up to 2 and not 1, so that a step can reflect
            the state.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_rnn
        >>> spec = jax_rnn.GatedDeltaNetSpec(3, 8, num_heads=2, value_size=6)
        >>> params = jax_rnn.init(jax.random.key(0), spec)
        >>> (cell,), outputs = jax_rnn.rnn(spec, params, jnp.ones((1, 5, 3)))
        >>> cell.state.shape, outputs.shape
        ((1, 2, 4, 6), (1, 5, 8))
    """

    norm_epsilon: float = 1e-6
    num_key_heads: int | None = None
    key_size: int | None = None
    value_size: int | None = None
    negative_eigenvalues: bool = False

    def _check_options(self) -> None:
        super()._check_options()
        if self.num_key_heads is not None:
            self._check_divides_heads("num_key_heads")
        self._check_head_size("key_size", 1)
        self._check_head_size("value_size", 1)
        self._normalize(as_flag, "negative_eigenvalues")


@serializable("jax_rnn.GatedDeltaNetParams")
class GatedDeltaNetParams(NamedTuple):
    """One Gated DeltaNet cell's parameters. Q counts the features of all keys, and U of all values.

    Attributes:
        w_qkv: To the queries, keys and values, `[2Q + U, in]`.
        w_gate: To the output gate, `[U, in]`.
        w_beta: To the delta rule's rate, `[num_heads, in]`.
        w_dt: To the time step, `[num_heads, in]`.
        conv: The convolution of the queries, keys and values, `[conv_size, 2Q + U]`.
        dt_bias: The time step's bias, `[num_heads]`.
        a_log: The logarithm of the decay's rate, `[num_heads]`.
        norm: The gains of the outputs' norm, which the heads share, `[value_size]`.
        w_out: To the output, `[hidden_size, U]`.
    """

    w_qkv: jax.Array
    w_gate: jax.Array
    w_beta: jax.Array
    w_dt: jax.Array
    conv: jax.Array
    dt_bias: jax.Array
    a_log: jax.Array
    norm: jax.Array
    w_out: jax.Array


@register(GatedDeltaNetSpec)
class GatedDeltaNetCell(MixingCell[GatedDeltaNetSpec]):
    @property
    def _state_shape(self) -> Shape:
        spec, usual = self.spec, self.spec.hidden_size // self.spec.num_heads
        return spec.num_heads, spec.key_size or usual, spec.value_size or usual

    @property
    def _widths(self) -> tuple[int, int]:
        """The features of all keys, and of all values."""
        heads, key_size, value_size = self._state_shape
        return (self.spec.num_key_heads or heads) * key_size, heads * value_size

    def init(self, key: jax.Array, input_size: int, dtype: np.dtype) -> GatedDeltaNetParams:
        spec, (keys, values), wide = self.spec, self._widths, at_least_float32(dtype)
        heads, seeds = spec.num_heads, iter(jax.random.split(key, 8))

        def matrix(rows: int, columns: int) -> jax.Array:
            return draw_uniform(next(seeds), (rows, columns), columns, wide)

        params = GatedDeltaNetParams(
            w_qkv=matrix(2 * keys + values, input_size),
            w_gate=matrix(values, input_size),
            w_beta=matrix(heads, input_size),
            w_dt=matrix(heads, input_size),
            conv=matrix(2 * keys + values, spec.conv_size).T,
            dt_bias=draw_dt_bias(next(seeds), heads, wide),
            a_log=jnp.log(16 - jax.random.uniform(next(seeds), (heads,), wide, 0, 16)),
            norm=jnp.ones(values // heads, wide),
            w_out=matrix(spec.hidden_size, values),
        )
        return cast_floats(params, dtype)

    @all_zeros
    def zero_carry(self, batch_shape: Shape, dtype: np.dtype) -> MatrixCarry:
        keys, values = self._widths
        shapes = self._state_shape, (self.spec.conv_size - 1, 2 * keys + values)
        return MatrixCarry(*(jnp.zeros((*batch_shape, *shape), dtype) for shape in shapes))

    def mix(
        self, params: GatedDeltaNetParams, carry: MatrixCarry, x: jax.Array, time: Time
    ) -> tuple[MatrixCarry, jax.Array]:
        spec, (heads, key_size, _), keys = self.spec, self._state_shape, self._widths[0]
        window, mixed = time.convolve(carry.window, linear(params.w_qkv, x), params.conv)
        query, key, value = jnp.split(jax.nn.silu(mixed), [keys, 2 * keys], axis=-1)
        query, key = (_unit(split_heads(each, keys // key_size)) for each in (query, key))
        beta = jax.nn.sigmoid(linear(params.w_beta, x))[..., None]
        _, log_decay = time_step_and_log_decay(linear(params.w_dt, x), params.dt_bias, params.a_log)
        inputs = MatrixInputs(
            query * key_size**-0.5,
            key,
            split_heads(value, heads),
            log_decay,
            2 * beta if spec.negative_eigenvalues else beta,
        )
        state, recalled = time.remember(carry.state, inputs)
        y = join_heads(scaled(params.norm, rms_normalized(recalled, spec.norm_epsilon)))
        y *= jax.nn.silu(linear(params.w_gate, x))
        return MatrixCarry(state, window), linear(params.w_out, y)


def _unit(vectors: jax.Array) -> jax.Array:
    return vectors * lax.rsqrt(jnp.sum(vectors * vectors, -1, keepdims=True) + _LENGTH_EPSILON)
