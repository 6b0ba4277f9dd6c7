"""`unroll` against the user's own `lax.scan`, plain and tuned. Float32, with resets.

It fails if any contestant's outputs or gradients differ from the plain scan's.
"""

import argparse
import functools
import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from benchmarks import cell_zoo, timing
from benchmarks.contestant import Apply, by_unroll, gradient_of
from benchmarks.cpu import agreement, hoisted_zoo, tuned_scan
from benchmarks.cpu.tuned_scan import HOISTED, PLAIN, Form

SHAPES = ((4, 400, 16, 32), (64, 64, 64, 128), (32, 100, 64, 256))  # Rows, steps, inputs, units.
# So narrow a scan is mostly the loop's overhead, which flatters us. Means are also given without.
SMALL_UNITS = 32
WORKS: dict[str, Callable[[Apply], Apply]] = {"Inference": lambda run: run, "Gradient": gradient_of}
FIGURES = {
    "over_plain": "Speed-up over plain",
    "over_tuned": "Speed-up over tuned",
    "memory": "Memory / plain's",
    "compiling": "Compiling / plain's",
    "growth": "Memory at 10x the steps / ours",
}

Record: TypeAlias = dict[str, Any]


class Program(NamedTuple):
    """A compiled contestant."""

    run: timing.Run
    memory: int
    compile_seconds: float


def _compile(function: Apply, arguments: Sequence[Any]) -> Program:
    start = time.perf_counter()
    compiled = jax.jit(function).lower(*arguments).compile()
    seconds, sizes = time.perf_counter() - start, compiled.memory_analysis()
    assert sizes is not None
    memory = sizes.temp_size_in_bytes + sizes.output_size_in_bytes
    return Program(lambda: jax.block_until_ready(compiled(*arguments)), memory, seconds)


def _compare(
    ours: Apply, scan_in: Callable[[Form], Apply], arguments: Any, options: argparse.Namespace
) -> Record:
    """The `FIGURES`, the times behind them, and how far each result is from the plain scan's."""
    plain, compiled = _compile(scan_in(PLAIN), arguments), _compile(ours, arguments)
    params, *steps = arguments
    longer = [jax.ShapeDtypeStruct((10 * len(a), *a.shape[1:]), a.dtype) for a in steps]
    with ThreadPoolExecutor(2) as pool:  # These two compile times are not reported.
        hoisted, for_longer = pool.map(
            _compile, [scan_in(HOISTED), ours], [arguments, [params, *longer]]
        )
    form, tried = tuned_scan.trial(
        plain.run,
        hoisted.run,
        lambda form: _compile(scan_in(form), arguments).run,
        thorough=options.thorough,
    )
    reference = plain.run()
    differences = {
        str(name): agreement.difference(run(), reference)
        for name, run in [("ours", compiled.run), *tried.items()]
    }
    contestants = {"ours": compiled.run, "plain": plain.run, "tuned": tried[form]}
    times = timing.race(contestants, options.rounds, round_seconds=0.05)
    if times["plain"] <= times["tuned"]:
        form, times["tuned"] = PLAIN, times["plain"]
    return {
        "over_plain": times["plain"] / times["ours"],
        "over_tuned": times["tuned"] / times["ours"],
        "memory": compiled.memory / plain.memory,
        "compiling": compiled.compile_seconds / plain.compile_seconds,
        "growth": for_longer.memory / compiled.memory,
        "tuned_form": str(form),
        "milliseconds": times,
        "differences": differences,
    }


def _measure(
    make: Callable[..., cell_zoo.Cell], shape: Sequence[int], options: argparse.Namespace
) -> Record:
    """One cell at one shape, for each of the `WORKS`."""
    rows, steps, inputs, units = shape
    cell, rng = make(rows, inputs, units), np.random.default_rng(0)
    x = rng.normal(size=(steps, rows, inputs)).astype(np.float32)
    resets = rng.random((steps, rows)) < 0.02
    if make in cell_zoo.DISTANCE_TO_JUMP:
        x = agreement.clear_of_jumps(cell, cell_zoo.DISTANCE_TO_JUMP[make], x, resets, rng)
    arguments = jax.device_put((cell.params, x, resets))

    def scan_in(work: str, form: Form) -> Apply:
        if form.hoisted:
            scan = functools.partial(
                hoisted_zoo.hoisted_scan, hoisted_zoo.BY_CELL[make], cell.carry
            )
        else:
            scan = functools.partial(cell_zoo.own_scan, cell)
        return WORKS[work](functools.partial(scan, unroll=form.unroll))

    record: Record = {"cell": make.__name__, "shape": ", ".join(map(str, shape)), "units": units}
    for work, transform in WORKS.items():
        ours = transform(functools.partial(by_unroll, cell, options.implementation))
        record[work] = _compare(ours, functools.partial(scan_in, work), arguments, options)
    return record


def summarize(records: Sequence[Record]) -> dict[str, Record]:
    """Each of the `FIGURES` over the cases, by the summary's title and then by work."""
    wider = [record for record in records if record["units"] > SMALL_UNITS]
    summaries: dict[str, tuple[Callable[[list[float]], float], Sequence[Record]]] = {
        "Geometric mean": (statistics.geometric_mean, records),
        f"Geometric mean above {SMALL_UNITS} units": (statistics.geometric_mean, wider),
        "Least": (min, records),
        "Most": (max, records),
    }
    return {
        title: {
            work: {figure: summary([case[work][figure] for case in cases]) for figure in FIGURES}
            for work in WORKS
        }
        for title, (summary, cases) in summaries.items()
        if cases
    }


def _report(record: Record) -> list[str]:
    """Prints a case's rows, and returns a line for each contestant that differs."""
    failures = []
    for work in WORKS:
        case, result = [record["cell"], record["shape"], work], record[work]
        largest = max(result["differences"].values())
        timing.print_row([*case, *(result[key] for key in FIGURES), result["tuned_form"], largest])
        for name, share in result["differences"].items():
            if share > agreement.TOLERANCE:
                failures.append(f"FAILED: {' / '.join(case)}: {name} differs by {share:.1e}")
    return failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", nargs="+", choices=[cell.__name__ for cell in cell_zoo.CELLS])
    parser.add_argument(
        "--shape", nargs=4, type=int, action="append", help="rows steps inputs units"
    )
    parser.add_argument("--implementation", choices=["cpu", "hoisted"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--thorough", action="store_true", help="tries more forms of the scan")
    parser.add_argument("--json", type=Path, help="also writes the figures to this file")
    options = parser.parse_args()
    title = f"`unroll` against the cell's own scan, plain and tuned. {timing.processor()}."
    columns = ("Cell", "Shape", "Work", *FIGURES.values(), "Tuned form", "Largest difference")
    timing.print_header(title, *columns)
    records, failures = [], []
    for make in cell_zoo.CELLS:
        if options.cells and make.__name__ not in options.cells:
            continue
        for shape in options.shape or SHAPES:
            records.append(_measure(make, shape, options))
            failures += _report(records[-1])
    summaries = summarize(records)
    timing.print_header("In all:", "Summary", "Work", *FIGURES.values())
    for name, by_work in summaries.items():
        for work, figures in by_work.items():
            timing.print_row([name, work, *figures.values()])
    if options.json:
        options.json.parent.mkdir(parents=True, exist_ok=True)
        options.json.write_text(json.dumps({"cases": records, "summaries": summaries}, indent=1))
    for failure in failures:
        print(failure)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
