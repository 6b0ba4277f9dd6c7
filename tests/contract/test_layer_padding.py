"""Lengths, masks and resets."""

import chex
import jax
import numpy as np
import pytest
import rnn_cases as cases

import jax_rnn
from jax_rnn import GRUSpec, LSTMSpec


def running_sums(implementation, x, start, input_weights=(1.0,), **steps):
    """The sum cell's outputs and final values, and the gradients of the sum of them all."""
    spec, params = cases.sum_cell(input_weights, bidirectional=len(input_weights) == 2)
    x = np.float32(x)[..., None]
    carry = (np.full((len(x), 1), start, np.float32),) * len(params)
    ones = jax.tree.map(np.ones_like, (carry, np.tile(x, len(params))))
    case = cases.Case(spec, params, x, carry, {}, ones).with_steps(**steps)
    (finals, outputs), (_, d_inputs, d_carry) = jax.device_get(cases.train(case, implementation))
    return {
        "forward": outputs[..., 0].tolist(),
        "backward": outputs[..., -1].tolist(),
        "finals": np.ravel(finals).tolist(),
        "d_inputs": d_inputs[..., 0].tolist(),
        "d_start": np.ravel(d_carry).tolist(),
    }


def test_an_empty_row_keeps_its_carry(implementation):
    got = running_sums(implementation, np.ones((2, 3)), 7, seq_lengths=[3, 0])
    assert got["forward"] == [[8, 9, 10], [0, 0, 0]]
    assert got["finals"] == [10, 7]
    assert got["d_start"] == [4, 1]


def test_every_row_empty(implementation):
    got = running_sums(implementation, np.ones((2, 3)), 7, seq_lengths=[0, 0])
    assert got["forward"] == got["d_inputs"] == [[0, 0, 0], [0, 0, 0]]
    assert got["finals"] == [7, 7]
    assert got["d_start"] == [1, 1]


def test_padding_has_zero_outputs_and_gradients(implementation):
    got = running_sums(implementation, np.ones((2, 4)), 0, seq_lengths=[2, 1])
    assert got["forward"] == [[1, 2, 0, 0], [1, 0, 0, 0]]
    assert got["d_inputs"] == [[3, 2, 0, 0], [2, 0, 0, 0]]


@pytest.mark.parametrize("lengths", [[-1, 9], np.uint32([0, 2**32 - 1])], ids=["int", "unsigned"])
def test_traced_lengths_are_clamped(implementation, lengths):
    got = running_sums(implementation, np.ones((2, 4)), 0, seq_lengths=lengths)
    assert got["forward"] == [[0, 0, 0, 0], [1, 2, 3, 4]]


@pytest.mark.parametrize("lengths", [[-1, 9], [4, 5], [-1, 2]])
@pytest.mark.parametrize("wrap", [list, np.asarray, jax.device_put], ids=["list", "numpy", "jax"])
def test_concrete_lengths_out_of_range_are_refused(implementation, lengths, wrap):
    lengths = lengths if wrap is list else wrap(np.int32(lengths))

    def run(x):
        return jax_rnn.rnn(*cases.sum_cell(), x, seq_lengths=lengths, implementation=implementation)

    for function in (run, jax.jit(run)):  # a constant is still concrete under jit
        with pytest.raises(ValueError, match=r"seq_lengths.*4"):
            function(np.ones((2, 4, 1), np.float32))


def test_backward_direction_starts_at_the_last_real_step(implementation):
    got = running_sums(implementation, [[1, 2, 3, 99]], 0, (1, 10), seq_lengths=[3])
    assert got["forward"] == [[1, 3, 6, 0]]
    assert got["backward"] == [[60, 50, 30, 0]]
    assert got["finals"] == [6, 60]


def test_reverse_keeps_outputs_in_input_order(implementation):
    x = np.float32([[1], [2], [3]])
    _, outputs = jax_rnn.rnn(*cases.sum_cell(reverse=True), x, implementation=implementation)
    assert np.ravel(outputs).tolist() == [6, 5, 3]


