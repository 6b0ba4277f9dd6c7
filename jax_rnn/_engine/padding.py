"""Finds values that are safe to show a cell at a skipped step.

The step's result is dropped, but its zero cotangent still meets the cell's derivatives there, and
zero times infinity is NaN. A cell that normalizes or divides has no finite derivatives at zeros.
It has them at a real step, so it is shown one of those again, with gradients stopped. That is
only done if it treats its rows apart, since no real row can then tell.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_rnn._base import compat
from jax_rnn._base.lists import replaced
from jax_rnn._base.replacing import call_replacing
from jax_rnn._base.tracing import Traced, trace
from jax_rnn._base.types import PyTree, Shape
from jax_rnn._checks.trees import is_key
from jax_rnn._engine import rows_apart
from jax_rnn._engine.time import Rules, Steps, restarted, select_rows


class Needs(NamedTuple):
    """What a cell that treats its rows apart must be shown."""

    zeros_serve: bool
    constants_by_row: tuple[bool, ...] = ()  # Which of its constants have a value for each row.


def needs_of(cell: Traced, arguments_by_row: Sequence[bool], batch_shape: Shape) -> Needs | None:
    """None if the cell may mix its rows."""

    def examine(constants_by_row: Sequence[bool]) -> rows_apart.Finding:
        return rows_apart.examine(cell.jaxpr, [*constants_by_row, *arguments_by_row], batch_shape)

    constants = cell.variables[0]
    by_row = [False] * len(constants)
    finding = examine(by_row)
    if not finding.is_apart:
        return None
    # A shape only suggests that a constant has rows. It has them if they stay apart with the rest.
    for number, var in enumerate(constants):
        if var.aval.shape[: len(batch_shape)] == batch_shape and set(batch_shape) - {1}:
            by_row[number] = True
            by_row[number] = examine(by_row).is_apart
    return Needs(finding.is_safe_at_zero and not any(by_row), tuple(by_row))


def with_stand_ins(
    cell: Traced,
    constants: list[jax.Array],
    carry: PyTree,
    steps: Steps,
    rules: Rules,
    *,
    reverse: bool,
) -> tuple[Traced, list[jax.Array], Rules]:
    """The cell of `(carry, x, time)`, its constants and the rules with which the loop is safe."""
    if steps.real is None or 0 in steps.real.shape:
        return cell, constants, rules
    if rules.shown_inputs is not None and cell.jaxpr.effects:  # It can tell what it is shown.
        return cell, constants, rules
    by_row = [True] * len(jax.tree.leaves((carry, steps.inputs))) + [False] * (
        steps.time is not None
    )
    needs = needs_of(cell, by_row, steps.real.shape[:-1])
    if needs is None:
        return cell, constants, rules
    if not needs.zeros_serve:
        cell, constants = _spared(cell, constants, needs.constants_by_row, steps.real.any(-1))
    return cell, constants, stand_ins(needs, carry, steps, rules, reverse=reverse)


def stand_ins(needs: Needs, carry: PyTree, steps: Steps, rules: Rules, *, reverse: bool) -> Rules:
    """Rules that show a row its own first real step, and an empty row another's."""
    if needs.zeros_serve:
        zeros = jax.tree.map(lambda a: np.zeros((), int if is_key(a) else a.dtype), carry)
        return Rules(rules.reset_carry, None, zeros)
    assert steps.real is not None
    x, restart = _at_one(steps.real, (steps.inputs, steps.restart), last=reverse)
    first = _stopped((x, restarted(carry, restart, rules)))
    return Rules(rules.reset_carry, *_lent(steps.real.any(-1), first))


