"""What is attended to: masked values, and keys that are computed once."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_rnn._checks import as_flags, as_float_array, as_lengths
from jax_rnn._engine.time import real_steps
from jax_rnn.attention._params import check_params, check_wrapper_params
from jax_rnn.attention._spec import AttentionWrapper, Mechanism, mechanisms_of, pack, unpack


class Memory(NamedTuple):
    """A batch of sequences, ready to be attended to. `prepare` makes one.

    Attributes:
        keys: `[batch, positions, key_size]`.
        values: `[batch, positions, memory_size]`, zero where `mask` is false.
        mask: `[batch, positions]`, true at the real positions.
    """

    keys: Array
    values: Array
    mask: Array


def prepare(
    spec: Mechanism | AttentionWrapper,
    params: Any,
    values: Any,
    *,
    seq_lengths: Any = None,
    mask: Any = None,
) -> Any:
    """Masks the values and computes their keys, once for all the queries to come.

    Args:
        spec: A mechanism or a wrapper.
        params: Its parameters, from `init`.
        values: `[batch, positions, memory_size]`, such as an encoder's outputs. A wrapper's
            mechanisms all attend to it, unless it is a tuple with one array each; `seq_lengths`
            and `mask` are then tuples too.
        seq_lengths: Real positions in each row, `[batch]`.
        mask: False at the positions to ignore, `[batch, positions]`. Given both, both apply.
            What ignored positions hold, NaN included, reaches no result and no gradient.

    Returns:
        A `Memory`, in the promoted type of `values` and `params`; or a tuple of them for a wrapper
        that was given a sequence of mechanisms.
    """
    if not isinstance(spec, AttentionWrapper):
        return _prepare(spec, check_params(spec, params), values, seq_lengths, mask)
    mechanisms = mechanisms_of(spec)
    separate = isinstance(spec.mechanisms, tuple) and isinstance(values, tuple | list)

    def per_mechanism(name: str, value: Any) -> tuple[Any, ...]:
        if separate and value is not None:
            return unpack(spec, name, value)
        return (value,) * len(mechanisms)

    memories = map(
        _prepare,
        mechanisms,
        check_wrapper_params(spec, params)[0],
        per_mechanism("values", values),
        per_mechanism("seq_lengths", seq_lengths),
        per_mechanism("mask", mask),
    )
    return pack(spec, list(memories))


def _prepare(spec: Mechanism, params: Any, values: Any, seq_lengths: Any, mask: Any) -> Memory:
    values = as_float_array("values", values)
    if values.ndim != 3 or values.shape[2] != spec.memory_size:
        raise ValueError(
            f"`values` has shape {values.shape}, but the spec needs "
            f"[batch, positions, {spec.memory_size}]. Check `memory_size`."
        )
    batch, positions, _ = values.shape
    lengths = as_lengths(seq_lengths, (batch,), positions)
    real = real_steps(lengths, as_flags("mask", mask, (batch, positions)), positions)
    dtype = jnp.result_type(values, *jax.tree.leaves(params))
    values = jnp.asarray(values, dtype)
    if real is None:
        real = jnp.ones_like(values[..., 0], bool)
    else:
        values = jnp.where(real[..., None], values, 0)
    keys = contract("bsm,mu->bsu", values, params.memory_kernel).astype(dtype)
    return Memory(keys, values, jnp.asarray(real))


def contract(subscripts: str, a: Array, b: Array) -> Array:
    """An `einsum` whose sums and result are at least float32: scores overflow float16."""
    wide = jnp.result_type(a, b, jnp.float32)
    return jnp.einsum(subscripts, a.astype(wide), b.astype(wide))


def check_memory(spec: Mechanism, memory: Any) -> Memory:
    """Returns `memory` as JAX arrays, or raises unless `prepare` made it for such a mechanism."""
    if not isinstance(memory, Memory):
        raise TypeError(
            f"`memory` must be a Memory, but got {type(memory).__name__}. Make one with "
            "prepare(spec, params, values)."
        )
    memory = Memory(*map(jnp.asarray, memory))
    leading = memory.values.shape[:2]
    wanted = ((*leading, spec.key_size), (*leading, spec.memory_size), leading)
    if (came := tuple(array.shape for array in memory)) != wanted:
        raise ValueError(
            f"`memory` has keys, values and mask of shapes {came}, but the spec needs {wanted}. "
            "Prepare it with this spec."
        )
    return memory


def memories_of(spec: AttentionWrapper, memory: Any) -> list[Memory]:
    """Returns one checked memory for each of a wrapper's mechanisms."""
    return list(map(check_memory, mechanisms_of(spec), unpack(spec, "memory", memory)))


def rows_per_memory(name: str, rows: int, memory: Memory) -> int:
    """Returns K, given `B * K` rows of the argument `name` against `B` memories."""
    batch = memory.mask.shape[0]
    if rows == batch:
        return 1
    if batch == 0 or rows % batch != 0:
        raise ValueError(
            f"`{name}` has {rows} rows, but the memory has {batch}. It needs as many, or K times "
            "as many with row b * K + k attending to memory b."
        )
    return rows // batch
