"""`RNN` gives Flax's finite gradient for a cell that is not finite on zeros."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from own_scan import X
from rnn_cases import assert_close

import jax_rnn.linen
import jax_rnn.nnx

LENGTHS = np.int32([6, 4, 2, 1])
RATES = pytest.mark.parametrize("rate", [0.0, 0.25], ids=["unrolled", "in Flax's scan"])


def advance(h, key):
    return (jnp.tanh(h + key / jnp.linalg.norm(key, axis=-1, keepdims=True)),) * 2


class LinenCell(nn.RNNCellBase):
    rate: float
    num_feature_axes = 1

    @nn.compact
    def __call__(self, h, x):
        return advance(nn.Dropout(self.rate, deterministic=False)(h), nn.Dense(8, False)(x))

    def initialize_carry(self, rng, shape):
        return jnp.zeros((*shape[:-1], 8))


class NnxCell(nnx.RNNCellBase):
    num_feature_axes = 1

    def __init__(self, rate, rngs):
        self.dense = nnx.Linear(16, 8, use_bias=False, rngs=rngs)
        self.dropout = nnx.Dropout(rate, rngs=rngs)

    def __call__(self, h, x):
        return advance(self.dropout(h), self.dense(x))

    def initialize_carry(self, shape, rngs=None):
        return jnp.zeros((*shape[:-1], 8))


@RATES
def test_linen(rate):
    def gradient(kind):
        layer = kind(
            LinenCell(rate), return_carry=True, split_rngs={"params": False, "dropout": True}
        )
        rngs = {"params": jax.random.key(0), "dropout": jax.random.key(1)}

        def loss(variables):
            return layer.apply(variables, X, seq_lengths=LENGTHS, rngs=rngs)[0].sum()

        return jax.grad(loss)(layer.init(rngs, X))

    assert_close(gradient(jax_rnn.linen.RNN), gradient(nn.RNN), 5e-5)


@RATES
def test_nnx(rate):
    def gradient(kind):
        layer = kind(NnxCell(rate, nnx.Rngs(0)), return_carry=True)
        return jax.tree.leaves(nnx.grad(lambda m: m(X, seq_lengths=LENGTHS)[0].sum())(layer))

    assert_close(gradient(jax_rnn.nnx.RNN), gradient(nnx.RNN), 5e-5)
