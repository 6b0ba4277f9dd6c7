"""The layers' contract for a cell of the user's own."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jax_rnn._api.pack import check_product_dtype
from jax_rnn._backends import choice
from jax_rnn._base import compat, tracing
from jax_rnn._base.types import ArrayOrList, Implementation, PyTree, Shape
from jax_rnn._base.watch import call_watched
from jax_rnn._cells.rounded import call_rounded
from jax_rnn._checks.arrays import as_flags, as_key, as_lengths
from jax_rnn._checks.flags import as_booleans, with_nan_results
from jax_rnn._checks.scalars import as_flag, as_interval, as_size
from jax_rnn._checks.trees import (
    as_arrays,
    as_next_carry,
    as_padding,
    as_pair,
    as_reset_carry,
    check_batch_axes,
)
from jax_rnn._engine import loop, time
from jax_rnn._engine.devices import on_each_platform
from jax_rnn._engine.loop import Arrays, Loop
from jax_rnn._engine.settings import Settings
from jax_rnn._engine.time import Rules, Steps

State = TypeVar("State")
Output = TypeVar("Output")

_ADVICE = "Check `batch_ndim` and `time_major`."


class Keys(tuple[jax.Array, ...]):
    """Several checked keys in place of `key`, for the decoders. The cell is given one of each."""


def unroll(
    cell: Callable[..., tuple[State, Output]],
    carry: State,
    inputs: PyTree,
    *,
    seq_lengths: ArrayOrList | None = None,
    mask: ArrayOrList | None = None,
    resets: ArrayOrList | None = None,
    reset_carry: PyTree = None,
    batch_ndim: int = 1,
    time_major: bool = False,
    reverse: bool = False,
    checkpoint_every: int | None = None,
    key: jax.Array | None = None,
    length: int | None = None,
    padding_value: PyTree = None,
    product_dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> tuple[State, Output]:
    """Runs your own cell over time, compiled, with the padding and reset rules of `rnn`.

    Args:
        cell: `cell(carry, x) -> (carry, y)` over any pytrees whose leaves have the batch first.
            It may close over its weights.
        carry: The state before the first step.
        inputs: A pytree of `[*batch, time, ...]` arrays, or None with `length`.
        seq_lengths: Real steps in each row, `[*batch]`.
        mask: False where a step is skipped, `[*batch, time]`.
        resets: True where a new sequence starts, `[*batch, time]`.
        reset_carry: The state that a reset restores. Its leaves broadcast to the carry's, and a
            None leaf is left alone. By default zeros, with typed PRNG keys left alone.
        batch_ndim: How many batch axes there are.
        time_major: Whether time is the first axis of `inputs`, `mask`, `resets` and the outputs.
        reverse: Whether to run from the last real step to the first. Outputs stay in input order.
        checkpoint_every: Keeps one carry every so many steps for gradients; recomputes the rest.
        key: With a PRNG key, the cell is called as `cell(carry, x, fold_in(key, t))` at time `t`.
        length: The number of steps, if there are no inputs.
        padding_value: What a skipped step shows for `x` to a cell that can tell, because it mixes
            rows or has effects: a number, or one for each part of `inputs`. Zeros by default.
        product_dtype: The type of the factors of the cell's matrix products, as in `rnn`.
        implementation: None picks the fastest that serves the call. A named one runs or raises.

    Returns:
        The carry after the last step run, and every step's `y`, which is zero at skipped steps.

    Examples:
        >>> import jax.numpy as jnp, jax_rnn
        >>> def running_sum(total, x):
        ...     return total + x, total + x
        >>> x = jnp.array([[1.0, 2.0, 3.0, 4.0]])
        >>> jax_rnn.unroll(running_sum, jnp.zeros(1), x, resets=[[0, 0, 1, 0]])[1].tolist()
        [[1.0, 3.0, 3.0, 7.0]]
    """
    settings, step, arguments = _check(
        cell, carry, inputs, seq_lengths, mask, resets, reset_carry, batch_ndim, time_major,
        reverse, checkpoint_every, key, length, padding_value, product_dtype, implementation,
    )  # fmt: skip
    if compat.is_on("jax_disable_jit") and implementation in (None, "xla"):
        return _run_untraced(settings, step, arguments)
    traced, arguments = _trace(settings, step, arguments)
    program = _Program(traced, step.is_timed, tuple(choice.routes(implementation, None).items()))
    run = tracing.compiled(program) if traced.cell.can_be_kept else program
    return with_nan_results((arguments.mask, arguments.resets), settings.time_axis, run(arguments))


def explain_unroll(
    cell: Callable[..., tuple[State, Output]],
    carry: State,
    inputs: PyTree,
    *,
    seq_lengths: ArrayOrList | None = None,
    mask: ArrayOrList | None = None,
    resets: ArrayOrList | None = None,
    reset_carry: PyTree = None,
    batch_ndim: int = 1,
    time_major: bool = False,
    reverse: bool = False,
    checkpoint_every: int | None = None,
    key: jax.Array | None = None,
    length: int | None = None,
    padding_value: PyTree = None,
    product_dtype: DTypeLike | None = None,
    implementation: Implementation = None,
    verbose: bool = False,
) -> str:
    """Says which implementation `unroll` runs for these arguments, and why not a faster one.

    Args:
        verbose: Whether to list a compiled cell's forward and backward passes below the line.

    Returns:
        One line that starts with the implementation's name. If the cell cannot be compiled, it
        names each obstacle, your line of code, and what to write instead if there is a way.

    Examples:
        >>> import jax.numpy as jnp, jax_rnn
        >>> def cell(h, x):
        ...     return jnp.sort(h + x), h
        >>> jax_rnn.explain_unroll(cell, jnp.zeros((2, 3)), jnp.ones((2, 5, 3))).split(",")[0]
        'xla: the scan'
    """
    settings, step, arguments = _check(
        cell, carry, inputs, seq_lengths, mask, resets, reset_carry, batch_ndim, time_major,
        reverse, checkpoint_every, key, length, padding_value, product_dtype, implementation,
    )  # fmt: skip
    way = choice.route_for(implementation, None, next(iter(jax.tree.leaves((inputs, carry))), None))
    traced, arguments = _trace(settings, step, arguments)
    lines = []

    def describe(arguments: _Arguments) -> None:
        prepared = _prepared(traced, step.is_timed, arguments)
        lines.append(choice.explain_loop(way, *prepared, verbose=as_flag("verbose", verbose)))

    jax.eval_shape(describe, arguments)
    return lines[0]


class _Arguments(NamedTuple):
    """The checked arrays, in the user's layout."""

    carry: PyTree
    inputs: PyTree
    lengths: jax.Array | None
    mask: jax.Array | None
    resets: jax.Array | None
    rules: Rules
    constants: list[jax.Array]  # What the cell closes over, once it has been traced.


