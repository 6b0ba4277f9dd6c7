"""Checks of a transducer's blank and labels. What is traced cannot be refused here."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_rnn.decoding._checks import as_integers, is_concrete


def as_blank(blank_id: object, classes: int) -> Array:
    """Returns the blank's class."""
    blank = as_integers("blank_id", blank_id)
    if _can_compare(classes, blank) and not 0 <= int(blank) < classes:
        raise ValueError(
            f"`blank_id` is {int(blank)}, but the logits have the classes 0..{classes - 1}."
        )
    return jnp.asarray(blank, jnp.int32)


def as_label_lengths(label_lengths: object, rows: int, width: int) -> Array | np.ndarray | None:
    """Returns the number of real labels in each row, or None."""
    if label_lengths is None:
        return None
    lengths = as_integers("label_lengths", label_lengths, "batch")
    if lengths.shape != (rows,):
        raise ValueError(
            f"`label_lengths` has shape {lengths.shape}, but `labels` has {rows} rows."
        )
    if _can_compare(width, lengths):
        values = np.asarray(lengths)
        if (wrong := values[(values < 0) | (values > width)]).size:
            raise ValueError(
                f"`label_lengths` must lie in 0..{width}, the width of `labels`, but holds "
                f"{wrong[:8].tolist()}."
            )
    return lengths


def check_labels(
    labels: Array | np.ndarray, lengths: Array | np.ndarray | None, blank_id: object, classes: int
) -> None:
    """Raises if a real label is the blank, or no class at all."""
    if not _can_compare(classes, labels, lengths):
        return
    values = np.asarray(labels)
    if lengths is not None:
        values = values[np.arange(values.shape[1]) < np.asarray(lengths)[:, None]]
    if (wrong := values[(values < 0) | (values >= classes)]).size:
        raise ValueError(
            f"`labels` must lie in 0..{classes - 1}, the logits' classes, but holds "
            f"{wrong[:8].tolist()}. If those are padding, pass `label_lengths`."
        )
    if is_concrete(blank_id) and (values == np.asarray(blank_id)).any():
        raise ValueError(
            f"`labels` holds {blank_id}, which is `blank_id`, and the blank is never a label. If "
            "it is padding, pass `label_lengths`; otherwise give the blank a class of its own."
        )


def _can_compare(size: int, *arrays: object) -> bool:
    return not jax.export.is_symbolic_dim(size) and all(map(is_concrete, arrays))
