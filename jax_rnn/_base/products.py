"""Finds a function's matrix products by tracing it, and makes them in another way."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
from jax import lax
from jax.extend import core

from jax_rnn._base import compat
from jax_rnn._base.tracing import nested_equations
from jax_rnn._base.types import PyTree

# Given the equation of a `dot_general` and its two factors, returns their product.
Multiply: TypeAlias = Callable[[core.JaxprEqn, jax.Array, jax.Array], jax.Array]


def call_with_products(
    multiply: Multiply, function: Callable[..., PyTree], *arguments: PyTree
) -> PyTree:
    """Calls `function`, with `multiply` making each matrix product.

    It looks inside `jit`, but not inside control flow or functions with custom derivatives.
    """
    closed, types = jax.make_jaxpr(function, return_shape=True)(*arguments)
    results = _evaluate(multiply, closed, jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(types), results)


def _evaluate(
    multiply: Multiply, closed: core.ClosedJaxpr, arguments: Sequence[jax.Array]
) -> list[jax.Array]:
    jaxpr = closed.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))

    def read(var: core.Var | core.Literal) -> jax.Array:
        return var.val if isinstance(var, core.Literal) else known[var]

    for eqn in jaxpr.eqns:
        values = list(map(read, eqn.invars))
        if _is_product(eqn):
            results = [multiply(eqn, *values)]
        elif eqn.primitive.name == "jit" and any(map(_is_product, nested_equations([eqn]))):
            results = _evaluate(multiply, eqn.params["jaxpr"], values)
        else:
            results = compat.bind(eqn, values)
        known.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _is_product(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive is lax.dot_general_p
