"""A spec's functions may close over values that change, as a cell of `unroll` may."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from own_scan import H, W, X, scan, twice
from rnn_cases import assert_close

import jax_rnn


@pytest.mark.parametrize("wrap", [float, np.float32, lambda v: np.full(16, v, "f"), jnp.asarray])
def test_an_eager_call_sees_the_present_value(wrap):
    settings = {}

    def step_fn(w, h, x):
        return twice(jnp.tanh(settings["gain"] * h @ w + x))

    def carry_fn(batch_shape, units, dtype):
        return jnp.full((*batch_shape, units), settings["start"], dtype)

    spec = jax_rnn.CustomSpec(16, 16, init_fn=lambda *_: W, step_fn=step_fn, carry_fn=carry_fn)
    for gain, start in [(1, 0.5), (2, 0.5), (2, -1)]:
        settings.update(gain=wrap(np.float32(gain)), start=start)
        want = scan(lambda h, x: step_fn(W, h, x), 0 * H + start, X)[1]
        assert_close(jax_rnn.rnn(spec, (W,), X)[1], want)


def test_an_array_that_is_changed_in_place_is_seen_by_a_gate():
    slope = np.ones(16, "f")
    spec = jax_rnn.GRUSpec(16, 16, gate_fn=lambda v: jax.nn.sigmoid(slope * v))
    params = jax_rnn.init(jax.random.key(0), spec)
    jax_rnn.rnn(spec, params, X)
    slope *= 3
    fresh = jax_rnn.GRUSpec(16, 16, gate_fn=lambda v: jax.nn.sigmoid(3 * v))
    assert_close(jax_rnn.rnn(spec, params, X), jax_rnn.rnn(fresh, params, X))


def test_a_rule_in_a_step_function_sees_the_present_value():
    settings, scaled = {}, jax.custom_vjp(lambda a: a)
    scaled.defvjp(lambda a: (a, None), lambda _, g: (settings["scale"] * g,))

    def step_fn(w, h, x):
        return twice(jnp.tanh(scaled(h @ w) + x))

    spec = jax_rnn.CustomSpec(16, 16, init_fn=lambda *_: W, step_fn=step_fn)
    for settings["scale"] in (1.0, 0.5):
        got = jax.grad(lambda w: jax_rnn.rnn(spec, (w,), X)[1].sum())(W)
        want = jax.grad(lambda w: scan(lambda h, x: step_fn(w, h, x), 0 * H, X)[1].sum())(W)
        assert_close(got, want, 5e-5)
