"""`transducer_loss` against a sum over all alignments, and a public implementation's values."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import normal
from rnn_cases import assert_close

from jax_rnn.decoding import transducer_loss

LOGITS = 3 * normal(6, 4, 4, 11)
LABELS = np.int32(np.arange(18).reshape(6, 3) ** 2 % 4 + 1)
LENGTHS = {
    "seq_lengths": np.int32([4, 4, 1, 3, 0, 2]),
    "label_lengths": np.int32([3, 0, 3, 1, 0, 2]),
}
WEIGHTS = np.float32([1, 2, -1, 0.5, 3, 1])


@jax.jit
def loss_and_gradient(logits, labels, seq_lengths, label_lengths, blank_id=0):
    options = {"seq_lengths": seq_lengths, "label_lengths": label_lengths, "blank_id": blank_id}
    loss, backward = jax.vjp(lambda x: transducer_loss(x, labels, **options), logits)
    return loss, backward(jnp.asarray(WEIGHTS[: len(loss)], loss.dtype))[0]


def by_enumeration(logits, labels, blank):
    """One row's loss and gradient. An alignment orders the labels and all blanks but the last."""
    weights = np.exp(np.float64(logits))
    probabilities = weights / weights.sum(-1, keepdims=True)
    total, gradient, moves = 0.0, np.zeros(logits.shape), len(logits) + len(labels)
    for emitting in itertools.combinations(range(moves - 1), len(labels)):
        t, u, probability, slope = 0, 0, 1.0, np.zeros(logits.shape)
        for move in range(moves):
            chosen = labels[u] if move in emitting else blank
            probability *= probabilities[t, u, chosen]
            slope[t, u] += probabilities[t, u]
            slope[t, u, chosen] -= 1
            t, u = (t, u + 1) if move in emitting else (t + 1, u)
        total, gradient = total + probability, gradient + probability * slope
    return -np.log(total), gradient / total


def expected(logits, blank=0):
    losses, gradient = np.zeros(len(logits)), np.zeros(logits.shape)
    for row, (frames, count) in enumerate(zip(*LENGTHS.values(), strict=True)):
        real = row, slice(frames), slice(count + 1)
        losses[row], gradient[real] = by_enumeration(logits[real], LABELS[row, :count], blank)
    return losses, gradient * WEIGHTS[:, None, None, None]


def with_bad_padding(logits):
    logits, labels = np.array(logits), LABELS.copy()
    for row, (frames, count) in enumerate(zip(*LENGTHS.values(), strict=True)):
        logits[row, frames:], logits[row, :, count + 1 :], labels[row, count:] = np.nan, np.inf, -7
    return logits, labels


@pytest.mark.parametrize("blank", [0, 7, 10])
def test_it_is_the_sum_over_all_alignments_whatever_the_padding_holds(blank):
    result = loss_and_gradient(*with_bad_padding(LOGITS), **LENGTHS, blank_id=blank)
    assert_close(result, expected(LOGITS, blank))


def test_the_values_of_a_public_implementation():
    """Recorded from `RNNTLossNumba` of warprnnt_numba 0.4.1, on a CPU."""
    logits = np.float32(3 * np.sin(np.arange(3 * 20 * 7 * 5) ** 2 % 101)).reshape(3, 20, 7, 5)
    labels = np.arange(18).reshape(3, 6) ** 2 % 7 % 4
    loss, gradient = loss_and_gradient(
        logits, labels, np.int32([20, 13, 2]), np.int32([6, 0, 5]), 4
    )
    gradient = np.asarray(gradient) / WEIGHTS[:3, None, None, None]
    assert_close(loss, np.array([49.828510, 40.944019, 10.857469]))
    assert_close(gradient[2, 1, 3], np.array([0.871520, -0.975251, 0.004986, 0.041780, 0.056965]))
    assert_close(abs(gradient).sum((1, 2, 3)), np.array([33.825733, 21.145918, 8.496337]))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_types_are_summed_in_float32(dtype):
    logits = LOGITS.astype(dtype)
    loss, gradient = loss_and_gradient(*with_bad_padding(logits), **LENGTHS)
    assert (loss.dtype, gradient.dtype) == (np.float32, dtype)
    assert_close(loss, expected(logits)[0])
    assert_close(gradient, expected(logits)[1], tolerance=float(jnp.finfo(dtype).eps))


def test_banned_classes_and_rows_with_no_alignment():
    logits = LOGITS.copy()
    logits[..., 9] = logits[0, 1, 1, 0] = logits[0, 0, 2, LABELS[0, 2]] = -np.inf
    losses, gradient = expected(logits)
    logits[3, ..., LABELS[3, 0]] = logits[5] = -np.inf
    gradient[[3, 5]] = 0
    counts = np.int32([3, 0, 3, 1, 2, 2])  # Row 4 now has labels, and still no frames.
    loss, ours = jax.device_get(loss_and_gradient(logits, LABELS, LENGTHS["seq_lengths"], counts))
    assert (loss[3:] == np.inf).all()
    assert_close((loss[:3], ours), (losses[:3], gradient))


