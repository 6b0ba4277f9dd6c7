"""Where one matrix lies in the arrays of a `PackedCell`, and what a product with it means."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_rnn._cells.linear import linear
from jax_rnn._cells.rounded import with_rounded_matrices
from jax_rnn._weights.packed import Layout, PackedCell, unpack_cell

_MATRICES = ("w_ih", "w_hh")


class PackedPlace(NamedTuple):
    """One of the two matrices of a cell that the CPU kernel runs."""

    layout: Layout
    field: str

    @property
    def columns(self) -> int:
        """The width of a product."""
        return dict(self.layout.shapes)[self.field][0]

    @property
    def depth(self) -> int:
        """The width of the vectors that it multiplies."""
        return dict(self.layout.shapes)[self.field][1]

    @property
    def first_byte(self) -> int:
        """In `PackedCell.matrices`."""
        before = self.layout.matrix_sizes()[: _MATRICES.index(self.field)]
        return sum(before) * self.layout.stored_dtype.itemsize

    @property
    def size_in_bytes(self) -> int:
        """Of its panels."""
        panels = self.layout.panels((self.columns, self.depth))
        return math.prod(panels) * self.layout.stored_dtype.itemsize

    def scales_and_balance(self, vectors: jax.Array) -> jax.Array:
        """For int8, those parts of `PackedCell.vectors` end to end."""
        sizes, kinds = self.layout.vector_sizes(), 1 + self.layout.is_balanced
        first = len(sizes) - kinds * len(_MATRICES) + _MATRICES.index(self.field)
        numbers = range(first, len(sizes), len(_MATRICES))
        parts = [vectors[sum(sizes[:n]) : sum(sizes[: n + 1])] for n in numbers]
        ones = [] if self.layout.is_balanced else [jnp.ones(self.depth, vectors.dtype)]
        return jnp.concatenate(parts + ones)

    def times(self, v: jax.Array, matrices: jax.Array, vectors: jax.Array) -> jax.Array:
        """The product as the scan forms it."""
        has_vectors = bool(self.layout.vector_sizes())
        cell = PackedCell(matrices, vectors if has_vectors else None, self.layout)
        params = unpack_cell(cell, v.dtype)
        if self.layout.product_dtype != "float32":
            params = with_rounded_matrices(params, self.layout.product_dtype)  # type: ignore[arg-type]
        return linear(getattr(params, self.field), v)
