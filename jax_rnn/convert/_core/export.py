"""What the exporters share."""

import dataclasses
from collections.abc import Collection
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from jax_rnn._params import CellParams, Params
from jax_rnn._spec import check_spec
from jax_rnn._weights.flat import from_flat
from jax_rnn._weights.trees import check_params
from jax_rnn.convert._activations import as_option
from jax_rnn.convert._core.stack import FUNCTIONS, StockSpec, is_stock

_IN_EVERY_TARGET = (
    *("input_size", "hidden_size", "num_layers", "bidirectional", "bias", "dropout"),
    *("forget_bias", "nonlinearity"),
)


def check_exportable(spec: StockSpec, target: str, options: Collection[str]) -> None:
    """Raises unless the spec needs no more than the common options and `options`.

    Exporters list what they know, so that a new kind of spec or a new option is refused.
    """
    if not is_stock(spec):
        raise TypeError(
            f"`spec` must be an LSTMSpec, GRUSpec or ElmanSpec to be written for {target}, but got "
            f"{type(spec).__name__}. jax.export can serialize a call with any spec."
        )
    check_spec(spec)
    for field in dataclasses.fields(spec):
        value = getattr(spec, field.name)
        if field.name in FUNCTIONS:
            value = as_option(field.name, value)
        factory = field.default_factory
        default = field.default if factory is dataclasses.MISSING else factory()
        if field.name not in (*_IN_EVERY_TARGET, *options) and value != default:
            raise ValueError(
                f"`spec` has {field.name}={value!r}, which {target} cannot express, so the result "
                "would be another network. jax.export can serialize a call with any spec."
            )


def checked_cells(spec: StockSpec, params: Params | jax.Array) -> Params:
    """`params` as a tuple that fits `spec`, given that or a flat vector."""
    if hasattr(params, "shape"):
        return from_flat(spec, cast(jax.Array, params))
    return check_params(spec, params)


def exported_cells(spec: StockSpec, params: Params | jax.Array) -> list[CellParams]:
    """Writable NumPy copies, with bfloat16 widened and `forget_bias` added to `b_ih`."""
    cells = [
        CellParams._make(None if array is None else _copy(array) for array in cell)
        for cell in checked_cells(spec, params)
    ]
    if forget_bias := getattr(spec, "forget_bias", 0.0):
        if not spec.bias:
            raise ValueError(
                f"`spec` has forget_bias={forget_bias} and bias=False, so there is no bias to "
                "carry it. Use a spec with bias=True, and zeros for the biases."
            )
        for cell in cells:
            np.asarray(cell.b_ih)[spec.hidden_size : 2 * spec.hidden_size] += forget_bias
    return cells


def _copy(array: jax.Array) -> np.ndarray:
    return np.array(array, np.float32 if array.dtype == jnp.bfloat16 else None, order="C")
