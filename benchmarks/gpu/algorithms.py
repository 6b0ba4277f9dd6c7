"""Times cuDNN's algorithms against each other, and cuDNN against the scan on a few steps.

These are the figures behind the choices in `_backends/cudnn/algorithms.py` and `kernel.py`.
"""

import argparse
import functools
import itertools

import jax

import jax_rnn
from benchmarks import timing
from benchmarks.cases import Case
from benchmarks.contestant import jax_runner, ours
from benchmarks.gpu import raw
from jax_rnn._backends.cudnn import algorithms
from jax_rnn._backends.cudnn.calls import Algorithm, Job


def compare_algorithms(dtype: str, hidden: int, batch: int, training: bool, steps: int) -> None:
    """Prints one row. An algorithm that cuDNN declines or fails on has no time."""
    spec, function = jax_rnn.LSTMSpec(hidden, hidden), raw.train if training else raw.infer
    buffers = jax.device_put(raw.draw(spec, dtype, batch, steps))
    runs, runtime, reasons = {}, raw.runtime(), []
    for algorithm in Algorithm:
        run = timing.jitted(functools.partial(function, Job(spec, algorithm, True)), buffers)
        before = runtime.fallbacks()
        try:
            run()
        except jax.errors.JaxRuntimeError as error:
            if algorithm == Algorithm.STANDARD:
                raise
            reasons.append(f"{algorithm.name}: {error}")
            continue
        if algorithm == Algorithm.STANDARD or runtime.fallbacks() == before:
            runs[algorithm] = run
        else:
            reasons.append(f"{algorithm.name}: {runtime.last_fallback()}")
    times = timing.race(runs, rounds=3) if len(runs) > 1 else {}
    candidates = algorithms.candidates(spec, buffers.x.dtype, False, runtime.gpus)
    winners = (a for a in candidates if a in runs and algorithms.wins(a, spec, batch, training))
    chosen = next(winners, Algorithm.STANDARD)
    loss = f"{times[chosen] / min(times.values()):.2f}x" if times else "no other runs"
    figures = (times.get(algorithm, "-") for algorithm in Algorithm)
    why = " ".join("; ".join(reasons).split())
    kind = "gradient" if training else "inference"
    timing.print_row([dtype, hidden, batch, kind, *figures, chosen.name, loss, why])


def compare_with_scan(case: Case) -> None:
    """Prints one row: inference from a tree of parameters."""
    runs = {
        name: jax_runner(
            ours(case, implementation=name), case.params(), case.inputs(), gradient=False
        )
        for name in ("cudnn", "xla")
    }
    timing.print_row([case, *timing.race(runs, rounds=3).values()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="shrink the cases, to try the program")
    tiny = parser.parse_args().tiny

    timing.print_header(
        "Few steps, in milliseconds:", "Batch, steps, input, units, layers", "cuDNN", "Scan"
    )
    for steps in (1,) if tiny else (1, 2, 8):
        compare_with_scan(Case("few", "LSTM", 32, steps, 128, 8 if tiny else 256))

    steps = 2 if tiny else 100
    names = (algorithm.name for algorithm in Algorithm)
    title = f"One LSTM layer over {steps} steps, in milliseconds:"
    columns = ("Type", "Units", "Batch", "Pass", *names, "Chosen", "Chosen / best", "Declined")
    timing.print_header(title, *columns)
    # From 129 to 192 units only inference is given the small algorithm, so both are timed there.
    real_sizes = [(64, True), (128, True), (192, False), (192, True), (512, True)]
    sizes = [(8, True)] if tiny else real_sizes
    grid = itertools.product(
        ("float32", "float16", "bfloat16"), sizes, (8,) if tiny else (8, 128, 1024)
    )
    for dtype, (hidden, training), batch in grid:
        compare_algorithms(dtype, hidden, batch, training, steps)


if __name__ == "__main__":
    main()
