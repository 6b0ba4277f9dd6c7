"""Gated DeltaNet, Mamba-2 and the mLSTM against their papers' equations in NumPy."""

import functools
import pickle

import any_cell
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from rnn_cases import assert_close, assert_gradients_close

import jax_rnn
import jax_rnn.linen
import jax_rnn.nnx
from jax_rnn import GatedDeltaNetSpec, Mamba2Spec, MLSTMSpec, research

KEY = jax.random.key(0)
DELTA = GatedDeltaNetSpec(3, 4, num_heads=2)
MAMBA = Mamba2Spec(3, 4, num_heads=2, state_size=3)
MLSTM = MLSTMSpec(3, 4, num_heads=2)
EACH = pytest.mark.parametrize("spec", [DELTA, MAMBA, MLSTM], ids=["delta", "mamba", "mlstm"])


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def silu(x):
    return x * sigmoid(x)


def plus(x, bias):
    return x if bias is None else x + bias


def by_root_mean_square(x, epsilon):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + epsilon)


def convolve(window, x, taps):
    recent = np.vstack([window, x])
    return recent[1:], (recent * taps).sum(0)


def gated_delta_net(spec, p, carry, x):
    heads, size, value_size = carry.state.shape
    window, mixed = convolve(carry.window, p.w_qkv @ x, p.conv)
    q_and_k, v = np.split(silu(mixed), [-heads * value_size])
    q_and_k = q_and_k.reshape(2, -1, size)
    q, k = q_and_k / np.sqrt((q_and_k**2).sum(-1, keepdims=True) + 1e-6)
    alpha = np.exp(-np.exp(p.a_log) * np.logaddexp(0, p.w_dt @ x + p.dt_bias))
    beta = sigmoid(p.w_beta @ x) * (2 if spec.negative_eigenvalues else 1)
    states, outputs = [], []
    for h, value in enumerate(v.reshape(heads, -1)):
        query, key = q[h * len(q) // heads], k[h * len(k) // heads]
        transition = alpha[h] * (np.eye(size) - beta[h] * np.outer(key, key))
        states.append(transition @ carry.state[h] + beta[h] * np.outer(key, value))
        outputs.append(p.norm * by_root_mean_square(query @ states[h] / size**0.5, 1e-6))
    y = p.w_out @ (np.concatenate(outputs) * silu(p.w_gate @ x))
    return jax_rnn.MatrixCarry(np.stack(states), window), y


def mamba2(spec, p, carry, x):
    heads, size, head_size = carry.state.shape
    z, mixed, dt = np.split(plus(p.w_in @ x, p.b_in), [heads * head_size, -heads])
    window, mixed = convolve(carry.window, mixed, p.conv)
    u, b_and_c = np.split(silu(plus(mixed, p.b_conv)), [heads * head_size])
    b, c = b_and_c.reshape(2, -1, size).repeat(heads // spec.num_groups, 1)
    u, dt = u.reshape(heads, -1), np.logaddexp(0, dt + p.dt_bias)
    state = np.exp(-np.exp(p.a_log) * dt)[:, None, None] * carry.state
    state = state + np.einsum("h,hn,hp->hnp", dt, b, u)
    y = (np.einsum("hn,hnp->hp", c, state) + p.d[:, None] * u).ravel() * silu(z)
    y = p.norm * by_root_mean_square(y.reshape(spec.num_groups, -1), 1e-5).ravel()
    return jax_rnn.MatrixCarry(state, window), plus(p.w_out @ y, p.b_out)


def mlstm(spec, p, carry, x):
    """It steps the unscaled `c` and `n`, and scales them only to store them."""
    heads, size = carry.n.shape
    u, z = np.split(plus(p.w_in @ x, p.b_in), 2)
    window, mixed = convolve(carry.window, u, p.conv)
    mixed = silu(mixed + p.b_conv)
    sources = np.stack([mixed, mixed, u]).reshape(3, -1, spec.block_size, 1)
    qkv = plus((p.w_qkv @ sources).reshape(3, -1), p.b_qkv)
    i, f = np.split(p.w_gates @ qkv.ravel() + p.b_gates, 2)
    i, kept = np.exp(i)[:, None], (sigmoid(f) * np.exp(carry.m))[:, None]
    q, k, v = qkv.reshape(3, heads, size)
    k = i * k / size**0.5
    c, n = kept[..., None] * carry.c + k[:, :, None] * v[:, None], kept * carry.n + k
    scale = np.maximum(kept, i)
    divisor = np.maximum(abs((n * q).sum(1, keepdims=True)), 1) + 1e-6 * scale
    h = np.einsum("hk,hkv->hv", q, c) / divisor
    h = by_root_mean_square(h - h.mean(1, keepdims=True), 1e-5).ravel()
    y = plus(p.w_out @ (((1 + p.norm) * h + p.skip * mixed) * silu(z)), p.b_out)
    return jax_rnn.MLSTMCarry(c / scale[..., None], n / scale, np.log(scale[:, 0]), window), y


STEPS = {GatedDeltaNetSpec: gated_delta_net, Mamba2Spec: mamba2, MLSTMSpec: mlstm}


def by_hand(spec, params, inputs, carry=None, reset_carry=None, **steps):
    zeros = jax.device_get(jax_rnn.zero_carry(spec, len(inputs)))
    step = functools.partial(STEPS[type(spec)], spec)
    return any_cell.run(spec, step, params, inputs, carry or zeros, reset_carry or zeros, **steps)


def draw(spec, steps=9):
    params = any_cell.normal_like(jax.eval_shape(jax_rnn.init, KEY, spec), 1, 0.5)
    carry = any_cell.normal_like(jax.eval_shape(lambda: jax_rnn.zero_carry(spec, 4)), 2)
    return params, any_cell.normal_like(np.empty((4, steps, spec.input_size)), 3), carry


@pytest.mark.parametrize(
    "spec, names, options",
    [
        (
            GatedDeltaNetSpec(3, 5, num_heads=4, num_key_heads=2, key_size=3, value_size=2,
                              negative_eigenvalues=True, reverse=True),
            ("seq_lengths", "mask", "resets"), {},
        ),
        (GatedDeltaNetSpec(3, 4, num_heads=2, conv_size=1), ("mask",), {"implementation": "xla"}),
        (
            Mamba2Spec(3, 4, num_heads=4, state_size=3, num_groups=2, bias=True,
                       bidirectional=True),
            ("seq_lengths", "resets"), {},
        ),
        (
            Mamba2Spec(4, 4, num_heads=1, head_size=3, state_size=2, conv_size=2, conv_bias=False,
                       residual=True),
            ("mask", "resets"), {"implementation": "chunked"},
        ),
        (MLSTMSpec(3, 4, num_heads=2, bias=True), ("seq_lengths", "mask", "resets"), {}),
        (MLSTMSpec(3, 3, num_heads=2, block_size=2, reverse=True), (), {"checkpoint_every": 3}),
    ],
    ids=["delta", "delta-xla", "mamba", "mamba-chunked", "mlstm", "mlstm-checkpointed"],
)  # fmt: skip
def test_values_and_gradients_match_numpy(spec, names, options):
    (params, inputs, carry), steps = draw(spec), any_cell.draw_steps(time=9, names=names)
    if "mask" in steps:
        inputs = np.where(steps["mask"][..., None], inputs, np.nan)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        any_cell.assert_matches(
            functools.partial(jax_rnn.rnn, spec, **steps, **options),
            functools.partial(by_hand, spec, **steps),
            *(params, inputs, carry),
        )


@EACH
def test_whole_in_pieces_and_step_by_step_on_a_flat_vector(spec):
    params, inputs, carry = draw(spec, 8)
    resets, flat = any_cell.draw_steps(time=8)["resets"], jax_rnn.to_flat(spec, params)
    expected = by_hand(spec, params, inputs, carry, resets=resets)

    def by_step(carry, x, resets):
        carry, y = jax_rnn.step(spec, flat, carry, x[:, 0], reset=resets[:, 0])
        return carry, y[:, None]

    def by_piece(carry, x, resets):
        return jax_rnn.rnn(spec, flat, x, carry, resets=resets)

    for run, count in ((by_step, 8), (by_piece, 4)):  # A piece is shorter than the window.
        run, state, outputs = jax.jit(run), carry, []
        for piece in zip(np.split(inputs, count, 1), np.split(resets, count, 1), strict=True):
            state, y = run(state, *piece)
            outputs.append(y)
        assert_close((state, np.concatenate(outputs, 1)), expected)


@EACH
def test_nan_stays_in_its_own_sequence(spec):
    params, inputs, _ = draw(spec)
    resets = np.isin(np.arange(9), (3, 6))[None].repeat(4, 0)

    @jax.jit
    def train(inputs):
        results, pull_back = jax.vjp(lambda x: jax_rnn.rnn(spec, params, x, resets=resets), inputs)
        return results, pull_back(results)[0]

    (clean_final, clean_outputs), clean_gradient = jax.device_get(train(inputs))
    inputs[0, 4, 0] = np.nan
    (final, outputs), gradient = jax.tree.map(np.array, train(inputs))
    assert np.isnan(outputs[0, 4:6]).all()
    outputs[0, 4:6], gradient[0, 3:6] = clean_outputs[0, 4:6], clean_gradient[0, 3:6]
    assert_close((final, outputs, gradient), (clean_final, clean_outputs, clean_gradient), 0)


@pytest.mark.parametrize("implementation", [None, "cpu", "hoisted"])
def test_a_reset_carry_runs_step_by_step(implementation):
    (params, inputs, carry), steps = draw(MAMBA), any_cell.draw_steps(time=9)
    options = {"reset_carry": carry, **steps}
    got = jax_rnn.rnn(MAMBA, params, inputs, **options, implementation=implementation)
    assert_close(got, by_hand(MAMBA, params, inputs, **options))


def test_explain_says_which_form_runs():
    params, inputs, carry = draw(DELTA)
    explain = functools.partial(jax_rnn.explain, DELTA, params)
    fresh = {"resets": np.ones((4, 9)), "reset_carry": carry}
    assert explain(inputs).startswith("cpu: the whole sequence at once")
    assert explain(inputs, implementation="chunked").startswith("chunked: ")
    assert "only one step" in explain(inputs[:, :1])
    assert "`reset_carry`" in (line := explain(inputs, **fresh)) and "matrix_scan" not in line
    assert "`return_carries`" in research.explain(DELTA, params, inputs, return_carries=True)
    with jax.enable_x64():
        assert "chunked: " in (line := explain(np.float64(inputs))) and "float64" in line
    with pytest.raises(ValueError, match=r'implementation="chunked".*`reset_carry`'):
        explain(inputs, **fresh, implementation="chunked")
    with pytest.raises(ValueError, match="`implementation` must be"):
        jax_rnn.rnn(jax_rnn.GRUSpec(3, 1), np.ones(18, "f"), inputs, implementation="chunked")


def test_product_dtype_rounds_the_projections_as_the_step_does():
    params, inputs, _ = draw(MAMBA)
    whole, by_step = (
        jax_rnn.rnn(MAMBA, params, inputs, product_dtype="bfloat16", implementation=name)
        for name in (None, "xla")
    )
    assert_close(whole, by_step)
    assert abs(whole[1] - by_hand(MAMBA, params, inputs)[1]).max() > 1e-3


@EACH
def test_100003_loud_steps_in_bfloat16_stay_finite(spec):
    """The inputs are large enough for an exponential gate to overflow, or to vanish."""
    params, inputs = jax.tree.map(jnp.bfloat16, (draw(spec)[0], 100 * draw(spec, 100_003)[1][:1]))

    def loss(params):
        outputs = jax_rnn.rnn(spec, params, inputs, seq_lengths=[100_000])[1]
        return jnp.float32(outputs).mean(), outputs

    gradients, outputs = jax.jit(jax.grad(loss, has_aux=True))(params)
    assert outputs.dtype == jnp.bfloat16
    assert all(np.isfinite(np.float32(a)).all() for a in jax.tree.leaves((gradients, outputs)))


def test_the_flax_stacks_equal_rnn_and_an_export_does_too():
    spec, steps = MLSTMSpec(3, 4, 2, num_heads=2), any_cell.draw_steps(time=9)
    (params, inputs, _), spec = draw(spec), pickle.loads(pickle.dumps(spec))
    expected = by_hand(spec, params, inputs, **steps)
    module = jax_rnn.nnx.Stack.from_params(spec, params, rngs=nnx.Rngs(0))
    assert_close(module(inputs, **steps, return_carry=True), expected)
    linen, variables = jax_rnn.linen.Stack.from_params(spec, params)
    assert_close(linen.apply(variables, inputs, **steps, return_carry=True), expected)
    exported = jax.export.export(jax.jit(jax_rnn.rnn))(spec, params, inputs, **steps)
    loaded = jax.export.deserialize(exported.serialize())
    assert_gradients_close(loaded.call(spec, params, inputs, **steps), expected)


@pytest.mark.parametrize("kind, least_rate", [(GatedDeltaNetSpec, 0), (Mamba2Spec, 1)])
def test_rates_and_time_steps_start_in_the_papers_ranges(kind, least_rate):
    (p,) = jax.device_get(jax.jit(jax_rnn.init)(KEY, kind(1, 1000, num_heads=1000)))
    rates, log_steps = np.exp(p.a_log), np.log10(np.logaddexp(0, p.dt_bias))
    expected = np.linspace(least_rate, 16, 3)
    np.testing.assert_allclose(np.quantile(rates, [0, 0.5, 1]), expected, atol=0.6)
    np.testing.assert_allclose(np.quantile(log_steps, [0, 0.5, 1]), [-3, -2, -1], atol=0.1)


@pytest.mark.parametrize(
    "kind, options, message",
    [
        (GatedDeltaNetSpec, {"num_heads": 4}, "num_heads.*divide.*key_size"),
        (GatedDeltaNetSpec, {"num_heads": 3, "num_key_heads": 2}, "num_key_heads.*divide"),
        (Mamba2Spec, {"num_heads": 5}, "num_heads.*divide.*head_size"),
        (Mamba2Spec, {"num_heads": 3, "num_groups": 2}, "num_groups.*divide"),
        (MLSTMSpec, {"num_heads": 2, "block_size": 5}, "block_size.*divide"),
        (MLSTMSpec, {"num_heads": 2, "norm_epsilon": 0}, "norm_epsilon"),
        (MLSTMSpec, {"num_heads": 2, "conv_size": 0}, "conv_size"),
    ],
)
def test_options_that_do_not_fit_are_refused(kind, options, message):
    with pytest.raises(ValueError, match=message):
        kind(3, 6, **options)
