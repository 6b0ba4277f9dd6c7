"""The layer normalization of Ba, Kiros and Hinton (2016), for the LSTM and the GRU."""

import dataclasses
import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_rnn._base.export_names import serializable
from jax_rnn._cells.linear import Matrix, add_bias, linear
from jax_rnn._checks.arrays import as_float_array, as_float_dtype
from jax_rnn._spec import GRUSpec, LSTMSpec, Spec, check_spec


@serializable("jax_rnn.layer_norm.LayerNormParams")
class LayerNormParams(NamedTuple):
    """What layer normalization adds to one cell. The products' shifts are `b_ih` and `b_hh`.

    Attributes:
        scale_ih: Gain of the normalized input product, `[G*H]`.
        scale_hh: Gain of the normalized recurrent product, `[G*H]`.
        scale_c: Gain of an LSTM's normalized cell state, `[H]`.
        bias_c: Shift of an LSTM's normalized cell state, `[H]`, if the spec has biases.
    """

    scale_ih: jax.Array
    scale_hh: jax.Array
    scale_c: jax.Array | None = None
    bias_c: jax.Array | None = None


def _sizes(spec: Spec) -> dict[str, int]:
    if not isinstance(spec, LSTMSpec | GRUSpec):
        raise TypeError("Layer normalization needs `spec` to be an LSTMSpec or a GRUSpec.")
    sizes = dict.fromkeys(("scale_ih", "scale_hh"), spec.num_gates * spec.hidden_size)
    if isinstance(spec, LSTMSpec):
        sizes["scale_c"] = spec.hidden_size
        if spec.bias:
            sizes["bias_c"] = spec.hidden_size
    return sizes


def init_layer_norm(spec: Spec, *, dtype: DTypeLike = jnp.float32) -> tuple[LayerNormParams, ...]:
    """Returns gains of 1 and shifts of 0 for each cell, to train beside the stack's `params`.

    Examples:
        >>> import jax_rnn
        >>> from jax_rnn import research
        >>> (norm,) = research.init_layer_norm(jax_rnn.LSTMSpec(input_size=3, hidden_size=8))
        >>> norm.scale_hh.shape, norm.scale_c.shape
        ((32,), (8,))
    """
    check_spec(spec)
    dtype, sizes = as_float_dtype("dtype", dtype), _sizes(spec)
    return tuple(
        LayerNormParams(**{f: jnp.full(size, f != "bias_c", dtype) for f, size in sizes.items()})
        for _ in range(spec.num_cells)
    )


def check_layer_norm(spec: Spec, norms: object) -> tuple[LayerNormParams, ...]:
    """Returns `norms` as a tuple, or raises if they do not fit `spec`."""
    sizes = _sizes(spec)
    if not isinstance(norms, tuple | list) or not all(
        isinstance(norm, LayerNormParams) for norm in norms
    ):
        raise TypeError(
            "`layer_norm` must be one LayerNormParams a cell, as `init_layer_norm(spec)` returns, "
            f"but got {type(norms).__name__}."
        )
    if len(norms) != spec.num_cells:
        raise ValueError(
            f"`layer_norm` has {len(norms)} entries, but the spec has {spec.num_cells} cells."
        )
    for index, norm in enumerate(norms):
        for field, value in norm._asdict().items():
            name = f"layer_norm[{index}].{field}"
            shape = None if value is None else as_float_array(name, value).shape
            needed = (sizes[field],) if field in sizes else None
            if shape != needed:
                raise ValueError(
                    f"`{name}` has shape {shape}, but the spec needs {needed}. "
                    "See `init_layer_norm`."
                )
    return tuple(norms)


def _centered_and_scale(x: jax.Array, epsilon: float) -> tuple[jax.Array, jax.Array]:
    centered = x - x.mean(-1, keepdims=True)
    variance = jnp.mean(centered**2, -1, keepdims=True)
    # At a constant vector the slope is epsilon ** -0.5, which compounds over steps of silence.
    return centered, jnp.where(variance == 0, 0, jax.lax.rsqrt(variance + epsilon))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _standardize(x: jax.Array, epsilon: float) -> jax.Array:
    centered, scale = _centered_and_scale(x, epsilon)
    return centered * scale


@_standardize.defjvp
def _standardize_jvp(
    epsilon: float, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """The closed form has fewer operations than JAX would derive."""
    centered, scale = _centered_and_scale(*primals, epsilon)
    y, (dx,) = centered * scale, tangents
    return y, scale * (dx - dx.mean(-1, keepdims=True) - y * (y * dx).mean(-1, keepdims=True))


def _scaled(x: jax.Array, scale: jax.Array) -> jax.Array:
    return x * jnp.broadcast_to(scale, x.shape)


def normalized_c(norm: LayerNormParams, epsilon: float, c: jax.Array) -> jax.Array:
    """An LSTM's cell state, normalized on its way to `h`."""
    assert norm.scale_c is not None
    return add_bias(_scaled(_standardize(c, epsilon), norm.scale_c), norm.bias_c)


@dataclasses.dataclass(frozen=True, eq=False)
class NormalizedMatrix(Matrix):
    """Its product is `scale * N(W v)`."""

    weight: jax.Array | Matrix
    scale: jax.Array
    cuts: tuple[int, ...]  # The outputs on each side of a cut are normalized apart.
    epsilon: float

    def times(self, v: jax.Array) -> jax.Array:
        parts = jnp.split(linear(self.weight, v), self.cuts, -1)
        parts = [_standardize(part, self.epsilon) for part in parts]
        return _scaled(jnp.concatenate(parts, -1), self.scale)

    def __getitem__(self, rows: slice) -> Self:
        start, stop, _ = rows.indices(len(self.scale))
        cuts = tuple(cut - start for cut in self.cuts if start < cut < stop)
        return type(self)(self.weight[rows], self.scale[rows], cuts, self.epsilon)
