"""Tells XLA's partitioner that the native kernel may run on each device's own rows and heads."""

import hashlib
import itertools
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_rnn._backends.matrix.definition import Flags, Operands, Options, Results
from jax_rnn._base.types import PyTree
from jax_rnn._cells.matrix_step import sum_heads

_OF_STATES = ("row", "head", None, None)
_OF_STEPS = ("row", None, "head", None)
_OF_FLAGS = ("row", None)


def by_rows_and_heads(
    launch: Callable[..., PyTree], options: Options, operands: Operands, *others: Flags | Results
) -> PyTree:
    """Calls a pass of `native` on each device."""
    # With a key for each head, any split of the heads leaves the devices nothing to exchange.
    arguments = operands._replace(inputs=operands.inputs.with_all_heads()), *others

    def run(*arguments: PyTree) -> PyTree:
        # Traced under the user's explicit mesh, JAX would annotate a shard's arrays.
        with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
            return launch(options, *arguments)

    def partition(mesh: Any, argument_types: PyTree, result_types: PyTree) -> PyTree:
        split = (*argument_types[0].inputs.value.sharding.spec, None, None, None)
        axes = {"row": split[0], "head": split[2], None: None}

        def sharding(names: tuple[str | None, ...]) -> NamedSharding:
            return NamedSharding(mesh, PartitionSpec(*map(axes.get, names)))

        of_arguments = tuple(_by_kind(sharding, each) for each in argument_types)
        return mesh, run, _by_kind(sharding, result_types), of_arguments

    free = (f"free{index}" for index in itertools.count())

    def factors(*trees: PyTree) -> str:
        """Shardy's notation, in which axes of one name are split alike."""
        texts = [_by_kind(lambda names: " ".join(n or next(free) for n in names), t) for t in trees]
        return ", ".join(jax.tree.leaves(texts))

    types = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), arguments)
    rule = f"{factors(*types)} -> {factors(jax.eval_shape(run, *types))}"
    # The compilation cache sees only this name of the partitioner, so it must tell them all apart.
    partition.__name__ = hashlib.sha256(f"{launch.__name__}{options}{types}".encode()).hexdigest()
    partitioned = custom_partitioning(run)
    partitioned.def_partition(
        partition,
        infer_sharding_from_operands=lambda *types: partition(*types)[2],
        sharding_rule=rule,
    )
    results = partitioned(*arguments)
    if isinstance(results, Results):
        return results
    query, key = (sum_heads(d, operands.inputs.key.shape[2]) for d in results.inputs[:2])
    return results._replace(inputs=results.inputs._replace(query=query, key=key))


def _by_kind(function: Callable[..., Any], tree: Operands | Results | Flags) -> PyTree:
    """Replaces each leaf with a function of its axes' names."""
    if isinstance(tree, Flags):
        return jax.tree.map(lambda _: function(_OF_FLAGS), tree)
    return type(tree)(function(_OF_STATES), jax.tree.map(lambda _: function(_OF_STEPS), tree[1]))
