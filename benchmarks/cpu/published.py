"""`unroll` against the cell's own `lax.scan`, for cells with integers, keys, inner loops and so on.

    python -m benchmarks.cpu.published

It fails if the outputs or the gradients differ.
"""

import argparse
import functools
import statistics
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_rnn
from benchmarks import published_cells, timing
from benchmarks.cpu import agreement
from benchmarks.published_cells import Case

SHAPES = ((8, 64, 64), (32, 64, 128), (16, 32, 256))  # Rows, steps, width.
# A spike or a draw is a jump. Where rounding decides one, two right programs part for that row.
_LEAST_AGREEING = 0.9


def _by_unroll(case: Case, params: Any, carry: Any, inputs: Any, key: jax.Array) -> Any:
    step = functools.partial(case.step, params)
    return jax_rnn.unroll(step, carry, inputs, key=key if case.draws else None)[1]


def _gradient(run: Any, params: Any, counted: jax.Array, *arguments: Any) -> Any:
    def loss(params: Any) -> jax.Array:
        outputs = jax.tree.leaves(run(params, *arguments))
        return sum((jnp.einsum("b...,b->", y * y, counted) for y in outputs), jnp.zeros(()))

    return jax.grad(loss)(params)


def _agreeing_rows(ours: Any, scan: Any) -> np.ndarray:
    def agree(a: jax.Array, b: jax.Array) -> np.ndarray:
        errors = np.abs(np.asarray(a) - np.asarray(b)).reshape(len(a), -1).max(1)
        return errors <= agreement.TOLERANCE * np.abs(b).max()

    return np.all(jax.tree.leaves(jax.tree.map(agree, ours, scan)), 0)


def _measure(case: Case, rounds: int) -> tuple[float, float, bool]:
    """The two speed-ups, and whether the results agree."""
    ways = {"ours": _by_unroll, "scan": published_cells.own_scan}
    runs = {name: functools.partial(way, case) for name, way in ways.items()}
    arguments = case.carry, case.inputs, jax.random.key(0)
    forward = {name: timing.jitted(run, case.params, *arguments) for name, run in runs.items()}
    counted = _agreeing_rows(forward["ours"](), forward["scan"]()).astype(np.float32)
    backward = {
        name: timing.jitted(functools.partial(_gradient, run), case.params, counted, *arguments)
        for name, run in runs.items()
    }
    difference = agreement.difference(backward["ours"](), backward["scan"]())
    first, second = (timing.race(each, rounds, round_seconds=0.03) for each in (forward, backward))
    agrees = counted.mean() >= _LEAST_AGREEING and difference <= agreement.TOLERANCE
    return first["scan"] / first["ours"], second["scan"] / second["ours"], bool(agrees)


def main() -> int:
    cells = {make.__name__: make for make in published_cells.CELLS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", nargs="+", choices=list(cells), default=list(cells))
    parser.add_argument("--shape", nargs=3, type=int, action="append", help="rows steps width")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    title = f"Speed-up of `unroll` over the cell's own scan. {timing.processor()}."
    timing.print_header(title, "Cell", "Shape", "Inference", "Gradient", "Agrees")
    all_agree = True
    for shape in options.shape or SHAPES:
        results, size = [], ", ".join(map(str, shape))
        for name in options.cells:
            results.append(_measure(cells[name](*shape), options.rounds))
            timing.print_row([name, size, *results[-1]])
        *ratios, agreements = zip(*results, strict=True)
        timing.print_row(["Geometric mean", size, *map(statistics.geometric_mean, ratios), ""])
        all_agree &= all(agreements)
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main())
