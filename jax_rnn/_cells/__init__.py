"""What a cell is, and one file for each. Importing a cell's file registers it."""

from jax_rnn._cells import (
    custom,
    elman,
    gated_delta_net,
    gru,
    lru,
    lstm,
    mamba2,
    min_gru,
    mlstm,
    slstm,
)
from jax_rnn._cells.protocol import Cell, cell_of

__all__ = [
    "Cell",
    "cell_of",
    "custom",
    "elman",
    "gated_delta_net",
    "gru",
    "lru",
    "lstm",
    "mamba2",
    "min_gru",
    "mlstm",
    "slstm",
]
