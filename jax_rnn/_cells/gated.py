"""What the LSTM, GRU and Elman cells share: their `CellParams`, and how those are drawn."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_rnn._base.rows import at_least_float32
from jax_rnn._base.types import PyTree, Shape
from jax_rnn._cells.protocol import Cell, all_zeros, cell_of
from jax_rnn._params import CellParams, Initializer, LSTMCarry
from jax_rnn._spec import GatedSpec, LSTMSpec

GatedSpecT = TypeVar("GatedSpecT", bound=GatedSpec)

DEFAULT_INITIALIZERS: Mapping[str, Initializer] = {
    "kernel_init": jax.nn.initializers.lecun_normal(),
    "recurrent_kernel_init": jax.nn.initializers.orthogonal(),
    "bias_init": jax.nn.initializers.zeros,
}
_DRAWN_BY = {
    "w_ih": "kernel_init",
    "w_hh": "recurrent_kernel_init",
    "b_ih": "bias_init",
    "w_hr": "kernel_init",
}


def clip(x: jax.Array, bound: float | None) -> jax.Array:
    """Unlike `jnp.clip`, whose slope is 1/2 on the bound, this has the kernels' slope there: 1."""
    return x if bound is None else jnp.where(jnp.abs(x) > bound, jnp.sign(x) * bound, x)


class GatedCell(Cell[GatedSpecT]):
    """A cell with `CellParams`. Its `step` makes every product with `linear`."""

    def shapes(self, input_size: int) -> dict[str, Shape]:
        """The shapes of the `CellParams` fields that the cell has."""
        rows = self.spec.num_gates * self.spec.hidden_size
        biases = {"b_ih": (rows,), "b_hh": (rows,)} if self.spec.bias else {}
        return {"w_ih": (rows, input_size), "w_hh": (rows, self.spec.carry_size), **biases}

    def init(
        self,
        key: jax.Array,
        input_size: int,
        dtype: np.dtype,
        initializers: Mapping[str, Initializer] = DEFAULT_INITIALIZERS,
    ) -> CellParams:
        def draw(field: str, shape: Shape) -> jax.Array:
            if field not in _DRAWN_BY:
                return jnp.zeros(shape, dtype)
            name, count = _DRAWN_BY[field], 1 if field == "w_hr" else self.spec.num_gates
            gate_shape = (*shape[1:], shape[0] // count)
            keys = jax.random.split(jax.random.fold_in(key, CellParams._fields.index(field)), count)
            wide = at_least_float32(dtype)
            gates = [initializers[name](gate_key, gate_shape, wide) for gate_key in keys]
            if np.shape(gates[0]) != gate_shape:
                raise ValueError(
                    f"`{name}` gave shape {np.shape(gates[0])} when asked for {gate_shape}."
                )
            return jnp.concatenate(gates, axis=-1).T.astype(dtype)

        shapes = self.shapes(input_size)
        return CellParams(**{field: draw(field, shape) for field, shape in shapes.items()})

    @all_zeros
    def zero_carry(self, batch_shape: Shape, dtype: np.dtype) -> PyTree:
        return build_cell_carry(self.spec, lambda size: jnp.zeros((*batch_shape, size), dtype))


def build_cell_carry(spec: GatedSpec, leaf: Callable[[int], PyTree]) -> PyTree:
    """An `LSTMCarry` or a bare `h`, whose arrays come from `leaf(features)`."""
    if isinstance(spec, LSTMSpec):
        return LSTMCarry(leaf(spec.hidden_size), leaf(spec.carry_size))
    return leaf(spec.carry_size)


def gated_cell(spec: GatedSpec) -> GatedCell[GatedSpec]:
    """`cell_of`, for a spec whose cell is known to be gated."""
    cell = cell_of(spec)
    assert isinstance(cell, GatedCell)
    return cell
