"""A Keras layer's time loop on `unroll`, with Keras's meaning of a mask.

At a masked step Keras keeps the states, and gives out the first of them, or zeros if told to.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax.numpy as jnp
import keras
from jax import Array, lax

from jax_rnn._api.unroll import unroll
from jax_rnn._base.types import PyTree
from jax_rnn._engine.time import select_rows

# Over the states' leaves, since Keras nests them in containers of its own.
Step: TypeAlias = Callable[[list[Array], Array], tuple[list[Array], Array]]

_STOCK_CELLS = (keras.layers.LSTMCell, keras.layers.GRUCell, keras.layers.SimpleRNNCell)


def has_rows(states: PyTree, rows: int) -> bool:
    """Whether each state has the batch axis first, which `unroll` needs and Keras does not."""
    return all(state.shape[:1] == (rows,) for state in keras.tree.flatten(states))


def run(
    layer: Any, sequences: Array, states: PyTree, mask: Array | None, training: bool
) -> tuple[Array, Array, PyTree]:
    """Returns the last output, the outputs in the order of running, and the final states."""
    nest = functools.partial(keras.tree.pack_sequence_as, states)
    options = {"training": training} if getattr(layer.cell, "_call_has_training_arg", False) else {}

    def step(leaves: list[Array], x: Array) -> tuple[list[Array], Array]:
        output, new = layer.cell(x, nest(leaves), **options)
        return keras.tree.flatten(new), output

    def masked_output(leaves: list[Array]) -> Array:
        return _first_state(nest(leaves))

    start, reverse = keras.tree.flatten(states), bool(layer.go_backwards)
    repeats = not layer.zero_output_for_mask
    if mask is None:
        final, outputs = unroll(step, start, sequences, reverse=reverse)
    elif _is_stock(layer.cell, states):
        real = _real_steps(mask, sequences)
        final, outputs = unroll(step, start, sequences, mask=real, reverse=reverse)
        if repeats and not layer.return_sequences:
            return masked_output(final), masked_output(final)[:, None], nest(final)
        if repeats:
            outputs = _repeated(outputs, real, masked_output(start), reverse)
    else:
        masked_step = functools.partial(_masked_step, step, masked_output if repeats else None)
        inputs = sequences, _real_steps(mask, sequences)
        final, outputs = unroll(masked_step, start, inputs, reverse=reverse)
    outputs = jnp.flip(outputs, 1) if reverse else outputs
    return outputs[:, -1], outputs, nest(final)


def _first_state(states: PyTree) -> Array:
    """The state that Keras takes for the last output. In a stack, it is the top cell's."""
    return states[-1][0] if keras.tree.is_nested(states[0]) else states[0]


def _is_stock(cell: Any, states: PyTree) -> bool:
    """Whether masked steps can be skipped: rows do not mix, and the output is the first state."""
    if type(cell) is keras.layers.StackedRNNCells:
        is_nested = all(map(keras.tree.is_nested, states))
        return is_nested and all(type(part) in _STOCK_CELLS for part in cell.cells)
    return type(cell) in _STOCK_CELLS


def _real_steps(mask: Array, sequences: Array) -> Array:
    """`[batch, time]` flags. A mask for each feature keeps a step if it keeps any."""
    real = jnp.asarray(mask, bool)
    real = real.any(-1) if real.ndim == 3 else real
    rows, steps = sequences.shape[:2]
    if real.shape not in ((rows, steps), (1, steps)):
        raise ValueError(
            f"`mask` has shape {mask.shape}, but sequences of shape {sequences.shape} need one of "
            f"shape {(rows, steps)}."
        )
    return jnp.broadcast_to(real, (rows, steps))


def _repeated(outputs: Array, real: Array, start: Array, reverse: bool) -> Array:
    """Gives each skipped step the output of the last real one that ran, or else `start`."""
    steps = real.shape[1]
    time = lax.broadcasted_iota(jnp.int32, real.shape, 1)
    if reverse:
        source = lax.cummin(jnp.where(real, time, steps), 1, reverse=True)
    else:
        source = lax.cummax(jnp.where(real, time, -1), 1)
    has_run = (source >= 0) & (source < steps)
    taken = jnp.take_along_axis(outputs, jnp.where(has_run, source, 0)[..., None], 1, mode="clip")
    return jnp.where(has_run[..., None], taken, start[:, None])


def _masked_step(
    step: Step,
    masked_output: Callable[[list[Array]], Array] | None,
    leaves: list[Array],
    inputs: tuple[Array, Array],
) -> tuple[list[Array], Array]:
    """Shows the cell a masked step as it is, as Keras does, and discards the result."""
    x, real = inputs
    new, output = step(leaves, x)
    instead = jnp.zeros_like(output) if masked_output is None else masked_output(leaves)
    return select_rows(real, (new, output), (leaves, instead))
