"""Sorts a step's equations by what they depend on: into the loop, or before or after it."""

import contextlib
import dataclasses
import enum
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from jax_rnn._base import compat
from jax_rnn._base.types import Shape
from jax_rnn._compiler.emitter import Target, Unsupported
from jax_rnn._compiler.front import (
    equations,
    indices,
    obstacles,
    opaque,
    packed,
    reductions,
    rules,
    shared_rules,
    understood,
)
from jax_rnn._compiler.front.complex_pairs import is_complex
from jax_rnn._compiler.front.equations import Equation, Var, free_vars, needed_for
from jax_rnn._compiler.front.obstacles import Obstacle
from jax_rnn._compiler.front.rows import Axes, Builder, Rows, Value
from jax_rnn._compiler.ir.nodes import Input
from jax_rnn._compiler.ir.operations import is_integer
from jax_rnn._compiler.ir.shared import Shared

# A matrix that only the outputs need, and that is larger than this, is left to XLA: the interpreter
# would hold a copy of it and of its gradient for each thread.
_MOST_OUTPUT_WEIGHTS = 2**20
# XLA does these well on all steps at once, so only the carry's own path has them in the loop.
_BETTER_OUTSIDE = {*opaque.NAMES, *reductions.CUMULATIVE, "custom_linear_solve"}


class _Level(enum.IntEnum):
    CONSTANT = 0
    INPUT = 1
    CARRY = 2


@dataclasses.dataclass
class Split:
    """A step in four parts. Any operation may be in the three that XLA runs."""

    once: list[Equation]  # On the constants.
    before: list[Equation]  # On the inputs.
    loop: list[Equation]
    after: list[Equation]  # What only the outputs need.
    # The loop's operands and results.
    weights: list[Var]
    fixed: list[Var]  # Constants that differ from row to row.
    streams: list[Var]  # Values for each row and step.
    results: list[Var]  # What the outputs need of it.
    axes: dict[Var, Axes]  # Where all but the weights have their batch axes.
    uniform: dict[Var, frozenset[int]]  # The axes along which constants repeat.
    timed: set[Var]  # All that differs from step to step.


class _FollowsFailure(Unsupported):
    """The obstacle is an earlier one."""


