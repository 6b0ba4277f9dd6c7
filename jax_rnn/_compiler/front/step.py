"""A loop's step in parts: XLA's work on both sides, and the core that a kernel runs."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Sequence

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
from jax_rnn._compiler.front import complex_pairs, counters, equations
from jax_rnn._compiler.front.arrays import Layout, Timed
from jax_rnn._compiler.front.core import Core
from jax_rnn._compiler.front.equations import Var, free_vars
from jax_rnn._compiler.front.expanding import Step, check_rounding_reaches_products, expanded
from jax_rnn._compiler.front.split import split
from jax_rnn._compiler.ir.nodes import PackedProduct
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
        step, self._arguments, self._outputs = _traced(loop, arrays, target, skips)
        if settings.implementation is None:
            _check_quick_to_compile(step, math.prod(settings.batch_shape))

        def cannot_be_held(var: Var) -> bool:
            return not (target.accepts(var.aval.dtype) and var.aval.size)

        try:
            self._split(step, target, cannot_be_held)
        except Unsupported:  # Noise may be drawn from a counter, or from an untyped key.
            moved = len(self._counters.old)
            if len(counters.find(step.equations, *_carries(step), lambda _: True).old) == moved:
                raise
            self._split(step, target, lambda _: True)
        self.layout = Layout(settings.batch_shape, settings.time_major, self._parts.axes)

    def _split(self, step: Step, target: Target, should_run_ahead: Callable[[Var], bool]) -> None:
        carry, new_carry = _carries(step)
        self._counters = counters.find(step.equations, carry, new_carry, should_run_ahead)
        stays = [var not in self._counters.old for var in carry]
        if not any(stays):
            raise Unsupported("the carry holds nothing but keys and counters")
        self._carry = list(itertools.compress(carry, stays))
        self._new_carry = list(itertools.compress(new_carry, stays))
        timed, names = self._arguments.steps, _names_of_leaves(self._arguments.carry)
        self._parts = split(
            step.equations,
            carry={var: names[var] for var in self._carry},
            inputs=[*jax.tree.leaves(timed._replace(time=None)), *self._counters.old],
            unbatched=jax.tree.leaves(timed.time),
            new_carry=self._new_carry,
            outputs=jax.tree.leaves(self._outputs),
            batch_shape=self._loop.settings.batch_shape,
            target=target,
        )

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
        """The core's operands, in memory order, and the constants and steps that `after` needs.

        Among those constants are the final values of the leaves that ran ahead.
        """
        parts, layout, variables = self._parts, self.layout, self._arguments
        untimed = ((each.constants, each.rules) for each in (variables, arrays))
        read = equations.run(parts.once, dict(zip(*map(jax.tree.leaves, untimed), strict=True)))
        outside = free_vars([*parts.before, *parts.after], jax.tree.leaves(self._outputs))
        outside += self._counters.operands
        constants = {var: read(var) for var in outside if var not in parts.timed}

        steps, settings = arrays.steps, self._loop.settings
        if self.skips and steps.real is not None:
            if parts.before or self._counters.old:  # The kernel itself never reads a skipped step.
                steps = steps._replace(
                    inputs=padded(steps.inputs, steps.real, arrays.rules.shown_inputs)
                )
            steps = steps._replace(real=None)
        axis, length = len(settings.batch_shape), loops.length(self._loop, arrays.steps)
        pairs = zip(jax.tree.leaves(variables.steps), jax.tree.leaves(steps), strict=True)
        timed = {var: (array, axis) for var, array in pairs}
        leaves = map(jax.tree.leaves, (variables.carry, complex_pairs.as_pairs(arrays.carry)))
        first = dict(zip(*leaves, strict=True))
        finals, counted = self._counters.run(
            [first[var] for var in self._counters.old],
            constants,
            timed,
            arrays.steps.real if self.skips else None,
            length=length,
            reverse=settings.reverse,
        )
        timed |= counted
        made = {var for equation in parts.before for var in equation.outputs}
        wanted = [var for var in dict.fromkeys([*parts.streams, *self._late_vars()]) if var in made]
        timed |= layout.over_time(parts.before, constants, timed, wanted)

        carry = [_as_float(layout.flat(var, first[var])) for var in self._carry]
        weights = [_without_repeats(read(var), parts.uniform.get(var, ())) for var in parts.weights]
        streams = [layout.flat(var, *timed[var]) for var in parts.streams]
        operands = PerOperand(
            weights
            or [jnp.zeros(())],  # A kernel needs one array of each, to learn its sizes from.
            streams or [layout.zeros(carry[0], length)],
            carry,
            [layout.flat(var, read(var)) for var in parts.fixed],
        )
        constants |= dict(zip(self._counters.old, finals, strict=True))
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
        finals = constants | {
            v: layout.shaped(v, a) for v, a in zip(self._carry, final, strict=True)
        }
        return (
            complex_pairs.as_complex(jax.tree.map(finals.__getitem__, self._arguments.carry)),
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
        crossing = {*parts.streams, *parts.results, *self._late_vars(), *self._counters.old}
        crossing &= parts.timed
        sizes = [0]
        for equation in (*parts.before, *parts.after):
            sizes.append(_size_in_bytes(set(equation.outputs) - ends - crossing))
            for inner in compat.jaxprs_in_params(equation.params):
                sizes += [_size_in_bytes(eqn.outvars) for eqn in nested_equations(inner.eqns)]
        return _size_in_bytes(crossing - ends) + 2 * max(sizes)


def _traced(loop: Loop, arrays: Arrays, target: Target, skips: bool) -> tuple[Step, Arrays, PyTree]:
    """The step, and the trees of the variables of its arguments and of its outputs.

    A complex leaf of the carry is a pair of variables.
    """

    def one_step(arrays: Arrays) -> PyTree:
        cell = functools.partial(loop.cell, arrays.constants)
        carry, y = guarded_step(cell, complex_pairs.as_complex(arrays.carry), *arrays[2:])
        return complex_pairs.as_pairs(carry), y

    def in_parts(aval: PyTree) -> PyTree:
        if not complex_pairs.is_complex(aval):
            return aval
        return complex_pairs.Pair(*[aval.update(dtype=jnp.finfo(aval.dtype).dtype)] * 2)

    steps = arrays.steps._replace(real=None) if skips else arrays.steps
    at_a_step = functools.partial(type_without_axis, axis=len(loop.settings.batch_shape))
    types = jax.tree.map(jax.typeof, arrays)._replace(steps=jax.tree.map(at_a_step, steps))
    types = types._replace(carry=jax.tree.map(in_parts, types.carry))
    closed, result_types = jax.make_jaxpr(one_step, return_shape=True)(types)
    variables, keep_packed = list(map(Var, closed.in_avals)), PackedProduct in target.extras
    arguments = jax.tree.unflatten(jax.tree.structure(types), variables)
    flat, results = equations.flatten(closed, variables, keep_rules=True, keep_packed=keep_packed)
    carry, timed = jax.tree.leaves(arguments.carry), jax.tree.leaves(arguments.steps)
    # An empty leaf, such as a history that is not kept, cannot change, and so can run ahead.
    results[: len(carry)] = [
        n if n.aval.size else old for old, n in zip(carry, results, strict=False)
    ]
    flat = equations.needed_for(flat, results)
    step = Step(flat, carry, timed, results)
    if loop.settings.product_dtype:
        check_rounding_reaches_products(step)
    step = expanded(step, target)
    flat, results = equations.without_repeats(step.equations, step.results)
    _, outputs = jax.tree.unflatten(jax.tree.structure(result_types), results)
    return Step(flat, carry, timed, results), arguments, outputs


def _carries(step: Step) -> tuple[list[Var], list[Var]]:
    return step.carry, step.results[: len(step.carry)]


def _names_of_leaves(carry: PyTree) -> dict[Var, str]:
    leaves = jax.tree.leaves_with_path(carry)
    return {var: f"`carry{jax.tree_util.keystr(path)}`" for path, var in leaves}


def _check_quick_to_compile(step: Step, rows: int) -> None:
    """Following the rows takes time for each column. XLA takes as long at any width."""
    reached = equations.reached_by(step.equations, [*step.carry, *step.timed])
    widths = [sum(var.aval.size for var in equation.outputs) // rows for equation in reached]
    if len(widths) > MOST_NODES:
        raise Unsupported(f"the step has more than {MOST_NODES} operations")
    columns = sum(width for width in widths if width <= MOST_COLUMNS)  # Others are never followed.
    if columns > _FREE_COLUMNS + _COLUMNS_AN_OPERATION * len(widths):
        raise Unsupported("the step is so wide that compiling it would take longer than the scan's")


def _size_in_bytes(variables: Iterable[Var]) -> int:
    return sum(var.aval.size * var.aval.dtype.itemsize for var in variables)


def _as_float(array: jax.Array) -> jax.Array:
    """A kernel takes and gives booleans as floats."""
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
