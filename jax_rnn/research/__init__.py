"""Layer normalization, zoneout, variational dropout, DropConnect and the carry of every step."""

from jax_rnn.research._dropout import drop_connect, variational_dropout
from jax_rnn.research._layer_norm import LayerNormParams, init_layer_norm
from jax_rnn.research._stack import rnn, step

__all__ = [
    "LayerNormParams",
    "drop_connect",
    "init_layer_norm",
    "rnn",
    "step",
    "variational_dropout",
]
