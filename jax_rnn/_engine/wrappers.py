"""The interface of an option that wraps each cell of a stack. `research` has such wrappers."""

import abc
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar, NamedTuple, TypeAlias

import jax

from jax_rnn._base.types import PyTree
from jax_rnn._params import Carry

if TYPE_CHECKING:
    from jax_rnn._engine.call import Call

# `(params, carry, x) -> (carry, y)`, as `Cell.step`.
CellStep: TypeAlias = Callable[..., tuple[PyTree, jax.Array]]
ByWrapper: TypeAlias = dict[str, PyTree]  # Arrays for one cell, by their wrapper's name.


class Masks(NamedTuple):
    """A wrapper's noise for one cell."""

    by_row: PyTree = None  # `[*batch, ...]`: the same at every step.
    by_step: PyTree = None  # `[*batch, time, ...]`, of which a step is given its own.


class Wrapper:
    """A frozen dataclass that holds no arrays. Each method does nothing by default.

    The engine keeps its weights and masks, and cuts and shards them with the rest of the call.
    """

    name: ClassVar[str]  # The argument that turns it on.
    # If not, it acts only between layers, and a hand-written kernel can run each of those.
    acts_in_the_loop: ClassVar[bool] = True

    def draw(self, call: "Call", key: jax.Array, cell_index: int) -> Masks:
        """One cell's masks, from a numbered stream of the call's key. See `noise`."""
        return Masks()

    def layer_input(self, x: jax.Array, row_mask: PyTree) -> jax.Array:
        """Changes a layer's `[rows, time, features]` input, given the mask of its first cell."""
        return x

    def wrap(self, call: "Call", step: CellStep, weights: PyTree, masks: Masks) -> CellStep:
        """Changes a cell's step."""
        return step


class Recorder(Wrapper, abc.ABC):
    """A wrapper that adds a result to the call, from what it records after each step."""

    @abc.abstractmethod
    def record(self, carry: PyTree) -> PyTree:
        """What to keep of a cell's new carry, as `[rows, ...]` arrays."""

    @abc.abstractmethod
    def result(
        self, call: "Call", initial: Carry, records: tuple[PyTree, ...], mask: jax.Array | None
    ) -> PyTree:
        """Makes `[rows, time, ...]` arrays of each cell's records, which are zero where skipped."""
