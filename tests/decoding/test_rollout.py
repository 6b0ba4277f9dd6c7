"""`rollout` against a Python loop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import normal, with_padding
from rnn_cases import assert_close

from jax_rnn import decoding

KEY, STEPS, LENGTHS = jax.random.key(3), 5, np.array([2, 5, 1, 5])
STATE = {"h": normal(4, 3), "left": np.int32([2, 5, 1, 9])}
FIRST, COVARIATES = normal(4, 3, seed=1), 1 + abs(normal(4, STEPS, 3))


def step(weights, state, x):
    h = jnp.tanh(state["h"] @ weights + x)
    return {"h": h, "left": state["left"] - 1}, {"mean": h, "last": state["left"] == 1}


def feed(weights, key, y, covariate):
    return y["mean"] @ weights / covariate + jax.random.normal(key, covariate.shape)


def roll(weights, first, covariates):
    return decoding.rollout(
        KEY,
        functools.partial(step, weights),
        STATE,
        first,
        max_steps=STEPS,
        feed_fn=functools.partial(feed, weights),
        covariates=covariates,
        stop_fn=lambda y: y["last"],
    )


def python_loop(weights, x, covariates):
    state, steps = STATE, []
    for t in range(STEPS):
        state, y = step(weights, state, x)
        steps.append((y["mean"], x, state["h"]))
        x = feed(weights, jax.random.fold_in(KEY, t), y, covariates[:, t])
    outputs, inputs, states = (jnp.stack(arrays, 1) for arrays in zip(*steps, strict=True))
    real = (np.arange(STEPS) < LENGTHS[:, None])[..., None]
    return outputs * real, inputs * real, states[np.arange(4), LENGTHS - 1]


@functools.partial(jax.jit, static_argnums=0)
def with_gradients(function, *arguments):
    values, pullback = jax.vjp(function, *arguments)
    return values, pullback(jax.tree.map(jnp.cos, values))


def floats_of_rollout(*arguments):
    result = roll(*arguments)
    return result.outputs["mean"], result.inputs, result.state["h"]


@pytest.mark.parametrize("filler", [np.nan, 0])
def test_values_and_gradients_equal_a_python_loop_whatever_unused_covariates_hold(filler):
    padded = with_padding(COVARIATES, LENGTHS - 1, filler)
    expected = with_gradients(python_loop, normal(3, 3), FIRST, COVARIATES)
    assert_close(with_gradients(floats_of_rollout, normal(3, 3), FIRST, padded), expected)


def test_the_output_that_stops_a_row_counts():
    result = jax.jit(roll)(normal(3, 3), FIRST, np.tile(COVARIATES, (1, 2, 1)))
    assert result.lengths.tolist() == LENGTHS.tolist()
    assert result.finished.tolist() == [True, True, True, False]
    assert result.state["left"].tolist() == [0, 0, 0, 4]
    assert result.outputs["last"].sum(1).tolist() == [1, 1, 1, 0]


def doubling(**changes):
    arguments = {
        "step": lambda state, x: (state, 2 * x),
        "state": (),
        "first_input": np.ones(2, np.float32),
        "max_steps": 3,
        "feed_fn": lambda key, y, covariate: y,
    }
    return decoding.rollout(KEY, **(arguments | changes))


def test_counts_may_be_fed_and_nothing_else_is_needed():
    def feed_counts(key, y, covariate):
        assert covariate is None
        return y.astype(jnp.int32) + 1

    result = doubling(feed_fn=feed_counts)
    assert_close(
        result[:4],
        ([[2, 6, 14]] * np.ones((2, 1)), [[1, 3, 7]] * np.ones((2, 1)), np.full(2, 3), np.zeros(2)),
        0,
    )


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"covariates": np.ones((2, 2))}, ValueError, r"`covariates`.*\(2, 2\).*\(2, 3\)"),
        ({"covariates": np.ones((3, 3))}, ValueError, r"`covariates`.*\(3, 3\).*\(2, 3\)"),
        ({"first_input": 1.0}, ValueError, "`first_input`.*batch axis"),
        ({"first_input": [np.ones(2), np.ones(3)]}, ValueError, "`first_input`.*batch axis"),
        ({"state": np.ones(3)}, ValueError, r"`state` has shape \(3,\)"),
        ({"step": lambda s, x: (s, x.sum())}, ValueError, r"`y` has shape \(\)"),
        ({"feed_fn": lambda k, y, c: y[:, None]}, ValueError, r"`feed_fn` turned.*\(2, 1\)"),
        ({"feed_fn": lambda k, y, c: (y, y)}, TypeError, "`feed_fn` must return the structure"),
        (
            {"first_input": np.ones(2, np.int32), "feed_fn": lambda k, y, c: y / 3},
            ValueError,
            "`feed_fn` turned.*int32.*float32",
        ),
        ({"stop_fn": lambda y: y}, ValueError, "`stop_fn` must return one boolean a row"),
        ({"stop_fn": lambda y: y.sum() > 1}, ValueError, "`stop_fn` must return one boolean a row"),
    ],
)
def test_mistakes_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: doubling(**changes))
