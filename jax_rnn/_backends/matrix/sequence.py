"""The recurrences of a mixing layer, on all steps at once."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_rnn._backends.matrix import primitives
from jax_rnn._backends.matrix.definition import Flags, Operands, Options
from jax_rnn._base.sharding import vary_like
from jax_rnn._base.types import PyTree
from jax_rnn._cells.matrix_step import MatrixInputs

# The maximum at a skipped step. What it scales is dropped, but must not overflow on the way.
_HUGE = 1e30


class WholeSequence:
    """A `mixing.Time` for rows that run forward, and whose real steps all come first."""

    def __init__(self, options: Options, flags: Flags) -> None:
        self._options, self._flags = options, flags

    def _last(self, timed: jax.Array, count: int) -> jax.Array:
        """The `count` entries that end at each row's last real step. So many precede the steps."""
        if self._flags.real is None:
            return timed[:, timed.shape[1] - count :]
        places = self._flags.real.sum(1, keepdims=True) + jnp.arange(count)[None]
        return jnp.take_along_axis(timed, places[..., None], 1, mode="promise_in_bounds")

    def convolve(
        self, window: jax.Array, x: jax.Array, taps: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        steps, reach = x.shape[1], window.shape[1]
        inputs = jnp.concatenate([window, x], axis=1)
        earlier = [inputs[:, start : start + steps] for start in range(reach)]
        window = self._last(inputs, reach)
        if self._flags.restart is not None:
            sequence = jnp.cumsum(self._flags.restart[..., None], axis=1, dtype=jnp.int32)
            of_inputs = jnp.pad(sequence, [(0, 0), (reach, 0), (0, 0)])
            earlier = [
                jnp.where(of_inputs[:, start : start + steps] == sequence, each, 0)
                for start, each in enumerate(earlier)
            ]
            window = jnp.where(self._last(of_inputs, reach) == sequence[:, -1:], window, 0)
        terms = [tap[None, None] * each for tap, each in zip(taps, [*earlier, x], strict=True)]
        return window, sum(terms[1:], terms[0])

    def remember(self, state: jax.Array, inputs: MatrixInputs) -> tuple[jax.Array, jax.Array]:
        return primitives.run(self._options, Operands(state, inputs), self._flags)

    def running_max(
        self, last: jax.Array, drift: jax.Array, floor: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        real, restart = self._flags
        is_first = lax.broadcasted_iota(jnp.int32, drift.shape, 1) == 0
        restarts = jnp.zeros_like(is_first) if restart is None else restart[..., None]
        if real is not None:
            drift = jnp.where(real[..., None], drift, 0)
            floor = jnp.where(real[..., None], floor, -jnp.inf)
        starts, start = is_first | restarts, jnp.where(restarts, 0, last[:, None])
        floor = jnp.where(starts, jnp.maximum(start + drift, floor), floor)
        after = _running_max(drift, floor, starts)
        before = jnp.where(starts, start, jnp.concatenate([last[:, None], after[:, :-1]], axis=1))
        last = after[:, -1]
        if real is not None:
            before, after = (jnp.where(real[..., None], m, _HUGE) for m in (before, after))
        return last, before, after


def _running_max(drift: jax.Array, floor: jax.Array, starts: jax.Array) -> jax.Array:
    """`m[t] = max(m[t - 1] + drift[t], floor[t])`, or `floor[t]` where it `starts`, as step 0 does.

    Each round doubles how far back every step has looked.
    """
    steps = drift.shape[1]
    rounds = 31 if jax.export.is_symbolic_dim(steps) else (steps - 1).bit_length()

    def look_back(seen: PyTree, distance: jax.Array) -> PyTree:
        drift, best, is_done = seen
        far_drift, far_best, far_is_done = (jnp.roll(each, distance, axis=1) for each in seen)
        best = jnp.where(is_done, best, jnp.maximum(far_best + drift, best))
        return (jnp.where(is_done, 0, far_drift + drift), best, is_done | far_is_done), None

    seen = drift, floor, starts
    distances = 1 << jnp.arange(rounds, dtype=jnp.int32)
    return lax.scan(look_back, vary_like(seen, seen), distances)[0][1]