def call_for_rows(
    function: Callable[[PyTree], PyTree],
    real: jax.Array,
    arguments: PyTree,
    shown: PyTree,
    earlier: PyTree = None,
) -> PyTree:
    """Calls `function(arguments)` so that no gradient passes through rows that are not `real`.

    If it may mix the rows, it is given `shown` for those. Otherwise it is given each row's
    arguments of an `earlier` real call, or without those, a real row's.
    """
    if compat.is_on("jax_disable_jit") and not compat.is_transforming():
        return function(select_rows(real, arguments, shown))
    traced, constants = trace(function, arguments)
    needs = needs_of(traced, [True] * len(jax.tree.leaves(arguments)), real.shape)
    if needs is None or 0 in real.shape or not any(map(_may_be_learned, constants)):
        return traced(constants, select_rows(real, arguments, _stopped(shown)))
    if earlier is not None:
        return traced(constants, select_rows(real, arguments, _stopped(earlier)))
    traced, constants = _spared(traced, constants, needs.constants_by_row, real)
    return traced(constants, _lent(real, arguments))


def _spared(
    function: Traced, constants: list[jax.Array], by_row: Sequence[bool], real: jax.Array
) -> tuple[Traced, list[jax.Array]]:
    """An empty row borrows another's constants too. If all are empty, none has a gradient."""
    any_is_real = real.any()

    def fits(array: jax.Array) -> bool:
        """Under `shard_map`, whether it keeps its type when it depends on this device's rows."""
        return compat.varying_axes(real) <= compat.varying_axes(array)

    def guarded(array: jax.Array) -> jax.Array:
        if not _may_be_learned(array) or not fits(array):
            return array
        return jnp.where(any_is_real, array, lax.stop_gradient(array))

    borrows = [flag and fits(constant) for constant, flag in zip(constants, by_row, strict=True)]
    lent = _lent(real, list(itertools.compress(constants, borrows)))
    spared = replaced(map(guarded, constants), borrows, lent)
    if all(map(fits, filter(_may_be_learned, constants))):
        return function, spared

    # What devices share is guarded where it becomes each device's own.
    def guard_results(eqn: Any, *operands: jax.Array) -> list[jax.Array]:
        return list(map(guarded, compat.bind(eqn, operands)))

    run = functools.partial(
        call_replacing, "pvary", guard_results, functools.partial(function, spared)
    )
    return trace(run, *function.argument_types)


def _may_be_learned(constant: jax.Array) -> bool:
    return isinstance(constant, jax.core.Tracer) and _is_inexact(constant)


def _is_inexact(array: jax.Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def _stopped(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: lax.stop_gradient(leaf) if _is_inexact(leaf) else leaf, tree)


def _lent(real: jax.Array, rows: PyTree) -> PyTree:
    """Gives each row that is not `real` the values of one that is, without their gradients."""
    flags, lender = real, _stopped(rows)
    while flags.ndim:
        flags, lender = flags.any(-1), _at_one(flags, lender)
    return select_rows(
        real, rows, jax.tree.map(lambda a: jnp.expand_dims(a, range(real.ndim)), lender)
    )


def _at_one(flags: jax.Array, tree: PyTree, *, last: bool = False) -> PyTree:
    """Along the last axis of `flags`, the values at the first or last that is set, or else zeros.

    It is a sum and not a gather, so that no device needs another's rows.
    """
    axis = flags.ndim - 1
    numbers = lax.broadcasted_iota(jnp.int32, flags.shape, axis)
    ranks = jnp.where(flags, numbers if last else ~numbers, jnp.iinfo(jnp.int32).min)
    chosen = flags & (ranks == ranks.max(axis, keepdims=True))

    def pick(leaf: jax.Array) -> jax.Array:
        if is_key(leaf):
            return jax.random.wrap_key_data(
                pick(jax.random.key_data(leaf)), impl=jax.random.key_impl(leaf)
            )
        kept = select_rows(chosen, leaf, jnp.zeros_like(leaf))
        return kept.any(axis) if leaf.dtype == bool else kept.sum(axis, dtype=leaf.dtype)

    return jax.tree.map(pick, tree)
