"""JAX's transformations give the reference's numbers, and keep the backward kernel."""

import chex
import jax
import numpy as np
import pytest
import rnn_cases as cases
from rnn_cases import stack

import jax_rnn
from jax_rnn import GRUSpec, LSTMSpec

# On a CPU the default is the CPU kernel. The scan is plain JAX, and needs no rules of ours.
kernels = cases.on(None, "cudnn")
SPEC = LSTMSpec(3, 5, bidirectional=True)
ARGUMENTS = (0, 1, 2)


def draw(seed=0, spec=SPEC, **options):
    return cases.draw(spec, steps=["seq_lengths"], seed=seed, **options)


def arguments(case):
    return case.params, case.inputs, case.carry


def total(trees):
    return jax.tree.map(lambda *leaves: sum(leaves), *trees)


def run_on_backward_kernel(function, *args):
    lowered = jax.jit(function).lower(*args)
    assert any("backward" in name for name in cases.kernel_calls(lowered))
    return lowered.compile()(*args)


def gradient(implementation):
    return lambda case: jax.grad(cases.loss(case, implementation), ARGUMENTS)(*arguments(case))


def mapped(fields, size=4):
    """Cases that differ in `fields` only; the same stacked into one; and its `in_axes`."""
    base, names = draw(), ("params", "inputs", "carry", "steps", "cotangent")
    others = [draw(seed) for seed in range(1, size + 1)]
    members = [base.replace(**{name: getattr(other, name) for name in fields}) for other in others]
    stacked = base.replace(**{name: getattr(stack(members), name) for name in fields})
    return members, stacked, base.replace(**{name: 0 if name in fields else None for name in names})


DATA = ("inputs", "carry", "steps", "cotangent")
MAPPED = {
    "data": DATA,
    "weights": ("params",),
    "everything": ("params", *DATA),
    "lengths": ("steps",),
    "carry": ("carry",),
}


def test_targets_are_named_for_what_they_run(implementation):
    inference = cases.kernel_calls(cases.infer.lower(draw(), implementation))
    training = cases.kernel_calls(cases.train.lower(draw(), implementation))
    assert all(name.startswith(f"jax_rnn_{implementation}_") for name in inference + training)
    assert not any("backward" in name for name in inference)
    is_native = implementation in ("cpu", "cuda", "cudnn")
    assert bool(inference) == any("backward" in name for name in training) == is_native


@cases.on(None, "cpu", "cuda", "cudnn")
def test_grad_leaves_no_loop_to_xla(implementation):
    lowered = jax.jit(gradient(implementation)).lower(draw())
    assert any("backward" in name for name in cases.kernel_calls(lowered))
    assert "stablehlo.while" not in lowered.as_text()


@cases.on(None)
@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_the_default_follows_the_platform_of_the_lowering(implementation, platform):
    lowered = jax.jit(gradient(implementation)).trace(draw()).lower(lowering_platforms=(platform,))
    assert not any("_cpu_" in name for name in cases.kernel_calls(lowered))


@kernels
def test_grad_without_jit(implementation):
    case = draw(spec=GRUSpec(3, 5))
    _, pullback = jax.vjp(cases.layer(case, implementation), *arguments(case))
    first, second = pullback(case.cotangent), pullback(case.cotangent)
    cases.assert_gradients_close(first, cases.expected(case).gradients)
    chex.assert_trees_all_equal(first, second)  # the first pull did not spoil the residuals


@kernels
@pytest.mark.parametrize("what", MAPPED)
def test_vmap(implementation, what):
    members, stacked, axes = mapped(MAPPED[what])
    got = jax.jit(jax.vmap(lambda case: cases.infer(case, implementation), (axes,)))(stacked)
    cases.assert_close(got, stack([cases.expected(case).values for case in members]))


