"""Checks of pytrees of arrays: parameters, carries, and what a step returns."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_rnn._base.types import PyTree, Shape, TreeDef
from jax_rnn._checks.arrays import as_array, as_float_array, is_float

_KINDS = (jnp.bool, jnp.integer, jnp.floating, jnp.complexfloating)


def as_arrays(name: str, tree: PyTree) -> PyTree:
    """Returns the tree with JAX arrays for leaves."""

    def convert(path: jax.tree_util.KeyPath, leaf: object) -> jax.Array:
        if isinstance(leaf, jax.Array):  # PRNG keys among them.
            return leaf
        return jnp.asarray(as_array(name + jax.tree_util.keystr(path), leaf))

    return jax.tree.map_with_path(convert, tree)


def as_tree_like(name: str, tree: object, types: PyTree, advice: str) -> PyTree:
    """Returns `tree` with arrays for leaves, or raises unless it has the shapes of `types`.

    A float of any width stands for another.
    """
    structure: TreeDef
    wanted, structure = jax.tree.flatten_with_path(types)

    def mismatch() -> TypeError:
        return TypeError(
            f"`{name}` has the structure {jax.tree.structure(tree)}, but the spec needs "
            f"{structure}. {advice}"
        )

    def check(path: jax.tree_util.KeyPath, like: jax.Array, leaf: PyTree) -> jax.Array:
        where = name + jax.tree_util.keystr(path)
        if hasattr(leaf, "_fields"):  # NumPy would stack a named tuple's arrays.
            raise mismatch()
        array = as_float_array(where, leaf) if is_float(like) else as_arrays(where, leaf)
        if np.shape(array) != like.shape:
            raise ValueError(
                f"`{where}` has shape {np.shape(array)}, but needs {like.shape}. {advice}"
            )
        return array

    try:
        leaves = structure.flatten_up_to(tree)
    except (TypeError, ValueError):
        raise mismatch() from None
    return structure.unflatten([check(*item, a) for item, a in zip(wanted, leaves, strict=True)])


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
    came: TreeDef = jax.tree.structure(new)
    if came != (wanted := jax.tree.structure(old)):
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


def as_reset_carry(reset_carry: PyTree, carry: PyTree) -> PyTree:
    """Returns what a reset restores, in the carry's shapes and types. None keeps a leaf."""

    def fill(path: jax.tree_util.KeyPath, fresh: object, like: PyTree) -> PyTree:
        if fresh is None:
            return jax.tree.map(lambda _: None, like)
        name = f"reset_carry{jax.tree_util.keystr(path)}"
        return _broadcast(name, as_arrays(name, fresh), like)

    structure: TreeDef
    with_paths, structure = jax.tree.flatten_with_path(
        reset_carry, is_leaf=lambda leaf: leaf is None
    )
    try:
        pairs = list(zip(with_paths, structure.flatten_up_to(carry), strict=True))
        fits = all(leaf is None or hasattr(like, "shape") for (_, leaf), like in pairs)
    except (TypeError, ValueError):
        fits = False
    if not fits:
        raise TypeError(
            f"`reset_carry` has the structure {jax.tree.structure(reset_carry)}, but `carry` has "
            f"{jax.tree.structure(carry)}."
        )
    return structure.unflatten([fill(*item, like) for item, like in pairs])


def as_padding(padding_value: PyTree, inputs: PyTree) -> PyTree:
    """Returns a scalar for each leaf of `inputs`, or None if none is given."""
    if padding_value is None:
        return None

    def check(value: object) -> jax.Array:
        array = as_array("padding_value", value)
        if array.shape != ():
            raise ValueError(f"`padding_value` must hold scalars, but has shape {array.shape}.")
        return array

    scalars = jax.tree.map(check, padding_value)
    try:
        return jax.tree.broadcast(scalars, inputs)
    except ValueError:
        raise TypeError(
            f"`padding_value` has the structure {jax.tree.structure(scalars)}, but must be one "
            f"number, or one for each part of `inputs`, {jax.tree.structure(inputs)}."
        ) from None


def is_key(leaf: jax.Array) -> bool:
    """Whether the array holds typed PRNG keys."""
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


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


def cast_floats(tree: PyTree, dtype: np.dtype) -> PyTree:
    """Casts the leaves that are real floats, and leaves the others."""
    return jax.tree.map(lambda leaf: leaf.astype(dtype) if is_float(leaf) else leaf, tree)
