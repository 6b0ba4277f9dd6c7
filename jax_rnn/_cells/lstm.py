"""The LSTM of Hochreiter and Schmidhuber (1997), with peepholes and a projection."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_rnn._base.export_names import serializable
from jax_rnn._base.types import Activation, Shape
from jax_rnn._cells.gated import GatedCell, clip
from jax_rnn._cells.linear import linear
from jax_rnn._cells.protocol import register
from jax_rnn._params import CellParams, LSTMCarry
from jax_rnn._spec import LSTMSpec


@serializable("jax_rnn.lstm.LSTMGates")
class LSTMGates(NamedTuple):
    """All that an LSTM step computes: its gates, the new `c`, `tanh(c)` and the unprojected `h`."""

    i: jax.Array
    f: jax.Array
    g: jax.Array
    o: jax.Array
    c: jax.Array
    activated_c: jax.Array
    h: jax.Array


def gates(
    spec: LSTMSpec,
    sums: jax.Array,
    c: jax.Array,
    peephole: jax.Array | None,
    read_c: Activation = lambda c: c,
) -> LSTMGates:
    """The part of a step after the products. `read_c` acts on `c` on its way to `h`."""
    gate, activation = spec.gate_fn or jax.nn.sigmoid, spec.activation_fn or jnp.tanh

    def peep(total: jax.Array, row: int, state: jax.Array) -> jax.Array:
        if peephole is None:
            return total
        return total + jnp.broadcast_to(peephole[row], state.shape) * state

    i, f, g, o = jnp.split(sums, 4, axis=-1)
    i = gate(peep(i, 0, c))
    f = gate(peep(f, 1, c) + spec.forget_bias)
    g = activation(g)
    c = clip(f * c + i * g, spec.cell_clip)
    o = gate(peep(o, 2, c))
    activated_c = activation(read_c(c))
    return LSTMGates(i, f, g, o, c, activated_c, o * activated_c)


@register(LSTMSpec)
class LSTMCell(GatedCell[LSTMSpec]):
    def step(
        self, params: CellParams, carry: LSTMCarry, x: jax.Array, read_c: Activation = lambda c: c
    ) -> tuple[LSTMCarry, jax.Array]:
        sums = linear(params.w_ih, x, params.b_ih) + linear(params.w_hh, carry.h, params.b_hh)
        new = gates(self.spec, sums, carry.c, params.peephole, read_c)
        h = new.h
        if params.w_hr is not None:
            h = clip(linear(params.w_hr, h), self.spec.proj_clip)
        return LSTMCarry(new.c, h), h

    def shapes(self, input_size: int) -> dict[str, Shape]:
        spec, shapes = self.spec, super().shapes(input_size)
        if spec.proj_size is not None:
            shapes["w_hr"] = (spec.proj_size, spec.hidden_size)
        if spec.peephole:
            shapes["peephole"] = (3, spec.hidden_size)
        return shapes
