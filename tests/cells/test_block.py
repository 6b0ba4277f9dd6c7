"""The block ops, beyond the values that test_golden.py holds them to."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from rnn_cases import assert_close

from jax_rnn import block

TIME, BATCH, WIDTH, UNITS = 4, 2, 3, 5


def draw(dtype=np.float32, **shapes):
    rng = np.random.default_rng(0)
    return {name: rng.normal(0, 0.7, shape).astype(dtype) for name, shape in shapes.items()}


def lstm_arguments(*time, dtype=np.float32):
    state, peepholes = (BATCH, UNITS), dict.fromkeys(["wci", "wcf", "wco"], UNITS)
    weights = {"w": (WIDTH + UNITS, 4 * UNITS), "b": 4 * UNITS, **peepholes}
    return draw(dtype, x=(*time, BATCH, WIDTH), cs_prev=state, h_prev=state, **weights)


def gru_arguments(dtype=np.float32):
    weights = {"w_ru": (WIDTH + UNITS, 2 * UNITS), "w_c": (WIDTH + UNITS, UNITS)}
    return draw(
        dtype, x=(BATCH, WIDTH), h_prev=(BATCH, UNITS), b_ru=2 * UNITS, b_c=UNITS, **weights
    )


def test_all_seven_outputs_have_true_derivatives_through_the_clip():
    @jax.jit
    def run(arguments):
        return block.block_lstm(3, **arguments, cell_clip=0.5, use_peephole=True)

    with jax.enable_x64():
        arguments = lstm_arguments(TIME, dtype=np.float64)
        assert 0.1 < np.mean(abs(np.asarray(run(arguments).cs)) == 0.5) < 0.7
        check_grads(run, (arguments,), order=1, eps=1e-6)


def test_a_traced_length_compiles_once_and_nothing_past_it_counts():
    arguments, traces = lstm_arguments(TIME), []
    x = arguments.pop("x")

    @jax.jit
    def run(count, x):
        traces.append(count)
        outputs, pullback = jax.vjp(lambda x, a: block.block_lstm(count, x, **a), x, arguments)
        return outputs, pullback(outputs)

    whole = jax.device_get(run(TIME, x)[0])
    for count in (-1, 0, 2, TIME + 3):
        real = (np.arange(TIME) < count)[:, None, None]
        outputs, gradients = run(count, np.where(real, x, np.nan))
        assert_close(outputs, [real * output for output in whole], 0)
        assert_close(gradients, run(count, x)[1], 0)
    assert len(traces) == 1


def test_the_state_defaults_to_zeros():
    arguments = lstm_arguments(TIME)
    x, w, b = (arguments[name] for name in "xwb")
    zeros = np.zeros((BATCH, UNITS), np.float32)
    first = jax.jit(block.lstm_block_cell)(x[0], zeros, zeros, w, b)
    assert_close([np.asarray(a)[0] for a in jax.jit(block.block_lstm)(TIME, x, w, b)], first)
    assert block.block_lstm(0, x[:0], w, b).h.shape == (0, BATCH, UNITS)


def test_a_half_precision_cell_state_is_summed_in_float32():
    # With the gates open and ci = 0.01, a bfloat16 sum would stop growing at 4.
    x, w = jnp.zeros((1000, 1, 1), jnp.bfloat16), jnp.zeros((2, 4), jnp.bfloat16)
    b = jnp.array([30, 0.01, 30, 0], jnp.bfloat16)
    outputs = jax.jit(functools.partial(block.block_lstm, cell_clip=None))(1000, x, w, b)
    assert float(outputs.cs[-1, 0, 0]) == pytest.approx(10, abs=0.1)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64])
def test_types_come_out_as_they_went_in(dtype):
    with jax.enable_x64():
        outputs = [
            jax.eval_shape(block.lstm_block_cell, **lstm_arguments(dtype=dtype)),
            jax.eval_shape(block.block_lstm, 2, **lstm_arguments(TIME, dtype=dtype)),
            jax.eval_shape(block.gru_block_cell, **gru_arguments(dtype)),
        ]
    assert {leaf.dtype for leaf in jax.tree.leaves(outputs)} == {jnp.dtype(dtype)}


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"seq_len_max": TIME + 1}, r"`seq_len_max` must lie in 0\.\.4"),
        ({"seq_len_max": -1}, r"`seq_len_max` must lie in 0\.\.4"),
        ({"seq_len_max": [1, 2]}, "`seq_len_max` must be one integer"),
        ({"seq_len_max": 2.0}, "`seq_len_max` must be one integer"),
        ({"x": np.zeros((BATCH, WIDTH))}, r"`x` has shape \(2, 3\).*\[time, batch, input\]"),
        ({"x": np.zeros((TIME, BATCH, 9))}, r"`w` has shape \(8, 20\), but needs \(14, 20\)"),
        ({"w": np.zeros((8, 21))}, r"`w` has shape \(8, 21\)"),
        ({"b": np.zeros(1)}, r"`b` has shape \(1,\), but needs \(20,\)"),
        ({"h_prev": np.zeros((1, UNITS))}, r"`h_prev` has shape \(1, 5\), but needs \(2, 5\)"),
        ({"use_peephole": True, "wcf": None}, "`wcf` is None"),
        ({"cell_clip": float("nan")}, "`cell_clip` must be finite"),
    ],
)
def test_lstm_mistakes_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        block.block_lstm(**{"seq_len_max": TIME, **lstm_arguments(TIME), **changes})


def test_swapped_gru_weights_are_named():
    arguments = gru_arguments()
    with pytest.raises(ValueError, match=r"`b_ru` has shape \(5,\), but needs \(10,\)"):
        block.gru_block_cell(**arguments | {"b_ru": arguments["b_c"]})
