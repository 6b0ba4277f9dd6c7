"""Refuses a module that changes its state inside a step, which is traced only once.

Haiku is looked up among the loaded modules, as Flax is. This file holds every private name of
Haiku's that the library uses.
"""

import contextlib
import enum
import functools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import jax
from jax.extend import core

from jax_rnn._base import compat
from jax_rnn._base.tracing import has_tracers
from jax_rnn._base.types import PyTree
from jax_rnn._base.watch_flax import STEP_KEY_ADVICE, Draw, watching_flax_state

T = TypeVar("T")

_SAMPLERS = ("random_bits", "random_gamma", "rng_bit_generator", "threefry2x32")


def call_watched(step: Callable[..., T], *arguments: PyTree) -> T:
    """Calls a user's step on pytrees of arrays."""

    def call(*arguments: PyTree) -> T:
        # The copy keeps the arguments whole if the step updates their containers in place.
        return step(*jax.tree.map(lambda leaf: leaf, arguments))

    draws: list[Draw] = []
    with watching_flax_state(draws), _watching_haiku(draws):
        result = call(*arguments)
    # `nn.jit` and `hk.cond` advance a stream too, so only the program shows whether there is noise.
    # A step that is given numbers is called anew each time, and so draws anew.
    if draws and has_tracers(arguments):
        with contextlib.ExitStack() as stack:
            for draw in draws:
                stack.enter_context(draw.rewound())
            if _repeats_noise(call, arguments):
                raise ValueError(draws[0].complaint)
    return result


@contextlib.contextmanager
def keeping_haiku_stream() -> Iterator[None]:
    """Takes back the block's draws if they left Haiku's stream with tracers, which would leak."""
    frame = _haiku_frame()
    stream = frame.rng_stack.peek() if frame else None
    if stream is None:
        yield
        return
    before = stream.internal_state
    try:
        yield
    finally:
        known = set(map(id, jax.tree.leaves(before)))
        if has_tracers([k for k in jax.tree.leaves(stream.internal_state) if id(k) not in known]):
            stream.replace_internal_state(before)


def _haiku_frame() -> PyTree:
    frames = getattr(sys.modules.get("haiku._src.base"), "frame_stack", None)
    return frames.peek() if frames else None


@contextlib.contextmanager
def _watching_haiku(draws: list[Draw]) -> Iterator[None]:
    if (frame := _haiku_frame()) is None:
        yield
        return
    base, keys = sys.modules["haiku._src.base"], _keys_of(frame)
    # This copy hands out the same module names again.
    earlier = frame.evolve(frame.params, frame.state, keys and base.PRNGSequence(keys))
    before = _held_by(frame)
    with keeping_haiku_stream():
        yield
        params, state, stream = map(_differ, before, _held_by(frame))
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
        complaint = (
            "Haiku's random stream was drawn on inside the step, so every step would have the same "
            f"dropout mask. {STEP_KEY_ADVICE}, and draw under `with hk.with_rng(key):`."
        )
        draws.append(Draw(complaint, lambda: base.frame_stack(earlier)))


def _keys_of(frame: PyTree) -> PyTree:
    return getattr(frame.rng_stack.peek(), "internal_state", None)


def _held_by(frame: PyTree) -> list[list[object]]:
    return [jax.tree.leaves(tree) for tree in (frame.params, frame.state, _keys_of(frame))]


def _differ(before: list[object], after: list[object]) -> bool:
    return len(before) != len(after) or any(map(operator.is_not, before, after))


class _Source(enum.Flag):
    """What a value in a step is computed from."""

    NEITHER = 0
    ARGUMENTS = enum.auto()
    REPEATED_NOISE = enum.auto()


def _repeats_noise(step: Callable[..., object], arguments: PyTree) -> bool:
    """Whether a result depends on a sample whose key none of the arguments reach."""

    def arrays(*arguments: PyTree) -> list[jax.Array]:
        return [leaf for leaf in jax.tree.leaves(step(*arguments)) if isinstance(leaf, jax.Array)]

    try:
        program = jax.make_jaxpr(arrays)(*arguments)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        return False  # It needs numbers, so it runs under `jax.disable_jit`, once for each step.
    results = _follow(program, [_Source.ARGUMENTS] * len(program.in_avals))
    return _Source.REPEATED_NOISE in _union(results)


def _union(sources: Iterable[_Source]) -> _Source:
    return functools.reduce(operator.or_, sources, _Source.NEITHER)


def _follow(program: Any, inputs: list[_Source]) -> list[_Source]:
    """The sources of a jaxpr's results, given those of its inputs."""
    jaxpr = getattr(program, "jaxpr", program)
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(var: Any) -> _Source:
        return _Source.NEITHER if isinstance(var, core.Literal) else known.get(var, _Source.NEITHER)

    for eqn in jaxpr.eqns:
        known.update(zip(eqn.outvars, _through(eqn, list(map(read, eqn.invars))), strict=True))
    return list(map(read, jaxpr.outvars))


def _through(eqn: Any, inputs: list[_Source]) -> list[_Source]:
    """Follows each operand apart, since a stream passes through control flow beside the data.

    A predicate only chooses among keys, so it does not make one new.
    """
    name, params = eqn.primitive.name, eqn.params
    if name == "cond":
        index, branches = eqn.invars[0], params["branches"]
        taken = [branches[int(index.val)]] if isinstance(index, core.Literal) else branches
        results = zip(*(_follow(branch, inputs[1:]) for branch in taken), strict=True)
        return [_union(each) | (inputs[0] & _Source.REPEATED_NOISE) for each in results]
    if name == "scan":
        return _follow_loop(params["jaxpr"], inputs, *compat.scan_operand_counts(eqn))
    if name == "while":
        start = params["cond_nconsts"]
        carry = _follow_loop(
            params["body_jaxpr"], inputs[start:], params["body_nconsts"], len(eqn.outvars)
        )
        [goes_on] = _follow(params["cond_jaxpr"], inputs[:start] + carry)
        return [each | (goes_on & _Source.REPEATED_NOISE) for each in carry]
    source = _union(inputs)
    for inner in compat.jaxprs_in_params(params):
        if (len(inner.invars), len(inner.outvars)) == (len(inputs), len(eqn.outvars)):
            return _follow(inner, inputs)
        source |= _union(_follow(inner, [source] * len(inner.invars)))
    keys = inputs[:1] if name == "random_gamma" else inputs
    if name in _SAMPLERS and _Source.ARGUMENTS not in _union(keys):
        source |= _Source.REPEATED_NOISE
    return [source] * len(eqn.outvars)


def _follow_loop(body: Any, inputs: list[_Source], constants: int, carried: int) -> list[_Source]:
    """Follows the body until the sources of its carry stop growing."""
    results, end = _follow(body, inputs), constants + carried
    carry = list(map(operator.or_, inputs[constants:end], results))
    if carry == inputs[constants:end]:
        return carry + results[carried:]
    return _follow_loop(body, inputs[:constants] + carry + inputs[end:], constants, carried)