@cases.on("xla", "cpu", "hoisted")
@pytest.mark.parametrize(
    "mask, resets, forward, backward, finals",
    [
        ([1, 1, 1, 1], [0, 0, 1, 0], [11, 13, 3, 7], [3, 2, 17, 14], [7, 3]),
        ([1, 1, 1, 1], [1, 0, 0, 0], [1, 3, 6, 10], [20, 19, 17, 14], [10, 20]),
        ([1, 1, 1, 1], [1, 1, 1, 1], [1, 2, 3, 4], [1, 2, 3, 14], [4, 1]),
        ([0, 1, 0, 1], [0, 0, 0, 0], [0, 12, 0, 16], [0, 16, 0, 14], [16, 16]),
        ([1, 0, 0, 1], [0, 1, 0, 0], [11, 0, 0, 4], [1, 0, 0, 14], [4, 1]),
        ([1, 0, 0, 1], [0, 0, 0, 1], [11, 0, 0, 4], [1, 0, 0, 14], [4, 1]),
        ([0, 1, 1, 1], [1, 0, 0, 0], [0, 2, 5, 9], [0, 19, 17, 14], [9, 19]),
        ([1, 1, 0, 0], [0, 0, 1, 1], [11, 13, 0, 0], [13, 12, 0, 0], [13, 13]),
        ([0, 0, 0, 0], [1, 0, 1, 0], [0, 0, 0, 0], [0, 0, 0, 0], [10, 10]),
    ],
    ids=[
        "reset_in_the_middle",
        "reset_on_the_first_step",
        "reset_on_every_step",
        "mask_leads_and_has_a_hole",
        "reset_in_a_hole_moves_on",
        "reset_after_a_hole",
        "reset_in_leading_padding",
        "reset_in_trailing_padding_is_dropped",
        "reset_in_an_empty_row_is_dropped",
    ],
)
def test_masks_and_resets_by_hand(implementation, mask, resets, forward, backward, finals):
    steps = {"mask": np.bool_([mask]), "resets": np.bool_([resets])}
    got = running_sums(implementation, [[1, 2, 3, 4]], 10, (1, 1), **steps)
    assert (got["forward"], got["backward"], got["finals"]) == ([forward], [backward], finals)


@cases.on("xla", "cpu", "hoisted")
@pytest.mark.parametrize(
    "resets",
    [np.int32([0, 0, 1, 0]), np.int32([0, 0, 256, 0]), np.float32([0, 0, 1, 0])],
    ids=["int", "large_int", "float"],
)
def test_no_gradient_crosses_a_reset(implementation, resets):
    got = running_sums(implementation, [[1, 2, 3, 4]], 10, resets=[resets])
    assert got["forward"] == [[11, 13, 3, 7]]
    assert got["d_inputs"] == [[2, 1, 3, 2]]
    assert got["d_start"] == [2]


@pytest.mark.parametrize("steps", [("mask",), ("resets",), cases.STEP_ARGUMENTS], ids="+".join)
@pytest.mark.parametrize("kind", cases.SPECS)
def test_masks_and_resets_match_reference_or_are_refused(implementation, kind, steps):
    spec = cases.SPECS[kind](
        3, 5, 2 if steps == cases.STEP_ARGUMENTS else 1, bidirectional=len(steps) > 1
    )
    for seed in range(5):
        case = cases.draw(spec, 6, 7, steps, seed=seed).with_padding(np.nan)
        cases.assert_served_as_documented(case, implementation)


def test_a_ragged_batch_equals_each_row_alone(implementation):
    case = cases.draw(LSTMSpec(3, 5, bidirectional=True), 5, 6).with_steps(
        seq_lengths=[3, 6, 1, 1, 5]
    )
    cases.assert_matches_reference(case, implementation)  # the reference runs each row alone


@pytest.mark.parametrize("junk", [np.nan, np.inf, -np.inf, 3e38])
@pytest.mark.parametrize("kind", cases.SPECS)
def test_junk_in_the_padding_changes_no_bit(implementation, kind, junk):
    case = cases.draw(cases.SPECS[kind](3, 5), steps=["seq_lengths"])
    # A loss such as log(outputs) puts junk in the padding's cotangent too.
    d_outputs = np.where(case.real_steps()[..., None], case.cotangent[1], np.float32(junk))
    dirty = case.with_padding(junk).replace(cotangent=(case.cotangent[0], d_outputs))
    got = cases.train(dirty, implementation)
    chex.assert_tree_all_finite(jax.device_get(got))
    chex.assert_trees_all_equal(got, cases.train(case.with_padding(0), implementation))


