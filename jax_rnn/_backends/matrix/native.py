"""Calls the native kernel of `ffi/cpu/matrix`, whose `binding.cc` describes the buffers."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_rnn._backends.cpu import runtime
from jax_rnn._backends.matrix.definition import Flags, Operands, Options, Results
from jax_rnn._cells.matrix_step import MatrixInputs, sum_heads
from jax_rnn._transforms.kernel import warn_once, wrong_platform

# The backward pass is cut into this many tasks or more, if the heads allow it.
_ENOUGH_TASKS = 16


def refusal(platform: str, dtype: np.dtype, sizes: tuple[int, ...], *, warn: bool) -> str | None:
    """Why the kernel does not serve a call, or None."""
    if reason := wrong_platform("cpu", platform):
        return reason
    if dtype != np.float32:
        return f"the kernel computes in float32, and the call has {dtype}"
    if any(map(jax.export.is_symbolic_dim, sizes)):
        return "the kernel takes no symbolic sizes"
    if (reason := runtime.unavailable()) and warn:
        warn_once("cpu", reason)
    return reason


def forward(options: Options, operands: Operands, flags: Flags) -> Results:
    """The results."""
    arguments = _buffers(options, operands, flags)
    types = [_type(operands.state), _type(_in_memory_order(options, operands.inputs.value))]
    state, outputs = _call("forward", options, types, arguments)
    return Results(state, _in_memory_order(options, outputs))


def backward(options: Options, operands: Operands, flags: Flags, cotangents: Results) -> Operands:
    """The gradients of all operands."""
    arguments = _buffers(options, operands, flags)
    rows, _, key_heads, key_size = operands.inputs.key.shape
    parts = _parts(rows, key_heads, operands.state.shape[1])
    of_keys = jax.ShapeDtypeStruct((*arguments[0].shape[:2], parts, key_size), np.float32)
    types = [of_keys, of_keys, *map(_type, arguments[2:6])]
    arguments += [cotangents.state, _in_memory_order(options, cotangents.outputs)]
    query, key, *others, state = _call("backward", options, types, arguments)
    timed = zip(
        operands.inputs,
        (sum_heads(query, key_heads), sum_heads(key, key_heads), *others),
        strict=True,
    )
    gradients = (None if x is None else _in_memory_order(options, d_x) for x, d_x in timed)
    return Operands(state, MatrixInputs._make(gradients))


def _parts(rows: int, key_heads: int, heads: int) -> int:
    """Heads that share a key add to one gradient, unless that leaves threads without work."""
    divisors = (parts for parts in range(key_heads, heads, key_heads) if heads % parts == 0)
    return next((parts for parts in divisors if rows * parts >= _ENOUGH_TASKS), heads)


def _in_memory_order(options: Options, steps: jax.Array) -> jax.Array:
    """Swaps rows and time if that undoes the user's layout. It is its own inverse."""
    return steps.swapaxes(0, 1) if options.time_major else steps


def _type(array: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _buffers(options: Options, operands: Operands, flags: Flags) -> list[jax.Array]:
    value = operands.inputs.value
    no_input, no_flags = value[..., :0], jnp.zeros((len(value), 0), bool)
    inputs = [_in_memory_order(options, no_input if x is None else x) for x in operands.inputs]
    return [*inputs, operands.state, *(no_flags if each is None else each for each in flags)]


def _call(
    name: str, options: Options, types: list[jax.ShapeDtypeStruct], arguments: list[jax.Array]
) -> list[jax.Array]:
    call = jax.ffi.ffi_call(f"jax_rnn_cpu_matrix_{name}", types)
    return list(call(*arguments, time_major=options.time_major, reverse=options.reverse))
