"""The mLSTM layer of Beck et al. (2024): a matrix memory with exponential gates."""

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
    MixingCell,
    MixingSpec,
    Time,
    draw_uniform,
    join_heads,
    rms_normalized,
    scaled,
    split_heads,
)
from jax_rnn._cells.protocol import all_zeros, register
from jax_rnn._checks.scalars import as_flag, as_size
from jax_rnn._checks.trees import cast_floats

_LEAST_DIVISOR = 1e-6  # Added to the normalizer, as the authors' code does.
_MOST_LOG_DIVISOR = 80.0  # An infinite divisor would make the gradient NaN.


@static_spec("jax_rnn.MLSTMSpec")
@dataclasses.dataclass(frozen=True, kw_only=True)
class MLSTMSpec(MixingSpec):
    """A stack of the xLSTM paper's mLSTM layers, from the projection up to the one down.

    It takes the arguments of `Spec`, and these.

    Attributes:
        num_heads: The heads, each of which has a state.
        conv_size: The steps that the convolution sees, the current one included.
        norm_epsilon: Added to the variance in the outputs' norm.
        head_size: The features in a head. `2 * hidden_size / num_heads` by default.
        block_size: The queries, keys and values come from block-diagonal matrices, with blocks of
            this size. It divides the features of all heads together.
        bias: Whether the projections have biases. The gates and the convolution always do.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_rnn
        >>> spec = jax_rnn.MLSTMSpec(3, 8, num_heads=4)
        >>> params = jax_rnn.init(jax.random.key(0), spec)
        >>> (cell,), outputs = jax_rnn.rnn(spec, params, jnp.ones((1, 5, 3)))
        >>> cell.c.shape, outputs.shape
        ((1, 4, 4, 4), (1, 5, 8))
    """

    head_size: int | None = None
    block_size: int = 4
    bias: bool = False

    def _check_options(self) -> None:
        super()._check_options()
        self._check_head_size("head_size", 2)
        self._normalize(as_size, "block_size")
        self._normalize(as_flag, "bias")
        if self._inner_size % self.block_size != 0:
            raise ValueError(
                f"`block_size` is {self.block_size}, but must divide the {self._inner_size} "
                "features of all heads together."
            )

    @property
    def _inner_size(self) -> int:
        return self.num_heads * self.head_size if self.head_size else 2 * self.hidden_size


@serializable("jax_rnn.MLSTMParams")
class MLSTMParams(NamedTuple):
    """One mLSTM cell's parameters. U counts the features of all heads, and B is `block_size`.

    Attributes:
        w_in: To the cell's input and the output gate, `[2U, in]`.
        conv: The convolution of the cell's input, `[conv_size, U]`.
        b_conv: Its bias, `[U]`.
        w_qkv: The `[out, in]` blocks for the queries, keys and values, `[3, U / B, B, B]`.
        w_gates: From those three to the input gates and the forget gates, `[2 num_heads, 3U]`.
        b_gates: Their bias, `[2 num_heads]`.
        norm: The gains of the outputs' norm, less 1, `[U]`.
        skip: The weight of the convolution's output in the heads' outputs, `[U]`.
        w_out: To the output, `[hidden_size, U]`.
        b_in: The bias of `w_in`, or None.
        b_qkv: That of `w_qkv`, `[3, U]`, or None.
        b_out: That of `w_out`, or None.
    """

    w_in: jax.Array
    conv: jax.Array
    b_conv: jax.Array
    w_qkv: jax.Array
    w_gates: jax.Array
    b_gates: jax.Array
    norm: jax.Array
    skip: jax.Array
    w_out: jax.Array
    b_in: jax.Array | None = None
    b_qkv: jax.Array | None = None
    b_out: jax.Array | None = None


@serializable("jax_rnn.MLSTMCarry")
class MLSTMCarry(NamedTuple):
    """An mLSTM cell's state.

    Attributes:
        c: The memory, divided by `exp(m)`, `[*batch, num_heads, head_size, head_size]`.
        n: The normalizer, divided by `exp(m)`, `[*batch, num_heads, head_size]`.
        m: The stabilizer, which keeps the two in range, `[*batch, num_heads]`.
        window: The convolution's last inputs, the oldest first, `[*batch, conv_size - 1, U]`.
    """

    c: jax.Array
    n: jax.Array
    m: jax.Array
    window: jax.Array


