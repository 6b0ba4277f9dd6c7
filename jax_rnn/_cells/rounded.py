"""Rounds both factors of a cell's matrix products, for `product_dtype` and packed weights."""

import dataclasses
from collections.abc import Callable
from typing import Self

import jax
from jax import lax
from jax.extend import core

from jax_rnn._base import compat
from jax_rnn._base.replacing import call_replacing
from jax_rnn._base.rounding import Narrow, rounded
from jax_rnn._base.types import PyTree
from jax_rnn._cells.linear import Matrix, linear
from jax_rnn._cells.matrix_step import is_in_matrix_step
from jax_rnn._checks.arrays import is_float
from jax_rnn._params import CellParams
from jax_rnn._weights.balance import BalancedMatrix


@dataclasses.dataclass(frozen=True, eq=False)
class _RoundedMatrix(Matrix):
    """Weights that are rounded already, and that round each vector which they multiply."""

    weight: jax.Array
    balance: jax.Array | None  # Scales each feature before it is rounded.
    dtype: Narrow

    def times(self, v: jax.Array) -> jax.Array:
        if self.balance is not None:
            v = v * lax.broadcast_to_rank(self.balance, v.ndim)
        return linear(self.weight, rounded(v, self.dtype))

    def __getitem__(self, rows: slice) -> Self:
        return dataclasses.replace(self, weight=self.weight[rows])


def with_rounded_matrices(params: CellParams, dtype: Narrow) -> CellParams:
    """A gated cell's parameters, with matrices that round the factors of their products."""

    def rounding(weight: jax.Array | BalancedMatrix | None) -> PyTree:
        if weight is None:
            return None
        if isinstance(weight, BalancedMatrix):
            return _RoundedMatrix(weight.matrix, weight.balance, dtype)
        # Only `pack` gives int8, and it has rounded the weights.
        return _RoundedMatrix(weight if dtype == "int8" else rounded(weight, dtype), None, dtype)

    return params._replace(
        w_ih=rounding(params.w_ih), w_hh=rounding(params.w_hh), w_hr=rounding(params.w_hr)
    )


def call_rounded(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Calls any `function` with both factors of each matrix product rounded to bfloat16."""
    return call_replacing("dot_general", _rounded_product, function, *arguments)


def _rounded_product(eqn: core.JaxprEqn, *factors: jax.Array) -> list[jax.Array]:
    if is_in_matrix_step(eqn):  # Its kernels keep the state in float32.
        return compat.bind(eqn, factors)
    narrow = [rounded(v, "bfloat16") if is_float(jax.typeof(v)) else v for v in factors]
    return compat.bind(eqn, narrow)
