"""The containers of parameters and carries. Stored pickles name this file."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax

from jax_rnn._base.export_names import serializable
from jax_rnn._base.types import PyTree

Initializer: TypeAlias = Callable[..., jax.Array]


@serializable("jax_rnn.CellParams")
class CellParams(NamedTuple):
    """One cell's parameters, with None for what its spec lacks.

    G gates of H units are stacked on the rows: i, f, g, o for an LSTM, and r, z, n for a GRU.

    Attributes:
        w_ih: Input weights, `[G*H, in]`.
        w_hh: Recurrent weights, `[G*H, out]`, where `out` is the projection's size or H.
        b_ih: Input bias, `[G*H]`.
        b_hh: Recurrent bias, `[G*H]`.
        w_hr: Projection, `[out, H]`.
        peephole: Weights of the cell state in the gates i, f and o, `[3, H]`.
    """

    w_ih: jax.Array
    w_hh: jax.Array
    b_ih: jax.Array | None = None
    b_hh: jax.Array | None = None
    w_hr: jax.Array | None = None
    peephole: jax.Array | None = None


@serializable("jax_rnn.LSTMCarry")
class LSTMCarry(NamedTuple):
    """An LSTM cell's state, in Flax's order.

    Attributes:
        c: The cell state, `[*batch, hidden_size]`.
        h: The last output, `[*batch, proj_size or hidden_size]`.
    """

    c: jax.Array
    h: jax.Array


Params: TypeAlias = tuple[CellParams, ...]  # Of an LSTM, GRU or Elman stack.
StackParams: TypeAlias = tuple[PyTree, ...]  # Of any stack: one entry a cell.
Carry: TypeAlias = tuple[PyTree, ...]  # One entry a cell, such as an LSTMCarry or a bare `h`.
