"""Runs a checked call of a stack: brings it to one layout, and hands it to a backend."""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_rnn._base.rows import at_least_float32
from jax_rnn._base.sharding import vary_like
from jax_rnn._base.types import PyTree
from jax_rnn._cells import cell_of
from jax_rnn._checks.flags import as_booleans, with_nan_rows, wrong_rows
from jax_rnn._checks.trees import cast_floats
from jax_rnn._engine import layers, noise, time
from jax_rnn._engine.call import Arguments, Call
from jax_rnn._engine.devices import on_each_platform, with_rows_in_place
from jax_rnn._engine.layers import Cells, Outputs, Runner, Timed
from jax_rnn._params import Carry
from jax_rnn._spec import runs_backward


class _Rows(NamedTuple):
    """The arrays that have the batch axes first."""

    inputs: jax.Array
    carry: Carry | None
    lengths: jax.Array | None
    mask: jax.Array | None
    resets: jax.Array | None
    reset_carry: Carry | None
    noise: noise.Noise


def run(runners: Mapping[str, Runner], call: Call, arguments: Arguments) -> tuple[PyTree, ...]:
    """Returns the final carry, the outputs and, from each recorder, one more result."""
    params, inputs, carry, lengths, mask, resets, reset_carry, key, wrapper_weights = arguments
    batch_ndim, time_axis = len(call.settings.batch_shape), call.settings.time_axis
    inputs, mask, resets = time.move_axis((inputs, mask, resets), time_axis, batch_ndim)
    rows = _Rows(inputs, carry, lengths, mask, resets, reset_carry, noise.draw(call, key))
    run_rows = functools.partial(_run_rows, runners, call)
    with jax.named_scope(f"jax_rnn_{type(call.spec).__name__.removesuffix('Spec').lower()}"):
        final, *timed = with_rows_in_place(run_rows, (params, wrapper_weights), rows, batch_ndim)
    return final, *time.move_axis(timed, batch_ndim, time_axis)


def _run_rows(runners: Mapping[str, Runner], call: Call, weights: PyTree, rows: _Rows) -> PyTree:
    spec, cell, batch_shape = call.spec, cell_of(call.spec), rows.inputs.shape[:-2]
    wide = at_least_float32(call.dtype)
    if rows.carry is None:
        rows = rows._replace(carry=(cell.zero_carry(batch_shape, wide),) * spec.num_cells)
    if rows.resets is not None and rows.reset_carry is None and not cell.starts_at_zero:
        fresh = time.without_keys(cell.zero_carry(batch_shape, wide))
        rows = rows._replace(reset_carry=(fresh,) * spec.num_cells)
    inputs, carry, lengths, mask, resets, reset_carry, masks = jax.tree.map(
        lambda a: a.reshape(math.prod(batch_shape), *a.shape[len(batch_shape) :]), rows
    )
    wrong, (mask, resets) = wrong_rows((mask, resets), 1), as_booleans((mask, resets))

    if 0 in inputs.shape:
        final, outputs = carry, vary_like(layers.no_outputs(call, carry, inputs), rows)
    else:
        mask, restarts = time.real_steps(lengths, mask, call.settings.steps), None
        if resets is not None:
            ways = [runs_backward(spec, way) for way in range(spec.num_directions)]
            restarts = jnp.stack([time.restarts(resets, mask, reverse=b) for b in ways], axis=-1)
        params, wrapper_weights = weights
        cells = Cells(params, reset_carry or (), wrapper_weights, masks.row_masks)
        timed = Timed(inputs, mask, restarts, masks.kept, masks.step_masks)
        final, outputs = on_each_platform(
            runners, functools.partial(_run_with, call), cells, carry, timed
        )

    results = [final, outputs.y.astype(call.dtype)]
    for recorder, records in zip(call.recorders, outputs.records, strict=True):
        results.append(recorder.result(call, carry, _by_cell(records, spec.num_directions), mask))
    results = with_nan_rows(wrong, results)
    return jax.tree.map(lambda a: a.reshape(*batch_shape, *a.shape[1:]), results)


def _run_with(
    call: Call, runner: Runner, cells: Cells, carry: Carry, timed: Timed
) -> tuple[Carry, Outputs]:
    """Runs in the backend's type, and returns results in the user's."""
    cast = timed._replace(inputs=timed.inputs.astype(runner.dtype))
    params = cells.params if call.is_packed else cast_floats(cells.params, runner.dtype)
    cells = cast_floats(cells._replace(params=()), runner.dtype)._replace(params=params)
    arrays: PyTree = (cells, cast_floats(carry, runner.dtype), cast)
    final, outputs = layers.run(runner, call, *vary_like(arrays, arrays))
    final = jax.tree.map(lambda new, old: new.astype(old.dtype), final, carry)
    if runner.dtype != call.state_dtype and timed.mask is not None:
        final = time.select_rows(timed.mask.any(axis=1), final, carry)  # Spare empty rows rounding.
    return final, outputs._replace(y=outputs.y.astype(call.dtype))


def _by_cell(layers: tuple[PyTree, ...], directions: int) -> tuple[PyTree, ...]:
    """Splits each layer's arrays along their last axis, which has the directions."""
    return tuple(
        jax.tree.map(lambda a, way=way: a[..., way], layer)
        for layer in layers
        for way in range(directions)
    )
