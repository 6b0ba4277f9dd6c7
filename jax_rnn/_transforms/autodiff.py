"""Joins any `Kernel` to every JAX transformation, with three primitives.

*Run* is the forward kernel. Its JVP runs it again, saving residuals, and binds *tangent*, which is
linear in the tangents. Left as it is, *tangent* lowers to the JVP of the scan. Transposed, it
becomes *backward*: the backward kernel, which transposes back. Their own derivatives come from the
scan, so forward mode and higher orders work, which `jax.custom_vjp` cannot offer.

Under `vmap` each primitive gains groups and stays itself, so no order of `vmap` and `grad` loses
the kernel. Groups that share weights are joined into one batch only while lowering.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.interpreters import ad, partial_eval

from jax_rnn._base import compat
from jax_rnn._base.sharding import vary_like, zeros_of_type
from jax_rnn._transforms import definitions, groups, lowering
from jax_rnn._transforms.definitions import Static, leaves_by_field
from jax_rnn._transforms.flow import Leaf
from jax_rnn._transforms.kernel import HandOn, Kernel, Operands, PerOperand, RequestT, Results
from jax_rnn._transforms.primitive import TreePrimitive


def run(kernel: Kernel[RequestT], call: RequestT, operands: Operands, time_major: bool) -> Results:
    """Runs `kernel` on operands without their first axis, differentiably.

    `time_major` says whether the inputs have time first in memory, as the outputs then will.
    """
    operands = vary_like(operands, operands)
    # XLA cancels two transposes only if nothing stands between them, so the group's axis comes and
    # goes in the user's layout.
    axis = int(time_major)

    def add_axis(steps: jax.Array) -> jax.Array:
        return lax.expand_dims(steps.swapaxes(0, axis), [0]).swapaxes(1, 1 + axis)

    def drop_axis(steps: jax.Array) -> jax.Array:
        return lax.squeeze(steps.swapaxes(1, 1 + axis), [0]).swapaxes(0, axis)

    one_group = jax.tree.map(lambda a: lax.expand_dims(a, [0]), operands._replace(inputs=None))
    one_group = one_group._replace(inputs=jax.tree.map(add_axis, operands.inputs))
    final, outputs = _run(Static(kernel, call), one_group)[0]
    final = jax.tree.map(lambda a: lax.squeeze(a, [0]), final)
    return Results(final, jax.tree.map(drop_axis, outputs))


def defining_jaxpr(eqn: Any) -> Any:
    """If the equation runs a kernel, the closed jaxpr that defines it."""
    if eqn.primitive is not _run.primitive:
        return None
    return jax.make_jaxpr(_run.flat_definition(**eqn.params))(*(var.aval for var in eqn.invars))


def request_of(eqn: Any) -> Any:
    """If the equation runs a kernel, the `call` that `run` was given."""
    return eqn.params["static"].call if eqn.primitive is _run.primitive else None


# Batching.


def _merge_operands(operands: Operands, size: int) -> Operands:
    return Operands(groups.merge_weights(operands.weights, size), *groups.merge(operands[1:], size))


def _note_copies(static: Static, saved: Any) -> Static:
    return static if groups.is_mapped(saved) else dataclasses.replace(static, copied=True)


def _batch_run(static: Static, size: int, operands: Operands) -> Any:
    return groups.split(_run(static, _merge_operands(operands, size)), size)


def _batch_tangent(
    static: Static, size: int, operands: Operands, saved: Any, tangents: PerOperand
) -> Results:
    if not groups.is_mapped((operands, saved)):
        # As in `jacfwd`. More groups would each compute the same values again.
        linear = functools.partial(definitions.linearized, static, groups.values(operands))
        axes = jax.tree.map(lambda leaf: leaf.axis, tangents)
        return jax.vmap(linear, [axes])(groups.values(tangents))
    results = _tangent(
        _note_copies(static, saved),
        _merge_operands(operands, size),
        groups.merge(saved, size),
        PerOperand(groups.merge_weights(tangents.weights, size), *groups.merge(tangents[1:], size)),
    )
    return groups.split(results, size)


def _batch_backward(
    static: Static, size: int, operands: Operands, saved: Any, cotangents: Results
) -> PerOperand:
    # Each mapped element keeps its own weight gradient, even if the weights are shared.
    sets = None if static.weight_sets is None else size * static.weight_sets
    gradients = _backward(
        dataclasses.replace(_note_copies(static, saved), weight_sets=sets),
        _merge_operands(operands, size),
        *groups.merge((saved, cotangents), size),
    )
    return groups.split(gradients, size)


_run = TreePrimitive(
    "jax_rnn_run",
    types=definitions.run_types,
    definition=definitions.run,
    batch=_batch_run,
    lower=lowering.run,
)
_tangent = TreePrimitive(
    "jax_rnn_tangent",
    types=definitions.tangent_types,
    definition=definitions.tangent,
    batch=_batch_tangent,
    lower=lambda *_: definitions.tangent,
)
_backward = TreePrimitive(
    "jax_rnn_transpose",
    types=definitions.backward_types,
    definition=definitions.backward,
    batch=_batch_backward,
    lower=lowering.backward,
)
compat.lower_with_devices(_run.primitive, _backward.primitive)


# Differentiation. Tangents and gradients are lists of leaves, with None for one that is left out.


def _is_symbolic(leaf: Any) -> bool:
    return type(leaf) is ad.Zero or ad.is_undefined_primal(leaf)


def _leaves(tree: Any) -> list[Any]:
    return jax.tree.leaves(tree, is_leaf=_is_symbolic)


def _as_arrays(tangents: Any) -> Any:
    return jax.tree.map(ad.instantiate_zeros, tangents, is_leaf=_is_symbolic)


def _flags(parts: PerOperand, holds: Any) -> PerOperand:
    return PerOperand(*(tuple(map(holds, part)) for part in parts))


def _present(parts: PerOperand) -> list[Leaf]:
    """Which leaves are not None."""
    fields = parts._asdict().items()
    return [Leaf(f, n) for f, part in fields for n, leaf in enumerate(part) if leaf is not None]


def _only(parts: PerOperand, kept: set[Leaf]) -> PerOperand:
    def keep(field: str, part: list[Any]) -> list[Any]:
        return [leaf if Leaf(field, n) in kept else None for n, leaf in enumerate(part)]

    return PerOperand(*map(keep, PerOperand._fields, parts))


def _handed(static: Static, to: HandOn) -> Static:
    return static.handed_on() if to is HandOn.TO_SUCCESSOR else static


def _run_jvp(primals: Any, tangents: Any, *, tree: Any, static: Static) -> Any:
    (operands,), (dots,) = jax.tree.unflatten(tree, primals), jax.tree.unflatten(tree, tangents)
    parts = leaves_by_field(dots, _is_symbolic)
    arrays = PerOperand(*([None if _is_symbolic(t) else t for t in part] for part in parts))
    carry_moves, outputs_move = static.kernel.flow(operands).reached_by(_present(arrays))
    moves = [*carry_moves, *outputs_move]
    moving = _flags(arrays, lambda tangent: tangent is not None)._replace(carry=carry_moves)
    if not any(moves):
        results, changes = _run.primitive.bind(*primals, tree=tree, static=static), []
    elif static.save:  # A second derivative. The residuals must still be the kernel's.
        changes = _run.jvp_by_definition(primals, tangents, tree=tree, static=static)[1]
        results = _run.primitive.bind(*primals, tree=tree, static=static)
    elif isinstance(kernel := static.kernel.for_gradients(static.call, moving), HandOn):
        static = _handed(static, kernel)
        results, changes = _run.jvp_by_definition(primals, tangents, tree=tree, static=static)
    else:
        static = dataclasses.replace(static, kernel=kernel)
        values, residuals = _run(dataclasses.replace(static, save=True), operands)
        changes = jax.tree.leaves(_tangent(static, operands, (values.outputs, residuals), arrays))
        results = jax.tree.leaves(values)
    return results, [
        change if has_moved else ad.Zero(jax.typeof(result).to_tangent_aval())
        for result, change, has_moved in itertools.zip_longest(results, changes, moves)
    ]


def _run_transpose(cotangents: Any, *leaves: Any, tree: Any, static: Static) -> list[Any]:
    """For `jax.linear_transpose`. The scan's own rule objects if the cell is not linear."""
    linear = [number for number, leaf in enumerate(leaves) if ad.is_undefined_primal(leaf)]
    used = [not _is_symbolic(cotangent) for cotangent in cotangents]

    def of_linear(*values: jax.Array) -> list[jax.Array]:
        by_number = dict(zip(linear, values, strict=True))
        operands = [by_number.get(number, leaf) for number, leaf in enumerate(leaves)]
        results = _run.flat_definition(tree=tree, static=static)(*operands)
        return list(itertools.compress(results, used))

    transposed = jax.linear_transpose(of_linear, *(zeros_of_type(leaves[n].aval) for n in linear))
    gradients = dict(
        zip(linear, transposed(list(itertools.compress(cotangents, used))), strict=True)
    )
    return [gradients.get(number) for number in range(len(leaves))]