class _Step(NamedTuple):
    """The user's cell, as the time loop calls it."""

    function: time.TimedStep
    is_timed: bool  # Whether the loop needs the steps' numbers.


def _steps_of(settings: Settings, is_timed: bool, arguments: _Arguments) -> Steps:
    axis = len(settings.batch_shape)
    timed = arguments.inputs, *as_booleans((arguments.mask, arguments.resets))
    inputs, mask, resets = time.move_axis(timed, settings.time_axis, axis)
    real = time.real_steps(arguments.lengths, mask, settings.steps)
    restart = None if resets is None else time.restarts(resets, real, reverse=settings.reverse)
    shape = (1,) * axis + (settings.steps,)
    numbers = lax.broadcasted_iota(jnp.int32, shape, axis) if is_timed else None
    return Steps(inputs, real, restart, numbers)


def _prepared(traced: Loop, is_timed: bool, arguments: _Arguments) -> tuple[Loop, Arrays]:
    steps = _steps_of(traced.settings, is_timed, arguments)
    arrays = Arrays(arguments.constants, arguments.carry, steps, arguments.rules)
    return loop.with_stand_ins(traced, arrays)


@dataclasses.dataclass(frozen=True)
class _Program:
    """A whole call as a function of its arrays. An equal one need not be compiled again."""

    traced: Loop
    is_timed: bool
    routes: tuple[tuple[str, choice.Route], ...]

    def __call__(self, arguments: _Arguments) -> tuple[PyTree, PyTree]:
        settings = self.traced.settings
        traced, arrays = _prepared(self.traced, self.is_timed, arguments)
        scan = functools.partial(loop.scan, traced)
        runs = {p: choice.compile_loop(way, traced, arrays) or scan for p, way in self.routes}

        def run(whole: loop.RunLoop, arrays: Arrays) -> tuple[PyTree, PyTree]:
            size = settings.checkpoint_every
            return loop.in_chunks(whole, traced, arrays, size=size, recompute=True)

        final, outputs = on_each_platform(runs, run, arrays)
        return final, time.move_axis(outputs, len(settings.batch_shape), settings.time_axis)


