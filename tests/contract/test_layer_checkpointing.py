"""`checkpoint_every` saves less and changes no result."""

import math

import jax
import numpy as np
import pytest
import rnn_cases as cases

import jax_rnn
from jax_rnn import GRUSpec, LSTMSpec


@pytest.mark.parametrize(
    "spec, every",
    [
        (LSTMSpec(3, 5, bidirectional=True), 3),
        (GRUSpec(3, 5, 2), 4),
        (GRUSpec(3, 5, reverse=True), 1),
        (GRUSpec(3, 5), 100),
    ],
    ids=["uneven-bidirectional", "even-stack", "every_step-reverse", "longer_than_the_input"],
)
def test_checkpointing_matches_reference(implementation, spec, every):
    steps = [s for s in cases.STEP_ARGUMENTS if cases.serves(implementation, spec, [s])]
    for seed in range(4):
        case = cases.draw(spec, 6, 8, steps, seed=seed).with_padding(np.nan)
        got = cases.train(case, implementation, checkpoint_every=every)
        cases.assert_outcome(got, cases.expected(case))


@cases.on(None, "cudnn")
def test_checkpointing_keeps_the_backward_kernel(implementation):
    lowered = cases.train.lower(cases.draw(GRUSpec(3, 5), 2, 8), implementation, checkpoint_every=3)
    assert any("backward" in name for name in cases.kernel_calls(lowered))


def test_memory_grows_with_the_square_root_of_the_steps(implementation):
    case = cases.draw(LSTMSpec(1, 32), batch=4)

    def saved_bytes(time, every):
        """What the forward pass keeps for the backward one, beyond the inputs and weights."""

        def pullback(params, inputs):
            layer = cases.layer(case, implementation, checkpoint_every=every)
            return jax.vjp(lambda params: layer(params, inputs)[0], params)[1]

        arguments = case.params, jax.ShapeDtypeStruct((4, time, 1), np.float32)
        return size(jax.eval_shape(pullback, *arguments)) - size(arguments)

    def size(tree):
        return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))

    assert saved_bytes(16_384, None) > 15 * saved_bytes(1024, None)
    assert saved_bytes(16_384, 128) < 6 * saved_bytes(1024, 32) < saved_bytes(1024, None)


@cases.on(None)
def test_checkpointing_with_nothing_to_run(implementation):
    case = cases.draw(GRUSpec(3, 5), 2, 0)
    carry, outputs = jax_rnn.rnn(
        case.spec, case.params, case.inputs, case.carry, checkpoint_every=4
    )
    np.testing.assert_array_equal(carry, case.carry)
    assert outputs.shape == (2, 0, 5)


@cases.on("xla", "cpu", "hoisted")
@pytest.mark.parametrize("time_major", [False, True], ids=["batch_major", "time_major"])
@pytest.mark.parametrize("mapped", [False, True], ids=["plain", "vmap"])
def test_chunks_are_read_and_written_in_place(implementation, time_major, mapped):
    """A further array would be a transposed copy, or a temporary that every chunk fills."""
    spec = GRUSpec(8, 4, bidirectional=True)
    shape = (2,) * mapped + ((8003, 3, 8) if time_major else (3, 8003, 8))
    options = {"time_major": time_major, "checkpoint_every": 20, "implementation": implementation}

    def loss(params, inputs):
        return (jax_rnn.rnn(spec, params, inputs, **options)[1] ** 2).sum()

    gradient = jax.grad(loss, (0, 1))
    gradient = jax.vmap(gradient, (None, 0)) if mapped else gradient
    with jax.default_device(jax.devices("cpu")[0]):
        lowered = jax.jit(gradient).lower(cases.draw(spec).params, np.zeros(shape, np.float32))
    arrays = lowered.compile().memory_analysis().temp_size_in_bytes / (4 * math.prod(shape))
    assert arrays < 2.5  # The outputs and their cotangent.


@pytest.mark.parametrize("every", [2, 3])
def test_checkpointing_a_time_major_stack(implementation, every):
    case = cases.draw(LSTMSpec(3, 5, 2, bidirectional=True), 3, 7, ["seq_lengths"])
    (carry, outputs), (d_params, d_inputs, d_carry) = cases.expected(case)
    by_time = case.replace(
        inputs=case.inputs.swapaxes(0, 1),
        cotangent=(case.cotangent[0], case.cotangent[1].swapaxes(0, 1)),
    )
    got = cases.train(by_time, implementation, checkpoint_every=every, time_major=True)
    want = (carry, outputs.swapaxes(0, 1)), (d_params, d_inputs.swapaxes(0, 1), d_carry)
    cases.assert_outcome(got, cases.Outcome(*want))


def test_export_with_checkpoints_and_a_symbolic_batch():
    case = cases.draw(GRUSpec(3, 5, bidirectional=True), 4, 5).replace(carry=None)

    def gradients(params, inputs, cotangent):
        layer = cases.layer(case, None, checkpoint_every=2)
        return jax.vjp(layer, params, inputs)[1](cotangent)

    (batch,) = jax.export.symbolic_shape("b")
    rows = (case.inputs, case.cotangent)
    types = jax.tree.map(lambda a: jax.ShapeDtypeStruct((batch, *a.shape[1:]), a.dtype), rows)
    got = jax.export.export(jax.jit(gradients))(case.params, *types).call(case.params, *rows)
    cases.assert_gradients_close(got, cases.expected(case).gradients[:2])


@cases.on("xla", "cpu", "hoisted")
@pytest.mark.parametrize("x64", [False, True])
def test_checkpointing_under_strict_promotion(implementation, x64):
    case = cases.draw(GRUSpec(3, 5, bidirectional=True), 3, 5, ["seq_lengths"])
    strict = jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise")
    with jax.enable_x64(x64), strict[0], strict[1]:
        got = cases.train(case, implementation, checkpoint_every=2)
    cases.assert_outcome(got, cases.expected(case))
