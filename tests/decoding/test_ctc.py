"""The CTC decoders against exhaustive search, `optax.ctc_loss` and a plain Python search."""

import collections
import functools
import itertools

import jax
import numpy as np
import optax
import pytest
from attention_cases import normal, with_padding
from rnn_cases import assert_close

from jax_rnn import decoding


def softmax(logits):
    weights = np.exp(np.float64(logits))
    return weights / weights.sum(-1, keepdims=True)


def collapse(alignment, blank):
    return tuple(int(label) for label, _ in itertools.groupby(alignment) if label != blank)


def assert_holds(result, row, probabilities, blank):
    """The row has the sequences of `probabilities`, best first, and then unused beams."""
    tokens, lengths, log_probs = (np.asarray(field[row]) for field in result)
    ranked = sorted(probabilities, key=probabilities.get, reverse=True)
    padded = ranked + [()] * (len(lengths) - len(ranked))
    assert lengths.tolist() == list(map(len, padded))
    assert tokens.tolist() == [[*each] + [blank] * (tokens.shape[1] - len(each)) for each in padded]
    assert_close(log_probs[: len(ranked)], np.log([probabilities[each] for each in ranked]))
    assert (log_probs[len(ranked) :] == -np.inf).all()


@pytest.mark.parametrize("blank", [0, 2])
def test_greedy_reads_the_likeliest_alignment(blank):
    logits, lengths = normal(20, 9, 3), np.arange(20) % 10
    run = jax.jit(decoding.ctc_greedy)
    result = jax.device_get(run(with_padding(logits, lengths), seq_lengths=lengths, blank_id=blank))
    beams = [field[:, None] for field in result]
    for row, length in enumerate(lengths):
        frames = softmax(logits[row, :length])
        assert_holds(beams, row, {collapse(frames.argmax(1), blank): frames.max(1).prod()}, blank)


@pytest.mark.parametrize("blank", [0, 1, 2])
def test_a_wide_beam_is_exhaustive_search_and_agrees_with_the_loss(blank):
    logits, lengths = normal(4, 5, 3, seed=blank), np.array([5, 5, 3, 0])
    result = decoding.ctc_beam_search(
        with_padding(logits, lengths), beam_size=30, seq_lengths=lengths, blank_id=blank
    )
    result = jax.device_get(result)
    for row, length in enumerate(lengths):
        frames, totals = softmax(logits[row]), collections.Counter()
        for alignment in itertools.product(range(3), repeat=length):
            totals[collapse(alignment, blank)] += frames[range(length), alignment].prod()
        assert_holds(result, row, totals, blank)

    rows, beams = np.nonzero(result.log_probs > -np.inf)
    paddings = (
        np.float32(np.arange(5) >= n[:, None]) for n in (lengths[rows], result[1][rows, beams])
    )
    losses = jax.jit(functools.partial(optax.ctc_loss, blank_id=blank))(
        logits[rows], next(paddings), result.tokens[rows, beams], next(paddings)
    )
    assert_close(result.log_probs[rows, beams], -losses)


def python_search(frames, beams):
    """Prefix search over all classes, with the blank at 0."""
    beam = {(): (1.0, 0.0)}
    for frame in frames:
        found = collections.defaultdict(lambda: np.zeros(2))
        for prefix, (in_blank, in_label) in beam.items():
            found[prefix][0] += (in_blank + in_label) * frame[0]
            for label in range(1, len(frame)):
                repeats = prefix[-1:] == (label,)
                found[prefix][1] += repeats * in_label * frame[label]
                found[(*prefix, label)][1] += (in_blank + (not repeats) * in_label) * frame[label]
        beam = dict(sorted(found.items(), key=lambda item: -item[1].sum())[:beams])
    return {prefix: sum(parts) for prefix, parts in beam.items()}


@pytest.mark.parametrize("classes, beams", [(3, 1), (3, 5), (9, 3)])
def test_a_narrow_beam_equals_a_plain_search(classes, beams):
    logits = 1.5 * normal(30, 16, classes)
    result = jax.device_get(decoding.ctc_beam_search(logits, beam_size=beams))
    for row, own in enumerate(logits):
        assert_holds(result, row, python_search(softmax(own), beams), 0)


def best_beam(logits, **options):
    return jax.tree.map(lambda a: a[:, 0], decoding.ctc_beam_search(logits, beam_size=2, **options))


both_decoders = pytest.mark.parametrize("decoder", [decoding.ctc_greedy, best_beam])


@both_decoders
def test_bad_logits_in_a_half_type_under_strict_promotion(decoder):
    inf, sure = np.inf, [-np.inf, 0, -np.inf]
    logits = np.float16([[sure, [9, 9, inf]], [sure, [0, 0, np.nan]], [[-inf] * 3] * 2])
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        result = jax.jit(decoder)(logits, seq_lengths=np.uint8([2, 2, 2]), blank_id=np.int8(0))
    assert result.tokens.tolist() == [[1, 2], [1, 0], [0, 0]]
    assert result.log_probs.dtype == np.float32
    np.testing.assert_array_equal(result.log_probs, [0, np.nan, -inf])


@both_decoders
@pytest.mark.parametrize("shape", [(0, 3, 2), (2, 0, 2), (2, 3, 1)])
def test_nothing_to_read(decoder, shape):
    result = jax.jit(decoder)(normal(*shape))
    assert_close(result, (np.zeros(shape[:2]), np.zeros(shape[0]), np.zeros(shape[0])), 0)


@both_decoders
def test_export_with_any_batch_and_length(decoder):
    logits = normal(2, 5, 3)
    exported = jax.export.export(jax.jit(decoder))(
        *jax.export.symbolic_args_specs([logits], "b,t,_")
    )
    assert_close(exported.call(logits), jax.jit(decoder)(logits))


@both_decoders
@pytest.mark.parametrize(
    "changes, message",
    [
        ({"logits": normal(4, 3)}, r"`logits` has shape \(4, 3\).*\[batch, time, classes\]"),
        ({"blank_id": 3}, r"`blank_id` is 3.*0\.\.2"),
        ({"blank_id": -1}, r"`blank_id` is -1.*0\.\.2"),
        ({"seq_lengths": [5, 1]}, r"`seq_lengths` must lie in 0\.\.4"),
    ],
)
def test_mistakes_are_named(decoder, changes, message):
    with pytest.raises(ValueError, match=message):
        decoder(**{"logits": normal(2, 4, 3), **changes})
