"""A whole stack's parameters and carry: their first values and their checks."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_rnn._base.sharding import with_rows_placed_like
from jax_rnn._base.types import PyTree, Shape
from jax_rnn._cells import cell_of
from jax_rnn._cells.gated import DEFAULT_INITIALIZERS, gated_cell
from jax_rnn._cells.shapes import cell_carry_types, cell_param_types
from jax_rnn._checks.arrays import (
    as_array,
    as_float_array,
    as_float_dtype,
    as_key,
    check_initializer,
    is_float,
)
from jax_rnn._checks.named import as_named
from jax_rnn._checks.scalars import as_size
from jax_rnn._checks.trees import as_tree_like
from jax_rnn._params import Carry, CellParams, Initializer, LSTMCarry, StackParams
from jax_rnn._spec import GatedSpec, LSTMSpec, Spec, cell_input_sizes, check_spec
from jax_rnn._weights.packed import PackedCell, is_packed


def param_types(spec: Spec) -> StackParams:
    """The shapes and types of the stack's parameters."""
    return tuple(cell_param_types(cell_of(spec), size) for size in cell_input_sizes(spec))


def cell_shapes(spec: GatedSpec) -> list[dict[str, Shape]]:
    """For each cell, the shapes of the `CellParams` fields that it has."""
    return [gated_cell(spec).shapes(size) for size in cell_input_sizes(spec)]


def init(
    key: jax.Array,
    spec: Spec,
    *,
    dtype: DTypeLike = jnp.float32,
    kernel_init: Initializer = DEFAULT_INITIALIZERS["kernel_init"],
    recurrent_kernel_init: Initializer = DEFAULT_INITIALIZERS["recurrent_kernel_init"],
    bias_init: Initializer = DEFAULT_INITIALIZERS["bias_init"],
) -> StackParams:
    """Draws a stack's parameters. Cell `i` is drawn with `fold_in(key, i)`.

    LSTM, GRU and Elman cells have Flax's defaults: each gate is drawn on its own as `[in, H]`, in
    at least float32, then transposed and cast. Other cells draw their own way, and refuse the three
    initializers.

    Args:
        key: A PRNG key.
        spec: The stack.
        dtype: The parameters' type.
        kernel_init: `(key, shape, dtype) -> array` for `w_ih` and `w_hr`. LeCun normal by default.
        recurrent_kernel_init: The same for `w_hh`. Orthogonal by default.
        bias_init: The same for `b_ih`. `b_hh` and peepholes start at zero.

    Returns:
        One entry a cell, such as a `CellParams`: layer 0 forward, layer 0 backward, layer 1
        forward, and so on.

    Examples:
        >>> import jax, jax_rnn
        >>> (cell,) = jax_rnn.init(jax.random.key(0), jax_rnn.GRUSpec(3, 8))
        >>> cell.w_ih.shape, cell.w_hh.shape
        ((24, 3), (24, 8))
    """
    check_spec(spec)
    key, dtype = as_key("key", key), as_float_dtype("dtype", dtype)
    initializers = {
        "kernel_init": kernel_init,
        "recurrent_kernel_init": recurrent_kernel_init,
        "bias_init": bias_init,
    }
    init_cell = cell_of(spec).init
    if isinstance(spec, GatedSpec):
        for name, initializer in initializers.items():
            check_initializer(name, initializer)
        init_cell = functools.partial(gated_cell(spec).init, initializers=initializers)
    else:
        for name, initializer in initializers.items():
            if initializer is not DEFAULT_INITIALIZERS[name]:
                raise ValueError(
                    f"`{name}` does not apply to a {type(spec).__name__}, whose cells draw their "
                    "own parameters. Leave it out."
                )
    return tuple(
        init_cell(jax.random.fold_in(key, index), size, dtype)
        for index, size in enumerate(cell_input_sizes(spec))
    )


def build_carry(spec: Spec, leaf: Callable[[int], PyTree]) -> Carry:
    """A carry of vectors, whose leaves come from `leaf(features)`."""
    types = (cell_carry_types(cell_of(spec), ()),) * spec.num_cells
    return jax.tree.map(lambda vector: leaf(*vector.shape), types)


