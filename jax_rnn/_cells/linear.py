"""The matrix product that the built-in cells are written with."""

import abc
from typing import Self

import jax
import jax.numpy as jnp


class Matrix(abc.ABC):
    """Stands in for an `[out, in]` array of weights, and changes how a product with it is made.

    Rounding, layer normalization and recurrent dropout reach a cell's products in this way, so its
    `step` need not know of them.
    """

    @abc.abstractmethod
    def times(self, v: jax.Array) -> jax.Array:
        """The product with `[..., in]` vectors."""

    @abc.abstractmethod
    def __getitem__(self, rows: slice) -> Self:
        """The matrix that gives only these outputs."""


def linear(weight: jax.Array | Matrix, v: jax.Array, bias: jax.Array | None = None) -> jax.Array:
    """`W v + b`, for an `[out, in]` matrix and `[..., in]` vectors."""
    if isinstance(weight, Matrix):
        return add_bias(weight.times(v), bias)
    # For a single row, XLA would really transpose the weights, at every step of a loop.
    is_single_row = v.size == v.shape[-1]
    return add_bias(jnp.inner(v, weight) if is_single_row else v @ weight.T, bias)


def add_bias(sums: jax.Array, bias: jax.Array | None) -> jax.Array:
    """`sums + bias`, which also holds where JAX is told to promote no ranks."""
    return sums if bias is None else sums + jnp.broadcast_to(bias, sums.shape)
