"""Joins any `Kernel` to every JAX transformation, with three primitives.

*Run* is the forward kernel. Its JVP runs it again, saving residuals, and binds *tangent*, which is
linear in the tangents. Left as it is, *tangent* lowers to the JVP of the scan. Transposed, it
becomes *backward*: the backward kernel, which transposes back. Their own derivatives come from the
scan, so forward mode and higher orders work, which `jax.custom_vjp` cannot offer.

Under `vmap` each primitive gains groups and stays itself, so no order of `vmap` and `grad` loses
the kernel. Groups that share weights are joined into one batch only while lowering.
"""

import dataclasses
import itertools
from typing import Any

import jax
from jax import lax
from jax.interpreters import ad, partial_eval

from jax_rnn import _compat
from jax_rnn._sharding import vary_like
from jax_rnn._transforms import definitions, groups, lowering
from jax_rnn._transforms.definitions import Static, leaves_by_field
from jax_rnn._transforms.kernel import Gradients, Kernel, Operands, RequestT, Results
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


def definition_of(eqn: Any) -> Any:
    """If the equation runs a kernel, the function of its operands that defines it."""
    return _run.flat_definition(**eqn.params) if eqn.primitive is _run.primitive else None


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
    static: Static, size: int, operands: Operands, saved: Any, tangents: Gradients
) -> Results:
    results = _tangent(
        _note_copies(static, saved),
        _merge_operands(operands, size),
        groups.merge(saved, size),
        Gradients(groups.merge_weights(tangents.weights, size), *groups.merge(tangents[1:], size)),
    )
    return groups.split(results, size)


def _batch_backward(
    static: Static, size: int, operands: Operands, saved: Any, cotangents: Results
) -> Gradients:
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
_compat.lower_with_devices(_run.primitive, _backward.primitive)


# Differentiation. Tangents and gradients are lists of leaves, with None for one that is left out.


def _is_symbolic(leaf: Any) -> bool:
    return type(leaf) is ad.Zero or ad.is_undefined_primal(leaf)


def _leaves(tree: Any) -> list[Any]:
    return jax.tree.leaves(tree, is_leaf=_is_symbolic)


def _as_arrays(tangents: Any) -> Any:
    return jax.tree.map(ad.instantiate_zeros, tangents, is_leaf=_is_symbolic)


def _flags(parts: Gradients, holds: Any) -> Gradients:
    return Gradients(*(tuple(map(holds, part)) for part in parts))


def _run_jvp(primals: Any, tangents: Any, *, tree: Any, static: Static) -> Any:
    if static.save:  # A second derivative. The residuals must still be the kernel's.
        changes = _run.jvp_by_definition(primals, tangents, tree=tree, static=static)[1]
        return _run.primitive.bind(*primals, tree=tree, static=static), changes
    (operands,), (dots,) = jax.tree.unflatten(tree, primals), jax.tree.unflatten(tree, tangents)
    parts = leaves_by_field(dots._replace(carry=_as_arrays(dots.carry)), _is_symbolic)
    moving = Gradients(*([None if _is_symbolic(t) else t for t in part] for part in parts))
    kernel = static.kernel.for_gradients(static.call, _flags(moving, lambda t: t is not None))
    if kernel is None:
        return _run.jvp_by_definition(primals, tangents, tree=tree, static=static)
    static = dataclasses.replace(static, kernel=kernel)
    results, residuals = _run(dataclasses.replace(static, save=True), operands)
    changes = _tangent(static, operands, (results.outputs, residuals), moving)
    return jax.tree.leaves(results), jax.tree.leaves(changes)


def _tangent_transpose(cotangents: Any, *leaves: Any, tree: Any, static: Static) -> list[Any]:
    operands, saved, tangents = jax.tree.unflatten(tree, leaves)
    wanted = _flags(tangents, ad.is_undefined_primal)
    weights = [leaf for leaf in tangents.weights if ad.is_undefined_primal(leaf)]
    sets = weights[0].aval.shape[0] if weights else None
    structure = jax.tree.structure(Results(operands.carry, saved[0]))
    carry, outputs = jax.tree.unflatten(structure, cotangents)
    outputs = None if all(map(_is_symbolic, _leaves(outputs))) else _as_arrays(outputs)
    gradients = _backward(
        dataclasses.replace(static, weight_sets=sets, wanted=wanted),
        operands,
        saved,
        Results(_as_arrays(carry), outputs),
    )
    pairs = zip(itertools.chain(*tangents), itertools.chain(*gradients), strict=True)
    flat = [gradient for tangent, gradient in pairs if tangent is not None]
    return [None] * (len(leaves) - len(flat)) + flat


def _backward_transpose(cotangents: Any, *leaves: Any, tree: Any, static: Static) -> list[Any]:
    operands, saved, given = jax.tree.unflatten(tree, leaves)
    assert static.wanted is not None
    arrays = iter(_as_arrays(list(cotangents)))
    tangents = Gradients(*([next(arrays) if w else None for w in part] for part in static.wanted))
    plain = dataclasses.replace(static, weight_sets=None, wanted=None)
    changes = _tangent(plain, operands, saved, tangents)
    changes = changes._replace(outputs=None) if given.outputs is None else changes
    pairs = zip(_leaves(given), jax.tree.leaves(changes), strict=True)
    flat = [change if ad.is_undefined_primal(leaf) else None for leaf, change in pairs]
    return [None] * (len(leaves) - len(flat)) + flat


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
ad.primitive_transposes[_tangent.primitive] = _tangent_transpose
ad.primitive_transposes[_backward.primitive] = _backward_transpose
partial_eval.dce_rules[_run.primitive] = _drop_unused_residuals
