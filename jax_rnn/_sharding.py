"""The sharding that JAX keeps in an array's type: varying axes and explicit meshes."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

Tree = TypeVar("Tree")


def _varying_axes(array: Any) -> frozenset[str]:
    aval = jax.typeof(array)
    if hasattr(aval, "manual_axis_type"):
        return frozenset(aval.manual_axis_type.varying)
    return frozenset(getattr(aval, "vma", ()))


def vary_like(tree: Tree, *others: Any) -> Tree:
    """Under `shard_map`, makes each leaf vary over every axis that any leaf of `others` does.

    A scan's carry needs this to keep its type, and shared weights to have their gradients summed.
    """
    axes = frozenset().union(*map(_varying_axes, jax.tree.leaves(others)))

    def vary(leaf: Any) -> Any:
        missing = tuple(sorted(axes - _varying_axes(leaf)))
        if not missing:
            return leaf
        if hasattr(lax, "pcast"):
            return lax.pcast(leaf, missing, to="varying")
        return getattr(lax, "pvary")(leaf, missing)  # noqa: B009  Only older JAX has it.

    return jax.tree.map(vary, tree)


def explicit_axes(array: Any) -> tuple[Any, ...]:
    """For each axis of `array`, the explicit mesh axes that split it, or None."""
    spec = tuple(jax.typeof(array).sharding.spec)
    return spec + (None,) * (array.ndim - len(spec))


def zeros_for(x: Any, features: int, dtype: Any) -> jax.Array:
    """Zeros of shape `[*batch, features]`, laid out over devices like `x`, `[*batch, any]`."""
    shape = (*x.shape[:-1], features)
    sharding = None if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)
    if any(explicit_axes(x)) and sharding is None:
        sharding = jax.typeof(x).sharding
    if isinstance(sharding, jax.NamedSharding):
        rows = PartitionSpec(*tuple(sharding.spec)[: x.ndim - 1])
        return vary_like(jnp.zeros(shape, dtype, device=sharding.update(spec=rows)), x)
    return vary_like(jnp.zeros(shape, dtype), x)
