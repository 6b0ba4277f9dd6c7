"""The types in which a product's factors are multiplied. Sums are always float32."""

import enum

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_rnn._compiler.ir import nodes as ir
from jax_rnn._compiler.ir.nodes import Node
from jax_rnn._engine.settings import Settings


class Format(enum.Enum):
    """Each value is its name in ffi/cuda/kernel/tables.cuh."""

    FLOAT32 = "kFloat32"
    TF32 = "kTf32"
    BFLOAT16 = "kBFloat16"
    FLOAT16 = "kFloat16"

    @property
    def dtype(self) -> np.dtype:
        """In which the kernel is given weights. It rounds to TF32 itself."""
        return np.dtype(np.float32 if self is Format.TF32 else getattr(jnp, self.name.lower()))

    @property
    def per_word(self) -> int:
        """How many numbers 32 bits hold."""
        return 4 // self.dtype.itemsize

    def __str__(self) -> str:
        return self.name if self is Format.TF32 else self.name.lower()


_OF_HALF_TYPES = {"bfloat16": Format.BFLOAT16, "float16": Format.FLOAT16}


def format_of(node: Node, settings: Settings, *, is_backward: bool) -> Format:
    """The narrowest that a product's types, its precision and the call allow."""
    assert isinstance(node.op, ir.Product)
    left, right = node.inputs[0].dtype.name, node.op.matrix.value.dtype.name
    if left == right and left in _OF_HALF_TYPES:
        return _OF_HALF_TYPES[left]
    if settings.product_dtype == "bfloat16":
        return Format.BFLOAT16
    precision = node.op.precision
    if lax.Precision.HIGHEST in (precision if isinstance(precision, tuple) else [precision]):
        return Format.FLOAT32
    if is_backward and settings.widened_from == "float16":
        return Format.TF32  # It has the same bits, and cotangents need its range.
    return _OF_HALF_TYPES.get(settings.widened_from or "", Format.TF32)
