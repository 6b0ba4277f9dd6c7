"""One step of one cell: the equations that define every implementation.

These are building blocks for cells of your own. Each takes the `CellParams` of one cell, from any
layer of the spec's stack, and computes in the types that it is given.
"""

import jax

from jax_rnn._cells import cell_of, gru, lstm
from jax_rnn._cells.checks import as_cell_params, as_vectors, check_kind, check_step
from jax_rnn._cells.gru import GRUGates
from jax_rnn._cells.lstm import LSTMGates
from jax_rnn._params import CellParams, LSTMCarry
from jax_rnn._spec import ElmanSpec, GRUSpec, LSTMSpec

__all__ = [
    "GRUGates",
    "LSTMGates",
    "elman_step",
    "gru_gates",
    "gru_step",
    "lstm_gates",
    "lstm_step",
]


def lstm_gates(
    spec: LSTMSpec, products: jax.Array, c: jax.Array, peephole: jax.Array | None = None
) -> LSTMGates:
    """The part of an LSTM step after the matrix products.

    Args:
        spec: Gives `forget_bias`, `cell_clip`, `gate_fn` and `activation_fn`.
        products: `W_ih x + b_ih + W_hh h + b_hh`, of shape `[..., 4H]`, in the order i, f, g, o.
        c: The previous cell state, `[..., H]`.
        peephole: `[3, H]`, in the order i, f, o.

    Examples:
        >>> import jax.numpy as jnp, jax_rnn
        >>> from jax_rnn import cells
        >>> gates = cells.lstm_gates(jax_rnn.LSTMSpec(3, 1), jnp.zeros(4), c=jnp.array([6.0]))
        >>> gates.f.tolist(), gates.c.tolist()
        ([0.5], [3.0])
    """
    check_kind(spec, LSTMSpec)
    products = as_vectors("products", products, 4 * spec.hidden_size)
    c = as_vectors("c", c, spec.hidden_size, products.shape[:-1])
    if peephole is not None:
        peephole = as_vectors("peephole", peephole, spec.hidden_size, (3,))
    return lstm.gates(spec, products, c, peephole)


def lstm_step(
    spec: LSTMSpec, params: CellParams, carry: LSTMCarry, x: jax.Array
) -> tuple[LSTMCarry, jax.Array]:
    """One step of one LSTM cell: `(carry, x) -> (carry, h)`.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_rnn
        >>> from jax_rnn import cells
        >>> spec = jax_rnn.LSTMSpec(3, 8)
        >>> (params,) = jax_rnn.init(jax.random.key(0), spec)
        >>> (carry,) = jax_rnn.zero_carry(spec, 2)
        >>> carry, h = cells.lstm_step(spec, params, carry, jnp.ones((2, 3)))
        >>> carry.c.shape, h.shape
        ((2, 8), (2, 8))
    """
    params, carry, x = check_step(LSTMSpec, spec, params, carry, x)
    return cell_of(spec).step(params, carry, x)


def gru_gates(spec: GRUSpec, params: CellParams, h: jax.Array, from_x: jax.Array) -> GRUGates:
    """The part of a GRU step after the input's product.

    Args:
        spec: Gives `reset_after`, `gate_fn` and `activation_fn`.
        params: Gives `w_hh` and `b_hh`.
        h: The previous state, `[..., H]`.
        from_x: `W_ih x + b_ih`, of shape `[..., 3H]`, in the order r, z, n.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_rnn
        >>> from jax_rnn import cells
        >>> spec = jax_rnn.GRUSpec(3, 8)
        >>> (params,) = jax_rnn.init(jax.random.key(0), spec)
        >>> from_x = params.w_ih @ jnp.ones(3) + params.b_ih
        >>> cells.gru_gates(spec, params, jnp.zeros(8), from_x).z.shape
        (8,)
    """
    check_kind(spec, GRUSpec)
    from_x = as_vectors("from_x", from_x, 3 * spec.hidden_size)
    h = as_vectors("h", h, spec.hidden_size, from_x.shape[:-1])
    return gru.gates(spec, as_cell_params(spec, params), h, from_x)


def gru_step(
    spec: GRUSpec, params: CellParams, h: jax.Array, x: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """One step of one GRU cell: `(h, x) -> (h, h)`.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_rnn
        >>> from jax_rnn import cells
        >>> spec = jax_rnn.GRUSpec(3, 8)
        >>> (params,) = jax_rnn.init(jax.random.key(0), spec)
        >>> cells.gru_step(spec, params, jnp.zeros((2, 8)), jnp.ones((2, 3)))[0].shape
        (2, 8)
    """
    params, h, x = check_step(GRUSpec, spec, params, h, x)
    return cell_of(spec).step(params, h, x)


def elman_step(
    spec: ElmanSpec, params: CellParams, h: jax.Array, x: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """One step of one Elman cell: `(h, x) -> (h, h)`.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_rnn
        >>> from jax_rnn import cells
        >>> spec = jax_rnn.ElmanSpec(3, 8)
        >>> (params,) = jax_rnn.init(jax.random.key(0), spec)
        >>> cells.elman_step(spec, params, jnp.zeros((2, 8)), jnp.ones((2, 3)))[0].shape
        (2, 8)
    """
    params, h, x = check_step(ElmanSpec, spec, params, h, x)
    return cell_of(spec).step(params, h, x)
