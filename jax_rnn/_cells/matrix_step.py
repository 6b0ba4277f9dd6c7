"""The step of `matrix_scan`, which defines what every implementation of it computes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

_SCOPE = "jax_rnn_matrix_step"


class MatrixInputs(NamedTuple):
    """What a state is given at one step, or at each. All are `[..., heads, size]`."""

    query: jax.Array  # It has as many heads as the key, and they divide the value's.
    key: jax.Array
    value: jax.Array
    log_decay: jax.Array | None = None  # Its last size is 1 or the key's.
    beta: jax.Array | None = None  # Its last size is 1.

    def with_all_heads(self) -> "MatrixInputs":
        """The same inputs, with a query and a key for each of the value's heads."""
        heads = self.value.shape[-2]
        return self._replace(
            query=repeat_heads(self.query, heads), key=repeat_heads(self.key, heads)
        )


def repeat_heads(array: jax.Array, heads: int) -> jax.Array:
    """Lets each head of a `[..., heads, size]` array serve a run of neighbours."""
    *leading, fewer, size = array.shape
    if fewer == heads:
        return array
    copies = jnp.broadcast_to(array[..., None, :], (*leading, fewer, heads // fewer, size))
    return copies.reshape(*leading, heads, size)


def sum_heads(array: jax.Array, heads: int) -> jax.Array:
    """The transpose of `repeat_heads`."""
    *leading, more, size = array.shape
    return array if more == heads else array.reshape(*leading, heads, more // heads, size).sum(-2)


@jax.named_scope(_SCOPE)
def matrix_step(state: jax.Array, inputs: MatrixInputs) -> tuple[jax.Array, jax.Array]:
    """Advances `[..., heads, K, V]` states, and returns them and the `[..., heads, V]` outputs."""
    query, key, value, log_decay, beta = inputs.with_all_heads()
    if log_decay is not None:
        state = jnp.exp(log_decay)[..., None] * state
    if beta is not None:
        value = beta * (value - _read(state, key))
    state = state + key[..., None] * value[..., None, :]
    return state, _read(state, query)


def is_in_matrix_step(eqn: core.JaxprEqn) -> bool:
    """Whether `matrix_step` made this equation."""
    return _SCOPE in str(eqn.source_info.name_stack)


def _read(state: jax.Array, vector: jax.Array) -> jax.Array:
    """`S^T v`, which is never rounded. On a CPU a product is several times faster than a sum."""
    *leading, keys = range(vector.ndim)
    axes = ((keys,), (keys,)), (leading, leading)
    return lax.dot_general(vector, state, axes, precision=lax.Precision.HIGHEST)
