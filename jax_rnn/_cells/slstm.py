"""The sLSTM of Beck et al. (2024): an LSTM with exponential gates and a normalizer."""

import dataclasses
import math
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_rnn._base.export_names import serializable, static_spec
from jax_rnn._base.rows import at_least_float32
from jax_rnn._base.types import Shape
from jax_rnn._cells.gated import clip
from jax_rnn._cells.linear import linear
from jax_rnn._cells.protocol import Cell, all_zeros, register
from jax_rnn._checks.scalars import as_flag, as_size
from jax_rnn._checks.trees import cast_floats
from jax_rnn._spec import Spec

# Where `n` is 0, only the input gate divides the stored `c`, and a small one would overflow it.
# This bounds both that gain and its product with `c`.
_MOST_GAIN = 1000.0


@static_spec("jax_rnn.slstm.SLSTMSpec")
@dataclasses.dataclass(frozen=True, kw_only=True)
class SLSTMSpec(Spec):
    """A stack of the xLSTM paper's sLSTM cells, with gates in the order i, f, z, o.

    It takes the arguments of `Spec`, and these.

    Attributes:
        num_heads: The units form so many groups, and feed back only within their own.
        forget_gate: `"sigmoid"` or `"exp"`. The input gate is always exponential.
        bias: Whether the cells have `b_ih`.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_rnn
        >>> spec = jax_rnn.SLSTMSpec(3, 8, num_heads=4)
        >>> params = jax_rnn.init(jax.random.key(0), spec)
        >>> params[0].w_hh.shape, jax_rnn.rnn(spec, params, jnp.ones((2, 5, 3)))[1].shape
        ((32, 2), (2, 5, 8))
    """

    num_heads: int = 1
    forget_gate: Literal["sigmoid", "exp"] = "sigmoid"
    bias: bool = True

    def _check_options(self) -> None:
        self._normalize(as_size, "num_heads")
        self._normalize(as_flag, "bias")
        if self.hidden_size % self.num_heads != 0:
            raise ValueError(
                f"`num_heads` is {self.num_heads}, but must divide `hidden_size`, "
                f"{self.hidden_size}."
            )
        if not isinstance(self.forget_gate, str) or self.forget_gate not in ("sigmoid", "exp"):
            raise ValueError(
                f'`forget_gate` must be "sigmoid" or "exp", but got {self.forget_gate!r}.'
            )


@serializable("jax_rnn.slstm.SLSTMParams")
class SLSTMParams(NamedTuple):
    """One sLSTM cell's parameters. Four gates of H units are stacked on the rows: i, f, z, o.

    Attributes:
        w_ih: Input weights, `[4H, in]`.
        w_hh: Recurrent weights, `[4H, H / num_heads]`. A row reads the units of its own head.
        b_ih: The bias, `[4H]`, or None.
    """

    w_ih: jax.Array
    w_hh: jax.Array
    b_ih: jax.Array | None = None


@serializable("jax_rnn.slstm.SLSTMCarry")
class SLSTMCarry(NamedTuple):
    """An sLSTM cell's state. Each array is `[*batch, hidden_size]`.

    Attributes:
        c: The cell state, divided by `exp(m)`.
        n: The normalizer, divided by `exp(m)`. It is 0 at the start, and has no gradient there.
        m: The stabilizer, which keeps the two in range.
        h: The last output.
    """

    c: jax.Array
    n: jax.Array
    m: jax.Array
    h: jax.Array


@register(SLSTMSpec)
class SLSTMCell(Cell[SLSTMSpec]):
    def init(self, key: jax.Array, input_size: int, dtype: np.dtype) -> SLSTMParams:
        spec, units, wide = self.spec, self.spec.hidden_size, at_least_float32(dtype)
        head_size = units // spec.num_heads
        forget = jnp.tile(jnp.linspace(3, 6, head_size, dtype=wide), spec.num_heads)
        if spec.forget_gate == "exp":  # Both kinds of gate start at the same values.
            forget = jax.nn.log_sigmoid(forget)
        params = SLSTMParams(
            jax.random.normal(key, (4 * units, input_size), wide) * (0.4 / input_size) ** 0.5,
            jnp.zeros((4 * units, head_size), wide),
            jnp.pad(forget, (units, 2 * units)) if spec.bias else None,
        )
        return cast_floats(params, dtype)

    @all_zeros
    def zero_carry(self, batch_shape: Shape, dtype: np.dtype) -> SLSTMCarry:
        shape = (*batch_shape, self.spec.hidden_size)
        return SLSTMCarry(*(jnp.zeros(shape, dtype) for _ in SLSTMCarry._fields))

    def step(
        self, params: SLSTMParams, old: SLSTMCarry, x: jax.Array
    ) -> tuple[SLSTMCarry, jax.Array]:
        from_x = linear(params.w_ih, x, params.b_ih)
        from_h = _product_by_head(params.w_hh, old.h, self.spec.num_heads)
        log_i, f, z, o = jnp.split(from_x + from_h, 4, axis=-1)
        log_f = f if self.spec.forget_gate == "exp" else jax.nn.log_sigmoid(f)
        log_kept, is_start = log_f + old.m, old.n == 0
        # A normalizer of 0 must not set the scale, or a small input gate would give 0 / 0.
        m = jnp.where(jnp.where(is_start, -jnp.inf, log_kept) > log_i, log_kept, log_i)
        i, f = jnp.exp(log_i - m), jnp.exp(jnp.minimum(log_kept - m, math.log(_MOST_GAIN)))
        c = f * jnp.where(is_start, 0, old.c) + i * jnp.tanh(z)
        c += jnp.where(is_start, clip(f * old.c, _MOST_GAIN), 0)
        # Training must not move `n` from 0: below it, the sum could cancel.
        n = f * jnp.where(is_start, 0, old.n) + i
        h = jax.nn.sigmoid(o) * (c / n)
        return SLSTMCarry(c, n, m, h), h


def _product_by_head(w_hh: jax.Array, h: jax.Array, heads: int) -> jax.Array:
    """The product of `h` with four block-diagonal matrices, which have a block for each head."""
    if heads == 1:
        return linear(w_hh, h)
    size = w_hh.shape[1]
    blocks = w_hh.reshape(4, heads, size, size).transpose(1, 3, 0, 2)
    sums = jnp.einsum("rhi,higo->rgho", h.reshape(h.shape[0], heads, size), blocks)
    return sums.reshape(h.shape[0], w_hh.shape[0])
