"""A forward and a backward pass, as the transformations see them."""

import abc
import enum
import functools
import warnings
from typing import Generic, NamedTuple, Protocol, Self, TypeVar

import jax

from jax_rnn._base.types import Implementation, PyTree
from jax_rnn._transforms.flow import Flow, Leaf


class Operands(NamedTuple):
    """A kernel's arguments: G groups of B rows.

    The groups come from `vmap`. The weights hold W sets, where W divides G, and group `g` uses set
    `g // (G / W)`. Neither G, B nor T is zero, and `weights` and `inputs` each hold an array.
    """

    weights: PyTree  # Leaves [W, ...].
    inputs: PyTree  # Leaves [G, B, T, features]. Skipped steps may hold NaN.
    carry: PyTree  # Leaves [G, B, features].
    mask: PyTree  # [G, B, T] bool, or None.
    restarts: PyTree  # [G, B, T, directions] bool, or None: reset the carry before this real step.
    fixed: PyTree = None  # Leaves [G, B, features]: constants of a row, such as a reset's carry.


class Results(NamedTuple):
    """What a kernel computes, or cotangents of it."""

    carry: PyTree
    outputs: PyTree  # Leaves [G, B, T, features], zero at skipped steps.


class PerOperand(NamedTuple):
    """Something for each operand that has derivatives. None stands for unwanted or zero."""

    weights: PyTree
    inputs: PyTree
    carry: PyTree
    fixed: PyTree = None


class HandOn(enum.Enum):
    """Who takes over derivatives that a kernel does not serve."""

    TO_SUCCESSOR = enum.auto()
    TO_SCAN = enum.auto()  # What stopped this kernel would stop any other.


class Request(Protocol):
    """What is static about a call. It is hashable."""

    @property
    def implementation(self) -> Implementation:
        """What the user asked for."""

    @property
    def precision(self) -> str | None:
        """JAX's default matmul precision where the call was traced."""


RequestT = TypeVar("RequestT", bound=Request)


class Kernel(abc.ABC, Generic[RequestT]):
    """`autodiff` makes one of these work under every JAX transformation."""

    name: str
    platform: str | None  # As JAX's lowering spells it. None if the kernel is plain JAX.
    # Whether a row's residuals mean the same wherever the row stands. If not, `backward` only gets
    # what `forward` made for the very same groups and rows, running it again if need be.
    separable: bool = True

    def __repr__(self) -> str:
        return self.name

    @abc.abstractmethod
    def define(self, call: RequestT, operands: Operands, hand_on: bool = False) -> Results:
        """The same results by the scan, for operands without their first axis.

        With `hand_on`, they come from the next backend that serves the call. That is plain JAX too.
        """

    @abc.abstractmethod
    def output_types(self, call: RequestT, operands: Operands) -> PyTree:
        """The shapes and types of the outputs for one row and step."""

    def distrust(self, call: RequestT, operands: Operands) -> str | None:
        """A last check while lowering, given operands' shapes: why not to run, or None.

        It may compute, in a fresh thread. `explain` calls it too.
        """
        return None

    def distrust_backward(self, call: RequestT, operands: Operands) -> str | None:
        """The same for `backward`. It must give a reason wherever `distrust` does."""
        return self.distrust(call, operands)

    def flow(self, operands: Operands) -> Flow:
        """Which operands reach which results. By default there is one output, and all reach all."""
        counts = {f: len(jax.tree.leaves(getattr(operands, f))) for f in PerOperand._fields}
        return Flow.dense((Leaf(f, n) for f in counts for n in range(counts[f])), outputs=1)

    def for_gradients(self, call: RequestT, moving: PerOperand) -> Self | HandOn:
        """The kernel whose `backward` serves these operands.

        Each field of `moving` has a bool for each leaf, true if it has a tangent at any step.
        """
        return self

    def for_cotangents(self, used: Results) -> Self | HandOn:
        """The kernel whose `backward` takes cotangents of these results alone.

        It reads the residuals of this one.
        """
        return self

    @abc.abstractmethod
    def residual_types(self, call: RequestT, steps: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        """What `forward` saves for each row. Must not need a device."""

    @abc.abstractmethod
    def infer(self, call: RequestT, operands: Operands) -> Results:
        """Runs forward and saves nothing. Here W equals G."""

    @abc.abstractmethod
    def forward(self, call: RequestT, operands: Operands) -> tuple[Results, tuple[jax.Array, ...]]:
        """Runs forward, and also returns the residuals, each `[G, B, ...]`. Here W equals G."""

    @abc.abstractmethod
    def backward(
        self,
        call: RequestT,
        operands: Operands,
        outputs: PyTree,
        residuals: tuple[jax.Array, ...],
        cotangents: Results,
        wanted: PerOperand,
    ) -> PerOperand:
        """Runs backward. An unused result's cotangent is None. Skipped steps' may hold NaN.

        The weights' gradients have a leading axis G: one for each group. Each field of `wanted`
        has a bool for each leaf, and a field or a leaf that is not wanted may be None.
        """


@functools.cache
def warn_once(name: str, reason: str) -> None:
    """Tells the user that a kernel which should have run does not."""
    warnings.warn(
        f'jax_rnn runs a slower implementation in place of its "{name}" kernel: {reason}.',
        RuntimeWarning,
        stacklevel=2,
    )


def cannot_run(name: str, reason: str) -> ValueError:
    """The error for a named implementation that does not serve the call."""
    return ValueError(
        f'implementation="{name}" cannot run this call: {reason}. Pass implementation=None to get '
        "the fastest one that can."
    )


def wrong_platform(needed: str | None, platform: str) -> str | None:
    """Why what runs on the `needed` platform cannot run on `platform`, or None."""
    return (
        None if needed in (None, platform) else f"it runs on the platform {needed}, not {platform}"
    )
