"""A loop's step in parts: XLA's work on both sides, and the core that a kernel runs."""

import functools
import math
from collections.abc import Collection, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_rnn._base import compat
from jax_rnn._base.sharding import explicit_axes, type_without_axis, vary_like
from jax_rnn._base.tracing import nested_equations
from jax_rnn._base.types import PyTree
from jax_rnn._checks.arrays import is_float
from jax_rnn._compiler.emitter import MOST_COLUMNS, MOST_NODES, Target, Unsupported
from jax_rnn._compiler.front import equations
from jax_rnn._compiler.front.arrays import Layout, Timed
from jax_rnn._compiler.front.core import Core
from jax_rnn._compiler.front.equations import Equation, Var, free_vars
from jax_rnn._compiler.front.split import split
from jax_rnn._engine import loop as loops
from jax_rnn._engine.loop import Arrays, Loop
from jax_rnn._engine.time import guarded_step, move_axis, padded
from jax_rnn._transforms.flow import Flow, Leaf
from jax_rnn._transforms.kernel import PerOperand

# Measured: so many columns take as long to follow as XLA takes for any loop, and for an operation.
_FREE_COLUMNS, _COLUMNS_AN_OPERATION = 2**22, 2**14
_NO_DERIVATIVE = ("ceil", "floor", "round", "sign", "stop_gradient")