def _needed_for(static: Static, operands: Operands, used: Sequence[bool]) -> set[Leaf]:
    flow = static.kernel.flow(operands)
    return flow.needed_for(tuple(used[: len(flow.carry)]), tuple(used[len(flow.carry) :]))


def _tangent_transpose(cotangents: Any, *leaves: Any, tree: Any, static: Static) -> list[Any]:
    operands, saved, tangents = jax.tree.unflatten(tree, leaves)
    flow, used = static.kernel.flow(operands), [not _is_symbolic(c) for c in cotangents]
    needed = _needed_for(static, operands, used)
    linear = _only(tangents, needed)
    wanted = _flags(linear, ad.is_undefined_primal)
    if not any(itertools.chain(*wanted)):
        return [None] * len(leaves)
    # A leaf of the carry has a cotangent if a tangent can pass through it to a result that has one.
    moves = flow.reached_by(_present(linear))
    live = [*flow.carry_flags(needed), *used[len(flow.carry) :]]
    live = [a and b for a, b in zip(live, itertools.chain(*moves), strict=True)]
    arrays = [
        ad.instantiate_zeros(c) if on else None for c, on in zip(cotangents, live, strict=True)
    ]
    d_results = jax.tree.unflatten(jax.tree.structure(Results(operands.carry, saved[0])), arrays)

    weights = [leaf for leaf in linear.weights if ad.is_undefined_primal(leaf)]
    sets = weights[0].aval.shape[0] if weights else None
    static = dataclasses.replace(static, weight_sets=sets, wanted=wanted)
    count = len(flow.carry)
    kernel = static.kernel.for_cotangents(Results(tuple(live[:count]), tuple(live[count:])))
    if isinstance(kernel, HandOn):
        gradients = definitions.backward(_handed(static, kernel), operands, saved, d_results)
    else:
        gradients = _backward(
            dataclasses.replace(static, kernel=kernel), operands, saved, d_results
        )
    pairs = zip(itertools.chain(*tangents), itertools.chain(*gradients), strict=True)
    flat = [gradient for tangent, gradient in pairs if tangent is not None]
    return [None] * (len(leaves) - len(flat)) + flat


