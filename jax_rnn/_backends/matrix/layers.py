"""Runs a stack of mixing layers on whole sequences, and says when it cannot."""

import functools
from collections.abc import Callable
from typing import TypeAlias, cast

import jax
import jax.numpy as jnp

from jax_rnn._backends.cpu import runtime
from jax_rnn._backends.matrix import native
from jax_rnn._backends.matrix.definition import Flags, MatrixImplementation, Options
from jax_rnn._backends.matrix.sequence import WholeSequence
from jax_rnn._base.types import PyTree
from jax_rnn._cells import cell_of
from jax_rnn._cells.mixing import MixingCell, MixingSpec
from jax_rnn._cells.rounded import call_rounded
from jax_rnn._engine import layers
from jax_rnn._engine.call import Arguments, Call
from jax_rnn._engine.layers import Cells, Outputs, Runner, Timed
from jax_rnn._params import Carry
from jax_rnn._transforms.kernel import cannot_run

_Reorder: TypeAlias = Callable[[jax.Array], jax.Array]


def is_asked_for(call: Call) -> bool:
    """Whether the cell has a whole-sequence form, and the implementation is one that runs it."""
    return isinstance(call.spec, MixingSpec) and call.implementation in (None, "cpu", "chunked")


def is_one_step(call: Call) -> bool:
    """Whether the default should leave a call to XLA, which then fuses it with its neighbours."""
    return is_asked_for(call) and call.implementation is None and call.settings.steps == 1


def refusal(call: Call, arguments: Arguments) -> str | None:
    """Why a call that `is_asked_for` runs as any other cell's does, or None."""
    reason = None
    if arguments.reset_carry is not None:
        reason = "the whole-sequence form resets to zeros, not to a `reset_carry`"
    for wrapper in call.wrappers:
        if wrapper.acts_in_the_loop:
            reason = f"the whole-sequence form has no `{wrapper.name}`"
    if call.implementation == "chunked" and reason:
        raise cannot_run("chunked", reason)
    return reason or (_kernel_refusal(call, "cpu") if call.implementation == "cpu" else None)


def _kernel_refusal(call: Call, platform: str) -> str | None:
    sizes = (*call.settings.batch_shape, call.settings.steps)
    return native.refusal(platform, call.state_dtype, sizes, warn=False)


def describe(call: Call, platform: str) -> str:
    """What `explain` says of a call that has no `refusal`."""
    in_chunks = "chunked: the whole sequence at once, with the states from matrix products"
    if call.implementation == "chunked":
        return f"{in_chunks}, as asked"
    if (reason := _kernel_refusal(call, platform)) is None:
        kernel = f"the native kernel, {runtime.describe(None)}"
        return f"cpu: the whole sequence at once, with the states from {kernel}"
    if call.implementation == "cpu":
        raise cannot_run("cpu", reason)
    return f"{in_chunks}, because {reason}" if platform == "cpu" else in_chunks


def runner(call: Call) -> Runner:
    """The backend, for a call that has no `refusal`."""
    return Runner(functools.partial(layers.each_direction, _run_direction), call.state_dtype)


def _run_direction(call: Call, cells: Cells, carry: Carry, timed: Timed) -> tuple[Carry, Outputs]:
    cell, settings = cell_of(call.spec), call.settings
    assert isinstance(cell, MixingCell)
    implementation = cast(MatrixImplementation, call.implementation)
    options = Options(implementation, False, False, settings.precision)
    restart = None if timed.restarts is None else timed.restarts[..., 0]
    to_running_order, to_input_order = _orders(call, timed.mask)
    x, real, restart = jax.tree.map(to_running_order, (timed.inputs, timed.mask, restart))

    def at_real_steps(array: jax.Array) -> jax.Array:
        return array if real is None else jnp.where(real[..., None], array, 0)

    def mix(carry: PyTree, x: jax.Array) -> PyTree:
        return cell.mix(cells.params[0], carry, x, WholeSequence(options, Flags(real, restart)))

    run = functools.partial(call_rounded, mix) if settings.product_dtype else mix
    final, y = run(carry[0], at_real_steps(x))
    return (final,), Outputs(to_input_order(at_real_steps(y)))


def _orders(call: Call, real: jax.Array | None) -> tuple[_Reorder, _Reorder]:
    """Functions that put each row's real steps first, in the order of running, and back again."""
    reverse = call.spec.reverse
    if real is None or not (call.has_mask or reverse):
        reorder = functools.partial(jnp.flip, axis=1) if reverse else lambda array: array
        return reorder, reorder
    # The real steps' places, and after those the skipped ones'.
    counts = [jax.lax.cumsum(f.astype(jnp.int32), 1, reverse=reverse) for f in (real, ~real)]
    places = jnp.where(real, counts[0], counts[0].max(1, keepdims=True) + counts[1]) - 1

    def scatter(array: jax.Array, places: jax.Array) -> jax.Array:
        zeros = jnp.zeros_like(array)
        return zeros.at[places].set(array, unique_indices=True, mode="promise_in_bounds")

    def gather(array: jax.Array, places: jax.Array) -> jax.Array:
        return array.at[places].get(unique_indices=True, mode="promise_in_bounds")

    return lambda a: jax.vmap(scatter)(a, places), lambda a: jax.vmap(gather)(a, places)
