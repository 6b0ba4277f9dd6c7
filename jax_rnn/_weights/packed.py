"""One cell's packed parameters, and the way there and back in plain JAX.

The layout is that of ffi/cpu/formats/products.h and ffi/cpu/cells/layer.h.
"""

import dataclasses
import json
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_rnn._base.rounding import quantize
from jax_rnn._base.types import Shape
from jax_rnn._params import CellParams
from jax_rnn._weights.balance import BalancedMatrix, column_balance

_PANEL = 16  # Output units that lie side by side.
_WORD_BYTES = 4  # A unit's weights alternate with its neighbours' in pieces of this size.
_INT8_EXCESS = 128  # Processors multiply an unsigned byte by a signed one.
_MATRICES, _VECTORS = ("w_ih", "w_hh", "w_hr"), ("b_ih", "b_hh", "peephole")


class Layout(NamedTuple):
    """All that is static about a packed cell."""

    cell: str  # The name of the spec's class.
    shapes: tuple[tuple[str, Shape], ...]  # Of the fields of its `CellParams`.
    product_dtype: str
    param_dtype: str  # What the parameters had, and what decides the outputs' type.
    is_balanced: bool = False  # Whether int8 has a balance for each column of each matrix.

    def fields(self, names: tuple[str, ...]) -> list[tuple[str, Shape]]:
        """Those of `names` that the cell has, with their shapes."""
        shapes = dict(self.shapes)
        return [(name, shapes[name]) for name in names if name in shapes]

    @property
    def stored_dtype(self) -> np.dtype:
        """The type of `PackedCell.matrices`."""
        return jnp.dtype("uint8" if self.product_dtype == "int8" else self.product_dtype)

    def panels(self, shape: Shape) -> Shape:
        """A matrix's `[panels, words, units in a panel, weights in a word]`."""
        each = max(1, _WORD_BYTES // self.stored_dtype.itemsize)
        return -(-shape[0] // _PANEL), -(-shape[1] // each), _PANEL, each

    def matrix_sizes(self) -> list[int]:
        """The pieces of `PackedCell.matrices`."""
        return [math.prod(self.panels(shape)) for _, shape in self.fields(_MATRICES)]

    def vector_sizes(self) -> list[int]:
        """The pieces of `PackedCell.vectors`."""
        scaled = self.fields(_MATRICES) if self.product_dtype == "int8" else []
        scales = [self.panels(shape)[0] * _PANEL for _, shape in scaled]
        balances = [shape[1] for _, shape in scaled] if self.is_balanced else []
        return [math.prod(shape) for _, shape in self.fields(_VECTORS)] + scales + balances


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PackedCell:
    """It has only two arrays, because each argument slows down a jitted call of one frame."""

    matrices: jax.Array
    vectors: jax.Array | None  # Biases and peepholes, then for int8 the scales and the balances.
    layout: Layout = dataclasses.field(metadata={"static": True})


def _read_layout(data: bytes) -> tuple[Layout]:
    ((cell, shapes, *rest),) = json.loads(data)
    return (Layout(cell, tuple((name, tuple(shape)) for name, shape in shapes), *rest),)


jax.export.register_pytree_node_serialization(
    PackedCell,
    serialized_name="jax_rnn.PackedCell",
    serialize_auxdata=lambda static: json.dumps(static).encode(),
    deserialize_auxdata=_read_layout,
)


def is_packed(params: object) -> bool:
    """Whether a stack's `params` came from `pack`."""
    return isinstance(params, tuple | list) and any(isinstance(p, PackedCell) for p in params)


def pack_cell(layout: Layout, params: CellParams) -> PackedCell:
    """Rounds the matrices, and lays everything out."""
    wide = jnp.promote_types(layout.param_dtype, jnp.float32)
    vectors = [getattr(params, name).astype(wide).ravel() for name, _ in layout.fields(_VECTORS)]
    matrices, balances = [], []
    for name, (units, depth) in layout.fields(_MATRICES):
        panels, words, _, each = layout.panels((units, depth))
        padding = (0, panels * _PANEL - units), (0, words * each - depth)
        matrix = getattr(params, name).astype(wide)
        if layout.is_balanced:
            balances.append(column_balance(matrix).astype(wide))
            matrix /= balances[-1][None]
        matrix = jnp.pad(matrix, padding)
        if layout.product_dtype == "int8":
            whole, scales = quantize(matrix)
            is_finite = jnp.isfinite(matrix).all(axis=1, keepdims=True)
            matrix = jnp.where(is_finite, whole, 0) + _INT8_EXCESS
            vectors.append(jnp.where(is_finite, scales, jnp.nan).ravel())
        stored = matrix.astype(layout.stored_dtype).reshape(panels, _PANEL, words, each)
        matrices.append(stored.swapaxes(1, 2).ravel())
    joined = jnp.concatenate(vectors + balances) if vectors else None
    return PackedCell(jnp.concatenate(matrices), joined, layout)


def unpack_cell(packed: PackedCell, dtype: np.dtype) -> CellParams:
    """Ordinary parameters in `dtype`, whose matrices hold the rounded weights and any balance."""
    layout = packed.layout
    matrices = jnp.split(packed.matrices, np.cumsum(layout.matrix_sizes())[:-1])
    ends = np.cumsum(layout.vector_sizes())[:-1]
    vectors = iter([] if packed.vectors is None else jnp.split(packed.vectors.astype(dtype), ends))
    fields: dict[str, Any] = {
        name: next(vectors).reshape(shape) for name, shape in layout.fields(_VECTORS)
    }
    for (name, (units, depth)), stored in zip(layout.fields(_MATRICES), matrices, strict=True):
        panels = stored.reshape(layout.panels((units, depth))).swapaxes(1, 2)
        matrix = panels.reshape(len(panels) * _PANEL, -1)[:units, :depth].astype(dtype)
        if layout.product_dtype == "int8":
            matrix = (matrix - _INT8_EXCESS) * next(vectors)[:units, None]
        fields[name] = matrix
    if layout.is_balanced:
        for name, _ in layout.fields(_MATRICES):
            fields[name] = BalancedMatrix(fields[name], next(vectors))
    return CellParams(**fields)
