"""The layers. All but the time loop is inherited from Keras.

They keep the names of Keras's classes, because its files store weights under those.
"""

import contextlib
from typing import Any

import jax
import keras
from keras.src.backend.common.stateless_scope import in_stateless_scope

from jax_rnn._base.types import PyTree
from jax_rnn.keras import _loop
from jax_rnn.keras._backend import check_backend

# Lets Keras rebuild a layer from its configuration, as `load_model` and `Bidirectional` do.
_registered = keras.saving.register_keras_serializable(package="jax_rnn")


@_registered
class RNN(keras.layers.RNN):
    """`keras.layers.RNN`, with its cell compiled as `jax_rnn.unroll` compiles one.

    It has the same arguments, weights and results. A cell that cannot be compiled runs as a scan.

    Args:
        cell: Any Keras cell, or a list of them to stack.
        return_sequences: Whether to return every step's output, or only the last.
        return_state: Whether to return the final states after the output.
        go_backwards: Whether to run from the last step, whose output then comes first.
        stateful: Whether each call starts from the states that the one before left.
        unroll: Whether to leave the loop to Keras, which writes out every step.
        zero_output_for_mask: Whether a masked step gives zeros, or repeats the last output.
        **kwargs: Those of any Keras layer, such as `name` and `dtype`.

    Raises:
        RuntimeError: If Keras's backend is not JAX.
    """

    def __init__(
        self,
        cell: Any,
        return_sequences: bool = False,
        return_state: bool = False,
        go_backwards: bool = False,
        stateful: bool = False,
        unroll: bool = False,
        zero_output_for_mask: bool = False,
        **kwargs: Any,
    ) -> None:
        check_backend(next(c.__name__ for c in type(self).__mro__ if c.__module__ == __name__))
        super().__init__(
            cell,
            return_sequences=return_sequences,
            return_state=return_state,
            go_backwards=go_backwards,
            stateful=stateful,
            unroll=unroll,
            zero_output_for_mask=zero_output_for_mask,
            **kwargs,
        )

    def inner_loop(
        self, sequences: jax.Array, initial_state: PyTree, mask: PyTree, training: bool = False
    ) -> tuple[jax.Array, jax.Array, PyTree]:
        """Keras's hook for the time loop: returns the last output, all outputs and the states."""
        mask = keras.tree.flatten(mask)[0]
        if self.unroll or not _loop.has_rows(initial_state, sequences.shape[0]):
            return super().inner_loop(sequences, initial_state, mask, training)
        # As in Keras's loop, no variable may keep what a traced step assigns to it.
        with contextlib.nullcontext() if in_stateless_scope() else keras.StatelessScope():
            return _loop.run(self, sequences, initial_state, mask, training)


@_registered
class LSTM(keras.layers.LSTM, RNN):
    """`keras.layers.LSTM`, with the same arguments, weights and results, and a faster loop.

    `use_cudnn` has no effect, since the loop's implementation is chosen as `jax_rnn.unroll` does.
    """

    inner_loop = RNN.inner_loop


@_registered
class GRU(keras.layers.GRU, RNN):
    """`keras.layers.GRU`, with the same arguments, weights and results, and a faster loop.

    `use_cudnn` has no effect, since the loop's implementation is chosen as `jax_rnn.unroll` does.
    """

    inner_loop = RNN.inner_loop


@_registered
class SimpleRNN(keras.layers.SimpleRNN, RNN):
    """`keras.layers.SimpleRNN`, with the same arguments, weights and results, and a faster loop."""

    inner_loop = RNN.inner_loop