def _run_untraced(settings: Settings, step: _Step, arguments: _Arguments) -> tuple[PyTree, PyTree]:
    """Under `jax.disable_jit`, where the cell is to see numbers."""
    axis, rules = len(settings.batch_shape), arguments.rules
    steps = _steps_of(settings, step.is_timed, arguments)
    if steps.real is not None and compat.is_transforming():
        # A cell that branches on its numbers cannot be traced, and then is shown zeros.
        with contextlib.suppress(jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            traced, arguments = _trace(settings, step, arguments)
            rules = _prepared(traced, step.is_timed, arguments)[1].rules
    final, outputs = time.scan_steps(
        step.function, arguments.carry, steps, rules, reverse=settings.reverse, axis=axis
    )
    results = final, time.move_axis(outputs, axis, settings.time_axis)
    return with_nan_results((arguments.mask, arguments.resets), settings.time_axis, results)


def _trace(settings: Settings, step: _Step, arguments: _Arguments) -> tuple[Loop, _Arguments]:
    carry = loop.as_loop_carry(arguments.carry, arguments._replace(rules=Rules()))
    cell, constants = loop.trace_cell(
        step.function, carry, arguments.inputs, settings.time_axis, step.is_timed
    )
    return Loop(cell, settings), arguments._replace(carry=carry, constants=constants)


def _check(
    cell: Callable[..., PyTree],
    carry: PyTree,
    inputs: PyTree,
    seq_lengths: ArrayOrList | None,
    mask: ArrayOrList | None,
    resets: ArrayOrList | None,
    reset_carry: PyTree,
    batch_ndim: int,
    time_major: bool,
    reverse: bool,
    checkpoint_every: int | None,
    key: jax.Array | Keys | None,
    length: int | None,
    padding_value: PyTree,
    product_dtype: DTypeLike | None,
    implementation: Implementation,
) -> tuple[Settings, _Step, _Arguments]:
    if not callable(cell):
        raise TypeError(f"`cell` must be a function (carry, x) -> (carry, y), but got {cell!r}.")
    choice.check_implementation(implementation)
    batch_ndim = as_size("batch_ndim", batch_ndim, least=0)
    time_axis = 0 if as_flag("time_major", time_major) else batch_ndim
    inputs, carry = as_arrays("inputs", inputs), as_arrays("carry", carry)
    leading = _leading_shape(inputs, carry, length, batch_ndim, time_axis)
    steps, batch_shape = leading[time_axis], leading[:time_axis] + leading[time_axis + 1 :]
    check_batch_axes("inputs", inputs, leading, _ADVICE)
    check_batch_axes("carry", carry, batch_shape, _ADVICE)
    fresh = None if reset_carry is None else as_reset_carry(reset_carry, carry)
    arguments = _Arguments(
        carry,
        inputs,
        as_lengths(seq_lengths, batch_shape, steps),
        as_flags("mask", mask, leading),
        as_flags("resets", resets, leading),
        Rules(None if resets is None else fresh, as_padding(padding_value, inputs)),
        [],
    )
    if not isinstance(key, Keys):
        key = Keys([] if key is None else [as_key("key", key)])

    def step(state: PyTree, x: PyTree, number: jax.Array | None) -> tuple[PyTree, PyTree]:
        keys = [jax.random.fold_in(each, number) for each in key]  # type: ignore[arg-type]
        new, y = as_pair(call_watched(cell, state, x, *keys), function="cell")
        new, y = as_next_carry(new, state, function="cell"), as_arrays("y", y)
        check_batch_axes("y", y, batch_shape, "Each output of `cell` needs the batch axes first.")
        return new, y

    settings = Settings(
        batch_shape=batch_shape,
        steps=steps,
        time_major=time_axis == 0,
        reverse=as_flag("reverse", reverse),
        checkpoint_every=as_interval(checkpoint_every),
        precision=jax.default_matmul_precision.value,
        product_dtype=check_product_dtype(product_dtype),
        implementation=implementation,
    )
    function = functools.partial(call_rounded, step) if settings.product_dtype else step
    is_timed = bool(key) or not jax.tree.leaves(inputs)
    return settings, _Step(function, is_timed), arguments


def _leading_shape(
    inputs: PyTree, carry: PyTree, length: int | None, batch_ndim: int, time_axis: int
) -> Shape:
    """The batch and time axes, in the user's order."""
    length = None if length is None else as_size("length", length, least=0)
    if not jax.tree.leaves(inputs):
        if length is None:
            raise ValueError("`inputs` holds no array, so pass `length`, the number of steps.")
        batch = next((leaf.shape[:batch_ndim] for leaf in jax.tree.leaves(carry)), ())
        if len(batch) < batch_ndim:
            raise ValueError(f"Without `inputs`, `carry` must show the batch axes. {_ADVICE}")
        return (*batch[:time_axis], length, *batch[time_axis:])
    leading = jax.tree.leaves(inputs)[0].shape[: batch_ndim + 1]
    if len(leading) <= batch_ndim:
        raise ValueError(
            f"`inputs` has shape {leading}, but needs {batch_ndim} batch axes and a time axis. "
            "Set `batch_ndim` to the number of batch axes."
        )
    if length not in (None, leading[time_axis]):
        raise ValueError(f"`length` is {length}, but `inputs` has {leading[time_axis]} steps.")
    return leading