@register(MLSTMSpec)
class MLSTMCell(MixingCell[MLSTMSpec]):
    def init(self, key: jax.Array, input_size: int, dtype: np.dtype) -> MLSTMParams:
        spec, inner, wide = self.spec, self.spec._inner_size, at_least_float32(dtype)
        heads, block, seeds = spec.num_heads, spec.block_size, iter(jax.random.split(key, 6))
        small = (0.4 / input_size) ** 0.5

        def normal(deviation: float, *shape: int) -> jax.Array:
            return deviation * jax.random.normal(next(seeds), shape, wide)

        def bias(*shape: int) -> jax.Array | None:
            return jnp.zeros(shape, wide) if spec.bias else None

        params = MLSTMParams(
            w_in=normal(small, 2 * inner, input_size),
            conv=draw_uniform(next(seeds), (spec.conv_size, inner), spec.conv_size, wide),
            b_conv=draw_uniform(next(seeds), (inner,), spec.conv_size, wide),
            w_qkv=normal(small, 3, inner // block, block, block),
            w_gates=jnp.zeros((2 * heads, 3 * inner), wide),
            b_gates=jnp.concatenate([normal(0.1, heads), jnp.linspace(3, 6, heads, dtype=wide)]),
            norm=jnp.zeros(inner, wide),
            skip=jnp.ones(inner, wide),
            w_out=normal(2 / spec.num_layers / spec.hidden_size**0.5, spec.hidden_size, inner),
            b_in=bias(2 * inner),
            b_qkv=bias(3, inner),
            b_out=bias(spec.hidden_size),
        )
        return cast_floats(params, dtype)

    @all_zeros
    def zero_carry(self, batch_shape: Shape, dtype: np.dtype) -> MLSTMCarry:
        heads, inner = self.spec.num_heads, self.spec._inner_size
        size = inner // heads
        shapes = (heads, size, size), (heads, size), (heads,), (self.spec.conv_size - 1, inner)
        return MLSTMCarry(*(jnp.zeros((*batch_shape, *shape), dtype) for shape in shapes))

    def mix(
        self, params: MLSTMParams, carry: MLSTMCarry, x: jax.Array, time: Time
    ) -> tuple[MLSTMCarry, jax.Array]:
        u, gate = jnp.split(linear(params.w_in, x, params.b_in), 2, axis=-1)
        window, mixed = time.convolve(carry.window, u, params.conv)
        mixed = jax.nn.silu(add_bias(mixed, params.b_conv))
        qkv = [_by_blocks(params, n, source) for n, source in enumerate((mixed, mixed, u))]
        gates = linear(params.w_gates, jnp.concatenate(qkv, axis=-1), params.b_gates)
        log_i, f = jnp.split(gates, 2, axis=-1)
        log_f = jax.nn.log_sigmoid(f)
        last_m, old_m, m = time.running_max(carry.m, log_f, log_i)

        # The normalizer is the memory of a value that is always 1.
        query, key, value = (split_heads(each, self.spec.num_heads) for each in qkv)
        inputs = MatrixInputs(
            query,
            key * (jnp.exp(log_i - m) * key.shape[-1] ** -0.5)[..., None],
            jnp.concatenate([value, jnp.ones_like(value[..., :1])], axis=-1),
            (log_f + old_m - m)[..., None],
        )
        state, read = time.remember(jnp.concatenate([carry.c, carry.n[..., None]], -1), inputs)
        one = jnp.exp(jnp.minimum(-m, _MOST_LOG_DIVISOR))[..., None]
        h = read[..., :-1] / (jnp.maximum(jnp.abs(read[..., -1:]), one) + _LEAST_DIVISOR)

        h = join_heads(rms_normalized(h - h.mean(-1, keepdims=True), self.spec.norm_epsilon))
        y = (scaled(1 + params.norm, h) + scaled(params.skip, mixed)) * jax.nn.silu(gate)
        new = MLSTMCarry(state[..., :-1], state[..., -1], last_m, window)
        return new, linear(params.w_out, y, params.b_out)


def _by_blocks(params: MLSTMParams, which: int, x: jax.Array) -> jax.Array:
    """The queries, the keys or the values."""
    blocks = params.w_qkv[which]
    sums = join_heads(jnp.einsum("...bi,boi->...bo", split_heads(x, len(blocks)), blocks))
    return add_bias(sums, None if params.b_qkv is None else params.b_qkv[which])
