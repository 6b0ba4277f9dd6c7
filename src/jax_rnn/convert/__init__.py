"""Trained RNNs from other frameworks, and ours in theirs."""

from jax_rnn.convert._activations import keras2_hard_sigmoid
from jax_rnn.convert._tf1 import from_tf1

__all__ = ["from_tf1", "keras2_hard_sigmoid"]
