"""Small language models whose every probability is known."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_rnn import decoding

END = 0


def table_model(seed, batch, vocabulary, steps, spread=1.5):
    """Log-probabilities `[batch, prefixes, vocabulary]` that depend on the whole prefix."""
    logits = np.random.default_rng(seed).normal(0, spread, (batch, vocabulary**steps, vocabulary))
    return np.float32(logits - np.log(np.exp(logits).sum(-1, keepdims=True)))


def prefix_number(tokens, vocabulary):
    """Where a table keeps a prefix. The start token, END, counts as a leading zero."""
    return sum(int(token) * vocabulary**n for n, token in enumerate(reversed(tokens)))


def table_decoder(table):
    """`(step, state, start_tokens)` for a table. The state alone remembers the row and prefix."""
    batch, _, vocabulary = table.shape

    def step(state, tokens):
        prefix = state["prefix"] * vocabulary + tokens
        # The shift shows whether logits are normalized.
        return state | {"prefix": prefix}, jnp.asarray(table)[state["row"], prefix] + 3

    zeros = np.zeros(batch, np.int32)
    return step, {"row": np.arange(batch, dtype=np.int32), "prefix": zeros}, zeros


def scripted_decoder(*probabilities, batch=1):
    """`(step, state, start_tokens)` for given probabilities at each step; the last ones repeat."""
    with np.errstate(divide="ignore"):
        logits = np.log(np.float32(probabilities))

    def step(time, _):
        return time + 1, jnp.asarray(logits)[jnp.minimum(time, len(logits) - 1)]

    return step, np.zeros(batch, np.int32), np.zeros(batch, np.int32)


def sample(step, *arguments, seed=0, **options):
    return decoding.sample(jax.random.key(seed), step, *arguments, **options)


def best_beam(*arguments, **options):
    result = decoding.beam_search(*arguments, beam_size=1, **options)
    return decoding.DecodeResult(*jax.tree.map(lambda leaf: leaf[:, 0], result[:5]))


def _from_first_tokens(decoder, **options):
    return lambda step, state, tokens: decoder(
        step, state, tokens[:, 0], end_token=END, max_steps=3, **options
    )


def _scheduled_sample(step, state, tokens):
    lengths = np.arange(len(tokens)) % 2 + 2
    return decoding.scheduled_sample(
        jax.random.key(0), step, state, tokens, probability=0.5, seq_lengths=lengths
    )


def _rollout(step, state, tokens):
    return decoding.rollout(
        jax.random.key(0),
        step,
        state,
        tokens[:, 0],
        max_steps=3,
        feed_fn=lambda key, logits, given: jnp.minimum(logits.argmax(1), given),
        covariates=tokens,
        stop_fn=lambda logits: logits.argmax(1) == END,
    )


# Each takes a step function, a state and `[batch, 3]` tokens.
EVERY_DECODER = {
    "greedy": _from_first_tokens(decoding.greedy),
    "sample": _from_first_tokens(sample, temperature=0.8, top_k=3, top_p=0.9),
    "beam_search": _from_first_tokens(decoding.beam_search, beam_size=2, length_penalty=0.5),
    "teacher_force": decoding.teacher_force,
    "scheduled_sample": _scheduled_sample,
    "rollout": _rollout,
}
