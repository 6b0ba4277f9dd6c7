"""Shows, where it can, that a traced step gives each row results that no other row affects.

It follows the batch axes through the equations. Whatever it has no rule for may mix the rows.
"""

import enum
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from jax.extend import core

from jax_rnn._base import compat, custom_rules
from jax_rnn._base.types import Shape
from jax_rnn._transforms import autodiff


class _Place(NamedTuple):
    """Where a batch axis is. A reshape may have joined it with its neighbours."""

    axis: int
    repeats: int  # How often the axis goes through the rows.
    size: int


class _Mixed(enum.Enum):
    MIXED = enum.auto()


# Empty for a value that no row reaches.
_Rows: TypeAlias = tuple[_Place, ...] | _Mixed
# Given an equation, an operand's number and one of its axes: the results' axis, or None if the
# equation works along it.
_AxisRule: TypeAlias = Callable[[Any, int, int], int | None]


class Finding(NamedTuple):
    """What is known of a step."""

    is_apart: bool
    is_safe_at_zero: bool  # Whether it and its derivatives are sure to be finite on zeros.


def examine(jaxpr: Any, by_row: Sequence[bool], batch_shape: Shape) -> Finding:
    """`by_row` says of each constant and argument whether it starts with the batch axes.

    Every result must have them first too, unless no row reaches it.
    """
    first = tuple(_Place(axis, 1, size) for axis, size in enumerate(batch_shape) if size != 1)
    # A lone row is apart from all others, but is followed to see what it goes through.
    operands = [(first or _Mixed.MIXED) if flag else () for flag in by_row]
    walk = _Walk()
    results = walk.jaxpr(jaxpr, operands)
    return Finding(not first or set(results) <= {first, ()}, walk.is_safe_at_zero)


def _joined(values: Iterable[_Rows]) -> _Rows:
    distinct = set(values) - {()}
    return _Mixed.MIXED if len(distinct) > 1 else next(iter(distinct), ())


def _moved(rows: _Rows, move: Callable[[int], int | None]) -> _Rows:
    if isinstance(rows, _Mixed):
        return rows
    places = []
    for place in rows:
        axis = move(place.axis)
        if axis is None:
            return _Mixed.MIXED
        places.append(place._replace(axis=int(axis)))
    return tuple(places)


class _Walk:
    def __init__(self) -> None:
        self.is_safe_at_zero = True

    def jaxpr(self, closed: Any, operands: Sequence[_Rows]) -> list[_Rows]:
        """Without entries for its constants, no row reaches those."""
        jaxpr = getattr(closed, "jaxpr", closed)
        variables = [*jaxpr.constvars, *jaxpr.invars]
        known = dict(zip(variables[len(variables) - len(operands) :], operands, strict=True))

        def read(atom: Any) -> _Rows:
            return () if isinstance(atom, core.Literal) else known.get(atom, ())

        for eqn in jaxpr.eqns:
            values = list(map(read, eqn.invars))
            if any(values):
                known.update(zip(eqn.outvars, self._equation(eqn, values), strict=True))
        return list(map(read, jaxpr.outvars))

    def _equation(self, eqn: Any, operands: list[_Rows]) -> list[_Rows]:
        name, params = eqn.primitive.name, eqn.params
        if (inner := compat.called_jaxpr(eqn) or autodiff.defining_jaxpr(eqn)) is not None:
            return self.jaxpr(inner, operands)
        if name not in _SAFE_AT_ZERO and not (name == "div" and not operands[1]):
            self.is_safe_at_zero = False
        if custom_rules.has_rule(eqn):
            return self.jaxpr(params["call_jaxpr"], operands)
        if name == "cond" and not operands[0]:
            branches = [self.jaxpr(branch, operands[1:]) for branch in params["branches"]]
            return list(map(_joined, zip(*branches, strict=True)))
        if name == "scan":
            return self._scan(eqn, operands)
        if name == "while":
            return self._while(params, operands)
        if name == "custom_linear_solve":  # As `jnp.linalg.solve` makes it.
            lengths = params["const_lengths"]
            solve = operands[lengths.matvec + lengths.vecmat :][: lengths.solve]
            return self.jaxpr(params["jaxprs"].solve, solve + operands[sum(lengths) :])
        if name == "optimization_barrier":
            return operands
        result: _Rows = _Mixed.MIXED
        if name == "reshape" and params["dimensions"] is None:
            result = _reshaped(operands[0], eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape)
        elif rule := AXIS_RULES.get(name):
            result = _joined(
                _moved(rows, lambda axis, number=number: rule(eqn, number, axis))  # type: ignore[misc]
                for number, rows in enumerate(operands)
            )
        return [result] * len(eqn.outvars)

    def _settled(
        self, body: Any, before: list[_Rows], carry: list[_Rows], after: list[_Rows]
    ) -> list[_Rows]:
        """The results of a loop's body, once its carry gains no more rows."""
        while True:
            results = self.jaxpr(body, before + carry + after)
            grown = list(map(_joined, zip(carry, results, strict=False)))
            if grown == carry:
                return carry + results[len(carry) :]
            carry = grown

    def _scan(self, eqn: Any, operands: list[_Rows]) -> list[_Rows]:
        constants, carried = compat.scan_operand_counts(eqn)
        end = constants + carried
        slices = [_moved(rows, lambda axis: axis - 1 if axis else None) for rows in operands[end:]]
        body = eqn.params["jaxpr"]
        results = self._settled(body, operands[:constants], operands[constants:end], slices)
        return results[:carried] + [_moved(r, lambda axis: axis + 1) for r in results[carried:]]

    def _while(self, params: Any, operands: list[_Rows]) -> list[_Rows]:
        start, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = self._settled(params["body_jaxpr"], operands[start:end], operands[end:], [])
        # Under `vmap` each row has a condition of its own, and the carry has those axes first.
        (goes_on,) = self.jaxpr(params["cond_jaxpr"], operands[:start] + carry)
        carry = [_joined([rows, goes_on]) for rows in carry]
        return self._settled(params["body_jaxpr"], operands[start:end], carry, [])


