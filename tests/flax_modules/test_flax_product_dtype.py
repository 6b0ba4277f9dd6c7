"""`product_dtype` on every kind of module."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx

import jax_rnn
import jax_rnn.linen
import jax_rnn.nnx

X = np.random.default_rng(0).standard_normal((4, 3, 5), np.float32)
SPEC = jax_rnn.MinGRUSpec(5, 12)


def linen(module):
    return module.apply(module.init(jax.random.key(0), X), X)


def seeded(kind, *arguments, **options):
    return kind(*arguments, rngs=nnx.Rngs(0), **options)


@pytest.mark.parametrize(
    "run",
    [
        lambda **o: linen(jax_rnn.linen.LSTM(12, **o)),
        lambda **o: linen(jax_rnn.linen.Stack(SPEC, **o)),
        lambda **o: linen(jax_rnn.linen.RNN(jax_rnn.linen.GRUCell(12, **o))),
        lambda **o: linen(jax_rnn.linen.RNN(nn.GRUCell(12), **o)),
        lambda **o: linen(jax_rnn.linen.RNN(nn.MGUCell(12), **o)),
        lambda **o: seeded(jax_rnn.nnx.GRU, 5, 12, **o)(X),
        lambda **o: seeded(jax_rnn.nnx.Stack, SPEC, **o)(X),
        lambda **o: jax_rnn.nnx.RNN(seeded(jax_rnn.nnx.LSTMCell, 5, 12, **o))(X),
        lambda **o: jax_rnn.nnx.RNN(seeded(nnx.LSTMCell, 5, 12), **o)(X),
        lambda **o: jax_rnn.nnx.RNN(seeded(nnx.SimpleCell, 5, 12), **o)(X),
    ],
)
def test_it_rounds_the_products_and_keeps_the_types(run):
    exact, rounded = run(), run(product_dtype="bfloat16")
    assert rounded.dtype == exact.dtype
    assert 1e-4 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 0.01


def test_flaxs_scan_refuses_it():
    cell = seeded(nnx.SimpleCell, 5, 12)
    layer = jax_rnn.nnx.RNN(cell, broadcast_rngs="dropout", product_dtype="bfloat16")
    with pytest.raises(ValueError, match="`product_dtype` is 'bfloat16', but only Flax's scan"):
        layer(X)
