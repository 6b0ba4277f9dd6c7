"""`unroll` against the user's own `lax.scan`: time, memory and compiling. Float32, with resets."""

import argparse
import functools
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks import cell_zoo, timing
from benchmarks.contestant import by_unroll, gradient_of

SHAPES = ((4, 400, 16, 32), (64, 64, 64, 128), (32, 100, 64, 256))  # Rows, steps, inputs, units.
MEASURES = ("speed-up", "memory", "compiling", "memory at 10x the steps")


def _bytes(compiled: jax.stages.Compiled) -> int:
    sizes = compiled.memory_analysis()
    assert sizes is not None
    return sizes.temp_size_in_bytes + sizes.output_size_in_bytes


def _compare(ways: dict[str, Callable[..., Any]], arguments: Any, rounds: int) -> list[float]:
    """The `MEASURES`. Memory and compiling are shares of the scan's, and the last of our own."""
    placed, runs, seconds, memory = jax.device_put(arguments), {}, {}, {}
    for name, function in ways.items():
        start = time.perf_counter()
        compiled = jax.jit(function).lower(*placed).compile()
        seconds[name], memory[name] = time.perf_counter() - start, _bytes(compiled)
        runs[name] = lambda compiled=compiled: jax.block_until_ready(compiled(*placed))
    times = timing.race(runs, rounds)
    longer = [jax.ShapeDtypeStruct((10 * len(a), *a.shape[1:]), a.dtype) for a in placed[1:]]
    growth = _bytes(jax.jit(ways["ours"]).lower(placed[0], *longer).compile()) / memory["ours"]
    shares = [figures["ours"] / figures["scan"] for figures in (memory, seconds)]
    return [times["scan"] / times["ours"], *shares, growth]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", nargs="+", choices=[cell.__name__ for cell in cell_zoo.CELLS])
    parser.add_argument(
        "--shape", nargs=4, type=int, action="append", help="rows steps inputs units"
    )
    parser.add_argument("--implementation", choices=["cpu", "hoisted"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, help="also writes the figures to this file")
    options = parser.parse_args()
    columns = [f"{work} {measure}" for work in ("Inference", "Gradient") for measure in MEASURES]
    timing.print_header(f"{__doc__} {timing.processor()}.", "Cell", "Shape", *columns)
    rng, records = np.random.default_rng(0), []
    for make in cell_zoo.CELLS:
        for rows, steps, inputs, units in options.shape or SHAPES:
            if options.cells and make.__name__ not in options.cells:
                continue
            cell = make(rows, inputs, units)
            x = np.float32(rng.normal(size=(steps, rows, inputs)))
            arguments = cell.params, x, rng.random((steps, rows)) < 0.02
            ways: dict[str, Callable[..., Any]] = {
                "scan": functools.partial(cell_zoo.own_scan, cell),
                "ours": functools.partial(by_unroll, cell, options.implementation),
            }
            gradients = {name: gradient_of(run) for name, run in ways.items()}
            figures = [
                f for own in (ways, gradients) for f in _compare(own, arguments, options.rounds)
            ]
            shape = f"{rows}, {steps}, {inputs}, {units}"
            timing.print_row([make.__name__, shape, *figures])
            records.append(
                {"cell": make.__name__, "shape": shape} | dict(zip(columns, figures, strict=True))
            )
    summaries: Any = {"Geometric mean": statistics.geometric_mean, "Least": min, "Most": max}
    for title, summary in summaries.items():
        timing.print_row([title, "", *(summary([r[name] for r in records]) for name in columns)])
    if options.json:
        options.json.parent.mkdir(parents=True, exist_ok=True)
        options.json.write_text(json.dumps(records))


if __name__ == "__main__":
    main()
