"""Decoders that follow one hypothesis a row: greedy decoding and sampling."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_rnn._checks import as_key
from jax_rnn._sharding import vary_like, zeros_for
from jax_rnn._spec import as_size
from jax_rnn.decoding._checks import (
    Step,
    as_end_token,
    as_integers,
    as_setting,
    as_state,
    call_step,
)
from jax_rnn.decoding._rows import log_probabilities, pick, select_rows


class DecodeResult(NamedTuple):
    """One hypothesis a row.

    Attributes:
        tokens: `[batch, max_steps]`, without the start token and padded with the end token.
        lengths: `[batch]`, counting the end token.
        log_probs: `[batch]`, each hypothesis's log-probability under the model.
        finished: `[batch]`, false where `max_steps` came before an end token.
        state: Each row's state after the step that gave its last token.
    """

    tokens: Array
    lengths: Array
    log_probs: Array
    finished: Array
    state: Any


def greedy(
    step: Step, state: Any, start_tokens: ArrayLike, *, end_token: ArrayLike, max_steps: int
) -> DecodeResult:
    """Takes the likeliest token at each step, until every row has ended.

    Args:
        step: `step(state, tokens) -> (state, logits)`, with `[batch]` tokens and
            `[batch, vocabulary]` logits. A logit of -inf bans its token.
        state: Any pytree with the batch first in each leaf.
        start_tokens: `[batch]`, the first tokens that `step` is given.
        end_token: The token that ends a row.
        max_steps: The most tokens in a row. Static under `jit`.
    """
    return _generate(
        lambda _, log_probs: log_probs.argmax(-1), step, state, start_tokens, end_token, max_steps
    )


def sample(
    key: Array,
    step: Step,
    state: Any,
    start_tokens: ArrayLike,
    *,
    end_token: ArrayLike,
    max_steps: int,
    temperature: ArrayLike = 1.0,
    top_k: int | None = None,
    top_p: ArrayLike | None = None,
) -> DecodeResult:
    """Draws a token at each step, until every row has ended.

    `temperature`, `top_k` and `top_p` apply in that order. The result's `log_probs` are the model's
    own, before all three.

    Args:
        key: A PRNG key.
        step: As in `greedy`.
        state: As in `greedy`.
        start_tokens: As in `greedy`.
        end_token: As in `greedy`.
        max_steps: As in `greedy`.
        temperature: Divides the logits. 0 is greedy decoding.
        top_k: Keeps only this many of the likeliest tokens. Static under `jit`.
        top_p: Keeps the fewest likeliest tokens whose probabilities add up to at least this.
    """
    key = as_key("key", key)
    heat = as_setting("temperature", temperature, "at least 0", lambda value: value >= 0)
    if top_k is not None:
        top_k = as_size("top_k", top_k)
    mass = None if top_p is None else as_setting("top_p", top_p, "in (0, 1]", lambda p: 0 < p <= 1)

    def choose(time: Array, log_probs: Array) -> Array:
        # With the best at 0, a tiny temperature cannot turn every logit into -inf.
        logits = (log_probs - log_probs.max(-1, keepdims=True)) / jnp.where(heat > 0, heat, 1)
        drawn = _draw(jax.random.fold_in(key, time), logits, top_k, mass)
        return jnp.where(heat > 0, drawn, log_probs.argmax(-1))

    return _generate(choose, step, state, start_tokens, end_token, max_steps)


def _draw(key: Array, logits: Array, top_k: int | None, top_p: Any) -> Array:
    if top_k is None and top_p is None:
        return jax.random.categorical(key, logits)
    vocabulary = logits.shape[-1]
    logits, tokens = lax.top_k(logits, vocabulary if top_k is None else min(top_k, vocabulary))
    if top_p is not None:
        probabilities = jax.nn.softmax(logits)
        likelier = jnp.cumsum(probabilities, -1) - probabilities
        logits = jnp.where(likelier < top_p, logits, -jnp.inf)
    return pick(tokens, jax.random.categorical(key, logits))


def _generate(
    choose: Callable[[Array, Array], Array],
    step: Step,
    state: Any,
    start_tokens: Any,
    end_token: Any,
    max_steps: int,
) -> DecodeResult:
    start = jnp.asarray(as_integers("start_tokens", start_tokens, "batch"), jnp.int32)
    state, max_steps = as_state(state, start.shape[0]), as_size("max_steps", max_steps)
    end, logits_type = as_end_token(end_token, step, state, start)

    def unfinished(loop: tuple[Array, Array, DecodeResult]) -> Array:
        time, _, result = loop
        return (time < max_steps) & ~result.finished.all()

    def extend(loop: tuple[Array, Array, DecodeResult]) -> tuple[Array, Array, DecodeResult]:
        time, last, result = loop
        state, logits = call_step(step, result.state, last)
        log_probs, done = log_probabilities(logits), result.finished
        tokens = jnp.where(done, end, choose(time, log_probs).astype(jnp.int32))
        result = DecodeResult(
            tokens=lax.dynamic_update_index_in_dim(result.tokens, tokens, time, 1),
            lengths=result.lengths + ~done,
            log_probs=result.log_probs + jnp.where(done, 0, pick(log_probs, tokens)),
            finished=tokens == end,
            state=select_rows(done, result.state, state),
        )
        return time + 1, tokens, result

    empty = DecodeResult(
        tokens=zeros_for(start[:, None], max_steps, jnp.int32) + end,
        lengths=jnp.zeros_like(start),
        log_probs=jnp.zeros_like(start, jnp.result_type(logits_type.dtype, jnp.float32)),
        finished=jnp.zeros_like(start, bool),
        state=state,
    )
    loop = (jnp.int32(0), start, empty)
    return lax.while_loop(unfinished, extend, vary_like(loop, loop, logits_type))[2]