def _reshaped(rows: _Rows, old: Shape, new: Shape) -> _Rows:
    """A batch axis comes through if it lies whole within one of the new axes."""
    if isinstance(rows, _Mixed) or 0 in old:
        return _Mixed.MIXED
    places = []
    for place in rows:
        outer = math.prod(old[: place.axis]) * place.repeats
        for axis, size in enumerate(new):
            repeats, rest = divmod(outer, math.prod(new[:axis]))
            if rest == 0 and repeats != 0 and size % (repeats * place.size) == 0:
                places.append(_Place(axis, repeats, place.size))
                break
    return tuple(places) if len(places) == len(rows) else _Mixed.MIXED


def _axes(eqn: Any, *names: str) -> list[int]:
    values = [eqn.params[name] for name in names]
    return [int(a) for v in values for a in (v if isinstance(v, tuple | list) else [v])]


def _shape(eqn: Any, number: int) -> Shape:
    return eqn.invars[number].aval.shape


def _same(eqn: Any, number: int, axis: int) -> int | None:
    """For an operation that leaves alone each axis whose size it keeps."""
    size = _shape(eqn, number)[axis]
    return axis if all(v.aval.shape[axis : axis + 1] == (size,) for v in eqn.outvars) else None


def _along(parameter: str) -> _AxisRule:
    return lambda eqn, _, axis: None if axis in _axes(eqn, parameter) else axis


def _removing(parameter: str) -> _AxisRule:
    def rule(eqn: Any, number: int, axis: int) -> int | None:
        removed = _axes(eqn, parameter)
        return None if axis in removed else axis - sum(gone < axis for gone in removed)

    return rule


def _all_but_last(count: int) -> _AxisRule:
    """For an operation on each vector or matrix of a batch of them."""

    def rule(eqn: Any, number: int, axis: int) -> int | None:
        return axis if axis < max(var.aval.ndim for var in eqn.invars) - count else None

    return rule


def _pad(eqn: Any, number: int, axis: int) -> int | None:
    return None if any(eqn.params["padding_config"][axis]) else axis


def _window(eqn: Any, number: int, axis: int) -> int | None:
    is_plain = eqn.params["window_dimensions"][axis] == eqn.params["window_strides"][axis] == 1
    return _same(eqn, number, axis) if is_plain and not any(eqn.params["padding"][axis]) else None


def _top_k(eqn: Any, number: int, axis: int) -> int | None:
    return None if axis == eqn.params.get("axis", -1) % len(_shape(eqn, 0)) else axis


def _fft(eqn: Any, number: int, axis: int) -> int | None:
    return axis if axis < len(_shape(eqn, 0)) - len(eqn.params["fft_lengths"]) else None


def _others(rank: int, *taken: Iterable[int]) -> list[int]:
    return [axis for axis in range(rank) if not any(axis in axes for axes in taken)]


