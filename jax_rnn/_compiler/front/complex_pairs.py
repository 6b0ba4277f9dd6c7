"""Complex arithmetic on pairs of real arrays.

The pairs are made and joined by JAX's own `real`, `imag` and `complex`, so gradients that cross
them keep JAX's convention.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_rnn._base.types import PyTree
from jax_rnn._compiler.front.equations import Equation
from jax_rnn._compiler.front.layouts import LAYOUTS


class Pair(NamedTuple):
    """A complex array."""

    real: Any
    imag: Any  # None if it is known to be zero.

    def full(self) -> "Pair":
        """With an array for both parts."""
        return self if self.imag is not None else Pair(self.real, jnp.zeros_like(self.real))


def is_complex(array: Any) -> bool:
    """Of an array or its type."""
    return jnp.issubdtype(array.dtype, jnp.complexfloating)


def as_pairs(tree: PyTree) -> PyTree:
    """With a `Pair` for each complex leaf."""
    return jax.tree.map(lambda a: Pair(lax.real(a), lax.imag(a)) if is_complex(a) else a, tree)


def as_complex(tree: PyTree) -> PyTree:
    """The inverse of `as_pairs`."""

    def is_pair(node: object) -> bool:
        return isinstance(node, Pair)

    return jax.tree.map(
        lambda a: lax.complex(*a.full()) if is_pair(a) else a, tree, is_leaf=is_pair
    )


def _on_each_part(equation: Equation, *operands: Any) -> list[Pair]:
    """For what is linear in its complex operands together."""
    full = [each.full() if isinstance(each, Pair) else Pair(each, each) for each in operands]
    real, imag = (equation.run(*part) for part in zip(*full, strict=True))
    return list(map(Pair, real, imag))


def _as_pair(operand: Any) -> Pair:
    return operand if isinstance(operand, Pair) else Pair(operand, None)


def _times(a: Pair, b: Pair, multiply: Callable[..., jax.Array] = lax.mul) -> Pair:
    real = multiply(a.real, b.real)
    if a.imag is not None and b.imag is not None:
        real = lax.sub(real, multiply(a.imag, b.imag))
    factors = (a.real, b.imag), (a.imag, b.real)
    terms = [multiply(x, y) for x, y in factors if x is not None and y is not None]
    return Pair(real, functools.reduce(lax.add, terms) if terms else None)


def _dot(equation: Equation, a: Any, b: Any) -> Pair:
    params, dtype = equation.params, jnp.finfo(equation.outputs[0].aval.dtype).dtype

    def multiply(x: jax.Array, y: jax.Array) -> jax.Array:
        x, y = x.astype(dtype), y.astype(dtype)
        return lax.dot_general(x, y, params["dimension_numbers"], params["precision"], dtype)

    return _times(_as_pair(a), _as_pair(b), multiply)


def _divide(a: Pair, b: Pair) -> Pair:
    if b.imag is None:
        return jax.tree.map(lambda part: part / b.real, a)
    size = lax.stop_gradient(lax.max(abs(b.real), abs(b.imag)))  # So that no square overflows.
    real, imag = b.real / size, b.imag / size
    divisor = b.real * real + b.imag * imag
    return jax.tree.map(lambda part: part / divisor, _times(a, Pair(real, -imag)))


def _power(a: Pair, exponent: int) -> Pair:
    one = Pair(jnp.ones_like(a.real), None)
    if exponent <= 0:
        return _divide(one, _power(a, -exponent)) if exponent else one
    if exponent == 1:
        return a
    half = _power(a, exponent // 2)
    return _times(_times(half, half), a) if exponent % 2 else _times(half, half)


@jax.custom_jvp
def _modulus(real: jax.Array, imag: jax.Array) -> jax.Array:
    return jnp.hypot(real, imag)


@_modulus.defjvp
def _modulus_jvp(parts: Any, changes: Any) -> tuple[jax.Array, jax.Array]:
    """As JAX's, the slope at zero is zero."""
    size = _modulus(*parts)
    divisor = jnp.where(size == 0, 1, size)
    return size, changes[0] * (parts[0] / divisor) + changes[1] * (parts[1] / divisor)


def _exp(a: Pair) -> Pair:
    size = lax.exp(a.real)
    return Pair(size * lax.cos(a.imag), size * lax.sin(a.imag))


def _tanh(a: Pair) -> Pair:
    real, imag = lax.tanh(a.real), lax.tan(a.imag)
    return _divide(Pair(real, imag), Pair(jnp.ones_like(real), real * imag))


def _convert(equation: Equation, operand: Any) -> Any:
    aval, pair = equation.outputs[0].aval, _as_pair(operand)
    if is_complex(aval):
        return jax.tree.map(lambda part: part.astype(jnp.finfo(aval.dtype).dtype), pair)
    return pair.real.astype(aval.dtype)


def _equal(a: Pair, b: Pair) -> jax.Array:
    return lax.eq(a.real, b.real) & lax.eq(a.imag, b.imag)


# These do no arithmetic, so they are also done in parts on weights, whose repeats then still show.
MOVES = {
    **dict.fromkeys([*LAYOUTS, "copy", "pvary", "select_n", "stop_gradient"], _on_each_part),
    "convert_element_type": _convert,
}
_RULES: dict[str, Callable[..., Any]] = {
    **MOVES,
    **dict.fromkeys(
        """add add_any cumsum dynamic_slice dynamic_update_slice gather neg reduce_sum scatter
        sub""".split(),  # noqa: SIM905
        _on_each_part,
    ),
    "abs": lambda _, a: _modulus(*a.full()),
    "complex": lambda _, real, imag: Pair(real, imag),
    "conj": lambda _, a: Pair(_as_pair(a).real, -_as_pair(a).full().imag),
    "div": lambda _, a, b: _divide(a, b),
    "dot_general": _dot,
    "eq": lambda _, a, b: _equal(a.full(), b.full()),
    "exp": lambda _, a: _exp(a.full()),
    "imag": lambda _, a: a.full().imag,
    "integer_pow": lambda equation, a: _power(a, equation.params["y"]),
    "log": lambda _, a: Pair(lax.log(_modulus(*a.full())), lax.atan2(a.full().imag, a.real)),
    "mul": lambda _, a, b: _times(a, b),
    "ne": lambda _, a, b: ~_equal(a.full(), b.full()),
    "real": lambda _, a: a.real,
    "square": lambda _, a: _times(a, a),
    "tanh": lambda _, a: _tanh(a.full()),
}


def has_rule(equation: Equation) -> bool:
    """Whether it has complex operands or results, and can be done on pairs."""
    types = [var.aval for var in (*equation.inputs, *equation.outputs)]
    if equation.name not in _RULES or not any(map(is_complex, types)):
        return False
    if equation.name == "convert_element_type":
        return jnp.issubdtype(types[-1].dtype, jnp.inexact)
    if equation.name == "gather" and equation.params["mode"].name == "FILL_OR_DROP":
        return False
    if equation.name == "dot_general" and not is_complex(types[-1]):
        return False
    others = "accuracy", "out_dtype", "update_jaxpr"
    return all(equation.params.get(name) is None for name in others)


def apply(equation: Equation, *operands: Any) -> list[Any]:
    """The results, with a `Pair` for each that is complex."""
    results = _RULES[equation.name](equation, *operands)

    def in_shape(result: Any, aval: Any) -> Any:
        return jax.tree.map(lambda part: jnp.broadcast_to(part, aval.shape), result)

    results = results if isinstance(results, list) else [results]
    return [in_shape(r, var.aval) for r, var in zip(results, equation.outputs, strict=True)]
