"""What the exporters share, and our parameters as a PyTorch state dict."""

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
from jax_rnn.convert._stack import FUNCTIONS, StockSpec, is_stock
from jax_rnn.convert._torch import TORCH_NAMES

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


def to_torch(spec: StockSpec, params: Params | jax.Array) -> dict[str, np.ndarray]:
    """The state dict of the matching `torch.nn.LSTM`, `GRU` or `RNN`. It does not need PyTorch.

    Args:
        spec: The stack. Its `forget_bias` is added to the input biases.
        params: Its parameters, as a tuple or a flat vector.

    Returns:
        NumPy arrays by PyTorch's names, each ready for `torch.from_numpy`. bfloat16, which that
        function does not take, is widened to float32.

    Raises:
        TypeError: If the spec is not an `LSTMSpec`, `GRUSpec` or `ElmanSpec`.
        ValueError: If the spec has an option that PyTorch's modules lack.

    Examples:
        >>> import jax, jax_rnn
        >>> from jax_rnn import convert
        >>> spec = jax_rnn.GRUSpec(3, 4, bias=False)
        >>> state = convert.to_torch(spec, jax_rnn.init(jax.random.key(0), spec))
        >>> {name: array.shape for name, array in state.items()}
        {'weight_ih_l0': (12, 3), 'weight_hh_l0': (12, 4)}
    """
    check_exportable(spec, "torch.nn", ["proj_size"])
    if (getattr(spec, "proj_size", None) or 0) >= spec.hidden_size:
        raise ValueError(
            f"`spec` has proj_size={spec.carry_size}, but torch.nn.LSTM needs one below "
            f"hidden_size={spec.hidden_size}."
        )
    state = {}
    for index, cell in enumerate(exported_cells(spec, params)):
        layer, backward = divmod(index, spec.num_directions)
        for field, stem in TORCH_NAMES.items():
            if (array := getattr(cell, field)) is not None:
                state[f"{stem}_l{layer}{'_reverse' if backward else ''}"] = array
    return state