def zero_carry(
    spec: Spec,
    batch_shape: int | Sequence[int] = (),
    dtype: DTypeLike | None = None,
    *,
    like: ArrayLike | None = None,
) -> Carry:
    """The carry at the start of a sequence.

    Args:
        spec: The stack.
        batch_shape: The batch axes. An int stands for `(batch,)`.
        dtype: The carry's type. By default float32, or float64 if `like` is.
        like: One step's input, `[*batch, features]`. It gives the batch shape and the sharding,
            which the carry of a sharded scan needs.

    Returns:
        One entry a cell, such as an `LSTMCarry` or a bare `h`.

    Examples:
        >>> import jax_rnn
        >>> (cell,) = jax_rnn.zero_carry(jax_rnn.LSTMSpec(3, 8), 4)
        >>> cell.c.shape, cell.h.shape
        ((4, 8), (4, 8))
    """
    check_spec(spec)
    sizes = batch_shape if isinstance(batch_shape, tuple | list) else (batch_shape,)
    shape = tuple(as_size("batch_shape", size, least=0) for size in sizes)
    chosen = np.dtype(np.float32) if dtype is None else as_float_dtype("dtype", dtype)
    if like is None:
        return tuple(cell_of(spec).zero_carry(shape, chosen) for _ in range(spec.num_cells))
    x = as_array("like", like)
    if x.ndim == 0 or shape not in ((), x.shape[:-1]):
        raise ValueError(
            f"`like` has shape {x.shape}, but must be one step's input, [*batch, features], "
            f"and agree with `batch_shape` {shape} if that is given."
        )
    if dtype is None and is_float(x):
        with jax.numpy_dtype_promotion("standard"):
            chosen = jnp.result_type(x, chosen)
    return with_rows_placed_like(zero_carry(spec, x.shape[:-1], chosen), x)


def check_cell_count(name: str, entries: object, spec: Spec, source: str) -> Sequence[object]:
    """Returns `entries` if it is a sequence with one for each cell."""
    if hasattr(entries, "_fields") or not isinstance(entries, tuple | list):
        raise TypeError(
            f"`{name}` must be a tuple with one entry a cell, as `{source}` returns, but got "
            f"{type(entries).__name__}. Wrap a single cell's in a tuple."
        )
    if len(entries) != spec.num_cells:
        raise ValueError(
            f"`{name}` has {len(entries)} entries, but the spec has {spec.num_cells} cells "
            f"({spec.num_layers} layers, {spec.num_directions} directions). See `{source}`."
        )
    return entries


def check_params(spec: Spec, params: object) -> StackParams:
    """Returns `params` as a tuple, or raises if they do not fit `spec`."""
    if isinstance(params, PackedCell) or is_packed(params):
        raise TypeError(
            "`params` holds packed weights, which only `rnn`, `step` and `explain` take, as the "
            "whole tuple that `pack` returned. Pass the parameters that they were packed from."
        )
    cells = zip(
        check_cell_count("params", params, spec, "init"), cell_input_sizes(spec), strict=True
    )
    return tuple(
        _check_cell_params(spec, f"params[{index}]", cell_params, input_size)
        for index, (cell_params, input_size) in enumerate(cells)
    )


def _check_cell_params(spec: Spec, name: str, params: object, input_size: int) -> PyTree:
    advice = "Use the spec that these parameters were made for."
    if not isinstance(spec, GatedSpec):
        return as_tree_like(name, params, cell_param_types(cell_of(spec), input_size), advice)
    if not isinstance(params, CellParams):
        raise TypeError(f"`{name}` must be CellParams, but got {type(params).__name__}.")
    shapes = gated_cell(spec).shapes(input_size)

    def check(field: str, value: object) -> PyTree:
        array = None if value is None else as_float_array(f"{name}.{field}", value)
        shape = None if array is None else array.shape
        if shape != shapes.get(field):
            raise ValueError(
                f"`{name}.{field}` {'is None' if shape is None else f'has shape {shape}'}, but "
                f"the spec needs {shapes.get(field)}. {advice}"
            )
        return array

    return CellParams(*map(check, params._fields, params))


def check_carry(spec: Spec, carry: object, batch_shape: Shape) -> Carry:
    """Returns `carry` as a tuple of cell states, or raises if it does not fit."""
    states = check_cell_count("carry", carry, spec, "zero_carry")
    types = cell_carry_types(cell_of(spec), batch_shape)

    def check(name: str, state: object) -> PyTree:
        if isinstance(spec, LSTMSpec):
            if not isinstance(state, tuple | list) or len(state) != 2:
                raise TypeError(
                    f"`{name}` must be LSTMCarry(c, h), but got {type(state).__name__}."
                )
            state = as_named(name, state, LSTMCarry)
        return as_tree_like(name, state, types, f"Build it with zero_carry(spec, {batch_shape}).")

    return tuple(check(f"carry[{index}]", state) for index, state in enumerate(states))
