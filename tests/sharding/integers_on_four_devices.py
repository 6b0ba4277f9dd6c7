"""A cell with keys, tokens and a convolution, with its rows split. `test_sharding.py` runs it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from rnn_cases import TOLERANCES, assert_close

import jax_rnn

RNG = np.random.default_rng(0)
W, H, X = (np.float32(RNG.normal(0, 0.4, shape)) for shape in [(16, 16), (8, 16), (8, 3, 16)])


def cell(w, carry, x):
    def of_one_row(h, tokens, key, x):
        key, own = jax.random.split(key)
        h = lax.fori_loop(0, 2, lambda _, v: jnp.tanh(v @ w + x), h + w[tokens])
        h += lax.conv(h.reshape(1, 2, 8), w[:2, :6].reshape(2, 2, 3), [1], "SAME").ravel()
        tokens = jax.random.categorical(own, h)
        return (h.at[tokens].add(h.cumsum()[tokens] / 4), tokens, key), h

    return jax.vmap(of_one_row)(*carry, x)


def loss(implementation, w, carry, x):
    step = functools.partial(cell, w)
    return jnp.sin(jax_rnn.unroll(step, carry, x, implementation=implementation)[1]).sum()


@functools.cache
def arguments_and_gradient():
    rows = (H, np.arange(8, dtype=np.int32), jax.random.split(jax.random.key(0), 8)), X
    return rows, jax.jit(jax.grad(functools.partial(loss, "xla")))(W, *rows)


@pytest.mark.parametrize("implementation", ["cpu", "hoisted"])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Manual])
def test_the_gradient_is_that_of_one_device(kind, implementation):
    rows, expected = arguments_and_gradient()
    total = functools.partial(loss, implementation)
    if kind == AxisType.Manual:
        specs = {"in_specs": (P(), P("rows"), P("rows")), "out_specs": P()}
        total = jax.shard_map(lambda *a, own=total: lax.psum(own(*a), "rows"), **specs)
    axis_type = AxisType.Auto if kind == AxisType.Auto else AxisType.Explicit
    with jax.set_mesh(jax.make_mesh((4,), ("rows",), (axis_type,))):
        got = jax.jit(jax.grad(total))(W, *jax.device_put(rows, P("rows")))
    assert_close(got, expected, TOLERANCES["float32"][1])
