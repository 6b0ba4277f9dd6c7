"""The rule for a convolution, as patches that are gathered and then multiplied by one matrix."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_rnn._base.types import Shape
from jax_rnn._compiler.emitter import MOST_COLUMNS
from jax_rnn._compiler.front import understood
from jax_rnn._compiler.front.equations import Equation
from jax_rnn._compiler.front.rows import Builder, Rows, Value, total_in_shape
from jax_rnn._compiler.ir import nodes as ir
from jax_rnn._compiler.ir.shared import Matrix, Shared


def apply(builder: Builder, equation: Equation, image: Value, kernel: Value) -> Value | None:
    """None if the convolution is of another kind, or the emitter does better to keep it whole."""
    params, aval = equation.params, equation.outputs[0].aval
    of_image, of_kernel, of_result = params["dimension_numbers"]
    shapes = [var.aval.shape for var in equation.inputs]
    is_plain = (
        builder.has(ir.ProductOfParts)
        and understood.is_known(equation)
        and params["feature_group_count"] == params["batch_group_count"] == 1
        and image.dtype == kernel.dtype == aval.dtype
        and jnp.issubdtype(aval.dtype, jnp.floating)
        and 0 not in (*shapes[0], *shapes[1], *aval.shape)
    )
    if not is_plain or not isinstance(image, Rows):
        return None
    sizes = [
        tuple(shape[axis] for axis in spec[2:])
        for shape, spec in zip([*shapes, aval.shape], params["dimension_numbers"], strict=True)
    ]
    is_forward = isinstance(kernel, Shared) and not (kernel.is_timed or kernel.is_total)
    # In a kernel's gradient the rows are the features, and the image's own features the batch.
    rows_axis, features_axis = of_image[:2] if is_forward else of_image[1::-1]
    pixels = image.columns.transpose(rows_axis, *of_image[2:], features_axis)
    patch_size = math.prod(sizes[1]) * math.prod(sizes[2]) * pixels.shape[-1]
    if image.axes not in ((), (rows_axis,)) or len(pixels) > 1 or patch_size > MOST_COLUMNS:
        return None
    places = _places(params, *sizes)
    if isinstance(kernel, Rows) and kernel.axes == (of_kernel[1],):
        patches = _patches(builder, pixels, places.T, aval.dtype)
        cotangents = kernel.columns.transpose(*of_kernel[1:], of_kernel[0])
        outer = ir.OuterOfParts(places.shape[1], params["precision"])
        node = builder.extra(outer, [patches, cotangents], aval.size, aval.dtype)
        order = (*of_result[2:], *of_result[:2])
        total = total_in_shape(node, tuple(aval.shape[axis] for axis in order))
        return total.derive(functools.partial(jnp.transpose, axes=_inverse(order)), aval.shape)
    if not is_forward:
        return None
    assert isinstance(kernel, Shared)
    order, columns = (*of_kernel[2:], of_kernel[1], of_kernel[0]), aval.shape[of_result[1]]
    shape = tuple(kernel.shape[axis] for axis in order)
    weights = kernel.derive(functools.partial(jnp.transpose, axes=order), shape)
    matrix = Matrix(weights, 1, math.prod(shape) // columns, columns, False)
    patches = _patches(builder, pixels, places, aval.dtype)
    product = ir.ProductOfParts(matrix, params["precision"])
    node = builder.extra(product, [patches], len(places) * columns, aval.dtype)
    view = builder.view(node, (1, *sizes[2], columns))
    view = view.transpose(_inverse((of_result[0], *of_result[2:], of_result[1])))
    return Rows(view, (of_result[0],) if image.axes else (), aval.dtype)


def _inverse(order: Sequence[int]) -> list[int]:
    return np.argsort(order).tolist()


def _places(params: Mapping[str, Any], image: Shape, kernel: Shape, result: Shape) -> np.ndarray:
    """For each place of the result and of the kernel, that of the image. Padding is at its end."""
    places, is_inside = np.zeros((1, 1), int), np.ones((1, 1), bool)
    for axis, size in enumerate(image):
        starts = (
            np.arange(result[axis]) * params["window_strides"][axis] - params["padding"][axis][0]
        )
        spread = starts[:, None] + np.arange(kernel[axis]) * params["rhs_dilation"][axis]
        along, gap = np.divmod(spread, params["lhs_dilation"][axis])
        fits = (gap == 0) & (along >= 0) & (along < size)
        shape = len(places) * len(along), -1
        places = (places[:, None, :, None] * size + along[:, None]).reshape(shape)
        is_inside = (is_inside[:, None, :, None] & fits[:, None]).reshape(shape)
    return np.where(is_inside, places, math.prod(image)).astype(np.int32)


def _patches(
    builder: Builder, pixels: np.ndarray, places: np.ndarray, dtype: np.dtype
) -> np.ndarray:
    features = pixels.shape[-1]
    padding = np.broadcast_to(builder.constant(np.zeros((), dtype)), features)
    views = [builder.constant(places), np.concatenate([pixels.ravel(), padding])]
    return builder.view(
        builder.extra(ir.Take(features), views, places.size * features, dtype), (-1,)
    )
