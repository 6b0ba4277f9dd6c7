"""Tells XLA's partitioner that a kernel may run on each device's own rows.

Without this, a custom call on sharded operands is silently gathered and run whole on every device.
It happens while lowering, after every transformation, because `custom_partitioning` has no rules
for `vmap` or derivatives.
"""

import functools
import hashlib
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from jax_rnn._transforms import groups
from jax_rnn._transforms.kernel import Operands


def is_needed(context: Any) -> bool:
    """Whether the program being lowered is one that XLA will split over a mesh."""
    devices = getattr(context.module_context.axis_context, "device_assignment", None)
    mesh = getattr(context.module_context.axis_context, "abstract_mesh", None)
    return mesh is not None and devices is not None and len(devices) > 1


def _names(axes: Any) -> tuple[str, ...]:
    return () if axes is None else (axes,) if isinstance(axes, str) else tuple(axes)


def _without_mesh() -> Any:
    """Traced under the user's explicit mesh, JAX would annotate a shard's arrays."""
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))


def by_rows(
    platform: str,
    launch: Callable[..., Any],
    gradient_sets: int | None,
    operands: Operands,
    *rows: Any,
) -> tuple[Any, Any]:
    """Calls `launch(gradient_sets, operands, *rows) -> (weight gradients, rows)` on each device.

    All "rows" are pytrees of `[G, B, ...]` arrays. Both those axes may be split.
    """
    group_count, weight_sets = groups.count(operands.inputs), groups.count(operands.weights)
    arguments = (operands.weights, (operands[1:], rows))

    def run(sets: int | None, weights: Any, data: Any) -> Any:
        return launch(sets, Operands(weights, *data[0]), *data[1])

    def partition(mesh: Any, argument_types: Any, result_types: Any) -> Any:
        inputs = jax.tree.leaves(argument_types[1])[0]
        group_axes, row_axes = map(_names, (*inputs.sharding.spec, None, None)[:2])
        shards = math.prod(mesh.shape[name] for name in group_axes)
        if any(sets > 1 and sets % shards for sets in (weight_sets, gradient_sets or 1)):
            group_axes, shards = (), 1

        def shardings(types: Any, sets: int) -> Any:
            of_weights = NamedSharding(mesh, PartitionSpec(group_axes if sets > 1 else ()))
            of_rows = NamedSharding(mesh, PartitionSpec(group_axes, row_axes))
            weights, data = types
            return jax.tree.map(lambda _: of_weights, weights), jax.tree.map(
                lambda _: of_rows, data
            )

        def run_shard(weights: Any, data: Any) -> Any:
            sets = gradient_sets and max(1, gradient_sets // shards)
            with _without_mesh():
                gradients, results = run(sets, weights, data)
                shared = row_axes + (group_axes if gradient_sets == 1 else ())
                return lax.psum(gradients, shared) if shared else gradients, results

        results = shardings(result_types, gradient_sets or 1)
        return mesh, run_shard, results, shardings(argument_types, weight_sets)

    def run_whole(weights: Any, data: Any) -> Any:
        # `custom_partitioning` takes no function that holds constants, such as a table of places.
        return jax.jit(functools.partial(run, gradient_sets))(weights, data)

    free = (f"free{index}" for index in itertools.count())

    def factors(types: Any) -> str:
        """Shardy's notation, in which axes of one name are split alike."""
        weights, data = map(jax.tree.leaves, types)
        named = [(leaf, ["group"] if leaf.shape[0] == group_count else []) for leaf in weights]
        named += [(leaf, ["group", "row"]) for leaf in data]
        return ", ".join(
            " ".join([*names, *itertools.islice(free, leaf.ndim - len(names))])
            for leaf, names in named
        )

    types = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), arguments)
    with _without_mesh():
        whole = jax.jit(run_whole).trace(*types).lower(lowering_platforms=(platform,))
    rule = f"{factors(arguments)} -> {factors(whole.out_info)}"
    # The compilation cache sees only this name of the partitioner, so it must tell them all apart.
    partition.__name__ = hashlib.sha256(f"{rule}{whole.as_text()}".encode()).hexdigest()
    partitioned = custom_partitioning(run_whole)
    partitioned.def_partition(
        partition,
        infer_sharding_from_operands=lambda *types: partition(*types)[2],
        sharding_rule=rule,
    )
    return partitioned(*arguments)
