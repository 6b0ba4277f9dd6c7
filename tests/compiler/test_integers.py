"""Integers in a compiled cell are XLA's, bit for bit."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from own_scan import H, W, X, assert_like_scan, gradient_of, has_compiled_gradient, scan

import jax_rnn
from jax_rnn._backends import cpu

TYPES = np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32
FLOATS = [np.nan, np.inf, -np.inf, 0.9, -0.9, -1, 127.5, 128, -129, 256, 4e4, 7e4, 2**31, -(2**31)]
FLOATS += [2**31 - 128, 2**32, 2**32 - 256, -3e9]


def edges(dtype):
    """The type's ends, and counts of bits on both sides of its own."""
    info = np.iinfo(dtype)
    near = [0, 1, 2, 3, -1, -2, -7, 7, 8, 15, 16, 31, 32, 33, 100, 2**24 + 1]
    return np.int64([*near, info.min, info.min + 1, info.max, info.max - 1, info.max // 3]).astype(
        dtype
    )


def every_operation(a, b, floats):
    binary = """add sub mul div rem max min bitwise_and bitwise_or bitwise_xor shift_left
        shift_right_logical shift_right_arithmetic eq ne lt le gt ge"""
    results = {name: getattr(lax, name)(a, b) for name in binary.split()}
    unary = lax.neg, lax.sign, jnp.abs, lax.bitwise_not, lax.clz, lax.population_count
    results["unary"] = [function(a) for function in unary]
    results["python"] = [a // b, a % b, a**3, a**0, lax.clamp(b, a, ~b), a * 3 + 1, a[:, :1] - b]
    results["converted"] = [a.astype(t) for t in (*TYPES, bool, np.float32, jnp.bfloat16)]
    results["from floats"] = [floats.astype(a.dtype), (floats > 0).astype(a.dtype)]
    square = (a ^ b).reshape(len(a), 3, -1)
    for axis in (1, 2):
        reductions = (
            jnp.max,
            jnp.min,
            jnp.argmax,
            jnp.argmin,
            functools.partial(jnp.sum, dtype=a.dtype),
        )
        results[f"along {axis}"] = [reduce(square, axis) for reduce in reductions]
    results["running"] = [lax.cumsum(b, 1), lax.cummax(b, 1, reverse=True)]
    results["added at"] = a.at[:, (np.arange(a.shape[1]) % 2)].add(b)
    if a.dtype.itemsize == 4:
        results["bits"] = lax.bitcast_convert_type(floats, a.dtype)
    return results


@pytest.mark.parametrize("dtype", TYPES)
def test_each_operation_on_each_pair_of_edges(dtype):
    a, b = np.meshgrid(edges(dtype), edges(dtype))
    operands = a, b, np.tile(np.float32(FLOATS), (len(a), 1))
    expected = jax.jit(every_operation)(*operands)

    def cell(carry, _):  # The results are in the carry, so XLA cannot be left to compute them.
        return (carry[0], every_operation(*carry[0])), None

    def run(implementation, operands):
        first = operands, jax.tree.map(jnp.zeros_like, expected)
        return jax_rnn.unroll(cell, first, None, length=2, implementation=implementation)[0][1]

    def check(got):
        jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), got, expected)

    check(jax.jit(run, static_argnums=0)("hoisted", operands))
    compiled = jax.jit(functools.partial(run, "cpu"))
    for isa in cpu.instruction_sets():
        with cpu.forced(isa):
            check(jax.device_get(compiled(operands)))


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
    for function in (hessian_times, mapped, forward_mode):
        assert_like_scan(function, W, on=["cpu", "hoisted"])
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
