"""Cuts a stack into the pieces that a backend takes: chunks of time, layers and directions."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jax_rnn._base.types import PyTree
from jax_rnn._base.watch import keeping_haiku_stream
from jax_rnn._cells.varied import VariedParams
from jax_rnn._engine import chunks, noise
from jax_rnn._engine.call import Call
from jax_rnn._engine.time import Rules, Steps
from jax_rnn._params import Carry
from jax_rnn._spec import layer_spec
from jax_rnn._weights.flat import from_flat
from jax_rnn._weights.packed import unpack_cell


class Cells(NamedTuple):
    """What a piece's cells keep for the whole call. Each field has an entry a cell, or none."""

    params: PyTree  # Or the flat vector.
    reset_carry: Carry = ()
    norms: PyTree = ()
    kept_units: tuple[jax.Array, ...] = ()


class Timed(NamedTuple):
    """A piece's `[rows, time, ...]` arrays."""

    inputs: jax.Array
    mask: jax.Array | None
    restarts: jax.Array | None  # With a last axis of directions.
    kept: tuple[jax.Array | None, ...] = ()  # One for each layer.
    held: tuple[PyTree, ...] = ()  # One for each cell.


class Outputs(NamedTuple):
    """What a piece gives at each step. Directions lie side by side on the last axis."""

    y: jax.Array
    carries: tuple[PyTree, ...] = ()  # One for each layer, if they are wanted.


RunPiece: TypeAlias = Callable[[Call, Cells, Carry, Timed], tuple[Carry, Outputs]]
# Runs the cell of a call that has one layer and one direction.
RunCell: TypeAlias = Callable[[Call, PyTree, PyTree, Steps, Rules], tuple[PyTree, PyTree]]


class Runner(NamedTuple):
    """A backend, as the engine sees it."""

    run: RunPiece  # It is given one layer, unless it `fuses_layers`.
    dtype: np.dtype  # What the floats are cast to.
    fuses_layers: bool = False
    max_steps: int | None = None  # Longer sequences are given in chunks.


def run(
    runner: Runner,
    call: Call,
    cells: Cells,
    carry: Carry,
    timed: Timed,
    kept_features: tuple[jax.Array, ...] = (),
) -> tuple[Carry, Outputs]:
    """Runs the whole stack."""

    def stack(run_layer: RunPiece) -> RunPiece:
        if runner.fuses_layers and run_layer is runner.run and not acts_between_layers:
            return run_layer
        return functools.partial(layer_by_layer, run_layer, kept_features)

    acts_between_layers = timed.kept or kept_features or call.spec.residual
    size = min(filter(None, [call.checkpoint_every, runner.max_steps]), default=None)
    if size is None or not chunks.is_needed(call.steps, size):
        return stack(runner.run)(call, cells, carry, timed)
    if call.spec.bidirectional:  # Each layer needs all of the one below.
        return stack(functools.partial(_in_chunks, runner.run, size))(call, cells, carry, timed)
    return _in_chunks(stack(runner.run), size, call, cells, carry, timed)


def layer_by_layer(
    run_layer: RunPiece,
    kept_features: tuple[jax.Array, ...],
    call: Call,
    cells: Cells,
    carry: Carry,
    timed: Timed,
) -> tuple[Carry, Outputs]:
    """Runs each layer in turn, with the dropout and the residual connections between them."""
    spec, x = call.spec, timed.inputs
    if not isinstance(cells.params, tuple):
        cells = cells._replace(params=from_flat(spec, cells.params))
    finals: Carry = ()
    carries: tuple[PyTree, ...] = ()
    for layer in range(spec.num_layers):
        if timed.kept and (kept := timed.kept[layer]) is not None:
            x = noise.apply(kept, x, spec.dropout)
        if kept_features:
            x = noise.apply(kept_features[layer], x, call.options.input_dropout)
        own = slice(layer * spec.num_directions, (layer + 1) * spec.num_directions)
        final, (y, history) = run_layer(
            dataclasses.replace(call, spec=layer_spec(spec, layer)),
            Cells(*(field[own] for field in cells)),
            carry[own],
            timed._replace(inputs=x, kept=(), held=timed.held[own]),
        )
        if spec._adds_input(layer):
            y += x if timed.mask is None else jnp.where(timed.mask[..., None], x, 0)
        x, finals, carries = y, finals + final, carries + history
    return finals, Outputs(x, carries)


