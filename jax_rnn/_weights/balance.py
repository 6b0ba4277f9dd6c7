"""Evens out the units of a matrix's features, before it is rounded to int8.

One scale serves a whole row of weights, and one a whole vector. A feature in large units has small
weights, which would round to zero while its values left the others no precision. Dividing a column
by its *balance* and multiplying its feature by the same leaves the product as it was.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax

_LEAST_SPREAD = 4  # Columns that differ by less cost little precision.
_ORDINARY_RANGE = 32  # Weights on features of about 1 are within this factor of `depth**-0.5`.
_FAINT = 1 / 8  # A weight that is below this share of its row's largest.
_MOST_BALANCE = 2.0**60
_SEARCHED_BITS = 14  # A float's exponent, and enough of its mantissa for 2%.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class BalancedMatrix:
    """It stands for `matrix * balance`, in the `CellParams` of unpacked weights."""

    matrix: jax.Array
    balance: jax.Array  # One for each column.


@jax.jit
def column_balance(matrix: jax.Array) -> jax.Array:
    """Each column's size relative to an ordinary one, in float32. All ones if they are alike."""
    sizes = abs(matrix.astype(jnp.float32))
    sizes = jnp.where(jnp.isfinite(sizes), sizes, 0)
    rows, depth = sizes.shape

    # The median of as many weights as a usual column has left after pruning.
    count = jnp.maximum(_median_of_positive((sizes > 0).sum(0, dtype=jnp.float32)), 1)
    medians = _largest(sizes, jnp.minimum(jnp.maximum(count // 2 + 1, 2), rows))
    # Most columns may be dead, or in other units, so the middle one need not be ordinary.
    is_ordinary = abs(jnp.log(medians * depth**0.5)) < math.log(_ORDINARY_RANGE)
    usual = _median_of_positive(jnp.where(is_ordinary | ~is_ordinary.any(), medians, 0))
    balance = medians / jnp.where(usual > 0, usual, 1)
    balance = jnp.maximum(balance, _least_balance(sizes / jnp.maximum(balance, 1)[None]))

    # By chance, the logarithm of a median of few weights strays by about `1.2 / sqrt(count)`.
    chance = jnp.maximum(2, jnp.exp(6 * lax.rsqrt(count)))
    balance = jnp.where((balance < chance) & (balance * chance > 1), 1, balance)
    balance = jnp.clip(balance, 1 / _MOST_BALANCE, _MOST_BALANCE)
    return jnp.where(balance.max() > _LEAST_SPREAD * balance.min(), balance, 1)


def _least_balance(sizes: jax.Array) -> jax.Array:
    """With less, the few live weights of a dead or pruned column would take over their rows."""
    largest = sizes.max(1)
    largest = jnp.maximum(largest, _median_of_positive(largest))  # Dead rows have no say.
    shares = sizes / jnp.where(largest > 0, largest, 1)[:, None]
    peak = shares.max(0)
    # Where even the peak is faint, the units differ, and an outlier may cost its own row a little.
    spread = jnp.sqrt(jnp.square(shares / jnp.where(peak > 0, peak, 1)[None]).mean(0))
    return jnp.where(peak < _FAINT, peak * jnp.minimum(4 * spread, 1), peak)


def _median_of_positive(values: jax.Array) -> jax.Array:
    """Zero if there is none."""
    return _largest(values, jnp.maximum((values > 0).sum(dtype=jnp.float32) / 2, 1))


def _largest(values: jax.Array, rank: jax.Array) -> jax.Array:
    """The `rank`-th largest along the first axis, counted from 1, of floats that are not negative.

    As integers they keep their order, so it is found bit by bit, which is far faster than sorting.
    """
    bits = lax.bitcast_convert_type(values, jnp.int32)

    def refine(so_far: jax.Array, bit: jax.Array) -> tuple[jax.Array, None]:
        tried = so_far | bit
        above = (bits >= tried[None]).sum(0, dtype=jnp.float32)
        return jnp.where(above >= rank, tried, so_far), None

    places = 1 << (30 - jnp.arange(_SEARCHED_BITS, dtype=jnp.int32))
    return lax.bitcast_convert_type(lax.scan(refine, 0 * bits.max(0), places)[0], jnp.float32)
