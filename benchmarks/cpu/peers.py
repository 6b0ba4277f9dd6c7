"""Times jax_rnn beside Flax, PyTorch and ONNX Runtime, each at its best, in float32.

A peer gets its own layout, its faster cell class, and the better of one thread and all. Every
contestant has the same weights, and its outputs are compared with ours before it is timed.
"""

import argparse
import functools
import statistics
from importlib.metadata import version
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch

from benchmarks import flax_peer, timing
from benchmarks.cases import CASES, FURTHER, STANDARD, Case
from benchmarks.contestant import jax_runner, ours
from benchmarks.cpu import onnx_peer, torch_peer
from benchmarks.timing import Run
from jax_rnn._backends import cpu

OURS, SCAN = "jax_rnn", "our scan"
PEERS = ("Flax", "PyTorch", "ONNX Runtime")


def contestants(case: Case, *, gradient: bool) -> dict[str, list[Run]]:
    """The ways to run each contestant."""
    params, inputs = case.params(), case.inputs()
    by_time = np.ascontiguousarray(inputs.swapaxes(0, 1))
    variables, threads = flax_peer.stack_params(case, params), sorted({1, timing.cores()})
    ways = {
        OURS: [jax_runner(ours(case), params, inputs, gradient=gradient)],
        SCAN: [
            jax_runner(
                ours(case, implementation="xla", time_major=True),
                params,
                by_time,
                gradient=gradient,
            )
        ],
        "Flax": [
            jax_runner(
                flax_peer.stack(case, cell, time_major=True), variables, by_time, gradient=gradient
            )
            for cell in flax_peer.cell_types(case)
        ],
        "PyTorch": [
            torch_peer.runner(case, params, by_time, threads=n, gradient=gradient) for n in threads
        ],
    }
    if not gradient:
        ways["ONNX Runtime"] = [onnx_peer.runner(case, params, by_time, threads=n) for n in threads]
        expected = np.asarray(ways[OURS][0]()).swapaxes(0, 1)
        for name in (SCAN, *PEERS):
            for run in ways[name]:
                np.testing.assert_allclose(np.asarray(run()), expected, atol=1e-4, err_msg=name)
    return ways


def compare(cases: list[Case], *, gradient: bool) -> dict[str, dict[str, float]]:
    """Prints one table, and returns each case's milliseconds."""
    peers = PEERS[:2] if gradient else PEERS
    names = (OURS, SCAN, *peers)
    title = f"{'Gradient step' if gradient else 'Inference'}, in milliseconds:"
    timing.print_header(title, "Case", "Batch, steps, input, units, layers", *names, "Speed-up")
    results: dict[str, dict[str, float]] = {}
    for case in cases:
        times = results[case.name] = timing.race_at_their_best(contestants(case, gradient=gradient))
        lead = min(times[peer] for peer in peers) / times[OURS]
        timing.print_row([case.name, case, *(times[name] for name in names), f"{lead:.2f}x"])
    print()
    for label, group in (("standard", STANDARD), ("further", FURTHER)):
        rows = [results[case.name] for case in group if case.name in results]
        for name, against in ((OURS, peers), (OURS, peers[:1]), (SCAN, peers[:1])) if rows else ():
            leads = [min(row[peer] for peer in against) / row[name] for row in rows]
            print(
                f"{len(rows)} {label} cases, {name} against the best of {', '.join(against)}: "
                f"geometric mean {statistics.geometric_mean(leads):.2f}x, least {min(leads):.2f}x"
            )
    return results


def best_product_rate() -> float:
    """The machine's best rate on a large matrix product, in GFLOP/s, by PyTorch, XLA or NumPy."""
    rates = []
    torch.set_num_threads(timing.cores())
    for size in (1024, 2048):
        a = np.random.default_rng(0).standard_normal((size, size), np.float32)
        tensor = torch.from_numpy(a)
        ways: list[Any] = [
            functools.partial(torch.mm, tensor, tensor),
            timing.jitted(jnp.matmul, a, a),
            functools.partial(np.matmul, a, a),
        ]
        rates.append(2e-6 * size**3 / timing.race_at_their_best({"product": ways})["product"])
    return max(rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; all by default"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    cases = [CASES[name] for name in arguments.cases or CASES]

    packages = ("jax", "flax", "torch", "onnxruntime")
    print(f"{timing.processor()}, {cpu.instruction_set()}")
    print(", ".join(f"{package} {version(package)}" for package in packages))
    inference = compare(cases, gradient=False)
    compare(cases, gradient=True)
    rate = best_product_rate()
    timing.print_header(
        f"Inference against the best large product, {rate:.0f} GFLOP/s:", "Case", "GFLOP/s", "Share"
    )
    for case in cases:
        achieved = 1e-6 * case.operations / inference[case.name][OURS]
        timing.print_row([case.name, achieved, f"{achieved / rate:.0%}"])


if __name__ == "__main__":
    main()
