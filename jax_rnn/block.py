"""TensorFlow's block LSTM and GRU ops, with its weight layouts and all of its outputs.

They are for porting code and for looking at gates. `jax_rnn.rnn` is the fast way to train.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_rnn._api.unroll import unroll
from jax_rnn._base.export_names import serializable
from jax_rnn._base.rows import at_least_float32
from jax_rnn._base.sharding import zeros_for
from jax_rnn._base.types import Shape, StepFn
from jax_rnn._checks.arrays import as_array, as_float_array
from jax_rnn._checks.scalars import as_flag, as_number
from jax_rnn._params import CellParams
from jax_rnn._spec import GRUSpec, LSTMSpec
from jax_rnn.cells import gru_gates, lstm_gates

__all__ = ["GRUBlockOutputs", "LSTMBlockOutputs", "block_lstm", "gru_block_cell", "lstm_block_cell"]


@serializable("jax_rnn.block.LSTMBlockOutputs")
class LSTMBlockOutputs(NamedTuple):
    """All that the block LSTM computes, each `[batch, H]` or `[time, batch, H]`.

    Attributes:
        i: The input gate.
        cs: The cell state, after clipping.
        f: The forget gate.
        o: The output gate.
        ci: The cell's input, after its tanh.
        co: `tanh(cs)`.
        h: The output, `co * o`.
    """

    i: Array
    cs: Array
    f: Array
    o: Array
    ci: Array
    co: Array
    h: Array


@serializable("jax_rnn.block.GRUBlockOutputs")
class GRUBlockOutputs(NamedTuple):
    """All that the block GRU computes, each `[batch, H]`.

    Attributes:
        r: The reset gate.
        u: The update gate, which weights the old state.
        c: The candidate.
        h: The new state.
    """

    r: Array
    u: Array
    c: Array
    h: Array


def lstm_block_cell(
    x: ArrayLike,
    cs_prev: ArrayLike,
    h_prev: ArrayLike,
    w: ArrayLike,
    b: ArrayLike,
    wci: ArrayLike | None = None,
    wcf: ArrayLike | None = None,
    wco: ArrayLike | None = None,
    *,
    forget_bias: float = 1.0,
    cell_clip: float | None = 3.0,
    use_peephole: bool = False,
) -> LSTMBlockOutputs:
    """Runs one LSTM step. Every output is differentiable, with a slope of 0 where the clip bites.

    Args:
        x: `[batch, input]`.
        cs_prev: The previous cell state, `[batch, H]`.
        h_prev: The previous output, `[batch, H]`.
        w: `[input + H, 4H]`, with its columns in the order i, ci, f, o.
        b: `[4H]`, in the same order.
        wci: The input gate's peephole, `[H]`. The three are ignored without `use_peephole`.
        wcf: The forget gate's peephole, `[H]`.
        wco: The output gate's peephole, `[H]`.
        forget_bias: A constant added to the forget gate's input.
        cell_clip: Clips the cell state to this magnitude. None, 0 or less turns that off.
        use_peephole: Whether the gates see the cell state.

    Returns:
        `(i, cs, f, o, ci, co, h)`, in the promoted type of the arrays.

    Examples:
        With zero weights and no `forget_bias`, the forget gate keeps half of the cell state.

        >>> import jax.numpy as jnp
        >>> from jax_rnn.block import lstm_block_cell
        >>> x, state = jnp.ones((1, 3)), jnp.ones((1, 2))
        >>> w, b = jnp.zeros((3 + 2, 4 * 2)), jnp.zeros(4 * 2)
        >>> lstm_block_cell(x, state, state, w, b, forget_bias=0.0).cs.tolist()
        [[0.5, 0.5]]
    """
    x = _as_inputs(x, "batch", "input")
    state = {"cs_prev": as_array("cs_prev", cs_prev), "h_prev": as_array("h_prev", h_prev)}
    cell, carry = _lstm(x, state, w, b, (wci, wcf, wco), forget_bias, cell_clip, use_peephole)
    return cell(carry, x)[1]


def block_lstm(
    seq_len_max: ArrayLike,
    x: ArrayLike,
    w: ArrayLike,
    b: ArrayLike,
    cs_prev: ArrayLike | None = None,
    h_prev: ArrayLike | None = None,
    wci: ArrayLike | None = None,
    wcf: ArrayLike | None = None,
    wco: ArrayLike | None = None,
    *,
    forget_bias: float = 1.0,
    cell_clip: float | None = 3.0,
    use_peephole: bool = False,
) -> LSTMBlockOutputs:
    """Runs `lstm_block_cell` over the first `seq_len_max` steps of a time-major batch.

    The arguments not listed here are those of `lstm_block_cell`.

    Args:
        seq_len_max: One integer in `0..time`. It may be traced, and is then clamped.
        x: `[time, batch, input]`. What it holds from `seq_len_max` on reaches nothing.
        cs_prev: The first cell state, `[batch, H]`. Zeros by default.
        h_prev: The first output, `[batch, H]`. Zeros by default.

    Returns:
        `(i, cs, f, o, ci, co, h)`, each `[time, batch, H]` and zero from `seq_len_max` on.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_rnn.block import block_lstm
        >>> x = jnp.ones((4, 1, 3))  # Four steps, of which two are run.
        >>> w, b = jnp.zeros((3 + 2, 4 * 2)), jnp.zeros(4 * 2)
        >>> block_lstm(2, x, w, b).i[:, 0, 0].tolist()
        [0.5, 0.5, 0.0, 0.0]
    """
    x = _as_inputs(x, "time", "batch", "input")
    real = jnp.arange(x.shape[0]) < _as_step_count(seq_len_max, x.shape[0])
    state = {"cs_prev": cs_prev, "h_prev": h_prev}
    cell, carry = _lstm(x, state, w, b, (wci, wcf, wco), forget_bias, cell_clip, use_peephole)
    mask = jnp.broadcast_to(real[:, None], x.shape[:2])
    return unroll(cell, carry, x, mask=mask, time_major=True)[1]


def gru_block_cell(
    x: ArrayLike,
    h_prev: ArrayLike,
    w_ru: ArrayLike,
    w_c: ArrayLike,
    b_ru: ArrayLike,
    b_c: ArrayLike,
) -> GRUBlockOutputs:
    """Runs one GRU step, with `r` applied before the product. Every output is differentiable.

    Args:
        x: `[batch, input]`.
        h_prev: The previous state, `[batch, H]`.
        w_ru: `[input + H, 2H]`, for the gates r and u.
        w_c: `[input + H, H]`, for the candidate.
        b_ru: `[2H]`.
        b_c: `[H]`.

    Returns:
        `(r, u, c, h)`, in the promoted type of the arrays.

    Examples:
        With zero weights, the update gate keeps half of the state.

        >>> import jax.numpy as jnp
        >>> from jax_rnn.block import gru_block_cell
        >>> x, h = jnp.ones((1, 3)), jnp.ones((1, 2))
        >>> w_ru, w_c = jnp.zeros((3 + 2, 2 * 2)), jnp.zeros((3 + 2, 2))
        >>> gru_block_cell(x, h, w_ru, w_c, jnp.zeros(2 * 2), jnp.zeros(2)).h.tolist()
        [[0.5, 0.5]]
    """
    x = _as_inputs(x, "batch", "input")
    (batch, width), units = x.shape, _count_units("w_c", w_c, gates=1)
    arrays = (
        _as_operand("h_prev", h_prev, (batch, units), x),
        _as_operand("w_ru", w_ru, (width + units, 2 * units), x),
        _as_operand("w_c", w_c, (width + units, units), x),
        _as_operand("b_ru", b_ru, (2 * units,), x),
        _as_operand("b_c", b_c, (units,), x),
    )
    dtype = jnp.result_type(x, *arrays)
    x, h, w_ru, w_c, b_ru, b_c = _cast((x, *arrays), at_least_float32(dtype))
    w_x, w_h = jnp.split(jnp.concatenate([w_ru, w_c], 1), [width])
    from_x = x @ w_x + jnp.concatenate([b_ru, b_c])[None]
    spec = GRUSpec(width, units, reset_after=False)
    return _cast(GRUBlockOutputs(*gru_gates(spec, CellParams(w_x.T, w_h.T), h, from_x)), dtype)


def _lstm(
    x: Array,
    state: dict[str, Any],
    w: Any,
    b: Any,
    peepholes: tuple[Any, Any, Any],
    forget_bias: float,
    cell_clip: float | None,
    use_peephole: bool,
) -> tuple[StepFn, tuple[Array, ...]]:
    """Checks the LSTM's arguments. Returns a cell that outputs every gate, and its first carry."""
    (batch, width), units = x.shape[-2:], _count_units("w", w, gates=4)
    w, b = _as_operand("w", w, (width + units, 4 * units), x), _as_operand("b", b, (4 * units,), x)
    given = {k: _as_operand(k, v, (batch, units), x) for k, v in state.items() if v is not None}
    diagonals = []
    if as_flag("use_peephole", use_peephole):
        for name, value in zip(("wci", "wcf", "wco"), peepholes, strict=True):
            if value is None:
                raise ValueError(f"`{name}` is None, but `use_peephole` needs shape {(units,)}.")
            diagonals.append(_as_operand(name, value, (units,), x))
    if cell_clip is not None and as_number("cell_clip", cell_clip) <= 0:
        cell_clip = None
    spec = LSTMSpec(width, units, forget_bias=forget_bias, cell_clip=cell_clip)
    dtype = jnp.result_type(x, w, b, *given.values(), *diagonals)
    wide = at_least_float32(dtype)
    w, b, peephole = _cast((w, b, jnp.stack(diagonals) if diagonals else None), wide)

    def cell(carry: tuple[Array, Array], x: Array) -> tuple[tuple[Array, Array], LSTMBlockOutputs]:
        cs, h = carry
        i, ci, f, o = jnp.split(jnp.concatenate([x, h], 1) @ w + b[None], 4, 1)
        gates = lstm_gates(spec, jnp.concatenate([i, f, ci, o], 1), cs, peephole)
        outputs = gates.i, gates.c, gates.f, gates.o, gates.g, gates.activated_c, gates.h
        return (gates.c, gates.h), _cast(LSTMBlockOutputs(*outputs), dtype)

    zeros = zeros_for(x if x.ndim == 2 else x[:1].sum(0), units, wide)
    return cell, tuple(given.get(name, zeros).astype(wide) for name in state)


