"""Runs a stack of layers on the backends that `choice` picks."""

import functools
import math
from collections.abc import Callable, Hashable

import jax

from jax_rnn._backends import xla
from jax_rnn._backends.choice import Explain, Route, compile_loop, route_for, routes, scan_line
from jax_rnn._base import tracing
from jax_rnn._base.types import PyTree
from jax_rnn._base.watch import call_watched
from jax_rnn._cells import cell_of
from jax_rnn._cells.shapes import cell_param_types
from jax_rnn._checks.scalars import as_flag
from jax_rnn._checks.trees import cast_floats
from jax_rnn._engine import layers, loop, stack
from jax_rnn._engine.call import Arguments, Call
from jax_rnn._engine.layers import Runner
from jax_rnn._engine.time import Rules, Steps, TimedStep
from jax_rnn._spec import cell_input_sizes


def _runner(way: Route, call: Call, note: Callable[[Explain], None] = lambda _: None) -> Runner:
    if way.kernel is not None:
        return way.kernel.runner(call)

    def run_cell(call: Call, step: TimedStep, carry: PyTree, steps: Steps, rules: Rules) -> PyTree:
        # Our own cells are finite at zero.
        needs_stand_ins = steps.real is not None and call.spec._has_functions()
        if not way.emitters and not needs_stand_ins:
            return xla.run_cell(call, step, carry, steps, rules)
        traced, arrays = loop.of_rows(call.settings, step, carry, steps, rules)
        if needs_stand_ins:
            traced, arrays = loop.with_stand_ins(traced, arrays)
        compiled, explain = compile_loop(way, traced, arrays)
        note(explain)
        if compiled is not None:
            return compiled(arrays)
        if needs_stand_ins:
            return loop.scan(traced, arrays)
        return xla.run_cell(call, step, carry, steps, rules)

    return Runner(functools.partial(layers.cell_by_cell, run_cell), call.state_dtype)


def run_stack(call: Call, arguments: Arguments) -> tuple[PyTree, ...]:
    """Runs a checked call on the backends that serve it."""
    ways = tuple(routes(call.implementation, call).items())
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
    runners = {way[:2]: _runner(way, call) for _, way in ways}  # Equal routes share one branch.
    return stack.run({platform: runners[way[:2]] for platform, way in ways}, call, arguments)


_run_stack_cached = jax.jit(_run_stack, static_argnums=(0, 1, 2), inline=True)


def explain_stack(call: Call, arguments: Arguments, *, verbose: bool) -> str:
    """One line on what runs on the device of the inputs, and if `verbose` each layer's passes."""
    way, verbose = (
        route_for(call.implementation, call, arguments.inputs),
        as_flag("verbose", verbose),
    )
    if way.kernel is not None:
        return f"{way.kernel.name}: {way.kernel.describe(call)}"
    if not way.emitters:
        return scan_line(way.reasons)
    texts: list[str] = []
    runners = {"": _runner(way, call, lambda explain: texts.append(explain(verbose)))}
    jax.eval_shape(functools.partial(stack.run, runners, call), arguments)
    first, *others = dict.fromkeys(texts or ["xla: there are no steps to run"])
    if verbose:
        return "\n\nother layers: ".join([first, *others])
    name = first.partition(":")[0]
    return "; other layers: ".join([first, *(s for s in others if not s.startswith(name))][:2])
