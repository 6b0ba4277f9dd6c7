"""The loop of `greedy` and `sample`: compiled, in blocks of steps so that it can stop early."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_rnn._backends import choice
from jax_rnn._base import compat, tracing
from jax_rnn._base.sharding import explicit_axes, vary_like
from jax_rnn._base.types import PyTree
from jax_rnn._engine import loop
from jax_rnn._engine.devices import on_each_platform
from jax_rnn._engine.loop import Arrays, Loop, RunLoop
from jax_rnn._engine.settings import Settings
from jax_rnn._engine.time import Rules, Steps
from jax_rnn._transforms import autodiff

# docs/decoding.md states these. A longer block wastes more steps after the last row has ended, and
# a shorter one starts the kernel more often. So blocks grow once the rows have proved to be long.
_EARLY_BLOCK, _EARLY_STEPS, _LATE_BLOCK = 16, 48, 64
# Each thread holds a copy of the weights. Larger ones stay in no cache, and nothing is gained.
_MOST_BYTES = 16 * 2**20
# The hand-written kernel gives each thread a part of the weights, which wins from here on.
_MOST_KERNEL_BYTES = 4 * 2**20


class Progress(NamedTuple):
    """Where each row stands."""

    last: Array  # The token that it is fed next.
    lengths: Array
    log_probs: Array
    finished: Array
    state: PyTree

    @property
    def is_live(self) -> Array:
        """A row that met bad logits has NaN or -inf, and neither passes the comparison."""
        return ~self.finished & (self.log_probs > -jnp.inf)


class _Times(NamedTuple):
    """The steps at which blocks start. Unlike a `range`, it may stop at a symbolic size."""

    start: int
    stop: int
    step: int


# From the progress and the step's number, to the new progress and each row's token.
Advance: TypeAlias = Callable[[Progress, Array], tuple[Progress, Array]]


def generate(
    advance: Advance, first: Progress, tokens: Array, *, may_end: bool
) -> tuple[Progress, Array]:
    """Fills `tokens`, `[batch, max_steps]`, while any row is live.

    `advance` must change nothing at a step past the last, or for a row that is not live.
    """
    if compat.is_on("jax_disable_jit") or not _are_plain((first, tokens)) or 0 in tokens.shape:
        return _step_by_step(advance, first, tokens)
    first = loop.as_loop_carry(first, ())
    one_step = first, None, jax.ShapeDtypeStruct((), jnp.int32)
    cell, constants = tracing.trace(lambda progress, _, time: advance(progress, time), *one_step)
    if not _is_worth_compiling(cell, (constants, first)):
        return _step_by_step(lambda p, time: cell(constants, p, None, time), first, tokens)
    rows, steps = tokens.shape
    settings = Settings(
        batch_shape=(rows,),
        steps=_even_size(min(steps, _EARLY_STEPS), _EARLY_BLOCK) if may_end else steps,
        time_major=False,
        reverse=False,
        checkpoint_every=None,
        precision=jax.default_matmul_precision.value,
        product_dtype=None,
        implementation=None,
    )
    program = _Program(Loop(cell, settings), tuple(choice.routes(None, None).items()))
    return tracing.compiled(program)(constants, first, tokens)


def _even_size(steps: int, most: int) -> int:
    """That of the fewest equal blocks which cover the steps."""
    return -(-steps // -(-steps // most))


def _is_worth_compiling(cell: tracing.Traced, arrays: PyTree) -> bool:
    if cell.jaxpr.effects or not cell.can_be_kept or not _are_plain(arrays):
        return False
    kernels = filter(autodiff.request_of, tracing.nested_equations(cell.jaxpr.eqns))
    of_kernels = [var.aval for eqn in kernels for var in eqn.invars]
    return _size(arrays) <= _MOST_BYTES and _size(of_kernels) <= _MOST_KERNEL_BYTES


def _are_plain(arrays: PyTree) -> bool:
    """Whether their types have known sizes, and say nothing of devices."""
    return not any(
        any(explicit_axes(a))
        or compat.varying_axes(a)
        or any(map(jax.export.is_symbolic_dim, a.shape))
        for a in jax.tree.leaves(arrays)
    )


def _size(arrays: PyTree) -> int:
    return sum(t.size * t.dtype.itemsize for t in map(compat.type_of, jax.tree.leaves(arrays)))


@dataclasses.dataclass(frozen=True)
class _Program:
    """A whole call as a function of its arrays. An equal one need not be compiled again."""

    block: Loop  # The first.
    routes: tuple[tuple[str, choice.Route], ...]

    def __call__(self, constants: list[Array], first: Progress, tokens: Array) -> PyTree:
        arrays = Arrays(constants, first, _steps_from(0, self.block.settings.steps), Rules())
        runs = {}
        for platform, way in self.routes:
            if platform == "cpu":  # There the hoisted scan is no faster than the plain loop.
                way = way._replace(emitters=tuple(e for e in way.emitters if e.platform))
            runs[platform] = choice.compile_loop(way, self.block, arrays)
        return on_each_platform(runs, self._run, arrays, tokens)

    def _run(self, run_block: RunLoop | None, arrays: Arrays, tokens: Array) -> PyTree:
        size, steps = self.block.settings.steps, tokens.shape[1]
        if run_block is None:
            cell = functools.partial(self.block.cell, arrays.constants)
            return _step_by_step(lambda p, time: cell(p, None, time), arrays.carry, tokens)
        if size == steps:
            return run_block(arrays)

        def advance(size: int, progress: Progress, time: Array) -> PyTree:
            return run_block(arrays._replace(carry=progress, steps=_steps_from(time, size)))

        # The last block may pass the end, by less than a step for each block.
        state = arrays.carry, jnp.pad(tokens, [(0, 0), (0, -(-steps // _EARLY_BLOCK))])
        early = _Times(0, min(steps, _EARLY_STEPS), size)
        state = _while_live(functools.partial(advance, size), early, *state)
        if steps > _EARLY_STEPS:
            late = _Times(_EARLY_STEPS, steps, _even_size(steps - _EARLY_STEPS, _LATE_BLOCK))
            state = _while_live(functools.partial(advance, late.step), late, *state)
        return state[0], state[1][:, :steps]


def _steps_from(time: Array | int, size: int) -> Steps:
    return Steps(None, time=time + lax.broadcasted_iota(jnp.int32, (1, size), 1))


def _step_by_step(advance: Advance, first: Progress, tokens: Array) -> tuple[Progress, Array]:
    def one_step(progress: Progress, time: Array) -> tuple[Progress, Array]:
        progress, written = advance(progress, time)
        return progress, written[:, None]

    return _while_live(one_step, _Times(0, tokens.shape[1], 1), first, tokens)


def _while_live(
    advance: Advance, times: _Times, first: Progress, tokens: Array
) -> tuple[Progress, Array]:
    """Here `advance` takes a block of steps."""

    def goes_on(state: tuple[Array, Progress, Array]) -> Array:
        time, progress, _ = state
        return (time < times.stop) & progress.is_live.any()

    def extend(state: tuple[Array, Progress, Array]) -> tuple[Array, Progress, Array]:
        time, progress, tokens = state
        progress, written = advance(progress, time)
        tokens = lax.dynamic_update_slice_in_dim(tokens, written, time, 1)
        return time + times.step, progress, tokens

    start = vary_like(jnp.int32(times.start), first)
    return lax.while_loop(goes_on, extend, (start, first, tokens))[1:]
