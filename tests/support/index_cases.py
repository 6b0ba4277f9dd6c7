"""Gathers and scatters whose indices are data, and may lie anywhere."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_rnn

RNG = np.random.default_rng(0)
TABLE = np.float32(RNG.normal(size=(6, 6)))
WILD = np.int32([0, 5, 2, 2, -1, -6, -7, 6, 7, 2**31 - 1, -(2**31), 3])
EDGES = np.int32([1, 1, 0, 5, 9, -2])


def by_row(function):
    return lambda table, h, i: jax.vmap(function, (None, 0, 0))(table, h, i)


# Each takes a table, `[rows, 6]` floats and `[rows, 2]` indices, and gives `[rows, 6]`.
WAYS = {
    "a row": lambda t, h, i: t[i[:, 0]],
    "rows, filled": lambda t, h, i: t.at[i].get(mode="fill", fill_value=0.5).sum(1),
    "a column, clipped": lambda t, h, i: jnp.take(t, i[:, 1], axis=1, mode="clip").T,
    "two indices": lambda t, h, i: t[i[:, 0], i[:, 1]][:, None] * h,
    "unsigned": lambda t, h, i: t[i[:, 0].astype(np.uint8)] + t[i[:, 1].astype(np.uint32)],
    "along": lambda t, h, i: jnp.tile(jnp.take_along_axis(h, i, 1, fill_value=2.0), 3),
    "along heads": lambda t, h, i: (
        jnp.take_along_axis(h.reshape(-1, 2, 3), i[..., None], 2, mode="clip") * t[0].reshape(2, 3)
    ).reshape(-1, 6),
    "edge list": lambda t, h, i: jnp.zeros_like(h).at[:, EDGES].add(h[:, EDGES[::-1]] * t[0]),
    "window": by_row(lambda t, h, i: jnp.tile(lax.dynamic_slice(h, i[:1], (3,)), 2)),
    "window of a table": by_row(lambda t, h, i: lax.dynamic_slice(t, i, (2, 3)).ravel()),
    "ring buffer": by_row(lambda t, h, i: lax.dynamic_update_slice(h, t[0, :2] * h[4:], i[:1])),
    "set": by_row(lambda t, h, i: h.at[i[0]].set(t[0, 0] * h[1])),
    "add": by_row(lambda t, h, i: h.at[i].add(t[0, :2] * h[:2])),
    "add, clipped": by_row(lambda t, h, i: h.at[i].add(h[:2], mode="clip")),
    "set a row": by_row(lambda t, h, i: h.reshape(3, 2).at[i[0]].set(h[:2] * t[1, :2]).ravel()),
    "extremes": lambda t, h, i: t[h.argmax(1)] - t[h.argmin(1)] + h.cumsum(1) / 4,
    "convolution": lambda t, h, i: lax.conv(
        h.reshape(-1, 2, 3), t[:2].reshape(2, 2, 3), [1], "SAME"
    ).reshape(-1, 6),
    "top k": lambda t, h, i: jnp.tile(lax.top_k(h, 3)[0], 2) + t[lax.top_k(h, 2)[1][:, 1]] / 4,
    "switch": by_row(
        lambda t, h, i: lax.switch(i[0], [jnp.sin, jnp.cos, lambda v: v * v.prod()], h)
    ),
    "by row numbers": lambda t, h, i: (
        h.at[jnp.arange(len(h)), i[:, 0]].set(h[jnp.arange(len(h)), i[:, 1]] * t[0, 0])
        + h.at[jnp.arange(len(h))[:, None], i].add(h[jnp.arange(len(h))[:, None], i[:, ::-1]])
    ),
    "searched": by_row(lambda t, h, i: t[jnp.searchsorted(np.float32([-9, -0.0, 0.3, 9]), h[0])]),
    "one hot": lambda t, h, i: jax.nn.one_hot(i[:, 0], 6) @ t,
}


def outcome(names, rows, implementation):
    def cell(table, carry, x):
        hs, indices = carry
        hs = [
            jnp.tanh(h + WAYS[name](jnp.asarray(table), h, indices))
            for name, h in zip(names, hs, strict=True)
        ]
        return (hs, x), hs

    def run(table, hs, function=jax_rnn.unroll):
        step, first = functools.partial(cell, table), (hs, indices[:, -1])
        return function(step, first, indices, implementation=implementation)

    def loss(table, hs):
        outputs = run(table, hs)[1]
        return sum(jnp.sin(h).sum() for h in outputs), outputs

    indices = np.random.default_rng(rows).choice(WILD, (rows, 12, 2))
    hs = [np.float32(np.random.default_rng(1).normal(size=(rows, 6)))] * len(names)
    assert "gradients are" not in run(TABLE, hs, jax_rnn.explain_unroll)
    return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(jnp.asarray(TABLE), hs)
