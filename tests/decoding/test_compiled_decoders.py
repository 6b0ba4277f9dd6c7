"""The decoders' compiled loops give what their plain ones do."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from rnn_cases import TOLERANCES, assert_close

import jax_rnn
from jax_rnn import attention, decoding
from jax_rnn._backends.cpu import interpreter
from jax_rnn._base import tracing
from jax_rnn.decoding import _blocks

KEY, VOCABULARY, START = jax.random.key(0), 21, np.arange(3)
RNG = np.random.default_rng(0)
TABLE, READOUT = (
    np.float32(RNG.normal(size=shape)) for shape in [(VOCABULARY, 6), (18, VOCABULARY)]
)
GRU, LSTM = jax_rnn.GRUSpec(6, 18), jax_rnn.LSTMSpec(6, 18, num_layers=2, residual=True)


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def step_of(spec, params):
    def step(carry, tokens):
        carry, y = jax_rnn.step(spec, params, carry, jnp.asarray(TABLE)[tokens])
        return carry, y @ READOUT

    return step


def compiled_and_plain(function, monkeypatch, *arguments):
    """Its results both ways, and the interpreter's calls in the first."""
    lowered = jax.jit(lambda *a: function(*a)).lower(*arguments)
    calls = re.findall(r"jax_rnn_cpu_program_(\w+)", lowered.as_text())
    with monkeypatch.context() as patch:
        patch.setattr(interpreter.Interpreter, "slower", lambda *_: "the test says so")
        patch.setattr(_blocks, "_MOST_BYTES", 0)
        tracing.compiled.cache_clear()
        plain = jax.jit(lambda *a: function(*a)).lower(*arguments)
        tracing.compiled.cache_clear()
    assert "jax_rnn_cpu_program" not in plain.as_text()
    return lowered.compile()(*arguments), plain.compile()(*arguments), calls


@pytest.mark.parametrize(
    "ends, max_steps, kernels",
    [(None, 20, 1), ([1, 17, 99], 37, 1), ([48, 49, 999], 115, 2), ([2, 3, 60], 200, 2)],
)
def test_rows_end_anywhere_in_any_block(ends, max_steps, kernels, monkeypatch):
    inner = step_of(GRU, jax_rnn.init(KEY, GRU))

    def step(state, tokens):
        (carry, logits), left = inner(state[0], tokens), state[1] - 1
        return (carry, left), logits.at[:, 0].set(jnp.where(left == 0, jnp.inf, -jnp.inf))

    def sample(key):
        state = jax_rnn.zero_carry(GRU, 3), np.int32(ends or [99] * 3)
        limits = {"end_token": ends and 0, "max_steps": max_steps, "temperature": 0.8}
        limits |= {"top_k": 9, "top_p": 0.9} if max_steps < 40 and ends else {}
        return decoding.sample(key, step, state, START, **limits)

    got, expected, calls = compiled_and_plain(sample, monkeypatch, KEY)
    assert calls == ["infer"] * kernels
    assert got.lengths.tolist() == np.minimum(ends or [99] * 3, max_steps).tolist()
    np.testing.assert_array_equal(got.tokens, expected.tokens)
    assert_close(got, expected)


@pytest.mark.parametrize(
    "spec, dtype, balance", [(GRU, "int8", False), (LSTM, "int8", True), (LSTM, "bfloat16", False)]
)
def test_packed_weights_stay_packed(spec, dtype, balance, monkeypatch):
    options = {"balance": balance} if dtype == "int8" else {}
    params = jax_rnn.init(KEY, spec)
    if balance:
        params = tuple(p._replace(w_ih=p.w_ih.at[:, 0].multiply(1e-3)) for p in params)
    packed = jax_rnn.pack(spec, params, dtype=dtype, **options)

    def greedy(packed):
        state = jax_rnn.zero_carry(spec, 3)
        return decoding.greedy(step_of(spec, packed), state, START, max_steps=5)

    got, expected, calls = compiled_and_plain(greedy, monkeypatch, packed)
    assert calls == ["infer"]
    assert_close(got, expected)
    arguments = step_of(spec, packed), jax_rnn.zero_carry(spec, 3), np.zeros((3, 4), np.int32)
    assert "packed_product" in jax_rnn.explain_unroll(*arguments, verbose=True)


def scheduled(params):
    step, inputs = step_of(GRU, params), np.ones((3, 7), np.int32)
    options = {"probability": 0.5, "seq_lengths": [7, 2, 5]}
    return decoding.scheduled_sample(KEY, step, jax_rnn.zero_carry(GRU, 3), inputs, **options)


def rolled_out(params):
    return decoding.rollout(
        KEY,
        functools.partial(jax_rnn.step, GRU, params),
        jax_rnn.zero_carry(GRU, 3),
        TABLE[:3],
        max_steps=7,
        feed_fn=lambda key, y, _: y[:, :6] + jax.random.normal(key, (3, 6)),
        stop_fn=lambda y: y[:, 0] > 0.2,
    )


def attended(params):
    wrapper = attention.AttentionWrapper(attention.Bahdanau(18, 4, 16))
    weights = attention.init(KEY, wrapper)
    memory = attention.prepare(
        wrapper, weights, READOUT[:3, :20].reshape(3, 5, 4), seq_lengths=[5, 2, 3]
    )
    cell = attention.wrap(wrapper, weights, memory, functools.partial(jax_rnn.step, GRU, params))
    first = attention.zero_state(wrapper, memory, jax_rnn.zero_carry(GRU, 3))
    return decoding.teacher_force(cell, first, TABLE.reshape(3, -1, 2)[:, :7])


@pytest.mark.parametrize("decoder", [scheduled, rolled_out, attended])
def test_the_decoders_for_training_are_compiled_in_both_passes(decoder, monkeypatch):
    def loss(params):
        result = decoder(params)
        return jnp.sin(result.outputs).sum(), result

    gradient = jax.grad(loss, has_aux=True)
    got, expected, calls = compiled_and_plain(gradient, monkeypatch, jax_rnn.init(KEY, GRU))
    assert calls == ["forward", "backward"]
    assert_close(got, expected, TOLERANCES["float32"][1])
