"""Times packed weights in each precision beside ONNX Runtime and PyTorch.

Ours is the jitted public call. It is compared with the fastest peer at the same precision or a
higher one, and each peer gets the better of one thread and all. A precision's mean is over the
cases where a peer has that precision.
"""

import argparse
import functools
import statistics
import time
from importlib.metadata import version

import jax
import numpy as np
import torch

import jax_rnn
from benchmarks import timing
from benchmarks.cases import CASES, Case
from benchmarks.contestant import jax_runner, ours
from benchmarks.cpu import onnx_peer, torch_peer
from benchmarks.timing import Run
from jax_rnn._backends import cpu

DTYPES = ("float32", "bfloat16", "int8")  # From the highest precision to the lowest.
PEERS = ("ONNX Runtime float32", "PyTorch float32", "PyTorch bfloat16", "ONNX Runtime int8")
INFERENCE = (
    Case("frame-small", "LSTM", 1, 1, 128, 128),
    Case("frame-gru", "GRU", 1, 1, 161, 384),
    Case("frame-large", "LSTM", 1, 1, 650, 650),
    Case("chunk-small", "LSTM", 1, 10, 40, 100, 2),
    Case("chunk-large", "LSTM", 1, 10, 80, 512, 2),
    Case("rows-gru", "GRU", 8, 100, 64, 200),
    Case("rows-medium", "LSTM", 24, 100, 80, 256),
    Case("rows-large", "LSTM", 20, 35, 650, 650),
)
GRADIENTS = (CASES["speech"], CASES["language"])
FRAMES, ROUNDS = 400, 10


def peers(case: Case) -> dict[str, list[Run]]:
    """The ways to run each peer, whose name ends in its precision."""
    params, inputs = case.params(), np.ascontiguousarray(case.inputs().swapaxes(0, 1))
    onnx = functools.partial(onnx_peer.runner, case, params, inputs)
    pytorch = functools.partial(torch_peer.runner, case, params, inputs, gradient=False)
    makers = {
        "ONNX Runtime float32": onnx,
        "PyTorch float32": pytorch,
        "PyTorch bfloat16": functools.partial(pytorch, dtype=torch.bfloat16),
    }
    if case.cell == "LSTM":  # Asked to quantize any other cell, it leaves it in float32.
        makers["ONNX Runtime int8"] = functools.partial(onnx, quantized=True)
    counts = sorted({1, timing.cores()})
    return {name: [make(threads=n) for n in counts] for name, make in makers.items()}


def packed_runner(case: Case, dtype: str) -> Run:
    """Our call, on weights that were packed beforehand."""
    packed = jax_rnn.pack(case.spec, case.params(), dtype=dtype)
    return jax_runner(ours(case), packed, case.inputs(), gradient=False)


def inference(cases: list[Case]) -> None:
    """Prints the times, the speed-ups and our errors."""
    leads: dict[str, list[float]] = {dtype: [] for dtype in DTYPES}
    errors = dict.fromkeys(DTYPES, 0.0)
    names = (*DTYPES, *PEERS)
    shape = "Batch, steps, input, units, layers"
    timing.print_header("Inference, in milliseconds:", shape, *names, "Speed-ups")
    for case in cases:
        others, packed = peers(case), {dtype: [packed_runner(case, dtype)] for dtype in DTYPES}
        exact = np.asarray(others["ONNX Runtime float32"][0]()).swapaxes(0, 1)
        times = timing.race_at_their_best(packed | others)
        ratios = []
        for rank, dtype in enumerate(DTYPES):
            rivals = [times[name] for name in others if name.endswith(DTYPES[: rank + 1])]
            lead = min(rivals) / times[dtype]
            if any(name.endswith(dtype) for name in others):
                leads[dtype].append(lead)
                ratios.append(f"{lead:.2f}x")
            else:
                ratios.append(f"({lead:.2f}x)")
            error = np.linalg.norm(np.asarray(packed[dtype][0]()) - exact) / np.linalg.norm(exact)
            errors[dtype] = max(errors[dtype], float(error))
        timing.print_row([case, *(times.get(name, "-") for name in names), ", ".join(ratios)])
    title = "In all, without the speed-ups in brackets, where no peer has the precision:"
    timing.print_header(title, "Precision", "Geometric mean", "Least", "Largest relative error")
    for dtype, counted in leads.items():
        timing.print_row([dtype, statistics.geometric_mean(counted), min(counted), errors[dtype]])


def frame_microseconds(case: Case, dtype: str | None) -> list[float]:
    """The time of each call in a stream that feeds the carry back. None is for unpacked weights."""
    spec, params = case.spec, case.params()
    weights = params if dtype is None else jax_rnn.pack(spec, params, dtype=dtype)
    step = jax.jit(functools.partial(jax_rnn.step, spec))
    carry, x = jax_rnn.zero_carry(spec, case.batch), jax.device_put(case.inputs()[:, 0])
    times = []
    for _ in range(FRAMES + 20):
        start = time.perf_counter()
        carry, y = step(weights, carry, x)
        y.block_until_ready()
        times.append(1e6 * (time.perf_counter() - start))
    return times[-FRAMES:]


def latency(cases: list[Case]) -> None:
    """Prints the median and the 99th percentile of a frame's time."""
    timing.print_header("A frame's median / 99th percentile, in µs:", "Case", "Unpacked", *DTYPES)
    for case in cases:
        rounds = [[frame_microseconds(case, d) for d in (None, *DTYPES)] for _ in range(ROUNDS)]
        found = np.percentile(rounds, [50, 99], axis=(0, 2)).T
        timing.print_row([case, *(f"{median:.0f} / {tail:.0f}" for median, tail in found)])


def gradients() -> None:
    """Prints the time of a gradient step, with and without `product_dtype`."""
    names = ("float32", "bfloat16", "PyTorch float32", "PyTorch bfloat16")
    timing.print_header("Gradient step, in milliseconds:", "Case", *names)
    for case in GRADIENTS:
        params, inputs = case.params(), case.inputs()
        by_time = np.ascontiguousarray(inputs.swapaxes(0, 1))
        pytorch = functools.partial(torch_peer.runner, case, params, by_time, gradient=True)
        ways = {}
        for name in DTYPES[:2]:
            ways[name] = [jax_runner(ours(case, product_dtype=name), params, inputs, gradient=True)]
            ways[f"PyTorch {name}"] = [pytorch(threads=timing.cores(), dtype=getattr(torch, name))]
        times = timing.race_at_their_best(ways, rounds=2)
        timing.print_row([case, *(times[name] for name in names)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    tables = {
        "inference": lambda: inference(list(INFERENCE)),
        "latency": lambda: latency([case for case in INFERENCE if case.steps == 1]),
        "gradients": gradients,
    }
    parser.add_argument("--only", choices=tables, help="print one table")
    only = parser.parse_args().only
    print(f"{timing.processor()}, {cpu.instruction_set()}")
    print(", ".join(f"{name} {version(name)}" for name in ("jax", "torch", "onnxruntime")))
    for dtype in DTYPES[1:]:
        print(cpu.runtime.describe(dtype))
    for name in [only] if only else tables:
        tables[name]()


if __name__ == "__main__":
    main()
