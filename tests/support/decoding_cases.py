"""Small language models whose every probability is known."""

import jax.numpy as jnp
import numpy as np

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
