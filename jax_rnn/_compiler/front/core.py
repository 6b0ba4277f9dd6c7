"""Turns the part of a step that stays in the loop into a program, for values or for a gradient."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import jax

from jax_rnn._base.lists import replaced
from jax_rnn._base.tracing import has_tracers
from jax_rnn._base.types import PyTree, Shape
from jax_rnn._compiler.emitter import Target, Unsupported
from jax_rnn._compiler.front import equations, rules
from jax_rnn._compiler.front.equations import Var
from jax_rnn._compiler.front.rows import Builder, Value
from jax_rnn._compiler.ir.nodes import Input, Node, PackedProduct, Ref
from jax_rnn._compiler.ir.program import Program, Sweep
from jax_rnn._compiler.ir.shared import Shared
from jax_rnn._transforms.flow import Flow
from jax_rnn._transforms.kernel import PerOperand, Results

T = TypeVar("T")
ByKind: TypeAlias = dict[str, list[PyTree]]  # Something for each `Input`.


class Core(NamedTuple):
    """The part of a step that stays in the loop."""

    # From lists of arrays, which but for the weights are `[*row_shape, width]`, to the lists of the
    # new carry and of the outputs.
    step: Callable[[PerOperand], tuple[list[jax.Array], list[jax.Array]]]
    types: PerOperand
    row_shape: Shape
    flow: Flow


def for_values(core: Core, target: Target) -> Program:
    """The forward sweep alone."""
    core = _with_rows(core)
    builder = Builder(core.row_shape, target)
    inputs, (carry, outputs) = _translate(
        builder, lambda arrays: core.step(PerOperand(**arrays)), core.types._asdict()
    )
    return Program(Sweep(tuple(inputs["carry"]), _refs(builder, carry), _refs(builder, outputs)))


def for_gradients(
    core: Core, target: Target, moving: PerOperand, possible: Results, used: Results
) -> Program:
    """JAX differentiates the step before it is translated, so custom rules keep their meaning.

    Args:
        core: The step.
        target: The emitter's.
        moving: Which operands have tangents.
        possible: Which results have tangents.
        used: Which of those have cotangents.
    """
    core = _with_rows(core)
    patterns = list(dict.fromkeys([possible, used]))

    def differentiated(arrays: ByKind) -> PyTree:
        try:
            return [_differentiate(core, arrays, moving, pattern) for pattern in patterns]
        except Exception as error:  # A user's rule may refuse what the scan never asks of it.
            cause = str(error).partition("\n")[0]
            raise Unsupported(f"the whole step cannot be differentiated: {cause}") from error

    d_carry, d_outputs = _result_types(core)
    types = {**core.types._asdict(), "d_carry": d_carry, "d_outputs": d_outputs}
    builder = Builder(core.row_shape, target)
    inputs, translated = _translate(builder, differentiated, types)
    carry, outputs = translated[0][0]
    forward = Sweep(tuple(inputs["carry"]), _refs(builder, carry), _refs(builder, outputs))
    backwards = [
        _backward_sweep(builder, inputs["d_carry"], gradients, moving, pattern)
        for (_, gradients), pattern in zip(translated, patterns, strict=True)
    ]
    return Program(forward, backward=backwards[-1], full_backward=backwards[0])


def _with_rows(core: Core) -> Core:
    """With no batch axis, a sum over rows could not be told from any other, so it is given one."""
    if core.row_shape:
        return core
    by_row = jax.tree.map(lambda aval: aval.update(shape=(2, *aval.shape)), core.types[1:])
    step = jax.vmap(core.step, [PerOperand(None, 0, 0, 0)])
    return Core(step, PerOperand(core.types.weights, *by_row), (2,), core.flow)


def _result_types(core: Core) -> PyTree:
    closed, shapes = jax.make_jaxpr(core.step, return_shape=True)(core.types)
    return jax.tree.unflatten(jax.tree.structure(shapes), closed.out_avals)


def _translate(
    builder: Builder, function: Callable[[ByKind], PyTree], types: ByKind
) -> tuple[dict[str, list[Node]], PyTree]:
    """Runs a function on the builder's graph. Returns the input nodes, and its results."""
    closed, result_types = jax.make_jaxpr(function, return_shape=True)(types)
    if has_tracers(closed.consts):
        raise Unsupported("a custom rule closes over a traced value")
    arguments = list(map(Var, closed.in_avals))
    known: dict[Var, Value] = {}
    inputs: dict[str, list[Node]] = {kind: [] for kind in types}
    batch_axes = tuple(range(len(builder.batch_shape)))
    for kind, variables in jax.tree.unflatten(jax.tree.structure(types), arguments).items():
        for number, var in enumerate(variables):
            if kind == "weights":
                known[var] = Shared(var.aval.shape, var.aval.dtype, leaf=number)
                continue
            rows = builder.input(Input(kind, number), var.aval.shape, var.aval.dtype, batch_axes)
            known[var] = rows
            inputs[kind].append(builder.graph.gather(rows.columns).node)
    keep_packed = builder.has(PackedProduct)
    steps, results = equations.without_repeats(
        *equations.flatten(closed, arguments, keep_rules=False, keep_packed=keep_packed)
    )
    values = rules.run(builder, steps, known, results)
    return inputs, jax.tree.unflatten(jax.tree.structure(result_types), values)


def _refs(builder: Builder, values: Iterable[Value]) -> tuple[Ref, ...]:
    axes = tuple(range(len(builder.batch_shape)))
    return tuple(builder.graph.gather(builder.as_rows(value, axes).columns) for value in values)


def _differentiate(
    core: Core, arrays: ByKind, moving: PerOperand, used: Results
) -> tuple[PyTree, PerOperand]:
    """The step's results, and the gradients of the operands that move."""
    operands = PerOperand(*(arrays[kind] for kind in PerOperand._fields))

    def of_moving(parts: PerOperand) -> PyTree:
        results = core.step(PerOperand(*map(replaced, operands, moving, parts)))
        return _flagged(results, used), results

    _, pull_back, results = jax.vjp(
        of_moving, PerOperand(*_flagged(operands, moving)), has_aux=True
    )
    (gradients,) = pull_back(_flagged((arrays["d_carry"], arrays["d_outputs"]), used))
    return results, gradients


def _flagged(lists: Iterable[list[T]], flags: Iterable[Sequence[bool]]) -> list[list[T]]:
    return [list(itertools.compress(*pair)) for pair in zip(lists, flags, strict=True)]


def _backward_sweep(
    builder: Builder, d_carry: list[Node], gradients: PerOperand, moving: PerOperand, used: Results
) -> Sweep:
    for gradient in gradients.weights:
        if not isinstance(gradient, Shared) or not (gradient.is_total or gradient.literal == 0):
            raise Unsupported("a weight's gradient is not a sum over the rows")
    carry = list(itertools.compress(d_carry, used.carry))
    is_carried = itertools.compress(used.carry, moving.carry)
    new_carry = list(_refs(builder, itertools.compress(gradients.carry, is_carried)))
    for number, gradient in enumerate(_refs(builder, gradients.fixed)):
        so_far = builder.graph.add(Input("d_fixed", number), [], gradient.width, gradient.dtype)
        carry.append(so_far)
        new_carry.append(builder.graph.map("add", so_far.whole, gradient))
    outputs = _refs(builder, gradients.inputs)
    return Sweep(tuple(carry), tuple(new_carry), outputs, (), tuple(gradients.weights))
