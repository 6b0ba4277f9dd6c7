"""Sends work to the right platform, and keeps sharded rows on their devices."""

import functools
from collections.abc import Callable, Mapping
from typing import TypeVar

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec, reshard

from jax_rnn._base import compat
from jax_rnn._base.sharding import explicit_axes
from jax_rnn._base.types import PyTree

T = TypeVar("T")

SAME_ON_EACH_PLATFORM = "jax_rnn_by_platform"  # The scope tells our branches from a user's.


def on_each_platform(
    choices: Mapping[str, T], run: Callable[..., PyTree], *arguments: PyTree
) -> PyTree:
    """Calls `run(choice, *arguments)` with the choice of the platform that it is compiled for.

    The last choice also serves the platforms that are not named.
    """
    *named, (_, default) = choices.items()
    branches = {
        name: functools.partial(run, choice) for name, choice in named if choice is not default
    }
    if not branches:
        return run(default, *arguments)
    with jax.named_scope(SAME_ON_EACH_PLATFORM):
        return lax.platform_dependent(
            *arguments, **branches, default=functools.partial(run, default)
        )


def with_rows_in_place(
    run: Callable[[PyTree, PyTree], PyTree], weights: PyTree, rows: PyTree, batch_ndim: int
) -> PyTree:
    """On an explicit mesh, gives each device all the weights and its rows of the first array."""
    leaves = jax.tree.leaves((weights, rows))
    if not any(any(explicit_axes(leaf)) for leaf in leaves):
        return run(weights, rows)
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in leaves)
    mesh = next(mesh for mesh in meshes if not mesh.empty)
    of_rows = PartitionSpec(*explicit_axes(jax.tree.leaves(rows)[0])[:batch_ndim])
    # Weights that are marked as reduced keep the mark, so that their gradients stay unreduced.
    of_weights = jax.tree.map(
        lambda leaf: PartitionSpec(reduced=jax.typeof(leaf).sharding.spec.reduced), weights
    )
    if jax.__version_info__ < (0, 10) and any(s.reduced for s in jax.tree.leaves(of_weights)):
        raise NotImplementedError(
            "Weights with `P(reduced=...)` need JAX 0.10 or later. Leave the mark out, or upgrade."
        )
    weights = jax.tree.map(
        lambda leaf, spec: reshard(leaf, NamedSharding(mesh, spec)), weights, of_weights
    )
    rows = reshard(rows, NamedSharding(mesh, of_rows))
    axes = mesh.explicit_axes
    if compat.mesh_axes_of_vmap():  # `shard_map` cannot take those, so XLA splits the call.
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(run, axes=axes, out_sharding=of_rows)(weights, rows)
    if mesh.manual_axes:  # JAX cannot pass residuals between two nested `shard_map`s.
        run = jax.checkpoint(run)
    specs: PyTree = {"in_specs": (of_weights, of_rows), "out_specs": of_rows}
    return jax.shard_map(run, mesh=mesh, axis_names=frozenset(axes), **specs)(weights, rows)
