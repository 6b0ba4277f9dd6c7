"""The GRU of Cho et al. (2014), with its reset gate before or after the recurrent product."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_rnn._base.export_names import serializable
from jax_rnn._base.types import StepFn
from jax_rnn._cells.gated import GatedCell, Wiring
from jax_rnn._cells.protocol import register
from jax_rnn._spec import GRUSpec


@serializable("jax_rnn.gru.GRUGates")
class GRUGates(NamedTuple):
    """All that a GRU step computes: its gates, the candidate and the new `h`."""

    r: jax.Array
    z: jax.Array
    n: jax.Array
    h: jax.Array


def wire_gates(spec: GRUSpec, wiring: Wiring) -> Callable[[jax.Array, jax.Array], GRUGates]:
    """Returns the part of a step after the input's product."""
    gate, activation = spec.gate_fn or jax.nn.sigmoid, spec.activation_fn or jnp.tanh
    if spec.reset_after:
        from_h = wiring.from_h()
    else:
        from_h = wiring.from_h(slice(2 * spec.hidden_size))
        from_reset_h = wiring.from_h(slice(2 * spec.hidden_size, None))

    def gates(h: jax.Array, from_x: jax.Array) -> GRUGates:
        x_r, x_z, x_n = jnp.split(from_x, 3, axis=-1)
        h_r, h_z, *h_n = jnp.split(from_h(h), 3 if spec.reset_after else 2, axis=-1)
        r, z = gate(x_r + h_r), gate(x_z + h_z)
        n = activation(x_n + (r * h_n[0] if spec.reset_after else from_reset_h(r * h)))
        return GRUGates(r, z, n, (1 - z) * n + z * h)

    return gates


@register(GRUSpec)
class GRUCell(GatedCell[GRUSpec]):
    normalized_together = (2, 1)

    def wire(self, wiring: Wiring) -> StepFn:
        gates = wire_gates(self.spec, wiring)
        return lambda h, from_x: (gates(h, from_x).h,) * 2
