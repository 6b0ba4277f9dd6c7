"""Layer normalization, zoneout, variational dropout, DropConnect and the carry of every step."""

from jax_rnn._cells.layer_norm import LayerNormParams, init_layer_norm
from jax_rnn.research._calls import explain, rnn, step
from jax_rnn.research._dropout import drop_connect, variational_dropout

__all__ = [
    "LayerNormParams",
    "drop_connect",
    "explain",
    "init_layer_norm",
    "rnn",
    "step",
    "variational_dropout",
]
