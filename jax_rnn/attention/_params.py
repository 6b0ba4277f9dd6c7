"""The parameters of mechanisms and wrappers: their shapes, first values and checks."""

import math
from typing import NamedTuple, TypeAlias, overload

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jax_rnn._base.export_names import serializable
from jax_rnn._base.rows import at_least_float32
from jax_rnn._base.types import PyTree, Shape
from jax_rnn._checks.arrays import as_float_array, as_float_dtype, as_key
from jax_rnn._checks.scalars import as_number
from jax_rnn._params import Initializer
from jax_rnn.attention._spec import (
    AttentionWrapper,
    Bahdanau,
    LocationSensitive,
    Luong,
    Mechanism,
    Monotonic,
    check_mechanism,
    layer_sizes_of,
    mechanisms_of,
    pack,
    unpack,
)

GLOROT_UNIFORM = jax.nn.initializers.glorot_uniform()


@serializable("jax_rnn.attention.AttentionParams")
class AttentionParams(NamedTuple):
    """The parameters of a `Bahdanau` or a `Luong`, with None for what its spec lacks.

    Attributes:
        memory_kernel: `[memory_size, key_size]`, which turns values into keys.
        query_kernel: `[query_size, num_units]`, for Bahdanau.
        v: `[num_units]`, for Bahdanau.
        bias: `[num_units]`, with `normalize`.
        gain: A scalar, with `normalize` or `scale`.
        score_bias: A scalar, with `Monotonic`.
    """

    memory_kernel: Array
    query_kernel: Array | None = None
    v: Array | None = None
    bias: Array | None = None
    gain: Array | None = None
    score_bias: Array | None = None


@serializable("jax_rnn.attention.LocationSensitiveParams")
class LocationSensitiveParams(NamedTuple):
    """The parameters of a `LocationSensitive`.

    Attributes:
        memory_kernel: `[memory_size, num_units]`, which turns values into keys.
        query_kernel: `[query_size, num_units]`.
        v: `[num_units]`.
        bias: `[num_units]`.
        location_filters: `[kernel_size, 2, filters]`. The two channels are the previous alignments
            and the coverage. The filters are not flipped, as in Flax's and PyTorch's convolutions.
        location_kernel: `[filters, num_units]`.
        score_bias: A scalar with `Monotonic`, and otherwise None.
    """

    memory_kernel: Array
    query_kernel: Array
    v: Array
    bias: Array
    location_filters: Array
    location_kernel: Array
    score_bias: Array | None = None


MechanismParams: TypeAlias = AttentionParams | LocationSensitiveParams


def params_type(spec: Mechanism) -> type[MechanismParams]:
    """The named tuple that holds a mechanism's parameters."""
    return LocationSensitiveParams if isinstance(spec, LocationSensitive) else AttentionParams


@serializable("jax_rnn.attention.AttentionWrapperParams")
class AttentionWrapperParams(NamedTuple):
    """A wrapper's parameters. Both fields are tuples if it was given a sequence of mechanisms.

    Attributes:
        mechanisms: The mechanism's parameters.
        attention_kernel: `[query_size + memory_size, attention_layer_size]`, or None.
    """

    mechanisms: PyTree
    attention_kernel: PyTree


@overload
def init(
    key: Array,
    spec: Bahdanau | Luong,
    *,
    dtype: DTypeLike = ...,
    kernel_init: Initializer = ...,
    score_bias_init: float = ...,
) -> AttentionParams: ...
@overload
def init(
    key: Array,
    spec: LocationSensitive,
    *,
    dtype: DTypeLike = ...,
    kernel_init: Initializer = ...,
    score_bias_init: float = ...,
) -> LocationSensitiveParams: ...
@overload
def init(
    key: Array,
    spec: AttentionWrapper,
    *,
    dtype: DTypeLike = ...,
    kernel_init: Initializer = ...,
    score_bias_init: float = ...,
) -> AttentionWrapperParams: ...
def init(
    key: Array,
    spec: Mechanism | AttentionWrapper,
    *,
    dtype: DTypeLike = jnp.float32,
    kernel_init: Initializer = GLOROT_UNIFORM,
    score_bias_init: float = 0.0,
) -> MechanismParams | AttentionWrapperParams:
    """Draws the parameters of a mechanism or a wrapper.

    `bias` starts at zero, and `gain` at 1 for Luong and `num_units ** -0.5` for Bahdanau.

    Args:
        key: A PRNG key.
        spec: A mechanism or an `AttentionWrapper`.
        dtype: The parameters' type. They are drawn in at least float32, then cast.
        kernel_init: `(key, shape, dtype) -> array` for the kernels. It draws `v` as one column,
            and `location_filters` as a matrix with a column for each filter.
        score_bias_init: The first value of a monotonic mechanism's `score_bias`. Long memories
            train better from a negative one, such as -4.

    Returns:
        `AttentionParams`, `LocationSensitiveParams` or `AttentionWrapperParams`.

    Examples:
        >>> import jax
        >>> from jax_rnn import attention
        >>> params = attention.init(jax.random.key(0), attention.Bahdanau(3, 4, num_units=8))
        >>> params.memory_kernel.shape, params.query_kernel.shape, params.v.shape
        ((4, 8), (3, 8), (8,))
    """
    key, dtype = as_key("key", key), as_float_dtype("dtype", dtype)
    score_bias = as_number("score_bias_init", score_bias_init)

    def draw_mechanism(key: Array, mechanism: Mechanism) -> MechanismParams:
        gain = mechanism.num_units**-0.5 if isinstance(mechanism, Bahdanau) else 1.0
        constants = {"bias": 0.0, "gain": gain, "score_bias": score_bias}
        fields = {}
        for index, (field, shape) in enumerate(_shapes(mechanism).items()):
            if field in constants:
                fields[field] = jnp.full(shape, constants[field], dtype)
            else:
                fields[field] = _draw(jax.random.fold_in(key, index), shape, dtype, kernel_init)
        return params_type(mechanism)(**fields)

    if not isinstance(spec, AttentionWrapper):
        check_mechanism(spec)
        return draw_mechanism(key, spec)
    key, kernel_key = jax.random.split(key)
    mechanisms = [
        draw_mechanism(jax.random.fold_in(key, index), mechanism)
        for index, mechanism in enumerate(mechanisms_of(spec))
    ]
    kernels = draw_attention_kernels(kernel_key, spec, dtype, kernel_init)
    return AttentionWrapperParams(pack(spec, mechanisms), pack(spec, kernels))


