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

from jax_rnn import _compat
from jax_rnn._sharding import on_mesh_of
from jax_rnn._types import PyTree

Result = TypeVar("Result")


class Traced:
    """A function's program. Two are equal if they compute the same from the same constants."""

    def __init__(self, closed: Any, in_tree: Any, out_types: PyTree, derivatives: bool) -> None:
        self.jaxpr, self.in_tree = _compat.without_constants(closed), in_tree
        self.out_tree = jax.tree.structure(out_types)
        self._derivatives = derivatives

    @functools.cached_property
    def _key(self) -> Hashable:
        return _describe(self.jaxpr, self._derivatives), self.in_tree, self.out_tree

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Traced) and self._key == other._key

    def __call__(self, constants: Sequence[jax.Array], *arguments: PyTree) -> PyTree:
        results = _compat.eval_jaxpr(self.jaxpr, constants, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(self.out_tree, results)

    @property
    def can_be_kept(self) -> bool:
        """Whether a later trace can equal this one, and it holds no rule that may hold a tracer."""
        return not self._derivatives or not any(
            map(_has_own_rule, nested_equations(self.jaxpr.eqns))
        )

    @property
    def result_types(self) -> PyTree:
        """The abstract values of the results."""
        return jax.tree.unflatten(self.out_tree, [var.aval for var in self.jaxpr.outvars])


def trace(
    function: Callable[..., PyTree], *arguments: PyTree, inputs: PyTree = None
) -> tuple[Traced, list[jax.Array]]:
    """Returns the program, and the arrays that the function closed over.

    Args:
        function: It is called once.
        arguments: Arrays, or their types.
        inputs: The arrays that the program will be run on, if `arguments` are only types.
    """
    # JAX remembers a function's trace by its identity too, so it is shown a new one.
    closed, types = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*arguments)
    derivatives = has_tracers((closed.consts, arguments, inputs))
    return Traced(closed, jax.tree.structure(arguments), types, derivatives), list(closed.consts)


def nested_equations(eqns: Sequence[Any]) -> Iterator[Any]:
    """A jaxpr's equations, and all that those hold."""
    for eqn in eqns:
        yield eqn
        for inner in _compat.jaxprs_in_params(eqn.params):
            yield from nested_equations(inner.eqns)


def _has_own_rule(eqn: Any) -> bool:
    return bool(_compat.rule_names(eqn)) and not _compat.has_stock_rule(eqn)


def has_tracers(tree: PyTree) -> bool:
    """Whether a transformation is following any leaf."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def call_cached(function: Callable[..., Result], *arguments: PyTree) -> Result:
    """Calls `function` on pytrees of arrays. An eager call compiles only what is new."""
    if _compat.is_on("jax_disable_jit"):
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


def _describe(value: Any, derivatives: bool) -> Hashable:
    """A key for a jaxpr, or for any parameter in it."""
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        constants = _describe(list(getattr(value, "consts", ())), derivatives)
        return _describe_jaxpr(getattr(value, "jaxpr", value), derivatives), constants
    if isinstance(value, list | tuple):
        return type(value), *(_describe(item, derivatives) for item in value)
    if isinstance(
        value, float | complex | np.generic | np.ndarray
    ):  # -0.0 equals 0.0, NaN nothing.
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()
    try:
        hash(value)
    except TypeError:
        return _Same(value)
    return value


def _describe_jaxpr(jaxpr: Any, derivatives: bool) -> Hashable:
    numbers: dict[Any, int] = {}

    def name(var: Any) -> Hashable:
        if isinstance(var, core.Literal):
            return var.aval, _describe(np.asarray(var.val), derivatives)
        return var.aval, numbers.setdefault(var, len(numbers))

    def equation(eqn: Any) -> Hashable:
        # Custom derivatives are new closures in each trace, and matter only when they are used.
        ignored = () if derivatives and _has_own_rule(eqn) else _compat.rule_names(eqn)
        params = [item for item in eqn.params.items() if item[0] not in ignored]
        return eqn.primitive, _describe(params, derivatives), *map(name, eqn.invars + eqn.outvars)

    inputs = tuple(map(name, [*jaxpr.constvars, *jaxpr.invars]))
    return inputs, tuple(map(equation, jaxpr.eqns)), tuple(map(name, jaxpr.outvars))
