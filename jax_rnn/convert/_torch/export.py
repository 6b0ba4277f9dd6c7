"""Our parameters as a PyTorch state dict."""

import jax
import numpy as np

from jax_rnn._params import Params
from jax_rnn.convert._core.export import check_exportable, exported_cells
from jax_rnn.convert._core.stack import StockSpec
from jax_rnn.convert._torch.read import TORCH_NAMES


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
