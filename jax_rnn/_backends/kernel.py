"""What a native kernel must provide to become an implementation."""

import abc
import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_rnn._flat import from_flat
from jax_rnn._params import Params
from jax_rnn._spec import Spec


@dataclasses.dataclass(frozen=True)
class Call:
    """All that is static about a call.

    When a call is cut into layers, directions or chunks of time, each piece gets its own `spec`
    and `time_major`. Kernels read sizes from their operands: `batch_shape` and `steps` are the
    user's, before any cutting, `vmap` or sharding.
    """

    spec: Spec
    batch_shape: tuple[int, ...]
    steps: int
    dtype: np.dtype  # Of the outputs.
    state_dtype: np.dtype  # Of sums and cell states: at least float32.
    has_lengths: bool
    has_mask: bool
    has_resets: bool
    time_major: bool  # Swapping the operands' batch and time axes would cost no copy.
    checkpoint_every: int | None
    precision: str | None  # JAX's default matmul precision where the call was traced.
    implementation: str | None  # What the user asked for.


class Operands(NamedTuple):
    """A kernel's arguments: G groups of B rows, with every float in `Kernel.compute_dtype`.

    The groups come from `vmap`. The weights hold W sets, where W divides G, and group `g` uses set
    `g // (G / W)`. Neither G, B nor T is zero.
    """

    weights: Any  # What `Kernel.pack` returned, with a leading axis W on each leaf.
    inputs: Any  # [G, B, T, features]. Skipped steps may hold NaN.
    carry: Any  # Leaves [G, B, features].
    mask: Any  # [G, B, T] bool, or None. Without `Call.has_mask`, each row's real steps come first.
    restarts: Any  # [G, B, T, directions] bool, or None: zero the carry before this real step.


class Results(NamedTuple):
    """What a kernel computes, or cotangents of it."""

    carry: Any
    outputs: Any  # [G, B, T, spec.output_size], zero at skipped steps.


class Gradients(NamedTuple):
    """Tangents or cotangents of the operands that have them. None stands for unwanted or zero."""

    weights: Any
    inputs: Any
    carry: Any


class Kernel(abc.ABC):
    """A forward and backward pair. `autodiff` makes it work under every JAX transformation."""

    name: str
    platform: str  # As JAX's lowering spells it.
    fuses_layers: bool = False  # Otherwise it is given one layer at a time.
    max_steps: int | None = None  # Longer sequences are given in chunks.
    # Whether a row's residuals mean the same wherever the row stands. If not, `backward` only gets
    # what `forward` made for the very same groups and rows, running it again if need be.
    separable: bool = True

    @abc.abstractmethod
    def unavailable(self) -> str | None:
        """Loads the kernel on first use. Returns why that failed, or None."""

    @abc.abstractmethod
    def refusal(self, call: Call) -> str | None:
        """Why it does not serve the call, or None. Reads like "it has no projection"."""

    def distrust(self, call: Call, operands: Operands) -> str | None:
        """A last check while lowering, given operands' shapes: why not to run, or None.

        It may compute, in a fresh thread. `explain` calls it too.
        """
        return None

    @abc.abstractmethod
    def describe(self, call: Call) -> str:
        """A few words for `explain` on what runs."""

    @abc.abstractmethod
    def compute_dtype(self, call: Call) -> np.dtype:
        """The type that weights, inputs and carry are cast to."""

    def pack(self, spec: Spec, params: Params | jax.Array) -> Any:
        """Turns parameters, a tuple or a flat vector, into the kernel's weights, differentiably."""
        return params if isinstance(params, tuple) else from_flat(spec, params)

    def unpack(self, spec: Spec, weights: Any) -> Params:
        """Parameters with which the scan, given `spec`, computes what the kernel does."""
        return weights

    @abc.abstractmethod
    def residual_types(self, call: Call, steps: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        """What `forward` saves for each row, as integer arrays. Must not need a device."""

    @abc.abstractmethod
    def infer(self, call: Call, operands: Operands) -> Results:
        """Runs forward and saves nothing. Here W equals G."""

    @abc.abstractmethod
    def forward(self, call: Call, operands: Operands) -> tuple[Results, tuple[jax.Array, ...]]:
        """Runs forward, and also returns the residuals, each `[G, B, ...]`. Here W equals G."""

    @abc.abstractmethod
    def backward(
        self,
        call: Call,
        operands: Operands,
        outputs: jax.Array,
        residuals: tuple[jax.Array, ...],
        cotangents: Results,
        *,
        for_weights: bool,
        for_inputs: bool,
    ) -> Gradients:
        """Runs backward. `cotangents.outputs` is None for zeros, and may hold NaN at skipped steps.

        The weights' gradients have a leading axis G: one for each group. What was not asked for
        may be None.
        """
