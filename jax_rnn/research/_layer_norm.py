"""The layer-normalized LSTM and GRU of Ba, Kiros and Hinton (2016)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_rnn import cells
from jax_rnn._checks import as_float_array, as_float_dtype
from jax_rnn._params import CellParams, LSTMCarry
from jax_rnn._spec import ElmanSpec, GRUSpec, LSTMSpec, Spec, check_spec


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
    if isinstance(spec, ElmanSpec):
        raise TypeError("Layer normalization needs `spec` to be an LSTMSpec or a GRUSpec.")
    sizes = dict.fromkeys(("scale_ih", "scale_hh"), spec.num_gates * spec.hidden_size)
    if isinstance(spec, LSTMSpec):
        sizes["scale_c"] = spec.hidden_size
        if spec.bias:
            sizes["bias_c"] = spec.hidden_size
    return sizes


def init_layer_norm(spec: Spec, *, dtype: Any = jnp.float32) -> tuple[LayerNormParams, ...]:
    """Returns gains of 1 and shifts of 0 for each cell, to train beside the stack's `params`."""
    check_spec(spec)
    dtype, sizes = as_float_dtype("dtype", dtype), _sizes(spec)
    return tuple(
        LayerNormParams(**{f: jnp.full(size, f != "bias_c", dtype) for f, size in sizes.items()})
        for _ in range(spec.num_cells)
    )


def check_layer_norm(spec: Spec, norms: Any) -> tuple[LayerNormParams, ...]:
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
            came = None if value is None else as_float_array(name, value).shape
            needed = (sizes[field],) if field in sizes else None
            if came != needed:
                raise ValueError(
                    f"`{name}` has shape {came}, but the spec needs {needed}. "
                    "See `init_layer_norm`."
                )
    return tuple(norms)


def _normalize(x: jax.Array, scale: Any, shift: Any, epsilon: float) -> jax.Array:
    centered = x - x.mean(-1, keepdims=True)
    standard = centered * jax.lax.rsqrt(jnp.mean(centered**2, -1, keepdims=True) + epsilon)
    scaled = standard * jnp.broadcast_to(scale, x.shape)
    return scaled if shift is None else scaled + jnp.broadcast_to(shift, x.shape)


def lstm_step(
    spec: LSTMSpec,
    params: CellParams,
    norm: LayerNormParams,
    epsilon: float,
    carry: LSTMCarry,
    x: jax.Array,
) -> LSTMCarry:
    """Normalizes each product over all four gates, and the cell state on its way to `h`."""
    from_x = _normalize(cells._product(x, params.w_ih), norm.scale_ih, params.b_ih, epsilon)
    from_h = _normalize(cells._product(carry.h, params.w_hh), norm.scale_hh, params.b_hh, epsilon)
    gates = cells.lstm_gates(spec, from_x + from_h, carry.c, params.peephole)
    activation = spec.activation_fn or jnp.tanh
    h = gates.o * activation(_normalize(gates.c, norm.scale_c, norm.bias_c, epsilon))
    if params.w_hr is not None:
        h = cells._clip(cells._product(h, params.w_hr), spec.proj_clip)
    return LSTMCarry(gates.c, h)


def gru_update_and_candidate(
    spec: GRUSpec,
    params: CellParams,
    norm: LayerNormParams,
    epsilon: float,
    h: jax.Array,
    x: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Returns `z` and `n`. Each product is normalized over r and z together, and over n apart."""
    gate, activation = spec.gate_fn or jax.nn.sigmoid, spec.activation_fn or jnp.tanh
    gates, candidate = slice(2 * spec.hidden_size), slice(2 * spec.hidden_size, None)
    of_x, of_h = (
        (params.w_ih, norm.scale_ih, params.b_ih),
        (params.w_hh, norm.scale_hh, params.b_hh),
    )

    def product(vector: jax.Array, side: Any, rows: slice) -> jax.Array:
        weight, scale, shift = jax.tree.map(lambda array: array[rows], side)
        return _normalize(cells._product(vector, weight), scale, shift, epsilon)

    r, z = jnp.split(gate(product(x, of_x, gates) + product(h, of_h, gates)), 2, axis=-1)
    from_h = (
        r * product(h, of_h, candidate) if spec.reset_after else product(r * h, of_h, candidate)
    )
    return z, activation(product(x, of_x, candidate) + from_h)
