"""Explicit mesh axes, mixed with each other and with `shard_map`. It needs four devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rnn_cases
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from on_four_devices import GRADIENT, make_mesh, place, run_locally
from rnn_cases import assert_close

import jax_rnn

SPEC = jax_rnn.LSTMSpec(3, 4)
CASE = rnn_cases.draw(SPEC, 4, 3)


def on_both(test):
    test.__test__ = jax.__version_info__ >= (0, 10)  # Older JAX itself cannot mix axes so.
    return pytest.mark.parametrize("implementation", [None, "xla"])(test)


def two_axes():
    return make_mesh(AxisType.Explicit, (2, 2), ("a", "b"))


def loss_of(implementation):
    return lambda p, x: jnp.sum(jax_rnn.rnn(SPEC, p, x, implementation=implementation)[1] ** 2)


def kernel_of(implementation):
    return "while" if implementation else "jax_rnn_cpu_backward"


@on_both
@pytest.mark.parametrize("members, rows", [("a", "b"), ("b", "a")])
def test_members_on_one_axis_and_rows_on_another(implementation, members, rows):
    ensemble = jax.tree.map(lambda a: np.stack([a, a / 2]), CASE.params)
    run = jax.vmap(jax.value_and_grad(loss_of(implementation)), (0, None))
    expected, mesh = jax.jit(run)(ensemble, CASE.inputs), two_axes()
    with jax.set_mesh(mesh):
        placed = place(ensemble, mesh, members), place(CASE.inputs, mesh, rows)
        got = run_locally(run, *placed, kernel=kernel_of(implementation))
    assert_close(got, expected, GRADIENT)


@on_both
def test_reduced_weights_get_unreduced_gradients(implementation):
    gradient, mesh = jax.grad(loss_of(implementation)), make_mesh(AxisType.Explicit)
    expected = jax.jit(gradient)(CASE.params, CASE.inputs)

    def run(params, inputs):
        parts = gradient(jax.sharding.reshard(params, P(reduced={"data"})), inputs)
        assert jax.typeof(parts[0].w_hh).sharding.spec.unreduced == {"data"}
        return jax.sharding.reshard(parts, P())

    with jax.set_mesh(mesh):
        placed = place(CASE.params, mesh), place(CASE.inputs, mesh, "data")
        got = run_locally(run, *placed, kernel=kernel_of(implementation))
    assert_close(got, expected, GRADIENT)


@on_both
@pytest.mark.parametrize("rows", ["a", ("a", "b")])
def test_a_gradient_through_shard_map_over_one_of_two_axes(implementation, rows):
    loss, mesh = loss_of(implementation), two_axes()
    expected = jax.jit(jax.grad(loss, (0, 1)))(CASE.params, CASE.inputs)
    with jax.set_mesh(mesh):
        mapped = jax.shard_map(
            lambda p, x: jax.lax.psum(loss(p, x), "a"),
            in_specs=(P(), P("a")),
            out_specs=P(),
            axis_names={"a"},
        )
        placed = place(CASE.params, mesh), place(CASE.inputs, mesh, rows)
        compiled = jax.jit(jax.grad(mapped, (0, 1))).lower(*placed).compile()
        got = compiled(*placed)
    assert kernel_of(implementation) in compiled.as_text()
    assert_close(got, expected, GRADIENT)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit, AxisType.Manual])
@pytest.mark.parametrize(
    "implementation, checkpoint_every", [("cpu", None), ("cpu", 2), ("hoisted", None), ("xla", 2)]
)
def test_the_gradient_of_unroll_keeps_rows_in_place(kind, implementation, checkpoint_every):
    mesh = make_mesh(AxisType.Auto if kind == AxisType.Manual else kind)
    case = rnn_cases.draw(jax_rnn.ElmanSpec(3, 4), 8, 5, rnn_cases.STEP_ARGUMENTS)

    def loss(params, inputs, carry, steps):
        ((w_ih, w_hh, b_ih, b_hh, *_),) = params

        def cell(carry, x):
            h = jnp.tanh(x @ w_ih.T + b_ih + carry[0] @ w_hh.T + b_hh)
            return (h,), jax.nn.relu(h)

        options = {"checkpoint_every": checkpoint_every, "implementation": implementation}
        total = jnp.sum(jax_rnn.unroll(cell, carry, inputs, **steps, **options)[1] ** 2)
        return total if kind != AxisType.Manual or plain else jax.lax.psum(total, "data")

    plain, rows = True, (case.inputs, case.carry, case.steps)
    expected = jax.jit(jax.grad(loss, (0, 1, 2)))(case.params, *rows)
    plain, run = False, loss
    if kind == AxisType.Manual:
        run = jax.shard_map(loss, mesh=mesh, in_specs=(P(), *[P("data")] * 3), out_specs=P())
    with jax.set_mesh(mesh):
        placed = place(case.params, mesh), *place(rows, mesh, "data")
        kernel = "jax_rnn_cpu_program" if implementation == "cpu" else "while"
        got = run_locally(jax.grad(run, (0, 1, 2)), *placed, kernel=kernel)
    assert_close(got, expected, GRADIENT)
