"""What the cells of Equinox and Haiku gain from `unroll` in place of their usual scan."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

import jax_rnn
from benchmarks import timing
from benchmarks.contestant import Apply, jax_runner

SIZES = ((4, 128, 64), (32, 100, 64))  # rows, steps, inputs
UNITS = 128


def equinox_ways(kind: Any, inputs: np.ndarray) -> tuple[Any, Apply, Apply]:
    """The weights, Equinox's way over time, and ours."""
    is_lstm = kind is eqx.nn.LSTMCell

    def start(*rows: int) -> Any:
        zeros = jnp.zeros((*rows, UNITS))
        return (zeros, zeros) if is_lstm else zeros

    def step(cell: Any, state: Any, x: jax.Array) -> Any:
        state = cell(x, state)
        return state, state[0] if is_lstm else state

    def theirs(cell: Any, x: jax.Array) -> jax.Array:
        return jax.vmap(lambda row: jax.lax.scan(functools.partial(step, cell), start(), row)[1])(x)

    def ours(cell: Any, x: jax.Array) -> jax.Array:
        return jax_rnn.unroll(functools.partial(step, jax.vmap(cell)), start(len(x)), x)[1]

    return kind(inputs.shape[-1], UNITS, key=jax.random.key(0)), theirs, ours


def haiku_ways(kind: Any, inputs: np.ndarray) -> tuple[Any, Apply, Apply]:
    """The weights, Haiku's way over time, and ours."""

    def theirs(x: jax.Array) -> jax.Array:
        core = kind(UNITS)
        return hk.dynamic_unroll(core, x, core.initial_state(len(x)), time_major=False)[0]

    def ours(x: jax.Array) -> jax.Array:
        core = kind(UNITS)
        return jax_rnn.unroll(lambda s, x: core(x, s)[::-1], core.initial_state(len(x)), x)[1]

    first, second = (hk.without_apply_rng(hk.transform(way)) for way in (theirs, ours))
    return jax.jit(first.init)(jax.random.key(0), inputs), first.apply, second.apply


CELLS: dict[str, Callable[[np.ndarray], tuple[Any, Apply, Apply]]] = {
    "eqx.nn.LSTMCell": functools.partial(equinox_ways, eqx.nn.LSTMCell),
    "eqx.nn.GRUCell": functools.partial(equinox_ways, eqx.nn.GRUCell),
    "hk.LSTM": functools.partial(haiku_ways, hk.LSTM),
    "hk.GRU": functools.partial(haiku_ways, hk.GRU),
}


def speed_up(ways: tuple[Any, Apply, Apply], inputs: np.ndarray, *, gradient: bool) -> str:
    """How much faster ours is, once the results have agreed."""
    weights, *applies = ways
    theirs, ours = (jax_runner(apply, weights, inputs, gradient=gradient) for apply in applies)
    for got, want in zip(jax.tree.leaves(ours()), jax.tree.leaves(theirs()), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-3 * np.abs(want).max())
    times = timing.race({"theirs": theirs, "ours": ours}, rounds=3)
    return f"{times['theirs'] / times['ours']:.1f}x"


def main() -> None:
    print(timing.processor())
    title = f"Speed-up over the library's own scan, {UNITS} units:"
    timing.print_header(title, "Cell", "Rows, steps, inputs", "Inference", "Gradient")
    for name, make_ways in CELLS.items():
        for size in SIZES:
            inputs = np.random.default_rng(0).standard_normal(size, np.float32)
            ways = make_ways(inputs)
            leads = (speed_up(ways, inputs, gradient=gradient) for gradient in (False, True))
            timing.print_row([f"`{name}`", str(size)[1:-1], *leads])


if __name__ == "__main__":
    main()
