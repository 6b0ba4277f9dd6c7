"""Checks and times the hoisted scan on a GPU, beside the user's own scan and cuDNN."""

import argparse
import concurrent.futures
import functools
import sys
from typing import Any

import jax
import numpy as np

import jax_rnn
from benchmarks import cell_zoo, timing
from benchmarks.contestant import by_unroll, gradient_of

TOLERANCE = 1e-2  # Of each gradient's largest element. A GPU's default products have 10 bits.
NEAREST_KERNEL = {
    cell_zoo.flax_gru: jax_rnn.GRUSpec,
    cell_zoo.flax_lstm: jax_rnn.LSTMSpec,
    cell_zoo.layer_norm_lstm: jax_rnn.LSTMSpec,
}


def compare(make: Any, rows: int, steps: int, inputs: int, units: int) -> bool:
    """Prints one row, and returns whether the gradients agree."""
    cell, spec = make(rows, inputs, units), NEAREST_KERNEL[make](inputs, units)
    rng = np.random.default_rng(0)
    x, resets = np.float32(rng.normal(size=(steps, rows, inputs))), rng.random((steps, rows)) < 0.02
    programs: dict[str, Any] = {
        "scan": (functools.partial(cell_zoo.own_scan, cell), cell.params, x, resets),
        "hoisted": (functools.partial(by_unroll, cell, "hoisted"), cell.params, x, resets),
        "cuDNN": (
            lambda *arrays: jax_rnn.rnn(spec, *arrays, time_major=True, implementation="cudnn")[1],
            jax_rnn.to_flat(spec, jax_rnn.init(jax.random.key(0), spec)),
            x,
        ),
    }
    runs = {name: timing.jitted(gradient_of(f), *rest) for name, (f, *rest) in programs.items()}
    with concurrent.futures.ThreadPoolExecutor(len(runs)) as pool:  # Compiles them side by side.
        want, got, _ = pool.map(lambda run: jax.tree.leaves(jax.device_get(run())), runs.values())
    error = float(np.max([abs(a - b).max() / abs(b).max() for a, b in zip(got, want, strict=True)]))
    times = timing.race(runs, rounds=3)
    name = f"{make.__name__} {rows}, {steps}, {inputs}, {units}"
    timing.print_row([name, *times.values(), times["scan"] / times["hoisted"], error])
    if not error <= TOLERANCE:
        print(f"FAILED: {name}: the hoisted gradient differs from the scan's by {error:.1e}")
    return error <= TOLERANCE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="shrink the cases, to try the program")
    shape = (2, 5, 3, 4) if parser.parse_args().tiny else (64, 128, 64, 128)
    columns = ("Scan", "Hoisted", "cuDNN's plain cell, no resets", "Scan / hoisted", "Difference")
    title = "A gradient in float32 with resets, in milliseconds:"
    timing.print_header(title, "Cell, rows, steps, inputs, units", *columns)
    return sum(not compare(make, *shape) for make in NEAREST_KERNEL)


if __name__ == "__main__":
    sys.exit(main())
