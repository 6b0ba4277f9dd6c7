"""Logits that hold NaN or +inf, or ban every token."""

import functools

import jax
import numpy as np
import pytest
from decoding_cases import best_beam, sample

from jax_rnn import decoding

INF, NAN = np.inf, np.nan
ONLY_2 = [-INF, -INF, 0, -INF]
DECODERS = {
    "greedy": decoding.greedy,
    "sample": sample,
    "narrow_sample": functools.partial(sample, top_k=3, top_p=0.9),
    "beam": best_beam,
}
SCRIPTS = {
    "sound": [ONLY_2] * 3,
    "nan_first": [[0, 1, NAN, 2]] * 3,
    "nan_later": [ONLY_2, [-INF, NAN, -INF, NAN], ONLY_2],
    "nan_and_inf": [[INF, NAN, 0, INF]] * 3,
    "banned_first": [[-INF] * 4] * 3,
    "banned_later": [ONLY_2, [-INF] * 4, ONLY_2],
    "inf": [[0, 1, INF, 3e38]] * 3,
}


def run(decoder, scripts, end_token, **options):
    """Each row reads its own logits for each step, and its state counts the steps."""

    def step(state, _):
        script, time = state
        return (script, time + 1), jax.vmap(lambda rows, t: rows[t])(script, time)

    zeros = np.zeros(len(scripts), np.int32)
    state = np.float32(scripts), zeros
    return jax.device_get(decoder(step, state, zeros, end_token=end_token, max_steps=3, **options))


@pytest.mark.parametrize("end_token", [0, 3, None])
@pytest.mark.parametrize("name", DECODERS)
def test_a_bad_row_stops_unfinished_and_inf_wins(name, end_token):
    result = run(DECODERS[name], list(SCRIPTS.values()), end_token)
    lengths = [3, 0, 1, 0, 0, 0 if name == "beam" else 1, 3]  # The search drops a dead end.
    padding = -1 if end_token is None else end_token
    assert result.lengths.tolist() == lengths
    assert result.tokens.tolist() == [[2] * n + [padding] * (3 - n) for n in lengths]
    assert not result.finished.any()
    np.testing.assert_array_equal(result.log_probs, [0, NAN, NAN, NAN, -INF, -INF, 0])
    assert result.state[1][:4].tolist() == lengths[:4]


def test_a_nan_takes_one_beam_and_leaves_the_others():
    def step(state, tokens):
        return state, jax.numpy.array([[-INF, 0, 0], [NAN, NAN, -INF], [0, -INF, -INF]])[tokens]

    result = decoding.beam_search(step, (), [0], end_token=0, max_steps=4, beam_size=3)
    assert result.tokens[0].tolist() == [[1, 0, 0, 0], [2, 0, 0, 0], [0, 0, 0, 0]]
    assert result.lengths[0].tolist() == [1, 2, 0]
    assert result.finished[0].tolist() == [False, True, False]
    np.testing.assert_allclose(result.scores[0], [NAN, np.log(0.5), -INF], rtol=1e-6)
    assert result.trace.num_steps == 2


def test_several_infinite_logits_share_the_probability():
    result = run(sample, [[[0, INF, INF, 9]] * 3] * 200, None)
    assert set(result.tokens.ravel()) == {1, 2}
    assert np.exp(result.log_probs) == pytest.approx(0.125)


def test_scheduled_sampling_keeps_the_given_input_after_bad_logits():
    logits = np.float32([script[1] for script in SCRIPTS.values()])
    given = np.full((len(logits), 2), 3)
    key, step = jax.random.key(0), lambda state, _: (state, state)
    result = decoding.scheduled_sample(key, step, logits, given, probability=1)
    assert result.inputs[:, 1].tolist() == [2, 3, 3, 3, 3, 3, 2]
    assert (result.sampled == (result.inputs == 2)).all()