def _dot(eqn: Any, number: int, axis: int) -> int | None:
    summed, batch = eqn.params["dimension_numbers"]
    free = [_others(len(_shape(eqn, side)), summed[side], batch[side]) for side in range(2)]
    if axis in batch[number]:
        return list(batch[number]).index(axis)
    if axis in summed[number]:
        return None
    return len(batch[0]) + number * len(free[0]) + free[number].index(axis)


def _convolution(eqn: Any, number: int, axis: int) -> int | None:
    of_input, _, of_result = eqn.params["dimension_numbers"]
    is_batch = number == 0 and axis == of_input[0] and eqn.params["batch_group_count"] == 1
    return of_result[0] if is_batch else None


def _gather(eqn: Any, number: int, axis: int) -> int | None:
    windows, collapsed, _, batching, index_batching = eqn.params["dimension_numbers"]
    by_index = _others(eqn.outvars[0].aval.ndim, windows)
    if number == 1:
        return by_index[axis] if axis < len(by_index) else None
    if axis in batching:
        return by_index[index_batching[batching.index(axis)]]
    if eqn.params["slice_sizes"][axis] != _shape(eqn, 0)[axis]:
        return None
    return windows[_others(len(_shape(eqn, 0)), collapsed, batching).index(axis)]


def _scatter(eqn: Any, number: int, axis: int) -> int | None:
    windows, inserted, _, batching, index_batching = eqn.params["dimension_numbers"]
    if number == 0:
        return axis
    if number == 2 and axis in windows:
        target = _others(len(_shape(eqn, 0)), inserted, batching)[windows.index(axis)]
        return target if _shape(eqn, 0)[target] == _shape(eqn, 2)[axis] else None
    if number == 2:
        axis = _others(len(_shape(eqn, 2)), windows).index(axis)
    return batching[index_batching.index(axis)] if axis in index_batching else None


def _each(names: str, rule: _AxisRule) -> dict[str, _AxisRule]:
    return dict.fromkeys(names.split(), rule)


AXIS_RULES: dict[str, _AxisRule] = {
    **_each(
        """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e
        bitcast_convert_type cbrt ceil clamp clz complex conj convert_element_type copy cos cosh
        digamma div eq erf erf_inv erfc exp exp2 expm1 floor fma ge gt igamma igammac imag
        integer_pow is_finite le le_to lgamma log log1p log2 logistic lt lt_to max min mul mulhi ne
        neg nextafter not one_minus_square or polygamma polynomial population_count pow real
        reduce_precision regularized_incomplete_beta rem round rsqrt select_n shift_left
        shift_right_arithmetic shift_right_logical sign sin sinh sqrt square sub tan tanh xor zeta
        device_put mesh_cast name pvary reshard sharding_constraint stop_gradient
        random_bits random_clone random_fold_in random_gamma random_seed random_split random_unwrap
        random_wrap threefry2x32
        dynamic_slice dynamic_update_slice slice tile""",
        _same,
    ),
    **_each("cumlogsumexp cummax cummin cumprod cumsum split", _along("axis")),
    **_each("concatenate sort", _along("dimension")),
    **_each("rev", _along("dimensions")),
    **_each(
        """argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum
        reduce_xor""",
        _removing("axes"),
    ),
    **_each("reduce squeeze", _removing("dimensions")),
    **_each("unstack", _removing("axis")),
    **_each("reduce_window reduce_window_max reduce_window_min reduce_window_sum", _window),
    **_each("cholesky eig eigh lu qr svd triangular_solve", _all_but_last(2)),
    **_each("lu_pivots_to_permutation", _all_but_last(1)),
    **_each("scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub", _scatter),
    "broadcast_in_dim": lambda eqn, _, axis: eqn.params["broadcast_dimensions"][axis],
    "conv_general_dilated": _convolution,
    "dot_general": _dot,
    "fft": _fft,
    "gather": _gather,
    "pad": _pad,
    "select_and_scatter_add": _window,
    "stack": lambda eqn, _, axis: axis + (axis >= eqn.params["axis"]),
    "top_k": _top_k,
    "transpose": lambda eqn, _, axis: list(eqn.params["permutation"]).index(axis),
}

# Polynomials and bounded functions, of which most gated cells are made.
_SAFE_AT_ZERO = frozenset(
    """add add_any and broadcast_in_dim clamp concatenate convert_element_type copy cos dot_general
    eq ge gt le logistic lt max min mul ne neg not or pad pvary reduce_sum reshape rev select_n sin
    slice split square squeeze stack stop_gradient sub tanh transpose unstack""".split()  # noqa: SIM905
)
