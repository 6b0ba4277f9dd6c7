"""Checks and times the generated kernel on a GPU, beside a tuned scan and beside cuDNN."""

import argparse
import concurrent.futures
import functools
import statistics
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from benchmarks import cell_zoo, timing
from benchmarks.cases import Case
from benchmarks.contestant import by_unroll, gradient_of, ours
from benchmarks.gpu import peers
from benchmarks.gpu.tuned_flax import WAYS
from benchmarks.timing import Run

SHAPES = ((64, 128, 64, 128), (1024, 128, 128, 128), (16, 512, 32, 64), (64, 256, 128, 256))
WIDE_SHAPES = ((64, 128, 128, 512), (64, 128, 128, 1024))  # To find where cuDNN takes the lead.
TOLERANCE = 1e-2  # Of each gradient's largest element. A GPU's default products have 10 bits.


def _compiled(function: Any, *arguments: Any, **options: Any) -> Run:
    placed = jax.device_put(arguments)
    compiled = jax.jit(gradient_of(function)).lower(*placed).compile(options)
    return lambda: jax.block_until_ready(compiled(*placed))


def _race(name: str, makers: Mapping[str, Callable[[], Run | None]]) -> dict[str, float]:
    """The contestants' times. The first two must agree."""
    with concurrent.futures.ThreadPoolExecutor(len(makers)) as pool:  # Compiles side by side.
        made = dict(zip(makers, pool.map(lambda make: make(), makers.values()), strict=True))
    runs = {way: run for way, run in made.items() if run is not None}
    got, want = (jax.tree.leaves(jax.device_get(run())) for run in list(runs.values())[:2])
    error = np.max([abs(a - b).max() / abs(b).max() for a, b in zip(got, want, strict=True)])
    if not error <= TOLERANCE:
        raise SystemExit(f"FAILED: {name}: the generated kernel's gradient differs by {error:.1e}")
    return timing.race(runs, rounds=3)


def beside_the_scan(make: Any, rows: int, steps: int, inputs: int, units: int) -> float:
    """Prints one row, and returns how many times faster than the best scan the kernel is."""
    cell, rng = make(rows, inputs, units), np.random.default_rng(0)
    data = np.float32(rng.normal(size=(steps, rows, inputs))), rng.random((steps, rows)) < 0.02
    start = functools.partial(functools.partial, _compiled)
    makers = {"cuda": start(functools.partial(by_unroll, cell, "cuda"), cell.params, *data)}
    for way, (unroll, options) in WAYS.items():
        scan = functools.partial(cell_zoo.own_scan, cell, unroll=unroll)
        makers[way] = start(scan, cell.params, *data, **options)
    times = _race(name := f"{make.__name__} {rows}, {steps}, {inputs}, {units}", makers)
    ratio = min(times[way] for way in WAYS) / times["cuda"]
    timing.print_row([name, *times.values(), ratio])
    return ratio


def beside_cudnn(case: Case) -> float:
    """The same against the faster of our cuDNN path and PyTorch's."""
    arrays = case.params(), case.inputs().swapaxes(0, 1)
    makers: dict[str, Callable[[], Run | None]] = {
        name: functools.partial(
            _compiled, ours(case, time_major=True, implementation=name), *arrays
        )
        for name in ("cuda", "cudnn")
    }
    makers[peers.TORCH] = functools.partial(peers.CONTESTANTS[peers.TORCH], case, "float32", True)
    times = _race(str(case), makers)
    ratio = min(time for name, time in times.items() if name != "cuda") / times["cuda"]
    timing.print_row([case, *(times.get(name, "-") for name in makers), ratio])
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="shrink the cases, to try the program")
    shapes, wide = ([(2, 5, 3, 4)], ()) if parser.parse_args().tiny else (SHAPES, WIDE_SHAPES)
    sizes, card = "rows, steps, inputs, units", jax.devices()[0].device_kind

    title = f"A gradient in float32 with resets on {card}, in milliseconds:"
    timing.print_header(title, f"Cell, {sizes}", "cuda", *WAYS, "Best scan / cuda")
    cells = cell_zoo.flax_gru, cell_zoo.flax_lstm
    ratios = [beside_the_scan(make, *shape) for shape in shapes for make in cells]
    mean = statistics.geometric_mean(ratios)
    print(f"\nGeometric mean {mean:.1f}x, least {min(ratios):.1f}x. The targets are 8x and 3x.")

    title = "The same without resets:"
    timing.print_header(
        title, f"Cell, {sizes}, layers", "cuda", "cudnn", peers.TORCH, "Best / cuda"
    )
    cases = [Case("", cell, *shape) for shape in (*shapes, *wide) for cell in ("GRU", "LSTM")]
    by_case = {case: beside_cudnn(case) for case in cases}
    least = min(ratio for case, ratio in by_case.items() if case.hidden_size <= 512)
    behind = [case.hidden_size for case, ratio in by_case.items() if ratio < 1]
    print(f"\nUp to 512 units the least is {least:.2f}x. The target is 1.5x.")
    if behind:
        print(f"Set AHEAD_OF_CUDNN_UP_TO below {min(behind)}.")


if __name__ == "__main__":
    main()
