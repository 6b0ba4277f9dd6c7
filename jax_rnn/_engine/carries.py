"""Checks of the carries of cells that users write."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_rnn._checks import as_array
from jax_rnn._types import PyTree, Shape

_KINDS = (jnp.bool, jnp.integer, jnp.floating, jnp.complexfloating)


def as_arrays(name: str, tree: PyTree) -> PyTree:
    """Returns the tree with JAX arrays for leaves."""

    def convert(path: jax.tree_util.KeyPath, leaf: object) -> jax.Array:
        if isinstance(leaf, jax.Array):  # PRNG keys among them.
            return leaf
        return jnp.asarray(as_array(name + jax.tree_util.keystr(path), leaf))

    return jax.tree.map_with_path(convert, tree)


def as_pair(result: object, *, function: str, name: str = "carry") -> tuple[PyTree, PyTree]:
    """Returns what a step function gave, if that is a state and an output."""
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"`{function}` must return ({name}, y), but gave {type(result).__name__}.")
    return result[0], result[1]


def check_batch_axes(name: str, tree: PyTree, leading: Shape, advice: str) -> None:
    """Raises unless every leaf's shape starts with `leading`."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        if leaf.shape[: len(leading)] != leading:
            raise ValueError(
                f"`{name}{jax.tree_util.keystr(path)}` has shape {leaf.shape}, but must start with "
                f"{leading}, as the inputs do. {advice}"
            )


def as_next_carry(new: PyTree, old: PyTree, *, function: str, name: str = "carry") -> PyTree:
    """Returns the state that a step gave, in the types of the state that it was given.

    Floats may be rounded, but an integer is only cast to a type that holds all its values. A leaf
    that the step passed through is returned as it is.
    """
    came, wanted = jax.tree.structure(new), jax.tree.structure(old)
    if came != wanted:  # type: ignore[operator]
        raise TypeError(
            f"The {name} that `{function}` returns has the structure {came}, but `{name}` has "
            f"{wanted}. It must return ({name}, y), in that order."
        )

    def convert(path: jax.tree_util.KeyPath, leaf: jax.Array, like: jax.Array) -> jax.Array:
        if leaf.shape != like.shape or not _keeps_values(leaf.dtype, like.dtype):
            raise ValueError(
                f"`{function}` turned `{name}{jax.tree_util.keystr(path)}` from {like.dtype} "
                f"{like.shape} into {leaf.dtype} {leaf.shape}. A {name} must keep its shape, and "
                "start in a type that holds what the step gives."
            )
        return leaf if leaf.dtype == like.dtype else leaf.astype(like.dtype)

    return jax.tree.map_with_path(convert, as_arrays(name, new), old)


def _keeps_values(source: np.dtype, target: np.dtype) -> bool:
    def both(kind: type) -> bool:
        return jnp.issubdtype(source, kind) and jnp.issubdtype(target, kind)

    if source == target or both(jnp.floating) or both(jnp.complexfloating):
        return True
    return both(jnp.integer) and np.can_cast(source, target)


def as_reset_leaves(reset_carry: PyTree, carry: PyTree) -> list[jax.Array | None]:
    """What a reset restores in each leaf of `carry`, in its shape and type. None keeps it."""

    def fill(path: jax.tree_util.KeyPath, given: object, like: PyTree) -> list[jax.Array | None]:
        leaves = jax.tree.leaves(like)
        if given is None:
            return [None] * len(leaves)
        name = f"reset_carry{jax.tree_util.keystr(path)}"
        if len(leaves) != 1 or leaves[0] is not like:
            raise TypeError(
                f"`{name}` is one array, but the carry has the structure "
                f"{jax.tree.structure(like)} there."
            )
        return [_broadcast(name, as_arrays(name, given), like)]

    given, structure = jax.tree.flatten_with_path(reset_carry, is_leaf=lambda leaf: leaf is None)
    try:
        parts = structure.flatten_up_to(carry)
    except (TypeError, ValueError):
        raise TypeError(
            f"`reset_carry` has the structure {jax.tree.structure(reset_carry)}, but `carry` has "
            f"{jax.tree.structure(carry)}."
        ) from None
    return [leaf for item, like in zip(given, parts, strict=True) for leaf in fill(*item, like)]


def _broadcast(name: str, leaf: jax.Array, like: jax.Array) -> jax.Array:
    if leaf.dtype != like.dtype:
        if not _widens_or_rounds(leaf.dtype, like.dtype):
            raise TypeError(
                f"`{name}` has type {leaf.dtype}, which the carry's {like.dtype} cannot hold. "
                "Give both the same type."
            )
        leaf = leaf.astype(like.dtype)
    try:
        return jnp.broadcast_to(leaf, like.shape)
    except ValueError:
        raise ValueError(
            f"`{name}` has shape {leaf.shape}, which does not broadcast to the carry's "
            f"{like.shape}."
        ) from None


def _widens_or_rounds(source: np.dtype, target: np.dtype) -> bool:
    """Whether a cast stays within its kind of number, or goes up to a more general one."""
    return any(
        jnp.issubdtype(source, kind) and jnp.issubdtype(target, wider)
        for index, kind in enumerate(_KINDS)
        for wider in _KINDS[index:]
    )
