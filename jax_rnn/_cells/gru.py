"""The GRU of Cho et al. (2014), with its reset gate before or after the recurrent product."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_rnn._base.export_names import serializable
from jax_rnn._cells.gated import GatedCell
from jax_rnn._cells.linear import linear
from jax_rnn._cells.protocol import register
from jax_rnn._params import CellParams
from jax_rnn._spec import GRUSpec


@serializable("jax_rnn.gru.GRUGates")
class GRUGates(NamedTuple):
    """All that a GRU step computes: its gates, the candidate and the new `h`."""

    r: jax.Array
    z: jax.Array
    n: jax.Array
    h: jax.Array


def gates(spec: GRUSpec, params: CellParams, h: jax.Array, from_x: jax.Array) -> GRUGates:
    """The part of a step after the input's product, `from_x = W_ih x + b_ih`."""
    gate, activation = spec.gate_fn or jax.nn.sigmoid, spec.activation_fn or jnp.tanh
    x_r, x_z, x_n = jnp.split(from_x, 3, axis=-1)
    if spec.reset_after:
        h_r, h_z, h_n = jnp.split(linear(params.w_hh, h, params.b_hh), 3, axis=-1)
        r, z = gate(x_r + h_r), gate(x_z + h_z)
        n = activation(x_n + r * h_n)
    else:
        cut, bias = 2 * spec.hidden_size, params.b_hh
        w_rz, w_n = params.w_hh[:cut], params.w_hh[cut:]
        b_rz, b_n = (None, None) if bias is None else (bias[:cut], bias[cut:])
        h_r, h_z = jnp.split(linear(w_rz, h, b_rz), 2, axis=-1)
        r, z = gate(x_r + h_r), gate(x_z + h_z)
        n = activation(x_n + linear(w_n, r * h, b_n))
    return GRUGates(r, z, n, (1 - z) * n + z * h)


@register(GRUSpec)
class GRUCell(GatedCell[GRUSpec]):
    def step(self, params: CellParams, h: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        h = gates(self.spec, params, h, linear(params.w_ih, x, params.b_ih)).h
        return h, h