class SplitStep:
    """The step under the contract. If the kernel `skips` steps itself, the step has no mask."""

    def __init__(self, loop: Loop, arrays: Arrays, target: Target, *, skips: bool) -> None:
        self.skips, self._loop, settings = skips, loop, loop.settings
        steps, self._arguments, (new_carry, self._outputs) = _traced(loop, arrays, skips)
        timed = self._arguments.steps
        self._carry, self._new_carry = map(jax.tree.leaves, (self._arguments.carry, new_carry))
        if settings.implementation is None:
            varying = [*self._carry, *jax.tree.leaves(timed)]
            _check_quick_to_compile(steps, varying, math.prod(settings.batch_shape))
        self._parts = split(
            steps,
            carry=self._carry,
            inputs=jax.tree.leaves(timed._replace(time=None)),
            unbatched=jax.tree.leaves(timed.time),
            new_carry=self._new_carry,
            outputs=jax.tree.leaves(self._outputs),
            batch_shape=settings.batch_shape,
            target=target,
        )
        self.layout = Layout(settings.batch_shape, settings.time_major, self._parts.axes)

    @property
    def outputs_come_from_the_core(self) -> bool:
        """Whether nothing is left to do after the loop."""
        return set(jax.tree.leaves(self._outputs)) <= set(self._parts.results)

    @property
    def operations_outside(self) -> int:
        """How many XLA does on all steps, before the loop or after it."""
        return len(self._parts.before) + len(self._parts.after)

    def core(self, arrays: Arrays) -> Core:
        """Reads only the arrays' types."""
        closed, tree = jax.make_jaxpr(lambda a: self.before(a)[0], return_shape=True)(arrays)
        avals = [aval.update(weak_type=False) for aval in closed.out_avals]
        types = jax.tree.unflatten(jax.tree.structure(tree), avals)
        axis = 0 if self._loop.settings.time_major else len(self.layout.row_shape)
        types = types._replace(inputs=[type_without_axis(each, axis) for each in types.inputs])
        return Core(self._core_step, types, self.layout.row_shape, self._flow())

    def _operands(self) -> PerOperand:
        return PerOperand(self._parts.weights, self._parts.streams, self._carry, self._parts.fixed)

    def _core_step(self, operands: PerOperand) -> tuple[list[jax.Array], list[jax.Array]]:
        layout, (weights, *by_row) = self.layout, self._operands()
        known = {v: _with_repeats(v, a) for v, a in zip(weights, operands.weights, strict=False)}
        for variables, arrays in zip(by_row, operands[1:], strict=True):
            known |= {v: layout.shaped(v, a) for v, a in zip(variables, arrays, strict=False)}
        read = equations.run(self._parts.loop, known)
        new = zip(self._carry, map(read, self._new_carry), strict=True)
        carry = [_as_float(layout.flat(var, array)) for var, array in new]
        results = [_as_float(layout.flat(var, read(var))) for var in self._parts.results]
        return vary_like((carry, results), operands)

    def _flow(self) -> Flow:
        sources = {
            var: frozenset([Leaf(field, number)])
            for field, variables in self._operands()._asdict().items()
            for number, var in enumerate(variables)
            if is_float(var.aval)
        }
        for equation in self._parts.loop:
            if equation.name not in _NO_DERIVATIVE:
                reaching = frozenset().union(*(sources.get(var, ()) for var in equation.inputs))
                sources |= {var: reaching for var in equation.outputs if is_float(var.aval)}
        results = self._new_carry, self._parts.results
        return Flow(*([sources.get(var, frozenset()) for var in each] for each in results))

    def _late_vars(self) -> list[Var]:
        return free_vars(self._parts.after, jax.tree.leaves(self._outputs))

    def before(self, arrays: Arrays) -> tuple[PerOperand, dict[Var, jax.Array], Timed]:
        """The core's operands, in memory order, and the constants and steps that `after` needs."""
        parts, layout, variables = self._parts, self.layout, self._arguments
        untimed = ((each.constants, each.rules) for each in (variables, arrays))
        read = equations.run(parts.once, dict(zip(*map(jax.tree.leaves, untimed), strict=True)))
        outside = free_vars([*parts.before, *parts.after], jax.tree.leaves(self._outputs))
        constants = {var: read(var) for var in outside if var not in parts.timed}

        steps = arrays.steps
        if self.skips and steps.real is not None:
            if parts.before:  # The kernel itself never reads a skipped step.
                steps = steps._replace(
                    inputs=padded(steps.inputs, steps.real, arrays.rules.shown_inputs)
                )
            steps = steps._replace(real=None)
        axis = len(self._loop.settings.batch_shape)
        pairs = zip(jax.tree.leaves(variables.steps), jax.tree.leaves(steps), strict=True)
        timed = {var: (array, axis) for var, array in pairs}
        made = {var for equation in parts.before for var in equation.outputs}
        wanted = [var for var in dict.fromkeys([*parts.streams, *self._late_vars()]) if var in made]
        timed |= layout.over_time(parts.before, constants, timed, wanted)

        pairs = zip(self._carry, jax.tree.leaves(arrays.carry), strict=True)
        carry = [_as_float(layout.flat(var, array)) for var, array in pairs]
        weights = [_without_repeats(read(var), parts.uniform.get(var, ())) for var in parts.weights]
        streams = [layout.flat(var, *timed[var]) for var in parts.streams]
        operands = PerOperand(
            weights
            or [jnp.zeros(())],  # A kernel needs one array of each, to learn its sizes from.
            streams or [layout.zeros(carry[0], loops.length(self._loop, arrays.steps))],
            carry,
            [layout.flat(var, read(var)) for var in parts.fixed],
        )
        return vary_like(operands, operands, arrays.steps), constants, timed

    def after(
        self,
        final: Sequence[jax.Array],
        results: Sequence[jax.Array],
        constants: dict[Var, jax.Array],
        timed: Timed,
    ) -> tuple[PyTree, PyTree]:
        """From what the kernel gave, the loop's final carry and outputs."""
        parts, layout = self._parts, self.layout
        timed = timed | {
            v: layout.parted(v, a) for v, a in zip(parts.results, results, strict=True)
        }
        missing = [var for var in jax.tree.leaves(self._outputs) if var not in timed]
        timed |= layout.over_time(parts.after, constants, timed, missing)
        axis = len(self._loop.settings.batch_shape)
        finals = dict(zip(self._carry, final, strict=True))
        return (
            jax.tree.map(lambda var: layout.shaped(var, finals[var]), self._arguments.carry),
            jax.tree.map(lambda var: move_axis(*timed[var], axis), self._outputs),
        )

    def _ends(self) -> set[Var]:
        return set(jax.tree.leaves((self._arguments.steps, self._outputs)))

    def bytes_of_inputs_and_outputs(self) -> int:
        """For one step."""
        return _size_in_bytes(self._ends())

    def bytes_held(self) -> int:
        """What XLA's work holds for each step: all that crosses an edge, and two of the widest."""
        parts, ends = self._parts, self._ends()
        crossing = {*parts.streams, *parts.results, *self._late_vars()} & parts.timed
        sizes = [0]
        for equation in (*parts.before, *parts.after):
            sizes.append(_size_in_bytes(set(equation.outputs) - ends - crossing))
            for inner in compat.jaxprs_in_params(equation.params):
                sizes += [_size_in_bytes(eqn.outvars) for eqn in nested_equations(inner.eqns)]
        return _size_in_bytes(crossing - ends) + 2 * max(sizes)


