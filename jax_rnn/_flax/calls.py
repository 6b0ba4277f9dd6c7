"""Flax's calling conventions around `rnn` and `step`."""

import dataclasses
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_rnn import research
from jax_rnn._api.layers import CarryLike, Features
from jax_rnn._base.rows import at_least_float32
from jax_rnn._base.types import ArrayOrList, Implementation, PyTree, Shape
from jax_rnn._checks.arrays import as_features, as_float_dtype, is_float
from jax_rnn._checks.named import named_like
from jax_rnn._checks.scalars import as_flag, as_rate
from jax_rnn._checks.trees import cast_floats
from jax_rnn._engine.time import without_keys
from jax_rnn._flax.stored import Weights, start_for
from jax_rnn._params import Carry
from jax_rnn._spec import Spec

T = TypeVar("T")

StackResult: TypeAlias = jax.Array | tuple[Carry, jax.Array]
Zoneout: TypeAlias = float | tuple[float, float]


class Computing(Protocol):
    """The attributes that every stack and cell has."""

    dtype: DTypeLike | None
    param_dtype: DTypeLike
    product_dtype: DTypeLike | None
    implementation: Implementation


class Flagged(Protocol):
    """The attributes of Flax's `RNN` that a call may override."""

    return_carry: bool
    time_major: bool


class Layered(Computing, Flagged, Protocol):
    """The attributes of a stack."""

    checkpoint_every: int | None
    zoneout: Zoneout
    input_dropout: float
    recurrent_dropout: float


class Marks(NamedTuple):
    """Which steps of a call are real, and where sequences start."""

    seq_lengths: ArrayOrList | None
    mask: ArrayOrList | None
    resets: ArrayOrList | None


def run_sequence(
    module: Layered,
    spec: Spec,
    weights: Weights,
    inputs: Features,
    carry: CarryLike | None,
    marks: Marks,
    *,
    reset_carry: CarryLike | None,
    return_carry: bool | None,
    time_major: bool | None,
    reverse: bool | None,
    keep_order: bool,
    dropout_key: jax.Array | None,
) -> StackResult:
    """Calls `rnn` as a Flax layer would: flags that are `None` come from `module`."""
    if reverse is not None:
        spec = dataclasses.replace(spec, reverse=reverse)
    time_major = as_flag("time_major", override(time_major, module.time_major))
    keep_order = as_flag("keep_order", keep_order)
    return_carry = as_flag("return_carry", override(return_carry, module.return_carry))
    params, norms, x = _in_compute_type(module, weights, as_features("inputs", inputs))
    if carry is None and weights.start is not None:
        carry = start_for(weights.start, batch_shape(x.shape, time_major))
    final, outputs = research.rnn(
        spec, params, x, carry, **marks._asdict(), layer_norm=norms, zoneout=module.zoneout,
        input_dropout=module.input_dropout, recurrent_dropout=module.recurrent_dropout,
        reset_carry=override(reset_carry, without_keys(weights.start)), time_major=time_major,
        dropout_key=dropout_key, checkpoint_every=module.checkpoint_every,
        product_dtype=module.product_dtype, implementation=module.implementation,
    )  # fmt: skip
    if carry is None:
        final = cast_floats(final, at_least_float32(jnp.dtype(module.param_dtype)))
    if spec.reverse and not keep_order:
        axis = 0 if time_major else x.ndim - 2
        outputs = flip_real_steps(outputs, marks, axis, x.ndim - 1)
    final, outputs = as_flax_returns(final, outputs, carry, module.param_dtype)
    return (final, outputs) if return_carry else outputs


def run_step(
    module: Computing,
    spec: Spec,
    weights: Weights,
    carry: CarryLike | None,
    x: jax.Array,
    *,
    mask: ArrayOrList | None,
    reset: ArrayOrList | None,
    reset_carry: CarryLike | None = None,
    zoneout: Zoneout = 0.0,
    dropout_key: jax.Array | None = None,
) -> tuple[Carry, jax.Array]:
    """Calls `step` in the types of `module`."""
    params, norms, x = _in_compute_type(module, weights, x)
    if carry is None and weights.start is not None:
        carry = start_for(weights.start, x.shape[:-1])
    final, y = research.step(
        spec, params, carry, x, layer_norm=norms, zoneout=zoneout, mask=mask, reset=reset,
        reset_carry=override(reset_carry, without_keys(weights.start)), dropout_key=dropout_key,
        product_dtype=module.product_dtype, implementation=module.implementation,
    )  # fmt: skip
    return as_flax_returns(final, y, carry, module.param_dtype)


