"""Tells XLA's partitioner that a kernel may run on each device's own rows.

Without this, a custom call on sharded operands is silently gathered and run whole on every device.
It happens while lowering, after every transformation, because `custom_partitioning` has no rules
for `vmap` or derivatives.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from jax_rnn._backends.kernel import Operands
from jax_rnn._transforms import groups


def allow(*primitives: Any) -> None:
    """Asks JAX to pass the devices to these primitives' lowering rules."""
    try:
        from jax._src.dispatch import prim_requires_devices_during_lowering
    except ImportError:  # It has no public name. Without it results are right, but gathered.
        return
    prim_requires_devices_during_lowering.update(primitives)


def is_needed(context: Any) -> bool:
    """Whether the program being lowered is one that XLA will split over a mesh."""
    devices = getattr(context.module_context.axis_context, "device_assignment", None)
    mesh = getattr(context.module_context.axis_context, "abstract_mesh", None)
    return mesh is not None and devices is not None and len(devices) > 1


def _names(axes: Any) -> tuple[str, ...]:
    return () if axes is None else (axes,) if isinstance(axes, str) else tuple(axes)


def by_rows(
    launch: Callable[..., Any], gradient_sets: int | None, operands: Operands, *rows: Any
) -> tuple[Any, Any]:
    """Calls `launch(gradient_sets, operands, *rows) -> (weight gradients, rows)` on each device.

    All "rows" are pytrees of `[G, B, ...]` arrays. Both those axes may be split.
    """
    group_count, weight_sets = len(operands.inputs), groups.count(operands.weights)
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
            # Traced under the user's explicit mesh, JAX 0.8 would annotate this shard's arrays.
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                gradients, results = run(sets, weights, data)
                shared = row_axes + (group_axes if gradient_sets == 1 else ())
                return lax.psum(gradients, shared) if shared else gradients, results

        results = shardings(result_types, gradient_sets or 1)
        return mesh, run_shard, results, shardings(argument_types, weight_sets)

    def run_whole(weights: Any, data: Any) -> Any:
        return run(gradient_sets, weights, data)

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

    rule = f"{factors(arguments)} -> {factors(jax.eval_shape(run_whole, *arguments))}"
    partitioned = custom_partitioning(run_whole)
    partitioned.def_partition(
        partition,
        infer_sharding_from_operands=lambda *types: partition(*types)[2],
        sharding_rule=rule,
    )
    return partitioned(*arguments)
