"""Runs a stack of layers on the backends that `choice` picks."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import TypeVar

import jax

from jax_rnn._backends import choice, xla
from jax_rnn._backends.choice import Route
from jax_rnn._backends.matrix import layers as matrix_layers
from jax_rnn._base import tracing
from jax_rnn._base.types import PyTree
from jax_rnn._base.watch import call_watched
from jax_rnn._cells import cell_of
from jax_rnn._cells.shapes import cell_param_types
from jax_rnn._checks.scalars import as_flag
from jax_rnn._checks.trees import cast_floats
from jax_rnn._engine import directions, layers, loop, stack
from jax_rnn._engine.call import Arguments, Call
from jax_rnn._engine.layers import Cells, Runner, Timed
from jax_rnn._engine.loop import Arrays, Loop
from jax_rnn._engine.time import Rules, Steps, TimedStep
from jax_rnn._params import Carry
from jax_rnn._spec import cell_input_sizes

T = TypeVar("T")


class _Declined(Exception):
    """The emitter that joins directions does not take the cell."""


def _runner(way: Route, call: Call) -> Runner:
    if way.kernel is not None:
        return way.kernel.runner(call)
    return Runner(functools.partial(_run_layer, way), call.state_dtype)


def _run_layer(way: Route, call: Call, cells: Cells, carry: Carry, timed: Timed) -> PyTree:
    joining = tuple(emitter for emitter in way.emitters[:1] if emitter.joins_directions)
    if joining and call.spec.bidirectional and directions.are_alike(cells):
        run_cell = functools.partial(_run_cell_or_decline, way._replace(emitters=joining))
        with contextlib.suppress(_Declined):
            run = functools.partial(layers.cell_by_cell, run_cell)
            return directions.together(run, call, cells, carry, timed)
    return layers.cell_by_cell(functools.partial(_run_cell, way), call, cells, carry, timed)


def _needs_stand_ins(call: Call, steps: Steps) -> bool:
    return steps.real is not None and call.spec._has_functions()  # Our cells are finite at zero.


def _traced(
    call: Call, step: TimedStep, carry: PyTree, steps: Steps, rules: Rules
) -> tuple[Loop, Arrays]:
    half = call.dtype.name if call.dtype.itemsize == 2 else None
    settings = dataclasses.replace(call.settings, widened_from=half)
    traced = loop.of_rows(settings, step, carry, steps, rules)
    return loop.with_stand_ins(*traced) if _needs_stand_ins(call, steps) else traced


def _run_cell(
    way: Route, call: Call, step: TimedStep, carry: PyTree, steps: Steps, rules: Rules
) -> PyTree:
    if way.emitters or _needs_stand_ins(call, steps):
        traced, arrays = _traced(call, step, carry, steps, rules)
        if compiled := choice.compile_loop(way, traced, arrays):
            return compiled(arrays)
        if _needs_stand_ins(call, steps):
            return loop.scan(traced, arrays)
    return xla.run_cell(call, step, carry, steps, rules)


def _run_cell_or_decline(way: Route, call: Call, *arguments: PyTree) -> PyTree:
    traced, arrays = _traced(call, *arguments)
    if compiled := choice.compile_loop(way, traced, arrays):
        return compiled(arrays)
    raise _Declined


def _for_each_loop(ask: Callable[[Loop, Arrays], T], call: Call, arguments: Arguments) -> list[T]:
    """The answer for each loop that an emitter would be given. Nothing runs."""
    answers = []

    def run_cell(call: Call, *cell: PyTree) -> PyTree:
        traced, arrays = _traced(call, *cell)
        answers.append(ask(traced, arrays))
        return loop.scan(traced, arrays)

    runner = Runner(functools.partial(layers.cell_by_cell, run_cell), call.state_dtype)
    jax.eval_shape(functools.partial(stack.run, {"": runner}, call), arguments)
    return answers


def _settled(way: Route, call: Call, arguments: Arguments) -> Route:
    """If emitters come before a hand-written kernel, they take all of the stack or else none."""
    if way.kernel is None or not way.emitters:
        return way

    def objections(traced: Loop, arrays: Arrays) -> tuple[str, ...]:
        _, compiled, reasons = choice.choose(way, traced, arrays)
        return tuple(filter(None, [compiled.gradient_refusal()])) if compiled else reasons

    if reasons := sum(_for_each_loop(objections, call, arguments), ()):
        return Route(way.kernel, (), reasons)
    return way._replace(kernel=None, emitters=(*way.emitters, way.kernel.successor))


def run_stack(call: Call, arguments: Arguments) -> tuple[PyTree, ...]:
    """Runs a checked call on the backends that serve it."""
    if matrix_layers.is_one_step(call):
        return _run_stack_cached((("", Route()),), call, "fixed", arguments)
    if matrix_layers.is_asked_for(call) and not matrix_layers.refusal(call, arguments):
        return _run_whole_sequences(call, arguments)
    ways = tuple(choice.routes(call.implementation, call).items())
    behaviour = _behaviour(call) if call.spec._has_functions() else "fixed"
    run = _run_stack if behaviour is None else _run_stack_cached
    return run(ways, call, behaviour, arguments)


def _behaviour(call: Call) -> Hashable:
    """A key for what the spec's functions compute now: they may close over values that change."""
    cell, rows, dtype = cell_of(call.spec), math.prod(call.settings.batch_shape), call.state_dtype

    def first_steps(layers: PyTree) -> PyTree:
        carry = cell.zero_carry((rows,), dtype)
        return [call_watched(cell.step, cast_floats(p, dtype), carry, x) for p, x in layers]

    sizes = dict.fromkeys(cell_input_sizes(call.spec))
    types = [(cell_param_types(cell, n), jax.ShapeDtypeStruct((rows, n), dtype)) for n in sizes]
    return tracing.fingerprint(first_steps, types)


