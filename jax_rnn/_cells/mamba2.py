"""The Mamba-2 layer of Dao and Gu (2024)."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_rnn._base.export_names import serializable, static_spec
from jax_rnn._base.rows import at_least_float32
from jax_rnn._base.types import Shape
from jax_rnn._cells.linear import add_bias, linear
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
from jax_rnn._checks.scalars import as_flag, as_size
from jax_rnn._checks.trees import cast_floats


@static_spec("jax_rnn.Mamba2Spec")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Mamba2Spec(MixingSpec):
    """A stack of Mamba-2 layers: linear attention with a decay, between two projections.

    It takes the arguments of `Spec`, and these. A cell's carry is a `MatrixCarry`, whose state is
    `[*batch, num_heads, state_size, head_size]`.

    Attributes:
        num_heads: The heads, each of which has a state.
        conv_size: The steps that the convolution sees, the current one included.
        norm_epsilon: Added to the mean square in the outputs' norm.
        head_size: The features in a head. `2 * hidden_size / num_heads` by default.
        state_size: The features of `B` and `C`, which are the key and the query.
        num_groups: The heads form so many groups, which each share `B`, `C` and a norm.
        bias: Whether the two projections have biases.
        conv_bias: Whether the convolution has one.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_rnn
        >>> spec = jax_rnn.Mamba2Spec(3, 8, num_heads=4, state_size=16)
        >>> params = jax_rnn.init(jax.random.key(0), spec)
        >>> (cell,), outputs = jax_rnn.rnn(spec, params, jnp.ones((1, 5, 3)))
        >>> cell.state.shape, outputs.shape
        ((1, 4, 16, 4), (1, 5, 8))
    """

    head_size: int | None = None
    state_size: int = 128
    num_groups: int = 1
    bias: bool = False
    conv_bias: bool = True

    def _check_options(self) -> None:
        super()._check_options()
        self._check_head_size("head_size", 2)
        self._normalize(as_size, "state_size")
        self._check_divides_heads("num_groups")
        self._normalize(as_flag, "bias", "conv_bias")


@serializable("jax_rnn.Mamba2Params")
class Mamba2Params(NamedTuple):
    """One Mamba-2 cell's parameters. U counts the features of all heads, and N of all groups' `B`.

    Attributes:
        w_in: To the gate, `x`, `B`, `C` and the time step, `[2U + 2N + num_heads, in]`.
        conv: The convolution of `x`, `B` and `C`, `[conv_size, U + 2N]`.
        dt_bias: The time step's bias, `[num_heads]`.
        a_log: The logarithm of the decay's rate, `[num_heads]`.
        d: The weight of `x` in the heads' outputs, `[num_heads]`.
        norm: The gains of the outputs' norm, `[U]`.
        w_out: To the output, `[hidden_size, U]`.
        b_conv: The convolution's bias, or None.
        b_in: That of `w_in`, or None.
        b_out: That of `w_out`, or None.
    """

    w_in: jax.Array
    conv: jax.Array
    dt_bias: jax.Array
    a_log: jax.Array
    d: jax.Array
    norm: jax.Array
    w_out: jax.Array
    b_conv: jax.Array | None = None
    b_in: jax.Array | None = None
    b_out: jax.Array | None = None


@register(Mamba2Spec)
class Mamba2Cell(MixingCell[Mamba2Spec]):
    @property
    def _widths(self) -> tuple[int, int]:
        """The features of all heads, and of all groups' keys."""
        spec = self.spec
        inner = spec.num_heads * spec.head_size if spec.head_size else 2 * spec.hidden_size
        return inner, spec.num_groups * spec.state_size

    def init(self, key: jax.Array, input_size: int, dtype: np.dtype) -> Mamba2Params:
        spec, (inner, keys), wide = self.spec, self._widths, at_least_float32(dtype)
        heads, seeds = spec.num_heads, iter(jax.random.split(key, 6))
        convolved = inner + 2 * keys
        projected = inner + convolved + heads
        b_conv = draw_uniform(next(seeds), (convolved,), spec.conv_size, wide)
        params = Mamba2Params(
            w_in=draw_uniform(next(seeds), (projected, input_size), input_size, wide),
            conv=draw_uniform(next(seeds), (spec.conv_size, convolved), spec.conv_size, wide),
            dt_bias=draw_dt_bias(next(seeds), heads, wide),
            a_log=jnp.log(jax.random.uniform(next(seeds), (heads,), wide, 1, 16)),
            d=jnp.ones(heads, wide),
            norm=jnp.ones(inner, wide),
            w_out=draw_uniform(next(seeds), (spec.hidden_size, inner), inner, wide),
            b_conv=b_conv if spec.conv_bias else None,
            b_in=jnp.zeros(projected, wide) if spec.bias else None,
            b_out=jnp.zeros(spec.hidden_size, wide) if spec.bias else None,
        )
        return cast_floats(params, dtype)

    @all_zeros
    def zero_carry(self, batch_shape: Shape, dtype: np.dtype) -> MatrixCarry:
        spec, (inner, keys) = self.spec, self._widths
        state = spec.num_heads, spec.state_size, inner // spec.num_heads
        shapes = state, (spec.conv_size - 1, inner + 2 * keys)
        return MatrixCarry(*(jnp.zeros((*batch_shape, *shape), dtype) for shape in shapes))

    def mix(
        self, params: Mamba2Params, carry: MatrixCarry, x: jax.Array, time: Time
    ) -> tuple[MatrixCarry, jax.Array]:
        spec, (inner, keys) = self.spec, self._widths
        projected = linear(params.w_in, x, params.b_in)
        gate, mixed, raw_step = jnp.split(projected, [inner, 2 * inner + 2 * keys], axis=-1)
        window, mixed = time.convolve(carry.window, mixed, params.conv)
        mixed = jax.nn.silu(add_bias(mixed, params.b_conv))
        u, b, c = jnp.split(mixed, [inner, inner + keys], axis=-1)
        u = split_heads(u, spec.num_heads)
        query, key = split_heads(c, spec.num_groups), split_heads(b, spec.num_groups)
        time_step, log_decay = time_step_and_log_decay(raw_step, params.dt_bias, params.a_log)
        state, y = time.remember(carry.state, MatrixInputs(query, key, time_step * u, log_decay))
        y = join_heads(y + scaled(params.d[:, None], u)) * jax.nn.silu(gate)
        y = join_heads(rms_normalized(split_heads(y, spec.num_groups), spec.norm_epsilon))
        y = linear(params.w_out, scaled(params.norm, y), params.b_out)
        return MatrixCarry(state, window), y
