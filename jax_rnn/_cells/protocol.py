"""All that the rest of the library knows of a cell: its parameters, its carry and its step."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_rnn._base.types import PyTree, Shape
from jax_rnn._spec import Spec, SpecT

Method = TypeVar("Method", bound=Callable[..., PyTree])

_ALL_ZEROS: set[Callable[..., PyTree]] = set()


def all_zeros(zero_carry: Method) -> Method:
    """Marks a `zero_carry` that gives only zeros. One that overrides it does not inherit that."""
    _ALL_ZEROS.add(zero_carry)
    return zero_carry


@dataclasses.dataclass(frozen=True)
class Cell(abc.ABC, Generic[SpecT]):
    """One cell of a stack, in any layer and direction. A new one needs `init` and `step`."""

    spec: SpecT

    @abc.abstractmethod
    def init(self, key: jax.Array, input_size: int, dtype: np.dtype) -> PyTree:
        """Draws the parameters."""

    @abc.abstractmethod
    def step(self, params: PyTree, carry: PyTree, x: jax.Array) -> tuple[PyTree, jax.Array]:
        """Advances `[rows, ...]` arrays by one step, and returns the carry and the output."""

    @all_zeros
    def zero_carry(self, batch_shape: Shape, dtype: np.dtype) -> PyTree:
        """The carry at the start of a sequence."""
        return jnp.zeros((*batch_shape, self.spec.hidden_size), dtype)

    @property
    def starts_at_zero(self) -> bool:
        """Whether `zero_carry` is known to be all zeros, which makes resets a little cheaper."""
        return type(self).zero_carry in _ALL_ZEROS


@functools.singledispatch
def cell_of(spec: Spec) -> Cell[Any]:
    """The cell that a spec describes."""
    raise TypeError(
        f"`spec` is a {type(spec).__name__}, which describes no cell. For a cell of your own, "
        "use CustomSpec."
    )


CellType = TypeVar("CellType", bound=type[Cell[Any]])


def register(spec_type: type[Spec]) -> Callable[[CellType], CellType]:
    """Makes a class the cell of this type of spec."""

    def decorate(cell_type: CellType) -> CellType:
        cell_of.register(spec_type, cell_type)
        return cell_type

    return decorate
