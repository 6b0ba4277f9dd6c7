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


CONTROL_FLOW = {
    "cond": lambda layer, h: hk.cond(h.sum() < 1e9, layer, jnp.sin, h),
    "scan": lambda layer, h: hk.scan(lambda c, _: (layer(c), None), h, None, length=1)[0],
    "while": lambda layer, h: hk.fori_loop(
        0, (h.sum() < 1e9).astype(int), lambda _, c: layer(c), h
    ),
}


@every_loop
def test_control_flow_without_noise_works_and_leaves_the_stream_usable(loop):
    @hk.transform
    def model():
        return loop(lambda h: CONTROL_FLOW["cond"](jnp.tanh, h)), hk.next_rng_key()

    outputs, key = model.apply({}, KEY)
    assert_close(outputs, loop(jnp.tanh))
    assert not isinstance(key, jax.core.Tracer)


@pytest.mark.parametrize("flow", ["cond", "scan"])
def test_control_flow_reads_parameters_in_init_and_apply(flow):
    @hk.transform
    def model():
        linear = hk.Linear(32)
        return linear(H), LOOPS["unroll"](lambda h: CONTROL_FLOW[flow](linear, h))[:, 3], dropout(H)

    assert_close(*jax.jit(model.apply)(jax.jit(model.init)(KEY), KEY)[:2])


def test_a_module_that_is_built_beside_control_flow_keeps_its_name():
    def model():
        outputs = LOOPS["unroll"](lambda h: CONTROL_FLOW["scan"](hk.Linear(32, False), h))
        return outputs[:, 0], hk.Linear(1).name

    outputs, name = hk.transform(model).apply({"linear": {"w": jnp.eye(32)}}, KEY)
    assert_close(outputs, H)
    assert name == "linear_1"


@pytest.mark.parametrize("flow", CONTROL_FLOW.values(), ids=CONTROL_FLOW)
def test_dropout_inside_or_after_control_flow_is_refused(flow):
    for layer in (lambda h: flow(dropout, h), lambda h: dropout(flow(jnp.tanh, h))):
        with pytest.raises(ValueError, match="same dropout mask"):
            hk.transform(LOOPS["unroll"]).apply({}, KEY, layer)


@pytest.mark.parametrize(
    "layer",
    [
        lambda h: jax.random.gamma(hk.next_rng_key(), h),
        lambda h: hk.cond(jax.random.bernoulli(hk.next_rng_key()), jnp.sin, jnp.cos, h),
        lambda h: jax_rnn.unroll(
            lambda c, _, key: (hk.dropout(key, 0.5, c), ()), h, X, key=hk.next_rng_key()
        )[0],
    ],
    ids=["gamma", "predicate", "inner_loop"],
)
def test_other_noise_that_would_repeat_is_refused(layer):
    with pytest.raises(ValueError, match="same dropout mask"):
        hk.transform(LOOPS["unroll"]).apply({}, KEY, layer)


@pytest.mark.parametrize(
    "layer",
    [lambda h: hk.cond(False, dropout, lambda h: h, h), lambda h: (dropout(h), h)[1]],
    ids=["branch_not_taken", "dropped"],
)
def test_noise_that_reaches_no_result_is_allowed(layer):
    assert_close(hk.transform(LOOPS["unroll"]).apply({}, KEY, layer)[:, 3], H)


def test_a_step_that_is_not_traced_draws_a_mask_a_step():
    with jax.disable_jit():
        outputs = hk.transform(LOOPS["unroll"]).apply({}, KEY, dropout)
    assert len(jnp.unique(outputs[0], axis=0)) == 4


@pytest.mark.parametrize("name", ["activation_fn", "gate_fn"])
def test_a_function_of_a_spec_may_branch_but_not_draw(name):
    params = jax_rnn.init(KEY, jax_rnn.GRUSpec(3, 32))

    def run(function):
        return jax_rnn.rnn(jax_rnn.GRUSpec(3, 32, **{name: function}), params, X)[1]

    model = hk.transform(lambda function: (run(function), dropout(H)))
    assert_close(
        model.apply({}, KEY, lambda h: CONTROL_FLOW["cond"](jnp.tanh, h))[0], run(jnp.tanh)
    )
    with pytest.raises(ValueError, match="same dropout mask"):
        model.apply({}, KEY, dropout)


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
