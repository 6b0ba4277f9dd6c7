"""Seeded arguments for the attention tests."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_rnn
from jax_rnn import attention, decoding


def normal(*shape, seed=0, dtype="float32"):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(jnp.dtype(dtype))


def random_params(init, spec, dtype="float32"):
    """Parameters of the right tree with nothing at zero, drawn without compiling anything."""
    shapes, rng = jax.eval_shape(init, jax.random.key(0), spec), np.random.default_rng(1)

    def draw(like):
        values = rng.normal(0, max(like.shape) ** -0.5, like.shape) if like.shape else 0.8
        return np.asarray(values).astype(jnp.dtype(dtype))

    return jax.tree.map(draw, shapes)


def with_padding(values, lengths, filler=np.nan):
    padded = values.copy()
    padded[np.arange(values.shape[1]) >= np.asarray(lengths)[:, None]] = filler
    return padded


def decoder(wrapper, input_size, units, dtype="float32"):
    """An LSTM for `wrapper`: `(specs, params)`, each a pair of the wrapper's and the LSTM's."""
    lstm = jax_rnn.LSTMSpec(input_size + wrapper.attention_size, units)
    params = random_params(attention.init, wrapper, dtype), random_params(jax_rnn.init, lstm, dtype)
    return (wrapper, lstm), params


def attending_cell(specs, params, values, lengths, key=None):
    """The wrapped LSTM, and its first state."""
    (wrapper, lstm), (weights, lstm_params) = specs, params
    memory = attention.prepare(wrapper, weights, values, seq_lengths=lengths)
    cell = functools.partial(jax_rnn.step, lstm, lstm_params)
    carry = jax_rnn.zero_carry(lstm, values.shape[0], values.dtype)
    state = attention.zero_state(wrapper, memory, carry)
    return attention.wrap(wrapper, weights, memory, cell, key=key), state


@jax.jit
def force(specs, params, values, memory_lengths, inputs, lengths, key=None):
    cell, state = attending_cell(specs, params, values, memory_lengths, key)
    return decoding.teacher_force(cell, state, inputs, seq_lengths=lengths)
