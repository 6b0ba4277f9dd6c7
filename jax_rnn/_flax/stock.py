"""Flax's own LSTM and GRU cells, as stacks of one layer."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_rnn._base.types import Activation
from jax_rnn._checks.arrays import is_float
from jax_rnn._params import CellParams, StackParams
from jax_rnn._spec import GRUSpec, LSTMSpec, Spec


class Dense(NamedTuple):
    """One of a cell's layers, which feeds one gate or all of them."""

    kernel: jax.Array
    bias: jax.Array | None


class Fused(NamedTuple):
    """A cell in the form that `rnn` takes."""

    spec: Spec
    params: StackParams | jax.Array
    dtype: np.dtype | None  # What inputs and parameters are cast to.
    counts_float32_as: DTypeLike = jnp.float32  # When the outputs are promoted with the carry.


def has_usual_functions(gate_fn: Activation, activation_fn: Activation) -> bool:
    """Whether a cell has the sigmoid and the tanh that the kernels have."""
    return gate_fn is jax.nn.sigmoid and activation_fn in (jnp.tanh, jax.nn.tanh)


def fuse(
    spec_type: type[LSTMSpec | GRUSpec],
    from_x: Sequence[Dense],
    from_h: Sequence[Dense],
    inputs: jax.Array,
    dtype: DTypeLike | None,
) -> Fused | None:
    """Joins the layers of each side, or returns None if the kernels lack their type.

    A bias that Flax's cell lacks is a constant zero here, so training moves the same numbers.
    """
    dtype = None if dtype is None else jnp.dtype(dtype)
    if not is_float(np.empty(0, dtype or jnp.result_type(inputs, from_x[0].kernel))):
        return None

    def joined(layers: Sequence[Dense]) -> tuple[jax.Array, jax.Array]:
        biases = [jnp.zeros_like(k[0]) if bias is None else bias for k, bias in layers]
        return jnp.concatenate([kernel.T for kernel, _ in layers]), jnp.concatenate(biases)

    (w_ih, b_ih), (w_hh, b_hh) = joined(from_x), joined(from_h)
    spec = spec_type(w_ih.shape[1], w_hh.shape[1])
    return Fused(spec, (CellParams(w_ih, w_hh, b_ih, b_hh),), dtype)
