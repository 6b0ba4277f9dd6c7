"""Runs a checked call: brings it to one layout, and cuts it into pieces that a backend takes."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jax_rnn import _time
from jax_rnn._backends import xla
from jax_rnn._backends.choice import Choice
from jax_rnn._backends.kernel import Call, Kernel, Operands
from jax_rnn._engine import chunks
from jax_rnn._flat import from_flat
from jax_rnn._params import Carry, Params, build_carry
from jax_rnn._sharding import explicit_axes, vary_like
from jax_rnn._spec import layer_spec, runs_backward
from jax_rnn._transforms import autodiff


class Arguments(NamedTuple):
    """The arrays of a call, in the user's layout. All but the first two may be None."""

    params: Any
    inputs: Any
    carry: Any
    lengths: Any
    mask: Any
    resets: Any
    dropout_key: Any


class _Steps(NamedTuple):
    """What varies over time, with batch then time as the leading axes."""

    inputs: Any
    mask: Any
    restarts: Any
    kept: tuple[Any, ...]  # One dropout mask between each two layers, or none.


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def run(choice: Choice, call: Call, arguments: Arguments) -> tuple[Carry, jax.Array]:
    """Returns the final carry and the outputs."""
    spec, time_axis = call.spec, len(call.batch_shape)
    params, inputs, carry, lengths, mask, resets, key = arguments
    if call.time_major:
        timed = (inputs, mask, resets)
        inputs, mask, resets = jax.tree.map(lambda a: jnp.moveaxis(a, 0, time_axis), timed)
    kept = tuple(
        jax.random.bernoulli(
            jax.random.fold_in(key, layer), 1 - spec.dropout, (*inputs.shape[:-1], spec.output_size)
        )
        for layer in range(0 if key is None else spec.num_layers - 1)
    )
    rows = (inputs, carry, lengths, mask, resets, kept)
    run_rows = functools.partial(_run_rows, choice, call)
    with jax.named_scope(f"jax_rnn_{type(spec).__name__.removesuffix('Spec').lower()}"):
        if any(any(explicit_axes(leaf)) for leaf in jax.tree.leaves((params, rows))):
            carry, outputs = _on_each_device(run_rows, params, rows, inputs, time_axis)
        else:
            carry, outputs = run_rows(params, rows)
    return carry, jnp.moveaxis(outputs, time_axis, 0) if call.time_major else outputs


