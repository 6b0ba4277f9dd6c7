"""Peak resident memory of a call, beside PyTorch's. Linux only.

Each figure comes from a fresh process. It is the rise of the peak over what was resident once the
weights, the inputs and the compiled program were in place.
"""

import dataclasses
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np

from benchmarks import timing
from benchmarks.cases import CASES, STANDARD, Case
from benchmarks.contestant import gradient_of, ours

MB = 2**20


def _megabytes(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+) kB", status)[0]) / 1024


def _runner(case: Case, framework: str, gradient: bool, checkpoint_every: int | None) -> timing.Run:
    if framework == "PyTorch":
        from benchmarks.cpu import torch_peer

        inputs = np.ascontiguousarray(case.inputs().swapaxes(0, 1))
        return torch_peer.runner(
            case, case.params(), inputs, threads=timing.cores(), gradient=gradient
        )
    apply = ours(case, checkpoint_every=checkpoint_every)
    arguments = jax.block_until_ready(jax.device_put((case.params(), case.inputs())))
    compiled = jax.jit(gradient_of(apply) if gradient else apply).lower(*arguments).compile()
    return lambda: jax.block_until_ready(compiled(*arguments))


def _measure(case: Case, framework: str, gradient: bool, checkpoint_every: int | None) -> float:
    # A first call starts threads and loads code, which is not the call's own memory.
    _runner(Case("tiny", case.cell, 2, 2, 2, 2), framework, gradient, None)()
    run = _runner(case, framework, gradient, checkpoint_every)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _megabytes("VmRSS")
    run()
    return _megabytes("VmHWM") - before


def peak(
    case: Case, framework: str = "jax_rnn", *, gradient: bool, checkpoint_every: int | None = None
) -> float:
    """The megabytes that one call adds."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(_measure, case, framework, gradient, checkpoint_every).result()


def main() -> None:
    columns = ("Outputs", "Weights", "Inference", "Gradient", "Gradient, PyTorch")
    timing.print_header("Megabytes, at ten times each case's steps:", "Case", *columns, "Growth")
    for short in STANDARD:
        case = dataclasses.replace(short, steps=10 * short.steps)
        outputs = 4 * case.batch * case.steps * case.spec.output_size / MB
        weights = sum(leaf.nbytes for leaf in jax.tree.leaves(case.params())) / MB
        inference, gradient = peak(case, gradient=False), peak(case, gradient=True)
        growth = gradient / max(1, peak(short, gradient=True))
        peer = peak(case, "PyTorch", gradient=True)
        timing.print_row([case.name, outputs, weights, inference, gradient, peer, f"{growth:.1f}x"])

    title = "Megabytes for a gradient over 10,000 steps:"
    timing.print_header(title, "Case", "Plain", "checkpoint_every=100", "Share")
    for name in ("forecast", "policy", "speech"):
        case = dataclasses.replace(CASES[name], steps=10_000, batch=16)
        plain, saving = (peak(case, gradient=True, checkpoint_every=n) for n in (None, 100))
        timing.print_row([case, plain, saving, f"{saving / plain:.2f}"])


if __name__ == "__main__":
    main()
