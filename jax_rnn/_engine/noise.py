"""Draws a call's masks before it is cut up or sent to a backend, so that all get the same ones.

Each mask comes from a numbered stream, `fold_in(key, number)`, which fixes what a seed gives. The
numbers below `num_layers` are for the dropout between layers, and the rest are the wrappers'.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_rnn._base.rows import at_least_float32
from jax_rnn._base.types import Shape
from jax_rnn._engine.call import Call
from jax_rnn._engine.wrappers import ByWrapper


class Noise(NamedTuple):
    """Masks that have the batch axes first. A field is empty if there are none of its kind."""

    kept: tuple[jax.Array | None, ...] = ()  # Of each layer's input, at each step.
    row_masks: tuple[ByWrapper, ...] = ()  # One entry a cell.
    step_masks: tuple[ByWrapper, ...] = ()  # One entry a cell.


def draw(call: Call, key: jax.Array | None) -> Noise:
    """The masks of the spec's dropout and of the call's wrappers."""
    if key is None:
        return Noise()
    row_masks, step_masks = [], []
    for index in range(call.spec.num_cells):
        masks = {wrapper.name: wrapper.draw(call, key, index) for wrapper in call.wrappers}
        row_masks.append({name: mask.by_row for name, mask in masks.items()})
        step_masks.append({name: mask.by_step for name, mask in masks.items()})
    return Noise(_between_layers(call, key), tuple(row_masks), tuple(step_masks))


def _between_layers(call: Call, key: jax.Array) -> tuple[jax.Array | None, ...]:
    spec, leading = call.spec, (*call.settings.batch_shape, call.settings.steps)
    if not spec.dropout or spec.num_layers == 1:
        return ()
    kept = [
        jax.random.bernoulli(jax.random.fold_in(key, stream), 1 - spec.dropout, (*leading, width))
        for stream, width in enumerate(spec._widths()[1:-1])
    ]
    return None, *kept


def apply(kept: jax.Array, x: jax.Array, rate: float) -> jax.Array:
    """Zeroes what is not kept, and scales the rest so that the mean stays."""
    scale = 1 / (1 - rate) if rate < 1 else 0.0
    # In a half type the scale itself would be rounded, which biases every value the same way.
    scaled = (x.astype(at_least_float32(x.dtype)) * scale).astype(x.dtype)
    return jnp.where(kept, scaled, 0)


def drop(key: jax.Array, x: jax.Array, rate: float, mask_shape: Shape | None = None) -> jax.Array:
    """Draws a mask and applies it."""
    return apply(jax.random.bernoulli(key, 1 - rate, mask_shape or x.shape), x, rate)
