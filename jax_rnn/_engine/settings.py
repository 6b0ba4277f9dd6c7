"""What is static about running over time, whatever the cell."""

import dataclasses

from jax_rnn._base.rounding import Narrow
from jax_rnn._base.types import Implementation, Shape


@dataclasses.dataclass(frozen=True)
class Settings:
    """A call's settings, from its checks down to the kernel.

    Kernels read sizes from their operands, since a call may be cut into chunks, mapped or sharded.
    """

    batch_shape: Shape
    steps: int
    time_major: bool  # Whether arrays that span time have it first in memory.
    reverse: bool
    checkpoint_every: int | None
    precision: str | None  # JAX's default matmul precision where the call was traced.
    product_dtype: Narrow | None  # What the factors of matrix products are rounded to.
    implementation: Implementation  # What the user asked for.
    widened_from: str | None = None  # The half type of a layer's arrays, if they had one.

    @property
    def time_axis(self) -> int:
        """Where the user's arrays have time."""
        return 0 if self.time_major else len(self.batch_shape)