def noise_in_use(module: Layered, dropout: float) -> list[str]:
    """The names of the options that draw on the dropout stream."""
    zoneout = module.zoneout if isinstance(module.zoneout, tuple | list) else [module.zoneout]
    rates = {
        "dropout": [dropout],
        "zoneout": zoneout,
        "input_dropout": [module.input_dropout],
        "recurrent_dropout": [module.recurrent_dropout],
    }
    return [name for name in rates if sum(as_rate(name, rate) for rate in rates[name])]


def check_steppable(module: Layered, dropout_key: jax.Array | None) -> None:
    """Raises if a step in training would need a mask that lasts for a sequence."""
    for name in ("input_dropout", "recurrent_dropout"):
        if dropout_key is not None and getattr(module, name):
            raise ValueError(
                f"`{name}` holds one mask for a whole sequence, so `step` cannot train with it. "
                "Pass deterministic=True, or call the module on the sequence."
            )


def as_stream_name(rng_collection: object) -> str:
    """Returns the name of the stream that dropout draws on."""
    if not isinstance(rng_collection, str):
        raise TypeError(
            f'`rng_collection` must be a name such as "dropout", not {rng_collection!r}.'
        )
    return rng_collection


def override(in_call: T | None, in_constructor: T) -> T:
    """Returns the call's value of an option if there is one."""
    return in_constructor if in_call is None else in_call


def batch_shape(shape: Shape, time_major: bool) -> Shape:
    """The batch axes of a stack's inputs."""
    return shape[1:-1] if time_major else shape[:-2]


def as_flax_returns(
    final: Carry, outputs: jax.Array, given: CarryLike | None, param_dtype: DTypeLike
) -> tuple[Carry, jax.Array]:
    """Promotes the outputs with the carry, which keeps the form it was given in, as a scan needs.

    A module's own carry counts as `param_dtype`, as Flax's does, although it may be wider.
    """
    if given is not None:
        final = tuple(named_like("carry", *pair) for pair in zip(final, given, strict=True))
        final = jax.tree.unflatten(jax.tree.structure(given), jax.tree.leaves(final))
    own = at_least_float32(jnp.dtype(param_dtype))
    floats = filter(is_float, jax.tree.leaves(final))
    dtypes = [param_dtype if leaf.dtype == own else leaf.dtype for leaf in floats]
    return final, outputs.astype(jnp.result_type(outputs, *dtypes))


def flip_real_steps(array: jax.Array, marks: Marks, axis: int, leading: int) -> jax.Array:
    """Reverses the order of each row's real steps, and leaves the skipped ones where they are.

    Time is `axis`, one of the `leading` axes that come before the features.
    """
    if marks.seq_lengths is None and marks.mask is None:
        return jnp.flip(array, axis)
    features = tuple(range(leading, array.ndim))
    real = jnp.ones_like(array, bool).all(features)  # sharded as the array is
    times = jnp.cumsum(real, axis) - 1
    if marks.mask is not None:
        real &= jnp.asarray(marks.mask, bool)
    if marks.seq_lengths is not None:
        real &= times < jnp.expand_dims(jnp.asarray(marks.seq_lengths), axis)
    real_first = jnp.argsort(~real, axis=axis, stable=True)
    real_after = real.sum(axis, keepdims=True) - jnp.cumsum(real, axis)
    sources = jnp.where(real, jnp.take_along_axis(real_first, real_after, axis), times)
    return jnp.take_along_axis(array, jnp.expand_dims(sources, features), axis)


def _in_compute_type(module: Computing, weights: Weights, x: jax.Array) -> PyTree:
    if module.dtype is None:
        return weights.params, weights.norms, x
    dtype = as_float_dtype("dtype", module.dtype)
    return *cast_floats((weights.params, weights.norms), dtype), jnp.asarray(x, dtype)
