"""Flags that are traced numbers, which `as_flags` cannot refuse: a wrong one makes its row NaN."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import lax

from jax_rnn._base.types import PyTree


def as_booleans(flags: PyTree) -> PyTree:
    """What `as_flags` returned, or a tree of such, as booleans."""
    return jax.tree.map(lambda leaf: leaf if leaf.dtype == bool else leaf > 0, flags)


def wrong_rows(flags: Iterable[jax.Array | None], time_axis: int) -> jax.Array | None:
    """The rows with a negative or NaN flag, `[*batch]`. None if the flags' types rule those out."""
    wrong = None
    for array in flags:
        if array is not None and array.dtype != bool:
            has_wrong_flag = ~(array >= 0).all(time_axis)
            wrong = has_wrong_flag if wrong is None else wrong | has_wrong_flag
    return wrong


def with_nan_results(flags: Iterable[jax.Array | None], time_axis: int, results: PyTree) -> PyTree:
    """A final carry and outputs, which have time where the flags do, with the wrong rows NaN."""
    wrong, (final, outputs) = wrong_rows(flags, time_axis), results
    return with_nan_rows(wrong, final), with_nan_rows(wrong, outputs, time_axis)


def with_nan_rows(wrong: jax.Array | None, tree: PyTree, time_axis: int | None = None) -> PyTree:
    """Makes those rows NaN in each leaf that can hold it. Leaves may have a `time_axis`."""
    if wrong is None:
        return tree
    rows = wrong if time_axis is None else jnp.expand_dims(wrong, time_axis)

    def spoil(leaf: jax.Array) -> jax.Array:
        if not jnp.issubdtype(leaf.dtype, jnp.inexact):
            return leaf
        if jnp.iscomplexobj(leaf):
            return lax.complex(spoil(leaf.real), spoil(leaf.imag))
        # A product, unlike a select, makes the gradients NaN too.
        return leaf * jnp.where(jnp.expand_dims(rows, range(rows.ndim, leaf.ndim)), jnp.nan, 1.0)

    return jax.tree.map(spoil, tree)
