"""The elementwise operations. Most have the name and the meaning of a function of `jax.lax`."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


class Operation(NamedTuple):
    """An elementwise function of arrays of one shape, and then of a `Map`'s integers."""

    arity: int
    function: Callable[..., jax.Array]
    gives_booleans: bool = False


def is_integer(dtype: np.dtype) -> bool:
    """Whether it is a type of integers that fill whole bytes."""
    return isinstance(dtype, np.dtype) and dtype.kind in "iu"


def _of_lax(arity: int, names: str, *, gives_booleans: bool = False) -> dict[str, Operation]:
    return {name: Operation(arity, getattr(lax, name), gives_booleans) for name in names.split()}


def _rounding(method: lax.RoundingMethod) -> Operation:
    return Operation(1, functools.partial(lax.round, rounding_method=method))


OPERATIONS = {
    **_of_lax(
        1,
        """abs acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erf_inv erfc exp exp2 expm1
        floor integer_pow lgamma log log1p logistic neg reduce_precision rsqrt sign sin sinh sqrt
        tan tanh""",
    ),
    **_of_lax(2, "add atan2 div max min mul pow rem sub"),
    **_of_lax(1, "clz population_count"),
    **_of_lax(2, "shift_left shift_right_arithmetic shift_right_logical"),
    **_of_lax(3, "clamp select_n"),
    **_of_lax(1, "is_finite", gives_booleans=True),
    **_of_lax(2, "eq ge gt le lt ne", gives_booleans=True),
    "and": Operation(2, lax.bitwise_and),
    "bitcast": Operation(1, lambda array: array),  # Its bits, read in the node's type.
    "convert": Operation(1, lambda array: array),  # To the node's type.
    "log2": Operation(1, jnp.log2),
    "not": Operation(1, lax.bitwise_not),
    "one_minus_square": Operation(1, lambda array: (1 + array) * (1 - array)),
    "or": Operation(2, lax.bitwise_or),
    "round": _rounding(lax.RoundingMethod.AWAY_FROM_ZERO),
    "round_to_even": _rounding(lax.RoundingMethod.TO_NEAREST_EVEN),
    "xor": Operation(2, lax.bitwise_xor),
}
