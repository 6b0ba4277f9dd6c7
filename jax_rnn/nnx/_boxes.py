"""NNX's boxes for partitioning metadata."""

import dataclasses
from collections.abc import Mapping
from typing import TypeAlias

import jax
from flax import nnx

from jax_rnn._base.types import PyTree
from jax_rnn._flax.boxes import Box, Boxing, Rename, renamed
from jax_rnn._params import Initializer

Metadata: TypeAlias = Mapping[str, object]

_AXIS_NAMES = ("out_sharding", "sharding_names", "sharding")  # What Flax's versions call them.


def _open(drawn: PyTree, rename: Rename) -> tuple[jax.Array, Box | None]:
    if not isinstance(drawn, nnx.VariableMetadata):
        return drawn, None
    metadata, ndim = dict(drawn.metadata), drawn.raw_value.ndim
    for key in _AXIS_NAMES:
        if isinstance(names := metadata.get(key), jax.sharding.NamedSharding):
            metadata[key] = names.update(spec=jax.P(*renamed(tuple(names.spec), ndim, rename)))
        elif isinstance(names, jax.P):
            metadata[key] = jax.P(*renamed(tuple(names), ndim, rename))
        elif isinstance(names, tuple | list):
            metadata[key] = renamed(names, ndim, rename)
    return drawn.raw_value, lambda a: dataclasses.replace(drawn, raw_value=a, metadata=metadata)


BOXING = Boxing(_open, lambda names: nnx.with_partitioning(lambda a: a, tuple(names)))


def with_metadata(initializer: Initializer, metadata: Metadata | None, part: str) -> Initializer:
    """`kernel_init` with `kernel_metadata`, and likewise for the other parts."""
    if metadata is not None and not isinstance(metadata, Mapping):
        raise TypeError(f"`{part}_metadata` must be a dictionary, but got {metadata!r}.")
    if not metadata or not callable(initializer):
        return initializer

    def draw(*arguments: PyTree) -> PyTree:
        drawn = initializer(*arguments)
        box = drawn if isinstance(drawn, nnx.VariableMetadata) else nnx.VariableMetadata(drawn)
        return dataclasses.replace(box, metadata={**metadata, **box.metadata})

    return draw
