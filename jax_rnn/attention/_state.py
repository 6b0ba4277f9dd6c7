"""The state of a wrapped cell."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jax_rnn._base.export_names import serializable
from jax_rnn._base.rows import at_least_float32, reshape_rows
from jax_rnn._base.sharding import zeros_for
from jax_rnn._base.types import PyTree
from jax_rnn._checks.arrays import as_float_dtype
from jax_rnn.attention._attend import at_first_position
from jax_rnn.attention._memory import Memories, memories_of, rows_per_memory
from jax_rnn.attention._spec import AttentionWrapper, Monotonic, check_wrapper, mechanisms_of, pack


@serializable("jax_rnn.attention.AttentionWrapperState")
class AttentionWrapperState(NamedTuple):
    """What an attending cell carries from step to step. Every leaf has the batch first.

    The last three fields hold one array, or a tuple of them if the wrapper was given a sequence
    of mechanisms.

    Attributes:
        cell_state: The inner cell's state.
        attention: `[batch, attention_size]`, the last step's attention, fed to the next step.
        time: `[batch]`, the number of steps that each row has taken.
        alignments: `[batch, positions]`, the last step's alignments.
        alignment_history: `[batch, history_length, positions]`, the alignments of each row's
            first `history_length` steps, and zeros for those not taken yet.
        coverage: `[batch, positions]`, the sum of all alignments so far, in at least float32.
    """

    cell_state: PyTree
    attention: Array
    time: Array
    alignments: PyTree
    alignment_history: PyTree
    coverage: PyTree

    def clone(self, **fields: PyTree) -> "AttentionWrapperState":
        """Returns a copy with some fields replaced by values of the same tree, shapes and types.

        Raises:
            ValueError: If a field is unknown, or its new value differs from the old one in tree,
                shape or type. A symbolic size matches only itself.
        """
        for name, value in fields.items():
            if name not in self._fields:
                raise ValueError(
                    f"clone: there is no field `{name}`. The fields are {', '.join(self._fields)}."
                )
            _check_replacement(name, value, getattr(self, name))
        # JAX takes NumPy's float64 for float32, so such a leaf has yet to be given that type.
        fields = jax.tree.map(lambda a: jnp.asarray(a) if isinstance(a, np.ndarray) else a, fields)
        return self._replace(**fields)


def _check_replacement(name: str, new: PyTree, old: PyTree) -> None:
    structure: object = jax.tree.structure(new)
    if structure != (kept := jax.tree.structure(old)):
        raise ValueError(f"clone: `{name}` has the structure {structure}, but must keep {kept}.")
    for (path, leaf), like in zip(
        jax.tree.leaves_with_path(new), jax.tree.leaves(old), strict=True
    ):
        where = name + jax.tree_util.keystr(path)
        try:
            came, wanted = jax.typeof(leaf), jax.typeof(like)
        except TypeError:
            raise ValueError(f"clone: `{where}` must be an array, but got {leaf!r}.") from None
        if came.shape != wanted.shape:
            raise ValueError(
                f"clone: `{where}` has shape {came.shape}, but must keep {wanted.shape}. For "
                "another batch, call `zero_state`."
            )
        if came.dtype != wanted.dtype:
            raise ValueError(
                f"clone: `{where}` has type {came.dtype}, but must keep {wanted.dtype}. Cast it "
                "with `astype`."
            )


def zero_state(
    spec: AttentionWrapper,
    memory: Memories,
    cell_state: PyTree,
    *,
    dtype: DTypeLike | None = None,
) -> AttentionWrapperState:
    """Returns the state of a wrapped cell before its first step.

    Args:
        spec: The wrapper.
        memory: What `prepare` returned for it.
        cell_state: The inner cell's initial state: any pytree with the batch first in each leaf.
            Its batch may be a multiple of the memory's, as in `attend`.
        dtype: The type of the attention and alignments. Defaults to that of the memory.

    Returns:
        `cell_state` and zeros, except that monotonic alignments start at position 0.
    """
    check_wrapper(spec)
    memories = memories_of(spec, memory)
    rows = _count_rows(cell_state, default=memories[0].mask.shape[0])
    per_memory = [rows_per_memory("cell_state", rows, each) for each in memories]
    if dtype is None:
        dtype = jnp.result_type(*[each.keys for each in memories])
    dtype = as_float_dtype("dtype", dtype)
    # One column that is laid out over devices as the rows are.
    column = reshape_rows(zeros_for(memories[0].keys.sum(1), per_memory[0], dtype), 2, (rows, 1))
    blanks = [zeros_for(column, each.mask.shape[1], dtype) for each in memories]
    alignments = [
        at_first_position(blank) if isinstance(mechanism.alignment, Monotonic) else blank
        for mechanism, blank in zip(mechanisms_of(spec), blanks, strict=True)
    ]
    histories = [
        jnp.broadcast_to(blank[:, None], (rows, spec.history_length, blank.shape[1]))
        for blank in blanks
    ]
    wide = at_least_float32(dtype)
    return AttentionWrapperState(
        cell_state=cell_state,
        attention=zeros_for(column, spec.attention_size, dtype),
        time=column[:, 0].astype(jnp.int32),
        alignments=pack(spec, alignments),
        alignment_history=pack(spec, histories),
        coverage=pack(spec, [zeros_for(blank, blank.shape[1], wide) for blank in blanks]),
    )


def _count_rows(cell_state: PyTree, default: int) -> int:
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(cell_state)]
    if any(not shape or shape[0] != shapes[0][0] for shape in shapes):
        raise ValueError(
            f"`cell_state` has leaves of shapes {shapes}, but each must have the same batch first."
        )
    return shapes[0][0] if shapes else default
