"""The modules' carries: the names of their fields, and their types."""

from collections import namedtuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jax_rnn
import jax_rnn.linen
import jax_rnn.nnx

both = pytest.mark.parametrize("framework", ["linen", "nnx"])
KEY, NORMAL = jax.random.key(0), nn.initializers.normal(0.5)
X, (C, H) = (np.random.default_rng(0).standard_normal((2, n, 3), np.float32) for n in (4, 2))
RESETS = np.array([[0, 0, 1, 0], [0, 1, 0, 0]], bool)
State = namedtuple("State", "hidden cell")


def bound(framework, spec, params, **options):
    if framework == "nnx":
        return jax_rnn.nnx.Stack.from_params(spec, params, rngs=nnx.Rngs(0), **options)
    module, variables = jax_rnn.linen.Stack.from_params(spec, params, **options)
    return module.bind(variables)


def assert_same_by_name(run):
    """`run(state)` returns a state and outputs."""
    ((c, h), want), got = jax.jit(lambda: (run((C, H)), run(State(hidden=H, cell=C))))()
    chex.assert_trees_all_equal(got, (State(hidden=h, cell=c), want))


@both
def test_a_stack_reads_and_returns_a_named_state_by_name(framework):
    spec = jax_rnn.LSTMSpec(3, 3)
    params = jax_rnn.init(KEY, spec, recurrent_kernel_init=NORMAL)

    def run(state):
        module = bound(framework, spec, params, reset_carry=(jax.tree.map(lambda a: a[0], state),))
        carry, first = module(X, initial_carry=(state,), resets=RESETS, return_carry=True)
        (final,), y = module.step(carry, X[:, 0], reset=[1, 0], reset_carry=(state,))
        return final, (first, y)

    assert_same_by_name(run)


@pytest.mark.parametrize(
    "layer",
    [
        jax_rnn.linen.RNN(nn.LSTMCell(3, recurrent_kernel_init=NORMAL, carry_init=NORMAL)),
        jax_rnn.linen.RNN(nn.LSTMCell(3, recurrent_kernel_init=NORMAL, activation_fn=jnp.sin)),
        jax_rnn.linen.RNN(jax_rnn.linen.LSTMCell(3), variable_carry="counts"),
        jax_rnn.nnx.RNN(nnx.OptimizedLSTMCell(3, 3, rngs=nnx.Rngs(0))),
    ],
    ids=["fused", "unrolled", "scanned", "nnx"],
)
def test_rnn_reads_and_returns_a_named_state_by_name(layer):
    def run(state):
        call = layer.bind(layer.init(KEY, X)) if isinstance(layer, nn.Module) else nnx.clone(layer)
        options = {"initial_carry": state, "resets": RESETS, "return_carry": True}
        final, outputs = call(X, **options)
        return final, [outputs, *(call(X, **options, reset_carry=r)[1] for r in (state, (C, H)))]

    assert_same_by_name(run)
