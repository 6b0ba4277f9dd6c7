"""From a traced loop to a function that runs it: XLA's work on both sides of a kernel."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_rnn._base import compat, custom_rules
from jax_rnn._base.sharding import (
    explicit_axes,
    type_without_axis,
    vary_like,
    with_rows_placed_like,
)
from jax_rnn._base.tracing import nested_equations
from jax_rnn._base.types import PyTree
from jax_rnn._checks.arrays import is_float
from jax_rnn._compiler import equations
from jax_rnn._compiler.emitter import Compiled, Emitter, Unsupported
from jax_rnn._compiler.equations import Equation, Var, free_vars
from jax_rnn._compiler.graph import MOST_COLUMNS, MOST_NODES
from jax_rnn._compiler.kernel import CompiledKernel
from jax_rnn._compiler.layout import Layout, Timed
from jax_rnn._compiler.passes import Core
from jax_rnn._compiler.split import Split, split
from jax_rnn._engine import loop as loops
from jax_rnn._engine.call import Call
from jax_rnn._engine.loop import Arrays, Loop
from jax_rnn._engine.time import guarded_step, move_axis, padded
from jax_rnn._transforms import autodiff
from jax_rnn._transforms.flow import Flow, Leaf
from jax_rnn._transforms.kernel import Operands, PerOperand

# What work outside the loop may hold at once, beside as much again as the inputs and outputs take.
# Past that the loop runs in chunks. docs/custom-cells.md states it.
_SPARE_BYTES = 64 * 2**20
# Measured: so many columns take as long to follow as XLA takes for any loop, and for an operation.
_FREE_COLUMNS, _COLUMNS_AN_OPERATION = 2**22, 2**14
_NO_DERIVATIVE = ("ceil", "floor", "round", "sign", "stop_gradient")


class Compiler(Emitter):
    """The emitter of a kind of `CompiledKernel`."""

    def __init__(
        self, kind: type[CompiledKernel], unavailable: Callable[[], str | None] = lambda: None
    ) -> None:
        self.name, self.platform = kind.name, kind.platform
        self._kind, self._unavailable = kind, unavailable

    def unavailable(self) -> str | None:
        return self._unavailable()

    def compile(self, loop: Loop, arrays: Arrays) -> Compiled:
        steps, rows = loops.length(loop, arrays.steps), math.prod(loop.settings.batch_shape)
        shapes = [leaf.shape for leaf in jax.tree.leaves(arrays)]
        if any(jax.export.is_symbolic_dim(size) for shape in shapes for size in shape):
            raise Unsupported("the compiler takes no symbolic sizes")
        if loop.cell.jaxpr.effects or custom_rules.has_effects(loop.cell.jaxpr.eqns):
            raise Unsupported(
                "the cell or one of its custom rules has effects, such as `debug.print`, which "
                "must run in order"
            )
        if steps * rows == 0 or not jax.tree.leaves(arrays.carry):
            return Compiled(
                functools.partial(loops.scan, loop), lambda: "no loop, as nothing is carried"
            )
        if steps == 1 and loop.settings.implementation is None:
            raise Unsupported("a single step has no loop to compile")
        whole = [explicit_axes(array) for array in arrays.constants]
        whole += [
            explicit_axes(a)[bool(loop.settings.batch_shape) :] for a in jax.tree.leaves(arrays[1:])
        ]
        if any(map(any, whole)):
            raise Unsupported("an array is split over an explicit mesh, and not by rows alone")
        plan = _Plan(self._kind, loop, arrays)
        run = functools.partial(
            loops.in_chunks, plan.run, loop, size=plan.most_steps(steps), recompute=False
        )
        slower = self._reads_packed_weights(loop) or plan.kernel.slower(rows, steps)
        return Compiled(run, plan.describe, slower)

    def _reads_packed_weights(self, loop: Loop) -> str | None:
        for call in map(autodiff.request_of, nested_equations(loop.cell.jaxpr.eqns)):
            if isinstance(call, Call) and call.is_packed and self.platform == "cpu":
                return "the cell calls the kernel on packed weights, which compiling would unpack"
        return None


@dataclasses.dataclass
class _Step:
    """The guarded step's variables, in the trees of a loop's `Arrays`."""

    arguments: Arrays
    new_carry: PyTree
    outputs: PyTree
    parts: Split


def _split_step(kind: type[CompiledKernel], loop: Loop, arrays: Arrays, skips: bool) -> _Step:
    """If the kernel `skips` steps itself, the step knows of no mask."""

    def step(arrays: Arrays) -> PyTree:
        return guarded_step(functools.partial(loop.cell, arrays.constants), *arrays[1:])

    steps = arrays.steps._replace(real=None) if skips else arrays.steps
    types = jax.tree.map(jax.typeof, arrays)._replace(
        steps=jax.tree.map(
            lambda leaf: type_without_axis(leaf, len(loop.settings.batch_shape)), steps
        )
    )
    closed, result_types = jax.make_jaxpr(step, return_shape=True)(types)
    flat = list(map(Var, closed.in_avals))
    flat_steps, results = equations.flatten(closed, flat, keep_rules=True)
    flat_steps, results = equations.without_repeats(flat_steps, results)
    arguments = jax.tree.unflatten(jax.tree.structure(types), flat)
    if loop.settings.implementation is None:
        timed = jax.tree.leaves((arguments.carry, arguments.steps))
        _check_quick_to_compile(flat_steps, timed, math.prod(loop.settings.batch_shape))
    new_carry, outputs = jax.tree.unflatten(jax.tree.structure(result_types), results)
    trees = arguments.carry, arguments.steps._replace(time=None), arguments.steps.time
    variables = map(jax.tree.leaves, (*trees, new_carry, outputs))
    parts = split(flat_steps, *variables, loop.settings.batch_shape, kind.abilities())  # type: ignore[call-arg, arg-type]
    return _Step(arguments, new_carry, outputs, parts)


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


class _Plan:
    """A loop that has been compiled, for any number of steps."""

    def __init__(self, kind: type[CompiledKernel], loop: Loop, arrays: Arrays) -> None:
        self.loop, self.skips = loop, kind.skips_steps and arrays.steps.real is not None
        self.step = _split_step(kind, loop, arrays, self.skips)
        if self.skips and set(jax.tree.leaves(self.step.outputs)) - set(self.step.parts.results):
            # Work after the loop must see at a skipped step what it would see in the scan.
            self.skips = False
            self.step = _split_step(kind, loop, arrays, skips=False)
        self.parts, self.carry = self.step.parts, jax.tree.leaves(self.step.arguments.carry)
        self.layout = Layout(loop.settings.batch_shape, loop.settings.time_major, self.parts.axes)
        types = self._core_types(arrays)
        self.kernel = kind(Core(self._core_step, types, self.layout.row_shape, self._flow()))

    def _flow(self) -> Flow:
        parts = self.parts
        operands = PerOperand(parts.weights, parts.streams, self.carry, parts.fixed)
        sources = {
            var: frozenset([Leaf(field, number)])
            for field, variables in operands._asdict().items()
            for number, var in enumerate(variables)
            if is_float(var.aval)
        }
        for equation in parts.loop:
            if equation.name not in _NO_DERIVATIVE:
                reaching = frozenset().union(*(sources.get(var, ()) for var in equation.inputs))
                sources |= {var: reaching for var in equation.outputs if is_float(var.aval)}
        results = jax.tree.leaves(self.step.new_carry), parts.results
        return Flow(*([sources.get(var, frozenset()) for var in each] for each in results))

    def _core_step(self, operands: PerOperand) -> tuple[list[jax.Array], list[jax.Array]]:
        parts, layout = self.parts, self.layout
        pairs = zip(parts.weights, operands.weights, strict=False)
        known = {var: _with_repeats(var, array) for var, array in pairs}
        for own, flat in zip((parts.streams, self.carry, parts.fixed), operands[1:], strict=True):
            known |= {var: layout.shaped(var, a) for var, a in zip(own, flat, strict=False)}
        read = equations.run(parts.loop, known)
        new = zip(self.carry, map(read, jax.tree.leaves(self.step.new_carry)), strict=True)
        carry = [_as_float(layout.flat(var, array)) for var, array in new]
        results = [_as_float(layout.flat(var, read(var))) for var in parts.results]
        return vary_like((carry, results), operands)

    def _core_types(self, arrays: Arrays) -> PerOperand:
        closed, tree = jax.make_jaxpr(lambda a: self._before(a)[0], return_shape=True)(arrays)
        types = [aval.update(weak_type=False) for aval in closed.out_avals]
        operands = jax.tree.unflatten(jax.tree.structure(tree), types)
        axis = 0 if self.loop.settings.time_major else len(self.layout.row_shape)
        return operands._replace(inputs=[type_without_axis(t, axis) for t in operands.inputs])

    def _before(self, arrays: Arrays) -> tuple[PerOperand, dict[Var, jax.Array], Timed]:
        """The kernel's operands, in memory order, and all that is known outside the loop."""
        parts, layout, variables = self.parts, self.layout, self.step.arguments
        given = jax.tree.leaves((variables.constants, variables.rules))
        constants = dict(zip(given, jax.tree.leaves((arrays.constants, arrays.rules)), strict=True))
        read = equations.run(parts.once, constants)
        later = free_vars([*parts.before, *parts.after], jax.tree.leaves(self.step.outputs))
        constants = {var: read(var) for var in later if var not in parts.timed}

        steps = arrays.steps
        if self.skips:
            steps = steps._replace(real=None)
            if parts.before:  # The kernel itself never reads a skipped step.
                inputs = padded(steps.inputs, arrays.steps.real, arrays.rules.shown_inputs)  # type: ignore[arg-type]
                steps = steps._replace(inputs=inputs)
        axis = len(self.loop.settings.batch_shape)
        pairs = zip(jax.tree.leaves(variables.steps), jax.tree.leaves(steps), strict=True)
        timed = {var: (array, axis) for var, array in pairs}
        made = {var for equation in parts.before for var in equation.outputs}
        wanted = [var for var in dict.fromkeys([*parts.streams, *self._late_vars()]) if var in made]
        timed |= layout.over_time(parts.before, constants, timed, wanted)

        pairs = zip(self.carry, jax.tree.leaves(arrays.carry), strict=True)
        carry = [_as_float(layout.flat(var, array)) for var, array in pairs]
        length = loops.length(self.loop, arrays.steps)
        operands = PerOperand(
            # A kernel needs one array of each, to learn its sizes from.
            [_without_repeats(read(v), parts.uniform.get(v, ())) for v in parts.weights]
            or [jnp.zeros(())],
            [layout.flat(var, *timed[var]) for var in parts.streams]
            or [layout.zeros(carry[0], length)],
            carry,
            [layout.flat(var, read(var)) for var in parts.fixed],
        )
        return vary_like(operands, operands, arrays.steps), constants, timed

    def _late_vars(self) -> list[Var]:
        return free_vars(self.parts.after, jax.tree.leaves(self.step.outputs))

    def run(self, arrays: Arrays) -> tuple[PyTree, PyTree]:
        """A `RunLoop`."""
        loop, parts, layout = self.loop, self.parts, self.layout
        (weights, inputs, carry, fixed), constants, timed = self._before(arrays)
        mask = arrays.steps.real if self.skips else None
        mask = None if mask is None else mask.reshape(-1, mask.shape[-1])
        carry, fixed = jax.tree.map(lambda a: a.reshape(-1, a.shape[-1]), (carry, fixed))
        inputs, carry, mask, fixed = with_rows_placed_like(
            (list(map(layout.joined, inputs)), carry, mask, fixed), jax.lax.stop_gradient(carry[0])
        )
        operands = Operands(weights, inputs, carry, mask, None, fixed)
        final, results = autodiff.run(
            self.kernel, loop.settings, operands, loop.settings.time_major
        )

        timed |= {var: layout.parted(var, a) for var, a in zip(parts.results, results, strict=True)}
        outputs = jax.tree.leaves(self.step.outputs)
        timed |= layout.over_time(
            parts.after, constants, timed, [v for v in outputs if v not in timed]
        )
        axis = len(loop.settings.batch_shape)
        finals = [layout.shaped(var, array) for var, array in zip(self.carry, final, strict=True)]
        return (
            jax.tree.unflatten(jax.tree.structure(arrays.carry), finals),
            jax.tree.map(lambda var: move_axis(*timed[var], axis), self.step.outputs),
        )

    def most_steps(self, steps: int) -> int | None:
        """How many steps the memory for work outside the loop allows at once."""
        parts = self.parts

        def size(variables: Iterable[Var]) -> int:
            return sum(var.aval.size * var.aval.dtype.itemsize for var in variables)

        ends = set(jax.tree.leaves((self.step.arguments.steps, self.step.outputs)))
        crossing = {*parts.streams, *parts.results, *self._late_vars()} & parts.timed
        outside = (*parts.before, *parts.after)
        inside = [size(set(equation.outputs) - ends - crossing) for equation in outside]
        inner = (jaxpr for e in outside for jaxpr in compat.jaxprs_in_params(e.params))
        inside += [size(eqn.outvars) for jaxpr in inner for eqn in nested_equations(jaxpr.eqns)]
        held = size(crossing - ends) + 2 * max(inside, default=0)
        held += self.kernel.bytes_held() * math.prod(self.loop.settings.batch_shape)
        return max(1, (_SPARE_BYTES + steps * size(ends)) // held) if held else None

    def describe(self) -> str:
        """A few words for `explain`."""
        moving = PerOperand(*(tuple(map(is_float, own)) for own in self.kernel.core.types))
        line, found = (
            self.kernel.describe(self.loop.settings.product_dtype),
            self.kernel.differentiated(moving),
        )
        if count := len(self.parts.before) + len(self.parts.after):
            line += f", and {count} operations outside the loop"
        return f"{line} (gradients are the scan's: {found})" if isinstance(found, str) else line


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
    return jnp.broadcast_to(weight, var.aval.shape, out_sharding=_explicit_sharding(var))


def _explicit_sharding(var: Var) -> PyTree:
    return var.aval.sharding if any(explicit_axes(var.aval)) else None
