"""The definition: a cell's step under `lax.scan`."""

import functools

import jax
import jax.numpy as jnp
from jax.extend import core

from jax_rnn._base import compat
from jax_rnn._base.replacing import call_replacing
from jax_rnn._base.types import PyTree
from jax_rnn._engine.call import Call
from jax_rnn._engine.time import Rules, Steps, TimedStep, guarded_step, scan_steps

_LEAST_UNITS_PER_ROW = 8  # From here up, `_weights_first` pays.
_ROWS_TIMES_MATRIX = (((1,), (0,)), ((), ()))  # The dimension numbers of `v @ w`.


def run_cell(call: Call, step: TimedStep, carry: PyTree, steps: Steps, rules: Rules) -> PyTree:
    """A `layers.RunCell`."""
    rows, length = jax.tree.leaves(steps)[0].shape[:2]
    if length != 1:
        return scan_steps(step, carry, steps, rules, reverse=call.settings.reverse)
    # Around a single step, a loop would only stop XLA from fusing.
    if _weights_should_come_first(call, rows):
        step = functools.partial(call_replacing, "dot_general", _weights_first, step)
    carry, outputs = guarded_step(step, carry, jax.tree.map(lambda a: a[:, 0], steps), rules)
    return carry, jax.tree.map(lambda a: a[:, None], outputs)


def _weights_should_come_first(call: Call, rows: int) -> bool:
    if call.spec._has_functions() or jax.export.is_symbolic_dim(rows):
        return False
    has_few_rows = 1 < rows <= call.spec.carry_size // _LEAST_UNITS_PER_ROW
    return has_few_rows and jax.default_backend() == "cpu"


def _weights_first(eqn: core.JaxprEqn, vectors: jax.Array, weights: jax.Array) -> list[jax.Array]:
    """On a CPU, XLA repacks a product's right side for each call, so that should be the small one.

    The barrier stops it from swapping the sides back.
    """
    if eqn.params["dimension_numbers"] != _ROWS_TIMES_MATRIX:
        return compat.bind(eqn, [vectors, weights])
    return [jax.lax.optimization_barrier(jnp.inner(weights.T, vectors)).T]
