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


def stepped(step, carry, x):
    return jax.lax.scan(step, carry, x.swapaxes(0, 1))[1][-1]


@both
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("learned", [False, True])
def test_a_half_stack_streams_what_one_call_gives(framework, dtype, learned):
    spec = jax_rnn.LRUSpec(4, 16, r_min=0.999, r_max=0.9999, max_phase=0.001)
    x = jnp.ones((2, 1500, 4), dtype)

    @jax.jit
    def run():
        params = jax_rnn.init(KEY, spec, dtype=dtype)
        stack = bound(framework, spec, params, learn_initial_carry=learned)
        first = stack.initialize_carry(*[None] * (framework == "linen"), (2, 4))
        starts = stack(x[:, :1], return_carry=True)[0], stack.step(None, x[:, 0])[0]

        def chunk(carry, inputs):
            carry, outputs = stack(inputs, initial_carry=carry, return_carry=True)
            return carry, outputs[:, -1]

        streams = [stepped(stack.step, carry, x[:, 1:]) for carry in starts]
        return stack(x)[:, -1], [*streams, stepped(chunk, first, x.reshape(2, -1, 2, 4))]

    whole, streams = run()
    for y in streams:
        assert y.dtype == whole.dtype == dtype
        np.testing.assert_allclose(np.float32(y), np.float32(whole), rtol=jnp.finfo(dtype).eps)


@pytest.mark.parametrize("rnn", [nnx.RNN, jax_rnn.nnx.RNN])
def test_a_half_cell_of_ours_keeps_a_float32_carry_in_either_rnn(rnn):
    cell = jax_rnn.nnx.LSTMCell(3, 3, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    carry, outputs = rnn(cell, return_carry=True)(X.astype(jnp.bfloat16))
    assert (carry.c.dtype, carry.h.dtype, outputs.dtype) == ("float32", "float32", "bfloat16")


def test_a_half_carry_that_is_drawn_has_the_numbers_of_that_type():
    module = jax_rnn.linen.GRU(3, carry_init=NORMAL, param_dtype=jnp.bfloat16)
    (h,) = module.initialize_carry(KEY, (2, 3))
    assert h.dtype == jnp.float32
    np.testing.assert_array_equal(h, NORMAL(jax.random.split(KEY, 1)[0], (2, 3), jnp.bfloat16))


@pytest.mark.parametrize("carry", [None, H])
def test_a_half_cell_of_flaxs_keeps_the_types_that_flax_gives(carry):
    def types(rnn):
        cell = nn.GRUCell(3, param_dtype=jnp.bfloat16, recurrent_kernel_init=NORMAL)
        layer, x = rnn(cell, return_carry=True), X.astype(jnp.bfloat16)
        return jax.eval_shape(lambda: layer.apply(layer.init(KEY, x), x, initial_carry=carry))

    assert types(jax_rnn.linen.RNN) == types(nn.RNN)
