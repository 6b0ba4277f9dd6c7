"""Every operation on integers, on every pair of awkward values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_rnn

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


def operands(dtype):
    a, b = np.meshgrid(edges(dtype), edges(dtype))
    return a, b, np.tile(np.float32(FLOATS), (len(a), 1))


def in_a_cell(implementation, operands):
    """The results are in the carry, so XLA cannot be left to compute them."""

    def cell(carry, _):
        return (carry[0], every_operation(*carry[0])), None

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(every_operation, *operands))
    return jax_rnn.unroll(cell, (operands, zeros), None, length=2, implementation=implementation)[
        0
    ][1]
