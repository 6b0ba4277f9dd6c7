"""`transducer_greedy` against a plain loop over one row, whole and in chunks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import normal, with_padding
from rnn_cases import assert_close

from jax_rnn.decoding import transducer_greedy

CLASSES = 5
TABLE, MIXING = normal(CLASSES, CLASSES, seed=1), normal(CLASSES, CLASSES, seed=2)
ENCODED, STATE, LENGTHS = (
    2 * normal(6, 9, CLASSES),
    normal(6, CLASSES),
    np.int32([9, 9, 5, 1, 0, 7]),
)


def predict(h, token, xp=jnp):
    h = xp.tanh(0.5 * h @ MIXING + xp.asarray(TABLE)[token])
    return h, 2 * h


def joint(frame, features):
    return frame + features


@functools.partial(jax.jit, static_argnames=("max_tokens", "max_per_frame"))
def decode(encoded, state, **options):
    return transducer_greedy(encoded, predict, joint, state, **options)


def plain_loop(frames, state, blank, max_tokens, max_per_frame):
    """One row's labels, their frames, the last token, the state before it, and the score."""
    labels, places, token, log_prob = [], [], blank, 0.0
    for place, frame in enumerate(np.float64(frames)):
        while places.count(place) < max_per_frame and len(labels) < max_tokens:
            after, features = predict(state, token, np)
            logits = joint(frame, features)
            log_prob += logits.max() - np.logaddexp.reduce(logits)
            if logits.argmax() == blank:
                break
            state, token = after, int(logits.argmax())
            labels, places = [*labels, token], [*places, place]
    return labels, places, token, state, log_prob


@pytest.mark.parametrize("blank, max_tokens, max_per_frame", [(0, 30, 3), (4, 30, 3), (2, 4, 1)])
def test_it_is_the_plain_loop(blank, max_tokens, max_per_frame):
    limits = {"max_tokens": max_tokens, "max_per_frame": max_per_frame}
    padded = with_padding(ENCODED, LENGTHS)
    result = jax.device_get(decode(padded, STATE, seq_lengths=LENGTHS, blank_id=blank, **limits))
    assert len(set(result.lengths)) > 2
    for row, length in enumerate(LENGTHS):
        labels, frames, token, *rest = plain_loop(
            ENCODED[row, :length], STATE[row], blank, **limits
        )
        unused = max_tokens - len(labels)
        assert result.tokens[row].tolist() == labels + [blank] * unused
        assert result.frames[row].tolist() == frames + [-1] * unused
        assert (result.lengths[row], result.token[row]) == (len(labels), token)
        assert_close([result.state[row], result.log_probs[row]], rest)


def test_a_stream_gives_what_one_call_does():
    limits = {"max_tokens": 30, "max_per_frame": 3}
    whole = jax.device_get(decode(ENCODED, STATE, seq_lengths=LENGTHS, blank_id=0, **limits))
    state, token, found = STATE, np.zeros(6, np.int32), [[] for _ in LENGTHS]
    for start, stop in [(0, 3), (3, 3), (3, 6), (6, 9)]:
        lengths = np.clip(LENGTHS - start, 0, stop - start)
        part = decode(ENCODED[:, start:stop], state, token=token, seq_lengths=lengths, **limits)
        tokens, counts, frames, token, state, _ = jax.device_get(part)
        for row, count in enumerate(counts):
            found[row] += zip(tokens[row, :count], start + frames[row, :count], strict=True)
    for row, count in enumerate(whole.lengths):
        assert found[row] == list(zip(whole.tokens[row], whole.frames[row], strict=True))[:count]
    assert_close((token, state), (whole.token, whole.state))


def test_bad_logits_stop_their_own_row():
    encoded, limits = ENCODED.copy(), {"max_tokens": 30, "max_per_frame": 3}
    encoded[0, 4, 2], encoded[1, 4] = np.nan, -np.inf
    result = jax.device_get(decode(encoded, STATE, seq_lengths=LENGTHS, blank_id=0, **limits))
    shortened = np.int32([4, 4, *LENGTHS[2:]])
    expected = decode(ENCODED, STATE, seq_lengths=shortened, blank_id=0, **limits)
    assert_close(result[:-1], expected[:-1])
    assert np.isnan(result.log_probs[0]) and result.log_probs[1] == -np.inf


def test_half_types_and_pytrees_in_an_eager_call():
    def in_half(frame, features):
        return joint(frame["sound"], features).astype(jnp.bfloat16)

    loud = {"sound": jnp.bfloat16(50 * np.eye(CLASSES)[[[3, 0, 1]]])}
    state = jnp.bfloat16(STATE[:1])
    result = transducer_greedy(loud, predict, in_half, state, max_tokens=25)
    assert result.tokens[0].tolist() == [3] * 10 + [1] * 10 + [0] * 5
    assert (result.state.dtype, result.log_probs.dtype) == (jnp.bfloat16, jnp.float32)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"blank_id": 5}, "`blank_id` is 5, but the logits have the classes 0..4"),
        ({"token": [0]}, "`token` has shape .*6 rows"),
        ({"state": STATE[0]}, "`state` has shape .*let `predict` close over it"),
        ({"joint": lambda frame, _: frame[:, None]}, r"`joint` must return .*\[6, classes\]"),
        ({"predict": lambda h, _: (h[:, :1], h)}, "`predict` turned `state`"),
    ],
)
def test_mistakes_are_named(changes, message):
    arguments = {"predict": predict, "joint": joint, "state": STATE} | changes
    with pytest.raises(ValueError, match=message):
        transducer_greedy(ENCODED, max_tokens=3, **arguments)
