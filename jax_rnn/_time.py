"""The time loop: which steps are real, where sequences start, and what is kept for gradients."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jax_rnn._sharding import vary_like

Cell: TypeAlias = Callable[[Any, Any], tuple[Any, Any]]


def real_steps(lengths: Any, mask: Any, steps: int) -> Any:
    """Joins `lengths [*batch]` and `mask [*batch, time]` into one mask. None means all."""
    if lengths is None:
        return mask
    # A narrow type must not wrap the step numbers.
    wide = jnp.asarray(lengths, jnp.promote_types(jnp.result_type(lengths), jnp.int32))
    within = lax.broadcasted_iota(wide.dtype, (*wide.shape, steps), wide.ndim) < wide[..., None]
    return within if mask is None else within & mask


def restarts(resets: Any, mask: Any, *, backward: bool) -> jax.Array:
    """The real steps that start from a fresh carry, when time is run in the given direction.

    `resets` and `mask` are `[*batch, time]`. Going forward these are the first real steps of the
    sequences that a reset begins. Going backward they are the last real steps of all sequences
    but the final one, which takes the given carry.
    """
    axis = resets.ndim - 1

    def neighbour(values: Any, fill: Any) -> jax.Array:
        """At each step, the value of the step that is run just before it."""
        shift = (-1, 1, 0) if backward else (1, -1, 0)
        return lax.pad(values, jnp.asarray(fill, values.dtype), [(0, 0, 0)] * axis + [shift])

    if mask is None:
        return neighbour(resets, False) if backward else jnp.asarray(resets)
    sequence = jnp.cumsum(resets, axis, dtype=jnp.int32)
    if not backward:
        return mask & (sequence > neighbour(lax.cummax(jnp.where(mask, sequence, 0), axis), 0))
    none = jnp.iinfo(jnp.int32).max
    following = neighbour(lax.cummin(jnp.where(mask, sequence, none), axis, reverse=True), none)
    return mask & (following != none) & (following > sequence)


def _select(flags: jax.Array, on_true: Any, on_false: Any) -> Any:
    """Chooses row by row between two pytrees whose leaves have the batch first."""

    def select(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.where(flags.reshape(flags.shape + (1,) * (a.ndim - flags.ndim)), a, b)

    return jax.tree.map(select, on_true, on_false)


def _zeros(tree: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, tree)


def _finite(leaf: jax.Array) -> jax.Array:
    inexact = jnp.issubdtype(leaf.dtype, jnp.inexact)
    return jnp.where(jnp.isfinite(leaf), leaf, 0) if inexact else leaf


def guarded_step(
    cell: Cell, carry: Any, x: Any, real: Any, restart: Any, reset_carry: Any = None
) -> tuple[Any, Any]:
    """One step of `cell` under the contract. `real` and `restart` are `[*batch]` or None."""
    if restart is not None:
        carry = _select(restart, _zeros(carry) if reset_carry is None else reset_carry, carry)
    if real is None:
        return cell(carry, x)
    # Discarding a skipped step's result is not enough: its zero cotangent times NaN is NaN.
    shown = _select(real, (carry, x), (jax.tree.map(_finite, carry), _zeros(x)))
    new_carry, y = cell(*shown)
    return _select(real, (new_carry, y), (carry, _zeros(y)))


def scan_steps(
    cell: Cell, carry: Any, xs: Any, real: Any, restart: Any, reset_carry: Any, *, backward: bool
) -> tuple[Any, Any]:
    """Scans `guarded_step` over arguments that have time first."""

    def body(state: Any, step: Any) -> tuple[Any, Any]:
        return guarded_step(cell, state, step[0], step[1], step[2], reset_carry)

    steps = (xs, real, restart)
    return lax.scan(body, vary_like(carry, carry, steps), steps, reverse=backward)


def in_chunks(
    run: Cell, carry: Any, xs: Any, *, size: int | None, backward: bool
) -> tuple[Any, Any]:
    """Calls `run(carry, xs) -> (carry, ys)` on `size` steps at a time, on axis 0.

    Gradients keep only the carry between chunks, and run each chunk again.
    """
    steps = jax.tree.leaves(xs)[0].shape[0]
    if size is None or jax.export.is_symbolic_dim(steps) or steps <= size:
        return run(carry, xs)
    count, rest = divmod(steps, size)
    # Inside a scan nothing can merge the recomputation with the first run.
    body = jax.checkpoint(run, prevent_cse=False)

    def run_whole_chunks(state: Any, part: Any) -> tuple[Any, Any]:
        chunks = jax.tree.map(lambda a: a.reshape(count, size, *a.shape[1:]), part)
        state = vary_like(state, state, part)
        state, ys = lax.scan(body, state, chunks, reverse=backward)
        return state, jax.tree.map(lambda a: a.reshape(count * size, *a.shape[2:]), ys)

    if rest == 0:
        return run_whole_chunks(carry, xs)
    head = jax.tree.map(lambda a: a[: steps - rest], xs)
    tail = jax.tree.map(lambda a: a[steps - rest :], xs)
    if backward:
        carry, tail = run(carry, tail)
    carry, head = run_whole_chunks(carry, head)
    if not backward:
        carry, tail = run(carry, tail)
    return carry, jax.tree.map(lambda a, b: jnp.concatenate([a, b]), head, tail)
