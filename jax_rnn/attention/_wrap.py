"""A cell that attends."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_rnn._base.rows import laid_out_like, split_rows_like
from jax_rnn._base.types import PyTree, StepFn
from jax_rnn._checks.arrays import as_float_array, as_key
from jax_rnn.attention._attend import as_query, attend_checked
from jax_rnn.attention._memory import Memories, Memory, contract, memories_of
from jax_rnn.attention._params import AttentionWrapperParams, check_wrapper_params
from jax_rnn.attention._spec import AttentionWrapper, check_wrapper, mechanisms_of, pack, unpack
from jax_rnn.attention._state import AttentionWrapperState


def wrap(
    spec: AttentionWrapper,
    params: AttentionWrapperParams,
    memory: Memories,
    cell: StepFn,
    *,
    key: Array | None = None,
) -> Callable[[AttentionWrapperState, PyTree], tuple[AttentionWrapperState, Array]]:
    """Makes a cell attend to a memory.

    Each step feeds `[x, attention]` to `cell`, attends with its output as the query, and keeps the
    new attention for the next step. The memory stays outside the state, so that beam search
    neither copies nor reorders it.

    Args:
        spec: The wrapper.
        params: Its parameters, from `init`.
        memory: What `prepare` returned for it.
        cell: `cell(cell_state, input) -> (cell_state, query)`, such as
            `functools.partial(jax_rnn.step, spec, params)`.
        key: Draws `Monotonic.noise`, afresh for each row and `time`. Without a key there is none.

    Returns:
        A cell `(state, x) -> (state, y)`, whose first state comes from `zero_state`. `x` is
        `[rows, features]` and `y` is `[rows, spec.output_size]`. The state keeps its types.

    Examples:
        >>> import functools
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jax_rnn
        >>> from jax_rnn import attention
        >>> keys = jax.random.split(jax.random.key(0))
        >>> spec = attention.AttentionWrapper(attention.Luong(query_size=8, memory_size=4))
        >>> params = attention.init(keys[0], spec)
        >>> memory = attention.prepare(spec, params, jnp.ones((2, 5, 4)))
        >>> gru = jax_rnn.GRUSpec(3 + spec.attention_size, 8)
        >>> inner = functools.partial(jax_rnn.step, gru, jax_rnn.init(keys[1], gru))
        >>> cell = attention.wrap(spec, params, memory, inner)
        >>> state = attention.zero_state(spec, memory, jax_rnn.zero_carry(gru, 2))
        >>> state, y = cell(state, jnp.ones((2, 3)))
        >>> state.alignments.shape, y.shape
        ((2, 5), (2, 4))
    """
    check_wrapper(spec)
    check_cell(cell)
    mechanisms, memories = mechanisms_of(spec), memories_of(spec, memory)
    weights, kernels = check_wrapper_params(spec, params)
    key = None if key is None else as_key("key", key)

    def attending_cell(
        state: AttentionWrapperState, x: PyTree
    ) -> tuple[AttentionWrapperState, Array]:
        _check_state(spec, state, memories)
        cell_state, query = cell(
            state.cell_state, (spec.cell_input_fn or _join)(x, state.attention)
        )
        query = as_query("cell's output", mechanisms[0], query, ranks=(2,))
        alignments, parts = [], []
        coverages = unpack(spec, "state.coverage", state.coverage)
        for index, previous in enumerate(unpack(spec, "state.alignments", state.alignments)):
            keys = None if key is None else _row_keys(jax.random.fold_in(key, index), state.time)
            past = previous, coverages[index]
            alignment, context = attend_checked(
                mechanisms[index], weights[index], memories[index], query, *past, keys
            )
            alignments.append(alignment)
            parts.append(_attention_layer(spec, kernels[index], query, context))
        attention = jnp.concatenate(parts, -1)
        state = _advance(state, cell_state, attention, pack(spec, alignments))
        return state, attention if spec.output_attention else query

    return attending_cell


def check_cell(cell: object) -> None:
    """Raises unless `cell` can be called."""
    if not callable(cell):
        raise TypeError(f"`cell` must be a function (state, x) -> (state, y), but got {cell!r}.")


def _check_state(spec: AttentionWrapper, state: object, memories: list[Memory]) -> None:
    if not isinstance(state, AttentionWrapperState):
        raise TypeError(
            f"`state` must be an AttentionWrapperState, but got {type(state).__name__}. Make one "
            "with zero_state(spec, memory, cell_state)."
        )
    rows = np.shape(state.time)
    came = [np.shape(leaf) for leaf in jax.tree.leaves((state.attention, state.alignments))]
    wanted = [(*rows, spec.attention_size)] + [(*rows, each.mask.shape[1]) for each in memories]
    if came != wanted:
        raise ValueError(
            f"`state` has attention and alignments of shapes {came}, but needs {wanted}. Make it "
            "with this spec and memory."
        )


def _join(x: PyTree, attention: Array) -> Array:
    x = as_float_array("x", x)
    if x.shape[:-1] != attention.shape[:-1]:
        raise ValueError(
            f"`x` has shape {x.shape}, but the state needs [{attention.shape[0]}, features]."
        )
    return jnp.concatenate(split_rows_like([jnp.asarray(x), attention], attention), -1)


def _row_keys(key: Array, time: Array) -> Array:
    keys = jax.random.split(key, time.shape[0])
    # The keys stay whole, because JAX 0.8 cannot draw from keys that an explicit mesh splits.
    return jax.vmap(jax.random.fold_in)(keys, laid_out_like(time, keys))


def _attention_layer(
    spec: AttentionWrapper, kernel: Array | None, query: Array, context: Array
) -> Array:
    if kernel is None:
        return context
    attention = contract("ri,io->ro", jnp.concatenate([query, context], -1), kernel)
    if spec.activation_fn is not None:
        attention = spec.activation_fn(attention)
    return attention.astype(jnp.result_type(context, kernel))


def _advance(
    state: AttentionWrapperState, cell_state: PyTree, attention: Array, alignments: PyTree
) -> AttentionWrapperState:
    def as_type_of(old: Array, new: Array) -> Array:
        return new.astype(old.dtype)

    def record(history: Array, new: Array) -> Array:
        now = jnp.arange(history.shape[1], dtype=state.time.dtype)[None] == state.time[:, None]
        return jnp.where(now[..., None], as_type_of(history, new)[:, None], history)

    return AttentionWrapperState(
        cell_state=cell_state,
        attention=as_type_of(state.attention, attention),
        time=state.time + 1,
        alignments=jax.tree.map(as_type_of, state.alignments, alignments),
        alignment_history=jax.tree.map(record, state.alignment_history, alignments),
        coverage=jax.tree.map(lambda a, b: a + as_type_of(a, b), state.coverage, alignments),
    )
