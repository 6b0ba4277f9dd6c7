"""The minGRU, the LRU and the sLSTM against their papers' equations in NumPy."""

import functools

import any_cell
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from rnn_cases import assert_close

import jax_rnn
from jax_rnn import LRUSpec, MinGRUSpec, SLSTMSpec

KEY = jax.random.key(0)
KINDS = pytest.mark.parametrize("kind", [MinGRUSpec, LRUSpec, SLSTMSpec])


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def from_x(params, x):
    return params.w_ih @ x + (0 if params.b_ih is None else params.b_ih)


def min_gru(spec, params, h, x):
    z, n = np.split(from_x(params, x), 2)
    n = np.where(n < 0, sigmoid(n), n + 0.5) if spec.positive else n
    return ((1 - sigmoid(z)) * h + sigmoid(z) * n,) * 2


def lru(spec, p, carry, x):
    eigenvalues = np.exp(-np.exp(p.nu_log) + 1j * np.exp(p.theta_log))
    drive = np.exp(p.gamma_log) * ((p.b_real + 1j * p.b_imag) @ x)
    s = eigenvalues * (carry.real + 1j * carry.imag) + drive
    return jax_rnn.LRUCarry(s.real, s.imag), ((p.c_real + 1j * p.c_imag) @ s).real + p.d @ x


def slstm(spec, params, carry, x):
    """It steps the unscaled `c` and `n`, and scales them only to store them."""
    heads = carry.h.reshape(spec.num_heads, -1)
    seen = np.tile(np.repeat(heads, heads.shape[1], axis=0), (4, 1))
    i, f, z, o = np.split(from_x(params, x) + (params.w_hh * seen).sum(1), 4)
    i, f = np.exp(i), np.exp(f) if spec.forget_gate == "exp" else sigmoid(f)
    kept = f * np.exp(carry.m)
    c, n = kept * carry.c + i * np.tanh(z), kept * carry.n + i
    h, scale = sigmoid(o) * c / n, np.maximum(kept * (carry.n != 0), i)
    return jax_rnn.SLSTMCarry(c / scale, n / scale, np.log(scale), h), h


STEPS = {MinGRUSpec: min_gru, LRUSpec: lru, SLSTMSpec: slstm}


def by_hand(spec, params, inputs, carry=None, **steps):
    zeros = jax.device_get(jax_rnn.zero_carry(spec, len(inputs)))
    step = functools.partial(STEPS[type(spec)], spec)
    return any_cell.run(spec, step, params, inputs, carry or zeros, zeros, **steps)


def draw(spec):
    params = any_cell.normal_like(jax.eval_shape(jax_rnn.init, KEY, spec), 1, 0.4)
    carry = jax.tree.map(np.exp, any_cell.normal_like(jax_rnn.zero_carry(spec, 4), 2, 0.3))
    return params, any_cell.normal_like(np.empty((4, 6, spec.input_size)), 3), carry


@pytest.mark.parametrize(
    "spec, implementation",
    [
        (MinGRUSpec(3, 5, 2, bidirectional=True, residual=True), None),
        (MinGRUSpec(3, 130, positive=True, bias=False, reverse=True), "xla"),
        (LRUSpec(3, 5, bidirectional=True, state_size=7), None),
        (LRUSpec(3, 33, state_size=2), "xla"),
        (LRUSpec(3, 5, reverse=True), "hoisted"),
        (SLSTMSpec(3, 6, bidirectional=True, num_heads=3), None),
        (SLSTMSpec(3, 5, forget_gate="exp", bias=False), None),
        (SLSTMSpec(3, 32, reverse=True), "xla"),
        (SLSTMSpec(3, 6, num_heads=2), "hoisted"),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, jax_rnn.Spec) else None,
)
def test_values_and_gradients_match_numpy(spec, implementation):
    (params, inputs, carry), steps = draw(spec), any_cell.draw_steps()
    any_cell.assert_matches(
        functools.partial(jax_rnn.rnn, spec, **steps, implementation=implementation),
        functools.partial(by_hand, spec, **steps),
        *(params, np.where(steps["mask"][..., None], inputs, np.nan), carry),
    )


@pytest.mark.parametrize("spec", [MinGRUSpec(3, 32), LRUSpec(3, 32), SLSTMSpec(3, 32, num_heads=2)])
def test_it_is_compiled_for_the_cpu_by_default(spec):
    params, inputs, _ = draw(spec)
    with jax.default_device(jax.devices("cpu")[0]):
        line = jax_rnn.explain(spec, params, inputs, **any_cell.draw_steps())
    assert line.startswith("cpu: the cell compiled")


@KINDS
def test_steps_on_a_flat_vector_add_up_to_the_sequence(kind):
    spec, resets = kind(3, 5), any_cell.draw_steps()["resets"]
    params, inputs, _ = draw(spec)

    def advance(carry, step):
        return jax_rnn.step(spec, jax_rnn.to_flat(spec, params), carry, step[0], reset=step[1])

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        timed = inputs.swapaxes(0, 1), resets.T
        carry, outputs = jax.lax.scan(advance, jax_rnn.zero_carry(spec, 4), timed)
    assert_close((carry, outputs.swapaxes(0, 1)), by_hand(spec, params, inputs, resets=resets))


