"""What the Linen and NNX modules share: the stored tree and Flax's calling conventions."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_rnn._checks import as_float_array, as_float_dtype, as_key, check_initializer
from jax_rnn._flat import as_params, to_flat
from jax_rnn._layers import rnn, step
from jax_rnn._params import CellParams, Initializer, Params
from jax_rnn._spec import Spec, as_flag
from jax_rnn._state import init, zero_carry

Carry = Any  # A stack's tuple, or one cell's entry of it.
NamedCells = Mapping[str, Mapping[str, jax.Array]]

LECUN_NORMAL = jax.nn.initializers.lecun_normal()
ORTHOGONAL = jax.nn.initializers.orthogonal()


def to_named(params: Params) -> NamedCells:
    """Returns the tree that checkpoints hold: cells by index, and no entry for what is absent."""
    return {
        str(index): {name: array for name, array in cell._asdict().items() if array is not None}
        for index, cell in enumerate(params)
    }


def from_named(cells: NamedCells) -> Params:
    """Inverts `to_named`."""
    return tuple(
        CellParams(*(cells[index].get(name) for name in CellParams._fields))  # type: ignore[arg-type]
        for index in sorted(cells, key=int)
    )


def import_params(
    module_type: Any, spec: Spec, params: Params | jax.Array
) -> tuple[dict[str, Any], jax.Array]:
    """Returns the constructor options of a module that equals `spec`, and `params` as a vector."""
    if not isinstance(spec, module_type._spec_type):
        raise TypeError(
            f"{module_type.__name__}.from_params: `spec` must be of type "
            f"{module_type._spec_type.__name__}, got {type(spec).__name__}. Use the module of that "
            "cell type."
        )
    vector = to_flat(spec, as_params(spec, params))
    options = {field.name: getattr(spec, field.name) for field in dataclasses.fields(spec)}
    del options["input_size"], options["hidden_size"]
    return {**options, "keep_order": spec.reverse, "param_dtype": vector.dtype}, vector


def feature_count(name: str, inputs: ArrayLike) -> int:
    """Returns the size of the last axis, from which a Linen module takes its input size."""
    shape = as_float_array(name, inputs).shape
    if not shape:
        raise ValueError(f"`{name}` is a scalar, but needs a last axis of features.")
    return shape[-1]


def new_carry(
    spec: Spec,
    input_shape: tuple[int, ...],
    dtype: DTypeLike,
    carry_init: Initializer | None,
    key: jax.Array | None,
) -> Carry:
    """Returns a carry for one step's `input_shape`: zeros, or each leaf drawn by `carry_init`."""
    if not isinstance(input_shape, tuple | list):
        raise TypeError(f"`input_shape` must be a tuple (*batch, features), not {input_shape!r}.")
    carry = zero_carry(spec, tuple(input_shape[:-1]), as_float_dtype("param_dtype", dtype))
    if carry_init is None:
        return carry
    check_initializer("carry_init", carry_init)
    leaves, structure = jax.tree.flatten(carry)
    keys = jax.random.split(jax.random.key(0) if key is None else as_key("rng", key), len(leaves))
    drawn = [carry_init(k, leaf.shape, leaf.dtype) for k, leaf in zip(keys, leaves, strict=True)]
    return jax.tree.unflatten(structure, drawn)


def run_sequence(
    module: Any,
    spec: Spec,
    params: Params | jax.Array,
    inputs: ArrayLike,
    carry: Carry | None,
    *,
    return_carry: bool | None,
    time_major: bool | None,
    reverse: bool | None,
    keep_order: bool | None,
    **options: Any,
) -> Any:
    """Calls `rnn` as a Flax layer would: flags that are `None` come from `module`."""
    if reverse is not None:
        spec = dataclasses.replace(spec, reverse=reverse)
    time_major = override(time_major, module.time_major)
    keep_order = as_flag("keep_order", override(keep_order, module.keep_order))
    return_carry = as_flag("return_carry", override(return_carry, module.return_carry))
    final, outputs = rnn(
        spec,
        *_in_compute_type(module, params, inputs),
        carry,
        time_major=time_major,
        checkpoint_every=module.checkpoint_every,
        implementation=module.implementation,
        **options,
    )
    if carry is None:
        final = _cast(final, module.param_dtype)
    if spec.reverse and not keep_order:
        outputs = _flip_real_steps(outputs, options["seq_lengths"], options["mask"], time_major)
    final, outputs = _as_flax_returns(final, outputs, carry)
    return (final, outputs) if return_carry else outputs


def run_step(
    module: Any,
    spec: Spec,
    params: Params | jax.Array,
    carry: Carry,
    x: ArrayLike,
    **options: Any,
) -> tuple[Carry, jax.Array]:
    """Calls `step` in the types of `module`."""
    params, x = _in_compute_type(module, params, x)
    final, y = step(spec, params, carry, x, implementation=module.implementation, **options)
    return _as_flax_returns(final, y, carry)


def draw_params(
    key: jax.Array, spec: Spec, param_dtype: DTypeLike, **initializers: Initializer
) -> Params:
    """Calls `init`, with errors that use Flax's name for the type."""
    return init(key, spec, dtype=as_float_dtype("param_dtype", param_dtype), **initializers)


def as_stream_name(rng_collection: Any) -> str:
    """Returns the name of the stream that dropout draws on."""
    if not isinstance(rng_collection, str):
        raise TypeError(
            f'`rng_collection` must be a name such as "dropout", not {rng_collection!r}.'
        )
    return rng_collection


def override(in_call: Any, in_constructor: Any) -> Any:
    """Returns the call's value of an option if there is one."""
    return in_constructor if in_call is None else in_call


def _cast(tree: Any, dtype: DTypeLike) -> Any:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), tree)


def _in_compute_type(module: Any, params: Any, inputs: Any) -> tuple[Any, Any]:
    if module.dtype is None:
        return params, inputs
    return _cast((params, as_float_array("inputs", inputs)), as_float_dtype("dtype", module.dtype))


def _as_flax_returns(final: Carry, outputs: jax.Array, given: Carry) -> tuple[Carry, jax.Array]:
    """Promotes the outputs with the carry, and keeps a plain `(c, h)` plain, as a scan needs."""
    leaves = jax.tree.leaves(final)
    if given is not None:
        final = jax.tree.unflatten(jax.tree.structure(given), leaves)
    return final, outputs.astype(jnp.result_type(outputs, *leaves))


def _flip_real_steps(
    outputs: jax.Array, seq_lengths: ArrayLike | None, mask: ArrayLike | None, time_major: bool
) -> jax.Array:
    """Reverses the order of each row's real steps, and leaves the skipped ones where they are."""
    axis = 0 if time_major else outputs.ndim - 2
    if seq_lengths is None and mask is None:
        return jnp.flip(outputs, axis)
    real = jnp.ones_like(outputs[..., 0], bool)  # sharded as the outputs are
    times = jnp.cumsum(real, axis) - 1
    if mask is not None:
        real &= jnp.asarray(mask, bool)
    if seq_lengths is not None:
        real &= times < jnp.expand_dims(jnp.asarray(seq_lengths), axis)
    real_first = jnp.argsort(~real, axis=axis, stable=True)
    real_after = real.sum(axis, keepdims=True) - jnp.cumsum(real, axis)
    sources = jnp.where(real, jnp.take_along_axis(real_first, real_after, axis), times)
    return jnp.take_along_axis(outputs, sources[..., None], axis)
