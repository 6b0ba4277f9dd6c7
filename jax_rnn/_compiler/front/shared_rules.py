"""Equations that touch no rows. XLA runs them, so they only need to be remembered."""

import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_rnn._compiler.emitter import Unsupported
from jax_rnn._compiler.front.equations import Equation, Var
from jax_rnn._compiler.front.layouts import LAYOUTS
from jax_rnn._compiler.front.understood import ELEMENTWISE, IDENTITIES
from jax_rnn._compiler.ir.operations import is_integer
from jax_rnn._compiler.ir.shared import Shared

_INEXACT = 2**53  # From here on, a float64 may not hold an integer.


def constant(var: Var) -> Shared:
    """A value that the jaxpr holds."""
    is_real = var.is_literal and not jnp.iscomplexobj(var.value)
    literal = float(var.value) if is_real else None
    if literal is not None and is_integer(var.aval.dtype) and abs(literal) >= _INEXACT:
        literal = None
    return Shared(var.aval.shape, var.aval.dtype, lambda: jnp.asarray(var.value), literal=literal)


def empty(aval: Any) -> Shared:
    """An array with no elements, in which no row can differ."""
    zeros, axes = lambda: jnp.zeros(aval.shape, aval.dtype), frozenset(range(aval.ndim))
    return Shared(aval.shape, aval.dtype, zeros, uniform=axes, literal=0.0)


def apply(equation: Equation, values: Sequence[Shared]) -> list[Shared]:
    """The equation's results, with what is known of them."""
    name, is_total = equation.name, any(value.is_total for value in values)
    if is_total and not _is_linear(name, values):
        raise Unsupported("acts on a sum over the rows at each step, and is not linear")
    is_flip = name == "transpose" and tuple(equation.params["permutation"]) == (1, 0)
    if is_flip and values[0].transposed is not None:
        return [values[0].transposed]
    places = list(equation.params["broadcast_dimensions"]) if name == "broadcast_in_dim" else None
    all_results = Shared((), np.dtype(bool), equation.run_anywhere, tuple(values))
    uniform = uniform_axes(equation, [value.uniform for value in values])
    results = []
    for index, var in enumerate(equation.outputs):
        literal = _literal(equation, values, var.aval.dtype)
        result = Shared(
            var.aval.shape,
            var.aval.dtype,
            operator.itemgetter(index),
            (all_results,),
            uniform=uniform if literal is None else frozenset(range(var.aval.ndim)),
            literal=literal,
            compact=values[0] if places is not None and places == sorted(places) else None,
            transposed=values[0] if is_flip else None,
            is_total=is_total,
            is_timed=any(value.is_timed for value in values),
        )
        results.append(result)
    return results


def _literal(equation: Equation, values: Sequence[Shared], dtype: np.dtype) -> float | None:
    """The number that the result holds everywhere, if that is known."""
    keeps_numbers = equation.name in LAYOUTS or equation.name == "convert_element_type"
    literals = {value.literal for value in values}
    if not keeps_numbers or len(literals) != 1 or (literal := values[0].literal) is None:
        return None
    if is_integer(dtype):
        fits = literal.is_integer() and np.iinfo(dtype).min <= literal <= np.iinfo(dtype).max
        return literal + 0.0 if fits and abs(literal) < _INEXACT else None
    is_real = jnp.issubdtype(dtype, jnp.floating) or dtype == np.bool_
    return float(np.asarray(literal).astype(dtype)) if is_real else None


def uniform_axes(equation: Equation, of_inputs: Sequence[frozenset[int]]) -> frozenset[int]:
    """The axes along which the result repeats, given those along which the inputs do."""
    everywhere = frozenset(range(equation.outputs[0].aval.ndim))

    def repeats(index: int, axis: int) -> bool:
        shape = equation.inputs[index].aval.shape
        return not shape or shape[axis] == 1 or axis in of_inputs[index]

    if equation.name == "iota":
        return everywhere - {equation.params["dimension"]}
    if equation.name == "transpose":
        order = enumerate(equation.params["permutation"])
        return frozenset(place for place, axis in order if repeats(0, axis))
    if equation.name == "broadcast_in_dim":
        places = enumerate(equation.params["broadcast_dimensions"])
        return everywhere - {int(place) for axis, place in places if not repeats(0, axis)}
    is_alike = len(equation.outputs) == 1 and equation.name in ELEMENTWISE | IDENTITIES
    inputs = range(len(equation.inputs))
    return frozenset(a for a in everywhere if is_alike and all(repeats(i, a) for i in inputs))


def _is_linear(name: str, values: Sequence[Shared]) -> bool:
    """Whether adding up over the steps first gives the same."""
    totals = [value.is_total for value in values]
    if name in ("mul", "dot_general"):
        return sum(totals) == 1
    if name == "div":
        return totals == [True, False]
    if name in ("dynamic_slice", "dynamic_update_slice", "scatter-add"):  # Of a sliced weight.
        values = [value for value in values if not is_integer(value.dtype)]
    elif name == "select_n" and not totals[0]:
        values = values[1:]
    elif name not in (*LAYOUTS, "add", "add_any", "sub", "neg", "reduce_sum"):
        return False
    return all(value.is_total or value.literal == 0 for value in values)
