"""How the factors of a product are rounded. ffi/cpu/formats does the same."""

from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

Narrow: TypeAlias = Literal["bfloat16", "int8"]

MOST_INT8_DEPTH = 2**17  # With more, a sum of int8 products could overflow 32 bits.
_LEAST_SIZE = 2.0**-100  # Smaller vectors, zeros among them, are scaled as if they had this size.


def quantize(vectors: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Whole numbers up to 127 in size, still as floats, and a scale for each vector.

    Their product is NaN all along a vector that is not finite.
    """
    size = jnp.maximum(jnp.max(jnp.abs(vectors), axis=-1, keepdims=True), _LEAST_SIZE)
    whole = lax.round(vectors * (127 / size), lax.RoundingMethod.TO_NEAREST_EVEN)
    return whole, size / 127


@jax.custom_jvp
def _to_bfloat16(array: jax.Array) -> jax.Array:
    # XLA may drop a pair of conversions, but not this.
    return lax.reduce_precision(array, exponent_bits=8, mantissa_bits=7)


_to_bfloat16.defjvp(lambda primals, tangents: (_to_bfloat16(*primals), tangents[0]))


def rounded(vectors: jax.Array, dtype: Narrow) -> jax.Array:
    """What a product in `dtype` sees of a factor that it sums over the last axis.

    The result keeps its type. For bfloat16, derivatives pass straight through.
    """
    if dtype == "bfloat16":
        return _to_bfloat16(vectors)
    whole, scale = quantize(vectors)
    return whole * scale
