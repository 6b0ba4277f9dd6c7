"""Runs a long sequence a chunk of time at a time, with one buffer for each array that spans it.

Scanning over the chunks would stack them time first. That costs a transposed copy of the inputs and
of the outputs, and more for each direction and for a shorter last chunk. So the loop reads and
writes the whole arrays where they lie. It does so with `gather` and `scatter_add`, because XLA runs
their gradients in place. Those of dynamic slices copy or add a whole array for each chunk.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_rnn._sharding import vary_like


class Direction(NamedTuple):
    """One way through time."""

    run: Callable[[Any, jax.Array, Any], tuple[Any, jax.Array]]  # Of carry, inputs and flags.
    backward: bool
    carry: Any
    flags: Any  # A pytree of `[batch, time, ...]` arrays that have no derivatives.


def run(
    directions: Sequence[Direction],
    inputs: jax.Array,
    *,
    width: int,
    size: int,
    time_major: bool,
    recompute: bool,
) -> tuple[list[Any], jax.Array]:
    """Returns each direction's final carry, and their outputs side by side.

    Args:
        directions: They share one loop, and so one buffer for the inputs' gradient.
        inputs: `[batch, time, features]`.
        width: The features of all outputs together.
        size: The steps in a chunk.
        time_major: Whether inputs and outputs have time first in memory.
        recompute: Whether gradients keep only the carries between chunks, and run each again.
    """
    steps, time_axis = inputs.shape[1], 0 if time_major else 1

    def in_memory_order(array: jax.Array) -> jax.Array:
        return array.swapaxes(0, 1) if time_major else array

    whole = in_memory_order(inputs)
    columns = jnp.arange(0, width, width // len(directions))

    def advance(state: Any, done: Any, length: int) -> Any:
        carries, outputs = state
        starts = jnp.array([steps - done - length if d.backward else done for d in directions])
        chunks = _read(whole, starts, length, time_axis)
        finals, parts = [], []
        for direction, carry, start, chunk in zip(directions, carries, starts, chunks, strict=True):
            flags = _slice_flags(direction.flags, start, length)
            final, part = direction.run(carry, in_memory_order(chunk), flags)
            finals.append(final)
            parts.append(in_memory_order(part))
        return finals, _add(outputs, jnp.stack(parts), starts, columns, time_axis)

    def body(state: Any, done: jax.Array) -> Any:
        return advance(state, done, size), None

    count, rest = divmod(steps, size)
    state = [d.carry for d in directions], jnp.zeros((*whole.shape[:2], width), whole.dtype)
    state, _ = lax.scan(
        # Inside a scan nothing can merge the recomputation with the first run.
        jax.checkpoint(body, prevent_cse=False) if recompute else body,
        vary_like(state, state, inputs),
        size * jnp.arange(count),
    )
    finals, outputs = advance(state, steps - rest, rest) if rest else state
    return finals, in_memory_order(outputs)


def _slice_flags(flags: Any, start: jax.Array, length: int) -> Any:
    return jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, length, axis=1), flags)


def _read(whole: jax.Array, starts: jax.Array, length: int, time_axis: int) -> jax.Array:
    """The `length` steps from each of `starts` on, stacked."""
    sizes = [length if axis == time_axis else size for axis, size in enumerate(whole.shape)]
    axes = lax.GatherDimensionNumbers((1, 2, 3), (), (time_axis,))
    return lax.gather(whole, starts[:, None], axes, sizes, mode="promise_in_bounds")


def _add(
    whole: jax.Array, parts: jax.Array, starts: jax.Array, columns: jax.Array, time_axis: int
) -> jax.Array:
    """Adds each of `parts` at its first step and first column."""
    axes = lax.ScatterDimensionNumbers((1, 2, 3), (), (time_axis, 2))
    corners = jnp.stack([starts, columns], axis=1)
    return lax.scatter_add(
        whole, corners, parts, axes, unique_indices=True, mode="promise_in_bounds"
    )
