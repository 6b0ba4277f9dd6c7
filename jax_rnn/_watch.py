"""Refuses a module that changes its state inside a step, which is traced only once.

Haiku is looked up among the loaded modules, as Flax is. This file holds every private name of
Haiku's that the library uses.
"""

import contextlib
import operator
import sys
from collections.abc import Iterator

import jax

from jax_rnn._flax.watch import STEP_KEY_ADVICE, watching_flax_state
from jax_rnn._types import PyTree


@contextlib.contextmanager
def watching_module_state() -> Iterator[None]:
    """Surrounds the call of a user's step."""
    with watching_flax_state(), _watching_haiku():
        yield


@contextlib.contextmanager
def _watching_haiku() -> Iterator[None]:
    frames = getattr(sys.modules.get("haiku._src.base"), "frame_stack", None)
    if not frames:
        yield
        return
    before = _held_by(frames.peek())
    yield
    params, state, stream = map(_differ, before, _held_by(frames.peek()))
    if params:
        raise ValueError(
            "A Haiku module created a parameter inside the step, and this loop cannot return it. "
            "Build the module outside the step, and call it once before the loop "
            "`if hk.running_init()`."
        )
    if state:
        raise ValueError(
            "A Haiku module created or set its state inside the step, and this loop cannot return "
            "it. Keep what changes in the carry, or run the step with `hk.scan`. To create state "
            "that the step only reads, call the module once before the loop."
        )
    if stream:
        raise ValueError(
            "Haiku's random stream was drawn on inside the step, so every step would have the same "
            f"dropout mask. {STEP_KEY_ADVICE}, and draw under `with hk.with_rng(key):`."
        )


def _held_by(frame: PyTree) -> list[list[object]]:
    stream = getattr(frame.rng_stack.peek(), "internal_state", None)
    return [jax.tree.leaves(tree) for tree in (frame.params, frame.state, stream)]


def _differ(before: list[object], after: list[object]) -> bool:
    return len(before) != len(after) or any(map(operator.is_not, before, after))
