"""Several devices. test_sharding.py runs this file in a process that has four."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rnn_cases
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from rnn_cases import assert_close, on

import jax_rnn

SPEC = jax_rnn.LSTMSpec(3, 5, 2, bidirectional=True)
GRADIENT = rnn_cases.TOLERANCES["float32"][1]
KINDS = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])


def make_mesh(kind, shape=(4,), names=("data",)):
    return jax.make_mesh(shape, names, axis_types=(kind,) * len(shape))


def place(tree, mesh, *axes):
    return jax.device_put(tree, jax.NamedSharding(mesh, P(*axes)))


def shard(case, mesh, axes="data"):
    rows = place(case.replace(params=None), mesh, axes)
    return rows.replace(params=place(case.params, mesh))


def inner(tree, other):
    return sum(jax.tree.leaves(jax.tree.map(lambda a, b: jnp.sum(a * b), tree, other)))


def gradients(case, implementation=None, **options):
    def loss(*arguments):
        return inner(rnn_cases.layer(case, implementation, **options)(*arguments), case.cotangent)

    return jax.grad(loss, (0, 1, 2))(case.params, case.inputs, case.carry)


def run_locally(function, *arguments, kernel="jax_rnn_cpu_backward"):
    """Runs `function`, having checked that no rows move between devices."""
    compiled = jax.jit(function).lower(*arguments).compile()
    text = compiled.as_text()
    assert kernel in text
    for collective in ("all-gather", "all-to-all", "collective-permute"):
        assert collective not in text
    return compiled(*arguments)


@KINDS
@on(None, "xla", "cudnn")
def test_a_sharded_batch_under_jit(kind, implementation):
    steps = ("seq_lengths",) if implementation == "cudnn" else rnn_cases.STEP_ARGUMENTS
    case, mesh = rnn_cases.draw(SPEC, 8, 5, steps), make_mesh(kind)
    kernel = {None: "jax_rnn_cpu_backward", "xla": "while", "cudnn": "jax_rnn_cudnn"}[
        implementation
    ]

    def both(case):
        return rnn_cases.infer(case, implementation), gradients(case, implementation)

    with jax.set_mesh(mesh):
        values, grads = run_locally(both, shard(case, mesh), kernel=kernel)
    expected = rnn_cases.expected(case)
    assert_close(values, expected.values)
    assert_close(grads, expected.gradients, GRADIENT)
    assert values[1].sharding.shard_shape(values[1].shape) == (2, 5, 10)


@KINDS
def test_no_mesh_need_be_set_and_weights_may_be_unplaced(kind):
    case = rnn_cases.draw(SPEC, 8, 5)
    inputs = place(case.inputs, make_mesh(kind), "data")
    run = lambda params, inputs: jax_rnn.rnn(SPEC, params, inputs)  # noqa: E731
    expected = rnn_cases.expected(case.replace(carry=None)).values
    assert_close(run_locally(run, case.params, inputs, kernel="jax_rnn_cpu_infer"), expected)
    assert_close(run(case.params, inputs), expected)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_shard_map(implementation, check_vma):
    case, mesh = rnn_cases.draw(SPEC, 8, 5, ("mask", "resets")), make_mesh(AxisType.Auto)

    def local_loss(params, inputs, rows):
        results = jax_rnn.rnn(SPEC, params, inputs, **rows.steps, implementation=implementation)
        return jax.lax.psum(inner(results, rows.cotangent), "data")

    specs = (P(), P("data"), P("data"))
    loss = jax.shard_map(local_loss, mesh=mesh, in_specs=specs, out_specs=P(), check_vma=check_vma)
    placed = shard(case, mesh)
    arguments = placed.params, placed.inputs, placed.replace(params=None)
    kernel = "while" if implementation else "jax_rnn_cpu_backward"
    grads = run_locally(jax.grad(loss, (0, 1)), *arguments, kernel=kernel)
    assert_close(grads, rnn_cases.expected(case.replace(carry=None)).gradients[:2], GRADIENT)


def test_gradients_inside_shard_map_with_checkpoints():
    case, mesh = rnn_cases.draw(SPEC, 8, 5, ("seq_lengths",)), make_mesh(AxisType.Auto)
    mapped = jax.shard_map(
        lambda params, rows: gradients(rows.replace(params=params), checkpoint_every=2),
        mesh=mesh,
        in_specs=(P(), P("data")),
        out_specs=(P(), P("data"), P("data")),
    )
    placed = shard(case, mesh)
    grads = run_locally(mapped, placed.params, placed.replace(params=None))
    assert_close(grads, rnn_cases.expected(case).gradients, GRADIENT)


@KINDS
@on(None, "xla")
def test_checkpoints_keep_a_sharded_batch_in_place(kind, implementation):
    case, mesh = rnn_cases.draw(SPEC, 8, 5, rnn_cases.STEP_ARGUMENTS), make_mesh(kind)
    run = lambda case: gradients(case, implementation, checkpoint_every=2)  # noqa: E731
    kernel = "while" if implementation else "jax_rnn_cpu_backward"
    with jax.set_mesh(mesh):
        grads = run_locally(run, shard(case, mesh), kernel=kernel)
    assert_close(grads, rnn_cases.expected(case).gradients, GRADIENT)


@KINDS
def test_a_batch_over_two_mesh_axes_with_dropout(kind):
    spec, key = dataclasses.replace(SPEC, dropout=0.4), jax.random.key(0)
    case, mesh = rnn_cases.draw(spec, 8, 5), make_mesh(kind, (2, 2), ("a", "b"))
    run = lambda case: gradients(case, dropout_key=key)  # noqa: E731
    expected = jax.jit(run)(case)
    with jax.set_mesh(mesh):
        assert_close(run_locally(run, shard(case, mesh, ("a", "b"))), expected, GRADIENT)


@KINDS
def test_an_ensemble_split_over_devices(kind):
    cases, mesh = [rnn_cases.draw(SPEC, 3, 4, seed=seed) for seed in range(4)], make_mesh(kind)
    stack = lambda trees: jax.tree.map(lambda *leaves: np.stack(leaves), *trees)  # noqa: E731
    with jax.set_mesh(mesh):
        grads = run_locally(jax.vmap(gradients), place(stack(cases), mesh, "data"))
    assert_close(grads, stack(rnn_cases.expected(case).gradients for case in cases), GRADIENT)


@KINDS
@pytest.mark.parametrize("per_row", [False, True])
def test_vmap_over_sharded_rows(kind, per_row):
    case, mesh = rnn_cases.draw(SPEC, 8, 4), make_mesh(kind)

    def row_loss(params, inputs):
        return jnp.sum(jax_rnn.rnn(SPEC, params, inputs)[1] ** 2)

    def run(params, inputs):
        if per_row:
            return jax.vmap(jax.grad(row_loss), (None, 0))(params, inputs)
        return jax.grad(lambda p: jax.vmap(row_loss, (None, 0))(p, inputs).sum())(params)

    expected, placed = jax.jit(run)(case.params, case.inputs), shard(case, mesh)
    with jax.set_mesh(mesh):
        assert_close(run_locally(run, placed.params, placed.inputs), expected, GRADIENT)


@KINDS
def test_sharded_weights_and_features_are_gathered(kind):
    case, mesh = rnn_cases.draw(jax_rnn.LSTMSpec(4, 5), 3, 4), make_mesh(kind)
    params, inputs = place(case.params, mesh, "data"), place(case.inputs, mesh, None, None, "data")
    with jax.set_mesh(mesh):
        grads = jax.jit(gradients)(case.replace(params=params, inputs=inputs))
    assert_close(grads, rnn_cases.expected(case).gradients, GRADIENT)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit, AxisType.Manual])
def test_step_in_a_sharded_scan(kind):
    spec = jax_rnn.GRUSpec(3, 5)
    case = rnn_cases.draw(spec, 8, 4).replace(carry=None)
    mesh = make_mesh(AxisType.Auto if kind == AxisType.Manual else kind)

    def run(params, inputs):
        xs = inputs.swapaxes(0, 1)
        carry = jax_rnn.zero_carry(spec, like=xs[0])
        carry, ys = jax.lax.scan(lambda c, x: jax_rnn.step(spec, params, c, x), carry, xs)
        return carry, ys.swapaxes(0, 1)

    if kind == AxisType.Manual:
        run = jax.shard_map(run, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"))
    placed = shard(case, mesh)
    with jax.set_mesh(mesh):
        values = run_locally(run, placed.params, placed.inputs, kernel="jax_rnn_cpu_infer")
    assert_close(values, rnn_cases.expected(case).values)


@KINDS
def test_unroll_on_sharded_rows(kind):
    mesh = make_mesh(kind)
    arrays = place((np.ones((4, 2)), np.ones((4, 3, 2)), np.arange(4)), mesh, "data")

    def run(carry, inputs, lengths):
        resets = inputs[..., 0] < 0
        cell = lambda total, x: (total + x, total)  # noqa: E731
        return jax_rnn.unroll(cell, carry, inputs, seq_lengths=lengths, resets=resets)[0]

    with jax.set_mesh(mesh):
        assert_close(run_locally(run, *arrays, kernel="while")[:, 0], np.arange(1, 5))
