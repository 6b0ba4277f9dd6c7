"""How well each position of a memory suits a query, in at least float32.

In subscripts, b is the batch, k the beams, t the time, s the positions and u the units.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_rnn._base.rows import at_least_float32, reshape_rows
from jax_rnn._base.types import PyTree
from jax_rnn.attention._memory import Memory, contract
from jax_rnn.attention._params import LocationSensitiveParams
from jax_rnn.attention._spec import Bahdanau, Luong


def content_scores(spec: Bahdanau | Luong, params: PyTree, keys: Array, queries: Array) -> Array:
    """`[batch, beams, time, positions]` scores, which depend on the keys and queries alone."""
    params, keys = _widened((params, keys))
    if isinstance(spec, Luong):
        scores = contract("bktu,bsu->bkts", queries, keys)
        if spec.scale:
            scores *= params.gain
    else:
        shifts, v = contract("bktd,du->bktu", queries, params.query_kernel), params.v
        if spec.normalize:
            shifts += params.bias[None, None, None]
            squared = jnp.sum(v * v)
            v *= params.gain * lax.rsqrt(jnp.where(squared == 0, 1, squared))
        scores = contract("bktsu,u->bkts", jnp.tanh(keys[:, None, None] + shifts[..., None, :]), v)
    return scores if params.score_bias is None else scores + params.score_bias


def location_scores(
    params: LocationSensitiveParams, memory: Memory, query: Array, previous: Array, coverage: Array
) -> Array:
    """`[batch, beams, positions]` scores for one step."""
    params, keys = _widened((params, memory.keys))
    batch, beams, _ = previous.shape
    channels = jnp.where(memory.mask[:, None, :, None], jnp.stack([previous, coverage], -1), 0)
    location = _convolve(reshape_rows(channels, 2, (batch * beams,)), params.location_filters)
    location = reshape_rows(location, 1, (batch, beams))
    shifts = contract("bkd,du->bku", query, params.query_kernel) + params.bias[None, None]
    terms = (
        keys[:, None]
        + shifts[:, :, None]
        + contract("bksf,fu->bksu", location, params.location_kernel)
    )
    scores = contract("bksu,u->bks", jnp.tanh(terms), params.v)
    return scores if params.score_bias is None else scores + params.score_bias


def _convolve(channels: Array, filters: Array) -> Array:
    """`[rows, positions, 2]` to `[rows, positions, filters]`, with zeros beyond both ends."""
    size = filters.shape[0]
    return lax.conv_general_dilated(
        channels,
        filters.astype(channels.dtype),
        window_strides=[1],
        padding=[((size - 1) // 2, size // 2)],
        dimension_numbers=("NWC", "WIO", "NWC"),
    )


def _widened(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda array: array.astype(at_least_float32(array.dtype)), tree)
