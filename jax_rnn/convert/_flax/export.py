"""Our cells as the parameter trees of Flax's own."""

from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jax_rnn._params import CellParams, Params
from jax_rnn._spec import GRUSpec, LSTMSpec
from jax_rnn.convert._core.export import check_exportable, checked_cells
from jax_rnn.convert._core.stack import FUNCTIONS, StockSpec
from jax_rnn.convert._flax.cells import FUSED, GRU, LSTM, SIMPLE

FlaxCell: TypeAlias = dict[str, dict[str, jax.Array]]


def to_flax(
    spec: StockSpec, params: Params | jax.Array, *, api: Literal["linen", "nnx"] = "linen"
) -> tuple[FlaxCell, ...]:
    """The parameters of Flax's `LSTMCell`, `GRUCell` or `SimpleCell`, for each of our cells.

    Flax has one bias where we have two, so they are summed, except that a GRU's candidate keeps
    its recurrent bias. A tree holds no options: build the cell with the spec's `gate_fn`,
    `activation_fn` or `nonlinearity`, and run backward cells with `reverse` and `keep_order`.

    Args:
        spec: The stack. Its `forget_bias` is added to the biases, and missing biases are zeros.
        params: Its parameters, as a tuple or a flat vector.
        api: `"linen"` for trees that are a cell's `"params"` collection, or `"nnx"` for those
            that `nnx.replace_by_pure_dict` takes.

    Returns:
        One tree a cell, in the order of `params`.

    Raises:
        TypeError: If the spec is not an `LSTMSpec`, `GRUSpec` or `ElmanSpec`.
        ValueError: If the spec has an option that Flax's cells lack, or, for NNX, a GRU's
            candidate has a nonzero recurrent bias.

    Examples:
        >>> import flax.linen as nn, jax, jax.numpy as jnp, jax_rnn
        >>> from jax_rnn import convert
        >>> spec, x = jax_rnn.GRUSpec(3, 4), jnp.ones((2, 5, 3))
        >>> params = jax_rnn.init(jax.random.key(0), spec)
        >>> (cell,) = convert.to_flax(spec, params)
        >>> y = nn.RNN(nn.GRUCell(4)).apply({"params": {"cell": cell}}, x)
        >>> bool(jnp.allclose(y, jax_rnn.rnn(spec, params, x)[1], atol=1e-3))
        True
    """
    check_exportable(spec, "Flax's cells", ["reverse", *FUNCTIONS])
    if not isinstance(api, str) or api not in ("linen", "nnx"):
        raise ValueError(f'`api` must be "linen" or "nnx", but got {api!r}.')
    cells = checked_cells(spec, params)
    return tuple(_tree(spec, index, cell, api == "nnx") for index, cell in enumerate(cells))


def _tree(spec: StockSpec, index: int, cell: CellParams, nnx: bool) -> FlaxCell:
    size, zeros = spec.hidden_size, jnp.zeros(len(cell.w_hh), cell.w_hh.dtype)
    b_ih, b_hh = (zeros if bias is None else jnp.array(bias) for bias in (cell.b_ih, cell.b_hh))
    if isinstance(spec, LSTMSpec):
        bias = (b_ih + b_hh).at[size : 2 * size].add(spec.forget_bias)
        tree = _dense(LSTM[0], cell.w_ih) | _dense(LSTM[1], cell.w_hh, bias)
        return {"if_" if nnx and name == "if" else name: dense for name, dense in tree.items()}
    if not isinstance(spec, GRUSpec):
        inputs, states = FUSED if nnx else SIMPLE
        return _dense(inputs, cell.w_ih, b_ih + b_hh) | _dense(states, cell.w_hh)
    inputs, states = FUSED if nnx else GRU
    tree = _dense(inputs, cell.w_ih, b_ih + b_hh.at[2 * size :].set(0)) | _dense(states, cell.w_hh)
    if not nnx:
        tree["hn"]["bias"] = b_hh[2 * size :]
    elif cell.b_hh is not None:
        traced = isinstance(cell.b_hh, jax.core.Tracer)
        if traced or np.asarray(cell.b_hh)[2 * size :].any():
            raise ValueError(
                f"`params[{index}]` has a {'traced' if traced else 'nonzero'} b_hn, the last third "
                'of `b_hh`, and nnx.GRUCell has no such bias. Use api="linen", or jax_rnn.nnx.GRU.'
            )
    return tree


def _dense(names: tuple[str, ...], matrix: jax.Array, bias: jax.Array | None = None) -> FlaxCell:
    """Deals the rows of `matrix` and `bias` out to Flax's dense layers."""
    size, tree = len(matrix) // len(names), {}
    for index, name in enumerate(names):
        rows = slice(index * size, (index + 1) * size)
        tree[name] = {"kernel": jnp.array(matrix[rows].T)}
        if bias is not None:
            tree[name]["bias"] = bias[rows]
    return tree
