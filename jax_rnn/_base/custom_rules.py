"""Finds what a jaxpr's derivatives depend on beyond its equations: custom rules, wherever they are.

A rule is a Python function that JAX calls only when it differentiates. Until it has been traced,
nothing shows its effects, the arrays that it closes over, or the rules that it calls in turn.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_rnn._base import compat
from jax_rnn._base.lists import replaced
from jax_rnn._base.sharding import zeros_of_type

JVP, VJP = "custom_jvp_call", "custom_vjp_call"

# Beside those of `jax.lax` and `jax.random`, the primitives whose derivatives are known to be JAX's
# own, and to come from nothing but the jaxprs among their parameters.
_PLAIN = frozenset(
    """add_any call closed_call debug_callback debug_print device_put dim_as_value dimension_size
    ffi_call io_callback jit layout_constraint mesh_cast name pure_callback pvary remat2 reshard
    shard_map sharding_constraint stop_gradient zeros_like""".split()  # noqa: SIM905
)


def has_rule(eqn: Any) -> bool:
    """Whether the equation is a call of a `custom_jvp` or a `custom_vjp` function."""
    return eqn.primitive.name in (JVP, VJP)


def is_unknown(eqn: Any) -> bool:
    """Whether the primitive may hide a rule that cannot be traced here."""
    is_plain = eqn.primitive.name in _PLAIN or eqn.primitive in compat.array_primitives()
    return not is_plain and not has_rule(eqn)


def trace_rule(eqn: Any) -> Any:
    """The rule of a call, as a closed jaxpr. None if it raises, as a rule that refuses does.

    The jaxpr takes the call's operands and a list of seeds, and gives its results and a list of
    derivatives. For a `custom_jvp` the seeds are tangents of the `_differentiable` operands, and
    for a `custom_vjp` they are cotangents of the inexact results.
    """
    operands = [var.aval for var in eqn.invars]
    differentiable, inexact = _differentiable(eqn), _inexact(eqn.outvars)

    def with_derivatives(operands: list[jax.Array], seeds: list[jax.Array]) -> Any:
        def call(moving: list[jax.Array]) -> Any:
            results = compat.bind(eqn, replaced(operands, differentiable, moving))
            return list(itertools.compress(results, inexact)), results

        moving = list(itertools.compress(operands, differentiable))
        if eqn.primitive.name == JVP:
            _, tangents, results = jax.jvp(call, [moving], [seeds], has_aux=True)
            return results, tangents
        _, pull_back, results = jax.vjp(call, moving, has_aux=True)
        return results, pull_back(seeds)[0]

    try:
        return jax.make_jaxpr(with_derivatives)(operands, _seed_types(eqn))
    except Exception:  # It is the user's code, and matters only if JAX comes to call it.
        return None


def _inexact(variables: Iterable[Any]) -> list[bool]:
    return [jnp.issubdtype(var.aval.dtype, jnp.inexact) for var in variables]


def _differentiable(eqn: Any) -> list[bool]:
    closed_over = eqn.params["num_consts"]
    return [False] * closed_over + _inexact(eqn.invars[closed_over:])


def _seed_types(eqn: Any) -> list[Any]:
    if eqn.primitive.name == JVP:
        return [var.aval for var in itertools.compress(eqn.invars, _differentiable(eqn))]
    return [var.aval for var in itertools.compress(eqn.outvars, _inexact(eqn.outvars))]


def with_rules(eqns: Sequence[Any], callers: frozenset[str] = frozenset()) -> Iterator[Any]:
    """Yields each equation at any depth, in rules too, with its traced rule or None.

    A rule is not traced if it is known to be JAX's, or again inside itself.
    """
    for eqn in eqns:
        is_new = has_rule(eqn) and compat.rule_source(eqn) not in callers
        rule = trace_rule(eqn) if is_new and not compat.has_stock_rule(eqn) else None
        yield eqn, rule
        for inner in compat.jaxprs_in_params(eqn.params):
            yield from with_rules(inner.eqns, callers)
        if rule is not None:
            yield from with_rules(rule.jaxpr.eqns, callers | {compat.rule_source(eqn)})


def has_effects(eqns: Sequence[Any]) -> bool:
    """Whether running the equations or their derivatives does more than give results."""
    return any(eqn.effects or eqn.primitive.name == "rng_uniform" for eqn, _ in with_rules(eqns))


def may_be_nonlinear(eqn: Any) -> bool:
    """Whether its gradient for a sum of cotangents may differ from the sum of their gradients."""
    return any(each.primitive.name == VJP or is_unknown(each) for each, _ in with_rules([eqn]))


class OpenedCall(NamedTuple):
    """A call whose rule closes over no tracer."""

    jaxpr: Any  # Of the closure and then the call's operands.
    closure: list[jax.Array]


def with_closure_as_operands(eqn: Any) -> OpenedCall | None:
    """If the call's rule closes over tracers, the same call with those as operands.

    A kernel's derivatives may be traced while it is lowered, when those tracers are long gone.
    """
    rule = None if not has_rule(eqn) or compat.has_stock_rule(eqn) else trace_rule(eqn)
    if rule is None or not any(isinstance(const, jax.core.Tracer) for const in rule.consts):
        return None
    jaxpr, count = compat.without_constants(rule), len(eqn.outvars)
    differentiable, inexact = _differentiable(eqn), _inexact(eqn.outvars)

    def primal(closure: list[jax.Array], operands: list[jax.Array]) -> list[jax.Array]:
        inner = eqn.params["call_jaxpr"]
        return compat.eval_jaxpr(inner.jaxpr, inner.consts, *operands)

    def run_rule(arguments: Any, seeds: Iterable[jax.Array]) -> Any:
        closure, operands = arguments
        results = compat.eval_jaxpr(jaxpr, closure, *operands, *seeds)
        return results[:count], results[count:]

    def jvp(arguments: Any, tangents: Any) -> Any:
        results, changes = run_rule(arguments, itertools.compress(tangents[1], differentiable))
        zeros = [zeros_of_type(var.aval.to_tangent_aval()) for var in eqn.outvars]
        return results, replaced(zeros, inexact, changes)

    def forward(*arguments: Any) -> Any:
        return run_rule(arguments, map(zeros_of_type, _seed_types(eqn)))[0], arguments

    def backward(arguments: Any, cotangents: list[jax.Array]) -> Any:
        gradients = run_rule(arguments, itertools.compress(cotangents, inexact))[1]
        return None, replaced([None] * len(differentiable), differentiable, gradients)

    call: Any
    if eqn.primitive.name == JVP:
        call = jax.custom_jvp(primal)
        call.defjvp(jvp)
    else:
        call = jax.custom_vjp(primal)
        call.defvjp(forward, backward)
    closure = list(map(jax.lax.stop_gradient, rule.consts))
    return OpenedCall(jax.make_jaxpr(call)(closure, [var.aval for var in eqn.invars]), closure)
