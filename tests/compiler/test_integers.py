"""Integers in a compiled cell are XLA's, bit for bit."""

import functools

import integer_cases
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from own_scan import H, W, X, assert_like_scan, gradient_of, has_compiled_gradient, scan

import jax_rnn
from jax_rnn._backends import cpu


@pytest.mark.parametrize("dtype", integer_cases.TYPES)
def test_each_operation_on_each_pair_of_edges(dtype):
    operands = integer_cases.operands(dtype)
    expected = jax.jit(integer_cases.every_operation)(*operands)
    run = jax.jit(integer_cases.in_a_cell, static_argnums=0)

    def check(got):
        jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), got, expected)

    if dtype in (np.int8, np.uint32):  # It calls the very functions that it is compared with.
        check(run("hoisted", operands))
    for isa in cpu.instruction_sets():
        with cpu.forced(isa):
            check(jax.device_get(run("cpu", operands)))


@pytest.mark.parametrize("width", [1, 3, 16, 37])
def test_argmax_takes_the_first_nan_or_else_the_first_extreme(width):
    values = np.random.default_rng(width).choice(np.float32([0, -0.0, 1, 1, -np.inf]), (40, width))
    values[::4, -1], values[::8, width // 2], values[1], values[2] = np.nan, np.nan, -np.inf, np.inf

    def cell(carry, _):
        return (carry[0], carry[0].argmax(1), carry[0].argmin(1)), None

    first = values, *[np.zeros(40, np.int32)] * 2
    for isa in cpu.instruction_sets():
        with cpu.forced(isa):
            (_, *got), _ = jax_rnn.unroll(cell, first, None, length=2, implementation="cpu")
            np.testing.assert_array_equal(got, [values.argmax(1), values.argmin(1)])


@pytest.mark.parametrize("count", [1, 5, 19])
def test_top_k_orders_ties_zeros_and_nan_as_xla_does(count):
    choices = np.float32([0, -0.0, 1, 1, 2, -3, np.inf, -np.inf, np.nan])
    values = np.random.default_rng(count).choice(choices, (30, 2, 19))
    expected = jax.lax.top_k(values, count)

    def cell(carry, _):
        return (carry[0], jax.lax.top_k(carry[0], count)), None

    first = values, jax.tree.map(jnp.zeros_like, expected)
    got = jax_rnn.unroll(cell, first, None, length=2, implementation="cpu")[0][1]
    jax.tree.map(np.testing.assert_array_equal, got, expected)


def refractory(w, carry, x):
    v, rest = carry
    fires = (v > 0.5) & (rest == 0)
    v = jnp.tanh(v @ w + x) - jnp.where(fires, 1, 0)
    rest = jnp.where(fires, 2, jnp.maximum(rest - 1, 0)).astype(rest.dtype)
    return (v, rest), (v, rest)


def refractory_loss(run, w):
    (v, _), (vs, rests) = run(functools.partial(refractory, w), (H, np.zeros(H.shape, np.int8)), X)
    return (vs * rests).sum() + v.sum()


def test_an_integer_carry_has_every_transformation():
    def hessian_times(run, w):
        return jax.jvp(functools.partial(gradient_of(refractory_loss), run), [w], [W])

    def mapped(run, w):
        return jax.vmap(functools.partial(gradient_of(refractory_loss), run))(jnp.stack([w, -w]))

    def forward_mode(run, w):
        return jax.jacfwd(lambda gains: refractory_loss(run, w * gains))(jnp.ones(16))

    assert has_compiled_gradient(gradient_of(refractory_loss), W)
    assert_like_scan(mapped, W, on=["cpu", "hoisted"])
    for function in (hessian_times, forward_mode):
        assert_like_scan(function, W, on=["cpu"])
    assert_like_scan(gradient_of(refractory_loss), W, on=["cpu"], checkpoint_every=4)


def test_64_bits_are_handed_on_and_stay_exact():
    def cell(carry, x):
        h, count = carry
        count = count * 6364136223846793005 + 1442695040888963407 + (h @ W).argmax(1)
        return (jnp.tanh(h @ W + x), count), count

    with jax.enable_x64():
        first = H, np.arange(4)
        assert jax_rnn.explain_unroll(cell, first, X).startswith("hoisted")
        np.testing.assert_array_equal(jax_rnn.unroll(cell, first, X)[1], scan(cell, first, X)[1])
