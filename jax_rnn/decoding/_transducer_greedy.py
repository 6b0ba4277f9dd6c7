"""Greedy decoding of a transducer, whole or in the chunks of a stream.

Each round runs the prediction network once, and then lets every row pass over blanks until it has
a label. So that network, the costly one, runs once a label and not once a frame.
"""

import functools
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_rnn._base.export_names import serializable
from jax_rnn._base.rows import at_least_float32, laid_out_like, split_rows_like
from jax_rnn._base.sharding import vary_like, zeros_for
from jax_rnn._base.tracing import call_cached
from jax_rnn._base.types import ArrayOrList, PyTree
from jax_rnn._base.watch import call_watched
from jax_rnn._checks.arrays import as_lengths
from jax_rnn._checks.scalars import as_size
from jax_rnn._checks.trees import as_arrays, as_next_carry, as_pair, check_batch_axes
from jax_rnn.decoding._checks import State, as_integers, as_sequences, check_function
from jax_rnn.decoding._rows import log_probabilities, pick, select_rows
from jax_rnn.decoding._transducer_checks import as_blank

Predict: TypeAlias = Callable[[State, Array], tuple[State, PyTree]]
Joint: TypeAlias = Callable[[PyTree, PyTree], Array]

_NO_FRAME = -1


@serializable("jax_rnn.decoding.TransducerResult")
class TransducerResult(NamedTuple, Generic[State]):
    """One label sequence a row, and what the next chunk of a stream starts from.

    Attributes:
        tokens: `[batch, max_tokens]` labels, padded with `blank_id`.
        lengths: `[batch]`, the number of labels. A row stops when that reaches `max_tokens`.
        frames: `[batch, max_tokens]`, the frame of this call that gave each label, padded with -1.
        token: `[batch]`, the last label, or the `token` that was given if there was none.
        state: The prediction network's state before it reads `token`.
        log_probs: `[batch]`, that of the labels and blanks that were chosen, in at least float32.
            A row whose logits hold a NaN, or ban every class, stops there with NaN or -inf.
    """

    tokens: Array
    lengths: Array
    frames: Array
    token: Array
    state: State
    log_probs: Array


def transducer_greedy(
    encoded: PyTree,
    predict: Predict[State],
    joint: Joint,
    state: State,
    *,
    max_tokens: int,
    token: ArrayOrList | None = None,
    seq_lengths: ArrayOrList | None = None,
    blank_id: ArrayLike = 0,
    max_per_frame: int = 10,
) -> TransducerResult[State]:
    """Takes the likeliest class again and again: a label is emitted, and a blank ends the frame.

    Args:
        encoded: The encoder's outputs, `[batch, time, ...]`, or a pytree of such.
        predict: `predict(state, token) -> (state, features)`, with `[batch]` tokens.
        joint: `joint(frame, features) -> logits`, which are `[batch, classes]`.
        state: The prediction network's state: any pytree with the batch first in each leaf.
        max_tokens: The most labels in a row. Static under `jit`.
        token: `[batch]`, the last label emitted so far. The blank by default.
        seq_lengths: Real frames in each row, `[batch]`. What the others hold reaches nothing.
        blank_id: The class that moves on to the next frame.
        max_per_frame: After this many labels, a frame ends without a blank. Static under `jit`.

    Returns:
        Each row's labels. To go on with the next chunk of a stream, pass its `token` and `state`.

    Examples:
        Here each frame names a class, and the model emits it unless it has just done so.

        >>> import jax
        >>> from jax_rnn import decoding
        >>> def predict(state, token):
        ...     return state, token
        >>> def joint(frame, last):
        ...     return jax.nn.one_hot(frame * (frame != last), 4)
        >>> encoded = jax.numpy.array([[2, 2, 0, 3, 1]])
        >>> result = decoding.transducer_greedy(encoded, predict, joint, (), max_tokens=4)
        >>> result.tokens.tolist(), result.frames.tolist()
        ([[2, 3, 1, 0]], [[0, 3, 4, -1]])
    """
    encoded, rows, time = as_sequences("encoded", encoded)
    check_function("predict", predict, "(state, token) -> (state, features)")
    check_function("joint", joint, "(frame, features) -> logits")
    state = as_arrays("state", state)
    check_batch_axes("state", state, (rows,), "Broadcast it, or let `predict` close over it.")
    if token is None:
        last = jnp.full((rows,), as_integers("blank_id", blank_id), jnp.int32)
    else:
        last = jnp.asarray(as_integers("token", token, "batch"), jnp.int32)
    if last.shape != (rows,):
        raise ValueError(f"`token` has shape {last.shape}, but `encoded` has {rows} rows.")
    lengths = as_lengths(seq_lengths, (rows,), time)
    ends = (
        jnp.full((rows,), time, jnp.int32) if lengths is None else jnp.asarray(lengths, jnp.int32)
    )
    limits = as_size("max_tokens", max_tokens), as_size("max_per_frame", max_per_frame)
    decode = functools.partial(_decode, predict, joint, blank_id, *limits)
    return call_cached(decode, encoded, jnp.minimum(ends, time), state, last)