def draw_attention_kernels(
    key: Array, spec: AttentionWrapper, dtype: DTypeLike, kernel_init: Initializer
) -> list[Array | None]:
    """Draws each mechanism's attention layer, or None where it has none."""
    return [
        None if shape is None else _draw(jax.random.fold_in(key, index), shape, dtype, kernel_init)
        for index, shape in enumerate(_attention_kernel_shapes(spec))
    ]


def _draw(key: Array, shape: Shape, dtype: DTypeLike, kernel_init: Initializer) -> Array:
    if not callable(kernel_init):
        raise TypeError(
            f"`kernel_init` must be a function (key, shape, dtype), but got {kernel_init!r}."
        )
    as_matrix = (*shape, 1) if len(shape) == 1 else (math.prod(shape[:-1]), shape[-1])
    return kernel_init(key, as_matrix, at_least_float32(dtype)).reshape(shape).astype(dtype)


def _shapes(spec: Mechanism) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {"memory_kernel": (spec.memory_size, spec.key_size)}
    if isinstance(spec, Bahdanau):
        shapes.update(query_kernel=(spec.query_size, spec.num_units), v=(spec.num_units,))
        if spec.normalize:
            shapes.update(bias=(spec.num_units,), gain=())
    elif isinstance(spec, LocationSensitive):
        shapes.update(
            query_kernel=(spec.query_size, spec.num_units),
            v=(spec.num_units,),
            bias=(spec.num_units,),
            location_filters=(spec.kernel_size, 2, spec.filters),
            location_kernel=(spec.filters, spec.num_units),
        )
    elif spec.scale:
        shapes.update(gain=())
    if isinstance(spec.alignment, Monotonic):
        shapes.update(score_bias=())
    return shapes


def _attention_kernel_shapes(spec: AttentionWrapper) -> list[Shape | None]:
    return [
        None if size is None else (mechanism.query_size + mechanism.memory_size, size)
        for mechanism, size in zip(mechanisms_of(spec), layer_sizes_of(spec), strict=True)
    ]


def _as_param(name: str, value: object, shape: Shape | None) -> Array | None:
    array = None if value is None else jnp.asarray(as_float_array(name, value))
    came = None if array is None else array.shape
    if came != shape:
        raise ValueError(
            f"`{name}` {'is None' if came is None else f'has shape {came}'}, but the spec needs "
            f"{shape}. Use the spec that these parameters were made for."
        )
    return array


def _check_type(params: object, wanted: type) -> None:
    if not isinstance(params, wanted):
        raise TypeError(
            f"`params` must be the {wanted.__name__} that `init` returns for this spec, but got "
            f"{type(params).__name__}."
        )


def check_params(spec: Mechanism, params: PyTree) -> MechanismParams:
    """Returns `params` as JAX arrays, or raises if they do not fit the mechanism."""
    check_mechanism(spec)
    _check_type(params, params_type(spec))
    shapes = _shapes(spec)
    return params_type(spec)._make(
        _as_param(f"params.{field}", value, shapes.get(field))
        for field, value in params._asdict().items()
    )


def check_wrapper_params(
    spec: AttentionWrapper, params: PyTree
) -> tuple[list[MechanismParams], list[Array | None]]:
    """Returns each mechanism's parameters and attention kernel, or raises if they do not fit."""
    _check_type(params, AttentionWrapperParams)
    mechanisms = unpack(spec, "params.mechanisms", params.mechanisms)
    kernels = unpack(spec, "params.attention_kernel", params.attention_kernel)
    return list(map(check_params, mechanisms_of(spec), mechanisms)), [
        _as_param("params.attention_kernel", kernel, shape)
        for kernel, shape in zip(kernels, _attention_kernel_shapes(spec), strict=True)
    ]
