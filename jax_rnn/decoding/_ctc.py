"""Decoders for models trained with connectionist temporal classification (Graves et al., 2006).

An alignment has one class for each frame. Merging its repeats, then dropping its blanks, gives its
labels. Shapes use T for the frames and K for the beams.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_rnn._base.export_names import serializable
from jax_rnn._base.rows import split_rows_like
from jax_rnn._base.sharding import vary_like
from jax_rnn._base.types import ArrayOrList
from jax_rnn._checks.arrays import as_float_array, as_lengths
from jax_rnn._checks.scalars import as_size
from jax_rnn.decoding._checks import as_integers, is_concrete
from jax_rnn.decoding._rows import log_probabilities

_NO_LABEL = -1


@serializable("jax_rnn.decoding.CTCResult")
class CTCResult(NamedTuple):
    """Label sequences: one a row from `ctc_greedy`, and several from `ctc_beam_search`.

    Attributes:
        tokens: `[batch, time]` or `[batch, beams, time]` labels, padded with `blank_id`.
        lengths: `[batch]` or `[batch, beams]`, the number of labels.
        log_probs: Of the same shape, in at least float32. NaN if a real frame's logits hold one.
    """

    tokens: Array
    lengths: Array
    log_probs: Array


def ctc_greedy(
    logits: ArrayLike, *, seq_lengths: ArrayOrList | None = None, blank_id: ArrayLike = 0
) -> CTCResult:
    """Takes each frame's likeliest class, merges the repeats and drops the blanks.

    Args:
        logits: `[batch, time, classes]`, as for `optax.ctc_loss`. They need not be normalized.
        seq_lengths: Real frames in each row, `[batch]`. What the others hold reaches nothing.
        blank_id: The class that stands for no label.

    Returns:
        Each row's labels. `log_probs` is that of the one alignment that was read.

    Examples:
        >>> import jax
        >>> from jax_rnn import decoding
        >>> logits = 5 * jax.nn.one_hot([[2, 2, 0, 2, 1, 1]], 3)
        >>> result = decoding.ctc_greedy(logits)
        >>> result.tokens.tolist(), result.lengths.tolist()
        ([[2, 2, 1, 0, 0, 0]], [3])
    """
    return _greedy(*_checked(logits, seq_lengths, blank_id))


def ctc_beam_search(
    logits: ArrayLike,
    *,
    beam_size: int,
    seq_lengths: ArrayOrList | None = None,
    blank_id: ArrayLike = 0,
) -> CTCResult:
    """Finds the likeliest label sequences, keeping the best `beam_size` prefixes at each frame.

    Args:
        logits: As in `ctc_greedy`.
        beam_size: Prefixes kept for each row. Static under `jit`.
        seq_lengths: As in `ctc_greedy`.
        blank_id: As in `ctc_greedy`.

    Returns:
        Each row's distinct label sequences, best first. Unused beams are empty, and have -inf.
        `log_probs` sums over a sequence's alignments. It is `-optax.ctc_loss` if all of the
        sequence's prefixes stayed in the beam, and otherwise lacks those that were dropped.

    Examples:
        The likeliest alignment is two blanks, but three others all spell the label 1.

        >>> import jax.numpy as jnp
        >>> from jax_rnn import decoding
        >>> logits = jnp.log(jnp.array([[[0.6, 0.4], [0.6, 0.4]]]))
        >>> result = decoding.ctc_beam_search(logits, beam_size=2)
        >>> result.tokens.tolist(), result.lengths.tolist()
        ([[[1, 0], [0, 0]]], [[1, 0]])
        >>> [round(p, 2) for p in jnp.exp(result.log_probs[0]).tolist()]
        [0.64, 0.36]
    """
    beams = as_size("beam_size", beam_size)
    return _beam_search(*_checked(logits, seq_lengths, blank_id), beams=beams)


def _checked(
    logits: ArrayLike, seq_lengths: ArrayOrList | None, blank_id: ArrayLike
) -> tuple[Array, Array | None, Array]:
    scores = as_float_array("logits", logits)
    if scores.ndim != 3:
        raise ValueError(
            f"`logits` has shape {scores.shape}, but must be [batch, time, classes]. Give one "
            "sequence a batch axis with `logits[None]`."
        )
    batch, frames, classes = scores.shape
    blank = as_integers("blank_id", blank_id)
    if is_concrete(blank) and not 0 <= int(blank) < classes:
        raise ValueError(
            f"`blank_id` is {int(blank)}, but `logits` has the classes 0..{classes - 1}."
        )
    return scores, as_lengths(seq_lengths, (batch,), frames), jnp.asarray(blank, jnp.int32)


def _frames(logits: Array, lengths: Array | None, blank: Array) -> tuple[Array, Array]:
    """Returns each frame's log-probabilities, and which rows hold a NaN.

    Padding and frames with a NaN become certain blanks, which add no label and cost nothing.
    """
    logits = split_rows_like(logits, logits, lengths, gather_rest=True)
    skipped = broken = jnp.isnan(logits).any(-1)
    if lengths is not None:
        lengths = split_rows_like(lengths.astype(jnp.int32), logits)
        padding = jnp.arange(logits.shape[1], dtype=jnp.int32)[None] >= lengths[:, None]
        skipped, broken = broken | padding, broken & ~padding
    is_blank = jnp.arange(logits.shape[2], dtype=jnp.int32) == blank
    only_blank = jnp.where(is_blank, 0, -jnp.inf).astype(logits.dtype)[None, None]
    return log_probabilities(jnp.where(skipped[..., None], only_blank, logits)), broken.any(1)


@jax.jit
def _greedy(logits: Array, lengths: Array | None, blank: Array) -> CTCResult:
    log_probs, broken = _frames(logits, lengths, blank)
    best = log_probs.max(-1)
    classes = jnp.where(best == -jnp.inf, blank, lax.argmax(log_probs, 2, jnp.int32))
    before = lax.pad(classes, blank, [(0, 0, 0), (1, -1, 0)])
    dropped = (classes == blank) | (classes == before)
    # A stable sort moves the labels to the front, in their order.
    tokens = lax.sort((dropped, jnp.where(dropped, blank, classes)), is_stable=True)[1]
    counts = (~dropped).sum(1, dtype=jnp.int32)
    return CTCResult(tokens, counts, jnp.where(broken, jnp.nan, best.sum(1)))


class _Prefixes(NamedTuple):
    """One row's K distinct label sequences. An unused one has no probability."""

    labels: Array  # [K, T + 1], padded with _NO_LABEL.
    lengths: Array
    last: Array
    in_blank: Array  # The log-probability of the alignments that end in a blank.
    in_label: Array  # That of the others.
    shared: Array  # [K, K], how many first labels two have in common, to spare comparing them.


