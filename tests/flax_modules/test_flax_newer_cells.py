"""The minGRU, the LRU and the sLSTM as Flax modules."""

import jax
import numpy as np
import pytest
from flax import nnx, serialization
from rnn_cases import assert_close

import jax_rnn
import jax_rnn.linen
import jax_rnn.nnx

X = np.random.default_rng(0).standard_normal((2, 4, 3), np.float32)
STEPS = {"seq_lengths": np.array([4, 3]), "resets": np.array([[0, 0, 1, 0], [0, 1, 0, 0]], bool)}
SPECS = {
    "min_gru": jax_rnn.MinGRUSpec(3, 4, bias=False),
    "lru": jax_rnn.LRUSpec(3, 4, state_size=5),
    "slstm": jax_rnn.SLSTMSpec(3, 4, num_heads=2),
}


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_a_linen_checkpoint_loads_in_nnx_and_both_equal_rnn(spec):
    linen = jax_rnn.linen.Stack(spec)
    variables = jax.jit(linen.init)(jax.random.key(0), X)
    expected = jax_rnn.rnn(*linen.to_params(variables), X, **STEPS)
    assert_close(linen.apply(variables, X, **STEPS, return_carry=True), expected)

    graph, state = nnx.split(nnx.eval_shape(lambda: jax_rnn.nnx.Stack(spec, rngs=nnx.Rngs(0))))
    stored = serialization.msgpack_restore(serialization.to_bytes(variables["params"]))
    nnx.replace_by_pure_dict(state, stored)
    assert_close(nnx.merge(graph, state)(X, **STEPS, return_carry=True), expected)