class _Cursor(NamedTuple):
    """Where each row is. All are `[batch]`."""

    frame: Array
    emitted: Array  # How many labels this frame has given.
    label: Array  # The one that this round has found, or else the blank.
    log_probs: Array


def _decode(
    predict: Predict[State],
    joint: Joint,
    blank_id: ArrayLike,
    max_tokens: int,
    max_per_frame: int,
    *arrays: PyTree,
) -> TransducerResult[State]:
    encoded, ends, state, token = split_rows_like(arrays, arrays)
    logits_type = jax.eval_shape(
        lambda: _call_joint(joint, encoded, ends, _call_predict(predict, state, token)[1])
    )
    classes = logits_type.shape[1]
    blank = as_blank(blank_id, classes)

    def is_live(cursor: _Cursor) -> Array:
        return (cursor.frame < ends) & (cursor.log_probs > -jnp.inf)

    def is_searching(cursor: _Cursor) -> Array:
        return is_live(cursor) & (cursor.label == blank)

    def read_frame(features: PyTree, cursor: _Cursor) -> _Cursor:
        log_probs = log_probabilities(_call_joint(joint, encoded, cursor.frame, features))
        best = lax.argmax(log_probs, 1, jnp.int32)  # It finds a NaN, which then stops its row.
        searching, added = is_searching(cursor), pick(log_probs, best)
        moves = searching & (best == blank)
        return _Cursor(
            frame=cursor.frame + moves.astype(jnp.int32),
            emitted=jnp.where(moves, 0, cursor.emitted),
            label=jnp.where(searching & (added > -jnp.inf), best, cursor.label),
            log_probs=cursor.log_probs + jnp.where(searching, added, 0),
        )

    def unfinished(loop: tuple[Array, _Cursor, TransducerResult]) -> Array:
        count, cursor, _ = loop
        return (count < max_tokens) & is_live(cursor).any()

    def next_label(loop: tuple[Array, _Cursor, TransducerResult]) -> PyTree:
        count, cursor, result = loop
        state, features = _call_predict(predict, result.state, result.token)
        cursor = lax.while_loop(
            lambda cursor: is_searching(cursor).any(),
            functools.partial(read_frame, features),
            cursor,
        )
        found = cursor.label != blank
        frame = jnp.where(found, cursor.frame, _NO_FRAME)
        result = TransducerResult(
            tokens=lax.dynamic_update_index_in_dim(result.tokens, cursor.label, count, 1),
            lengths=result.lengths + found.astype(jnp.int32),
            frames=lax.dynamic_update_index_in_dim(result.frames, frame, count, 1),
            token=jnp.where(found, cursor.label, result.token),
            state=select_rows(found, state, result.state),
            log_probs=cursor.log_probs,
        )
        emitted = cursor.emitted + found.astype(jnp.int32)
        is_full = emitted >= max_per_frame
        cursor = cursor._replace(
            frame=cursor.frame + is_full.astype(jnp.int32),
            emitted=jnp.where(is_full, 0, emitted),
            label=jnp.zeros_like(cursor.label) + blank,
        )
        return count + 1, cursor, result

    zeros, table = jnp.zeros_like(ends), zeros_for(ends[:, None], max_tokens, jnp.int32)
    certain = jnp.zeros_like(ends, at_least_float32(logits_type.dtype))
    log_probs = jnp.where((blank >= 0) & (blank < classes), certain, jnp.nan)  # If it is traced.
    empty = TransducerResult(table + blank, zeros, table + _NO_FRAME, token, state, log_probs)
    loop = jnp.int32(0), _Cursor(zeros, zeros, zeros + blank, log_probs), empty
    return lax.while_loop(unfinished, next_label, vary_like(loop, loop, ends, logits_type))[2]


def _call_predict(predict: Predict[State], state: State, token: Array) -> tuple[State, PyTree]:
    new, features = as_pair(call_watched(predict, state, token), function="predict", name="state")
    new = as_next_carry(new, state, function="predict", name="state")
    return laid_out_like(new, state), features


def _call_joint(joint: Joint, encoded: PyTree, frames: Array, features: PyTree) -> Array:
    """The logits at one frame of each row."""
    frame = jax.tree.map(functools.partial(_take_frames, frames), encoded)
    logits, rows = call_watched(joint, frame, features), frames.shape[0]
    shape: tuple[int, ...] = getattr(logits, "shape", ())
    if len(shape) != 2 or shape[0] != rows or not jnp.issubdtype(logits.dtype, jnp.floating):
        came = f"{logits.dtype} of shape {shape}" if shape else type(logits).__name__
        raise ValueError(
            f"`joint` must return float logits of shape [{rows}, classes], but gave {came}."
        )
    return split_rows_like(jnp.asarray(logits), frames, gather_rest=True)


def _take_frames(frames: Array, sequences: Array) -> Array:
    if sequences.shape[1] == 0:  # No row is live, but the loop is still traced.
        return sequences.sum(1, dtype=sequences.dtype)
    places = jnp.expand_dims(frames, range(1, sequences.ndim))
    return jnp.take_along_axis(sequences, places, 1, mode="clip")[:, 0]
