"""Fast LSTM, GRU and Elman stacks for JAX, behind one call."""

from jax_rnn import cells as cells
from jax_rnn._api.layers import explain, rnn, step
from jax_rnn._api.linear_scan import linear_scan
from jax_rnn._api.matrix_scan import matrix_scan
from jax_rnn._api.pack import pack
from jax_rnn._api.unroll import explain_unroll, unroll
from jax_rnn._backends import registration as _registration
from jax_rnn._cells.custom import CustomSpec
from jax_rnn._cells.gated_delta_net import GatedDeltaNetParams, GatedDeltaNetSpec
from jax_rnn._cells.lru import LRUCarry, LRUParams, LRUSpec
from jax_rnn._cells.mamba2 import Mamba2Params, Mamba2Spec
from jax_rnn._cells.min_gru import MinGRUParams, MinGRUSpec
from jax_rnn._cells.mixing import MatrixCarry
from jax_rnn._cells.mlstm import MLSTMCarry, MLSTMParams, MLSTMSpec
from jax_rnn._cells.slstm import SLSTMCarry, SLSTMParams, SLSTMSpec
from jax_rnn._params import CellParams, LSTMCarry
from jax_rnn._spec import ElmanSpec, GRUSpec, LSTMSpec, Spec
from jax_rnn._weights.flat import from_canonical, from_flat, params_size, to_canonical, to_flat
from jax_rnn._weights.trees import init, zero_carry

__version__ = "0.2.0"

__all__ = [
    "CellParams",
    "CustomSpec",
    "ElmanSpec",
    "GRUSpec",
    "GatedDeltaNetParams",
    "GatedDeltaNetSpec",
    "LRUCarry",
    "LRUParams",
    "LRUSpec",
    "LSTMCarry",
    "LSTMSpec",
    "MLSTMCarry",
    "MLSTMParams",
    "MLSTMSpec",
    "Mamba2Params",
    "Mamba2Spec",
    "MatrixCarry",
    "MinGRUParams",
    "MinGRUSpec",
    "SLSTMCarry",
    "SLSTMParams",
    "SLSTMSpec",
    "Spec",
    "explain",
    "explain_unroll",
    "from_canonical",
    "from_flat",
    "init",
    "linear_scan",
    "matrix_scan",
    "pack",
    "params_size",
    "rnn",
    "step",
    "to_canonical",
    "to_flat",
    "unroll",
    "zero_carry",
]

_registration.register_handlers()
