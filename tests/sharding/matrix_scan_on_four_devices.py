"""`matrix_scan` keeps sharded rows and heads on their devices. It needs four."""

import any_cell
import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from matrix_cases import draw, draw_steps
from on_four_devices import GRADIENT, KINDS, make_mesh, place, run_locally
from rnn_cases import assert_close

import jax_rnn

KERNEL = "jax_rnn_cpu_matrix_backward"
ARRAYS, STEPS = draw(4, 6, 4, key_heads=2), draw_steps(4, 6)


def gradient_on(implementation):
    def loss(arrays, steps):
        results = jax_rnn.matrix_scan(**arrays, **steps, implementation=implementation)
        return sum(jnp.sum(result**2) for result in results)

    return jax.grad(loss)


def by_rows_and_heads(name):
    return P("rows", "heads") if name == "carry" else P("rows", None, "heads")


@pytest.mark.parametrize(
    "kind, implementation",
    [(AxisType.Auto, None), (AxisType.Explicit, None), (AxisType.Auto, "chunked")],
)
def test_the_gradient_keeps_rows_and_heads_in_place(kind, implementation):
    mesh = make_mesh(kind, (2, 2), ("rows", "heads"))
    expected = jax.jit(gradient_on(None))(ARRAYS, STEPS)
    with jax.set_mesh(mesh):
        arrays = {name: place(a, mesh, *by_rows_and_heads(name)) for name, a in ARRAYS.items()}
        got = run_locally(
            gradient_on(implementation),
            *(arrays, place(STEPS, mesh, "rows")),
            kernel="" if implementation else KERNEL,
        )
    assert_close(got, expected, GRADIENT)
    assert got["value"].sharding.shard_shape(got["value"].shape) == (2, 6, 2, 5)


@KINDS
def test_heads_on_four_devices_may_share_one_key(kind):
    arrays, mesh = draw(4, 6, 4, key_heads=1, beta=False, decay=None), make_mesh(kind)
    del arrays["carry"]
    expected = jax.jit(gradient_on(None))(arrays, STEPS)
    with jax.set_mesh(mesh):
        placed = place(arrays, mesh) | {"value": place(arrays["value"], mesh, None, None, "data")}
        got = jax.jit(gradient_on(None))(placed, place(STEPS, mesh))
    assert got["value"].sharding.shard_shape(got["value"].shape) == (4, 6, 1, 5)
    assert_close(got, expected, GRADIENT)


@KINDS
def test_a_layers_gradient_keeps_rows_in_place(kind):
    spec, mesh = jax_rnn.MLSTMSpec(3, 4, num_heads=2), make_mesh(kind)
    types = jax.eval_shape(jax_rnn.init, jax.random.key(0), spec), jnp.zeros((4, 6, 3))
    params, inputs = any_cell.normal_like(types, 0, 0.5)

    @jax.grad
    def gradient(params, inputs, steps):
        return sum(
            jnp.sum(a**2) for a in jax.tree.leaves(jax_rnn.rnn(spec, params, inputs, **steps))
        )

    expected = jax.jit(gradient)(params, inputs, STEPS)
    with jax.set_mesh(mesh):
        arguments = place(params, mesh), *place((inputs, STEPS), mesh, "data")
        assert_close(run_locally(gradient, *arguments, kernel=KERNEL), expected, GRADIENT)
