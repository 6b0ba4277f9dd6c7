"""The plain recurrent cell of Elman (1990)."""

import jax
import jax.numpy as jnp

from jax_rnn._cells.gated import GatedCell
from jax_rnn._cells.linear import linear
from jax_rnn._cells.protocol import register
from jax_rnn._params import CellParams
from jax_rnn._spec import ElmanSpec


@register(ElmanSpec)
class ElmanCell(GatedCell[ElmanSpec]):
    def step(self, params: CellParams, h: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        activation = jnp.tanh if self.spec.nonlinearity == "tanh" else jax.nn.relu
        h = activation(linear(params.w_ih, x, params.b_ih) + linear(params.w_hh, h, params.b_hh))
        return h, h
