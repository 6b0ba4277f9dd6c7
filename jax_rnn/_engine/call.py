"""A checked call of a stack: what is static about it, and its arrays."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from jax_rnn._base.types import Implementation
from jax_rnn._engine.settings import Settings
from jax_rnn._engine.wrappers import ByWrapper, Recorder, Wrapper
from jax_rnn._params import Carry, StackParams
from jax_rnn._spec import Spec


@dataclasses.dataclass(frozen=True)
class Call:
    """All that is static about a call of a stack.

    When a call is cut into layers, directions or chunks of time, each piece gets its own `spec`.
    The sizes in `settings` stay the user's.
    """

    spec: Spec
    settings: Settings
    dtype: np.dtype  # Of the outputs.
    state_dtype: np.dtype  # Of sums and cell states: at least float32.
    has_lengths: bool
    has_mask: bool
    has_resets: bool
    resets_partly: bool  # Whether `reset_carry` has a None.
    is_packed: bool  # Whether each cell's parameters are a `PackedCell`.
    wrappers: tuple[Wrapper, ...]  # Around each cell, the innermost first.

    @property
    def recorders(self) -> list[Recorder]:
        """The wrappers that add a result."""
        return [wrapper for wrapper in self.wrappers if isinstance(wrapper, Recorder)]

    # These two make it a kernel's `Request`, as `Settings` is.

    @property
    def implementation(self) -> Implementation:
        return self.settings.implementation

    @property
    def precision(self) -> str | None:
        return self.settings.precision


class Arguments(NamedTuple):
    """The arrays of a call, in the user's layout."""

    params: StackParams | jax.Array
    inputs: jax.Array
    carry: Carry | None
    lengths: jax.Array | None
    mask: jax.Array | None
    resets: jax.Array | None
    reset_carry: Carry | None
    dropout_key: jax.Array | None
    wrapper_weights: tuple[ByWrapper, ...]  # One entry a cell, or none.