class _Sorter:
    """Tries each equation on rows, to find which the loop can hold and where their batch is."""

    def __init__(self, batch_shape: Shape, target: Target, varying: frozenset[str]) -> None:
        self.varying = varying  # The axes of `shard_map` along which anything in the step differs.
        self.row_axes = tuple(axis for axis, size in enumerate(batch_shape) if size != 1)
        row_shape = tuple(batch_shape[axis] for axis in self.row_axes)
        self.builder = Builder(row_shape, target, self._lift)
        self.levels: dict[Var, _Level] = {}
        self.values: dict[Var, Value] = {}
        self.uniform: dict[Var, frozenset[int]] = {}
        self.lifted: dict[Var, Axes] = {}
        self.failures: dict[Equation, Unsupported] = {}
        self.on_rows: set[Equation] = set()
        self.equations: list[Equation] = []

    def _lift(self, value: Shared, axes: Axes) -> Rows:
        if not isinstance(value.leaf, Var) or self.lifted.setdefault(value.leaf, axes) != axes:
            raise Unsupported("takes a value whose batch axis cannot be followed")
        return self._input(value.leaf, axes)

    def level(self, var: Var) -> _Level:
        return self.levels.get(var, _Level.CONSTANT)

    def read(self, var: Var) -> Value:
        if var not in self.values:
            is_timed = self.level(var) != _Level.CONSTANT
            uniform = frozenset() if is_timed else self.uniform.get(var, frozenset())
            unknown = Shared(
                var.aval.shape, var.aval.dtype, leaf=var, uniform=uniform, is_timed=is_timed
            )
            self.values[var] = shared_rules.constant(var) if var.is_literal else unknown
        return self.values[var]

    def add_input(self, var: Var, level: _Level) -> None:
        """Raises if the loop cannot hold it."""
        self.levels[var] = level
        self.values[var] = self._input(var, self.row_axes)

    def _input(self, var: Var, axes: Axes) -> Rows:
        """The graph is thrown away, so the input need only differ from all others."""
        return self.builder.input(Input("inputs", id(var)), var.aval.shape, var.aval.dtype, axes)

    def add(self, equation: Equation) -> None:
        level = max(map(self.level, equation.inputs), default=_Level.CONSTANT)
        if level == _Level.CONSTANT and self._may_learn(equation) and equation.acts_at_each_step:
            level = _Level.CARRY
        self.levels.update(dict.fromkeys(equation.outputs, level))
        if level == _Level.CONSTANT:
            of_inputs = [self.uniform.get(var, frozenset()) for var in equation.inputs]
            self.uniform[equation.outputs[0]] = shared_rules.uniform_axes(equation, of_inputs)
        elif level == _Level.CARRY or self._may_follow_inputs(equation):
            try:
                self._try_on_rows(equation)
            except Unsupported as error:
                self.failures[equation] = error
        self.equations.append(equation)

    def _may_follow_inputs(self, equation: Equation) -> bool:
        """Work on integers, such as an embedding or a draw's bits, is left to XLA."""
        if equation.name == packed.PRODUCT:  # XLA would have to unpack the weights.
            return True
        types = [var.aval.dtype for var in (*equation.inputs, *equation.outputs)]
        is_for_xla = equation.name in _BETTER_OUTSIDE or any(map(is_integer, types))
        return not is_for_xla and not any(map(self._is_opaque, equation.inputs))

    def obstacles_among(self, path: Sequence[Equation]) -> dict[Equation, Unsupported]:
        """Tries the equations again, past each that fails. The sorter is spoiled by it."""
        found, lost = {}, set[Var]()
        for equation in path:
            if equation in self.on_rows or equation.name == "complex":  # Its reader is to blame.
                continue
            is_followed = lost.isdisjoint(equation.inputs)
            try:
                self._try_on_rows(equation)
                lost.update(() if is_followed else equation.outputs)
            except Unsupported as error:
                if is_followed and any(is_complex(var.aval) for var in equation.inputs):
                    found[equation] = Unsupported(f"{equation.describe()} takes complex numbers")
                elif is_followed and not isinstance(error, _FollowsFailure):
                    found[equation] = error
                lost.update(var for var in equation.outputs if not self._guess(var))
        return found

    def _guess(self, var: Var) -> bool:
        """Takes a result that was not reached for rows, if it starts as they do, or else shared."""
        if not self._starts_as_rows(var.aval.shape):
            self.values[var] = Shared(var.aval.shape, var.aval.dtype, leaf=var)
            return set(self.builder.batch_shape).isdisjoint(var.aval.shape)
        try:
            self.values[var] = self._input(var, self.row_axes)
        except Unsupported:
            return False
        return True

    def _may_learn(self, equation: Equation) -> bool:
        return any(jnp.issubdtype(var.aval.dtype, jnp.inexact) for var in self._arrays(equation))

    def _is_opaque(self, var: Var) -> bool:
        value = self.read(var)
        return isinstance(value, Shared) and value.is_timed

    def _try_on_rows(self, equation: Equation) -> None:
        if any(self.level(v) == _Level.CARRY and self._is_opaque(v) for v in equation.inputs):
            raise _FollowsFailure(
                f"{equation.describe()} takes a value whose batch axis cannot be followed"
            )
        # A kernel's operands all vary alike, and a rule holds only for the types that it was given.
        varying = {compat.varying_axes(var.aval) for var in self._arrays(equation)}
        if equation.has_rule and varying - {self.varying}:
            raise Unsupported(f"{equation.describe()} takes an array that devices share")
        if (
            equation.name in indices.OPERANDS
            and not equation.indices
            and any(map(_has_its_own_mesh, equation.inputs))
        ):
            raise Unsupported(f"{equation.describe()} is sharded by XLA, inside an explicit mesh")
        if equation.name in understood.ELEMENTWISE:
            equation.inputs = [self._spread(var, equation) for var in equation.inputs]
        results = rules.apply(self.builder, equation, list(map(self.read, equation.inputs)))
        if any(isinstance(result, Shared) and result.is_total for result in results):
            raise Unsupported(f"{equation.describe()} mixes the rows of the batch")
        self.values.update(zip(equation.outputs, results, strict=True))
        self.on_rows.add(equation)

    def _starts_as_rows(self, shape: Shape) -> bool:
        rows = zip(self.row_axes, self.builder.batch_shape, strict=True)
        return all(shape[axis : axis + 1] == (size,) for axis, size in rows)

    def _arrays(self, equation: Equation) -> list[Var]:
        return [var for var in equation.inputs if not var.is_literal]

    def _spread(self, var: Var, consumer: Equation) -> Var:
        """Gives each row its own copy of a value that changes over time and may be shared."""
        shape = consumer.outputs[0].aval.shape
        if not self._is_opaque(var) or var.aval.shape == shape:
            return var
        closed = jax.make_jaxpr(lambda array: jnp.broadcast_to(array, shape))(var.aval)
        added, (result,) = equations.flatten(closed, [var], keep_rules=True)
        for equation in added:
            self.add(equation)
        return result


def _has_its_own_mesh(var: Var) -> bool:
    """Indexing with `out_sharding` works on one whose axes are automatic."""
    own, outer = var.aval.sharding.mesh, jax.sharding.get_abstract_mesh()
    return bool(own.auto_axes) and bool(outer.explicit_axes) and own != outer


