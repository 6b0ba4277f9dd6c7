"""The masks of dropout and zoneout. They are drawn before a call is cut up or sent to a backend,
so that a key gives the same ones everywhere."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_rnn._base.rows import at_least_float32
from jax_rnn._base.types import PyTree, Shape
from jax_rnn._cells import cell_of
from jax_rnn._engine.call import Call


class Noise(NamedTuple):
    """Masks that have the batch axes first. A field is empty if its kind of noise is off."""

    kept: tuple[jax.Array | None, ...] = ()  # Of each layer's input, at each step.
    held: tuple[PyTree, ...] = ()  # Of the arrays of each cell's carry, at each step.
    kept_features: tuple[jax.Array, ...] = ()  # Of each layer's input, for the whole call.
    kept_units: tuple[jax.Array, ...] = ()  # Of each cell's `h`, for the whole call.


def draw(call: Call, key: jax.Array | None) -> Noise:
    """Each mask has a numbered stream of the key, which fixes what a seed gives."""
    if key is None:
        return Noise()
    spec, options, batch = call.spec, call.options, call.batch_shape
    layers, widths = spec.num_layers, spec._widths()

    def keep(key: jax.Array, rate: float, *shape: int) -> jax.Array:
        return jax.random.bernoulli(key, 1 - rate, (*batch, *shape))

    def stream(index: int) -> jax.Array:
        return jax.random.fold_in(key, index)

    noise = Noise()
    if spec.dropout and layers > 1:
        kept = (keep(stream(n - 1), spec.dropout, call.steps, widths[n]) for n in range(1, layers))
        noise = noise._replace(kept=(None, *kept))
    if rate := options.input_dropout:
        features = (keep(stream(layers + n), rate, 1, widths[n]) for n in range(layers))
        noise = noise._replace(kept_features=tuple(features))
    if not (options.zoneout or options.recurrent_dropout):
        return noise

    sizes = [leaf.shape[0] for leaf in jax.tree.leaves(cell_of(spec).carry_types(()))]
    keys = [jax.random.split(stream(2 * layers + n), 1 + len(sizes)) for n in range(spec.num_cells)]

    def hold(key: jax.Array, rate: float, size: int) -> jax.Array | None:
        return jax.random.bernoulli(key, rate, (*batch, call.steps, size)) if rate else None

    if rate := options.recurrent_dropout:
        noise = noise._replace(kept_units=tuple(keep(own[0], rate, sizes[-1]) for own in keys))
    if options.zoneout:
        held = (list(map(hold, own[1:], options.zoneout, sizes)) for own in keys)
        noise = noise._replace(held=tuple(held))
    return noise


def apply(kept: jax.Array, x: jax.Array, rate: float) -> jax.Array:
    """Zeroes what is not kept, and scales the rest so that the mean stays."""
    scale = 1 / (1 - rate) if rate < 1 else 0.0
    # In a half type the scale itself would be rounded, which biases every value the same way.
    scaled = (x.astype(at_least_float32(x.dtype)) * scale).astype(x.dtype)
    return jnp.where(kept, scaled, 0)


def drop(key: jax.Array, x: jax.Array, rate: float, mask_shape: Shape | None = None) -> jax.Array:
    """Draws a mask and applies it."""
    return apply(jax.random.bernoulli(key, 1 - rate, mask_shape or x.shape), x, rate)
