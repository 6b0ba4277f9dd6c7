"""Joins the two passes to every JAX transformation, in the manner of `_transforms/autodiff.py`.

That module's kernels have weights and residuals, and are split over devices by rows alone. Here
there are neither weights nor residuals, so `vmap` only adds rows, and heads can be split too.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jax_rnn._backends.matrix import lowering
from jax_rnn._backends.matrix.definition import Flags, Operands, Options, Results, scan
from jax_rnn._base import compat
from jax_rnn._base.sharding import vary_like
from jax_rnn._base.types import PyTree
from jax_rnn._transforms import groups
from jax_rnn._transforms.primitive import Rule, TreePrimitive


def run(options: Options, operands: Operands, flags: Flags) -> Results:
    """Runs the call on the implementation that serves it, differentiably."""
    operands, flags = vary_like((operands, flags), operands, flags)
    return (scan if options.implementation == "xla" else _run)(options, operands, flags)


class _Pullback(NamedTuple):
    """The parameter of the backward primitive."""

    options: Options
    wanted: Operands  # True for each gradient that it returns, and None for the others.


# Definitions. In tangents, cotangents and gradients, None stands for zero or unwanted.


def _where_present(pattern: PyTree, tree: PyTree, other: PyTree = None) -> PyTree:
    """The leaves of `tree` where `pattern` has any, and elsewhere None or those of `other`."""
    return jax.tree.map(
        lambda mark, leaf, *rest: (rest[0] if rest else None) if mark is None else leaf,
        *(pattern, tree, *([] if other is None else [other])),
        is_leaf=lambda leaf: leaf is None,
    )


def _scan_of(options: Options, operands: Operands, flags: Flags, moving: Operands) -> Results:
    return scan(options, _where_present(moving, moving, operands), flags)


def _define_tangent(
    options: Options, operands: Operands, flags: Flags, tangents: Operands
) -> Results:
    function = functools.partial(_scan_of, options, operands, flags)
    return jax.jvp(function, [_where_present(tangents, operands)], [tangents])[1]


def _define_backward(
    static: _Pullback, operands: Operands, flags: Flags, cotangents: Results
) -> Operands:
    def used_results(moving: Operands) -> Results:
        return _where_present(cotangents, _scan_of(static.options, operands, flags, moving))

    return jax.vjp(used_results, _where_present(static.wanted, operands))[1](cotangents)[0]


def _strong(types: PyTree) -> PyTree:
    return jax.tree.map(lambda t: t.update(weak_type=False), types)


def _result_types(_: Options, operands: Operands, *others: PyTree) -> Results:
    return _strong(Results(operands.state, operands.inputs.value))


def _gradient_types(static: _Pullback, operands: Operands, *others: PyTree) -> Operands:
    return _strong(_where_present(static.wanted, operands))


def _lower_run(context: Any, platform: str, options: Options, operands: Operands, _: Flags) -> Rule:
    return lowering.pass_for("forward", context, platform, options, operands)


def _lower_backward(
    context: Any, platform: str, static: _Pullback, operands: Operands, *_: PyTree
) -> Rule:
    run_pass = lowering.pass_for("backward", context, platform, static.options, operands)

    def launch(static: _Pullback, operands: Operands, flags: Flags, d_results: Results) -> Operands:
        zeros = Results(jnp.zeros_like(operands.state), jnp.zeros_like(operands.inputs.value))
        if d_results.outputs is None:  # Then nothing depends on the query, which may be NaN.
            query = jnp.zeros_like(operands.inputs.query)
            operands = operands._replace(inputs=operands.inputs._replace(query=query))
        filled = _where_present(d_results, d_results, zeros)
        return _where_present(static.wanted, run_pass(static.options, operands, flags, filled))

    return launch


def _primitive(name: str, types: Rule, definition: Rule, lower: Rule) -> TreePrimitive:
    def batch(static: Any, size: int, *arguments: PyTree) -> PyTree:
        results = primitive(static, *groups.merge(arguments, size))
        return jax.tree.map(lambda a: a.reshape(size, a.shape[0] // size, *a.shape[1:]), results)

    primitive = TreePrimitive(name, types=types, definition=definition, batch=batch, lower=lower)
    return primitive


_run = _primitive("jax_rnn_matrix_run", _result_types, scan, _lower_run)
_tangent = _primitive(
    "jax_rnn_matrix_tangent", _result_types, _define_tangent, lambda *_: _define_tangent
)
_backward = _primitive(
    "jax_rnn_matrix_transpose", _gradient_types, _define_backward, _lower_backward
)
compat.lower_with_devices(_run.primitive, _backward.primitive)


# Differentiation.


def _without_zeros(leaves: Any) -> list[Any]:
    return [None if type(leaf) is ad.Zero else leaf for leaf in leaves]


def _linear_ones(tree: PyTree) -> PyTree:
    def mark(leaf: Any) -> bool | None:
        return ad.is_undefined_primal(leaf) or None

    return jax.tree.map(mark, tree, is_leaf=ad.is_undefined_primal)


def _as_cotangents(leaves: Any, last: PyTree, values: PyTree) -> list[Any]:
    """One entry for each of a primitive's operands, given those of its last argument."""
    structure: Any = jax.tree.structure(last, is_leaf=ad.is_undefined_primal)
    entries = structure.flatten_up_to(_where_present(_linear_ones(last), values))
    return [None] * (len(leaves) - len(entries)) + entries


def _run_jvp(primals: Any, tangents: Any, *, tree: Any, static: Options) -> Any:
    operands, flags = jax.tree.unflatten(tree, primals)
    moving = jax.tree.unflatten(tree, _without_zeros(tangents))[0]
    results = _run(static, operands, flags)
    changes: list[Any] = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    if jax.tree.leaves(moving):
        state, outputs = _tangent(static, operands, flags, moving)
        state_moves = jax.tree.leaves((moving.state, moving.inputs[1:]))
        changes = [state if state_moves else changes[0], outputs]
    return list(results), changes


def _tangent_transpose(cotangents: Any, *leaves: Any, tree: Any, static: Options) -> list[Any]:
    operands, flags, tangents = jax.tree.unflatten(tree, leaves)
    d_results, wanted = Results(*_without_zeros(cotangents)), _linear_ones(tangents)
    if d_results.outputs is None:
        wanted = wanted._replace(inputs=wanted.inputs._replace(query=None))
    if not jax.tree.leaves(wanted) or not jax.tree.leaves(d_results):
        return [None] * len(leaves)
    gradients = _backward(_Pullback(static, wanted), operands, flags, d_results)
    return _as_cotangents(leaves, tangents, gradients)


def _backward_transpose(cotangents: Any, *leaves: Any, tree: Any, static: _Pullback) -> list[Any]:
    operands, flags, d_results = jax.tree.unflatten(tree, leaves)
    arrays = map(ad.instantiate_zeros, cotangents)
    tangents = jax.tree.unflatten(jax.tree.structure(static.wanted), arrays)
    return _as_cotangents(leaves, d_results, _tangent(static.options, operands, flags, tangents))


ad.primitive_jvps[_run.primitive] = _run_jvp
ad.primitive_transposes[_tangent.primitive] = _tangent_transpose
ad.primitive_transposes[_backward.primitive] = _backward_transpose
