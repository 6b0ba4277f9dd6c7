"""The network of pronounce.py: a bidirectional encoder, and a decoder that attends to it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from pronounce_data import END, MAX_LENGTH, Padded, Symbols

import jax_rnn
from jax_rnn import attention, decoding

EMBEDDING_SIZE = 48
BEAM_SIZE = 4
LABEL_SMOOTHING = 0.1

Params = dict[str, Any]


class Model(NamedTuple):
    """The specs. They hold no arrays, so a model passes through `jax.jit` as it is."""

    encoder: jax_rnn.LSTMSpec
    decoder: jax_rnn.LSTMSpec
    mechanism: attention.Luong


def build(units: int) -> Model:
    """An encoder of `units` a direction, and a decoder as wide as both directions."""
    return Model(
        encoder=jax_rnn.LSTMSpec(EMBEDDING_SIZE, units, num_layers=2, bidirectional=True),
        decoder=jax_rnn.LSTMSpec(EMBEDDING_SIZE, 2 * units),
        mechanism=attention.Luong(query_size=2 * units, memory_size=2 * units),
    )


@jax.jit(static_argnames="symbols")
def init(key: jax.Array, model: Model, symbols: Symbols) -> Params:
    """Draws the parameters. The readout starts at zero."""
    keys, width = jax.random.split(key, 6), model.decoder.hidden_size
    lecun_normal = jax.nn.initializers.lecun_normal()
    return {
        "letters": jax.random.normal(keys[0], (len(symbols.letters), EMBEDDING_SIZE)),
        "phonemes": jax.random.normal(keys[1], (len(symbols.phonemes), EMBEDDING_SIZE)),
        "encoder": jax_rnn.init(keys[2], model.encoder),
        "decoder": jax_rnn.init(keys[3], model.decoder),
        "attention": attention.init(keys[4], model.mechanism),
        "combine": lecun_normal(keys[5], (2 * width, width)),
        "readout": jnp.zeros((width, len(symbols.phonemes))),
        "bias": jnp.zeros(len(symbols.phonemes)),
    }


def packed(model: Model, params: Params, dtype: str) -> Params:
    """The parameters, with the recurrent layers packed for inference in this type."""
    specs = {"encoder": model.encoder, "decoder": model.decoder}
    return params | {name: jax_rnn.pack(specs[name], params[name], dtype=dtype) for name in specs}


def encode(
    model: Model, params: Params, words: Padded, product_dtype: str | None = None
) -> tuple[attention.Memory, Any]:
    """Reads the letters. Returns what to attend to, and the decoder's first carry."""
    inputs = params["letters"][words.tokens]
    carry, outputs = jax_rnn.rnn(
        model.encoder,
        params["encoder"],
        inputs,
        seq_lengths=words.lengths,
        product_dtype=product_dtype,
    )
    memory = attention.prepare(
        model.mechanism, params["attention"], outputs, seq_lengths=words.lengths
    )
    both_directions = jax.tree.map(lambda *halves: jnp.concatenate(halves, -1), *carry[-2:])
    return memory, (both_directions,)


def read_out(
    model: Model, params: Params, memory: attention.Memory, queries: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Logits and alignments for the decoder's outputs: one a row, or a sequence of them."""
    alignments, context = attention.attend(model.mechanism, params["attention"], memory, queries)
    combined = jnp.tanh(jnp.concatenate([queries, context], -1) @ params["combine"])
    return combined @ params["readout"] + params["bias"], alignments


@jax.jit(static_argnames="product_dtype")
def force(
    model: Model, params: Params, words: Padded, phonemes: Padded, product_dtype: str | None = None
) -> tuple[jax.Array, jax.Array]:
    """Logits and alignments for each phoneme, given those before it.

    Attention is not fed back into the decoder, so all its steps are one call of the fused kernel.
    """
    memory, carry = encode(model, params, words, product_dtype)
    previous = jnp.pad(phonemes.tokens[:, :-1], [(0, 0), (1, 0)], constant_values=END)
    inputs = params["phonemes"][previous]
    _, queries = jax_rnn.rnn(
        model.decoder, params["decoder"], inputs, carry, seq_lengths=phonemes.lengths,
        product_dtype=product_dtype,
    )  # fmt: skip
    return read_out(model, params, memory, queries)


def loss(
    params: Params, model: Model, words: Padded, phonemes: Padded, product_dtype: str | None = None
) -> jax.Array:
    """The smoothed cross-entropy of a phoneme."""
    logits, _ = force(model, params, words, phonemes, product_dtype)
    return decoding.sequence_loss(
        logits, phonemes.tokens, seq_lengths=phonemes.lengths, label_smoothing=LABEL_SMOOTHING
    )


@jax.jit
def search(model: Model, params: Params, words: Padded) -> Padded:
    """Each word's likeliest phonemes with their END, by beam search."""
    memory, carry = encode(model, params, words)

    def step(carry: Any, tokens: jax.Array) -> tuple[Any, jax.Array]:
        inputs = params["phonemes"][tokens]
        carry, query = jax_rnn.step(model.decoder, params["decoder"], carry, inputs)
        return carry, read_out(model, params, memory, query)[0]

    start = jnp.full(len(words.lengths), END)
    result = decoding.beam_search(
        step, carry, start, end_token=END, max_steps=MAX_LENGTH - 1, beam_size=BEAM_SIZE
    )
    return Padded(result.tokens[:, 0], result.lengths[:, 0])
