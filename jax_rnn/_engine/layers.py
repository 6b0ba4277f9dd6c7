"""Cuts a stack into the pieces that a backend takes: chunks of time, layers and directions."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jax_rnn._base.types import PyTree
from jax_rnn._engine import chunks, noise
from jax_rnn._engine.call import Call
from jax_rnn._engine.step import build_step
from jax_rnn._engine.time import Rules, Steps, TimedStep
from jax_rnn._engine.wrappers import ByWrapper
from jax_rnn._params import Carry
from jax_rnn._spec import layer_spec
from jax_rnn._weights.flat import from_flat


class Cells(NamedTuple):
    """What a piece's cells keep for the whole call. Each field has an entry a cell, or none."""

    params: PyTree  # Or the flat vector.
    reset_carry: Carry = ()
    wrapper_weights: tuple[ByWrapper, ...] = ()
    row_masks: tuple[ByWrapper, ...] = ()

    def cut(self, cells: slice) -> "Cells":
        """The entries of these cells."""
        return Cells(*(field[cells] for field in self))


class Timed(NamedTuple):
    """A piece's `[rows, time, ...]` arrays."""

    inputs: jax.Array
    mask: jax.Array | None
    restarts: jax.Array | None  # With a last axis of directions.
    kept: tuple[jax.Array | None, ...] = ()  # The dropout mask of each layer's input.
    step_masks: tuple[ByWrapper, ...] = ()  # One entry a cell.


class Outputs(NamedTuple):
    """What a piece gives at each step. Directions lie side by side on the last axis."""

    y: jax.Array
    records: tuple[tuple[PyTree, ...], ...] = ()  # For each recorder, an entry a layer.


RunPiece: TypeAlias = Callable[[Call, Cells, Carry, Timed], tuple[Carry, Outputs]]
# Runs a step over time, for a call that has one layer and one direction.
RunCell: TypeAlias = Callable[[Call, TimedStep, PyTree, Steps, Rules], tuple[PyTree, PyTree]]


class Runner(NamedTuple):
    """A backend, as the engine sees it."""

    run: RunPiece  # It is given one layer, unless it `fuses_layers`.
    dtype: np.dtype  # What the floats are cast to.
    fuses_layers: bool = False
    max_steps: int | None = None  # Longer sequences are given in chunks.


def run(
    runner: Runner, call: Call, cells: Cells, carry: Carry, timed: Timed
) -> tuple[Carry, Outputs]:
    """Runs the whole stack."""
    acts_between_layers = timed.kept or call.wrappers or call.spec.residual
    run_stack: RunPiece = functools.partial(layer_by_layer, runner.run)
    if runner.fuses_layers and not acts_between_layers:
        run_stack = runner.run

    size = min(filter(None, [call.settings.checkpoint_every, runner.max_steps]), default=None)
    if size is None or not chunks.is_needed(call.settings.steps, size):
        return run_stack(call, cells, carry, timed)
    if call.spec.bidirectional:  # Each layer needs all of the one below.
        run_layer = functools.partial(_in_chunks, runner.run, size)
        return layer_by_layer(run_layer, call, cells, carry, timed)
    return _in_chunks(run_stack, size, call, cells, carry, timed)


def layer_by_layer(
    run_layer: RunPiece, call: Call, cells: Cells, carry: Carry, timed: Timed
) -> tuple[Carry, Outputs]:
    """Runs each layer in turn, with the dropout and the residual connections between them."""
    spec, x = call.spec, timed.inputs
    if not isinstance(cells.params, tuple):
        cells = cells._replace(params=from_flat(spec, cells.params))
    finals: Carry = ()
    records_by_layer = []
    for layer in range(spec.num_layers):
        in_layer = slice(layer * spec.num_directions, (layer + 1) * spec.num_directions)
        if timed.kept and (kept := timed.kept[layer]) is not None:
            x = noise.apply(kept, x, spec.dropout)
        row_masks = _first(cells.row_masks[in_layer])
        for wrapper in call.wrappers:
            x = wrapper.layer_input(x, row_masks.get(wrapper.name))
        final, (y, records) = run_layer(
            dataclasses.replace(call, spec=layer_spec(spec, layer)),
            cells.cut(in_layer),
            carry[in_layer],
            timed._replace(inputs=x, kept=(), step_masks=timed.step_masks[in_layer]),
        )
        if spec._adds_input(layer):
            y += x if timed.mask is None else jnp.where(timed.mask[..., None], x, 0)
        x, finals = y, finals + final
        records_by_layer.append(records)
    by_recorder = zip(*records_by_layer, strict=True)
    return finals, Outputs(x, tuple(sum(layers, ()) for layers in by_recorder))