@functools.partial(jax.jit, static_argnames="beams")
def _beam_search(logits: Array, lengths: Array | None, blank: Array, *, beams: int) -> CTCResult:
    log_probs, broken = _frames(logits, lengths, blank)
    batch, frames, classes = log_probs.shape
    # Each of a frame's K + 1 likeliest labels, unless it repeats the last, leads from a prefix to a
    # better sequence than any other label does. So the others cannot enter the beam.
    is_blank = (jnp.arange(classes, dtype=jnp.int32) == blank)[None, None]
    likeliest = lax.top_k(jnp.where(is_blank, -jnp.inf, log_probs), min(beams + 1, classes))

    never = jnp.full((batch, beams), -jnp.inf, log_probs.dtype)
    start = _Prefixes(
        labels=jnp.full((batch, beams, frames + 1), _NO_LABEL, jnp.int32),
        lengths=jnp.zeros((batch, beams), jnp.int32),
        last=jnp.full((batch, beams), _NO_LABEL, jnp.int32),
        in_blank=never.at[:, 0].set(0),
        in_label=never,
        shared=jnp.zeros((batch, beams, beams), jnp.int32),
    )
    advance = jax.vmap(_advance, (0, None, 0, 0, 0))
    beam, _ = lax.scan(
        lambda beam, frame: (advance(beam, blank, *frame), None),
        vary_like(split_rows_like(start, log_probs), log_probs),
        [array.swapaxes(0, 1) for array in (log_probs, *likeliest)],
    )
    totals = jnp.logaddexp(beam.in_blank, beam.in_label)
    used, labels = totals > -jnp.inf, beam.labels[..., :frames]
    return CTCResult(
        tokens=jnp.where(used[..., None] & (labels != _NO_LABEL), labels, blank),
        lengths=jnp.where(used, beam.lengths, 0),
        log_probs=jnp.where(used & broken[:, None], jnp.nan, totals),
    )


def _advance(
    beam: _Prefixes, blank: Array, frame: Array, top_log_probs: Array, top_labels: Array
) -> _Prefixes:
    """Reads one frame of one row. Each prefix stays as it is, or grows by one of `top_labels`."""
    totals = jnp.logaddexp(beam.in_blank, beam.in_label)

    def ready_for(labels: Array) -> Array:
        """`[K, labels]`. A prefix can take its last label again only after a blank."""
        repeats = beam.last[:, None] == labels[None]
        return jnp.where(repeats, beam.in_blank[:, None], totals[:, None])

    # Prefix j is prefix i and one more label. What grows from i into j is added to j.
    lengths = beam.lengths[:, None]
    is_parent = (beam.shared == lengths) & (lengths + 1 == lengths.T) & (totals > -jnp.inf)[None]
    inherited = jnp.where(is_parent, ready_for(beam.last), -jnp.inf).max(0)
    in_label = jnp.logaddexp(beam.in_label, inherited) + frame[beam.last]
    in_blank = totals + frame[blank]
    is_last = beam.last[:, None] == top_labels[None]
    in_beam = is_parent.astype(jnp.float32) @ is_last.astype(jnp.float32) > 0
    grown = jnp.where(in_beam, -jnp.inf, ready_for(top_labels) + top_log_probs[None])

    options = jnp.concatenate([jnp.logaddexp(in_blank, in_label)[:, None], grown], 1)
    best, choices = lax.top_k(options.reshape(-1), len(totals))
    sources, columns = jnp.divmod(choices, options.shape[1])
    grows = columns > 0
    last = jnp.where(grows, top_labels[columns - 1], beam.last[sources])
    lengths = beam.lengths[sources]
    places = jnp.arange(beam.labels.shape[1], dtype=jnp.int32)[None]
    is_new = grows[:, None] & (places == lengths[:, None])
    labels = jnp.where(is_new, last[:, None], beam.labels[sources])
    # Two prefixes can have gained only one label in common: the one after those they shared.
    shared = beam.shared[sources][:, sources]
    following = jnp.take_along_axis(labels, shared, 1)
    return _Prefixes(
        labels=labels,
        lengths=lengths + grows.astype(jnp.int32),
        last=last,
        in_blank=jnp.where(grows, -jnp.inf, in_blank[sources]),
        in_label=jnp.where(grows, best, in_label[sources]),
        shared=shared + ((following == following.T) & (following != _NO_LABEL)).astype(jnp.int32),
    )