def test_a_nan_or_a_traced_wrong_label_spoils_its_own_row():
    logits, labels = LOGITS.copy(), LABELS.copy()
    labels[0, 1], labels[2, 0], logits[3, 1, 1, 6] = 0, 11, np.nan
    loss, gradient = jax.device_get(loss_and_gradient(logits, labels, **LENGTHS))
    spoiled = [True, False, True, True, False, False]
    assert np.isnan(loss).tolist() == np.isnan(gradient).any((1, 2, 3)).tolist() == spoiled
    assert np.isnan(loss_and_gradient(LOGITS, LABELS, **LENGTHS, blank_id=11)[0]).all()


def test_a_long_row_keeps_its_digits():
    """Every alignment makes T + U choices, so with equal logits the loss counts the alignments."""
    frames, count = 1500, 100
    logits, labels = np.full((1, frames, count + 1, 2), 1e4, np.float32), np.ones((1, count), int)
    loss, gradient = jax.device_get(loss_and_gradient(logits, labels, None, None))
    log_alignments = np.log(np.arange(frames, frames + count) / np.arange(1, count + 1)).sum()
    assert_close(loss, np.array([(frames + count) * np.log(2) - log_alignments]))
    assert_close(gradient[..., 1].sum(dtype=np.float64), np.array((frames + count) / 2 - count))


def test_no_labels_no_frames_and_no_rows():
    only_blanks = -jax.nn.log_softmax(LOGITS[:2, :, 0])[..., 0].sum(1)
    assert_close(transducer_loss(LOGITS[:2, :, :1], [[], []]), only_blanks)
    assert transducer_loss(LOGITS[:1, :0, :1], [[]]).tolist() == [0]
    assert jax.eval_shape(transducer_loss, LOGITS[:0], LABELS[:0]).shape == (0,)


def test_forward_mode_and_second_derivatives_under_vmap():
    logits, labels = with_bad_padding(LOGITS)
    direction = normal(*LOGITS.shape, seed=1)

    def slopes(x):
        total = lambda x: transducer_loss(x, labels, **LENGTHS) @ WEIGHTS  # noqa: E731
        return jax.jvp(jax.value_and_grad(total), (x,), (direction,))[1]

    first, second = jax.device_get(jax.jit(jax.vmap(slopes))(logits[None]))
    above, below = (expected(LOGITS + np.float64(direction) * h)[1] for h in (1e-5, -1e-5))
    assert_close(first[0], (expected(LOGITS)[1] * direction).sum())
    assert_close(second[0], (above - below) / 2e-5)


def test_the_gradient_keeps_nothing_as_large_as_the_logits():
    logits = jax.ShapeDtypeStruct((6, 4, 4, 500), jnp.bfloat16)
    program = jax.make_jaxpr(lambda x: jax.vjp(lambda x: transducer_loss(x, LABELS), x)[1])(logits)
    assert (
        sum(aval.size >= logits.size for aval in program.out_avals) == 1
    )  # The logits themselves.


def test_it_exports_for_any_sizes():
    logits, labels = jax.export.symbolic_args_specs((LOGITS, LABELS), ("b, t, u + 1, _", "b, u"))
    exported = jax.export.export(jax.jit(transducer_loss))(logits, labels)
    losses = [by_enumeration(*row, 0)[0] for row in zip(LOGITS, LABELS, strict=True)]
    assert_close(exported.call(LOGITS, LABELS), np.array(losses))


@pytest.mark.parametrize(
    "labels, options, message",
    [
        ([[1, 0]], {}, "holds 0, which is `blank_id`.*pass `label_lengths`"),
        ([[1, 3]], {"blank_id": 3}, "holds 3, which is `blank_id`"),
        ([[4, -1]], {}, r"must lie in 0..3, the logits' classes, but holds \[4, -1\]"),
        ([[1, 2]], {"blank_id": -1}, r"`blank_id` is -1, but the logits have the classes 0..3"),
        ([[1, 2]], {"label_lengths": [3]}, r"`label_lengths` must lie in 0..2"),
        ([[1, 2]], {"seq_lengths": [6]}, r"`seq_lengths` must lie in 0..5"),
        ([[1, 2, 3]], {}, r"needs \[1, time, 4, classes\]"),
    ],
)
def test_what_is_known_to_be_wrong_is_refused_even_under_jit(labels, options, message):
    with pytest.raises(ValueError, match=message):
        jax.jit(lambda logits: transducer_loss(logits, labels, **options))(normal(1, 5, 3, 4))
