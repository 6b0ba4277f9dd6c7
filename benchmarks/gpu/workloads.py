"""Small programs that use the library as its manual does, for `defaults.py` to run."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_rnn
from jax_rnn import GRUSpec, LSTMSpec, attention, decoding

ROWS, STEPS, FEATURES, UNITS, VOCABULARY = 6, 12, 10, 48, 20
LENGTHS = np.array([12, 3, 0, 7, 12, 1])
LSTM = LSTMSpec(FEATURES, UNITS, 2, bidirectional=True, dropout=0.25)
GRU = GRUSpec(FEATURES, UNITS)


class Workload(NamedTuple):
    """A program that takes an implementation, and returns a pytree of arrays."""

    run: Callable[[Any], Any]
    on_cudnn: bool  # Whether the default should use cuDNN for any of it.
    eager: bool = False


def _normal(*shape: int, scale: float = 1.0) -> np.ndarray:
    """The same numbers for the same shape."""
    return scale * np.random.default_rng(shape).standard_normal(shape, np.float32)


def _flat(spec: jax_rnn.Spec) -> jax.Array:
    return jnp.asarray(_normal(jax_rnn.params_size(spec), scale=0.1))


INPUTS = _normal(ROWS, STEPS, FEATURES)
FLAGS = _normal(ROWS, STEPS) > 0.5


def _total(results: Any) -> jax.Array:
    """A loss to which every result matters."""
    return jnp.stack([jnp.sin(leaf).sum() for leaf in jax.tree.leaves(results)]).sum()


def _with_gradients(function: Callable[..., Any], *arguments: Any) -> Any:
    def loss(*arguments: Any) -> Any:
        return _total(results := function(*arguments)), results

    return jax.grad(loss, range(len(arguments)), has_aux=True)(*arguments)


def _train(spec: jax_rnn.Spec, implementation: Any, dropout: bool = False, **options: Any) -> Any:
    key = jax.random.key(0) if dropout else None
    options.update(dropout_key=key, implementation=implementation)
    params = jax_rnn.from_flat(spec, _flat(spec))
    return _with_gradients(functools.partial(jax_rnn.rnn, spec, **options), params, INPUTS)


def _gradient_of_each_row(implementation: Any) -> Any:
    layer = functools.partial(jax_rnn.rnn, GRU, implementation=implementation)
    return jax.vmap(functools.partial(_with_gradients, layer, _flat(GRU)))(INPUTS)


def _ensemble(implementation: Any) -> Any:
    layer = functools.partial(jax_rnn.rnn, GRU, inputs=INPUTS, implementation=implementation)
    return _with_gradients(jax.vmap(layer), _normal(3, jax_rnn.params_size(GRU), scale=0.1))


def _forward_mode(implementation: Any) -> Any:
    layer = functools.partial(jax_rnn.rnn, GRU, _flat(GRU), implementation=implementation)
    return jax.jvp(layer, [INPUTS], [np.cos(INPUTS)])


def _own_cell(implementation: Any) -> Any:
    def run(flat: jax.Array) -> Any:
        cell = functools.partial(jax_rnn.step, GRU, flat, implementation=implementation)
        return jax_rnn.unroll(cell, jax_rnn.zero_carry(GRU, ROWS), INPUTS, seq_lengths=LENGTHS)

    return _with_gradients(run, _flat(GRU))


def _linen(implementation: Any) -> Any:
    from jax_rnn import linen

    layer = linen.LSTM(UNITS, 2, bidirectional=True, implementation=implementation)
    apply = functools.partial(layer.apply, seq_lengths=LENGTHS, return_carry=True)
    return _with_gradients(apply, layer.init(jax.random.key(0), INPUTS), INPUTS)


def _nnx(implementation: Any) -> Any:
    from flax import nnx

    import jax_rnn.nnx

    layer = jax_rnn.nnx.GRU(
        FEATURES, UNITS, 2, flat=True, implementation=implementation, rngs=nnx.Rngs(0)
    )
    return layer(INPUTS), nnx.grad(lambda layer: _total(layer(INPUTS, return_carry=True)))(layer)


def _decoder(implementation: Any, encoder: Any) -> tuple[Callable[..., Any], Any]:
    """The step from tokens to logits of a decoder that attends to an encoder, and its state."""
    encoded = jax_rnn.rnn(GRU, encoder, INPUTS, seq_lengths=LENGTHS, implementation=implementation)
    wrapper = attention.AttentionWrapper(
        attention.Bahdanau(UNITS, UNITS, 16), attention_layer_size=24
    )
    spec = LSTMSpec(FEATURES + wrapper.attention_size, UNITS)
    params = attention.init(jax.random.key(0), wrapper)
    memory = attention.prepare(wrapper, params, encoded[1], seq_lengths=LENGTHS)
    cell = functools.partial(jax_rnn.step, spec, _flat(spec), implementation=implementation)
    attending = attention.wrap(wrapper, params, memory, cell)

    def step(state: Any, tokens: jax.Array) -> Any:
        state, y = attending(state, jnp.asarray(_normal(VOCABULARY, FEATURES))[tokens])
        return state, y @ _normal(wrapper.attention_size, VOCABULARY)

    return step, attention.zero_state(wrapper, memory, jax_rnn.zero_carry(spec, ROWS))


def _teacher_forcing(implementation: Any) -> Any:
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(ROWS, STEPS + 1))

    def loss(encoder: jax.Array) -> jax.Array:
        step, state = _decoder(implementation, encoder)
        forced = decoding.teacher_force(step, state, tokens[:, :-1], seq_lengths=LENGTHS)
        return decoding.sequence_loss(forced.outputs, tokens[:, 1:], seq_lengths=LENGTHS)

    return jax.value_and_grad(loss)(_flat(GRU))


def _generate(search: Callable[..., Any], implementation: Any, **options: Any) -> Any:
    step, state = _decoder(implementation, _flat(GRU))
    found = search(step, state, np.ones(ROWS, np.int32), end_token=0, max_steps=5, **options)
    return found.tokens, found.lengths, found.log_probs


def _sample(*arguments: Any, **options: Any) -> Any:
    return decoding.sample(jax.random.key(0), *arguments, **options)


def _layer(spec: jax_rnn.Spec, on_cudnn: bool = True, **options: Any) -> Workload:
    return Workload(functools.partial(_train, spec, **options), on_cudnn)


LAYERS = {
    "Without jit": _layer(GRU)._replace(eager=True),
    "A mask and dropout": _layer(LSTM, mask=~FLAGS, dropout=True),
    "Checkpoints": _layer(GRU, seq_lengths=LENGTHS, checkpoint_every=5),
    "A gradient for each row": Workload(_gradient_of_each_row, True),
    "An ensemble": Workload(_ensemble, True),
    "Forward mode": Workload(_forward_mode, True),
    "Resets": _layer(GRU, False, resets=FLAGS),
    "Peepholes and a clip": _layer(LSTMSpec(FEATURES, UNITS, peephole=True, cell_clip=0.5), False),
    "`step` under `unroll`": Workload(_own_cell, False),
}
MODELS = {
    "Linen": Workload(_linen, True),
    "NNX": Workload(_nnx, True),
    "Attention, with teacher forcing": Workload(_teacher_forcing, True),
    "Greedy decoding": Workload(functools.partial(_generate, decoding.greedy), True),
    "Sampling": Workload(functools.partial(_generate, _sample, top_k=5), True),
    "Beam search": Workload(functools.partial(_generate, decoding.beam_search, beam_size=3), True),
}
