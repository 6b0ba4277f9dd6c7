"""Puts a matrix in the order in which the kernel's threads load it. XLA does that for each call."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

from jax_rnn._backends.cuda.layout import Layout
from jax_rnn._backends.cuda.planes import LookedUp, Multiplied, Plane, Product, of_origin


def in_fragments(layout: Layout, product: Product, matrix: jax.Array) -> jax.Array:
    """From `[depth, columns]` to a vector. ffi/cuda/kernel/products.cuh explains its order."""
    place, team, own = layout.products[product], layout.plan.team, layout.plan.own

    def by_block(array: jax.Array, start: int, width: int) -> jax.Array:
        """A plane's part of the first axis, as `[team, own units, ...]`."""
        part = _padded(array[start : start + width], team * own(width))
        return part.reshape(team, own(width), *array.shape[1:])

    def columns_of(plane: Plane, start: int) -> jax.Array:
        if plane.width == 1:  # Every block needs it.
            return jnp.broadcast_to(matrix[:, start], (team, own(1), len(matrix)))
        return by_block(matrix.T, start, plane.width)

    results = of_origin(place.starts, Multiplied).items()
    by_output = jnp.concatenate([columns_of(plane, each.start) for plane, each in results], 1)
    by_depth = by_output.transpose(2, 0, 1)
    widths = [plane.width for plane, _ in place.operand.starts]
    starts = itertools.accumulate(widths, initial=0)
    planes = [
        by_block(by_depth, start, width) for start, width in zip(starts, widths, strict=False)
    ]
    if place.scatters:  # A block has its own units of the operand, and every block's outputs.
        blocks = jnp.concatenate(planes, 1).reshape(team, -1, team * place.own_outputs)
    else:
        whole = [plane.reshape(-1, team, place.own_outputs) for plane in planes]
        blocks = jnp.concatenate(whole).swapaxes(0, 1)

    (across, tiles, chunks), down = place.tiling, place.tiling.down
    words, outputs = (down, chunks, 4, 2, 2, product.format.per_word), (across, tiles, 8, 2)
    blocks = _padded(blocks.astype(product.format.dtype), team, np.prod(words), np.prod(outputs))
    # Block; warp down, chunk, t, half, word, number in it; warp across, tile, g, output.
    return jnp.einsum("bdcthwnaigo->bcihdagtwon", blocks.reshape(team, *words, *outputs)).ravel()


def _padded(array: jax.Array, *sizes: int | np.integer) -> jax.Array:
    """With zeros, to these sizes of its first axes."""
    missing = [(0, int(size) - has) for size, has in zip(sizes, array.shape, strict=False)]
    return jnp.pad(array, missing + [(0, 0)] * (array.ndim - len(sizes)))


def places(layout: Layout) -> dict[LookedUp, np.ndarray]:
    """For each look-up, where in a row of its round's table it finds its columns."""
    found = {}
    for each, place in zip(layout.step.rounds, layout.rounds, strict=True):
        starts = dict(place.table.starts)
        for plane, origin in of_origin(each.results, LookedUp).items():
            words = np.concatenate([starts[p] + np.arange(p.width) for p in plane.inputs])
            found[origin] = words[origin.columns].astype(np.int32).ravel()
    return found
