"""Parameters and carries: their shapes, their first values and their checks."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import initializers

from jax_rnn._checks import Shape, as_array, as_float_array, as_float_dtype, as_key
from jax_rnn._sharding import zeros_for
from jax_rnn._spec import LSTMSpec, Spec, as_size, check_spec

Initializer: TypeAlias = Callable[..., Any]


class CellParams(NamedTuple):
    """One cell's parameters, with None for what its spec lacks.

    G gates of H units are stacked on the rows: i, f, g, o for an LSTM, and r, z, n for a GRU.

    Attributes:
        w_ih: Input weights, `[G*H, in]`.
        w_hh: Recurrent weights, `[G*H, out]`, where `out` is the projection's size or H.
        b_ih: Input bias, `[G*H]`.
        b_hh: Recurrent bias, `[G*H]`.
        w_hr: Projection, `[out, H]`.
        peephole: Weights of the cell state in the gates i, f and o, `[3, H]`.
    """

    w_ih: jax.Array
    w_hh: jax.Array
    b_ih: jax.Array | None = None
    b_hh: jax.Array | None = None
    w_hr: jax.Array | None = None
    peephole: jax.Array | None = None


class LSTMCarry(NamedTuple):
    """An LSTM cell's state, in Flax's order.

    Attributes:
        c: The cell state, `[*batch, hidden_size]`.
        h: The last output, `[*batch, proj_size or hidden_size]`.
    """

    c: jax.Array
    h: jax.Array


Params: TypeAlias = tuple[CellParams, ...]
Carry: TypeAlias = tuple[Any, ...]  # An LSTMCarry or a bare `h` for each cell.


def cell_shapes(spec: Spec) -> list[dict[str, Shape]]:
    """For each cell, the shapes of the `CellParams` fields that it has."""
    rows = spec.num_gates * spec.hidden_size
    shared: dict[str, Shape] = {"w_hh": (rows, spec.carry_size)}
    if spec.bias:
        shared.update(b_ih=(rows,), b_hh=(rows,))
    if isinstance(spec, LSTMSpec) and spec.proj_size is not None:
        shared["w_hr"] = (spec.proj_size, spec.hidden_size)
    if isinstance(spec, LSTMSpec) and spec.peephole:
        shared["peephole"] = (3, spec.hidden_size)
    widths = [spec.input_size] + [spec.output_size] * (spec.num_layers - 1)
    return [
        {"w_ih": (rows, width), **shared} for width in widths for _ in range(spec.num_directions)
    ]


_LECUN_NORMAL = initializers.lecun_normal()
_ORTHOGONAL = initializers.orthogonal()


def init(
    key: jax.Array,
    spec: Spec,
    *,
    dtype: Any = jnp.float32,
    kernel_init: Initializer = _LECUN_NORMAL,
    recurrent_kernel_init: Initializer = _ORTHOGONAL,
    bias_init: Initializer = initializers.zeros,
) -> Params:
    """Draws a stack's parameters, with Flax's defaults.

    Each gate is drawn on its own as `[in, H]`, in at least float32, then transposed and cast.

    Args:
        key: A PRNG key.
        spec: The stack.
        dtype: The parameters' type.
        kernel_init: `(key, shape, dtype) -> array` for `w_ih` and `w_hr`. LeCun normal by default.
        recurrent_kernel_init: The same for `w_hh`. Orthogonal by default.
        bias_init: The same for `b_ih`. `b_hh` and peepholes start at zero.

    Returns:
        One `CellParams` a cell: layer 0 forward, layer 0 backward, layer 1 forward, and so on.
    """
    check_spec(spec)
    key, dtype = as_key("key", key), as_float_dtype("dtype", dtype)
    draw_dtype = jnp.promote_types(dtype, jnp.float32)
    drawn_by = {
        "w_ih": ("kernel_init", kernel_init),
        "w_hh": ("recurrent_kernel_init", recurrent_kernel_init),
        "b_ih": ("bias_init", bias_init),
        "w_hr": ("kernel_init", kernel_init),
    }
    for name, initializer in drawn_by.values():
        check_initializer(name, initializer)

    def draw(cell_key: jax.Array, field: str, shape: Shape) -> jax.Array:
        if field not in drawn_by:
            return jnp.zeros(shape, dtype)
        name, initializer = drawn_by[field]
        count = 1 if field == "w_hr" else spec.num_gates
        gate_shape = (*shape[1:], shape[0] // count)
        keys = jax.random.split(
            jax.random.fold_in(cell_key, CellParams._fields.index(field)), count
        )
        gates = [initializer(gate_key, gate_shape, draw_dtype) for gate_key in keys]
        if np.shape(gates[0]) != gate_shape:
            raise ValueError(
                f"`{name}` gave shape {np.shape(gates[0])} when asked for {gate_shape}."
            )
        return jnp.concatenate(gates, axis=-1).T.astype(dtype)

    return tuple(
        CellParams(**{f: draw(jax.random.fold_in(key, i), f, shape) for f, shape in shapes.items()})
        for i, shapes in enumerate(cell_shapes(spec))
    )


def check_initializer(name: str, initializer: Any) -> None:
    """Raises unless `initializer` can be called."""
    if not callable(initializer):
        raise TypeError(
            f"`{name}` must be a function (key, shape, dtype) -> array, such as one from "
            f"`jax.nn.initializers`, but got {initializer!r}."
        )


def build_carry(spec: Spec, leaf: Callable[[int], Any]) -> Carry:
    """A carry whose leaves come from `leaf(features)`."""
    if isinstance(spec, LSTMSpec):
        return tuple(
            LSTMCarry(leaf(spec.hidden_size), leaf(spec.carry_size)) for _ in range(spec.num_cells)
        )
    return tuple(leaf(spec.hidden_size) for _ in range(spec.num_cells))


def zero_carry(
    spec: Spec, batch_shape: int | Sequence[int] = (), dtype: Any = None, *, like: Any = None
) -> Carry:
    """The carry at the start of a sequence.

    Args:
        spec: The stack.
        batch_shape: The batch axes. An int stands for `(batch,)`.
        dtype: The carry's type. By default float32, or float64 if `like` is.
        like: One step's input, `[*batch, features]`. It gives the batch shape and the sharding,
            which the carry of a sharded scan needs.

    Returns:
        One entry a cell: an `LSTMCarry`, or a bare `h`.
    """
    check_spec(spec)
    shape = _as_batch_shape(batch_shape)
    if dtype is not None:
        dtype = as_float_dtype("dtype", dtype)
    if like is None:
        return build_carry(spec, lambda size: jnp.zeros((*shape, size), dtype or jnp.float32))
    like = as_array("like", like)
    if like.ndim == 0 or shape not in ((), like.shape[:-1]):
        raise ValueError(
            f"`like` has shape {like.shape}, but must be one step's input, [*batch, features], "
            f"and agree with `batch_shape` {shape} if that is given."
        )
    dtype = dtype or jnp.result_type(like, jnp.float32)
    return build_carry(spec, lambda size: zeros_for(like, size, dtype))


def _as_batch_shape(batch_shape: Any) -> Shape:
    sizes = batch_shape if isinstance(batch_shape, tuple | list) else (batch_shape,)
    return tuple(as_size("batch_shape", size, least=0) for size in sizes)


def _check_cell_count(name: str, entries: Any, spec: Spec, source: str) -> None:
    if isinstance(entries, CellParams | LSTMCarry) or not isinstance(entries, tuple | list):
        raise TypeError(
            f"`{name}` must be a tuple with one entry a cell, as `{source}` returns, but got "
            f"{type(entries).__name__}. Wrap a single cell's in a tuple."
        )
    if len(entries) != spec.num_cells:
        raise ValueError(
            f"`{name}` has {len(entries)} entries, but the spec has {spec.num_cells} cells "
            f"({spec.num_layers} layers, {spec.num_directions} directions). See `{source}`."
        )


def check_params(spec: Spec, params: Any) -> Params:
    """Returns `params` as a tuple of `CellParams`, or raises if they do not fit `spec`."""
    _check_cell_count("params", params, spec, "init")
    checked = []
    for index, (cell, shapes) in enumerate(zip(params, cell_shapes(spec), strict=True)):
        if not isinstance(cell, CellParams):
            raise TypeError(f"`params[{index}]` must be CellParams, but got {type(cell).__name__}.")
        fields: dict[str, Any] = {}
        for field, value in cell._asdict().items():
            name = f"params[{index}].{field}"
            fields[field] = None if value is None else as_float_array(name, value)
            came = None if value is None else np.shape(fields[field])
            if came != shapes.get(field):
                raise ValueError(
                    f"`{name}` {'is None' if came is None else f'has shape {came}'}, but the spec "
                    f"needs {shapes.get(field)}. Use the spec that these parameters were made for."
                )
        checked.append(CellParams(**fields))
    return tuple(checked)


def check_carry(spec: Spec, carry: Any, batch_shape: Shape) -> Carry:
    """Returns `carry` as a tuple of cell states, or raises if it does not fit."""
    _check_cell_count("carry", carry, spec, "zero_carry")

    def leaf(name: str, value: Any, features: int) -> Any:
        if isinstance(value, LSTMCarry):
            raise TypeError(f"`{name}` must be an array, but got an LSTMCarry. See `zero_carry`.")
        array = as_float_array(name, value)
        if array.shape != (*batch_shape, features):
            raise ValueError(
                f"`{name}` has shape {array.shape}, but inputs with batch shape {batch_shape} need "
                f"{(*batch_shape, features)}. Build it with zero_carry(spec, {batch_shape})."
            )
        return array

    def cell(name: str, state: Any) -> Any:
        if not isinstance(spec, LSTMSpec):
            return leaf(name, state, spec.hidden_size)
        if not isinstance(state, tuple | list) or len(state) != 2:
            raise TypeError(f"`{name}` must be LSTMCarry(c, h), but got {type(state).__name__}.")
        c = leaf(f"{name}.c", state[0], spec.hidden_size)
        return LSTMCarry(c, leaf(f"{name}.h", state[1], spec.carry_size))

    return tuple(cell(f"carry[{index}]", state) for index, state in enumerate(carry))
