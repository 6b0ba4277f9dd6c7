"""A cell whose products round their factors, as a cell like any other."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from jax_rnn._base import compat
from jax_rnn._base.rounding import Narrow, rounded
from jax_rnn._base.tracing import nested_equations
from jax_rnn._base.types import Activation, PyTree, StepFn
from jax_rnn._cells.gated import GatedCell
from jax_rnn._cells.protocol import Cell, Linear
from jax_rnn._cells.varied import VariedCell
from jax_rnn._checks.arrays import is_float
from jax_rnn._weights.balance import BalancedMatrix


@dataclasses.dataclass(frozen=True)
class _RoundedLinears(Cell[Any]):
    """For a cell that makes all its products through `Linear`."""

    base: Cell[Any]
    dtype: Narrow

    def init(self, key: jax.Array, input_size: int, dtype: np.dtype) -> PyTree:
        return self.base.init(key, input_size, dtype)

    def step(self, params: PyTree, carry: PyTree, x: PyTree) -> tuple[PyTree, jax.Array]:
        return self.bind(params)(carry, x)

    def input_map(self, params: PyTree, linear: Linear) -> Callable[[PyTree], PyTree]:
        return self.base.input_map(params, self._rounding(linear))

    def recurrence(self, params: PyTree, linear: Linear) -> StepFn:
        return self.base.recurrence(params, self._rounding(linear))

    def _rounding(self, linear: Linear) -> Linear:
        def rounding(weight: jax.Array | BalancedMatrix, bias: jax.Array | None) -> Activation:
            if isinstance(weight, BalancedMatrix):
                of_balanced = rounding(weight.matrix, bias)
                return lambda v: of_balanced(v * lax.broadcast_to_rank(weight.balance, v.ndim))
            # Only `pack` gives int8, and it has rounded the weights.
            product = linear(weight if self.dtype == "int8" else rounded(weight, self.dtype), bias)
            return lambda v: product(rounded(v, self.dtype))

        return rounding


@dataclasses.dataclass(frozen=True)
class _RoundedDots(Cell[Any]):
    """For any other, in bfloat16: its products are found by tracing."""

    base: Cell[Any]

    def init(self, key: jax.Array, input_size: int, dtype: np.dtype) -> PyTree:
        return self.base.init(key, input_size, dtype)

    def step(self, params: PyTree, carry: PyTree, x: PyTree) -> tuple[PyTree, jax.Array]:
        return call_rounded(lambda *a: self.base.step(params, *a), carry, x)


def call_rounded(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Calls `function` with both factors of each matrix product rounded to bfloat16."""
    closed, types = jax.make_jaxpr(function, return_shape=True)(*arguments)
    results = _run_rounded(closed, jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(types), results)


def _run_rounded(closed: core.ClosedJaxpr, arguments: Sequence[jax.Array]) -> list[jax.Array]:
    """It looks inside `jit`, but not inside control flow or functions with custom derivatives."""
    jaxpr = closed.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))

    def read(var: core.Var | core.Literal) -> jax.Array:
        return var.val if isinstance(var, core.Literal) else known[var]

    for eqn in jaxpr.eqns:
        values = list(map(read, eqn.invars))
        if eqn.primitive is lax.dot_general_p:
            values = [rounded(v, "bfloat16") if is_float(jax.typeof(v)) else v for v in values]
        inner = nested_equations([eqn]) if eqn.primitive.name == "jit" else ()
        if any(each.primitive is lax.dot_general_p for each in inner):
            results = _run_rounded(eqn.params["jaxpr"], values)
        else:
            results = compat.bind(eqn, values)
        known.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def with_rounded_products(cell: Cell[Any], dtype: Narrow) -> Cell[Any]:
    """The cell, with both factors of each matrix product rounded to `dtype`."""
    if isinstance(cell, GatedCell | VariedCell):
        return _RoundedLinears(cell.spec, cell, dtype)
    return _RoundedDots(cell.spec, cell)
