"""Dropout between layers."""

import chex
import jax
import numpy as np
import pytest
import rnn_cases as cases

import jax_rnn
from jax_rnn import GRUSpec, LSTMSpec


def pass_through(num_layers, rate):
    """A stack that copies positive inputs, so that its outputs show the masks."""
    spec = jax_rnn.ElmanSpec(16, 16, num_layers, bias=False, nonlinearity="relu", dropout=rate)
    eye = np.eye(16, dtype=np.float32)
    return spec, (jax_rnn.CellParams(eye, 0 * eye, *[None] * 4),) * num_layers


@pytest.mark.parametrize("num_layers", [1, 2, 3])
def test_each_gap_between_layers_drops_and_rescales(implementation, num_layers):
    inputs = np.ones((16, 32, 16), np.float32)
    case = cases.Case(*pass_through(num_layers, 0.25), inputs, None, {}, ())
    carry, outputs = jax.device_get(
        cases.infer(case, implementation, dropout_key=jax.random.key(0))
    )
    survival = 0.75 ** (num_layers - 1)  # the gaps draw their masks independently
    kept = outputs != 0
    assert kept.mean() == pytest.approx(survival, abs=0.025)  # over four standard deviations
    np.testing.assert_allclose(outputs[kept], 1 / survival, rtol=1e-6)
    np.testing.assert_array_equal(carry[0], 1)  # the state itself is not dropped
    for axis in range(3):
        assert np.diff(kept, axis=axis).any() == (num_layers > 1)


def test_the_key_alone_decides_the_mask(implementation):
    case = cases.draw(GRUSpec(3, 5, 2, dropout=0.5))
    first, again, other = (
        jax.device_get(cases.infer(case, implementation, dropout_key=jax.random.key(seed)))
        for seed in (0, 0, 1)
    )
    chex.assert_trees_all_equal(first, again)
    assert abs(first[1] - other[1]).max() > 0.01
    assert first[1].all()  # the last layer is not dropped


def test_no_key_means_no_dropout(implementation):
    case = cases.draw(GRUSpec(3, 5, 2, dropout=0.5))
    cases.assert_close(cases.infer(case, implementation), cases.expected(case).values)


@cases.on("cpu", "cudnn", "hoisted")
@pytest.mark.parametrize("options", [{}, {"checkpoint_every": 2}], ids=["whole", "checkpointed"])
def test_one_key_gives_one_mask_in_every_implementation(implementation, options):
    spec = LSTMSpec(3, 5, 2, bidirectional=True, dropout=0.5)
    case = cases.draw(spec, steps=["seq_lengths"]).with_padding(np.nan)
    key = jax.random.key(0)
    got = cases.train(case, implementation, dropout_key=key, **options)
    cases.assert_outcome(got, cases.train(case, "xla", dropout_key=key))


def test_a_raw_key_draws_the_same_mask_as_a_typed_one():
    case = cases.draw(GRUSpec(3, 5, 2, dropout=0.5))
    typed, raw = (
        cases.infer(case, None, dropout_key=make(3))
        for make in (jax.random.key, jax.random.PRNGKey)
    )
    chex.assert_trees_all_equal(typed, raw)


def test_step_drops_with_a_key(implementation):
    spec, params = pass_through(2, 0.5)

    @jax.jit
    def run(key):
        carry, x = jax_rnn.zero_carry(spec, 64), np.ones((64, 16), np.float32)
        return jax_rnn.step(spec, params, carry, x, dropout_key=key, implementation=implementation)

    first, second = (np.asarray(run(jax.random.key(seed))[1]) for seed in (0, 1))
    assert set(first.flat) == {0, 2}
    assert (first != second).mean() == pytest.approx(0.5, abs=0.07)
