"""Joins any `Kernel` to every JAX transformation, with three primitives.

*Run* is the forward kernel. Its JVP runs it again, saving residuals, and binds *tangent*, which is
linear in the tangents. Left as it is, *tangent* lowers to the JVP of the scan. Transposed, it
becomes *backward*: the backward kernel. Their own derivatives come from the scan, so forward mode
and higher orders work, which `jax.custom_vjp` cannot offer.

Under `vmap` each primitive gains groups and stays itself, so no order of `vmap` and `grad` loses
the kernel. Groups that share weights are joined into one batch only while lowering.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, partial_eval
from jax.sharding import PartitionSpec

from jax_rnn._backends import choice, xla
from jax_rnn._backends.kernel import Call, Gradients, Kernel, Operands, Results
from jax_rnn._sharding import vary_like
from jax_rnn._transforms import groups, partitioning
from jax_rnn._transforms.primitive import Rule, TreePrimitive


@dataclasses.dataclass(frozen=True)
class _Static:
    kernel: Kernel
    call: Call = dataclasses.field(repr=False)
    save: bool = False  # Run: whether it returns residuals.
    weight_sets: int | None = None  # Backward: how many weight gradients, if they are wanted.
    for_inputs: bool = False  # Backward: whether the inputs' gradient is wanted.
    copied: bool = False  # Whether `vmap` has copied the residuals to other groups.


def run(kernel: Kernel, call: Call, operands: Operands) -> Results:
    """Runs `kernel`, differentiably."""
    return _run(_Static(kernel, call), operands)[0]


# What the primitives compute, in terms of the scan.


def _scan(static: _Static, operands: Operands, moving: Gradients) -> Results:
    """The results, with those operands replaced that `moving` holds."""
    spec = static.call.spec
    operands = operands._replace(**{k: v for k, v in moving._asdict().items() if v is not None})

    def run_group(weights: Any, *data: Any) -> Any:
        return xla.run(spec, static.kernel.unpack(spec, weights), *data)

    sets = groups.count(operands.weights)
    with jax.default_matmul_precision(static.call.precision):
        results = jax.vmap(run_group)(operands.weights, *groups.regroup(operands[1:], sets))
    return Results(*groups.regroup(results, len(operands.inputs)))


def _moving(operands: Operands, weight_sets: int | None, for_inputs: bool) -> Gradients:
    weights = None
    if weight_sets is not None:
        weights = groups.repeat(operands.weights, max(weight_sets, groups.count(operands.weights)))
    return Gradients(weights, operands.inputs if for_inputs else None, operands.carry)


def _define_run(static: _Static, operands: Operands) -> Any:
    types = _run_types(static, jax.tree.map(jax.typeof, operands))[1]
    residuals = vary_like(tuple(jnp.zeros(t.shape, t.dtype) for t in types), operands)
    return _scan(static, operands, Gradients(None, None, None)), residuals


def _define_tangent(
    static: _Static, operands: Operands, saved: Any, tangents: Gradients
) -> Results:
    sets = None if tangents.weights is None else groups.count(tangents.weights)
    moving = _moving(operands, sets, tangents.inputs is not None)
    if sets is not None:
        weights = groups.repeat(tangents.weights, groups.count(moving.weights))
        tangents = tangents._replace(weights=weights)
    return jax.jvp(functools.partial(_scan, static, operands), [moving], [tangents])[1]


def _define_backward(static: _Static, operands: Operands, saved: Any, cotangents: Results) -> Any:
    moving = _moving(operands, static.weight_sets, static.for_inputs)
    results, pull_back = jax.vjp(functools.partial(_scan, static, operands), moving)
    if cotangents.outputs is None:
        cotangents = cotangents._replace(outputs=jnp.zeros_like(results.outputs))
    return _keep_wanted(static, pull_back(cotangents)[0])


def _keep_wanted(static: _Static, gradients: Gradients) -> Gradients:
    sets = static.weight_sets
    weights = None if sets is None else groups.sum_to(gradients.weights, sets)
    return Gradients(weights, gradients.inputs if static.for_inputs else None, gradients.carry)


# Their types. Starting from an operand's type keeps its sharding and its varying axes.


def _per_row(inputs: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    spec = PartitionSpec(*tuple(inputs.sharding.spec)[:2])
    sharding = inputs.sharding.update(spec=spec)
    return inputs.update(shape=(*inputs.shape[:2], *shape), dtype=dtype, sharding=sharding)


def _strong(types: Any) -> Any:
    return jax.tree.map(lambda t: t.update(weak_type=False), types)


def _run_types(static: _Static, operands: Operands) -> Any:
    inputs, steps = operands.inputs, operands.inputs.shape[2]
    outputs = _per_row(inputs, (steps, static.call.spec.output_size), inputs.dtype)
    saved = static.kernel.residual_types(static.call, steps) if static.save else ()
    residuals = tuple(_per_row(inputs, t.shape, t.dtype) for t in saved)
    return _strong((Results(operands.carry, outputs), residuals))


def _tangent_types(static: _Static, operands: Operands, saved: Any, tangents: Gradients) -> Results:
    return _strong(Results(operands.carry, saved[0]))


def _backward_types(static: _Static, operands: Operands, saved: Any, cotangents: Results) -> Any:
    def gradient(weight: Any) -> Any:
        own = static.weight_sets != weight.shape[0]  # Then they lie where their groups do.
        spec = tuple((operands.inputs if own else weight).sharding.spec)[:1]
        sharding = weight.sharding.update(spec=PartitionSpec(*spec))
        return weight.update(shape=(static.weight_sets, *weight.shape[1:]), sharding=sharding)

    weights = None if static.weight_sets is None else jax.tree.map(gradient, operands.weights)
    inputs = operands.inputs if static.for_inputs else None
    return _strong(Gradients(weights, inputs, operands.carry))


# Lowering.


def _launch_run(static: _Static, operands: Operands) -> Any:
    sets = groups.count(operands.weights)
    joined = Operands(operands.weights, *groups.regroup(operands[1:], sets))
    if static.save:
        results = static.kernel.forward(static.call, joined)
    else:
        results = static.kernel.infer(static.call, joined), ()
    return groups.regroup(results, len(operands.inputs))


def _launch_backward(static: _Static, operands: Operands, saved: Any, cotangents: Results) -> Any:
    kernel, call, sets = static.kernel, static.call, groups.count(operands.weights)
    count = max(sets, static.weight_sets or 1)
    joined = Operands(operands.weights, *groups.regroup(operands[1:], count))
    if not kernel.separable and (static.copied or count != sets):
        again = joined._replace(weights=groups.repeat(operands.weights, count))
        results, residuals = kernel.forward(call, again)
        saved = results.outputs, residuals
    outputs, residuals, cotangents = groups.regroup((*saved, cotangents), count)
    wanted = {"for_weights": static.weight_sets is not None, "for_inputs": static.for_inputs}
    gradients = kernel.backward(call, joined, outputs, residuals, cotangents, **wanted)
    weights, *rows = _keep_wanted(static, gradients)
    return Gradients(weights, *groups.regroup(rows, len(operands.inputs)))


def _kernel_runs(context: Any, platform: str, static: _Static, operands: Operands) -> bool:
    kernel, named = static.kernel, static.call.implementation is not None
    if not named and context.module_context.lowering_parameters.for_export:
        return False  # An exported program must run where jax_rnn is not installed.
    misplaced = choice.wrong_platform(kernel, platform)
    reason = misplaced or kernel.distrust(static.call, operands)
    if reason and named:
        raise choice.cannot_run(kernel.name, reason)
    if reason and not misplaced:
        choice.warn_once(kernel.name, reason)
    return reason is None


def _lower_run(context: Any, platform: str, static: _Static, operands: Operands) -> Rule:
    if not _kernel_runs(context, platform, static, operands):
        return _define_run
    if not partitioning.is_needed(context):
        return _launch_run

    def on_device(weight_sets: int | None, operands: Operands) -> Any:
        return None, _launch_run(static, operands)

    return lambda _, operands: partitioning.by_rows(on_device, None, operands)[1]


def _lower_backward(
    context: Any, platform: str, static: _Static, operands: Operands, *_: Any
) -> Rule:
    if not _kernel_runs(context, platform, static, operands):
        return _define_backward
    if not partitioning.is_needed(context):
        return _launch_backward

    def on_device(weight_sets: int | None, *arguments: Any) -> Any:
        # Nothing promises that the compiler splits this call as it did the forward one.
        local = dataclasses.replace(static, weight_sets=weight_sets, copied=True)
        weights, *rows = _launch_backward(local, *arguments)
        return weights, rows

    def launch(_: _Static, *arguments: Any) -> Gradients:
        weights, rows = partitioning.by_rows(on_device, static.weight_sets, *arguments)
        return Gradients(weights, *rows)

    return launch


# Batching.


def _merge_operands(operands: Operands, size: int, mesh_axis: Any) -> Operands:
    weights = groups.merge_weights(operands.weights, size, mesh_axis)
    return Operands(weights, *groups.merge(operands[1:], size, mesh_axis))


def _note_copies(static: _Static, saved: Any) -> _Static:
    return static if groups.is_mapped(saved) else dataclasses.replace(static, copied=True)


def _batch_run(static: _Static, size: int, mesh_axis: Any, operands: Operands) -> Any:
    return groups.split(_run(static, _merge_operands(operands, size, mesh_axis)), size)


def _batch_tangent(
    static: _Static, size: int, mesh_axis: Any, operands: Operands, saved: Any, tangents: Gradients
) -> Results:
    weights = groups.merge_weights(tangents.weights, size, mesh_axis)
    results = _tangent(
        _note_copies(static, saved),
        _merge_operands(operands, size, mesh_axis),
        groups.merge(saved, size, mesh_axis),
        Gradients(weights, *groups.merge(tangents[1:], size, mesh_axis)),
    )
    return groups.split(results, size)


def _batch_backward(
    static: _Static, size: int, mesh_axis: Any, operands: Operands, saved: Any, cotangents: Results
) -> Gradients:
    # Each mapped element keeps its own weight gradient, even if the weights are shared.
    sets = None if static.weight_sets is None else size * static.weight_sets
    gradients = _backward(
        dataclasses.replace(_note_copies(static, saved), weight_sets=sets),
        _merge_operands(operands, size, mesh_axis),
        *groups.merge((saved, cotangents), size, mesh_axis),
    )
    return groups.split(gradients, size)


_run = TreePrimitive(
    "jax_rnn_run", types=_run_types, definition=_define_run, batch=_batch_run, lower=_lower_run
)
_tangent = TreePrimitive(
    "jax_rnn_tangent",
    types=_tangent_types,
    definition=_define_tangent,
    batch=_batch_tangent,
    lower=lambda *_: _define_tangent,
)
_backward = TreePrimitive(
    "jax_rnn_transpose",
    types=_backward_types,
    definition=_define_backward,
    batch=_batch_backward,
    lower=_lower_backward,
)
partitioning.allow(_run.primitive, _backward.primitive)


# Differentiation.


def _is_symbolic(leaf: Any) -> bool:
    return type(leaf) is ad.Zero or ad.is_undefined_primal(leaf)


def _leaves(tree: Any) -> list[Any]:
    return jax.tree.leaves(tree, is_leaf=_is_symbolic)


def _as_arrays(tangents: Any) -> Any:
    return jax.tree.map(ad.instantiate_zeros, tangents, is_leaf=_is_symbolic)


def _unless_zero(tangents: Any) -> Any:
    return None if all(map(_is_symbolic, _leaves(tangents))) else _as_arrays(tangents)


def _run_jvp(primals: Any, tangents: Any, *, tree: Any, static: _Static) -> Any:
    if static.save:  # A second derivative. The residuals must still be the kernel's.
        changes = _run.jvp_by_definition(primals, tangents, tree=tree, static=static)[1]
        return _run.primitive.bind(*primals, tree=tree, static=static), changes
    (operands,), (dots,) = jax.tree.unflatten(tree, primals), jax.tree.unflatten(tree, tangents)
    results, residuals = _run(dataclasses.replace(static, save=True), operands)
    moving = Gradients(
        _unless_zero(dots.weights), _unless_zero(dots.inputs), _as_arrays(dots.carry)
    )
    changes = _tangent(static, operands, (results.outputs, residuals), moving)
    return jax.tree.leaves(results), jax.tree.leaves(changes)


def _tangent_transpose(cotangents: Any, *leaves: Any, tree: Any, static: _Static) -> list[Any]:
    operands, saved, tangents = jax.tree.unflatten(tree, leaves)
    linear = [ad.is_undefined_primal(leaf) for leaf in _leaves(tangents)]
    weights = [leaf for leaf in _leaves(tangents.weights) if ad.is_undefined_primal(leaf)]
    wanted = dataclasses.replace(
        static,
        weight_sets=weights[0].aval.shape[0] if weights else None,
        for_inputs=ad.is_undefined_primal(tangents.inputs),
    )
    *carry, outputs = cotangents
    carry = jax.tree.unflatten(jax.tree.structure(operands.carry), _as_arrays(carry))
    gradients = _backward(wanted, operands, saved, Results(carry, _unless_zero(outputs)))
    flat: list[Any] = []
    for tangent, gradient in zip(tangents, gradients, strict=True):
        flat += [None] * len(_leaves(tangent)) if gradient is None else jax.tree.leaves(gradient)
    fixed = [None] * (len(leaves) - len(linear))
    return fixed + [value if keep else None for value, keep in zip(flat, linear, strict=True)]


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
partial_eval.dce_rules[_run.primitive] = _drop_unused_residuals