def _one_way(run_piece: RunPiece, call: Call, cells: Cells, way: int) -> Callable[..., PyTree]:
    """One direction of a bidirectional layer, as a function of its carry and of `Timed`."""
    spec = dataclasses.replace(call.spec, bidirectional=False, reverse=way == 1)
    own = slice(way, way + 1)

    def run_way(carry: Carry, timed: Timed) -> tuple[Carry, Outputs]:
        restarts = None if timed.restarts is None else timed.restarts[..., own]
        piece = dataclasses.replace(call, spec=spec), Cells(*(field[own] for field in cells))
        return run_piece(*piece, carry, timed._replace(restarts=restarts, held=timed.held[own]))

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
        time_major=call.time_major,
        recompute=call.checkpoint_every is not None,
    )
    return sum(finals, ()), outputs


def no_outputs(call: Call, carry: Carry, inputs: jax.Array) -> Outputs:
    """Zeros like a piece's outputs."""
    spec, leading = call.spec, inputs.shape[:2]
    layers = carry[:: spec.num_directions] if call.options.return_carries else ()
    return Outputs(
        jnp.zeros((*leading, spec.output_size), inputs.dtype),
        jax.tree.map(
            lambda a: jnp.zeros((*leading, *a.shape[1:], spec.num_directions), a.dtype), layers
        ),
    )


def cell_by_cell(
    run_cell: RunCell, call: Call, cells: Cells, carry: Carry, timed: Timed
) -> tuple[Carry, Outputs]:
    """Runs one layer on a backend that takes one direction at a time."""

    def run_direction(call: Call, cells: Cells, carry: Carry, timed: Timed) -> PyTree:
        own: PyTree = (field[0] if field else None for field in cells)
        params, reset_carry, norm, kept_units = own
        inputs: PyTree = timed.inputs
        if call.is_packed:
            params = unpack_cell(params, inputs.dtype)
        if call.is_varied:
            scale = kept_units
            if kept_units is not None:
                ones = jnp.ones(kept_units.shape, inputs.dtype)
                scale = noise.apply(kept_units, ones, call.options.recurrent_dropout)
            params = VariedParams(params, norm, scale)
            inputs = inputs, timed.held[0] if timed.held else None
        restart = None if timed.restarts is None else timed.restarts[..., 0]
        if cells.reset_carry and reset_carry is None:  # A carry of one array, which is kept.
            restart = None
        steps = Steps(inputs, timed.mask, restart)
        final, outputs = run_cell(call, params, carry[0], steps, Rules(reset_carry))
        y, *history = outputs if call.options.return_carries else [outputs]
        history = jax.tree.map(lambda a: a[..., None], history)
        return (final,), Outputs(y.astype(timed.inputs.dtype), tuple(history))

    ways = _directions(run_direction, call, cells, carry)
    finals, outputs = zip(*(way.run(way.carry, timed) for way in ways), strict=True)
    return sum(finals, ()), jax.tree.map(lambda *parts: jnp.concatenate(parts, -1), *outputs)


def reporting(call: Call, step: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """A cell's `(carry, x)` step as the time loop calls it, with the outputs that are wanted."""

    def timed_step(carry: PyTree, x: PyTree, time: None) -> tuple[PyTree, PyTree]:
        with keeping_haiku_stream():  # A spec's function may call `hk.cond`.
            carry, y = step(carry, x)
        return carry, (y, carry) if call.options.return_carries else y

    return timed_step
