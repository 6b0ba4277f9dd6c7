"""The minGRU of Feng et al. (2024), whose gates see only the input."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_rnn._base.export_names import serializable, static_spec
from jax_rnn._base.rows import at_least_float32
from jax_rnn._cells.linear import linear
from jax_rnn._cells.protocol import Cell, register
from jax_rnn._checks.scalars import as_flag
from jax_rnn._checks.trees import cast_floats
from jax_rnn._spec import Spec


@static_spec("jax_rnn.min_gru.MinGRUSpec")
@dataclasses.dataclass(frozen=True, kw_only=True)
class MinGRUSpec(Spec):
    """A stack of minGRU layers: `h' = (1 - z) h + z n`, where `z` and `n` depend on `x` alone.

    It takes the arguments of `Spec`, and these. A cell's carry is a bare `h`.

    Attributes:
        bias: Whether the cells have `b_ih`.
        positive: Whether the candidate goes through the paper's function `g`, which its log-space
            version needs: `n + 0.5` from zero up, and the sigmoid below.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_rnn
        >>> spec = jax_rnn.MinGRUSpec(3, 8, num_layers=2, residual=True)
        >>> params = jax_rnn.init(jax.random.key(0), spec)
        >>> jax_rnn.rnn(spec, params, jnp.ones((2, 5, 3)))[1].shape
        (2, 5, 8)
    """

    bias: bool = True
    positive: bool = False

    def _check_options(self) -> None:
        self._normalize(as_flag, "bias", "positive")


@serializable("jax_rnn.min_gru.MinGRUParams")
class MinGRUParams(NamedTuple):
    """One minGRU cell's parameters. The gate `z` has the first H rows, and the candidate the rest.

    Attributes:
        w_ih: Input weights, `[2H, in]`.
        b_ih: Their bias, `[2H]`, or None.
    """

    w_ih: jax.Array
    b_ih: jax.Array | None = None


@register(MinGRUSpec)
class MinGRUCell(Cell[MinGRUSpec]):
    def init(self, key: jax.Array, input_size: int, dtype: np.dtype) -> MinGRUParams:
        rows, bound = 2 * self.spec.hidden_size, input_size**-0.5  # As PyTorch's `Linear` has it.
        w_key, b_key = jax.random.split(key)
        wide = at_least_float32(dtype)
        params = MinGRUParams(
            jax.random.uniform(w_key, (rows, input_size), wide, -bound, bound),
            jax.random.uniform(b_key, (rows,), wide, -bound, bound) if self.spec.bias else None,
        )
        return cast_floats(params, dtype)

    def step(self, params: MinGRUParams, h: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        z, n = jnp.split(linear(params.w_ih, x, params.b_ih), 2, axis=-1)
        z = jax.nn.sigmoid(z)
        if self.spec.positive:
            n = jnp.where(n >= 0, n + 0.5, jax.nn.sigmoid(n))
        h = (1 - z) * h + z * n
        return h, h
