"""The loss of a transducer (Graves, 2012).

An alignment is a path through a lattice, whose node (t, u) has read t frames and emitted u labels.
From there a blank leads to (t + 1, u), and the next label to (t, u + 1). Shapes use T for the
frames and U for the labels.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_rnn._base.rows import split_rows_like
from jax_rnn._base.sharding import on_mesh_of, vary_like
from jax_rnn._base.types import ArrayOrList
from jax_rnn._checks.arrays import as_float_array, as_lengths
from jax_rnn.decoding._checks import as_integers
from jax_rnn.decoding._rows import pick
from jax_rnn.decoding._transducer_checks import as_blank, as_label_lengths, check_labels
from jax_rnn.decoding._transducer_softmax import log_probabilities_of


def transducer_loss(
    logits: ArrayLike,
    labels: ArrayOrList,
    *,
    seq_lengths: ArrayOrList | None = None,
    label_lengths: ArrayOrList | None = None,
    blank_id: ArrayLike = 0,
) -> Array:
    """The negative log-probability of each row's labels, summed over all their alignments.

    Args:
        logits: `[batch, time, labels + 1, classes]`: the joint network's scores for each frame,
            after each number of labels. They need not be normalized, and -inf bans a class.
        labels: `[batch, labels]`, none of which is the blank.
        seq_lengths: Real frames in each row, `[batch]`.
        label_lengths: Real labels in each row, `[batch]`, which may be 0. What the padding of
            either kind holds, NaN included, reaches no result and no gradient.
        blank_id: The class that moves on to the next frame.

    Returns:
        `[batch]`, in at least float32. A row with no possible alignment, such as labels without
        frames, has inf and a gradient of zero.

    Raises:
        ValueError: If a real label is the blank or no class. Where that is traced, and so cannot
            be known, the row's loss and gradient are NaN.

    Examples:
        One label has two alignments with two frames. Each makes three choices between two classes.

        >>> import jax.numpy as jnp
        >>> from jax_rnn import decoding
        >>> loss = decoding.transducer_loss(jnp.zeros((1, 2, 2, 2)), [[1]])
        >>> round(jnp.exp(-loss).item(), 3)
        0.25
    """
    scores = as_float_array("logits", logits)
    tokens = as_integers("labels", labels, "batch", "labels")
    rows, width = tokens.shape
    if scores.ndim != 4 or (scores.shape[0], scores.shape[2]) != (rows, width + 1):
        raise ValueError(
            f"`logits` has shape {scores.shape}, but `labels` of shape {tokens.shape} needs "
            f"[{rows}, time, {width + 1}, classes]: a place before each label, and one after the "
            "last."
        )
    frames = as_lengths(seq_lengths, (rows,), scores.shape[1])
    counts = as_label_lengths(label_lengths, rows, width)
    blank = as_blank(blank_id, scores.shape[3])
    check_labels(tokens, counts, blank_id, scores.shape[3])
    with on_mesh_of((scores, tokens, frames, counts)):
        return _loss(scores, tokens, frames, counts, blank)


@jax.jit
def _loss(
    logits: Array, labels: Array, frames: Array | None, counts: Array | None, blank: Array
) -> Array:
    logits = split_rows_like(logits, logits, labels, frames, counts, gather_rest=True)
    rows, time, places, classes = logits.shape
    # One more label, which is never real, gives the last place an entry too.
    labels = jnp.pad(labels.astype(jnp.int32), ((0, 0), (0, 1)))
    by_row = labels, _clipped(frames, rows, time), _clipped(counts, rows, places - 1)
    labels, frames, counts = split_rows_like(by_row, logits, gather_rest=True)
    place = jnp.arange(places, dtype=jnp.int32)[None]
    has_label = place < counts[:, None]
    has_frame = jnp.arange(time, dtype=jnp.int32)[None] < frames[:, None]
    real = has_frame[:, :, None] & (place <= counts[:, None])[:, None]

    def is_class(ids: Array) -> Array:
        return (ids >= 0) & (ids < classes)

    is_right = (~has_label | (is_class(labels) & (labels != blank))).all(1) & is_class(blank)
    of_blank, of_label = log_probabilities_of(
        logits,
        jnp.zeros_like(real, jnp.int32) + jnp.clip(blank, 0, classes - 1),
        jnp.zeros_like(real, jnp.int32) + jnp.clip(labels, 0, classes - 1)[:, None],
        real,
    )
    of_blank = jnp.where(real, of_blank, -jnp.inf)
    of_label = jnp.where(real & has_label[:, None], of_label, -jnp.inf)
    total = _sum_over_paths(of_blank, of_label, frames, counts)
    # A product, unlike a select, makes the gradient NaN too.
    return (0 - total) * jnp.where(is_right, 1.0, jnp.nan)


def _clipped(lengths: Array | None, rows: int, most: int) -> Array:
    if lengths is None:
        return jnp.full((rows,), most, jnp.int32)
    return jnp.clip(lengths.astype(jnp.int32), 0, most)


def _sum_over_paths(of_blank: Array, of_label: Array, frames: Array, counts: Array) -> Array:
    """Each row's log-probability. A diagonal, of equal t + u, needs only the one before."""
    blanks, labels = _by_diagonal(of_blank), _by_diagonal(of_label)
    place = jnp.arange(of_blank.shape[2], dtype=jnp.int32)[None]
    diagonal = jnp.arange(blanks.shape[0], dtype=jnp.int32)[:, None]
    is_last = place == counts[:, None]
    # A row that has ended waits at its last place, for free, until all have.
    has_ended = diagonal >= (frames + counts)[None]
    blanks = jnp.where(has_ended[..., None] & is_last[None], 0, blanks)

    def advance(reached: Array, edges: tuple[Array, Array]) -> tuple[Array, Array]:
        emitted = jnp.pad((reached + edges[1])[:, :-1], ((0, 0), (1, 0)), constant_values=-jnp.inf)
        reached = _log_add(reached + edges[0], emitted)
        # With the likeliest node at 0, a long sequence loses no digits.
        shift = _finite_or_zero(lax.stop_gradient(reached.max(1)))
        return reached - shift[:, None], shift

    start = jnp.where(place == 0, jnp.zeros_like(is_last, blanks.dtype), -jnp.inf)
    reached, shifts = lax.scan(
        jax.checkpoint(advance, prevent_cse=False),
        vary_like(start, blanks, labels),
        (blanks, labels),
    )
    total = pick(reached, counts) + shifts.sum(0)
    return jnp.where(total == -jnp.inf, -jnp.inf, total)


def _by_diagonal(edges: Array) -> Array:
    """From `[batch, T, U + 1]` to `[T + U, batch, U + 1]`, with -inf off the lattice."""
    rows, time, places = edges.shape
    padded = jnp.pad(edges.swapaxes(1, 2), ((0, 0), (0, 0), (0, places)), constant_values=-jnp.inf)
    # Read in lines that are one entry shorter, line u starts u entries later.
    diagonals = time + places - 1
    flat = padded.reshape(rows, places * (diagonals + 1))[:, : places * diagonals]
    return flat.reshape(rows, places, diagonals).transpose(2, 0, 1)


def _finite_or_zero(largest: Array) -> Array:
    return jnp.where(largest == -jnp.inf, 0, largest)


def _log_add(a: Array, b: Array) -> Array:
    """`logaddexp`, whose derivatives are zero where both are -inf, and otherwise sum to 1."""
    largest = lax.stop_gradient(jnp.maximum(a, b))
    shift = _finite_or_zero(largest)
    total = jnp.exp(a - shift) + jnp.exp(b - shift)
    return largest + jnp.log(jnp.where(largest == -jnp.inf, 1, total))
