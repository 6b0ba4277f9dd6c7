"""`matrix_scan` on NaN, overflow, extreme decays and very long sequences."""

import functools
import itertools

import jax
import numpy as np
import pytest
from matrix_cases import by_hand, cotangent_for, draw, scan, with_gradients
from rnn_cases import assert_close, assert_gradients_close

FAST = pytest.mark.parametrize("name", ["cpu", "chunked"])
# Three sequences. The second begins and ends inside a chunk, and fills the one between.
STEPS, BEGIN, END = 53, 10, 43
RESETS = np.isin(np.arange(STEPS), (BEGIN, END))[None].repeat(2, 0)
ARRAYS = draw(2, STEPS, decay="key")
COTANGENT = cotangent_for(ARRAYS)


@functools.cache
def packed(name):
    return with_gradients(scan(name, resets=RESETS))


def spoiled(array, place, number=np.nan):
    array = array.copy()
    array[place] = number
    return array


def assert_the_rest_is_untouched(name, outcome, begin=BEGIN, end=END):
    """All is as without the fault, to the bit, outside head 0 of that sequence of row 0."""

    def the_rest(outcome):
        (final, outputs), gradients = outcome
        timed = [outputs, *(array for key, array in gradients.items() if key != "carry")]
        return [
            *(spoiled(array, np.s_[0, begin:end, 0], 0) for array in timed),
            spoiled(gradients["carry"], np.s_[0, 0], 0) if begin == 0 else gradients["carry"],
            spoiled(final, np.s_[0, 0], 0) if end == STEPS else final,
        ]

    assert_close(the_rest(outcome), the_rest(packed(name)(ARRAYS, COTANGENT)), 0)


@FAST
@pytest.mark.parametrize("field", ["query", "key", "value", "log_decay", "beta"])
@pytest.mark.parametrize("number", [np.nan, np.inf])
def test_a_bad_input_stays_in_its_own_sequence(name, field, number):
    arrays = ARRAYS | {field: spoiled(ARRAYS[field], np.s_[0, 12, 0], number)}
    outcome = packed(name)(arrays, COTANGENT)
    assert_the_rest_is_untouched(name, outcome)
    is_bad = ~np.isfinite(outcome[0][1][0, :, 0]).all(-1)
    assert np.flatnonzero(is_bad).tolist() == list(range(12, 13 if field == "query" else END))
    assert not np.isfinite(outcome[1]["key"][0, 12, 0]).any()


@FAST
def test_a_nan_cotangent_reaches_back_to_its_sequences_start(name):
    outcome = packed(name)(ARRAYS, (COTANGENT[0], spoiled(COTANGENT[1], np.s_[0, 40, 0])))
    assert_the_rest_is_untouched(name, outcome, end=41)
    assert np.isnan(outcome[1]["value"][0, BEGIN:41, 0]).all()


@FAST
def test_a_nan_carry_and_a_nan_cotangent_of_the_last_one_stop_at_a_reset(name):
    outcome = packed(name)(ARRAYS | {"carry": spoiled(ARRAYS["carry"], np.s_[0, 0])}, COTANGENT)
    assert_the_rest_is_untouched(name, outcome, 0, BEGIN)
    assert np.isnan(outcome[0][1][0, :BEGIN, 0]).all()
    outcome = packed(name)(ARRAYS, (spoiled(COTANGENT[0], np.s_[0, 0]), COTANGENT[1]))
    assert_the_rest_is_untouched(name, outcome, END, STEPS)
    assert np.isnan(outcome[1]["value"][0, END:, 0]).all()


@FAST
@pytest.mark.parametrize("length", [30, 1e4, 1e25])
def test_a_sequence_that_overflows_spares_its_neighbours(name, length):
    """Long keys make the delta rule diverge."""
    key = ARRAYS["key"].copy()
    key[0, BEGIN:END, 0] *= length
    outcome = packed(name)(ARRAYS | {"key": key}, COTANGENT)
    assert_the_rest_is_untouched(name, outcome)
    assert not np.isfinite(outcome[0][1][0, END - 1, 0]).any()


@FAST
def test_decays_from_none_to_total(name):
    """A small decay right after a huge one is what a difference of running sums would lose."""
    logs = np.float32([0, -1e-3, -0.1, -0.1, -5, -90, -3e3, -1e30, -np.inf])
    rng = np.random.default_rng(0)
    arrays = ARRAYS | {"log_decay": rng.choice(logs, ARRAYS["log_decay"].shape)}
    results, gradients = packed(name)(arrays, COTANGENT)
    assert_close(results, by_hand(arrays, resets=RESETS))
    assert_gradients_close(gradients, packed("xla")(arrays, COTANGENT)[1])
    assert not gradients["log_decay"][np.isinf(arrays["log_decay"])].any()


def test_100003_steps_match_the_scan_in_float64():
    """The first head never decays, and the second sometimes forgets everything."""
    arrays = draw(1, 100_003, 2, 4, 3)
    rng = np.random.default_rng(0)
    arrays["beta"][:, ::3] = 2
    arrays["log_decay"][..., 0] = 0
    arrays["log_decay"][rng.random((1, 100_003)) < 1e-3, 1] = -np.inf
    arguments = arrays, cotangent_for(arrays)
    with jax.enable_x64():
        expected = with_gradients(scan("xla"))(*jax.tree.map(np.float64, arguments))
    for name in ("cpu", "chunked"):
        results, gradients = with_gradients(scan(name))(*arguments)
        assert_close(results, expected[0])
        assert_gradients_close(gradients, expected[1])


@FAST
def test_100003_reflections_by_one_key_are_as_right_as_the_last_bits_of_beta(name):
    arrays = draw(1, 100_003, 1, 4, 1, decay=None)
    key, values = 0.99999 * arrays["key"][0, 0, 0], arrays["value"].ravel().tolist()
    keys = np.broadcast_to(key, arrays["key"].shape)
    twos = np.full_like(arrays["beta"], 2)
    outputs = scan(name)({"query": keys, "key": keys, "value": arrays["value"], "beta": twos})[1]

    def recalled(beta):
        rate = beta * float(np.square(np.float64(key)).sum())
        steps = itertools.accumulate(values, lambda y, v: y + rate * (v - y), initial=0)
        return np.array(list(steps))[1:]

    exact, nudged = recalled(2), recalled(2 * (1 - 4 * 2**-23))
    assert abs(np.ravel(outputs) - exact).max() <= abs(nudged - exact).max()
