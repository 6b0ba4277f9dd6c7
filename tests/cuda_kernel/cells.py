"""Small cells, and their comparison with the scan."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from rnn_cases import TOLERANCES, assert_close

import jax_rnn


def normal(*shape, scale=1.0, seed=0):
    return np.float32(np.random.default_rng([seed, *shape]).normal(0, scale, shape))


def gated(w, h, x):
    """Its forward sweep gathers, and its backward sweep scatters."""
    gate, candidate = jnp.split(h @ w + x, 2, -1)
    h = h + jax.nn.sigmoid(gate) * (jnp.tanh(candidate) - h)
    return h, h


def arrays_of_gated(units=12, rows=3, steps=5):
    w = normal(units, 2 * units, scale=units**-0.5)
    return w, normal(rows, units), normal(rows, steps, 2 * units)


def unrolled(step, implementation, **options):
    """A new function of the weights, the carry and the inputs, so that it is planned anew."""

    def run(w, carry, inputs):
        cell = functools.partial(step, w)
        return jax_rnn.unroll(cell, carry, inputs, implementation=implementation, **options)

    return run


def with_gradients(run):
    def both(*arrays):
        values, pull_back = jax.vjp(run, *arrays)
        return values, pull_back(jax.tree.map(lambda a: normal(*a.shape).astype(a.dtype), values))

    return jax.jit(both)


def assert_like_scan(step, *arrays, tolerances=TOLERANCES["float32"], **options):
    """In values and gradients, with both sweeps on the kernel. Returns the two results."""
    lowered = with_gradients(unrolled(step, "cuda", **options)).lower(*arrays)
    assert "jax_rnn_cuda_backward" in lowered.as_text()
    got = jax.device_get(lowered.compile()(*arrays))
    expected = jax.device_get(with_gradients(unrolled(step, "xla", **options))(*arrays))
    for own, want, tolerance in zip(got, expected, tolerances, strict=True):
        assert_close(own, want, tolerance)
    return got, expected
