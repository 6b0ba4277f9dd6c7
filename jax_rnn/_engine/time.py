"""The time loop: which steps are real, where sequences start, and what a cell is shown."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jax_rnn._base.sharding import vary_like
from jax_rnn._base.types import PyTree
from jax_rnn._checks.trees import is_key

# `(carry, x, time) -> (carry, y)`.
TimedStep: TypeAlias = Callable[[PyTree, PyTree, jax.Array | None], tuple[PyTree, PyTree]]


class Steps(NamedTuple):
    """What varies over time, as `[*batch, time, ...]` arrays, or one step of those."""

    inputs: PyTree
    real: jax.Array | None = None  # None if no step is skipped.
    restart: jax.Array | None = None  # None if no step starts a sequence.
    time: jax.Array | None = None  # The steps' numbers, with batch axes of size 1.


class Rules(NamedTuple):
    """What stands in for the carry after a reset, and what a skipped step shows the cell."""

    reset_carry: PyTree = None  # A None leaf is kept. None is zeros, and keeps PRNG keys.
    # Each leaf of these two is a scalar, or has a value for each row.
    shown_inputs: PyTree = None  # None is zeros.
    shown_carry: PyTree = None  # None is the row's own, with zeros where that is not finite.


def real_steps(lengths: jax.Array | None, mask: jax.Array | None, steps: int) -> jax.Array | None:
    """Joins `lengths [*batch]` and `mask [*batch, time]` into one mask. None means all."""
    if lengths is None:
        return mask
    # A narrow type must not wrap the step numbers.
    wide = jnp.asarray(lengths, jnp.promote_types(jnp.result_type(lengths), jnp.int32))
    within = lax.broadcasted_iota(wide.dtype, (*wide.shape, steps), wide.ndim) < wide[..., None]
    return within if mask is None else within & mask


def restarts(resets: jax.Array, mask: jax.Array | None, *, reverse: bool) -> jax.Array:
    """The real steps that start from a fresh carry, when time is run in the given direction.

    `resets` and `mask` are `[*batch, time]`. Going forward these are the first real steps of the
    sequences that a reset begins. Going backward they are the last real steps of all sequences
    but the final one, which takes the given carry.
    """
    axis = resets.ndim - 1

    def neighbour(values: jax.Array, fill: int) -> jax.Array:
        """At each step, the value of the step that is run just before it."""
        shift = (-1, 1, 0) if reverse else (1, -1, 0)
        return lax.pad(values, jnp.asarray(fill, values.dtype), [(0, 0, 0)] * axis + [shift])

    if mask is None:
        return neighbour(resets, False) if reverse else jnp.asarray(resets)
    sequence = jnp.cumsum(resets, axis, dtype=jnp.int32)
    if not reverse:
        return mask & (sequence > neighbour(lax.cummax(jnp.where(mask, sequence, 0), axis), 0))
    none = jnp.iinfo(jnp.int32).max
    following = neighbour(lax.cummin(jnp.where(mask, sequence, none), axis, reverse=True), none)
    return mask & (following != none) & (following > sequence)


def select_rows(flags: jax.Array, on_true: PyTree, on_false: PyTree) -> PyTree:
    """Chooses row by row between two pytrees. A None in the first stands for the second's leaf."""

    def select(a: jax.Array | None, b: jax.Array) -> jax.Array:
        if a is None:
            return b
        return jnp.where(flags.reshape(flags.shape + (1,) * (b.ndim - flags.ndim)), a, b)

    return jax.tree.map(select, on_true, on_false, is_leaf=lambda leaf: leaf is None)


def without_keys(carry: PyTree) -> PyTree:
    """A carry as what a reset restores. Restoring keys would repeat an episode's noise."""
    return jax.tree.map(lambda leaf: None if is_key(leaf) else leaf, carry)


def padded(inputs: PyTree, real: jax.Array, shown: PyTree = None) -> PyTree:
    """The `[*batch, time, ...]` inputs as a cell is shown them."""

    def at_all_steps(value: jax.Array) -> jax.Array:
        return jnp.expand_dims(value, real.ndim - 1) if value.ndim else value

    return select_rows(real, inputs, _filled(inputs, jax.tree.map(at_all_steps, shown)))


def _filled(tree: PyTree, values: PyTree = None) -> PyTree:
    def fill(leaf: jax.Array, value: jax.Array | None = None) -> jax.Array:
        if value is None or is_key(leaf) != is_key(value):
            return jnp.zeros_like(leaf)
        if value.ndim or is_key(value):
            return jnp.broadcast_to(value, leaf.shape)
        return jnp.full_like(leaf, value)

    return jax.tree.map(fill, tree, *([] if values is None else [values]))


def _finite(leaf: jax.Array) -> jax.Array:
    inexact = jnp.issubdtype(leaf.dtype, jnp.inexact)
    return jnp.where(jnp.isfinite(leaf), leaf, 0) if inexact else leaf


def restarted(carry: PyTree, restart: jax.Array | None, rules: Rules) -> PyTree:
    """The carry that a real step starts from."""
    if restart is None:
        return carry
    fresh = _filled(without_keys(carry)) if rules.reset_carry is None else rules.reset_carry
    return select_rows(restart, fresh, carry)


def guarded_step(cell: TimedStep, carry: PyTree, step: Steps, rules: Rules) -> PyTree:
    """One step of `cell` under the contract. Returns the carry and the output."""
    x, real, restart, time = step
    time = None if time is None else time.reshape(())
    carry = restarted(carry, restart, rules)
    if real is None:
        return cell(carry, x, time)
    # Discarding a skipped step's result is not enough: its zero cotangent times NaN is NaN.
    if rules.shown_carry is None:
        shown_carry = jax.tree.map(_finite, carry)
    else:
        shown_carry = _filled(carry, rules.shown_carry)
    shown_x = _filled(x, rules.shown_inputs)
    new_carry, y = cell(select_rows(real, carry, shown_carry), select_rows(real, x, shown_x), time)
    return select_rows(real, (new_carry, y), (carry, _filled(y)))


def move_axis(tree: PyTree, source: int, destination: int) -> PyTree:
    """`jnp.moveaxis` on each leaf."""
    if source == destination:
        return tree
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, source, destination), tree)


def scan_steps(
    cell: TimedStep, carry: PyTree, steps: Steps, rules: Rules, *, reverse: bool, axis: int = 1
) -> tuple[PyTree, PyTree]:
    """Scans `guarded_step` over the time `axis`. This defines what every backend computes."""
    carry, outputs = lax.scan(
        lambda state, step: guarded_step(cell, state, step, rules),
        vary_like(carry, carry, steps),
        move_axis(steps, axis, 0),
        reverse=reverse,
    )
    return carry, move_axis(outputs, 0, axis)
