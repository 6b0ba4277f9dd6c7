"""The shapes and types of any cell's parameters and carry, when they are made in float32."""

import functools
from typing import Any

import jax
import numpy as np

from jax_rnn._base.types import PyTree, Shape
from jax_rnn._cells.gated import GatedCell, build_cell_carry
from jax_rnn._cells.protocol import Cell
from jax_rnn._params import CellParams


def cell_param_types(cell: Cell[Any], input_size: int) -> PyTree:
    """A tree like the cell's parameters. A gated cell's sizes may be symbolic."""
    if isinstance(cell, GatedCell):
        types: PyTree = {field: _floats(shape) for field, shape in cell.shapes(input_size).items()}
        return CellParams(**types)
    return _traced_param_types(cell, input_size)


def cell_carry_types(cell: Cell[Any], batch_shape: Shape) -> PyTree:
    """A tree like the cell's carry."""
    if isinstance(cell, GatedCell):  # Tracing would slow down each call outside `jit`.
        return build_cell_carry(cell.spec, lambda size: _floats((*batch_shape, size)))
    return jax.eval_shape(lambda: cell.zero_carry(batch_shape, np.dtype(np.float32)))


def _floats(shape: Shape) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float32)


@functools.lru_cache(maxsize=256)
def _traced_param_types(cell: Cell[Any], input_size: int) -> PyTree:
    return jax.eval_shape(lambda: cell.init(jax.random.key(0), input_size, np.dtype(np.float32)))
