"""`reset_carry` is what a reset restores in `rnn` and `step`."""

import functools

import any_cell
import jax
import numpy as np
import pytest
import rnn_cases as cases

import jax_rnn
from jax_rnn import ElmanSpec, GRUSpec, LSTMCarry, LSTMSpec
from jax_rnn._backends import cpu


def assert_matches_numpy(case, reset_carry, implementation, **options):
    spec, rows = case.spec, len(case.inputs)

    def run(params, inputs, carry, reset_carry):
        layer = cases.layer(case, implementation, reset_carry=reset_carry, **options)
        return layer(params, inputs, carry)

    def by_hand(params, inputs, carry, reset_carry):
        fresh = jax.tree.map(lambda a: np.broadcast_to(a, (rows, spec.hidden_size)), reset_carry)
        step = any_cell.gated_step(spec)
        return any_cell.run(spec, step, params, inputs, carry, fresh, **case.steps)

    any_cell.assert_matches(run, by_hand, case.params, case.inputs, case.carry, reset_carry)


def draw(spec, batch=4, time=6):
    return cases.draw(spec, batch, time, cases.STEP_ARGUMENTS, seed=3).with_padding(np.nan)


@cases.on("xla", "cpu", "hoisted")
@pytest.mark.parametrize(
    "spec, batch_shape, options",
    [
        (LSTMSpec(3, 5, 2, bidirectional=True), (4,), {}),
        (GRUSpec(3, 40, reverse=True), (), {}),
        (ElmanSpec(3, 5, 2), (1,), {"checkpoint_every": 4}),
    ],
    ids=["each_row", "shared", "chunks"],
)
def test_values_and_gradients_match_numpy(implementation, spec, batch_shape, options):
    reset_carry = any_cell.normal_like(jax_rnn.zero_carry(spec, batch_shape), 4)
    assert_matches_numpy(draw(spec), reset_carry, implementation, **options)


@cases.on("cpu")
@pytest.mark.parametrize("kind", cases.SPECS)
def test_every_instruction_set_and_split_agrees_with_the_scan(implementation, kind):
    case = draw(cases.SPECS[kind](5, 37, bidirectional=True), 13, 19)
    reset_carry = any_cell.normal_like(case.carry, 4)

    def train(implementation):
        def loss(reset_carry, *arguments):
            return cases.loss(case, implementation, reset_carry=reset_carry)(*arguments)

        function = jax.jit(jax.value_and_grad(loss, range(4)))
        return functools.partial(function, reset_carry, case.params, case.inputs, case.carry)

    expected, on_the_kernel = train("xla")(), train(implementation)
    splits = [(1, 1), (2, 1), (2, 2), (3, 3), (6, 2), (7, 1), (64, 1), (64, 4), (64, 64)]
    for isa in cpu.instruction_sets():
        for threads, slices in splits:
            with cpu.forced(isa=isa, threads=threads, slices=slices):
                cases.assert_gradients_close(jax.block_until_ready(on_the_kernel()), expected)


@cases.on("cpu")
def test_it_stays_on_the_hand_written_kernel(implementation):
    case = draw(LSTMSpec(3, 5))
    arguments = {"inputs": case.inputs, "reset_carry": case.carry, **case.steps}
    assert jax_rnn.explain(case.spec, case.params, **arguments).startswith("cpu: the native kernel")


@pytest.mark.parametrize("checkpoint_every", [None, 4])
def test_a_none_leaf_outlives_a_reset(checkpoint_every):
    case = draw(LSTMSpec(3, 5, 2))
    reset_carry = LSTMCarry(None, case.carry[0].c), None
    assert_matches_numpy(case, reset_carry, None, checkpoint_every=checkpoint_every)


def test_a_none_entry_keeps_a_bare_carry():
    case = draw(GRUSpec(3, 5, bidirectional=True))
    assert_matches_numpy(case, (None, case.carry[0]), None)


@cases.on("xla", "cpu", "hoisted")
def test_it_never_sets_the_start_and_step_takes_it(implementation):
    spec, params = cases.sum_cell()
    x, options = np.float32([[1], [2]]), {"reset_carry": (100,), "implementation": implementation}
    assert jax_rnn.rnn(spec, params, x, resets=[0, 1], **options)[1].tolist() == [[1], [102]]
    assert jax_rnn.rnn(spec, params, x, **options)[1].tolist() == [[1], [3]]
    y = jax_rnn.step(spec, params, (10 * x,), x, reset=[True, False], **options)[1]
    assert y.tolist() == [[101], [22]]


@pytest.mark.parametrize(
    "reset_carry, error, message",
    [
        (((np.ones(4), 0),), ValueError, r"reset_carry\[0\]\.c.*\(4,\).*\(4, 5\)"),
        ((np.ones(5),), TypeError, r"reset_carry.*structure"),
        (LSTMCarry(0, 0), TypeError, r"reset_carry.*one entry a cell"),
    ],
)
def test_one_that_does_not_fit_is_refused(reset_carry, error, message):
    case = draw(LSTMSpec(3, 5))
    with pytest.raises(error, match=message):
        jax_rnn.rnn(case.spec, case.params, case.inputs, reset_carry=reset_carry, **case.steps)