def _backward_transpose(cotangents: Any, *leaves: Any, tree: Any, static: Static) -> list[Any]:
    operands, saved, d_results = jax.tree.unflatten(tree, leaves)
    assert static.wanted is not None
    arrays = iter(_as_arrays(list(cotangents)))
    tangents = PerOperand(*([next(arrays) if w else None for w in part] for part in static.wanted))
    plain = dataclasses.replace(static, weight_sets=None, wanted=None)
    present = jax.tree.map(lambda _: True, d_results, is_leaf=_is_symbolic)
    changes = definitions.with_gaps_of(present, _tangent(plain, operands, saved, tangents))
    pairs = zip(_leaves(d_results), jax.tree.leaves(changes), strict=True)
    flat = [change if ad.is_undefined_primal(leaf) else None for leaf, change in pairs]
    return [None] * (len(leaves) - len(flat)) + flat


def _drop_unused_tangents(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    """Lets a loop around the kernel, such as that over chunks, see what its own carry needs."""
    equation = rest[-1]  # Newer JAX passes more before it.
    numbers = range(len(equation.invars))
    operands, saved, tangents = jax.tree.unflatten(equation.params["tree"], numbers)
    tangents = _only(tangents, _needed_for(equation.params["static"], operands, used))
    if not any(used):
        return [False] * len(numbers), None
    if not _present(tangents):
        return [True] * len(numbers), equation
    kept, tree = jax.tree.flatten((operands, saved, tangents))
    invars, params = [equation.invars[n] for n in kept], {**equation.params, "tree": tree}
    return [n in kept for n in numbers], equation.replace(invars=invars, params=params)


def _drop_unused_residuals(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    """Lets the first pass of `jax.checkpoint`, and forward mode, run the inference kernel."""
    equation = rest[-1]  # Newer JAX passes more before it.
    if not any(used):
        return [False] * len(equation.invars), None
    static, results = equation.params["static"], len(equation.outvars)
    if static.save:
        results -= len(static.kernel.residual_types(static.call, 1))
    if not any(used[results:]):
        params = {**equation.params, "static": dataclasses.replace(static, save=False)}
        equation = equation.replace(outvars=equation.outvars[:results], params=params)
    return [True] * len(equation.invars), equation


ad.primitive_jvps[_run.primitive] = _run_jvp
ad.primitive_transposes[_run.primitive] = _run_transpose
ad.primitive_transposes[_tangent.primitive] = _tangent_transpose
ad.primitive_transposes[_backward.primitive] = _backward_transpose
partial_eval.dce_rules[_run.primitive] = _drop_unused_residuals
partial_eval.dce_rules[_tangent.primitive] = _drop_unused_tangents
