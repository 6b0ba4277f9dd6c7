"""One traced cell over time: what the compiler is given, and the plain scan that defines it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jax import lax

from jax_rnn._base.sharding import type_without_axis, vary_like, zeros_with_axis
from jax_rnn._base.tracing import Traced, trace
from jax_rnn._base.types import PyTree
from jax_rnn._engine import chunks, padding
from jax_rnn._engine.settings import Settings
from jax_rnn._engine.time import Rules, Steps, TimedStep, scan_steps


@dataclasses.dataclass(frozen=True)
class Loop:
    """All that is static about running a cell over time."""

    cell: Traced  # Of `(carry, x, time)`.
    settings: Settings


class Arrays(NamedTuple):
    """A loop's arrays. The same loop may be given any number of steps."""

    constants: list[jax.Array]
    carry: PyTree
    steps: Steps
    rules: Rules


RunLoop: TypeAlias = Callable[[Arrays], tuple[PyTree, PyTree]]


def as_loop_carry(carry: PyTree, others: PyTree) -> PyTree:
    """The carry in the types that it will have after a step."""

    def strong(leaf: jax.Array) -> jax.Array:
        return lax.convert_element_type(leaf, leaf.dtype) if jax.typeof(leaf).weak_type else leaf

    return vary_like(jax.tree.map(strong, carry), carry, others)


def trace_cell(
    cell: TimedStep, carry: PyTree, inputs: PyTree, time_axis: int, is_timed: bool
) -> tuple[Traced, list[jax.Array]]:
    """Calls `cell` once, on tracers for one step."""
    x = jax.tree.map(lambda leaf: type_without_axis(leaf, time_axis), inputs)
    time = jax.ShapeDtypeStruct((), np.int32) if is_timed else None
    return trace(cell, jax.tree.map(jax.typeof, carry), x, time)


def of_rows(
    settings: Settings, step: TimedStep, carry: PyTree, steps: Steps, rules: Rules
) -> tuple[Loop, Arrays]:
    """Traces a layer's step, whose arrays have one axis of rows."""
    cell, constants = trace_cell(step, carry, steps.inputs, 1, False)
    rows = jax.tree.leaves(steps)[0].shape[:1]
    loop = Loop(cell, dataclasses.replace(settings, batch_shape=rows))
    return loop, Arrays(constants, carry, steps, rules)


def with_stand_ins(loop: Loop, arrays: Arrays) -> tuple[Loop, Arrays]:
    """The same loop, with what is safe to show the cell at a skipped step."""
    cell, constants, rules = padding.with_stand_ins(
        loop.cell, *arrays, reverse=loop.settings.reverse
    )
    return Loop(cell, loop.settings), arrays._replace(constants=constants, rules=rules)


def length(loop: Loop, steps: Steps) -> int:
    """How many steps there are."""
    return jax.tree.leaves(steps)[0].shape[len(loop.settings.batch_shape)]


def scan(loop: Loop, arrays: Arrays) -> tuple[PyTree, PyTree]:
    """Runs the loop as the plain scan."""
    cell = functools.partial(loop.cell, arrays.constants)
    return scan_steps(
        cell, *arrays[1:], reverse=loop.settings.reverse, axis=len(loop.settings.batch_shape)
    )


def in_chunks(
    run: RunLoop, loop: Loop, arrays: Arrays, *, size: int | None, recompute: bool
) -> tuple[PyTree, PyTree]:
    """Gives `run` at most `size` steps at a time."""
    axis, steps = len(loop.settings.batch_shape), length(loop, arrays.steps)
    if size is None or not chunks.is_needed(steps, size):
        return run(arrays)

    def run_chunk(carry: PyTree, chunk: Steps) -> tuple[PyTree, PyTree]:
        return run(arrays._replace(carry=carry, steps=chunk))

    (final,), outputs = chunks.run(
        [chunks.Direction(run_chunk, loop.settings.reverse, arrays.carry)],
        arrays.steps,
        jax.tree.map(lambda y: zeros_with_axis(y, axis, steps), loop.cell.result_types[1]),
        size=size,
        time_major=loop.settings.time_major,
        recompute=recompute,
        axis=axis,
    )
    return final, outputs
