"""What the LSTM, GRU and Elman cells share: `CellParams`, and gates fed by two products."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import ClassVar, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import initializers

from jax_rnn._base.rows import at_least_float32
from jax_rnn._base.types import Activation, PyTree, Shape, StepFn
from jax_rnn._cells.protocol import Cell, Linear, all_zeros, cell_of
from jax_rnn._checks.arrays import as_float_array, check_initializer
from jax_rnn._params import CellParams, Initializer, LSTMCarry
from jax_rnn._spec import GatedSpec
from jax_rnn._weights.balance import BalancedMatrix

GatedSpecT = TypeVar("GatedSpecT", bound=GatedSpec)

DEFAULT_INITIALIZERS: Mapping[str, Initializer] = {
    "kernel_init": initializers.lecun_normal(),
    "recurrent_kernel_init": initializers.orthogonal(),
    "bias_init": initializers.zeros,
}
_DRAWN_BY = {
    "w_ih": "kernel_init",
    "w_hh": "recurrent_kernel_init",
    "b_ih": "bias_init",
    "w_hr": "kernel_init",
}
_SECTIONS = {"w_ih": 0, "w_hh": 0, "w_hr": 0, "b_ih": 1, "b_hh": 1, "peephole": 2}  # As in cuDNN.


@dataclasses.dataclass
class Wiring:
    """How a cell's parameters reach its gates. Layer normalization and dropout change this."""

    params: CellParams
    linear: Linear

    def from_x(self) -> Activation:
        """`x -> W_ih x + b_ih`."""
        return self.linear(self.params.w_ih, self.params.b_ih)

    def from_h(self, rows: slice = slice(None)) -> Activation:
        """`h -> W_hh h + b_hh`, for these rows of the matrix."""
        return self.linear(*take_rows((self.params.w_hh, self.params.b_hh), rows))

    def read_cell_state(self, c: jax.Array) -> jax.Array:
        """An LSTM's `c` on its way to `h`."""
        return c


def take_rows(tree: PyTree, rows: slice) -> PyTree:
    """Cuts each array along its first axis."""
    if rows == slice(None):
        return tree
    return jax.tree.map(lambda a: a[rows], tree, is_leaf=lambda a: isinstance(a, BalancedMatrix))


def clip(x: jax.Array, bound: float | None) -> jax.Array:
    """Unlike `jnp.clip`, whose slope is 1/2 on the bound, this has the kernels' slope there: 1."""
    return x if bound is None else jnp.where(jnp.abs(x) > bound, jnp.sign(x) * bound, x)


class GatedCell(Cell[GatedSpecT]):
    """A subclass gives its equations in `wire`."""

    # How many gates layer normalization covers at a time. Empty if the cell has no such form.
    normalized_together: ClassVar[tuple[int, ...]] = ()
    has_cell_state: ClassVar[bool] = False

    @abc.abstractmethod
    def wire(self, wiring: Wiring) -> StepFn:
        """Returns `(carry, W_ih x + b_ih) -> (carry, h)`."""

    def shapes(self, input_size: int) -> dict[str, Shape]:
        """The shapes of the `CellParams` fields that the cell has."""
        rows = self.spec.num_gates * self.spec.hidden_size
        biases = {"b_ih": (rows,), "b_hh": (rows,)} if self.spec.bias else {}
        return {"w_ih": (rows, input_size), "w_hh": (rows, self.spec.carry_size), **biases}

    def input_map(self, params: CellParams, linear: Linear) -> Activation:
        return Wiring(params, linear).from_x()

    def recurrence(self, params: CellParams, linear: Linear) -> StepFn:
        return self.wire(Wiring(params, linear))

    def step(self, params: CellParams, carry: PyTree, x: jax.Array) -> tuple[PyTree, jax.Array]:
        return self.bind(params)(carry, x)

    def init(self, key: jax.Array, input_size: int, dtype: np.dtype) -> CellParams:
        return self.init_with(key, input_size, dtype, {})

    def init_with(
        self, key: jax.Array, input_size: int, dtype: np.dtype, given: Mapping[str, Initializer]
    ) -> CellParams:
        for name, initializer in given.items():
            check_initializer(name, initializer)
        chosen = {**DEFAULT_INITIALIZERS, **given}

        def draw(field: str, shape: Shape) -> jax.Array:
            if field not in _DRAWN_BY:
                return jnp.zeros(shape, dtype)
            name, count = _DRAWN_BY[field], 1 if field == "w_hr" else self.spec.num_gates
            gate_shape = (*shape[1:], shape[0] // count)
            keys = jax.random.split(jax.random.fold_in(key, CellParams._fields.index(field)), count)
            wide = at_least_float32(dtype)
            gates = [chosen[name](gate_key, gate_shape, wide) for gate_key in keys]
            if np.shape(gates[0]) != gate_shape:
                raise ValueError(
                    f"`{name}` gave shape {np.shape(gates[0])} when asked for {gate_shape}."
                )
            return jnp.concatenate(gates, axis=-1).T.astype(dtype)

        return self._build(input_size, draw)

    def param_types(self, input_size: int) -> CellParams:
        return self._build(input_size, lambda _, shape: jax.ShapeDtypeStruct(shape, np.float32))

    def _build(self, input_size: int, leaf: Callable[[str, Shape], PyTree]) -> CellParams:
        return CellParams(**{f: leaf(f, shape) for f, shape in self.shapes(input_size).items()})

    def carry_types(self, batch_shape: Shape) -> PyTree:
        c, h = (
            jax.ShapeDtypeStruct((*batch_shape, size), np.float32)
            for size in (self.spec.hidden_size, self.spec.carry_size)
        )
        return LSTMCarry(c, h) if self.has_cell_state else h  # type: ignore[arg-type]

    @all_zeros
    def zero_carry(self, batch_shape: Shape, dtype: np.dtype) -> PyTree:
        return jax.tree.map(lambda t: jnp.zeros(t.shape, dtype), self.carry_types(batch_shape))

    def flat_section(self, path: jax.tree_util.KeyPath) -> int:
        return _SECTIONS[path[0].name]

    def check_params(self, name: str, params: object, input_size: int) -> CellParams:
        if not isinstance(params, CellParams):
            raise TypeError(f"`{name}` must be CellParams, but got {type(params).__name__}.")
        shapes = self.shapes(input_size)

        def check(field: str, value: object) -> PyTree:
            array = None if value is None else as_float_array(f"{name}.{field}", value)
            came = None if array is None else array.shape
            if came != shapes.get(field):
                raise ValueError(
                    f"`{name}.{field}` {'is None' if came is None else f'has shape {came}'}, but "
                    f"the spec needs {shapes.get(field)}. Use the spec that these parameters were "
                    "made for."
                )
            return array

        return CellParams(*map(check, params._fields, params))


def gated_cell(spec: GatedSpec) -> GatedCell[GatedSpec]:
    """`cell_of`, for a spec whose cell is known to be gated."""
    cell = cell_of(spec)
    assert isinstance(cell, GatedCell)
    return cell
