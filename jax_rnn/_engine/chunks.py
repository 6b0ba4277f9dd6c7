"""Runs a long sequence a chunk of time at a time, with one buffer for each array that spans it.

Scanning over the chunks would stack them time first. That costs a transposed copy of the inputs and
of the outputs, and more for each direction and for a shorter last chunk. So the loop reads and
writes the whole arrays where they lie. It does so with `gather` and `scatter_add`, because XLA runs
their gradients in place. Those of dynamic slices copy or add a whole array for each chunk.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_rnn._base.sharding import explicit_axes, laid_out_as, vary_like
from jax_rnn._base.types import PyTree
from jax_rnn._engine.time import move_axis


class Direction(NamedTuple):
    """One way through time."""

    run: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]  # Of the carry and a chunk of inputs.
    reverse: bool
    carry: PyTree


def is_needed(steps: int, size: int | None) -> bool:
    """Whether so many steps are more than one chunk."""
    return size is not None and not jax.export.is_symbolic_dim(steps) and steps > size


def run(
    directions: Sequence[Direction],
    inputs: PyTree,
    outputs: PyTree,
    *,
    size: int,
    time_major: bool,
    recompute: bool,
    axis: int = 1,
) -> tuple[list[PyTree], PyTree]:
    """Returns each direction's final carry, and their outputs side by side on the last axis.

    Args:
        directions: They share one loop, and so one buffer for the inputs' gradient.
        inputs: `[*batch, time, ...]` arrays.
        outputs: Zeros like the outputs.
        size: The steps in a chunk.
        time_major: Whether inputs and outputs have time first in memory.
        recompute: Whether gradients keep only the carries between chunks, and run each again.
        axis: The number of batch axes.
    """
    steps, time_axis = jax.tree.leaves(inputs)[0].shape[axis], 0 if time_major else axis
    wholes, outputs = move_axis((inputs, outputs), axis, time_axis)

    def advance(state: PyTree, done: jax.Array | int, length: int) -> PyTree:
        starts = jnp.array([steps - done - length if d.reverse else done for d in directions])
        chunks = jax.tree.map(lambda whole: _read(whole, starts, length, time_axis), wholes)
        finals, parts = [], []
        for index, (direction, carry) in enumerate(zip(directions, state[0], strict=True)):
            chunk = jax.tree.map(lambda stacked, index=index: stacked[index], chunks)
            final, part = direction.run(carry, move_axis(chunk, time_axis, axis))
            finals.append(final)
            parts.append(move_axis(part, axis, time_axis))
        write = functools.partial(_write, starts, time_axis)
        return finals, jax.tree.map(write, state[1], *parts)

    def body(state: PyTree, done: jax.Array) -> PyTree:
        return advance(state, done, size), None

    count, rest = divmod(steps, size)
    state = [d.carry for d in directions], outputs
    state, _ = lax.scan(
        # Inside a scan nothing can merge the recomputation with the first run.
        jax.checkpoint(body, prevent_cse=False) if recompute else body,
        vary_like(state, state, inputs),
        size * jnp.arange(count),
    )
    finals, outputs = advance(state, steps - rest, rest) if rest else state
    return finals, move_axis(outputs, time_axis, axis)


def _read(whole: jax.Array, starts: jax.Array, length: int, time_axis: int) -> jax.Array:
    """The `length` steps from each of `starts` on, stacked."""
    sizes = [length if axis == time_axis else size for axis, size in enumerate(whole.shape)]
    axes = lax.GatherDimensionNumbers(tuple(range(1, 1 + whole.ndim)), (), (time_axis,))

    def gather(whole: jax.Array, starts: jax.Array) -> jax.Array:
        return lax.gather(whole, starts[:, None], axes, sizes, mode="promise_in_bounds")

    return laid_out_as(gather, whole, (None, *explicit_axes(whole)))(whole, starts)


def _write(starts: jax.Array, time_axis: int, whole: jax.Array, *parts: jax.Array) -> jax.Array:
    """Puts each of `parts` at its first step, and beside the others."""
    corners, placed = [starts], [time_axis]
    if len(parts) > 1:
        corners.append(parts[0].shape[-1] * jnp.arange(len(parts), dtype=starts.dtype))
        placed.append(whole.ndim - 1)
    axes = lax.ScatterDimensionNumbers(tuple(range(1, 1 + whole.ndim)), (), tuple(placed))
    put = lax.scatter_add if jnp.issubdtype(whole.dtype, jnp.inexact) else lax.scatter

    def scatter(whole: jax.Array, corners: jax.Array, parts: jax.Array) -> jax.Array:
        return put(whole, corners, parts, axes, unique_indices=True, mode="promise_in_bounds")

    arguments = whole, jnp.stack(corners, axis=1), jnp.stack(parts)
    return laid_out_as(scatter, whole, explicit_axes(whole))(*arguments)
