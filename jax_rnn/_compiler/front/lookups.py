"""The rule for gathers and scatters whose indices are data: a token's embedding, or an edge list.

The whole array is taken for a list of entries. Its indexed axes say which entry is meant, and its
other axes lie within one. So each window becomes a few entries, whose numbers are computed.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_rnn._base.types import Shape
from jax_rnn._compiler.emitter import Unsupported
from jax_rnn._compiler.front.equations import Equation
from jax_rnn._compiler.front.rows import Axes, Builder, MixesRows, Rows, Value, with_ones
from jax_rnn._compiler.ir import nodes as ir
from jax_rnn._compiler.ir.operations import is_integer
from jax_rnn._compiler.ir.shared import Shared, as_total

# Applies a function of arrays to values, and gives its one result.
Translate: TypeAlias = Callable[[Callable[..., jax.Array], Sequence[Value]], Value]

_READS = ("gather", "dynamic_slice")
_OUT_OF_RANGE = -1


class _Access(NamedTuple):
    """How the part that is read or written lies in the whole array."""

    whole: Shape
    part: Shape
    spanning: dict[int, int]  # For each axis of the whole that the window spans, the part's.
    indexed: tuple[int, ...]  # The whole's axes that a start is given for.
    paired: dict[int, int]  # For each axis of the whole that has its own starts, their axis.
    clips: bool  # Otherwise a window that is out of range is filled, or dropped.

    @property
    def outer(self) -> list[int]:
        """The part's axes that are those of the starts."""
        return [axis for axis in range(len(self.part)) if axis not in self.spanning.values()]

    def window(self, axis: int) -> int:
        """Its size along an axis of the whole."""
        return self.part[self.spanning[axis]] if axis in self.spanning else 1

    def leading(self, batch: Axes) -> list[int]:
        """The whole's axes that tell entries apart."""
        axes = [a for a in range(len(self.whole)) if a not in batch]
        return [a for a in axes if a in self.paired or self.window(a) < self.whole[a]]


def _access(equation: Equation) -> _Access:
    whole, is_read = equation.inputs[0].aval.shape, equation.name in _READS
    if equation.name.startswith("dynamic"):
        part = (equation.outputs[0] if is_read else equation.inputs[1]).aval.shape
        axes = tuple(range(len(whole)))
        return _Access(whole, part, dict(zip(axes, axes, strict=True)), axes, {}, clips=True)
    part = (equation.outputs[0] if is_read else equation.inputs[-1]).aval.shape
    numbers = [tuple(map(int, axes)) for axes in equation.params["dimension_numbers"]]
    windows, dropped, indexed, batching, of_starts = numbers
    kept = [axis for axis in range(len(whole)) if axis not in dropped + batching]
    mode = equation.params["mode"].name  # If bounds are promised, XLA clips reads and drops writes.
    clips = mode == "CLIP" or (is_read and mode == "PROMISE_IN_BOUNDS")
    spanning, paired = zip(kept, windows, strict=True), zip(batching, of_starts, strict=True)
    return _Access(whole, part, dict(spanning), indexed, dict(paired), clips)


def apply(
    builder: Builder, equation: Equation, values: Sequence[Value], translate: Translate
) -> Value:
    """`values` holds the indices too, in their places."""
    access, (whole, *starts) = _access(equation), values
    part = None
    if equation.name not in _READS:
        part = starts.pop(0 if equation.name == "dynamic_update_slice" else -1)
    if 0 in access.whole + access.part:
        raise Unsupported("indexes an array that is empty")
    axes = _batch_axes_of_the_part(access, whole, starts, part)
    whole_axes = _batch_axes_of_the_whole(access, axes)
    start_axes = tuple(access.outer.index(axis) for axis in axes if axis in access.outer)
    if len(start_axes) not in (0, len(axes)):
        raise MixesRows
    starts = [_lined_up(builder, each, start_axes) for each in starts]

    leading = access.leading(whole_axes or ())
    within = [axis for axis in range(len(access.whole)) if axis not in leading]
    if math.prod(access.whole[axis] for axis in leading) >= 2**31:
        raise Unsupported("indexes more entries than 32 bits can count")
    numbers = translate(functools.partial(_entry_numbers, access, leading), starts)
    indices = builder.as_rows(numbers, start_axes).columns
    # The part's axes, in the order of the entries and then of what lies within one.
    order = access.outer + [access.spanning[a] for a in leading + within if a in access.spanning]
    shape = tuple(with_ones(access.part, axes)[axis] for axis in order)
    size, dtype = math.prod(shape) // indices.size, equation.outputs[0].aval.dtype

    is_table = isinstance(whole, Shared) and not whole.is_timed and not whole_axes
    if whole_axes is None and not is_table:
        raise Unsupported("indexes an array that all rows share, and that changes between steps")
    if part is not None:
        entries = builder.as_rows(part, axes).columns.transpose(order)
        if whole_axes is None:
            assert isinstance(whole, Shared)
            return _total(builder, equation, whole, [indices, entries], size, leading + within)
    elif is_table:
        assert isinstance(whole, Shared)
        if whole.is_total:
            raise MixesRows
        flat = functools.partial(_flat, leading + within)
        op = ir.Lookup(size, whole.derive(flat, (math.prod(whole.shape),)))
        node = builder.extra(op, [indices], math.prod(shape), dtype)
        return _read(builder, equation, access, node, indices, shape, order, axes)

    assert whole_axes is not None
    columns = builder.as_rows(whole, whole_axes).columns.transpose(leading + within)
    if part is None:
        node = builder.extra(ir.Take(size), [indices, columns], math.prod(shape), dtype)
        return _read(builder, equation, access, node, indices, shape, order, axes)
    put = ir.Put(size, adds=equation.name == "scatter-add")
    if put.adds and dtype == np.bool_:
        raise Unsupported("adds booleans")
    node = builder.extra(put, [indices, entries, columns], columns.size, dtype)
    result = builder.view(node, columns.shape).transpose(np.argsort(leading + within))
    return Rows(result, whole_axes, dtype)


