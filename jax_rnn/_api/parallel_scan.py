"""`h[t] = a[t] * h[t - 1] + b[t]` as an associative scan, along the last axis but one.

The scan multiplies long runs of `a` together. Such a product may leave the range of floats while
`h` stays inside, so it is held as a mantissa and an exponent.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jax_rnn._base.types import PyTree

_MOST_EXPONENT = 2**29  # The sum of two does not wrap around.


class _Decay(NamedTuple):
    """`mantissa * 2**exponent`."""

    mantissa: jax.Array
    exponent: jax.Array


def _scan(reverse: bool, a: jax.Array, b: jax.Array, cut: jax.Array | None) -> jax.Array:
    def combine(earlier: PyTree, later: PyTree) -> PyTree:
        (a1, b1, cut1), (a2, b2, cut2) = earlier, later
        if cut2 is not None:  # Multiplying by zero would let a NaN cross into the next sequence.
            a1, b1 = jax.tree.map(lambda x: jnp.where(cut2, 0, x), (a1, b1))
        product = _normalized(a2.mantissa * a1.mantissa, a2.exponent + a1.exponent)
        return product, _times(a2, b1) + b2, None if cut2 is None else cut1 | cut2

    # XLA would join the factors of `_times` if it knew them to be constants.
    decays = _normalized(a, 0)
    decays = decays._replace(exponent=lax.optimization_barrier(decays.exponent))
    return lax.associative_scan(combine, (decays, b, cut), reverse, b.ndim - 2)[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def parallel_scan(reverse: bool, a: jax.Array, b: jax.Array, cut: jax.Array | None) -> jax.Array:
    """Every `h`. The first is its `b`, and where `cut` is true the one before counts as zero."""
    return _scan(reverse, a, b, cut)


@functools.partial(parallel_scan.defjvp, symbolic_zeros=True)
def _differentiate(reverse: bool, primals: PyTree, tangents: PyTree) -> PyTree:
    """The tangents follow the same recurrence, so they too stay in range where a loop's do."""
    (a, b, cut), (d_a, d_b, _) = primals, tangents
    h = parallel_scan(reverse, a, b, cut)
    terms = [] if isinstance(d_b, SymbolicZero) else [d_b]
    if not isinstance(d_a, SymbolicZero):
        shift = (-1, 1, 0) if reverse else (1, -1, 0)
        before = lax.pad(h, jnp.zeros((), h.dtype), [(0, 0, 0)] * (h.ndim - 2) + [shift, (0, 0, 0)])
        terms.append(d_a * (before if cut is None else jnp.where(cut, 0, before)))
    return h, _scan(reverse, a, functools.reduce(jnp.add, terms), cut)


def _normalized(value: jax.Array, exponent: jax.Array | int) -> _Decay:
    """`value * 2**exponent`, with a mantissa of about 1 unless it is zero or not finite."""
    size = lax.stop_gradient(jnp.maximum(abs(value.real), abs(value.imag)))
    info = jnp.finfo(size.dtype)
    field = lax.bitcast_convert_type(size, f"int{info.bits}") >> info.nmant
    shift = jnp.clip(field.astype(jnp.int32) - (info.maxexp - 1), info.minexp, -info.minexp)
    shift = jnp.where(size == 0, 0, shift)
    total = jnp.clip(exponent + shift, -_MOST_EXPONENT, _MOST_EXPONENT)
    # XLA would repeat a cheaper operation than division in every later level of the scan.
    power = _power_of_two(shift, size)
    if jnp.iscomplexobj(value):
        return _Decay(lax.complex(value.real / power, value.imag / power), total)
    return _Decay(value / power, total)


def _times(decay: _Decay, value: jax.Array) -> jax.Array:
    """Three finite factors span all floats, and keep a zero from meeting an infinity."""
    most = jnp.finfo(value.dtype).maxexp * 3 // 4
    exponent = jnp.clip(decay.exponent, -3 * most, 3 * most)
    first = jnp.clip(exponent, -most, most)
    rest = jnp.where(decay.mantissa == 0, 0, exponent - first)
    value = decay.mantissa * _power_of_two(first, value) * value
    return value * _power_of_two(rest >> 1, value) * _power_of_two(rest - (rest >> 1), value)


def _power_of_two(exponent: jax.Array, like: jax.Array) -> jax.Array:
    info = jnp.finfo(like.dtype)
    bits = (exponent.astype(f"int{info.bits}") + (info.maxexp - 1)) << info.nmant
    return lax.bitcast_convert_type(bits, info.dtype).astype(like.dtype)