@kernels
@pytest.mark.parametrize("what", [*MAPPED, "cotangent"])
def test_vmap_of_grad_keeps_the_gradients_apart(implementation, what):
    members, stacked, axes = mapped(MAPPED.get(what, (what,)))
    got = run_on_backward_kernel(jax.vmap(gradient(implementation), (axes,)), stacked)
    cases.assert_gradients_close(got, stack([cases.expected(case).gradients for case in members]))


@kernels
@pytest.mark.parametrize("what", MAPPED)
def test_grad_of_vmap_sums_over_what_is_shared(implementation, what):
    members, stacked, axes = mapped(MAPPED[what])

    def loss(params, inputs, carry):
        each = jax.vmap(lambda case: cases.loss(case, implementation)(*arguments(case)), (axes,))
        return each(stacked.replace(params=params, inputs=inputs, carry=carry)).sum()

    got = run_on_backward_kernel(jax.grad(loss, ARGUMENTS), *arguments(stacked))
    each = zip(*(cases.expected(case).gradients for case in members), strict=True)
    want = [
        (total if axis is None else stack)(g) for axis, g in zip(arguments(axes), each, strict=True)
    ]
    cases.assert_gradients_close(got, want)


@cases.on(None)
def test_gradients_of_each_row_with_masks_and_resets(implementation):
    case = cases.draw(GRUSpec(3, 5, 2), 4, 6, ["mask", "resets"])
    axes = case.replace(params=None, inputs=0, carry=0, steps=0, cotangent=0)
    got = run_on_backward_kernel(jax.vmap(gradient(implementation), (axes,)), case)

    def row(b):
        rows = jax.tree.map(lambda leaf: leaf[b : b + 1], case.replace(params=None))
        return cases.expected(rows.replace(params=case.params)).gradients[0]

    cases.assert_gradients_close(got[0], stack([row(b) for b in range(4)]))
    cases.assert_gradients_close(got[1:], cases.expected(case).gradients[1:])


@kernels
@pytest.mark.parametrize("outer", ["weights", "data"])
@pytest.mark.parametrize("grad_at", ["inside", "between", "outside"])
def test_nested_vmaps(implementation, outer, grad_at):
    """Two weight sets by three batches, nested either way, with `grad` at each depth."""
    weights, batches = [draw(seed).params for seed in (1, 2)], [draw(seed) for seed in (3, 4, 5)]
    table = [[cases.expected(b.replace(params=w)).gradients[0] for b in batches] for w in weights]
    maps = [(0, None), (None, 0)][:: 1 if outer == "weights" else -1]

    def function(params, case):
        return cases.loss(case, implementation)(params, case.inputs, case.carry)

    def grad_of_sum(f):
        return jax.grad(lambda *args: f(*args).sum())

    if grad_at == "inside":
        function = jax.vmap(jax.vmap(jax.grad(function), maps[1]), maps[0])
    elif grad_at == "between":
        function = jax.vmap(grad_of_sum(jax.vmap(function, maps[1])), maps[0])
    else:
        function = grad_of_sum(jax.vmap(jax.vmap(function, maps[1]), maps[0]))

    if grad_at == "outside" or (grad_at, outer) == ("between", "weights"):
        want = stack([total(row) for row in table])
    else:
        want = stack(map(stack, table if outer == "weights" else zip(*table, strict=True)))
    cases.assert_gradients_close(
        run_on_backward_kernel(function, stack(weights), stack(batches)), want
    )


@kernels
def test_vmap_over_one_matrix_along_its_last_axis(implementation):
    case = draw(spec=GRUSpec(3, 5))
    matrices = [draw(seed, case.spec).params[0].w_hh for seed in (1, 2)]

    def member(w_hh):
        return case.replace(params=(case.params[0]._replace(w_hh=w_hh),))

    function = jax.vmap(lambda w_hh: gradient(implementation)(member(w_hh)), in_axes=2)
    got = run_on_backward_kernel(function, np.stack(matrices, axis=2))
    cases.assert_gradients_close(
        got, stack([cases.expected(member(w)).gradients for w in matrices])
    )


