"""The gradients of the newer cells and `linear_scan`, against the same models written by hand."""

import argparse
import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_rnn
from benchmarks import timing
from jax_rnn._base.types import PyTree

Model: TypeAlias = Callable[[PyTree, jax.Array], jax.Array]  # Over `[time, rows, features]`.
Solver: TypeAlias = Callable[[jax.Array, jax.Array], jax.Array]

SHAPES = ((4, 400, 16, 32), (64, 64, 64, 128), (32, 100, 64, 256))  # Rows, steps, inputs, units.
WAYS = ("jax_rnn", "Scan", "Associative scan", "Fused LSTM")


def by_scan(a: jax.Array, b: jax.Array) -> jax.Array:
    """A decay with one axis holds for all steps."""
    if a.ndim == 1:
        return lax.scan(lambda h, b: (a * h + b,) * 2, jnp.zeros_like(b[0]), b)[1]
    return lax.scan(lambda h, x: (x[0] * h + x[1],) * 2, jnp.zeros_like(b[0]), (a, b))[1]


def by_associative_scan(a: jax.Array, b: jax.Array) -> jax.Array:
    a = jnp.broadcast_to(a, (len(b), 1, len(a))) if a.ndim == 1 else a
    return lax.associative_scan(lambda p, q: (q[0] * p[0], q[0] * p[1] + q[1]), (a, b))[1]


def by_linear_scan(a: jax.Array, b: jax.Array) -> jax.Array:
    return jax_rnn.linear_scan(a, b, time_major=True)[1]


def min_gru(solve: Solver, params: PyTree, x: jax.Array) -> jax.Array:
    z, n = jnp.split(x @ params[0].w_ih.T + params[0].b_ih, 2, axis=-1)
    z = jax.nn.sigmoid(z)
    return solve(1 - z, z * n)


def lru(solve: Solver, params: PyTree, x: jax.Array) -> jax.Array:
    """Its products are real, which is faster than the paper's complex ones."""
    (p,) = params
    drive = jnp.exp(p.gamma_log) * lax.complex(x @ p.b_real.T, x @ p.b_imag.T)
    s = solve(jnp.exp(lax.complex(-jnp.exp(p.nu_log), jnp.exp(p.theta_log))), drive)
    return s.real @ p.c_real.T - s.imag @ p.c_imag.T + x @ p.d.T


def slstm(heads: int, params: PyTree, x: jax.Array) -> jax.Array:
    (p,), rows = params, x.shape[1]
    size = p.w_hh.shape[1]
    blocks = p.w_hh.reshape(4, heads, size, size).transpose(1, 3, 0, 2)

    def step(carry: PyTree, from_x: jax.Array) -> PyTree:
        c, n, m, h = carry
        from_h = jnp.einsum("rhi,higo->rgho", h.reshape(rows, heads, size), blocks)
        log_i, f, z, o = jnp.split(from_x + from_h.reshape(rows, -1), 4, axis=-1)
        log_kept = jax.nn.log_sigmoid(f) + m
        m = jnp.maximum(log_kept, log_i)
        i, f = jnp.exp(log_i - m), jnp.exp(log_kept - m)
        c, n = f * c + i * jnp.tanh(z), f * n + i
        h = jax.nn.sigmoid(o) * c / n
        return (c, n, m, h), h

    zeros = jnp.zeros((rows, heads * size))
    return lax.scan(step, (zeros, zeros, zeros - 1e30, zeros), x @ p.w_ih.T + p.b_ih)[1]


def layer(spec: jax_rnn.Spec) -> tuple[Model, PyTree]:
    params = jax.jit(jax_rnn.init)(jax.random.key(0), spec)
    return lambda params, x: jax_rnn.rnn(spec, params, x, time_major=True)[1], params


def models(rows: int, steps: int, inputs: int, units: int) -> dict[str, tuple[PyTree, list[Model]]]:
    """Each model's parameters, and its ways in the order of `WAYS`."""
    found: dict[str, tuple[PyTree, list[Model]]] = {}
    solvers: tuple[Solver, ...] = by_scan, by_associative_scan
    for name, spec, by_hand in (
        ("minGRU", jax_rnn.MinGRUSpec(inputs, units), min_gru),
        ("LRU", jax_rnn.LRUSpec(inputs, units), lru),
    ):
        ours, params = layer(spec)
        found[name] = params, [ours, *(functools.partial(by_hand, solve) for solve in solvers)]
    for name, heads in (("sLSTM", 1), ("sLSTM, 4 heads", 4)):
        ours, params = layer(jax_rnn.SLSTMSpec(inputs, units, num_heads=heads))
        found[name] = params, [ours, functools.partial(slstm, heads)]
    a, b = np.random.default_rng(0).random((2, steps, rows, units), np.float32)
    bare: list[Model] = [functools.partial(_bare, solve) for solve in (by_linear_scan, *solvers)]
    found["linear_scan"] = (a, b), bare
    found["linear_scan, complex"] = (a[0, 0] * np.exp(1j * b[0, 0]), a + 1j * b), bare
    return found


def _bare(solve: Solver, params: PyTree, x: jax.Array) -> jax.Array:
    return solve(*params).real


def gradient(model: Model, params: PyTree, x: np.ndarray) -> timing.Run:
    return timing.jitted(jax.grad(lambda *arguments: (model(*arguments) ** 2).mean()), params, x)


def check_same(got: PyTree, expected: PyTree) -> None:
    for one, other in zip(*map(jax.tree.leaves, jax.device_get((got, expected))), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-3 * np.abs(other).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", help="runs only those with these names")
    parser.add_argument(
        "--shape", nargs=4, type=int, action="append", help="rows steps inputs units"
    )
    options = parser.parse_args()
    title = f"{__doc__} Milliseconds, in float32 on {timing.processor()}."
    timing.print_header(title, "Model", "Shape", *WAYS)
    for rows, steps, inputs, units in options.shape or SHAPES:
        x = np.random.default_rng(0).standard_normal((steps, rows, inputs), np.float32)
        lstm = gradient(*layer(jax_rnn.LSTMSpec(inputs, units)), x)
        for name, (params, ways) in models(rows, steps, inputs, units).items():
            if options.models and name not in options.models:
                continue
            runs = {way: gradient(run, params, x) for way, run in zip(WAYS, ways, strict=False)}
            for run in runs.values():
                check_same(run(), runs["Scan"]())
            times = timing.race(runs | ({"Fused LSTM": lstm} if "sLSTM" in name else {}))
            shape = f"{rows}, {steps}, {inputs}, {units}"
            timing.print_row([name, shape, *(times.get(way, "") for way in WAYS)])


if __name__ == "__main__":
    main()
