"""Linen's boxes for partitioning metadata."""

import jax
from flax import linen as nn

from jax_rnn._base.types import PyTree
from jax_rnn._flax.boxes import Box, Boxing, Rename, renamed


def _open(drawn: PyTree, rename: Rename) -> tuple[jax.Array, Box | None]:
    if isinstance(drawn, nn.Partitioned):
        names = renamed(drawn.names, drawn.value.ndim, rename)
        return drawn.value, drawn.replace(names=names).replace_boxed
    if isinstance(drawn, nn.meta.AxisMetadata):
        return drawn.unbox(), drawn.replace_boxed
    return drawn, None


BOXING = Boxing(_open, lambda names: nn.with_partitioning(lambda a: a, (*names,)))  # type: ignore[arg-type]
