"""Arrays with the batch first: their layout on an explicit mesh, and the type of their sums."""

from typing import TypeVar, cast

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from jax_rnn._base.sharding import explicit_axes
from jax_rnn._base.tracing import has_tracers

Tree = TypeVar("Tree")


def reshape_rows(array: Array, axes: int, shape: tuple[int, ...]) -> Array:
    """Reshapes the first `axes` axes to `shape`. The first new one is split as the rows were."""
    split, shape = explicit_axes(array), (*shape, *array.shape[axes:])
    if not any(split):
        return array.reshape(shape)
    rest = split[axes:]
    spec = PartitionSpec(split[0], *[None] * (len(shape) - len(rest) - 1), *rest)
    return lax.reshape(array, shape, out_sharding=jax.typeof(array).sharding.update(spec=spec))


def split_rows_like(tree: Tree, *others: object, gather_rest: bool = False) -> Tree:
    """On an explicit mesh, splits each leaf's rows as the first split leaf of `others` does.

    A loop's carry must keep its layout, so a start that is on one device has to be split first.
    With `gather_rest`, the leaves' other axes become whole.
    """
    split = [leaf for leaf in jax.tree.leaves(others) if any(explicit_axes(leaf))]
    if not split:
        return tree
    rows = next(filter(None, (explicit_axes(leaf)[0] for leaf in split)), None)

    def place(leaf: Array) -> Array:
        rest = (None if gather_rest else axis for axis in explicit_axes(leaf)[1:])
        return _reshard(leaf, (rows, *rest), split[0])

    return jax.tree.map(place, tree)


def laid_out_like(tree: Tree, other: Tree) -> Tree:
    """On an explicit mesh, splits each leaf as the same leaf of `other` is split."""

    def place(leaf: Array, like: Array) -> Array:
        axes = explicit_axes(like)
        return _reshard(leaf, axes, like if any(axes) else leaf)

    return jax.tree.map(place, tree, other)


def _reshard(leaf: Array, axes: tuple[object, ...], on_mesh: Array) -> Array:
    if axes == explicit_axes(leaf):
        return leaf
    spec = PartitionSpec(*axes)
    if isinstance(on_mesh, Array) and not has_tracers((leaf, on_mesh)):
        # An eager call may have no mesh set, and then only the array knows its devices.
        return jax.device_put(leaf, cast(jax.NamedSharding, on_mesh.sharding).update(spec=spec))
    return jax.sharding.reshard(leaf, jax.typeof(on_mesh).sharding.update(spec=spec))


def at_least_float32(dtype: DTypeLike) -> np.dtype:
    """Widens a float type without promoting it, which strict promotion would refuse."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)
