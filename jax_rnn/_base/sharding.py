"""The sharding that JAX keeps in an array's type: varying axes and explicit meshes."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.interpreters import ad
from jax.sharding import PartitionSpec

from jax_rnn._base import compat

Tree = TypeVar("Tree")


def vary_like(tree: Tree, *others: Any) -> Tree:
    """Under `shard_map`, makes each leaf vary over every axis that any leaf of `others` does.

    A scan's carry needs this to keep its type, and shared weights to have their gradients summed.
    """
    axes = frozenset().union(*map(compat.varying_axes, jax.tree.leaves(others)))

    def vary(leaf: Any) -> Any:
        missing = tuple(sorted(axes - compat.varying_axes(leaf)))
        return compat.make_varying(leaf, missing) if missing else leaf

    return jax.tree.map(vary, tree)


def explicit_axes(array: Any) -> tuple[Any, ...]:
    """For each axis of `array`, the explicit mesh axes that split it, or None."""
    spec = compat.partitions(compat.type_of(array).sharding.spec)
    return spec + (None,) * (array.ndim - len(spec))


def with_rows_placed_like(tree: Tree, x: Any) -> Tree:
    """Spreads `[*batch, ...]` leaves over devices like the rows of `x`, `[*batch, any]`."""
    concrete = not isinstance(x, jax.core.Tracer)
    sharding = getattr(x, "sharding", None) if concrete else None
    if any(explicit_axes(x)) and sharding is None:
        sharding = jax.typeof(x).sharding
    if isinstance(sharding, jax.NamedSharding):
        rows = sharding.update(spec=PartitionSpec(*tuple(sharding.spec)[: x.ndim - 1]))
        tree = jax.device_put(tree, rows) if concrete else jax.sharding.reshard(tree, rows)
    return vary_like(tree, x)


def zeros_for(x: Any, features: int, dtype: Any) -> jax.Array:
    """Zeros of shape `[*batch, features]`, laid out over devices like `x`, `[*batch, any]`."""
    return with_rows_placed_like(jnp.zeros((*x.shape[:-1], features), dtype), x)


def laid_out_as(
    function: Callable[..., jax.Array], like: jax.Array, axes: tuple[Any, ...]
) -> Callable[..., jax.Array]:
    """States how the result is split, for a function whose explicit sharding JAX cannot infer."""
    if not any(explicit_axes(like)):
        return function
    sharding = jax.typeof(like).sharding.update(spec=PartitionSpec(*axes))
    return jax.sharding.auto_axes(function, out_sharding=sharding)


def type_without_axis(array: jax.Array, axis: int) -> Any:
    """The type of one slice of `array`, with its sharding, though there be no slice."""
    aval, keep = compat.type_of(array), [n for n in range(array.ndim) if n != axis]
    spec = PartitionSpec(*(explicit_axes(array)[n] for n in keep))
    return aval.update(
        shape=tuple(array.shape[n] for n in keep), sharding=aval.sharding.update(spec=spec)
    )


def zeros_of_type(aval: Any) -> jax.Array:
    """Zeros with an abstract value's sharding and varying axes."""
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):  # A key's tangent is no key.
        sharding = aval.sharding if any(explicit_axes(aval)) else None
        return vary_like(jnp.zeros(aval.shape, aval.dtype, out_sharding=sharding), aval)
    return ad.instantiate_zeros(ad.Zero(aval))


def zeros_with_axis(aval: Any, axis: int, size: int) -> jax.Array:
    """Zeros of a type with one more axis."""
    zeros = jnp.expand_dims(zeros_of_type(aval), axis)
    return jnp.broadcast_to(zeros, (*aval.shape[:axis], size, *aval.shape[axis:]))


def on_mesh_of(tree: Any) -> contextlib.AbstractContextManager[Any]:
    """Traces on the explicit mesh that splits `tree`, if the user has set none.

    Without a mesh, `zeros_like` and `where` drop an array's layout in some versions of JAX.
    """
    split = [leaf for leaf in jax.tree.leaves(tree) if any(explicit_axes(leaf))]
    if not split or not jax.sharding.get_abstract_mesh().empty:
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(compat.type_of(split[0]).sharding.mesh)