def _cast(tree: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.astype(dtype), tree)


def _as_inputs(x: Any, *axes: str) -> Array:
    x = jnp.asarray(as_float_array("x", x))
    if x.ndim != len(axes):
        raise ValueError(f"`x` has shape {x.shape}, but must be [{', '.join(axes)}].")
    return x


def _count_units(name: str, weight: Any, gates: int) -> int:
    shape = as_float_array(name, weight).shape
    if len(shape) != 2 or shape[1] == 0 or shape[1] % gates:
        raise ValueError(f"`{name}` has shape {shape}, but must be [input + H, {gates} * H].")
    return shape[1] // gates


def _as_operand(name: str, value: Any, shape: Shape, x: Array) -> Array:
    array = jnp.asarray(as_float_array(name, value))
    if array.shape != shape:
        raise ValueError(
            f"`{name}` has shape {array.shape}, but needs {shape} to fit `x`, of shape {x.shape}, "
            "and the weights' columns."
        )
    return array


def _as_step_count(seq_len_max: Any, steps: int) -> Any:
    count = as_array("seq_len_max", seq_len_max)
    if count.shape != () or not jnp.issubdtype(count.dtype, jnp.integer):
        raise ValueError(
            f"`seq_len_max` must be one integer, but is {count.dtype} of shape {count.shape}. For "
            "a length a row, use `jax_rnn.rnn` with `seq_lengths`."
        )
    known = not isinstance(count, jax.core.Tracer) and not jax.export.is_symbolic_dim(steps)
    if known and not 0 <= int(count) <= steps:
        raise ValueError(f"`seq_len_max` must lie in 0..{steps}, the steps of `x`, but is {count}.")
    return count
