"""A compiled cell under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from rnn_cases import TOLERANCES, assert_close

import jax_rnn
from jax_rnn._backends.cpu import costs

RNG = np.random.default_rng(0)
W, H, X = (np.float32(RNG.normal(0, 0.5, shape)) for shape in [(6, 3), (2, 3), (2, 5, 3)])
FLAGS = {"seq_lengths": [5, 3], "resets": X[..., 0] > 0.3}


def loss_on(implementation):
    def loss(w, h, x):
        def cell(h, x):
            h = jnp.tanh(jax.nn.standardize(jnp.concatenate([h, x], -1)) @ w)
            return h, h * x

        final, y = jax_rnn.unroll(cell, h, x, **FLAGS, implementation=implementation)
        return jnp.sin(y).sum() + final.sum()

    return loss


def three(array):
    return np.stack([array, array / 2, -array])


def under_scan(loss):
    return jax.grad(lambda w: jax.lax.map(lambda x: loss(w, H, x), three(X)).sum())


TRANSFORMATIONS = {
    "vmap of grad over weights": lambda f: jax.vmap(jax.grad(f), (0, None, None))(three(W), H, X),
    "vmap of grad over data": lambda f: jax.vmap(jax.grad(f), (None, None, 0))(W, H, three(X)),
    "grad of vmap": lambda f: jax.grad(lambda w: jax.vmap(f, (None, 0, None))(w, three(H), X)[1])(
        W
    ),
    "jvp": lambda f: jax.jvp(f, (W, H, X), (W, H, X)),
    "jvp of vmap": lambda f: jax.jacfwd(lambda x: jax.vmap(f, (None, None, 0))(W, H, x))(three(X)),
    "jacrev": lambda f: jax.jacrev(lambda h: jnp.arange(3) * f(W, h, X))(H),
    "forward over reverse": lambda f: jax.jvp(jax.grad(f), (W, H, X), (W, H, X)),
    "reverse over reverse": lambda f: jax.grad(lambda w: (jax.grad(f, 2)(w, H, X) ** 2).sum())(W),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f), (0, 1, 2))(W, H, X),
    "inside a scan": lambda f: under_scan(f)(W),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_a_transformation_gives_the_scans_result(name):
    def result(implementation):
        return jax.jit(lambda: TRANSFORMATIONS[name](loss_on(implementation)))()

    expected = result("xla")
    for emitter in ("cpu", "hoisted"):
        assert_close(result(emitter), expected, TOLERANCES["float32"][1])


def test_vmap_keeps_the_interpreter_in_both_passes():
    run = jax.jit(jax.vmap(jax.grad(loss_on("cpu")), (0, None, None)))
    text = run.lower(three(W), H, X).compile().as_text()
    assert "jax_rnn_cpu_program_forward" in text and "jax_rnn_cpu_program_backward" in text
    assert " while(" not in text


@pytest.mark.parametrize("implementation", [None, "hoisted"])
def test_an_export_needs_nothing_of_ours(implementation, monkeypatch):
    monkeypatch.setattr(costs, "why_slower", lambda *_: None)
    run = jax.jit(jax.value_and_grad(loss_on(implementation)))
    assert ("jax_rnn_cpu" in run.lower(W, H, X).as_text()) == (implementation is None)
    exported = jax.export.deserialize(jax.export.export(run)(W, H, X).serialize())
    assert "jax_rnn_cpu" not in exported.mlir_module()
    assert_close(exported.call(W, H, X), run(W, H, X), TOLERANCES["float32"][1])
