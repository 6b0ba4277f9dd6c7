"""Words all that keeps a cell from being compiled, with what to write instead."""

from collections.abc import Sequence
from typing import NamedTuple

from jax_rnn._compiler.emitter import Unsupported
from jax_rnn._compiler.front.equations import Equation
from jax_rnn._compiler.front.inner_loops import MOST_UNROLLED

_MOST_LEAVES = 3  # That are named for one obstacle.

_FOR_KEYS = (
    "a key in the carry must advance whatever the floats of the carry are; or pass `key` to "
    "`unroll`, and draw from the step's key"
)
_FOR_INDICES = "give each row its own index, with `jnp.take_along_axis` or `jax.vmap`"
# By the start of an operation's name, and by words in the reason.
_ADVICE = (
    ("", "works in key", _FOR_KEYS),
    ("random_", "", _FOR_KEYS),
    ("", "complex", "write it on the real and imaginary parts"),
    ("while", "", "give `lax.fori_loop` bounds that are Python integers"),
    ("scan", "", f"an inner loop is written out only up to {MOST_UNROLLED} operations"),
    ("cond", "", "compute both branches, and choose with `jnp.where`"),
    ("gather", "mixes the rows", _FOR_INDICES),
    ("scatter", "mixes the rows", _FOR_INDICES),
    ("scatter", "neither shared", _FOR_INDICES),
    ("dynamic_", "neither shared", _FOR_INDICES),
    ("custom_", "cannot be followed", "draw noise outside the function that has the custom rule"),
    ("reduce_", "mixes the rows", "if each row was meant, give the reduction an `axis`"),
    ("reshape", "batch axis", "keep the batch axis apart, as in `x.reshape(len(x), -1)`"),
    ("dot_general", "a product in", "cast the factors to floats"),
    ("scatter", "update_jaxpr", "write `x.at[i].set(f(x[i]))`"),
    ("fft", "", "multiply by the transform's matrix"),
)


class Obstacle(NamedTuple):
    """One reason. Without an equation, its message says what it speaks of."""

    error: Unsupported
    equation: Equation | None = None
    leaves: Sequence[str] = ()  # The parts of the new carry that need the equation.

    @property
    def advice(self) -> str | None:
        """What to write instead, if there is a way."""
        name, reason = self.equation.name if self.equation else "", str(self.error)
        fitting = (a for start, words, a in _ADVICE if name.startswith(start) and words in reason)
        return next(fitting, None)


def refusal(obstacles: Sequence[Obstacle]) -> Unsupported:
    """One error for them all. Each piece of advice is given once."""
    texts: dict[str, str] = {}
    advised: set[str | None] = {None}
    for obstacle in obstacles:
        text, leaves = str(obstacle.error), obstacle.leaves
        if text in texts:
            continue
        if leaves:
            more = " and others" * (len(leaves) > _MOST_LEAVES)
            text += f", on the way to {', '.join(leaves[:_MOST_LEAVES])}{more}"
        if obstacle.advice not in advised:
            advised.add(obstacle.advice)
            text += f" ({obstacle.advice})"
        texts[str(obstacle.error)] = text
    by_this_emitter = all(obstacle.error.by_this_emitter for obstacle in obstacles)
    return Unsupported("; and ".join(texts.values()), by_this_emitter=by_this_emitter)
