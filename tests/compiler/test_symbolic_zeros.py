"""A zero tangent or cotangent stays symbolic, as in `lax.scan`, and so never meets an infinity."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from own_scan import H, W, X, assert_like_scan, gradient_of, has_compiled_gradient, twice

SILENT_AT_FIRST = X * (np.arange(6) > 0)[:, None].astype("f")
CHUNKS = pytest.mark.parametrize("checkpoint_every", [None, 4])


def norm(h):
    return jnp.linalg.norm(h, axis=-1)


@CHUNKS
@pytest.mark.parametrize("used", ["outputs", "carry"])
def test_a_logged_norm_stays_out_of_the_gradient(used, checkpoint_every):
    def loss(run, w):
        def cell(state, x):
            h = jnp.tanh(state[0] @ w + x)
            return (h, state[1] + norm(h)), (h, norm(h))

        final, outputs = run(cell, (0 * H, np.zeros(4, "f")), SILENT_AT_FIRST)
        return jnp.sin(outputs[0] if used == "outputs" else final[0]).sum()

    assert_like_scan(gradient_of(loss), W, checkpoint_every=checkpoint_every)
    assert has_compiled_gradient(gradient_of(loss), W, checkpoint_every=checkpoint_every)


def test_one_forward_pass_serves_losses_on_different_outputs():
    def gradients(run, w):
        def cell(h, x):
            h = jnp.tanh(h @ w + x)
            return h, (h * x, jnp.exp(h @ w.T))

        def outputs(w_):
            nonlocal w
            w = w_
            return run(cell, H, X)[1]

        linear = jax.linearize(outputs, start := w)[1]
        ones = np.ones_like(X)
        return [jax.linear_transpose(lambda t, n=n: linear(t)[n], start)(ones) for n in range(2)]

    assert_like_scan(gradients, W)


@pytest.mark.parametrize("mode", ["grad", "jvp"])
@pytest.mark.parametrize("reach", [lambda h: 1, jax.lax.stop_gradient, jnp.floor, lambda h: h > 2])
def test_a_carry_that_no_tangent_reaches_has_none(mode, reach):
    def derivative(run, w):
        def outputs(w):
            def cell(state, x):
                h = jnp.tanh(state[0] @ w + x * jnp.sqrt(state[1]))
                return (h, state[1] + reach(h * h) * np.ones_like(H)), h

            return run(cell, (H, 0 * H), X)[1].sum()

        return jax.grad(outputs)(w) if mode == "grad" else jax.jvp(outputs, (w,), (w,))

    assert_like_scan(derivative, W)


@CHUNKS
def test_a_callback_on_a_carried_clock_is_not_differentiated(checkpoint_every):
    def loss(run, w):
        def cell(state, x):
            h, t = state
            return (jnp.tanh(h @ w + x), t + 1), h * jax.pure_callback(np.sin, t, t)

        return run(cell, (H, H[:, :1]), X)[1].sum()

    assert_like_scan(gradient_of(loss), W, checkpoint_every=checkpoint_every)


def test_a_readout_of_a_frozen_reservoir_has_a_backward_pass_with_no_carry():
    def loss(run, w):
        def cell(h, x):
            h = jnp.tanh(h @ W + x)
            return h, jnp.sin(h @ w)

        return run(cell, H, X)[1].sum()

    assert_like_scan(gradient_of(loss), W)
    assert has_compiled_gradient(gradient_of(loss), W)


def test_a_weight_that_reaches_nothing_has_a_gradient_of_zero():
    def loss(run, w):
        return run(lambda h, x: twice(jnp.floor(h @ w) / 4 + x), H, X)[1].sum()

    assert_like_scan(gradient_of(loss), W)


@pytest.mark.parametrize("linear_in", ["carry", "inputs"])
def test_a_linear_cell_can_be_transposed(linear_in):
    if linear_in == "inputs" and jax.__version_info__ < (0, 9):
        pytest.skip("this JAX cannot transpose `lax.scan` itself in its inputs")

    def transposed(run):
        if linear_in == "carry":
            return jax.linear_transpose(lambda h: run(lambda h, _: twice(h @ W), h, X)[1], H)(X)
        cell = lambda h, x: twice(h @ W + x)  # noqa: E731
        return jax.linear_transpose(lambda h, x: run(cell, h, x)[0], H, X)(H)

    assert_like_scan(transposed)