@kernels
@pytest.mark.parametrize("what", ["data", "weights"])
def test_vmap_over_nothing(implementation, what):
    _, stacked, axes = mapped(MAPPED[what], size=1)
    empty = {name: jax.tree.map(lambda x: x[:0], getattr(stacked, name)) for name in MAPPED[what]}
    got = jax.jit(jax.vmap(gradient(implementation), (axes,)))(stacked.replace(**empty))
    want = [(0, *leaf.shape) for leaf in jax.tree.leaves(arguments(draw()))]
    assert [leaf.shape for leaf in jax.tree.leaves(got)] == want


@kernels
@pytest.mark.parametrize("wrapper", ["checkpoint", "jit", "cond", "shard_map"])
def test_grad_through(implementation, wrapper):
    case = draw()

    def loss(*args):
        function = cases.loss(case, implementation)
        if wrapper == "cond":
            return jax.lax.cond(args[1].sum() < 1e9, function, lambda *_: np.float32(0), *args)
        if wrapper == "shard_map":
            mesh, whole = jax.sharding.Mesh(jax.devices()[:1], "rows"), jax.P()
            return jax.shard_map(function, mesh=mesh, in_specs=whole, out_specs=whole)(*args)
        return getattr(jax, wrapper)(function)(*args)

    got = run_on_backward_kernel(jax.grad(loss, ARGUMENTS), *arguments(case))
    cases.assert_gradients_close(got, cases.expected(case).gradients)


def chunked_loss(case, implementation):
    """The loss of a one-way case of six steps, from an outer scan over three chunks."""

    def loss(params, inputs, carry):
        def body(carry, chunk):
            return jax_rnn.rnn(case.spec, params, chunk, carry, implementation=implementation)

        carry, outputs = jax.lax.scan(body, carry, inputs.reshape(3, 3, 2, -1).swapaxes(0, 1))
        return cases.inner((carry, outputs.swapaxes(0, 1).reshape(3, 6, -1)), case.cotangent)

    return loss


@kernels
def test_grad_through_an_outer_scan(implementation):
    case = cases.draw(LSTMSpec(3, 5), 3, 6)
    function = jax.grad(chunked_loss(case, implementation), ARGUMENTS)
    got = run_on_backward_kernel(function, *arguments(case))
    cases.assert_gradients_close(got, cases.expected(case).gradients)


def finite_difference(function, case, direction):
    """The derivative of a function of the case along `direction`, in float64."""

    def moved(step):
        params, inputs, carry = jax.tree.map(
            lambda x, v: x + step * v.astype(np.float64), arguments(case), direction
        )
        return function(case.replace(params=params, inputs=inputs, carry=carry))

    return jax.tree.map(lambda a, b: (a - b) / 2e-6, moved(1e-6), moved(-1e-6))


def test_jvp_matches_finite_differences(implementation):
    case, direction = draw(), arguments(draw(1))
    jvp = jax.jit(lambda *both: jax.jvp(cases.layer(case, implementation), *both))
    values, tangents = jvp(arguments(case.with_padding(np.nan)), direction)
    cases.assert_close(values, cases.expected(case).values)
    want = finite_difference(lambda moved: cases.expected(moved).values, case, direction)
    cases.assert_gradients_close(tangents, want)


