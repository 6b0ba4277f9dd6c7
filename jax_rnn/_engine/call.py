"""A checked call of a stack: what is static about it, and its arrays."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_rnn._base.rounding import Narrow
from jax_rnn._base.types import Implementation, Shape
from jax_rnn._cells import Cell, cell_of
from jax_rnn._cells.gated import GatedCell
from jax_rnn._cells.layer_norm import LayerNormParams
from jax_rnn._cells.rounded import with_rounded_products
from jax_rnn._cells.varied import VariedCell
from jax_rnn._params import Carry, StackParams
from jax_rnn._spec import Spec


@dataclasses.dataclass(frozen=True)
class Options:
    """The options of `research.rnn`. Rates of dropout are zero unless the call has a key."""

    layer_norm: bool = False
    zoneout: tuple[float, ...] = ()  # One rate for each array in a cell's carry, or none.
    recurrent_dropout: float = 0.0
    return_carries: bool = False
    input_dropout: float = 0.0
    epsilon: float = 1e-5

    def inside_the_loop(self) -> list[str]:
        """The names of those in use that a hand-written kernel would have to know."""
        names = ("layer_norm", "zoneout", "recurrent_dropout", "return_carries")
        return [name for name in names if getattr(self, name)]


@dataclasses.dataclass(frozen=True)
class Call:
    """All that is static about a call.

    When a call is cut into layers, directions or chunks of time, each piece gets its own `spec`.
    Kernels read sizes from their operands: `batch_shape` and `steps` are the user's, before any
    cutting, `vmap` or sharding.
    """

    spec: Spec
    batch_shape: Shape
    steps: int
    dtype: np.dtype  # Of the outputs.
    state_dtype: np.dtype  # Of sums and cell states: at least float32.
    has_lengths: bool
    has_mask: bool
    has_resets: bool
    time_major: bool  # Swapping the operands' batch and time axes would cost no copy.
    checkpoint_every: int | None
    precision: str | None  # JAX's default matmul precision where the call was traced.
    implementation: Implementation  # What the user asked for.
    options: Options = Options()
    resets_partly: bool = False  # Whether `reset_carry` has a None.
    product_dtype: Narrow | None = None  # What the factors of matrix products are rounded to.
    is_packed: bool = False  # Whether each cell's parameters are a `PackedCell`.

    @property
    def is_varied(self) -> bool:
        """Whether the options make its cell a `VariedCell`."""
        return bool(
            self.options.layer_norm or self.options.zoneout or self.options.recurrent_dropout
        )

    @property
    def cell(self) -> Cell[Any]:
        """The spec's cell, with the options that change its step."""
        cell, options = cell_of(self.spec), self.options
        if self.is_varied:
            assert isinstance(cell, GatedCell)
            cell = VariedCell(self.spec, cell, options.epsilon, options.zoneout)
        return with_rounded_products(cell, self.product_dtype) if self.product_dtype else cell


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
    norms: tuple[LayerNormParams, ...] | None = None
