"""The LSTM of Hochreiter and Schmidhuber (1997), with peepholes and a projection."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_rnn._base.export_names import serializable
from jax_rnn._base.types import Activation, PyTree, Shape, StepFn
from jax_rnn._cells.gated import GatedCell, Wiring, clip
from jax_rnn._cells.protocol import register
from jax_rnn._checks.named import as_named
from jax_rnn._params import LSTMCarry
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
    read: Activation = lambda c: c,
) -> LSTMGates:
    """The part of a step after the products."""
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
    activated_c = activation(read(c))
    return LSTMGates(i, f, g, o, c, activated_c, o * activated_c)


@register(LSTMSpec)
class LSTMCell(GatedCell[LSTMSpec]):
    normalized_together = (4,)
    has_cell_state = True

    def wire(self, wiring: Wiring) -> StepFn:
        spec, params, from_h = self.spec, wiring.params, wiring.from_h()
        project = None if params.w_hr is None else wiring.linear(params.w_hr, None)

        def recur(carry: LSTMCarry, from_x: jax.Array) -> tuple[LSTMCarry, jax.Array]:
            sums = from_x + from_h(carry.h)
            new = gates(spec, sums, carry.c, params.peephole, wiring.read_cell_state)
            h = new.h if project is None else clip(project(new.h), spec.proj_clip)
            return LSTMCarry(new.c, h), h

        return recur

    def shapes(self, input_size: int) -> dict[str, Shape]:
        spec, shapes = self.spec, super().shapes(input_size)
        if spec.proj_size is not None:
            shapes["w_hr"] = (spec.proj_size, spec.hidden_size)
        if spec.peephole:
            shapes["peephole"] = (3, spec.hidden_size)
        return shapes

    def check_carry(self, name: str, carry: object, batch_shape: Shape) -> PyTree:
        if not isinstance(carry, tuple | list) or len(carry) != 2:
            raise TypeError(f"`{name}` must be LSTMCarry(c, h), but got {type(carry).__name__}.")
        return super().check_carry(name, as_named(name, carry, LSTMCarry), batch_shape)
