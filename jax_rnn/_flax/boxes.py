"""Flax's partitioning metadata, which an initializer hands over as a box around its array."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import jax

from jax_rnn._base.types import PyTree
from jax_rnn._checks.arrays import check_initializer
from jax_rnn._params import Initializer

AxisNames: TypeAlias = Sequence[str | tuple[str, ...] | None]
Box: TypeAlias = Callable[[jax.Array], PyTree]  # Puts Flax's metadata around a stored array.
# From one name for each axis of the drawn array to one for each axis of the stored array.
Rename: TypeAlias = Callable[[AxisNames], AxisNames]


@dataclasses.dataclass(frozen=True)
class Boxing:
    """How one of Flax's two APIs annotates an array."""

    # Splits what an initializer gave into the array and, if it has one, a box with new names.
    open: Callable[[PyTree, Rename], tuple[jax.Array, Box | None]]
    with_names: Callable[[AxisNames], Box]


def renamed(names: AxisNames, ndim: int, rename: Rename) -> AxisNames:
    """Applies `rename` to names that may leave out the last axes."""
    return rename((*names, *[None] * (ndim - len(names))))


def transposed(names: AxisNames) -> AxisNames:
    """Initializers draw `[in, out]` matrices, as Flax's do, and cells store `[out, in]` ones."""
    return names[::-1]


def draw_kernels(
    draw: Callable[[Initializer], Mapping[str, jax.Array]],
    kernel_init: Initializer,
    boxing: Boxing,
    constants: Sequence[str] = (),
) -> dict[str, PyTree]:
    """Calls `draw` with an initializer that gives bare arrays, then boxes all but `constants`.

    An array that is not a matrix gets only the name of the output axis, on its last axis.
    """
    check_initializer("kernel_init", kernel_init)
    drawn: list[PyTree] = []

    def unboxed(*arguments: PyTree) -> jax.Array:
        drawn.append(kernel_init(*arguments))
        return boxing.open(drawn[-1], tuple)[0]

    def in_box(array: jax.Array) -> PyTree:
        def rename(names: AxisNames) -> AxisNames:
            return names if array.ndim == 2 else (*[None] * (array.ndim - 1), names[-1])

        box = boxing.open(drawn[-1], rename)[1]
        return array if box is None else box(array)

    return {name: a if name in constants else in_box(a) for name, a in draw(unboxed).items()}
