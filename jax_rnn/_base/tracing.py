"""Traces a user's function afresh, and recognizes the program if it has been seen before.

`jax.jit` recognizes a function by its identity. That compiles a new closure at each call, and gives
an old closure the weights that it had at its first call.
"""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend import core

from jax_rnn._base import compat, custom_rules
from jax_rnn._base.sharding import on_mesh_of
from jax_rnn._base.types import PyTree

Result = TypeVar("Result")


class Traced:
    """A function's program. Two are equal if they compute the same from the same constants."""

    def __init__(self, closed: Any, in_tree: Any, out_types: PyTree) -> None:
        self.jaxpr, self.in_tree = compat.without_constants(closed), in_tree
        self.out_tree = jax.tree.structure(out_types)
        self._may_be_differentiated = compat.is_transforming()

    @functools.cached_property
    def _rules(self) -> Hashable:
        """A key for the custom derivatives. None if there is none that holds all of them."""
        if not self._may_be_differentiated:
            return "not needed"
        described = []
        for eqn, rule in custom_rules.with_rules(self.jaxpr.eqns):
            is_ours = eqn.primitive.name.startswith("jax_rnn_")  # Its parameters name its kernel.
            # JAX keeps the trace of a JVP, but calls a backward rule anew each time.
            is_open = eqn.primitive.name == custom_rules.VJP or custom_rules.is_unknown(eqn)
            if (is_open and not is_ours) or (rule is not None and has_tracers(rule.consts)):
                return None
            if custom_rules.has_rule(eqn):
                described.append((compat.rule_source(eqn), describe(rule)))
        return tuple(described)

    @functools.cached_property
    def _key(self) -> Hashable:
        return describe(self.jaxpr), self._rules, self.in_tree, self.out_tree

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Traced) and self._key == other._key

    def __call__(self, constants: Sequence[jax.Array], *arguments: PyTree) -> PyTree:
        results = compat.eval_jaxpr(self.jaxpr, constants, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(self.out_tree, results)

    @property
    def can_be_kept(self) -> bool:
        """Whether a later trace that equals this one is sure to have the same derivatives."""
        return self._rules is not None

    @property
    def variables(self) -> tuple[list[Any], list[Any]]:
        """Those of the constants and of the arguments. Newer JAX lists them all as arguments."""
        variables = [*self.jaxpr.constvars, *self.jaxpr.invars]
        count = len(variables) - self.in_tree.num_leaves
        return variables[:count], variables[count:]

    @property
    def argument_types(self) -> PyTree:
        """The abstract values of the arguments."""
        return jax.tree.unflatten(self.in_tree, [var.aval for var in self.variables[1]])

    @property
    def result_types(self) -> PyTree:
        """The abstract values of the results."""
        return jax.tree.unflatten(self.out_tree, [var.aval for var in self.jaxpr.outvars])


def trace(function: Callable[..., PyTree], *arguments: PyTree) -> tuple[Traced, list[jax.Array]]:
    """Calls `function` once, on arrays or their types.

    Returns the program, and the arrays that the function closed over.
    """
    # JAX remembers a function's trace by its identity too, so it is shown a new one.
    closed, types = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*arguments)
    return Traced(closed, jax.tree.structure(arguments), types), list(closed.consts)


def fingerprint(function: Callable[..., PyTree], *arguments: PyTree) -> Hashable:
    """A key for all that `function` now computes, or None if a program of it must not be kept."""
    traced, constants = trace(function, *arguments)
    if has_tracers(constants) or not traced.can_be_kept:
        return None
    return traced, describe(constants)


def nested_equations(eqns: Sequence[Any]) -> Iterator[Any]:
    """A jaxpr's equations, and all that those hold."""
    for eqn in eqns:
        yield eqn
        for inner in compat.jaxprs_in_params(eqn.params):
            yield from nested_equations(inner.eqns)


def has_tracers(tree: PyTree) -> bool:
    """Whether a transformation is following any leaf."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def call_cached(function: Callable[..., Result], *arguments: PyTree) -> Result:
    """Calls `function` on pytrees of arrays. An eager call compiles only what is new."""
    if compat.is_on("jax_disable_jit"):
        return function(*arguments)
    with on_mesh_of(arguments):
        if has_tracers(arguments):
            return function(*arguments)
        traced, constants = trace(function, *arguments)
    run = compiled(traced) if traced.can_be_kept else traced
    return run(constants, *arguments)


@functools.lru_cache(maxsize=256)
def compiled(program: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit` of the first program that equalled this one."""
    return jax.jit(lambda *arguments: program(*arguments), inline=True)


class _Same:
    """Equal only for the very same object, which it keeps alive."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.value is other.value


def describe(value: Any) -> Hashable:
    """A key for a jaxpr, or for any parameter in it. It leaves out custom rules."""
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        constants = describe(list(getattr(value, "consts", ())))
        return _describe_jaxpr(getattr(value, "jaxpr", value)), constants
    if isinstance(value, list | tuple):
        return type(value), *map(describe, value)
    # As numbers, -0.0 would equal 0.0, and NaN nothing.
    if isinstance(value, float | complex) or _is_on_host(value):
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()
    try:
        hash(value)
    except TypeError:
        return _Same(value)
    return type(value).__name__, value


def _is_on_host(value: object) -> bool:
    """JAX wraps the NumPy arrays that a trace closes over in a type of its own."""
    return hasattr(type(value), "__array__") and not isinstance(value, jax.Array)


def _describe_jaxpr(jaxpr: Any) -> Hashable:
    numbers: dict[Any, int] = {}

    def name(var: Any) -> Hashable:
        if isinstance(var, core.Literal):
            return var.aval, describe(np.asarray(var.val))
        return var.aval, numbers.setdefault(var, len(numbers))

    def equation(eqn: Any) -> Hashable:
        params = [item for item in eqn.params.items() if item[0] not in compat.rule_names(eqn)]
        return eqn.primitive, describe(params), *map(name, eqn.invars + eqn.outvars)

    inputs = tuple(map(name, [*jaxpr.constvars, *jaxpr.invars]))
    return inputs, tuple(map(equation, jaxpr.eqns)), tuple(map(name, jaxpr.outvars))
