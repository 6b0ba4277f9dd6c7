"""Training the flat modules with optax, and saving the modules with Orbax."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import rnn_cases
from flax import linen as nn
from flax import nnx

import jax_rnn
import jax_rnn.linen
import jax_rnn.nnx
from jax_rnn.optim import as_tree

OPTIMIZERS = {
    "adagrad": optax.adagrad(1e-2),
    "adam": optax.adam(1e-2),
    "rmsprop": optax.rmsprop(1e-2),
    "momentum": optax.sgd(1e-2, momentum=0.9),
    "sgd": optax.sgd(1e-2),
}
INPUTS = np.random.default_rng(0).standard_normal((8, 3, 5), np.float32)  # batch 8


def deep_lstm(flat, initializer=nn.initializers.zeros):
    """Four layers of two units, with no input size."""
    names = ("kernel_init", "recurrent_kernel_init", "bias_init")
    return jax_rnn.linen.LSTM(2, num_layers=4, flat=flat, **dict.fromkeys(names, initializer))


@functools.partial(jax.jit, static_argnums=0)
def loss_and_gradient(module, variables):
    return jax.value_and_grad(lambda variables: module.apply(variables, INPUTS).sum())(variables)


@functools.partial(jax.jit, static_argnums=0)
def apply_gradient(name, grads, variables, opt_state):
    updates, opt_state = OPTIMIZERS[name].update(grads, opt_state)
    return optax.apply_updates(variables, updates), opt_state


def train_step(module, name, variables, opt_state):
    return apply_gradient(name, loss_and_gradient(module, variables)[1], variables, opt_state)


to_params = jax.jit(jax_rnn.linen.LSTM.to_params, static_argnums=0)


@functools.cache
def starts():
    """Variables for the flat module from zeros and from random weights, and the latter's tree."""
    zeros = jax.jit(deep_lstm(True).init)(jax.random.key(0), INPUTS)
    vector = np.random.default_rng(1).normal(0, 0.5, zeros["params"]["flat"].shape).astype("f4")
    tree = jax.jit(lambda: jax_rnn.linen.LSTM.from_params(deep_lstm(True).spec(5), vector)[1])()
    return zeros, {"params": {"flat": vector}}, tree


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_on_the_flat_lstm_lowers_the_loss_as_on_the_tree(name):
    jitted_step = jax.jit(train_step, static_argnums=(0, 1))

    def train(module, variables, steps):
        step = jitted_step if module.flat else train_step  # The tree's gradient compiles once.
        state = variables, jax.jit(OPTIMIZERS[name].init)(variables)
        for _ in range(steps):
            state = step(module, name, *state)
        assert loss_and_gradient(module, state[0])[0] < loss_and_gradient(module, variables)[0]
        return to_params(module, state[0])[1]

    zeros, random, tree = starts()
    assert not np.any(zeros["params"]["flat"])
    train(deep_lstm(True), zeros, 1)
    rnn_cases.assert_close(train(deep_lstm(True), random, 3), train(deep_lstm(False), tree, 3))


def test_as_tree_takes_a_linen_module():
    _, random, tree = starts()

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def updates(module, transform, variables):
        grads = jax.tree.map(jnp.cos, variables)
        return module.to_params(transform.update(grads, transform.init(variables), variables)[0])

    lamb, flat = optax.lamb(0.1), deep_lstm(True)
    got = updates(flat, as_tree(lamb, flat), random)
    rnn_cases.assert_close(got, updates(deep_lstm(False), lamb, tree))


def test_as_tree_works_in_an_nnx_optimizer():
    case = rnn_cases.draw(jax_rnn.GRUSpec(3, 2))

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: model(case.inputs).sum())(model))

    def train(flat):
        @nnx.jit
        def create():
            rngs = nnx.Rngs(0)
            rnn = jax_rnn.nnx.GRU.from_params(case.spec, case.params, flat=flat, rngs=rngs)
            model = nnx.Sequential(rnn, nnx.Linear(2, 1, kernel_init=nn.ones, rngs=rngs))
            transform = as_tree(optax.lamb(0.1), rnn) if flat else optax.lamb(0.1)
            return model, nnx.Optimizer(model, transform, wrt=nnx.Param)

        model, optimizer = create()
        step(model, optimizer)
        step(model, optimizer)
        return model.layers[0].to_params()[1], model.layers[1].kernel[...]

    rnn_cases.assert_close(train(flat=True), train(flat=False))


@pytest.mark.parametrize("flat", [False, True])
def test_modules_round_trip_through_orbax(tmp_path, flat):
    case = rnn_cases.draw(jax_rnn.ElmanSpec(3, 4, 2, dropout=0.5))

    def create(seed):
        options = {"dropout": 0.5, "recurrent_kernel_init": nn.initializers.normal(), "flat": flat}
        return jax_rnn.nnx.Elman(3, 4, 2, rngs=nnx.Rngs(seed), **options)

    module = nnx.jit(lambda: create(1))()
    linen, variables = jax_rnn.linen.Elman.from_params(case.spec, case.params, flat=flat)
    graph, abstract = nnx.split(nnx.eval_shape(lambda: create(0)))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "nnx", nnx.state(module))
        checkpointer.save(tmp_path / "linen", variables)
        checkpointer.wait_until_finished()
        restored = nnx.merge(graph, checkpointer.restore(tmp_path / "nnx", abstract))
        restored_variables = checkpointer.restore(tmp_path / "linen", variables)

    run = nnx.jit(lambda module: module(case.inputs))  # with dropout, so its stream must match too
    np.testing.assert_array_equal(run(restored), run(module))
    chex.assert_trees_all_equal(linen.to_params(restored_variables)[1], case.params)
