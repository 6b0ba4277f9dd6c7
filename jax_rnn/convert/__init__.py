"""Trained RNNs from other frameworks, and ours in theirs.

Each `from_*` function returns `(spec, params)` that compute what the source does, or raises with
the reason. A source that is known to compute something else converts only with `strict=False`, and
a mere doubt is a warning. A framework is imported only when a source needs it.
"""

from jax_rnn.convert._activations import keras2_hard_sigmoid
from jax_rnn.convert._equinox import from_equinox
from jax_rnn.convert._flax.export import to_flax
from jax_rnn.convert._flax.read import from_flax
from jax_rnn.convert._haiku import from_haiku
from jax_rnn.convert._keras.read import from_keras
from jax_rnn.convert._load_all import load_all
from jax_rnn.convert._onnx.export import to_onnx
from jax_rnn.convert._onnx.read import from_onnx
from jax_rnn.convert._tf1 import from_tf1
from jax_rnn.convert._torch.export import to_torch
from jax_rnn.convert._torch.read import from_torch

__all__ = [
    "from_equinox",
    "from_flax",
    "from_haiku",
    "from_keras",
    "from_onnx",
    "from_tf1",
    "from_torch",
    "keras2_hard_sigmoid",
    "load_all",
    "to_flax",
    "to_onnx",
    "to_torch",
]
