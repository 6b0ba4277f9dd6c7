"""Keras 3's recurrent layers with a faster time loop, for its JAX backend."""

# ruff: noqa: E402  The check for Keras must come before the imports that need it.
from jax_rnn.keras._backend import require_keras

require_keras()

from jax_rnn.keras._layers import GRU, LSTM, RNN, SimpleRNN

__all__ = ["GRU", "LSTM", "RNN", "SimpleRNN"]