@pytest.mark.parametrize(
    "spec",
    [
        LSTMSpec(3, 5),
        LSTMSpec(3, 5, cell_clip=0.4),
        GRUSpec(3, 5),
        jax_rnn.ElmanSpec(3, 5),
        jax_rnn.ElmanSpec(3, 5, nonlinearity="relu"),
    ],
    ids=["lstm", "lstm-cell_clip", "gru", "elman", "elman-relu"],
)
def test_nan_in_a_real_step_reaches_its_own_row_only(implementation, spec):
    case = cases.draw(spec).with_steps(seq_lengths=np.int32([5, 4, 3]))
    if not cases.serves(implementation, spec):
        return cases.assert_served_as_documented(case, implementation)
    want = cases.expected(case)
    case.inputs[1, 2, 0] = np.nan
    (carry, outputs), (d_params, *d_rows) = jax.device_get(cases.train(case, implementation))

    assert np.isnan(outputs[1]).all(axis=-1).tolist() == [False, False, True, True, False]
    assert not outputs[1, 4].any() and not d_rows[0][1, 4].any()
    assert all(np.isnan(leaf[1]).all() for leaf in jax.tree.leaves(carry))
    assert np.isnan(d_params[0].w_ih).any()

    def other_rows(tree):
        return jax.tree.map(lambda leaf: leaf[::2], tree)

    cases.assert_close(other_rows((carry, outputs)), other_rows(want.values))
    cases.assert_gradients_close(other_rows(d_rows), other_rows(want.gradients[1:]))


def test_nan_in_an_empty_rows_carry_reaches_no_gradient(implementation):
    case = cases.draw(LSTMSpec(3, 5)).with_steps(seq_lengths=np.int32([5, 0, 3]))
    want = cases.expected(case)
    case.carry[0].c[1] = case.carry[0].h[1] = np.nan
    cases.assert_gradients_close(cases.train(case, implementation).gradients, want.gradients)


@cases.on("xla", "cpu", "hoisted")
@pytest.mark.parametrize("kind", cases.SPECS)
def test_nan_does_not_cross_a_reset(implementation, kind):
    """The row behaves as separate sequences, which multiplying the carry by 0 would not give."""
    resets = np.broadcast_to(np.arange(7) == 3, (6, 7))
    case = cases.draw(cases.SPECS[kind](3, 5), 6, 7).with_steps(resets=resets)
    want = cases.expected(case)
    case.inputs[0, 1] = np.nan  # before the reset in one row, after it in another
    case.inputs[1, 4] = np.nan
    (_, outputs), (_, d_inputs, _) = jax.device_get(cases.train(case, implementation))
    for clean in (np.s_[0, 3:], np.s_[1, :3]):
        cases.assert_close(outputs[clean], want.values[1][clean])
        cases.assert_gradients_close(d_inputs[clean], want.gradients[1][clean])


@pytest.mark.parametrize("batch, time", [(2, 0), (0, 3)], ids=["no_steps", "no_rows"])
@pytest.mark.parametrize("steps", [(), ("seq_lengths",)], ids=["full", "ragged"])
def test_nothing_to_run_returns_the_carry(implementation, batch, time, steps):
    case = cases.draw(LSTMSpec(3, 5, 2, bidirectional=True), batch, time, steps)
    (carry, outputs), (d_params, d_inputs, d_carry) = cases.train(case, implementation)
    assert outputs.shape == (batch, time, 10) and d_inputs.shape == case.inputs.shape
    chex.assert_trees_all_equal(carry, case.carry)
    chex.assert_trees_all_equal(d_carry, case.cotangent[0])
    assert not any(np.any(np.asarray(leaf)) for leaf in jax.tree.leaves(d_params))


@cases.on("xla", "cpu", "hoisted")
@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint32"])
def test_narrow_lengths_on_a_long_sequence(implementation, dtype):
    """Comparing or clamping in the lengths' own type would wrap at step 128 or 256."""
    lengths = np.array([100, 0], dtype)
    got = running_sums(implementation, np.ones((2, 300)), 0, seq_lengths=lengths)
    assert got["finals"] == [100, 0]
