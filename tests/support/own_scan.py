"""A scan as a user would write it, and the comparison of `unroll` with it."""

import functools

import jax
import numpy as np
from rnn_cases import TOLERANCES, assert_close

import jax_rnn

_RNG = np.random.default_rng(0)
W, H, X = (
    np.float32(_RNG.normal(0, s, n)) for s, n in [(0.3, (16, 16)), (1, (4, 16)), (1, (4, 6, 16))]
)


def scan(cell, carry, inputs):
    carry, outputs = jax.lax.scan(lambda c, x: cell(c, x), carry, inputs.swapaxes(0, 1))
    return carry, jax.tree.map(lambda y: y.swapaxes(0, 1), outputs)


def twice(h):
    return h, h


def assert_like_scan(function, *arguments, on=(None, "hoisted"), **options):
    """`function(run, *arguments)` is finite with `scan` for `run`, and the same with `unroll`."""
    expected = jax.jit(functools.partial(function, scan))(*arguments)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(expected))
    for implementation in on:
        run = functools.partial(jax_rnn.unroll, implementation=implementation, **options)
        with jax.default_matmul_precision("highest"):
            got = jax.jit(functools.partial(function, run))(*arguments)
        assert_close(got, expected, TOLERANCES["float32"][1])


def gradient_of(loss):
    """From `loss(run, w, ...)`, the same for its gradient in `w`."""
    return jax.grad(loss, 1)


def has_compiled_gradient(function, *arguments, **options):
    run = functools.partial(jax_rnn.unroll, implementation="cpu", **options)
    with jax.default_device(jax.devices("cpu")[0]):
        text = jax.jit(functools.partial(function, run)).lower(*arguments).as_text()
    return "jax_rnn_cpu_program_backward" in text
