"""Times `matrix_scan` beside the step in a `lax.scan` and Transformers' PyTorch code."""

import argparse
import importlib.util
import statistics
import sys
from typing import Any

import jax

from benchmarks import timing
from benchmarks.contestant import gradient_of, jax_runner
from benchmarks.matrix_cases import (
    Apply,
    Case,
    difference,
    of_every_kind,
    ours,
    own_scan,
    torch_runner,
)

SHAPES = [(4, 512, 4, 64), (16, 128, 4, 32), (1, 2048, 4, 128)]
TOLERANCE = 1e-4  # Of each array's largest element.
MEMORY_STEPS = 2048
KERNEL_BLOCK = 32  # As in ffi/cpu/matrix/head.h.
CASE = "Rows, steps, heads, width, rule, decay"


def by_transformers(query: Any, key: Any, value: Any, log_decay: Any, beta: Any = None) -> Any:
    """The chunked paths of Qwen3-Next and of Mamba-2. Neither has a decay for each key."""
    from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    if beta is not None:
        unscaled = query * query.shape[-1] ** 0.5
        return torch_chunk_gated_delta_rule(unscaled, key, value, log_decay, beta)[0]
    # It multiplies the rates by the time steps, so with steps of 1 the rates may vary over time.
    return mamba2_chunk_scan(value, log_decay.new_ones(log_decay.shape), log_decay, key, query, 64)


def compare(case: Case, gradient: bool, rounds: int) -> tuple[dict[str, float], bool]:
    """Prints one row. Returns how many times faster than the scan each is, and if all agree."""
    arrays = case.draw()
    ways = {"scan": own_scan, "cpu": ours("cpu"), "chunked": ours("chunked")}
    runs = {name: jax_runner(way, arrays, gradient=gradient) for name, way in ways.items()}
    if not case.decays_each_key and importlib.util.find_spec("transformers"):
        runs["Transformers"] = torch_runner(by_transformers, arrays, gradient=gradient)
    expected, *others = (run() for run in runs.values())
    error = max(difference(other, expected) for other in others)
    times = timing.race(runs, rounds)
    ratios = {name: times["scan"] / time for name, time in times.items() if name != "scan"}
    columns = [ratios.get(name, "") for name in ("cpu", "chunked", "Transformers")]
    timing.print_row([case, times["scan"], *columns, error])
    return ratios, error <= TOLERANCE


def report_speed(cases: list[Case], gradient: bool, rounds: int) -> bool:
    work = "The gradient of all inputs" if gradient else "Inference"
    columns = "Scan, ms", '"cpu"', '"chunked"', "Transformers", "Difference"
    timing.print_header(f"{work}, as times faster than the scan:", CASE, *columns)
    rows, agreements = zip(*(compare(case, gradient, rounds) for case in cases), strict=True)
    means = [statistics.geometric_mean(row[name] for row in rows) for name in ("cpu", "chunked")]
    timing.print_row(["Geometric mean", "", *means, "", ""])
    return all(agreements)


def gradient_bytes(apply: Apply, case: Case) -> int:
    """What XLA plans for a gradient besides its arguments and results. Nothing is run."""
    types = {
        name: jax.ShapeDtypeStruct((case.rows, case.steps, *array.shape[2:]), array.dtype)
        for name, array in case._replace(steps=1).draw().items()
    }
    analysis: Any = jax.jit(gradient_of(apply)).lower(types).compile().memory_analysis()
    return analysis.temp_size_in_bytes


def kernel_bytes(case: Case) -> int:
    """The most that the kernel's threads take for states, which XLA does not see."""
    states = case.steps // KERNEL_BLOCK + KERNEL_BLOCK + 4
    return min(timing.cores(), case.rows * case.heads) * states * case.width**2 * 4


def report_memory(cases: list[Case]) -> None:
    title = "A gradient's working memory, as a share of the scan's:"
    timing.print_header(title, CASE, "Scan, MiB", '"cpu"', '"chunked"')
    for case in cases:
        scan, native, chunked = (
            gradient_bytes(way, case) for way in (own_scan, ours("cpu"), ours("chunked"))
        )
        shares = (native + kernel_bytes(case)) / scan, chunked / scan
        timing.print_row([case, scan / 2**20, *shares])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("inference", "gradient", "memory"))
    parser.add_argument("--rounds", type=int, default=3)
    sizes = ("ROWS", "STEPS", "HEADS", "WIDTH")
    parser.add_argument("--shape", type=int, nargs=4, action="append", metavar=sizes)
    options = parser.parse_args()
    cases = [case for shape in options.shape or SHAPES for case in of_every_kind(*shape)]
    print(f"{timing.processor()}, JAX {jax.__version__}, float32")
    agreements = [
        report_speed(cases, work == "gradient", options.rounds)
        for work in ("inference", "gradient")
        if options.only in (None, work)
    ]
    if options.only in (None, "memory"):
        lengthened = [case._replace(steps=MEMORY_STEPS) for case in cases]
        report_memory([*lengthened, lengthened[0]._replace(steps=10 * MEMORY_STEPS)])
    if not all(agreements):
        print(f"FAILED: some results differ from the scan's by more than {TOLERANCE}")
    return not all(agreements)


if __name__ == "__main__":
    sys.exit(main())
