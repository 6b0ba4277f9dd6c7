"""Finds the uses of a primitive in a function by tracing it, and computes them in another way."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
from jax.extend import core

from jax_rnn._base import compat
from jax_rnn._base.tracing import nested_equations
from jax_rnn._base.types import PyTree

# Given an equation and its operands, returns its results.
Replacement: TypeAlias = Callable[..., Sequence[jax.Array]]


def call_replacing(
    primitive: str, replacement: Replacement, function: Callable[..., PyTree], *arguments: PyTree
) -> PyTree:
    """Calls `function`, with `replacement` for each equation of the named primitive.

    It looks inside `jit`, but not inside control flow or functions with custom derivatives.
    """
    closed, types = jax.make_jaxpr(function, return_shape=True)(*arguments)
    results = _evaluate(primitive, replacement, closed, jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(types), results)


def _evaluate(
    primitive: str,
    replacement: Replacement,
    closed: core.ClosedJaxpr,
    arguments: Sequence[jax.Array],
) -> list[jax.Array]:
    jaxpr = closed.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))

    def read(var: core.Var | core.Literal) -> jax.Array:
        return var.val if isinstance(var, core.Literal) else known[var]

    def holds_it(eqn: core.JaxprEqn) -> bool:
        return any(each.primitive.name == primitive for each in nested_equations([eqn]))

    for eqn in jaxpr.eqns:
        values = list(map(read, eqn.invars))
        if eqn.primitive.name == primitive:
            results = replacement(eqn, *values)
        elif eqn.primitive.name == "jit" and holds_it(eqn):
            results = _evaluate(primitive, replacement, eqn.params["jaxpr"], values)
        else:
            results = compat.bind(eqn, values)
        known.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))
