"""Decoders that follow one hypothesis a row: greedy decoding and sampling."""

import functools
from collections.abc import Callable
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_rnn._base.export_names import serializable
from jax_rnn._base.rows import at_least_float32, split_rows_like
from jax_rnn._base.sharding import vary_like, zeros_for
from jax_rnn._base.tracing import call_cached
from jax_rnn._base.types import ArrayOrList
from jax_rnn._checks.arrays import as_key
from jax_rnn._checks.scalars import as_size
from jax_rnn.decoding._blocks import Progress, generate
from jax_rnn.decoding._checks import (
    State,
    Step,
    as_end_token,
    as_integers,
    as_setting,
    as_start,
    as_state,
    call_step,
)
from jax_rnn.decoding._rows import log_probabilities, pick, select_rows


@serializable("jax_rnn.decoding.DecodeResult")
class DecodeResult(NamedTuple, Generic[State]):
    """One hypothesis a row.

    A row whose logits hold a NaN, or ban every token, stops there without a token. It is not
    finished, and its `log_probs` is NaN or -inf.

    Attributes:
        tokens: `[batch, max_steps]`, without the start token. They are padded with the end token,
            or with -1 if there is none.
        lengths: `[batch]`, counting the end token.
        log_probs: `[batch]`, each hypothesis's log-probability under the model.
        finished: `[batch]`, true where the row took the end token.
        state: Each row's state after the step that gave its last token.
    """

    tokens: Array
    lengths: Array
    log_probs: Array
    finished: Array
    state: State


def greedy(
    step: Step[State],
    state: State,
    start_tokens: ArrayOrList,
    *,
    end_token: ArrayLike | None = None,
    max_steps: int,
) -> DecodeResult[State]:
    """Takes the likeliest token at each step, until every row has ended.

    Args:
        step: `step(state, tokens) -> (state, logits)`, with `[batch]` tokens and
            `[batch, vocabulary]` logits. A logit of -inf bans its token, and one of +inf wins.
        state: Any pytree with the batch first in each leaf.
        start_tokens: `[batch]`, the first tokens that `step` is given.
        end_token: The token that ends a row. With None, every row takes `max_steps` tokens.
        max_steps: The most tokens in a row. Static under `jit`.

    Examples:
        >>> import jax
        >>> from jax_rnn import decoding
        >>> def count_down(state, tokens):
        ...     return state, jax.nn.one_hot(tokens - 1, 5)
        >>> result = decoding.greedy(count_down, (), [4, 2], end_token=0, max_steps=5)
        >>> result.tokens.tolist(), result.lengths.tolist()
        ([[3, 2, 1, 0, 0], [1, 0, 0, 0, 0]], [4, 2])
    """
    return _generate(
        lambda _, log_probs: log_probs.argmax(-1), step, state, start_tokens, end_token, max_steps
    )


def sample(
    key: Array,
    step: Step[State],
    state: State,
    start_tokens: ArrayOrList,
    *,
    end_token: ArrayLike | None = None,
    max_steps: int,
    temperature: ArrayLike = 1.0,
    top_k: int | None = None,
    top_p: ArrayLike | None = None,
) -> DecodeResult[State]:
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

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from jax_rnn import decoding
        >>> def step(state, tokens):
        ...     return state, jnp.array([[0.0, 1.0, 2.0, 3.0]])
        >>> result = decoding.sample(jax.random.key(0), step, (), [0], max_steps=50, top_k=2)
        >>> sorted(set(result.tokens[0].tolist()))
        [2, 3]
    """
    key = as_key("key", key)
    # As arrays, new settings need no new program.
    heat = jnp.asarray(as_setting("temperature", temperature, "at least 0", lambda t: t >= 0))
    if top_k is not None:
        top_k = as_size("top_k", top_k)
    mass = None
    if top_p is not None:
        mass = jnp.asarray(as_setting("top_p", top_p, "in (0, 1]", lambda p: 0 < p <= 1))

    def choose(time: Array, log_probs: Array) -> Array:
        best, divisor = log_probs.max(-1), heat.astype(log_probs.dtype)
        # With the best at 0, a tiny temperature cannot turn every logit into -inf.
        logits = (log_probs - best[:, None]) / jnp.where(divisor > 0, divisor, 1)
        drawn = _draw(jax.random.fold_in(key, time), logits, top_k, mass).astype(jnp.int32)
        # `argmax` finds a NaN, which then stops its row.
        likeliest = lax.argmax(log_probs, 1, jnp.int32)
        return jnp.where((divisor > 0) & ~jnp.isnan(best), drawn, likeliest)

    return _generate(choose, step, state, start_tokens, end_token, max_steps)


def _draw(key: Array, logits: Array, top_k: int | None, top_p: Array | None) -> Array:
    if top_k is None and top_p is None:
        return jax.random.categorical(key, logits)
    vocabulary = logits.shape[-1]
    logits, tokens = lax.top_k(logits, vocabulary if top_k is None else min(top_k, vocabulary))
    if top_p is not None:
        probabilities = jax.nn.softmax(logits)
        likelier = jnp.cumsum(probabilities, -1) - probabilities
        kept = (likelier < top_p.astype(logits.dtype)) | (likelier == 0)
        logits = jnp.where(kept, logits, -jnp.inf)
    return pick(tokens, jax.random.categorical(key, logits))


def _generate(
    choose: Callable[[Array, Array], Array],
    step: Step[State],
    state: State,
    start_tokens: ArrayOrList,
    end_token: ArrayLike | None,
    max_steps: int,
) -> DecodeResult[State]:
    start = jnp.asarray(as_integers("start_tokens", start_tokens, "batch"), jnp.int32)
    state, max_steps = as_state(state, start.shape[0]), as_size("max_steps", max_steps)
    return call_cached(functools.partial(_loop, choose, step, end_token, max_steps), state, start)


def _loop(
    choose: Callable[[Array, Array], Array],
    step: Step[State],
    end_token: ArrayLike | None,
    max_steps: int,
    state: State,
    start: Array,
) -> DecodeResult[State]:
    state, start, logits_type = as_start(step, state, start)
    end = as_end_token(end_token, logits_type.shape[1])

    def advance(before: Progress, time: Array) -> tuple[Progress, Array]:
        state, logits = call_step(step, before.state, before.last)
        log_probs = log_probabilities(
            split_rows_like(logits, before.last, logits, gather_rest=True)
        )
        live, tokens = (
            before.is_live & (time < max_steps),
            choose(time, log_probs).astype(jnp.int32),
        )
        added = pick(log_probs, tokens)
        taken = live & (added > -jnp.inf)
        after = Progress(
            last=jnp.where(taken, tokens, before.last),
            lengths=before.lengths + taken.astype(jnp.int32),
            log_probs=before.log_probs + jnp.where(live, added, 0),
            finished=before.finished | (taken & (tokens == end)),
            state=select_rows(taken, state, before.state),
        )
        return after, jnp.where(taken, tokens, end)

    first = Progress(
        last=start,
        lengths=jnp.zeros_like(start),
        log_probs=jnp.zeros_like(start, at_least_float32(logits_type.dtype)),
        finished=jnp.zeros_like(start, bool),
        state=state,
    )
    arrays = first, zeros_for(start[:, None], max_steps, jnp.int32) + end
    final, tokens = generate(
        advance, *vary_like(arrays, arrays, logits_type), may_end=end_token is not None
    )
    return DecodeResult(tokens, final.lengths, final.log_probs, final.finished, final.state)
