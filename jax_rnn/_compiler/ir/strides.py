"""Finds the order in a table of columns, so that it need not be followed one column at a time."""

import bisect
from typing import NamedTuple

import numpy as np


class Run(NamedTuple):
    """Consecutive columns, or one repeated."""

    start: int
    width: int
    repeated: bool


class Axis(NamedTuple):
    """One axis of a table that is a strided view."""

    size: int
    stride: int


def count_breaks(columns: np.ndarray) -> int:
    """How often a column is neither the one before it nor the next: the cost of gathering."""
    steps = np.diff(columns.ravel())
    return int(np.count_nonzero((steps != 0) & (steps != 1)))


def worth_copying(columns: np.ndarray) -> int:
    """Up to so many runs are copied faster than the columns are gathered one by one."""
    return max(8, columns.size // 16)


def runs_of(columns: np.ndarray, most: int) -> list[Run] | None:
    """The columns as a few runs, or None if that takes more than `most`."""
    if count_breaks(columns) >= most:
        return None
    flat = columns.ravel()
    steps = np.diff(flat)
    ends = [*np.flatnonzero(np.diff(steps)) + 1, len(steps)]  # Of the stretches of equal steps.
    runs: list[Run] = []
    at = 0
    while at < len(flat):
        step = steps[at] if at < len(steps) else None
        width = int(ends[bisect.bisect(ends, at)]) - at + 1 if step in (0, 1) else 1
        runs.append(Run(int(flat[at]), width, bool(step == 0)))
        at += width
    return runs if len(runs) <= most else None


def axes_of(columns: np.ndarray) -> list[Axis] | None:
    """The axes of a table that only transposes and broadcasts consecutive columns, or None."""
    axes: list[Axis] = []
    while len(columns) > 1:
        stride = int(columns[1] - columns[0])
        changes = np.flatnonzero(np.diff(columns) != stride)
        size = int(changes[0]) + 1 if len(changes) else len(columns)
        if len(columns) % size or (np.diff(columns.reshape(-1, size)) != stride).any():
            return None
        axes.insert(0, Axis(size, stride))
        columns = columns[::size]
    covered = 1
    for size, stride in sorted(
        (axis for axis in axes if axis.stride), key=lambda axis: axis.stride
    ):
        if stride != covered:
            return None
        covered *= size
    return axes
