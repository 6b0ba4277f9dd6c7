"""Checks of the arguments of `jax_rnn.cells`, which take one cell of any layer."""

import jax
import jax.numpy as jnp

from jax_rnn._base.types import PyTree, Shape
from jax_rnn._cells.gated import gated_cell
from jax_rnn._checks.arrays import as_features, as_float_array, is_float
from jax_rnn._checks.named import as_named
from jax_rnn._params import CellParams, LSTMCarry
from jax_rnn._spec import GatedSpec, LSTMSpec


def check_kind(spec: object, kind: type) -> None:
    """Raises unless `spec` is of the cell type that the function computes."""
    if not isinstance(spec, kind):
        raise TypeError(f"`spec` must be of type {kind.__name__}, but got {type(spec).__name__}.")


def as_vectors(
    name: str, value: object, size: int | None, batch_shape: Shape | None = None
) -> jax.Array:
    """Returns a float array `[*batch_shape, size]`. None allows any."""
    array = as_float_array(name, value)
    wrong_size = array.ndim == 0 or size not in (None, array.shape[-1])
    if wrong_size or batch_shape not in (None, array.shape[:-1]):
        axes = [*(["..."] if batch_shape is None else batch_shape), size or "features"]
        raise ValueError(
            f"`{name}` has shape {array.shape}, but the spec and the other arguments need "
            f"[{', '.join(map(str, axes))}]."
        )
    return jnp.asarray(array)


def as_cell_params(spec: GatedSpec, params: object) -> CellParams:
    """Returns one cell's parameters. Biases and peepholes apply if they are there."""
    if not isinstance(params, CellParams):
        raise TypeError(
            f"`params` must be one cell's CellParams, such as `init(key, spec)[0]`, but got "
            f"{type(params).__name__}."
        )
    rows = spec.num_gates * spec.hidden_size
    required: dict[str, PyTree] = {**gated_cell(spec).shapes(spec.input_size), "w_ih": (rows, None)}
    optional: dict[str, Shape] = {"b_ih": (rows,), "b_hh": (rows,)}
    if isinstance(spec, LSTMSpec):
        optional["peephole"] = (3, spec.hidden_size)

    def check(field: str, value: object) -> PyTree:
        shape = (required | optional).get(field)
        if value is None and (shape is None or field in optional):
            return None
        if shape is None:
            raise ValueError(f"`params.{field}` must be None, since the spec has no such weights.")
        return as_vectors(f"params.{field}", value, shape[-1], shape[:-1])

    return CellParams(*map(check, params._fields, params))


def check_step(
    kind: type, spec: GatedSpec, params: object, carry: object, x: object
) -> tuple[CellParams, PyTree, jax.Array]:
    """Returns the `params`, carry and `x` of a step function."""
    check_kind(spec, kind)
    params = as_cell_params(spec, params)
    features = as_features("x", x)
    floats = features if is_float(features) else features.astype(params.w_ih.dtype)
    x = as_vectors("x", floats, params.w_ih.shape[1])
    batch_shape = x.shape[:-1]
    if not isinstance(spec, LSTMSpec):
        return params, as_vectors("h", carry, spec.hidden_size, batch_shape), x
    if not isinstance(carry, tuple | list) or len(carry) != 2:
        raise TypeError(f"`carry` must be one cell's LSTMCarry(c, h), not {type(carry).__name__}.")
    carry = as_named("carry", carry, LSTMCarry)
    c = as_vectors("carry.c", carry[0], spec.hidden_size, batch_shape)
    return params, LSTMCarry(c, as_vectors("carry.h", carry[1], spec.carry_size, batch_shape)), x