@kernels
@pytest.mark.parametrize("outer_scan", [False, True], ids=["plain", "outer_scan"])
@pytest.mark.parametrize("order", ["jvp_of_grad", "grad_of_grad", "grad_of_jvp"])
def test_second_derivatives_match_finite_differences(implementation, order, outer_scan):
    steps = () if outer_scan else ("seq_lengths",)
    case, other = (cases.draw(GRUSpec(3, 5), 3, 6, steps, seed=seed) for seed in (0, 1))
    loss, direction = (
        (chunked_loss if outer_scan else cases.loss)(case, implementation),
        arguments(other),
    )
    first = jax.grad(loss, ARGUMENTS)
    hessian_times_direction = {
        "jvp_of_grad": lambda *args: jax.jvp(first, args, direction)[1],
        "grad_of_grad": jax.grad(lambda *args: cases.inner(first(*args), direction), ARGUMENTS),
        "grad_of_jvp": jax.grad(lambda *args: jax.jvp(loss, args, direction)[1], ARGUMENTS),
    }[order]
    want = finite_difference(lambda moved: cases.expected(moved).gradients, case, direction)
    cases.assert_gradients_close(jax.jit(hessian_times_direction)(*arguments(case)), want)


@kernels
def test_jacobians_and_higher_derivatives_by_hand(implementation):
    """With the input weight w, the sum cell's last output here is 6w, and its cube is 216w^3."""
    spec, (cell,) = cases.sum_cell()
    inputs = np.float32([[1], [2], [3]])

    def outputs(w, inputs=inputs):
        params = (cell._replace(w_ih=w * cell.w_ih),)
        return jax_rnn.rnn(spec, params, inputs, implementation=implementation)[1][:, 0]

    def cube(w):
        return outputs(w)[-1] ** 3

    for jacobian in (jax.jacrev, jax.jacfwd):
        got = jax.jit(jacobian(outputs, 1))(1.0, inputs)
        np.testing.assert_array_equal(np.squeeze(got), np.tri(3))
    assert jax.jit(jax.hessian(cube))(2.0) == 6 * 216 * 2
    assert jax.jit(jax.grad(jax.grad(jax.grad(cube))))(2.0) == 6 * 216


@kernels
def test_linearize_and_transpose(implementation):
    case = draw(spec=GRUSpec(3, 5))

    def pull(*args):
        _, linear = jax.linearize(cases.layer(case, implementation), *args)
        return jax.linear_transpose(linear, *args)(case.cotangent)

    got = run_on_backward_kernel(pull, *arguments(case))
    cases.assert_gradients_close(got, cases.expected(case).gradients)


@cases.on(None)
@pytest.mark.parametrize("shape", ["b, t", "3, 5"], ids=["symbolic", "fixed"])
def test_export_is_the_scan(implementation, shape):
    def function(params, inputs, lengths, resets):
        return jax_rnn.rnn(SPEC, params, inputs, seq_lengths=lengths, resets=resets)

    batch, time = jax.export.symbolic_shape(shape)
    exported = jax.export.export(jax.jit(function))(
        draw().params,
        jax.ShapeDtypeStruct((batch, time, 3), np.float32),
        jax.ShapeDtypeStruct((batch,), np.int32),
        jax.ShapeDtypeStruct((batch, time), bool),
    )
    assert "@jax_rnn_" not in exported.mlir_module()
    for size in [(3, 5), (4, 2)] if shape == "b, t" else [(3, 5)]:
        case = cases.draw(SPEC, *size, ["seq_lengths", "resets"]).replace(carry=None)
        got = exported.call(case.params, case.inputs, *case.steps.values())
        cases.assert_close(got, cases.expected(case).values)


@cases.on(None)
@pytest.mark.parametrize("shape", ["b, t", "3, 5"], ids=["symbolic", "fixed"])
def test_export_of_a_gradient(implementation, shape):
    case = cases.draw(GRUSpec(3, 5)).replace(carry=None)

    def loss(params, inputs):
        return jax_rnn.rnn(case.spec, params, inputs)[1].sum()

    inputs = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"{shape}, 3"), np.float32)
    exported = jax.export.export(jax.jit(jax.grad(loss)))(case.params, inputs)
    carry, outputs = case.cotangent
    case = case.replace(cotangent=((0 * carry[0],), np.ones_like(outputs)))
    got = exported.call(case.params, case.inputs)
    cases.assert_gradients_close(got, cases.expected(case).gradients[0])
