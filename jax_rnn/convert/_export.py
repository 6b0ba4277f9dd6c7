"""Our parameters as NumPy arrays for other frameworks, and as a PyTorch state dict."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_rnn._flat import from_flat
from jax_rnn._params import CellParams, check_params
from jax_rnn._spec import Spec, check_spec
from jax_rnn.convert._activations import as_option
from jax_rnn.convert._torch import TORCH_NAMES

_NOT_IN_TORCH = (
    "reverse",
    "peephole",
    "cell_clip",
    "proj_clip",
    "reset_after",
    "gate_fn",
    "activation_fn",
)


def refuse_options(spec: Spec, options: tuple[str, ...], target: str) -> None:
    """Raises if one of `options`, which `target` lacks, is not at its default."""
    check_spec(spec)
    for field in dataclasses.fields(spec):
        value = getattr(spec, field.name)
        if field.name.endswith("_fn"):
            value = as_option(field.name, value)
        if field.name in options and value != field.default:
            raise ValueError(
                f"`spec` has {field.name}={value!r}, which {target} cannot express, so the result "
                "would be another network. jax.export can serialize any spec."
            )


def exported_cells(spec: Spec, params: Any) -> list[CellParams]:
    """Writable NumPy copies, with bfloat16 widened and `forget_bias` added to `b_ih`."""
    params = from_flat(spec, params) if hasattr(params, "shape") else check_params(spec, params)
    cells = [CellParams._make(None if a is None else _copy(a) for a in cell) for cell in params]
    if forget_bias := getattr(spec, "forget_bias", 0.0):
        if not spec.bias:
            raise ValueError(
                f"`spec` has forget_bias={forget_bias} and bias=False, so there is no bias to "
                "carry it. Use a spec with bias=True, and zeros for the biases."
            )
        for cell in cells:
            np.asarray(cell.b_ih)[spec.hidden_size : 2 * spec.hidden_size] += forget_bias
    return cells


def _copy(array: Any) -> np.ndarray:
    return np.array(array, np.float32 if array.dtype == jnp.bfloat16 else None, order="C")


def to_torch(spec: Spec, params: Any) -> dict[str, np.ndarray]:
    """The state dict of the matching `torch.nn.LSTM`, `GRU` or `RNN`. It does not need PyTorch.

    Args:
        spec: The stack. Its `forget_bias` is added to the input biases.
        params: Its parameters, as a tuple or a flat vector.

    Returns:
        NumPy arrays by PyTorch's names, each ready for `torch.from_numpy`. bfloat16, which that
        function does not take, is widened to float32.

    Raises:
        ValueError: If the spec has an option that PyTorch's modules lack.
    """
    refuse_options(spec, _NOT_IN_TORCH, "torch.nn")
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
