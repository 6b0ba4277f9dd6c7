"""What a Flax model gains from `jax_rnn.linen.RNN`: gradients with resets. Needs only Flax."""

import argparse
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

import jax_rnn.linen
from benchmarks import timing
from benchmarks.contestant import Apply, gradient_of
from jax_rnn._base.types import PyTree

CELLS: dict[str, Callable[[int], nn.RNNCellBase]] = {
    "GRUCell": nn.GRUCell,
    "OptimizedLSTMCell": nn.OptimizedLSTMCell,
    "MGUCell": nn.MGUCell,  # It has no hand-written kernel, so it is compiled.
}
SIZES = ((4, 128, 128), (16, 128, 128), (64, 64, 64))  # rows, steps, inputs
UNITS, SEEDS, RESET_RATE = 128, 8, 0.05


class Scanned(nn.Module):
    """The usual recurrent core of PPO in Flax: a scan that zeroes the carry where episodes end."""

    cell: nn.RNNCellBase

    def __call__(self, carry: PyTree, inputs: jax.Array, resets: jax.Array) -> jax.Array:
        def step(cell: nn.Module, carry: PyTree, step: PyTree) -> PyTree:
            x, reset = step
            return cell(jax.tree.map(lambda leaf: jnp.where(reset[:, None], 0, leaf), carry), x)

        scan = nn.scan(step, variable_broadcast="params", split_rngs={"params": False})
        return scan(self.cell, carry, (inputs, resets))[1]


def contestants(
    cell: nn.RNNCellBase, size: tuple[int, int, int], seeds: int | None
) -> dict[str, timing.Run]:
    """Both gradients on the same variables. With `seeds`, each has its own weights and data."""
    rows, steps, features = size
    layer = jax_rnn.linen.RNN(cell, time_major=True)
    applies: dict[str, Apply] = {
        "Flax": Scanned(cell).apply,
        "ours": lambda variables, carry, x, resets: layer.apply(
            variables, x, initial_carry=carry, resets=resets
        ),
    }
    rng, lead = np.random.default_rng(0), () if seeds is None else (seeds,)

    def draw(like: jax.ShapeDtypeStruct, scale: float = UNITS**-0.5) -> np.ndarray:
        return scale * rng.standard_normal(lead + like.shape, np.float32)

    key, x = jax.random.key(0), jax.ShapeDtypeStruct((steps, rows, features), np.float32)
    carry = jax.eval_shape(lambda: cell.initialize_carry(key, (rows, features)))
    variables, carry = jax.tree.map(draw, (jax.eval_shape(layer.init, key, x), carry))
    arguments = variables, carry, draw(x, 1.0), rng.random((*lead, steps, rows)) < RESET_RATE
    gradients = {name: gradient_of(apply) for name, apply in applies.items()}
    runs = {
        name: timing.jitted(gradient if seeds is None else jax.vmap(gradient), *arguments)
        for name, gradient in gradients.items()
    }
    ours, theirs = (jax.tree.leaves(runs[name]()) for name in ("ours", "Flax"))
    for got, want in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-3 * np.abs(want).max())
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cells", nargs="*", help=f"of {', '.join(CELLS)}; all by default")
    names = parser.parse_args().cells or list(CELLS)
    if unknown := set(names) - set(CELLS):
        parser.error(f"no such cell: {', '.join(sorted(unknown))}")
    print(timing.processor())
    columns = "Flax, ms", "jax_rnn, ms", "Speed-up", f"Under `vmap` over {SEEDS} seeds"
    title = f"Gradient with resets, {UNITS} units:"
    timing.print_header(title, "Cell", "Rows, steps, inputs", *columns)
    for name in names:
        for size in SIZES:
            cell = CELLS[name](UNITS)
            one, many = (timing.race(contestants(cell, size, seeds)) for seeds in (None, SEEDS))
            leads = (f"{times['Flax'] / times['ours']:.1f}x" for times in (one, many))
            timing.print_row([f"`{name}`", str(size)[1:-1], one["Flax"], one["ours"], *leads])


if __name__ == "__main__":
    main()
