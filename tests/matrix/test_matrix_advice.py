"""`explain` tells of `matrix_scan` when a hand-written cell of its form runs as the scan."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_rnn


def read(state, vector):
    return jnp.einsum("...kv,...k->...v", state, vector)


def linear_attention(state, x):
    state = 0.9 * state + x[..., None] * jnp.tanh(x)[..., None, :]
    return state, read(state, x)


def gated_delta_rule(state, x):
    state = jax.nn.sigmoid(x)[..., None] * state
    beta = jax.nn.sigmoid(x[..., :1, None])
    state = state + beta * jnp.einsum("...k,...v->...kv", x, x - read(state, x))
    return state, read(state, x)


def by_matmul(state, x):
    state = state - x[..., None] @ read(state, x)[..., None, :]
    return state, read(state, x)


def by_vmap_of_outer(state, x):
    state = state + jax.vmap(jax.vmap(jnp.outer))(x, x)
    return state, read(state, x)


def hebbian(state, x):
    """Both factors depend on the state."""
    y = jnp.tanh(x + read(state, x))
    return 0.9 * state + y[..., None] * y[..., None, :], y


def squashed(state, x):
    state = jnp.tanh(state + x[..., None] * x[..., None, :])
    return state, read(state, x)


def with_a_decay_for_each_entry(state, x):
    state = jnp.exp(x[..., None] - x[..., None, :]) * state + x[..., None] * x[..., None, :]
    return state, read(state, x)


def forgetful(state, x):
    return x[..., None] * x[..., None, :], read(state, x)


def elementwise(state, x):
    return 0.9 * state + x[..., None], read(state, x)


def explain(cell, implementation=None):
    def never_compiled(state, x):
        jax.debug.callback(lambda _: None, x)
        return cell(state, x)

    arrays = np.zeros((2, 3, 8, 8), np.float32), np.zeros((2, 5, 3, 8), np.float32)
    return jax_rnn.explain_unroll(never_compiled, *arrays, implementation=implementation)


@pytest.mark.parametrize("cell", [linear_attention, gated_delta_rule, by_matmul, by_vmap_of_outer])
def test_a_cell_of_this_form_is_told(cell):
    line = explain(cell)
    assert line.startswith("xla: the scan, because") and "matrix_scan" in line


@pytest.mark.parametrize(
    "cell", [hebbian, squashed, with_a_decay_for_each_entry, forgetful, elementwise]
)
def test_any_other_is_not(cell):
    assert "matrix_scan" not in explain(cell)


def test_nor_is_one_who_asked_for_the_scan():
    assert explain(linear_attention, "xla") == "xla: the scan, as asked"
