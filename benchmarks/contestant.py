"""The jitted calls that are timed. Weights are always arguments, never constants."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import jax.numpy as jnp

import jax_rnn
from benchmarks import timing
from benchmarks.cases import Case
from jax_rnn._base.types import Implementation

if TYPE_CHECKING:  # It imports Flax, which only some benchmarks need.
    from benchmarks.cell_zoo import Cell

Apply: TypeAlias = Callable[..., Any]  # (weights, inputs, ...) -> outputs


def ours(case: Case, **options: Any) -> Apply:
    """The public call. A third argument holds further array options."""

    def apply(params: Any, inputs: Any, arrays: dict[str, Any] | None = None) -> Any:
        return jax_rnn.rnn(case.spec, params, inputs, **(arrays or {}), **options)[1]

    return apply


def by_unroll(
    cell: "Cell", implementation: Implementation, params: Any, inputs: Any, resets: Any
) -> Any:
    """`cell_zoo.own_scan` by `unroll`."""
    step = functools.partial(cell.step, params)
    options: Any = {"resets": resets, "time_major": True, "implementation": implementation}
    return jax_rnn.unroll(step, cell.carry, inputs, **options)[1]


def gradient_of(apply: Apply) -> Apply:
    """The weights' gradient of the sum of squared outputs."""
    return jax.grad(lambda *arguments: jnp.sum(jnp.square(apply(*arguments))))


def jax_runner(apply: Apply, *arguments: Any, gradient: bool) -> timing.Run:
    """Inference, or a gradient step."""
    return timing.jitted(gradient_of(apply) if gradient else apply, *arguments)