@pytest.mark.parametrize(
    "spec",
    [
        MinGRUSpec(3, 8),
        LRUSpec(3, 8, r_min=0.999),
        SLSTMSpec(3, 8, num_heads=2),
        SLSTMSpec(3, 8, forget_gate="exp"),
    ],
    ids=["min_gru", "lru", "slstm", "slstm_exp"],
)
def test_20000_loud_steps_in_bfloat16_stay_finite_and_near_float32(spec):
    """The inputs are large enough for an exponential gate to overflow, or to vanish."""
    inputs = jnp.bfloat16(any_cell.normal_like(np.empty((2, 20_000, 3)), 0, 200))
    params = jax.jit(functools.partial(jax_rnn.init, dtype=jnp.bfloat16))(KEY, spec)

    def loss(params):
        outputs = jax_rnn.rnn(spec, params, inputs)[1]
        return jnp.float32(outputs).mean(), outputs

    gradients, outputs = jax.jit(jax.grad(loss, has_aux=True))(params)
    assert outputs.dtype == jnp.bfloat16
    assert all(np.isfinite(np.float32(leaf)).all() for leaf in jax.tree.leaves(gradients))
    wide = jax.tree.map(np.float32, (params, inputs))
    assert_close(outputs, jax_rnn.rnn(spec, *wide, implementation="xla")[1], 2**-7)


def test_an_slstm_takes_its_first_input_however_small_the_gate():
    spec = SLSTMSpec(1, 1, bias=False)
    params = (jax_rnn.SLSTMParams(np.float32([[-200], [0], [1], [0]]), np.zeros((4, 1), "f")),)
    assert_close(jax_rnn.rnn(spec, params, np.ones((1, 1)))[1], np.full((1, 1), np.tanh(1) / 2))


@pytest.mark.parametrize("implementation", ["cpu", "hoisted", "xla"])
@pytest.mark.parametrize("size", [0, 0.5], ids=["at_zeros", "after_c_has_moved"])
def test_an_slstms_start_has_the_gradient_of_its_equations(implementation, size):
    spec = SLSTMSpec(3, 5)
    params, inputs, (start,) = draw(spec)

    def starting(run):
        return lambda c, m, h: run(
            spec, params, inputs, (jax_rnn.SLSTMCarry(c, 0 * start.n, m, h),)
        )

    any_cell.assert_matches(
        starting(functools.partial(jax_rnn.rnn, implementation=implementation)),
        starting(by_hand),
        *(size * leaf for leaf in (start.c, start.m, start.h)),
    )


@pytest.mark.parametrize("implementation", ["cpu", "hoisted", "xla"])
@pytest.mark.parametrize("loudness, gate", [(1, "sigmoid"), (300, "sigmoid"), (300, "exp")])
def test_training_an_slstms_start_moves_it_and_stays_finite(implementation, loudness, gate):
    spec = SLSTMSpec(3, 5, forget_gate=gate)
    params, inputs = jax_rnn.init(KEY, spec), loudness * draw(spec)[1]

    def loss(start):
        options = {"resets": any_cell.draw_steps()["resets"], "implementation": implementation}
        outputs = jax_rnn.rnn(spec, params, inputs, start, reset_carry=start, **options)[1]
        return jnp.mean((outputs - 1) ** 2)

    start, gradient = jax_rnn.zero_carry(spec, 4), jax.jit(jax.grad(loss))
    for _ in range(30):
        start = jax.tree.map(lambda leaf, slope: leaf - 0.1 * slope, start, gradient(start))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(start))
    assert start[0].c.any() and not start[0].n.any()


def test_an_lru_starts_on_its_ring_and_keeps_the_inputs_power():
    spec = LRUSpec(50, 2, state_size=4000, r_min=0.4, r_max=0.9, max_phase=0.5)
    (p,) = jax.device_get(jax.jit(jax_rnn.init)(KEY, spec))
    squared, angle = np.exp(-2 * np.exp(p.nu_log)), np.exp(p.theta_log)
    np.testing.assert_allclose(np.quantile(squared, [0, 0.5, 1]), [0.16, 0.485, 0.81], atol=0.02)
    np.testing.assert_allclose(np.quantile(angle, [0, 0.5, 1]), [0, 0.25, 0.5], atol=0.02)
    assert_close(np.exp(2 * p.gamma_log), 1 - squared)
    variances = [100 * p.b_real.var(), 100 * p.b_imag.var(), 4000 * p.c_imag.var()]
    np.testing.assert_allclose(variances, 1, atol=0.05)


@pytest.mark.parametrize("radius", [0, 1])
def test_an_lru_on_the_rings_very_edge_has_finite_parameters(radius):
    params = jax.jit(jax_rnn.init)(KEY, LRUSpec(1, 2, r_min=radius, r_max=radius))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(params))


def test_both_forget_gates_of_an_slstm_start_nearly_open():
    (plain,), (exp,) = (
        jax.jit(jax_rnn.init)(KEY, SLSTMSpec(3, 8, num_heads=2, forget_gate=gate))
        for gate in ("sigmoid", "exp")
    )
    assert_close(plain.b_ih, np.array([0] * 8 + [3, 4, 5, 6] * 2 + [0] * 16))
    assert_close(np.exp(exp.b_ih[8:16]), sigmoid(plain.b_ih[8:16]))


@pytest.mark.parametrize(
    "kind, options, message",
    [
        (SLSTMSpec, {"num_heads": 4}, "num_heads.*divide"),
        (LRUSpec, {"r_min": 0.9, "r_max": 0.5}, "r_min.*r_max"),
        (LRUSpec, {"r_max": 1.1}, "r_max"),
        (LRUSpec, {"max_phase": 0}, "max_phase"),
    ],
)
def test_options_out_of_range_are_refused(kind, options, message):
    with pytest.raises(ValueError, match=message):
        kind(3, 6, **options)
