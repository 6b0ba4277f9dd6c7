"""`residual` adds a layer's input to its output, where the two are equally wide."""

import dataclasses
import functools

import any_cell
import jax
import numpy as np
import pytest
import rnn_cases as cases

import jax_rnn
from jax_rnn import ElmanSpec, GRUSpec, LSTMSpec, convert


@pytest.mark.parametrize(
    "spec, options",
    [
        (LSTMSpec(3, 5, 2, residual=True), {}),
        (GRUSpec(4, 2, 2, bidirectional=True, residual=True), {"checkpoint_every": 4}),
    ],
    ids=["second_layer", "both_layers"],
)
def test_values_and_gradients_match_numpy(implementation, spec, options):
    case = cases.draw(spec, 4, 6, ["seq_lengths", "mask"]).with_padding(np.nan)

    def by_hand(*arguments):
        step = any_cell.gated_step(spec)
        return any_cell.run(spec, step, *arguments, case.carry, **case.steps)

    run = cases.layer(case, implementation, **options)
    any_cell.assert_matches(run, by_hand, case.params, case.inputs, case.carry)


def test_one_layer_leaves_the_carry_alone_and_steps_alike(implementation):
    spec, params = cases.sum_cell(residual=True)
    x, options = np.float32([[1], [2], [3]]), {"implementation": implementation}
    (carry,), outputs = jax_rnn.rnn(spec, params, x, mask=[1, 0, 1], **options)
    assert (carry.tolist(), outputs.tolist()) == ([4], [[2], [0], [7]])
    (carry,), y = jax_rnn.step(spec, params, (carry,), x[1], **options)
    assert (carry.tolist(), y.tolist()) == ([6], [8])


def test_the_input_is_added_after_dropout():
    spec = ElmanSpec(3, 16, 2, dropout=0.5, residual=True)
    case = cases.draw(spec)
    first, second = case.params
    run = functools.partial(jax_rnn.rnn, inputs=case.inputs)
    silent = jax.tree.map(np.zeros_like, second)
    outputs = run(spec, (first, silent), dropout_key=jax.random.key(0))[1]
    below = run(ElmanSpec(3, 16), (first,))[1]
    assert 0.3 < np.mean(outputs == 0) < 0.7
    cases.assert_close(outputs, np.where(outputs == 0, 0, 2 * below))


def test_it_is_an_error_if_no_layer_qualifies():
    with pytest.raises(ValueError, match=r"residual.*\[3, 5\]"):
        LSTMSpec(3, 5, residual=True)


def test_exporters_do_not_drop_it():
    case = cases.draw(GRUSpec(3, 3))
    with pytest.raises(ValueError, match="residual"):
        convert.to_torch(dataclasses.replace(case.spec, residual=True), case.params)
