"""The rule for gathers and scatters whose indices are known, which only move columns.

JAX makes them of `x.at[:, :4].set(y)`, and older JAX of `x[:, ::2]` and `x[:, -1]` too.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jax_rnn._base.types import Shape
from jax_rnn._compiler.emitter import Unsupported
from jax_rnn._compiler.front.equations import Equation
from jax_rnn._compiler.front.rows import Axes, Builder, MixesRows, Rows, Value, with_ones
from jax_rnn._compiler.ir import nodes as ir
from jax_rnn._compiler.ir.shared import Shared


class Irregular(Exception):
    """The indices are out of range, repeat or differ by row, so they are taken for data."""


class _Windows(NamedTuple):
    """Where a part, which is gathered or scattered, lies in the whole array."""

    pairs: dict[int, int]  # For each axis of the part that spans a window, the whole's axis.
    indexed: Sequence[int]  # The whole's axes that the last axis of `starts` has a number for.
    starts: np.ndarray  # Its other axes are the part's other axes.

    def places(self, part: Shape, whole: Shape) -> np.ndarray:
        """For each element of the part, its flat place in the whole."""
        grids = np.indices(part, sparse=True)
        outer = [grid for axis, grid in enumerate(grids) if axis not in self.pairs]
        coordinates = [np.zeros(part, int) for _ in whole]
        for axis, of_whole in self.pairs.items():
            coordinates[of_whole] += grids[axis]
        for number, of_whole in enumerate(self.indexed):
            coordinates[of_whole] += self.starts[(*outer, number)]
        try:
            return np.asarray(np.ravel_multi_index(coordinates, whole))
        except ValueError:
            raise Irregular from None


def _windows(equation: Equation) -> _Windows:
    rank, starts = equation.inputs[0].aval.ndim, list(equation.indices.values())
    if equation.name.startswith("dynamic"):
        return _Windows({axis: axis for axis in range(rank)}, range(rank), np.array(starts))
    spanning, dropped, indexed, *batching = equation.params["dimension_numbers"]
    if any(batching):
        raise Irregular
    kept = [axis for axis in range(rank) if axis not in dropped]
    return _Windows(dict(zip(map(int, spanning), kept, strict=True)), indexed, *starts)


def apply(builder: Builder, equation: Equation, whole: Value, part: Value | None = None) -> Rows:
    """Without a `part` to scatter, it gathers one."""
    windows, dtype = _windows(equation), equation.outputs[0].aval.dtype
    whole_shape = equation.inputs[0].aval.shape
    part_shape = (equation.outputs if part is None else equation.inputs)[-1].aval.shape
    axes, part_axes = _batch_axes(windows, whole, part)
    if any(whole_shape[a] != part_shape[b] for a, b in zip(axes, part_axes, strict=True)):
        raise MixesRows
    columns = builder.as_rows(whole, axes).columns
    builder.check(part_shape := with_ones(part_shape, part_axes), dtype)
    places = windows.places(part_shape, columns.shape)
    if part is None:
        return Rows(np.asarray(columns.ravel()[places]), part_axes, dtype)
    if len(np.unique(places)) < places.size:
        raise Irregular
    new, result = builder.as_rows(part, part_axes).columns, columns.flatten()
    if equation.name == "scatter-add":
        if dtype == np.bool_:
            raise Unsupported("adds booleans")
        new = builder.map(ir.Map("add"), [np.asarray(result[places]), new], dtype)
    result[places] = new
    return Rows(result.reshape(columns.shape), axes, dtype)


def _batch_axes(windows: _Windows, whole: Value, part: Value | None) -> tuple[Axes, Axes]:
    of_whole = {b: a for a, b in windows.pairs.items()}
    try:
        if isinstance(whole, Shared) and isinstance(part, Rows):
            return tuple(windows.pairs[axis] for axis in part.axes), part.axes
        assert isinstance(whole, Rows)
        return whole.axes, tuple(of_whole[axis] for axis in whole.axes)
    except KeyError:
        raise Irregular from None
