"""The definition: the step functions under `lax.scan`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jax_rnn import cells
from jax_rnn._params import Carry, Params
from jax_rnn._spec import ElmanSpec, GRUSpec, LSTMSpec, Spec, runs_backward
from jax_rnn._time import guarded_step, scan_steps


def _step_function(spec: Spec) -> Any:
    steps = {LSTMSpec: cells.lstm_step, GRUSpec: cells.gru_step, ElmanSpec: cells.elman_step}
    return next(step for kind, step in steps.items() if isinstance(spec, kind))


def run(
    spec: Spec, params: Params, inputs: Any, carry: Carry, mask: Any, restarts: Any
) -> tuple[Carry, jax.Array]:
    """Runs the stack on one group of `Operands`, whose floats all have one type."""
    given = inputs.dtype
    wide = jnp.promote_types(given, jnp.float32)
    params, inputs, carry = jax.tree.map(lambda a: a.astype(wide), (params, inputs, carry))
    xs, mask, restarts = jax.tree.map(lambda a: a.swapaxes(0, 1), (inputs, mask, restarts))
    finals = []
    for layer in range(spec.num_layers):
        halves = []
        for direction in range(spec.num_directions):
            index = layer * spec.num_directions + direction
            cell = functools.partial(_step_function(spec), spec, params[index])
            restart = None if restarts is None else restarts[..., direction]
            if xs.shape[0] == 1:  # As from `step`: a loop would only stop XLA from fusing.
                only = jax.tree.map(lambda a: a[0], (xs, mask, restart))
                final, y = guarded_step(cell, carry[index], *only)
                ys = y[None]
            else:
                backward = runs_backward(spec, direction)
                final, ys = scan_steps(
                    cell, carry[index], xs, mask, restart, None, backward=backward
                )
            finals.append(final)
            halves.append(ys)
        xs = jnp.concatenate(halves, axis=-1)
    return jax.tree.map(lambda a: a.astype(given), (tuple(finals), xs.swapaxes(0, 1)))
