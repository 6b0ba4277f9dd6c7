"""One step of one cell: the equations that define every implementation.

These are building blocks for cells of your own. Each takes the `CellParams` of one cell, from any
layer of the spec's stack, and computes in the types that it is given.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from jax_rnn._cell_checks import as_cell_params, as_features, check_kind, check_step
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


class LSTMGates(NamedTuple):
    """All that an LSTM step computes: its gates, the new `c`, `tanh(c)` and the unprojected `h`."""

    i: jax.Array
    f: jax.Array
    g: jax.Array
    o: jax.Array
    c: jax.Array
    activated_c: jax.Array
    h: jax.Array


class GRUGates(NamedTuple):
    """All that a GRU step computes: its gates, the candidate and the new `h`."""

    r: jax.Array
    z: jax.Array
    n: jax.Array
    h: jax.Array


_Product: TypeAlias = Callable[[jax.Array, jax.Array], jax.Array]


def _times_transposed(x: jax.Array, weight: jax.Array) -> jax.Array:
    return x @ weight.T


def _product(x: jax.Array, weight: jax.Array) -> jax.Array:
    # For a single row, XLA would really transpose the weights, at every step of a caller's loop.
    return jnp.inner(x, weight) if x.size == x.shape[-1] else _times_transposed(x, weight)


def _linear(
    x: jax.Array, weight: jax.Array, bias: jax.Array | None = None, product: _Product = _product
) -> jax.Array:
    sums = product(x, weight)
    return sums if bias is None else sums + jnp.broadcast_to(bias, sums.shape)


def _clip(x: jax.Array, bound: float | None) -> jax.Array:
    # Unlike `jnp.clip`, whose slope is 1/2 on the bound, this has the kernels' slope there: 1.
    return x if bound is None else jnp.where(jnp.abs(x) > bound, jnp.sign(x) * bound, x)


def lstm_gates(
    spec: LSTMSpec, products: jax.Array, c: jax.Array, peephole: jax.Array | None = None
) -> LSTMGates:
    """The part of an LSTM step after the matrix products.

    Args:
        spec: Gives `forget_bias`, `cell_clip`, `gate_fn` and `activation_fn`.
        products: `W_ih x + b_ih + W_hh h + b_hh`, of shape `[..., 4H]`, in the order i, f, g, o.
        c: The previous cell state, `[..., H]`.
        peephole: `[3, H]`, in the order i, f, o.
    """
    check_kind(spec, LSTMSpec)
    products = as_features("products", products, 4 * spec.hidden_size)
    c = as_features("c", c, spec.hidden_size, products.shape[:-1])
    if peephole is not None:
        peephole = as_features("peephole", peephole, spec.hidden_size, (3,))
    gate, activation = spec.gate_fn or jax.nn.sigmoid, spec.activation_fn or jnp.tanh

    def peep(product: jax.Array, row: int, state: jax.Array) -> jax.Array:
        if peephole is None:
            return product
        return product + jnp.broadcast_to(peephole[row], state.shape) * state

    i, f, g, o = jnp.split(products, 4, axis=-1)
    i = gate(peep(i, 0, c))
    f = gate(peep(f, 1, c) + spec.forget_bias)
    g = activation(g)
    c = _clip(f * c + i * g, spec.cell_clip)
    o = gate(peep(o, 2, c))
    activated_c = activation(c)
    return LSTMGates(i, f, g, o, c, activated_c, o * activated_c)


def lstm_step(
    spec: LSTMSpec, params: CellParams, carry: LSTMCarry, x: jax.Array
) -> tuple[LSTMCarry, jax.Array]:
    """One step of one LSTM cell: `(carry, x) -> (carry, h)`."""
    params, carry, x = check_step(LSTMSpec, spec, params, carry, x)
    return _lstm_recur(spec, params, carry, _linear(x, params.w_ih, params.b_ih))


def _lstm_recur(
    spec: LSTMSpec,
    params: CellParams,
    carry: LSTMCarry,
    from_x: jax.Array,
    product: _Product = _product,
) -> tuple[LSTMCarry, jax.Array]:
    c, h = carry
    from_h = _linear(h, params.w_hh, params.b_hh, product)
    gates = lstm_gates(spec, from_x + from_h, c, params.peephole)
    h = gates.h if params.w_hr is None else _clip(product(gates.h, params.w_hr), spec.proj_clip)
    return LSTMCarry(gates.c, h), h


def gru_gates(spec: GRUSpec, params: CellParams, h: jax.Array, from_x: jax.Array) -> GRUGates:
    """The part of a GRU step after the input's product.

    Args:
        spec: Gives `reset_after`, `gate_fn` and `activation_fn`.
        params: Gives `w_hh` and `b_hh`.
        h: The previous state, `[..., H]`.
        from_x: `W_ih x + b_ih`, of shape `[..., 3H]`, in the order r, z, n.
    """
    check_kind(spec, GRUSpec)
    from_x = as_features("from_x", from_x, 3 * spec.hidden_size)
    h = as_features("h", h, spec.hidden_size, from_x.shape[:-1])
    return _gru_gates(spec, as_cell_params(spec, params), h, from_x)


def _gru_gates(
    spec: GRUSpec, params: CellParams, h: jax.Array, from_x: jax.Array, product: _Product = _product
) -> GRUGates:
    gate, activation = spec.gate_fn or jax.nn.sigmoid, spec.activation_fn or jnp.tanh
    x_r, x_z, x_n = jnp.split(from_x, 3, axis=-1)
    if spec.reset_after:
        h_r, h_z, h_n = jnp.split(_linear(h, params.w_hh, params.b_hh, product), 3, axis=-1)
        r = gate(x_r + h_r)
        n = activation(x_n + r * h_n)
    else:
        w_r, w_z, w_n = jnp.split(params.w_hh, 3)
        b_r, b_z, b_n = [None] * 3 if params.b_hh is None else jnp.split(params.b_hh, 3)
        h_z = _linear(h, w_z, b_z, product)
        r = gate(x_r + _linear(h, w_r, b_r, product))
        n = activation(x_n + _linear(r * h, w_n, b_n, product))
    z = gate(x_z + h_z)
    return GRUGates(r, z, n, (1 - z) * n + z * h)


def gru_step(
    spec: GRUSpec, params: CellParams, h: jax.Array, x: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """One step of one GRU cell: `(h, x) -> (h, h)`."""
    params, h, x = check_step(GRUSpec, spec, params, h, x)
    return _gru_recur(spec, params, h, _linear(x, params.w_ih, params.b_ih))


def _gru_recur(
    spec: GRUSpec, params: CellParams, h: jax.Array, from_x: jax.Array, product: _Product = _product
) -> tuple[jax.Array, jax.Array]:
    h = _gru_gates(spec, params, h, from_x, product).h
    return h, h


def elman_step(
    spec: ElmanSpec, params: CellParams, h: jax.Array, x: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """One step of one Elman cell: `(h, x) -> (h, h)`."""
    params, h, x = check_step(ElmanSpec, spec, params, h, x)
    return _elman_recur(spec, params, h, _linear(x, params.w_ih, params.b_ih))


def _elman_recur(
    spec: ElmanSpec,
    params: CellParams,
    h: jax.Array,
    from_x: jax.Array,
    product: _Product = _product,
) -> tuple[jax.Array, jax.Array]:
    activation = jnp.tanh if spec.nonlinearity == "tanh" else jax.nn.relu
    h = activation(from_x + _linear(h, params.w_hh, params.b_hh, product))
    return h, h
