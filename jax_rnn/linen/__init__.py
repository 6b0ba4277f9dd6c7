"""Flax Linen modules: a faster `RNN` for any cell, fused stacks, and cells."""

# ruff: noqa: E402  The check for Flax must come before the imports that need it.
from jax_rnn._base.optional import require

require("flax", "flax")

from jax_rnn.linen._attention import (
    AttentionWrapper,
    BahdanauAttention,
    LocationSensitiveAttention,
    LuongAttention,
)
from jax_rnn.linen._recurrent import GRU, LSTM, Elman, ElmanCell, GRUCell, LSTMCell
from jax_rnn.linen._rnn import RNN
from jax_rnn.linen._stack import Stack

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "AttentionWrapper",
    "BahdanauAttention",
    "Elman",
    "ElmanCell",
    "GRUCell",
    "LSTMCell",
    "LocationSensitiveAttention",
    "LuongAttention",
    "Stack",
]
