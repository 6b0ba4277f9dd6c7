"""The cells that cuDNN has, and all that differs between them."""

import enum
from typing import NamedTuple

from jax_rnn._spec import ElmanSpec, GRUSpec, LSTMSpec, Spec


class Mode(enum.IntEnum):
    """The values of `cudnnRNNMode_t`."""

    RELU = 0
    TANH = 1
    LSTM = 2
    GRU = 3


class Cell(NamedTuple):
    """One kind of cell. The limits on units are those that PyTorch arrived at by measurement."""

    mode: Mode
    saved_per_unit: int  # Elements of the reserve, for each step of a row.
    small_h_units: tuple[int, int]  # The most for PERSIST_STATIC_SMALL_H: forward, and backward.
    static_units: tuple[int, int]  # The most for PERSIST_STATIC: below 96 rows, and from there on.


# By exact type and `nonlinearity`, since a subclass may compute something else.
_CELLS: dict[tuple[type, str | None], Cell] = {
    (LSTMSpec, None): Cell(Mode.LSTM, 5, (192, 128), (1024, 1024)),
    (GRUSpec, None): Cell(Mode.GRU, 6, (192, 128), (0, 0)),
    (ElmanSpec, "tanh"): Cell(Mode.TANH, 1, (384, 256), (1024, 768)),
    (ElmanSpec, "relu"): Cell(Mode.RELU, 1, (384, 256), (1024, 768)),
}


def _key(spec: Spec) -> tuple[type, str | None]:
    return type(spec), getattr(spec, "nonlinearity", None)


def cell_of(spec: Spec) -> Cell:
    """The cell of a spec that is not `inexpressible`."""
    return _CELLS[_key(spec)]


def inexpressible(spec: Spec) -> str | None:
    """Why cuDNN cannot compute this stack, or None."""
    if _key(spec) not in _CELLS:
        return f"cuDNN has no cell for `{type(spec).__name__}`"
    for option in ("gate_fn", "activation_fn", "peephole", "proj_clip"):
        if getattr(spec, option, None):
            return f"cuDNN has no `{option}`"
    # cuDNN is reported to clip the state as it reads it: the initial one, and not the final one.
    if getattr(spec, "cell_clip", None):
        return "cuDNN's clip is not `cell_clip`, which clips each new state"
    if not getattr(spec, "reset_after", True):
        return "cuDNN's GRU has only `reset_after=True`"
    if (getattr(spec, "proj_size", None) or 0) >= spec.hidden_size:
        return "cuDNN needs a `proj_size` below `hidden_size`"
    return None