def _first(entries: tuple[ByWrapper, ...]) -> ByWrapper:
    return entries[0] if entries else {}


def _one_way(run_piece: RunPiece, call: Call, cells: Cells, way: int) -> Callable[..., PyTree]:
    """One direction of a bidirectional layer, as a function of its carry and of `Timed`."""
    spec = dataclasses.replace(call.spec, bidirectional=False, reverse=way == 1)
    settings = dataclasses.replace(call.settings, reverse=spec.reverse)
    call = dataclasses.replace(call, spec=spec, settings=settings)
    this_way = slice(way, way + 1)

    def run_way(carry: Carry, timed: Timed) -> tuple[Carry, Outputs]:
        restarts = None if timed.restarts is None else timed.restarts[..., this_way]
        timed = timed._replace(restarts=restarts, step_masks=timed.step_masks[this_way])
        return run_piece(call, cells.cut(this_way), carry, timed)

    return run_way


def _directions(
    run_piece: RunPiece, call: Call, cells: Cells, carry: Carry
) -> list[chunks.Direction]:
    if not call.spec.bidirectional:
        run_all = functools.partial(run_piece, call, cells)
        return [chunks.Direction(run_all, call.spec.reverse, carry)]
    return [
        chunks.Direction(_one_way(run_piece, call, cells, way), way == 1, carry[way : way + 1])
        for way in range(2)
    ]


def _in_chunks(
    run_piece: RunPiece, size: int, call: Call, cells: Cells, carry: Carry, timed: Timed
) -> tuple[Carry, Outputs]:
    finals, outputs = chunks.run(
        _directions(run_piece, call, cells, carry),
        timed,
        no_outputs(call, carry, timed.inputs),
        size=size,
        time_major=call.settings.time_major,
        recompute=call.settings.checkpoint_every is not None,
    )
    return sum(finals, ()), outputs


def no_outputs(call: Call, carry: Carry, inputs: jax.Array) -> Outputs:
    """Zeros like a piece's outputs."""
    spec, leading = call.spec, inputs.shape[:2]

    def zeros_at_each_step(record: jax.Array) -> jax.Array:
        return jnp.zeros((*leading, *record.shape[1:], spec.num_directions), record.dtype)

    layers = carry[:: spec.num_directions]
    records = tuple(tuple(map(recorder.record, layers)) for recorder in call.recorders)
    y = jnp.zeros((*leading, spec.output_size), inputs.dtype)
    return Outputs(y, jax.tree.map(zeros_at_each_step, records))


def cell_by_cell(
    run_cell: RunCell, call: Call, cells: Cells, carry: Carry, timed: Timed
) -> tuple[Carry, Outputs]:
    """Runs one layer on a backend that takes one direction at a time."""

    def run_direction(call: Call, cells: Cells, carry: Carry, timed: Timed) -> PyTree:
        step = build_step(
            call, cells.params[0], _first(cells.wrapper_weights), _first(cells.row_masks)
        )
        reset_carry = cells.reset_carry[0] if cells.reset_carry else None
        restart = None if timed.restarts is None else timed.restarts[..., 0]
        if cells.reset_carry and reset_carry is None:  # A carry of one array, which is kept.
            restart = None
        steps = Steps((timed.inputs, _first(timed.step_masks)), timed.mask, restart)
        final, (y, records) = run_cell(call, step, carry[0], steps, Rules(reset_carry))
        records = jax.tree.map(lambda a: a[..., None], tuple((record,) for record in records))
        return (final,), Outputs(y.astype(timed.inputs.dtype), records)

    return each_direction(run_direction, call, cells, carry, timed)


def each_direction(
    run_direction: RunPiece, call: Call, cells: Cells, carry: Carry, timed: Timed
) -> tuple[Carry, Outputs]:
    """Runs one layer's directions apart, and puts their outputs side by side."""
    ways = _directions(run_direction, call, cells, carry)
    finals, outputs = zip(*(way.run(way.carry, timed) for way in ways), strict=True)
    return sum(finals, ()), jax.tree.map(lambda *parts: jnp.concatenate(parts, -1), *outputs)
