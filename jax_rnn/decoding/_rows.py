"""Row-by-row operations that the decoders share."""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from jax_rnn._sharding import explicit_axes

Tree = TypeVar("Tree")


def select_rows(flags: Array, on_true: Tree, on_false: Tree) -> Tree:
    """Chooses each row from one of two pytrees. A leaf that both share is returned as it is."""

    def select(a: Array, b: Array) -> Array:
        return a if a is b else jnp.where(jnp.expand_dims(flags, range(1, a.ndim)), a, b)

    return jax.tree.map(select, on_true, on_false)


def split_rows_like(tree: Tree, *others: object, gather_rest: bool = False) -> Tree:
    """On an explicit mesh, splits each leaf's rows as the first split leaf of `others` does.

    A loop's carry must keep its layout, so a start that is on one device has to be split first.
    With `gather_rest`, the leaves' other axes become whole.
    """
    split = [leaf for leaf in jax.tree.leaves(others) if any(explicit_axes(leaf))]
    if not split:
        return tree
    rows = next(filter(None, (explicit_axes(leaf)[0] for leaf in split)), None)
    sharding = jax.typeof(split[0]).sharding

    def place(leaf: Array) -> Array:
        axes = explicit_axes(leaf)
        wanted = (rows, *(None if gather_rest else axis for axis in axes[1:]))
        if wanted == axes:
            return leaf
        return jax.sharding.reshard(leaf, sharding.update(spec=PartitionSpec(*wanted)))

    return jax.tree.map(place, tree)


def at_least_float32(dtype: DTypeLike) -> np.dtype:
    """Widens a float type without promoting it, which strict promotion would refuse."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def log_probabilities(logits: Array) -> Array:
    """Normalizes logits in at least float32.

    A logit of -inf stays -inf, even if all do. Those of +inf share all of their row's probability.
    One NaN makes NaN of every token in its row that is not banned.
    """
    logits = logits.astype(at_least_float32(logits.dtype))
    banned, certain = logits == -jnp.inf, logits == jnp.inf
    outranked = certain.any(-1, keepdims=True) & (logits < jnp.inf)
    logits = jnp.where(outranked, -jnp.inf, logits)
    logits = jnp.where(certain | banned.all(-1, keepdims=True), 0, logits)
    return jnp.where(banned, -jnp.inf, jax.nn.log_softmax(logits))


def pick(values: Array, indices: Array) -> Array:
    """Returns one entry of the last axis of `values` for each of `indices`."""
    return jnp.take_along_axis(values, indices[..., None], -1)[..., 0]
