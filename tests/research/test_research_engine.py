"""`research.rnn` is `rnn` with options: the same numbers without them, and the same `explain`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rnn_cases as cases

import jax_rnn
from jax_rnn import GRUSpec, LSTMSpec, research

KEY = jax.random.key(0)


@cases.on(None, "xla")
def test_without_options_it_gives_the_bits_of_rnn_in_bfloat16(implementation):
    spec = LSTMSpec(3, 8, 3, dropout=0.3)
    case = cases.draw(spec, 4, 6, cases.STEP_ARGUMENTS, dtype="bfloat16")
    arguments = spec, case.params, case.inputs
    options = {"dropout_key": KEY, "implementation": implementation, **case.steps}
    expected = jax_rnn.rnn(*arguments, **options)
    chex.assert_trees_all_equal(research.rnn(*arguments, **options), expected)
    if implementation == "xla":
        got = research.rnn(*arguments, return_carries=True, **options)
        chex.assert_trees_all_equal(got[:2], expected)


@pytest.mark.parametrize("spec", [LSTMSpec(3, 16), GRUSpec(3, 16)], ids=["lstm", "gru"])
def test_layer_norm_has_moderate_gradients_after_silence(spec):
    @jax.jit
    def largest_gradient(x):
        def loss(model):
            return jnp.mean((research.rnn(spec, model[0], x, layer_norm=model[1])[1] - 0.5) ** 2)

        gradients = jax.grad(loss)((params, research.init_layer_norm(spec)))
        return jnp.stack([abs(leaf).max() for leaf in jax.tree.leaves(gradients)]).max()

    case = cases.draw(spec, 2, 30)
    zeros = np.zeros_like(case.params[0].b_ih)
    params = (case.params[0]._replace(b_ih=zeros, b_hh=zeros),)
    silent_start = case.inputs * (np.arange(30) >= 12)[:, None]
    assert 0 < largest_gradient(silent_start) < 100 * largest_gradient(case.inputs)


@cases.on("cpu")
def test_explain_names_the_option_that_the_kernel_lacks(implementation):
    case = cases.draw(GRUSpec(3, 5))
    arguments = case.spec, case.params, case.inputs
    plain = jax_rnn.explain(*arguments)
    assert research.explain(*arguments, input_dropout=0.5, dropout_key=KEY) == plain
    assert research.explain(*arguments, recurrent_dropout=0.5) == plain  # It has no key.
    norms = research.init_layer_norm(case.spec)
    for name, value in [("layer_norm", norms), ("zoneout", 0.1), ("recurrent_dropout", 0.1)]:
        assert f"`{name}`" in research.explain(*arguments, dropout_key=KEY, **{name: value})