def split(
    steps: Sequence[Equation],
    carry: Mapping[Var, str],
    inputs: Sequence[Var],
    unbatched: Sequence[Var],
    new_carry: Sequence[Var],
    outputs: Sequence[Var],
    batch_shape: Shape,
    target: Target,
) -> Split:
    """Raises `Unsupported` if the carry's own path cannot be compiled.

    `carry` and `inputs` have the batch axes first. `unbatched` also change from step to step.
    `carry` also has each leaf's name for messages.
    """
    varying = (compat.varying_axes(var.aval) for var in (*carry, *free_vars(steps)))
    sorter = _Sorter(batch_shape, target, frozenset().union(*varying))
    sorter.levels.update(dict.fromkeys(unbatched, _Level.INPUT))
    found = []
    for var, name in carry.items():
        try:
            sorter.add_input(var, _Level.CARRY)
        except Unsupported as error:
            found.append(Obstacle(error.about(name)))
    for var in inputs:
        with contextlib.suppress(Unsupported):  # Then XLA works on it first.
            sorter.add_input(var, _Level.INPUT)
    for equation in steps:
        sorter.add(dataclasses.replace(equation))  # The sorter changes operands.

    everything = sorter.equations
    dependent = [e for e in everything if sorter.level(e.outputs[0]) == _Level.CARRY]
    recurrent = needed_for(dependent, new_carry)
    if found or not sorter.failures.keys().isdisjoint(recurrent):
        paths = [set(needed_for(recurrent, [var])) for var in new_carry]
        for equation, reason in sorter.obstacles_among(recurrent).items():
            names = [n for n, path in zip(carry.values(), paths, strict=True) if equation in path]
            found.append(Obstacle(reason, equation, names))
        failures = (sorter.failures[e] for e in recurrent if e in sorter.failures)
        raise obstacles.refusal(found or [Obstacle(next(failures))])
    for var, name in zip(new_carry, carry.values(), strict=True):
        try:
            sorter.builder.as_rows(sorter.read(var), sorter.row_axes)
        except Unsupported as error:
            raise error.about(f"the new {name}") from None

    def stays_in_loop(equation: Equation) -> bool:
        weights = {"dot_general": equation.inputs[1:], "gather": equation.inputs[:1]}
        is_light = all(v.aval.size <= _MOST_OUTPUT_WEIGHTS for v in weights.get(equation.name, []))
        writes_by_data = equation.name.startswith("scatter") and not equation.indices
        is_for_xla = equation.name in _BETTER_OUTSIDE or writes_by_data
        return equation in sorter.on_rows and is_light and not is_for_xla

    made = [*carry, *(var for equation in recurrent for var in equation.outputs)]
    for_outputs = needed_for(dependent, outputs, given=made)
    on_rows = all(isinstance(sorter.read(var), Rows) for var in outputs)
    if on_rows and all(map(stays_in_loop, for_outputs)):
        after, results = [], list(dict.fromkeys(outputs))
    else:
        after = for_outputs
        results = [v for v in free_vars(after, outputs) if sorter.level(v) == _Level.CARRY]
    if not all(isinstance(sorter.read(var), Rows) for var in results):
        raise Unsupported("the outputs use a weight that has a custom gradient")

    late = [var for var in free_vars(after, outputs) if sorter.level(var) != _Level.CARRY]
    for_loop = [equation for equation in everything if equation in sorter.on_rows]
    while True:
        loop = _with_cheap_constants(needed_for(for_loop, [*new_carry, *results]), sorter)
        operands = [var for var in free_vars(loop, [*new_carry, *results]) if var not in carry]
        ahead = needed_for(everything, [*operands, *late])
        # Other work may be done on both sides, but a rule must see all of its cotangent at once.
        twice = {equation for equation in set(loop) & set(ahead) if equation.acts_at_each_step}
        if not twice:
            break
        for_loop = [equation for equation in for_loop if equation not in twice]
    constants = [var for var in operands if sorter.level(var) == _Level.CONSTANT]
    axes = {var: rows.axes for var, rows in sorter.values.items() if isinstance(rows, Rows)}
    return Split(
        once=[e for e in ahead if sorter.level(e.outputs[0]) == _Level.CONSTANT],
        before=[e for e in ahead if sorter.level(e.outputs[0]) == _Level.INPUT],
        loop=loop,
        after=after,
        weights=[var for var in constants if var not in sorter.lifted],
        fixed=[var for var in constants if var in sorter.lifted],
        streams=[var for var in operands if var not in constants],
        results=results,
        axes=_checked(axes | sorter.lifted, [v for v in operands if v not in constants]),
        uniform=sorter.uniform,
        timed={var for var, level in sorter.levels.items() if level != _Level.CONSTANT},
    )


def _checked(axes: dict[Var, Axes], streams: Sequence[Var]) -> dict[Var, Axes]:
    if any(var not in axes for var in streams):
        raise Unsupported("the step passes on a value whose batch axis cannot be followed")
    return axes


def _with_cheap_constants(loop: list[Equation], sorter: _Sorter) -> list[Equation]:
    """Takes in literals, which the emitters fold, and the transposes that they do while packing."""
    factors = {var for e in loop if e.name == "dot_general" for var in e.inputs}
    literals: set[Var] = set()
    cheap = []
    for equation in sorter.equations:
        result = equation.outputs[0]
        if sorter.level(result) != _Level.CONSTANT or result in sorter.lifted:
            continue
        if equation.name in ("broadcast_in_dim", "convert_element_type", "pvary"):
            if all(var.is_literal or var in literals for var in equation.inputs):
                literals.add(result)
                cheap.append(equation)
        elif equation.name == "transpose" and result in factors:
            cheap.append(equation)
    return needed_for(cheap, free_vars(loop)) + loop
