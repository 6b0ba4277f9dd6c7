"""`rnn` and `step` with the options that the fused kernels lack, composed from `unroll`."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jax_rnn import _layers, cells
from jax_rnn._backends.kernel import Call
from jax_rnn._checks import as_flags, as_float_array, as_key
from jax_rnn._engine.dispatch import Arguments
from jax_rnn._flat import as_params
from jax_rnn._params import Carry, CellParams, LSTMCarry, Params, zero_carry
from jax_rnn._spec import (
    GRUSpec,
    LSTMSpec,
    Spec,
    as_flag,
    as_number,
    check_spec,
    layer_spec,
    runs_backward,
)
from jax_rnn._time import real_steps
from jax_rnn._unroll import unroll
from jax_rnn.research import _layer_norm
from jax_rnn.research._dropout import as_rate, drop, variational_dropout
from jax_rnn.research._layer_norm import LayerNormParams


@dataclasses.dataclass(frozen=True)
class _Options:
    epsilon: float
    zoneout: tuple[float, ...]  # One rate for each array in a cell's carry.
    input_dropout: float
    recurrent_dropout: float
    return_carries: bool
    fused: bool
    implementation: _layers.Implementation


def rnn(
    spec: Spec,
    params: Params | jax.Array,
    inputs: Any,
    carry: Carry | None = None,
    *,
    layer_norm: tuple[LayerNormParams, ...] | None = None,
    epsilon: float = 1e-5,
    zoneout: float | tuple[float, float] = 0.0,
    input_dropout: float = 0.0,
    recurrent_dropout: float = 0.0,
    return_carries: bool = False,
    seq_lengths: Any = None,
    mask: Any = None,
    resets: Any = None,
    time_major: bool = False,
    dropout_key: jax.Array | None = None,
    checkpoint_every: int | None = None,
    implementation: _layers.Implementation = None,
) -> tuple[Any, ...]:
    """Runs a stack as `jax_rnn.rnn` does, with any mix of the options below.

    The other arguments, and the rules for padding, resets and types, are those of `jax_rnn.rnn`.

    Args:
        layer_norm: From `init_layer_norm`. Makes each cell a layer-normalized LSTM or GRU.
        epsilon: Added to the variance in layer normalization.
        zoneout: The probability that a unit keeps its previous value at a step. An LSTM also takes
            a pair, for `(c, h)`. Without a `dropout_key`, each unit takes its expected value.
        input_dropout: Variational dropout on each layer's inputs: one mask for each row and layer.
        recurrent_dropout: Variational dropout on `h` where it enters the recurrent product: one
            mask for each row and cell.
        return_carries: Whether to return the carry after every step too.
        dropout_key: Turns on every kind of noise, the spec's dropout included. None evaluates.
        implementation: As in `jax_rnn.rnn`. Only `"xla"` serves `layer_norm`, `zoneout`,
            `return_carries` and, with a key, `recurrent_dropout`.

    Returns:
        `(carry, outputs)`, or `(carry, outputs, carries)` with `return_carries`. `carries` is a
        carry whose arrays have the time axis of `outputs`. At a skipped step it holds the state
        that passes through.
    """
    call, arguments = _layers._check_sequence_call(
        spec, params, inputs, carry, seq_lengths, mask, resets, time_major, dropout_key,
        checkpoint_every, implementation,
    )  # fmt: skip
    key = None if dropout_key is None else as_key("dropout_key", dropout_key)
    norms = None if layer_norm is None else _layer_norm.check_layer_norm(spec, layer_norm)
    if (epsilon := as_number("epsilon", epsilon)) <= 0:
        raise ValueError(f"`epsilon` must be above 0, but got {epsilon}.")
    rates = _zoneout_rates(spec, zoneout)
    input_dropout = as_rate("input_dropout", input_dropout)
    recurrent_dropout = as_rate("recurrent_dropout", recurrent_dropout)
    return_carries = as_flag("return_carries", return_carries)
    if key is None:
        input_dropout = recurrent_dropout = 0.0

    in_use = {
        "layer_norm": norms is not None,
        "zoneout": any(rates),
        "recurrent_dropout": recurrent_dropout > 0,
        "return_carries": return_carries,
    }
    needs_scan = [name for name, used in in_use.items() if used]
    if needs_scan and implementation not in (None, "xla"):
        raise ValueError(
            f'`implementation` "{implementation}" cannot serve `{needs_scan[0]}`, which runs as a '
            'scan. Pass None or "xla".'
        )
    options = _Options(
        epsilon,
        rates,
        input_dropout,
        recurrent_dropout,
        return_carries,
        not needs_scan,
        implementation,
    )
    return _run(call, options, arguments._replace(dropout_key=key), norms)


def step(
    spec: Spec,
    params: Params | jax.Array,
    carry: Carry | None,
    x: Any,
    *,
    layer_norm: tuple[LayerNormParams, ...] | None = None,
    epsilon: float = 1e-5,
    zoneout: float | tuple[float, float] = 0.0,
    mask: Any = None,
    reset: Any = None,
    dropout_key: jax.Array | None = None,
) -> tuple[Carry, jax.Array]:
    """Runs one step as `jax_rnn.step` does, with the options of `research.rnn`.

    Variational dropout holds a mask for a whole sequence, so it is not an option of a step.

    Returns:
        The next carry, and the last layer's output.
    """
    check_spec(spec)
    if spec.bidirectional or spec.reverse:
        raise ValueError("`step` runs forward only, but `spec` runs backward. Use `research.rnn`.")
    x = as_float_array("x", x)
    if x.shape[-1:] != (spec.input_size,):
        raise ValueError(f"`x` has shape {x.shape}, but must be [*batch, {spec.input_size}].")
    flags = (as_flags("mask", mask, x.shape[:-1]), as_flags("reset", reset, x.shape[:-1]))
    inputs, mask, resets = jax.tree.map(lambda array: array[None], (x, *flags))
    carry, outputs = rnn(
        spec, params, inputs, carry, layer_norm=layer_norm, epsilon=epsilon, zoneout=zoneout,
        mask=mask, resets=resets, time_major=True, dropout_key=dropout_key,
    )  # fmt: skip
    return carry, outputs[0]


def _zoneout_rates(spec: Spec, zoneout: Any) -> tuple[float, ...]:
    is_lstm = isinstance(spec, LSTMSpec)
    if is_lstm and isinstance(zoneout, tuple | list) and len(zoneout) == 2:
        return tuple(as_rate("zoneout", rate) for rate in zoneout)
    return (as_rate("zoneout", zoneout),) * (2 if is_lstm else 1)


def _cast(tree: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda array: array.astype(dtype), tree)


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _run(call: Call, options: _Options, arguments: Arguments, norms: Any) -> tuple[Any, ...]:
    spec, time_axis = call.spec, len(call.batch_shape)
    params, inputs, carry, lengths, mask, resets, key = arguments
    params = as_params(spec, params)
    if call.time_major:
        timed = (inputs, mask, resets)
        inputs, mask, resets = jax.tree.map(lambda a: jnp.moveaxis(a, 0, time_axis), timed)
    dtype = jnp.result_type(call.dtype, *jax.tree.leaves(norms))
    if carry is None:
        like = inputs.sum(-2)  # Unlike a first step, this exists for every length.
        carry = zero_carry(spec, dtype=jnp.promote_types(dtype, jnp.float32), like=like)
    states = carry
    if not options.fused:
        wide = jnp.promote_types(dtype, call.state_dtype)
        params, norms, inputs, states = _cast((params, norms, inputs, carry), wide)
    padding = {"seq_lengths": lengths, "mask": mask, "resets": resets}

    # The spec's dropout takes the streams below `num_layers`, as in `jax_rnn.rnn`.
    def stream(index: int) -> Any:
        return None if key is None else jax.random.fold_in(key, index)

    finals: Carry = ()
    histories: Carry = ()
    for layer in range(spec.num_layers):
        if layer > 0 and key is not None and spec.dropout > 0:
            inputs = drop(stream(layer - 1), inputs, spec.dropout)
        if options.input_dropout:
            layer_key = stream(spec.num_layers + layer)
            inputs = variational_dropout(layer_key, inputs, options.input_dropout)
        first, end = layer * spec.num_directions, (layer + 1) * spec.num_directions
        if options.fused:
            final, inputs = _layers.rnn(
                layer_spec(spec, layer), params[first:end], inputs, states[first:end], **padding,
                checkpoint_every=call.checkpoint_every, implementation=options.implementation,
            )  # fmt: skip
        else:
            results = [
                _scan_cell(
                    call, options, params[i], norms and norms[i], states[i], inputs, padding,
                    stream(2 * spec.num_layers + i), runs_backward(spec, i - first),
                )
                for i in range(first, end)
            ]  # fmt: skip
            final, halves, history = zip(*results, strict=True)
            inputs, histories = jnp.concatenate(halves, axis=-1), histories + history
        finals += final

    def like_carry(tree: Carry) -> Carry:
        return jax.tree.map(lambda new, old: new.astype(old.dtype), tree, carry)

    timed_results: list[Any] = [inputs.astype(dtype)]
    if options.return_carries:
        timed_results.append(like_carry(histories))
    if call.time_major:
        timed_results = jax.tree.map(lambda a: jnp.moveaxis(a, time_axis, 0), timed_results)
    return like_carry(finals), *timed_results


def _scan_cell(
    call: Call,
    options: _Options,
    params: CellParams,
    norm: LayerNormParams | None,
    carry: Any,
    inputs: jax.Array,
    padding: dict[str, Any],
    key: Any,
    backward: bool,
) -> tuple[Any, jax.Array, Any]:
    """Returns one cell's final carry, its outputs, and every step's carry if that is wanted."""
    leaves, structure = jax.tree.flatten(carry)
    h_scale = None
    held: list[jax.Array | None] = [None] * len(leaves)
    if key is not None:
        h_key, *zoneout_keys = jax.random.split(key, 1 + len(leaves))
        if options.recurrent_dropout:
            h_scale = drop(h_key, jnp.ones_like(leaves[-1]), options.recurrent_dropout)
        held = [
            jax.random.bernoulli(key, rate, (*inputs.shape[:-1], leaf.shape[-1])) if rate else None
            for key, rate, leaf in zip(zoneout_keys, options.zoneout, leaves, strict=True)
        ]

    def cell(old: Any, step: Any) -> tuple[Any, Any]:
        x, held = step
        new = _advance(call.spec, params, norm, options.epsilon, h_scale, old, x)
        parts = list(map(_zone_out, options.zoneout, held, *map(jax.tree.leaves, (old, new))))
        new = jax.tree.unflatten(structure, parts)
        return new, (parts[-1], new if options.return_carries else None)

    over_time = functools.partial(unroll, batch_ndim=len(call.batch_shape), reverse=backward)
    final, (outputs, carries) = over_time(
        cell, carry, (inputs, held), **padding, checkpoint_every=call.checkpoint_every
    )
    real = real_steps(padding["seq_lengths"], padding["mask"], inputs.shape[-2])
    if options.return_carries and real is not None:
        _, carries = over_time(_hold_through_padding, carry, (real, carries))
    return final, outputs, carries


def _advance(
    spec: Spec,
    params: CellParams,
    norm: LayerNormParams | None,
    epsilon: float,
    h_scale: jax.Array | None,
    carry: Any,
    x: jax.Array,
) -> Any:
    """The next carry. `h_scale` masks `h` in the recurrent product only."""
    h = carry.h if isinstance(spec, LSTMSpec) else carry
    seen = h if h_scale is None else h * h_scale
    if isinstance(spec, LSTMSpec):
        if norm is None:
            return cells.lstm_step(spec, params, LSTMCarry(carry.c, seen), x)[0]
        return _layer_norm.lstm_step(spec, params, norm, epsilon, LSTMCarry(carry.c, seen), x)
    if not isinstance(spec, GRUSpec):
        return cells.elman_step(spec, params, seen, x)[0]
    if norm is None:
        _, z, n, _ = cells.gru_gates(spec, params, seen, cells._linear(x, params.w_ih, params.b_ih))
    else:
        z, n = _layer_norm.gru_update_and_candidate(spec, params, norm, epsilon, seen, x)
    return (1 - z) * n + z * h


def _zone_out(rate: float, held: Any, old: jax.Array, new: jax.Array) -> jax.Array:
    if rate == 0:
        return new
    return rate * old + (1 - rate) * new if held is None else jnp.where(held, old, new)


def _hold_through_padding(last: Any, step: Any) -> tuple[Any, Any]:
    """`unroll` zeroes what a skipped step outputs. This puts back the carry that passed through."""
    real, carry = step
    last = jax.tree.map(lambda new, old: jnp.where(real[..., None], new, old), carry, last)
    return last, last
