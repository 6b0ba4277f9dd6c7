"""Every function that traces a user's step once, as `loop(layer)`, with `layer: h -> h`."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_rnn
from jax_rnn import decoding

KEY, X, H = jax.random.key(0), np.ones((2, 4, 3), np.float32), np.ones((2, 32), np.float32)
TOKENS = np.zeros((2, 4), np.int32)
UNTIL = {"start_tokens": TOKENS[:, 0], "end_token": None, "max_steps": 4}


def as_step(layer):
    return lambda h, x: (h, layer(h))


def custom_spec(layer):
    spec = jax_rnn.CustomSpec(
        3, 32, init_fn=lambda *_: jnp.ones(()), step_fn=lambda _, h, x: (h, layer(h + 1))
    )
    return jax_rnn.rnn(spec, (jnp.ones(()),), X)[1]


def beam_score(layer):
    def score_fn(candidates, state):
        return candidates.log_probs + layer(state[:, 0]).sum()

    step = as_step(jnp.tanh)
    return decoding.beam_search(step, H, **UNTIL, beam_size=2, score_fn=score_fn).tokens


LOOPS = {
    "unroll": lambda layer: jax_rnn.unroll(as_step(layer), H, X)[1],
    "custom_spec": custom_spec,
    "teacher_force": lambda layer: decoding.teacher_force(as_step(layer), H, X).outputs,
    "scheduled_sample": lambda layer: (
        decoding.scheduled_sample(KEY, as_step(layer), H, TOKENS, probability=0.5).outputs
    ),
    "rollout": lambda layer: (
        decoding.rollout(
            KEY, as_step(jnp.tanh), H, H, max_steps=4, feed_fn=lambda key, y, _: layer(y)
        ).inputs
    ),
    "greedy": lambda layer: decoding.greedy(as_step(layer), H, **UNTIL).log_probs,
    "sample": lambda layer: decoding.sample(KEY, as_step(layer), H, **UNTIL).log_probs,
    "beam_search": lambda layer: (
        decoding.beam_search(as_step(layer), H, **UNTIL, beam_size=2).scores
    ),
    "beam_score": beam_score,
}
