"""The plain recurrent cell of Elman (1990)."""

import jax
import jax.numpy as jnp

from jax_rnn._base.types import StepFn
from jax_rnn._cells.gated import GatedCell, Wiring
from jax_rnn._cells.protocol import register
from jax_rnn._spec import ElmanSpec


@register(ElmanSpec)
class ElmanCell(GatedCell[ElmanSpec]):
    def wire(self, wiring: Wiring) -> StepFn:
        activation = jnp.tanh if self.spec.nonlinearity == "tanh" else jax.nn.relu
        from_h = wiring.from_h()
        return lambda h, from_x: (activation(from_x + from_h(h)),) * 2