def _run_stack(
    ways: tuple[tuple[str, Route], ...], call: Call, _: Hashable, arguments: Arguments
) -> PyTree:
    ways = tuple((platform, _settled(way, call, arguments)) for platform, way in ways)
    runners = {way[:2]: _runner(way, call) for _, way in ways}  # Equal routes share one branch.
    return stack.run({platform: runners[way[:2]] for platform, way in ways}, call, arguments)


_run_stack_cached = jax.jit(_run_stack, static_argnums=(0, 1, 2), inline=True)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _run_whole_sequences(call: Call, arguments: Arguments) -> PyTree:
    return stack.run({"": matrix_layers.runner(call)}, call, arguments)


def explain_stack(call: Call, arguments: Arguments, *, verbose: bool) -> str:
    """One line on what runs on the device of the inputs, and if `verbose` each layer's passes."""
    verbose = as_flag("verbose", verbose)
    if matrix_layers.is_one_step(call):
        return choice.scan_line(["there is only one step"])
    refusal = None
    if matrix_layers.is_asked_for(call) and not (refusal := matrix_layers.refusal(call, arguments)):
        return matrix_layers.describe(call, _platform_of(arguments.inputs))
    way = _settled(choice.route_for(call.implementation, call, arguments.inputs), call, arguments)
    if refusal:
        way = way._replace(reasons=(refusal, *way.reasons))
    if way.kernel is not None:
        return f"{way.kernel.name}: {way.kernel.describe(call)}{choice.because(way.reasons)}"
    if not way.emitters:
        return choice.scan_line(way.reasons)
    explain = functools.partial(choice.explain_loop, way, verbose=verbose)
    texts = _for_each_loop(explain, call, arguments)
    first, *others = dict.fromkeys(texts or ["xla: there are no steps to run"])
    if verbose:
        return "\n\nother layers: ".join([first, *others])
    name = first.partition(":")[0]
    return "; other layers: ".join([first, *(s for s in others if not s.startswith(name))][:2])


def _platform_of(array: object) -> str:
    if isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer):
        return next(iter(array.devices())).platform
    device = jax.default_device.value  # type: ignore[attr-defined]
    return getattr(device, "platform", device) or jax.default_backend()