def _flat(order: Sequence[int], array: jax.Array) -> jax.Array:
    return jnp.transpose(array, order).ravel()


def _lined_up(builder: Builder, starts: Value, axes: Axes) -> Value:
    """XLA works out the entries' numbers from starts that no row or step changes."""
    is_fixed = isinstance(starts, Shared) and not starts.is_timed and not axes
    return starts if is_fixed else builder.as_rows(starts, axes)


def _batch_axes_of_the_part(
    access: _Access, whole: Value, starts: Sequence[Value], part: Value | None
) -> Axes:
    of_starts = dict(enumerate(access.outer))
    of_whole = access.spanning | {axis: of_starts[own] for axis, own in access.paired.items()}
    places = {part.axes} if isinstance(part, Rows) else set()
    for value, moved in ((whole, of_whole), *((each, of_starts) for each in starts)):
        if isinstance(value, Rows):
            if not set(value.axes) <= set(moved):
                raise MixesRows
            places.add(tuple(moved[axis] for axis in value.axes))
    if len(places) > 1:
        raise MixesRows
    return places.pop()


def _batch_axes_of_the_whole(access: _Access, of_part: Axes) -> Axes | None:
    """None if it is one table for all rows."""
    sources = {own: axis for axis, own in access.spanning.items()}
    sources |= {access.outer[own]: axis for axis, own in access.paired.items()}
    if of_part and not set(of_part) & set(sources):
        return None
    if any(a not in sources or access.whole[sources[a]] != access.part[a] for a in of_part):
        raise MixesRows
    return tuple(sources[axis] for axis in of_part)


def _entry_numbers(access: _Access, leading: list[int], *starts: jax.Array) -> jax.Array:
    """For each start, and then each place in its window along the leading axes."""
    outer = tuple(access.part[axis] for axis in access.outer)
    if starts and starts[0].ndim:
        count = len(access.indexed)
        starts = tuple(lax.index_in_dim(starts[0], n, len(outer), False) for n in range(count))
    sizes = [access.whole[axis] for axis in leading]
    strides = {axis: math.prod(sizes[n + 1 :]) for n, axis in enumerate(leading)}
    first, is_inside = jnp.zeros(outer, np.int32), []
    for axis, start in zip(access.indexed, starts, strict=True):
        most = min(access.whole[axis] - access.window(axis), jnp.iinfo(start.dtype).max)
        clipped = lax.clamp(start.dtype.type(0), start, start.dtype.type(most))
        is_inside.append(clipped == start)
        if axis in strides:
            first += clipped.astype(np.int32) * strides[axis]
    for axis, own in access.paired.items():
        if axis in strides:
            first += lax.broadcasted_iota(np.int32, outer, own) * strides[axis]
    spanned = [axis for axis in leading if axis in access.spanning]
    shape = outer + tuple(map(access.window, spanned))

    def spread(array: jax.Array) -> jax.Array:
        return lax.broadcast_in_dim(array, shape, range(len(outer)))

    numbers = spread(first)
    for place, axis in enumerate(spanned, len(outer)):
        numbers += lax.broadcasted_iota(np.int32, shape, place) * strides[axis]
    if access.clips or not is_inside:
        return numbers
    is_in_range = spread(functools.reduce(lax.bitwise_and, is_inside))
    return lax.select(is_in_range, numbers, jnp.full(shape, _OUT_OF_RANGE, np.int32))


def _read(
    builder: Builder,
    equation: Equation,
    access: _Access,
    node: ir.Node,
    indices: np.ndarray,
    shape: Shape,
    order: list[int],
    axes: Axes,
) -> Rows:
    entries = builder.view(node, (indices.size, -1))
    if not access.clips:
        marker = builder.constant(np.array(_OUT_OF_RANGE, np.int32))
        is_outside = builder.map(ir.Map("eq"), [indices.reshape(-1, 1), marker], np.dtype(bool))
        filler = builder.constant(_fill_value(equation, node.dtype))
        entries = builder.map(ir.Map("select_n"), [is_outside, entries, filler], node.dtype)
    return Rows(entries.reshape(shape).transpose(np.argsort(order)), axes, node.dtype)


def _fill_value(equation: Equation, dtype: np.dtype) -> np.ndarray:
    """`lax.gather` has put its default in place of None."""
    value = equation.params["fill_value"]
    if value is None or (is_integer(dtype) and not isinstance(value, int | np.integer)):
        raise Unsupported("has a value of `fill_value` that cannot be compiled")
    return np.asarray(value).astype(dtype)


def _total(
    builder: Builder,
    equation: Equation,
    whole: Shared,
    views: list[np.ndarray],
    size: int,
    order: list[int],
) -> Shared:
    """The gradient of a table."""
    is_sum = equation.name == "scatter-add" and jnp.issubdtype(whole.dtype, jnp.floating)
    if not is_sum or not (whole.is_total or whole.literal == 0):
        raise MixesRows
    node = builder.extra(ir.SumByIndex(size), views, math.prod(whole.shape), whole.dtype)
    stored = tuple(whole.shape[axis] for axis in order)
    added = as_total(node).derive(
        lambda array: array.reshape(stored).transpose(np.argsort(order)), whole.shape
    )
    if not whole.is_total:
        return added
    return Shared(whole.shape, whole.dtype, lax.add, (whole, added), is_total=True)
