"""The 8-bit matrices of ONNX Runtime's `DynamicQuantizeLSTM`."""

from collections.abc import Iterator, Mapping

import numpy as np

from jax_rnn.convert._core.arrays import as_weights
from jax_rnn.convert._onnx.graph import Graph

# Without VNNI, x86 adds two products of a uint8 input and an int8 weight in 16 bits.
_LARGEST_SAFE_WEIGHT = 64


def dequantized(name: str, graph: Graph, inputs: Mapping[str, str], role: str) -> np.ndarray:
    """A matrix that is stored transposed, with one scale for each direction or for each row."""
    keys = role, f"{role}_scale", f"{role}_zero_point"
    matrix, scale, zero = (graph.constant(name, key, inputs[key]) for key in keys)
    if matrix.ndim != 3 or not {scale.shape, zero.shape} <= {matrix.shape[:1], matrix.shape[::2]}:
        raise ValueError(
            f"The quantized input {role} of {name!r} has shape {matrix.shape}, which does not fit "
            f"its scale's, {scale.shape}, or its zero point's, {zero.shape}."
        )
    scale, zero = (array.reshape(len(matrix), -1, 1).astype(np.float32) for array in (scale, zero))
    weights = (matrix.swapaxes(1, 2).astype(np.float32) - zero) * scale
    return as_weights(f"{name}: {role}", weights, 3)


def saturation_doubts(name: str, graph: Graph, inputs: Mapping[str, str]) -> Iterator[str]:
    """A warning if ONNX Runtime's result may differ from ours by more than its rounding."""
    matrices = [graph.constant(name, role, inputs[role]) for role in ("W", "R")]
    if any(
        m.dtype == np.int8 and np.abs(m, dtype=int).max() > _LARGEST_SAFE_WEIGHT for m in matrices
    ):
        yield (
            f"{name!r} is quantized without `reduce_range`, so ONNX Runtime's sums can saturate on "
            "x86 processors that lack VNNI. The result runs in float32 and does not, so its "
            "outputs may differ from those by more than rounding."
        )
