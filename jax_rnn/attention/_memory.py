"""What is attended to: masked values, and keys that are computed once."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias, overload

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_rnn._base.export_names import serializable
from jax_rnn._base.rows import at_least_float32, split_rows_like
from jax_rnn._base.types import ArrayOrList, PyTree
from jax_rnn._checks.arrays import as_flags, as_float_array, as_lengths
from jax_rnn._checks.flags import as_booleans, with_nan_rows, wrong_rows
from jax_rnn._engine.time import real_steps
from jax_rnn.attention._params import (
    AttentionWrapperParams,
    MechanismParams,
    check_params,
    check_wrapper_params,
)
from jax_rnn.attention._spec import AttentionWrapper, Mechanism, mechanisms_of, pack, unpack


@serializable("jax_rnn.attention.Memory")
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


# A wrapper that was given a sequence of mechanisms has one of each for every mechanism.
Memories: TypeAlias = Memory | tuple[Memory, ...]
Values: TypeAlias = ArrayLike | Sequence[ArrayLike]
Padding: TypeAlias = ArrayOrList | Sequence[ArrayOrList | None] | None


@overload
def prepare(
    spec: Mechanism,
    params: MechanismParams,
    values: ArrayLike,
    *,
    seq_lengths: ArrayOrList | None = ...,
    mask: ArrayOrList | None = ...,
) -> Memory: ...
@overload
def prepare(
    spec: AttentionWrapper,
    params: AttentionWrapperParams,
    values: Values,
    *,
    seq_lengths: Padding = ...,
    mask: Padding = ...,
) -> Memories: ...
def prepare(
    spec: Mechanism | AttentionWrapper,
    params: MechanismParams | AttentionWrapperParams,
    values: Values,
    *,
    seq_lengths: Padding = None,
    mask: Padding = None,
) -> Memories:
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
            A negative or NaN entry raises if it is known, and makes its row NaN if it is traced.

    Returns:
        A `Memory`, in the promoted type of `values` and `params`; or a tuple of them for a wrapper
        that was given a sequence of mechanisms.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from jax_rnn import attention
        >>> spec = attention.Luong(query_size=3, memory_size=4)
        >>> params = attention.init(jax.random.key(0), spec)
        >>> memory = attention.prepare(spec, params, jnp.ones((2, 3, 4)), seq_lengths=[3, 1])
        >>> memory.mask.tolist()
        [[True, True, True], [True, False, False]]
    """
    if not isinstance(spec, AttentionWrapper):
        return _prepare(spec, check_params(spec, params), values, seq_lengths, mask)
    mechanisms = mechanisms_of(spec)
    separate = isinstance(spec.mechanisms, tuple) and isinstance(values, tuple | list)

    def per_mechanism(name: str, value: Padding) -> tuple[PyTree, ...]:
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


def _prepare(
    spec: Mechanism, params: MechanismParams, values: PyTree, seq_lengths: Padding, mask: Padding
) -> Memory:
    values = as_float_array("values", values)
    if values.ndim != 3 or values.shape[2] != spec.memory_size:
        raise ValueError(
            f"`values` has shape {values.shape}, but the spec needs "
            f"[batch, positions, {spec.memory_size}]. Check `memory_size`."
        )
    batch, positions, _ = values.shape
    lengths = as_lengths(seq_lengths, (batch,), positions)
    flags = as_flags("mask", mask, (batch, positions))
    real = real_steps(lengths, as_booleans(flags), positions)
    dtype = jnp.result_type(values, *jax.tree.leaves(params))
    values = jnp.asarray(values, dtype)
    if real is None:
        real = jnp.ones_like(values[..., 0], bool)
    else:
        values = jnp.where(real[..., None], values, 0)
    keys = contract("bsm,mu->bsu", values, params.memory_kernel).astype(dtype)
    memory = Memory(keys, values, split_rows_like(jnp.asarray(real), values))
    return _with_nan_rows(flags, memory)


def _with_nan_rows(flags: Array | None, memory: Memory) -> Memory:
    """A row with a wrong flag keeps every position, so that its NaN reaches the results."""
    if (wrong := wrong_rows([flags], 1)) is None:
        return memory
    return with_nan_rows(wrong, memory)._replace(mask=memory.mask | wrong[:, None])


def contract(subscripts: str, a: Array, b: Array) -> Array:
    """An `einsum` whose sums and result are at least float32: scores overflow float16."""
    wide = jnp.promote_types(at_least_float32(a.dtype), at_least_float32(b.dtype))
    return jnp.einsum(subscripts, a.astype(wide), b.astype(wide))


def check_memory(spec: Mechanism, memory: object) -> Memory:
    """Returns `memory` as JAX arrays, or raises unless `prepare` made it for such a mechanism."""
    if not isinstance(memory, Memory):
        raise TypeError(
            f"`memory` must be a Memory, but got {type(memory).__name__}. Make one with "
            "prepare(spec, params, values)."
        )
    mask, memory = memory.mask, Memory(*map(jnp.asarray, memory))
    leading = memory.values.shape[:2]
    wanted = ((*leading, spec.key_size), (*leading, spec.memory_size), leading)
    if (came := tuple(array.shape for array in memory)) != wanted:
        raise ValueError(
            f"`memory` has keys, values and mask of shapes {came}, but the spec needs {wanted}. "
            "Prepare it with this spec."
        )
    flags = as_flags("memory.mask", mask, leading)
    return _with_nan_rows(flags, memory._replace(mask=jnp.asarray(as_booleans(flags))))


def memories_of(spec: AttentionWrapper, memory: Memories) -> list[Memory]:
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
