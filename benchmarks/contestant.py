"""The jitted calls that are timed. Weights are always arguments, never constants."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import timing
from cases import Case

import jax_rnn

Apply: TypeAlias = Callable[..., Any]  # (weights, inputs, ...) -> outputs


def ours(case: Case, **options: Any) -> Apply:
    """The public call. A third argument holds further array options."""

    def apply(params: Any, inputs: Any, arrays: dict[str, Any] | None = None) -> Any:
        return jax_rnn.rnn(case.spec, params, inputs, **(arrays or {}), **options)[1]

    return apply


def gradient_of(apply: Apply) -> Apply:
    """The weights' gradient of the sum of squared outputs."""
    return jax.grad(lambda *arguments: jnp.sum(jnp.square(apply(*arguments))))


def jax_runner(apply: Apply, *arguments: Any, gradient: bool) -> timing.Run:
    """Inference, or a gradient step."""
    return timing.jitted(gradient_of(apply) if gradient else apply, *arguments)