def _traced(loop: Loop, arrays: Arrays, skips: bool) -> tuple[list[Equation], Arrays, PyTree]:
    """The step's equations, and the trees of the variables of its arguments and its results."""

    def step(arrays: Arrays) -> PyTree:
        return guarded_step(functools.partial(loop.cell, arrays.constants), *arrays[1:])

    steps = arrays.steps._replace(real=None) if skips else arrays.steps
    one_step = functools.partial(type_without_axis, axis=len(loop.settings.batch_shape))
    types = jax.tree.map(jax.typeof, arrays)._replace(steps=jax.tree.map(one_step, steps))
    closed, result_types = jax.make_jaxpr(step, return_shape=True)(types)
    arguments = list(map(Var, closed.in_avals))
    flat, results = equations.without_repeats(
        *equations.flatten(closed, arguments, keep_rules=True)
    )
    return (
        flat,
        jax.tree.unflatten(jax.tree.structure(types), arguments),
        jax.tree.unflatten(jax.tree.structure(result_types), results),
    )


def _check_quick_to_compile(steps: list[Equation], timed: list[Var], rows: int) -> None:
    """Following the rows takes time for each column. XLA takes as long at any width."""
    reached, widths = set(timed), []
    for equation in steps:
        if not reached.isdisjoint(equation.inputs):
            reached.update(equation.outputs)
            widths.append(sum(var.aval.size for var in equation.outputs) // rows)
    if len(widths) > MOST_NODES:
        raise Unsupported(f"the step has more than {MOST_NODES} operations")
    columns = sum(width for width in widths if width <= MOST_COLUMNS)  # Others are never followed.
    if columns > _FREE_COLUMNS + _COLUMNS_AN_OPERATION * len(widths):
        raise Unsupported("the step is so wide that compiling it would take longer than the scan's")


def _size_in_bytes(variables: Iterable[Var]) -> int:
    return sum(var.aval.size * var.aval.dtype.itemsize for var in variables)


def _as_float(array: jax.Array) -> jax.Array:
    """What a kernel computes must have tangents."""
    return array.astype(np.float32) if array.dtype == bool else array


def _without_repeats(weight: jax.Array, uniform: Collection[int]) -> jax.Array:
    """The kernel broadcasts it again, and so knows that all rows share it."""
    weight = jnp.asarray(weight)
    cuts = [1 if axis in uniform else size for axis, size in enumerate(weight.shape)]
    return weight if cuts == list(weight.shape) else lax.slice(weight, [0] * weight.ndim, cuts)


def _with_repeats(var: Var, weight: jax.Array) -> jax.Array:
    if weight.shape == var.aval.shape:
        return weight
    sharding = var.aval.sharding if any(explicit_axes(var.aval)) else None
    return jnp.broadcast_to(weight, var.aval.shape, out_sharding=sharding)
