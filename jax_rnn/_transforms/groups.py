"""Moves rows between groups, as `vmap` and shared weights require. See `Operands`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import batching

from jax_rnn._transforms.kernel import Operands


def count(tree: Any) -> int:
    """The length of the leading axis: the groups of data, or the sets of weights."""
    return jax.tree.leaves(tree)[0].shape[0]


def regroup(rows: Any, groups: int) -> Any:
    """Deals the same rows, in order, into another number of groups."""
    return jax.tree.map(
        lambda a: a.reshape(groups, len(a) * a.shape[1] // groups, *a.shape[2:]), rows
    )


def joined(operands: Operands, groups: int) -> Operands:
    """The same operands, with their rows dealt into another number of groups."""
    return Operands(operands.weights, *regroup(operands[1:], groups))


def for_each(function: Callable[..., Any], *arguments: Any) -> Any:
    """Maps a function over the leading axis, which is most often of length 1."""
    if count(arguments) > 1:
        return jax.vmap(function)(*arguments)
    results = function(*jax.tree.map(lambda a: jnp.squeeze(a, 0), arguments))
    return jax.tree.map(lambda a: jnp.expand_dims(a, 0), results)


def repeat(weights: Any, groups: int) -> Any:
    """One set of weights for each group."""
    return jax.tree.map(lambda a: jnp.repeat(a, groups // len(a), axis=0), weights)


def sum_to(gradients: Any, sets: int) -> Any:
    """Adds each group's gradient to that of its set of weights: the transpose of `repeat`."""
    each = count(gradients) // sets
    if each == 1:
        return gradients
    return jax.tree.map(lambda a: a.reshape(sets, each, *a.shape[1:]).sum(axis=1), gradients)


class Mapped:
    """An operand of a batching rule, with the axis that `vmap` maps or None."""

    def __init__(self, value: jax.Array, axis: int | None, mesh_axis: Any) -> None:
        self.value, self.axis, self.mesh_axis = value, axis, mesh_axis


def is_mapped(tree: Any) -> bool:
    """Whether `vmap` maps any leaf."""
    return any(leaf.axis is not None for leaf in jax.tree.leaves(tree))


def values(tree: Any) -> Any:
    """The arrays of a tree of `Mapped` leaves."""
    return jax.tree.map(lambda leaf: leaf.value, tree)


def merge(tree: Any, size: int) -> Any:
    """Makes the mapped axis, of length `size`, the major part of the leading one."""

    def merge_leaf(leaf: Mapped) -> jax.Array:
        value = batching.bdim_at_front(leaf.value, leaf.axis, size, leaf.mesh_axis)
        return value.reshape(size * value.shape[1], *value.shape[2:])

    return jax.tree.map(merge_leaf, tree)


def merge_weights(weights: Any, size: int) -> Any:
    """As `merge`, but one set that everyone shares stays one set."""
    if not is_mapped(weights) and all(len(leaf.value) == 1 for leaf in jax.tree.leaves(weights)):
        return values(weights)
    return merge(weights, size)


def split(tree: Any, size: int) -> Any:
    """Takes the mapped axis back out of the leading one."""
    return jax.tree.map(lambda a: a.reshape(size, len(a) // size, *a.shape[1:]), tree)
