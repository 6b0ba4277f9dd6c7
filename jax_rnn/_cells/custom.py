"""A cell that the user writes as two or three functions."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import numpy as np

from jax_rnn._base.export_names import static_spec
from jax_rnn._base.types import PyTree, Shape
from jax_rnn._base.watch import call_watched
from jax_rnn._cells.protocol import Cell, register
from jax_rnn._cells.shapes import cell_carry_types, cell_param_types
from jax_rnn._checks.arrays import is_float
from jax_rnn._checks.trees import as_arrays, as_next_carry, as_pair, check_batch_axes
from jax_rnn._spec import Spec

InitFn: TypeAlias = Callable[[jax.Array, int, int, np.dtype], PyTree]
CellFn: TypeAlias = Callable[[PyTree, PyTree, jax.Array], tuple[PyTree, jax.Array]]
CarryFn: TypeAlias = Callable[[Shape, int, np.dtype], PyTree]


@static_spec("jax_rnn.custom.CustomSpec")
@dataclasses.dataclass(frozen=True, kw_only=True)
class CustomSpec(Spec):
    """A stack of a cell of your own. It goes wherever the built-in specs go.

    It takes the arguments of `Spec`, and these. Specs compare the functions by identity, so define
    them once: a new lambda compiles anew.

    Attributes:
        init_fn: `(key, input_size, hidden_size, dtype) -> params`, any pytree of arrays.
        step_fn: `(params, carry, x) -> (carry, y)`. `x` is `[rows, features]`, each leaf of the
            carry has the rows first, and `y` is one array, `[rows, width]`.
        carry_fn: `(batch_shape, hidden_size, dtype) -> carry`, the state at the start of a
            sequence. By default one array of zeros, `[*batch_shape, hidden_size]`.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_rnn
        >>> def init_fn(key, input_size, hidden_size, dtype):
        ...     return jax.random.normal(key, (input_size, 2 * hidden_size), dtype)
        >>> def step_fn(w, h, x):
        ...     gate, candidate = jnp.split(x @ w, 2, axis=-1)
        ...     h = h + jax.nn.sigmoid(gate) * (candidate - h)
        ...     return h, h
        >>> spec = jax_rnn.CustomSpec(3, 8, 2, init_fn=init_fn, step_fn=step_fn, bidirectional=True)
        >>> params = jax_rnn.init(jax.random.key(0), spec)
        >>> jax_rnn.rnn(spec, params, jnp.ones((4, 10, 3)))[1].shape
        (4, 10, 16)
    """

    init_fn: InitFn
    step_fn: CellFn
    carry_fn: CarryFn | None = None

    def _check_options(self) -> None:
        functions: dict[str, object] = {"init_fn": self.init_fn, "step_fn": self.step_fn}
        if self.carry_fn is not None:
            functions["carry_fn"] = self.carry_fn
        for name, function in functions.items():
            if not callable(function) or type(function).__hash__ is None:
                raise TypeError(f"`{name}` must be a hashable function, but got {function!r}.")

    def _cell_output_size(self, input_size: int) -> int:
        return _traced_output_size(CustomCell(self), input_size)

    @property
    def output_size(self) -> int:
        """The features of the outputs, which are found by tracing `step_fn`."""
        return self._widths()[-1]


@register(CustomSpec)
class CustomCell(Cell[CustomSpec]):
    def init(self, key: jax.Array, input_size: int, dtype: np.dtype) -> PyTree:
        params = self.spec.init_fn(key, input_size, self.spec.hidden_size, dtype)
        return as_arrays("init_fn(...)", params)

    def step(self, params: PyTree, carry: PyTree, x: jax.Array) -> tuple[PyTree, jax.Array]:
        result = call_watched(self.spec.step_fn, params, carry, x)
        new, y = as_pair(result, function="step_fn")
        new = as_next_carry(new, carry, function="step_fn")
        if getattr(y, "shape", ())[:-1] != x.shape[:-1] or not is_float(y):
            came = jax.typeof(y) if isinstance(y, jax.Array) else type(y).__name__
            raise ValueError(
                f"`step_fn` must return one float array `y` of shape [rows, width], but for "
                f"{x.shape[0]} rows it gave {came}. For other outputs, use `unroll`."
            )
        return new, y

    def zero_carry(self, batch_shape: Shape, dtype: np.dtype) -> PyTree:
        if self.spec.carry_fn is None:
            return super().zero_carry(batch_shape, dtype)
        name = "carry_fn(...)"
        carry = as_arrays(name, self.spec.carry_fn(batch_shape, self.spec.hidden_size, dtype))
        check_batch_axes(name, carry, batch_shape, "Start each shape with `batch_shape`.")
        return carry

    @property
    def starts_at_zero(self) -> bool:
        return self.spec.carry_fn is None


@functools.lru_cache(maxsize=256)
def _traced_output_size(cell: CustomCell, input_size: int) -> int:
    # No size of the cell's equals the number of rows, so a missing batch axis cannot pass for one.
    rows = 1009 if 1009 not in (input_size, cell.spec.hidden_size) else 1013
    x = jax.ShapeDtypeStruct((rows, input_size), np.float32)
    types = cell_param_types(cell, input_size), cell_carry_types(cell, (rows,)), x
    return jax.eval_shape(cell.step, *types)[1].shape[1]
