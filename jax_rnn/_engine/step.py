"""Puts together the step that a time loop runs: a cell, its weights, rounding and wrappers."""

import functools

import jax

from jax_rnn._base.types import PyTree
from jax_rnn._base.watch import keeping_haiku_stream
from jax_rnn._cells import cell_of
from jax_rnn._cells.gated import GatedCell
from jax_rnn._cells.rounded import call_rounded, with_rounded_matrices
from jax_rnn._engine.call import Call
from jax_rnn._engine.time import TimedStep
from jax_rnn._engine.wrappers import ByWrapper, CellStep, Masks
from jax_rnn._weights.packed import unpack_cell


def build_step(
    call: Call, params: PyTree, wrapper_weights: ByWrapper, row_masks: ByWrapper
) -> TimedStep:
    """One cell's step. Its input is `(x, step_masks)`, and its output `(y, records)`."""
    cell, product_dtype = cell_of(call.spec), call.settings.product_dtype
    plain_step: CellStep = cell.step
    if call.is_packed:
        params = unpack_cell(params, call.state_dtype)
    if product_dtype and isinstance(cell, GatedCell):
        params = with_rounded_matrices(params, product_dtype)
    elif product_dtype:
        plain_step = functools.partial(_rounded_step, cell.step)

    def timed_step(carry: PyTree, inputs: PyTree, time: jax.Array | None) -> tuple[PyTree, PyTree]:
        x, step_masks = inputs
        step = plain_step
        for wrapper in call.wrappers:
            masks = Masks(row_masks.get(wrapper.name), step_masks.get(wrapper.name))
            step = wrapper.wrap(call, step, wrapper_weights.get(wrapper.name), masks)
        with keeping_haiku_stream():  # A spec's function may call `hk.cond`.
            carry, y = step(params, carry, x)
        return carry, (y, [recorder.record(carry) for recorder in call.recorders])

    return timed_step


def _rounded_step(
    step: CellStep, params: PyTree, carry: PyTree, x: jax.Array
) -> tuple[PyTree, jax.Array]:
    return call_rounded(functools.partial(step, params), carry, x)