def _on_each_device(run_rows: Any, params: Any, rows: Any, inputs: Any, batch_ndim: int) -> Any:
    """On an explicit mesh, gives each device its own rows of `inputs` and all the weights."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves((params, rows)))
    mesh = next(mesh for mesh in meshes if not mesh.empty)
    specs = (PartitionSpec(), PartitionSpec(*explicit_axes(inputs)[:batch_ndim]))
    placed = [
        jax.sharding.reshard(tree, jax.NamedSharding(mesh, spec))
        for tree, spec in zip((params, rows), specs, strict=True)
    ]
    axes = frozenset(mesh.explicit_axes)
    mapped = jax.shard_map(run_rows, mesh=mesh, in_specs=specs, out_specs=specs[1], axis_names=axes)
    return mapped(*placed)


def _run_rows(choice: Choice, call: Call, params: Any, rows: Any) -> tuple[Carry, jax.Array]:
    inputs, carry, lengths, mask, resets, kept = rows
    spec, batch_shape = call.spec, inputs.shape[:-2]
    if carry is None:
        default_dtype = jnp.promote_types(call.dtype, jnp.float32)
        carry = build_carry(spec, lambda size: jnp.zeros((*batch_shape, size), default_dtype))
    if 0 in inputs.shape:
        return carry, vary_like(jnp.zeros((*inputs.shape[:-1], spec.output_size), call.dtype), rows)

    mask, restarts = _time.real_steps(lengths, mask, call.steps), None
    if resets is not None:
        backward = [runs_backward(spec, direction) for direction in range(spec.num_directions)]
        restarts = jnp.stack([_time.restarts(resets, mask, backward=b) for b in backward], axis=-1)
    arrays = jax.tree.map(
        lambda a: a.reshape(math.prod(batch_shape), *a.shape[len(batch_shape) :]),
        (carry, _Steps(inputs, mask, restarts, kept)),
    )

    def run_with(kernel: Kernel | None, params: Any, arrays: Any) -> Any:
        dtype = call.state_dtype if kernel is None else kernel.compute_dtype(call)
        floats = jax.tree.map(
            lambda a: a if a.dtype == bool else a.astype(dtype), (params, *arrays)
        )
        final, outputs = _run_chunks(kernel, call, *vary_like(floats, floats))
        final = jax.tree.map(lambda new, old: new.astype(old.dtype), final, carry)
        given, real = arrays[0], arrays[1].mask
        if dtype != call.state_dtype and real is not None:  # Rounding must spare an empty row.
            ran = real.any(axis=1, keepdims=True)
            final = jax.tree.map(lambda new, old: jnp.where(ran, new, old), final, given)
        return final, outputs.astype(call.dtype)

    on_cpu, elsewhere = (functools.partial(run_with, kernel) for kernel in choice)
    if choice.on_cpu is choice.elsewhere:
        results = on_cpu(params, arrays)
    else:
        results = lax.platform_dependent(params, arrays, cpu=on_cpu, default=elsewhere)
    return jax.tree.map(lambda a: a.reshape(*batch_shape, *a.shape[1:]), results)


def _run_chunks(kernel: Kernel | None, call: Call, params: Any, carry: Carry, steps: _Steps) -> Any:
    """Cuts time into chunks, where `checkpoint_every` or the kernel's limit asks for it."""
    limits = [call.checkpoint_every, None if kernel is None else kernel.max_steps]
    size = min((limit for limit in limits if limit is not None), default=None)
    if size is None or jax.export.is_symbolic_dim(call.steps) or call.steps <= size:
        return _run_stack(kernel, call, params, carry, steps)

    def direction(call: Call, params: Any, carry: Carry, steps: _Steps) -> chunks.Direction:
        def run_chunk(state: Carry, inputs: jax.Array, flags: _Steps) -> Any:
            return _run_stack(kernel, call, params, state, flags._replace(inputs=inputs))

        return chunks.Direction(run_chunk, call.spec.reverse, carry, steps._replace(inputs=None))

    run_directions = functools.partial(
        chunks.run,
        width=call.spec.output_size,
        size=size,
        time_major=call.time_major,
        recompute=call.checkpoint_every is not None,
    )

    def run_both_ways(call: Call, params: Params, carry: Carry, steps: _Steps) -> Any:
        directions = []
        for way in range(2):
            spec = dataclasses.replace(call.spec, bidirectional=False, reverse=way == 1)
            restarts = None if steps.restarts is None else steps.restarts[..., way : way + 1]
            piece = (dataclasses.replace(call, spec=spec), (params[way],), (carry[way],))
            directions.append(direction(*piece, steps._replace(restarts=restarts)))
        (first, second), outputs = run_directions(directions, steps.inputs)
        return first + second, outputs

    if call.spec.bidirectional:  # Each layer needs all of the one below.
        return _layer_by_layer(run_both_ways, call, params, carry, steps)
    (final,), outputs = run_directions([direction(call, params, carry, steps)], steps.inputs)
    return final, outputs


def _run_stack(kernel: Kernel | None, call: Call, params: Any, carry: Carry, steps: _Steps) -> Any:
    run_piece = functools.partial(_run_piece, kernel)
    if kernel is not None and kernel.fuses_layers and not steps.kept:
        return run_piece(call, params, carry, steps)
    return _layer_by_layer(run_piece, call, params, carry, steps)


def _layer_by_layer(run_layer: Any, call: Call, params: Any, carry: Carry, steps: _Steps) -> Any:
    spec, inputs = call.spec, steps.inputs
    params = params if isinstance(params, tuple) else from_flat(spec, params)
    finals: Carry = ()
    for layer in range(spec.num_layers):
        if layer > 0 and steps.kept:
            scale = 1 / (1 - spec.dropout) if spec.dropout < 1 else 0.0
            inputs = jnp.where(steps.kept[layer - 1], inputs * scale, 0)
        cells = slice(layer * spec.num_directions, (layer + 1) * spec.num_directions)
        piece = (
            dataclasses.replace(call, spec=layer_spec(spec, layer)),
            params[cells],
            carry[cells],
        )
        final, inputs = run_layer(*piece, steps._replace(inputs=inputs, kept=()))
        finals += final
    return finals, inputs


def _run_piece(kernel: Kernel | None, call: Call, params: Any, carry: Carry, steps: _Steps) -> Any:
    data = (steps.inputs, carry, steps.mask, steps.restarts)
    if kernel is None:
        return xla.run(call.spec, params, *data)
    operands = Operands(kernel.pack(call.spec, params), *data)
    operands = vary_like(operands, operands)
    one_group = jax.tree.map(lambda a: lax.expand_dims(a, [0]), operands._replace(inputs=None))
    # XLA cancels two transposes only if nothing stands between them, so the group's axis comes and
    # goes in the user's layout.
    axis = int(call.time_major)
    inputs = lax.expand_dims(operands.inputs.swapaxes(0, axis), [0]).swapaxes(1, 1 + axis)
    final, outputs = autodiff.run(kernel, call, one_group._replace(inputs=inputs))
    outputs = lax.squeeze(outputs.swapaxes(1, 1 + axis), [0]).swapaxes(0, axis)
    return jax.tree.map(lambda a: lax.squeeze(a, [0]), final), outputs
