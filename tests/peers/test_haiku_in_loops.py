"""A Haiku module used inside one of our loops works, or is told the way."""

import haiku as hk
import jax
import jax.numpy as jnp
import pytest
from rnn_cases import assert_close
from step_loops import KEY, LOOPS, H, X

import jax_rnn

every_loop = pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)


def dropout(h):
    return hk.dropout(hk.next_rng_key(), 0.5, h)


@every_loop
@pytest.mark.parametrize("reserved", [0, 8])
def test_dropout_that_would_repeat_is_refused(loop, reserved):
    def model():
        hk.reserve_rng_keys(reserved)
        return loop(dropout)

    with pytest.raises(ValueError, match=r"same dropout mask.*hk\.with_rng"):
        hk.transform(model).apply({}, KEY)


def test_dropout_under_the_key_of_the_step_draws_a_mask_a_step():
    def step(h, x, key):
        with hk.with_rng(key):
            return h, hk.cond(True, dropout, jnp.tanh, h)

    def model():
        outputs = jax_rnn.unroll(step, H, X, key=hk.next_rng_key())[1]
        return outputs, dropout(H)  # The stream still works after the loop.

    outputs, after = hk.transform(model).apply({}, KEY)
    assert len(jnp.unique(outputs[0], axis=0)) == 4
    assert jnp.unique(after).tolist() == [0, 2]


@every_loop
def test_creating_parameters_is_refused(loop):
    with pytest.raises(ValueError, match=r"created a parameter.*running_init"):
        hk.transform(lambda: loop(hk.Linear(32))).init(KEY)


@every_loop
def test_setting_state_is_refused(loop):
    def counted(h):
        hk.set_state("calls", hk.get_state("calls", (), init=jnp.zeros) + 1)
        return h

    model = hk.transform_with_state(lambda: loop(counted))
    with pytest.raises(ValueError, match="created or set its state"):
        model.init(KEY)
    with pytest.raises(ValueError, match="created or set its state"):
        model.apply({}, {"~": {"calls": jnp.zeros(())}}, None)


@every_loop
def test_reading_parameters_and_state_works(loop):
    @hk.transform_with_state
    def model():
        linear = hk.Linear(32, with_bias=False)

        def layer(h):
            return hk.remat(linear)(h) * hk.get_state("gain", (), init=jnp.ones)

        if hk.running_init():
            layer(H)
        return loop(layer)

    params, state = jax.jit(model.init)(KEY)
    want = jax.jit(lambda w: loop(lambda h: h @ w))(params["linear"]["w"])
    assert_close(jax.jit(model.apply)(params, state, KEY)[0], want)


def test_the_state_of_haikus_lstm_is_read_by_name():
    spec, state = jax_rnn.LSTMSpec(3, 32), hk.LSTMState(hidden=H, cell=-H)
    params = jax_rnn.init(KEY, spec)
    want = jax_rnn.rnn(spec, params, X, (jax_rnn.LSTMCarry(c=-H, h=H),))
    assert_close(jax_rnn.rnn(spec, params, X, (state,)), want)
