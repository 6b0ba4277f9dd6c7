"""Recognizes a hand-written cell of the form that `matrix_scan` runs, so that `explain` can say so.

It only advises, so it looks at the outline alone: a matrix in the carry, whose next value is
linear in it and gains an outer product.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend import core

from jax_rnn._base import compat
from jax_rnn._cells.matrix_step import is_in_matrix_step
from jax_rnn._engine.loop import Arrays, Loop

_ADVICE = (
    ". The cell adds an outer product to a matrix in its carry, which `jax_rnn.matrix_scan` runs "
    "much faster if it is linear attention or the delta rule"
)
_SUMS = ("add", "sub")
_KEEP_THE_FORM = ("convert_element_type", "neg", "reshape", "transpose")
_PRODUCTS = ("mul", "dot_general")
_LINEAR = (*_SUMS, *_KEEP_THE_FORM, "broadcast_in_dim", "reduce_sum", "slice", "squeeze")


@dataclasses.dataclass(frozen=True, eq=False)
class _Value:
    """An array of the step, and how it was made."""

    shape: tuple[int, ...]
    carries: frozenset[int] = frozenset()  # The leaves of the carry that it depends on.
    nonlinear: frozenset[int] = frozenset()  # Those of them in which it may not be linear.
    equation: Any = None
    operands: Sequence["_Value"] = ()

    @property
    def made_by(self) -> str | None:
        return None if self.equation is None else self.equation.primitive.name


def advice(loop: Loop, arrays: Arrays) -> str:
    """What to add to the line of `explain`, which for most cells is nothing."""
    return _ADVICE if _has_a_matrix_state(loop, arrays) else ""


def _has_a_matrix_state(loop: Loop, arrays: Arrays) -> bool:
    """Whether some leaf of the carry is updated as `matrix_scan` updates its state."""
    jaxpr, count = loop.cell.jaxpr, len(jax.tree.leaves(arrays.carry))
    arguments = [
        _Value(var.aval.shape, frozenset({number} if number < count else ()))
        for number, var in enumerate(loop.cell.variables[1])
    ]
    for number, new in enumerate(_follow(jaxpr, arguments)[:count]):
        if len(new.shape) >= len(loop.settings.batch_shape) + 2 and number not in new.nonlinear:
            terms = list(_terms(new))
            gains = [term for term in terms if _is_outer_product(term)]
            kept = [term for term in terms if number in term.carries and term not in gains]
            if gains and kept == [arguments[number]]:
                return True
    return False


def _follow(jaxpr: Any, arguments: Sequence[_Value]) -> list[_Value]:
    """The results, seen through calls of `jit`."""
    known = dict(zip(jaxpr.invars[len(jaxpr.invars) - len(arguments) :], arguments, strict=True))

    def read(var: Any) -> _Value:
        is_known = not isinstance(var, core.Literal) and var in known
        return known[var] if is_known else _Value(var.aval.shape)

    for eqn in jaxpr.eqns:
        operands = list(map(read, eqn.invars))
        if (called := compat.called_jaxpr(eqn)) is not None:
            results = _follow(getattr(called, "jaxpr", called), operands)
        else:
            results = [_made(getattr(var.aval, "shape", ()), eqn, operands) for var in eqn.outvars]
        known.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _made(shape: tuple[int, ...], eqn: Any, operands: Sequence[_Value]) -> _Value:
    carries = frozenset[int]().union(*(operand.carries for operand in operands))
    nonlinear = frozenset[int]().union(*(operand.nonlinear for operand in operands))
    if eqn.primitive.name in _PRODUCTS:
        nonlinear |= operands[0].carries & operands[1].carries
    elif eqn.primitive.name not in _LINEAR:
        nonlinear = carries
    return _Value(shape, carries, nonlinear, eqn, operands)


def _terms(value: _Value) -> Iterator[_Value]:
    """The matrices that add up to the value, without the numbers and vectors that scale them."""
    pending, seen = [value], set()
    while pending:
        if (value := pending.pop()) in seen:
            continue
        seen.add(value)
        matrices = [operand for operand in value.operands if all(_spans(operand))]
        is_scaled = value.made_by in ("mul", *_KEEP_THE_FORM) and len(matrices) == 1
        if value.made_by in _SUMS or is_scaled:
            pending += matrices
        else:
            yield value


def _spans(value: _Value) -> tuple[bool, ...]:
    """For each of the last two axes, whether the value differs along it."""
    sizes = value.shape
    if value.made_by == "broadcast_in_dim":
        axes = value.equation.params["broadcast_dimensions"]
        source = dict(zip(axes, value.operands[0].shape, strict=True))
        sizes = tuple(source.get(axis, 1) for axis in range(len(sizes)))
    return tuple(size != 1 for size in (1, 1, *sizes)[-2:])


def _is_outer_product(value: _Value) -> bool:
    """Whether it is one of the user's."""
    if value.made_by not in _PRODUCTS or is_in_matrix_step(value.equation):
        return False
    if value.made_by == "dot_general":
        (summed, _), _ = value.equation.params["dimension_numbers"]
        return all(value.operands[0].shape[axis] == 1 for axis in summed)
    spans = sorted(map(_spans, value.operands))
    return value.made_by == "mul" and spans == [(False, True), (True, False)]
