"""Times each cell of the zoo from tracing a gradient to its kernels. It needs NVRTC, and no GPU."""

import functools
import os
import tempfile
import time
from typing import Any

import jax
import numpy as np

from benchmarks import cell_zoo, timing
from benchmarks.contestant import by_unroll, gradient_of

ROWS, STEPS, INPUTS, UNITS = 64, 128, 64, 128


def seconds(make: Any) -> float:
    cell = make(ROWS, INPUTS, UNITS)
    data = np.zeros((STEPS, ROWS, INPUTS), np.float32), np.zeros((STEPS, ROWS), bool)
    gradient = jax.jit(gradient_of(functools.partial(by_unroll, cell, "cuda")))
    jax.clear_caches()
    start = time.perf_counter()
    gradient.trace(cell.params, *data).lower(lowering_platforms=("cuda",))
    return time.perf_counter() - start


def main() -> None:
    os.environ.setdefault("JAX_RNN_CUDA_DEVICE", "h100")
    timing.print_header("Seconds:", "Cell", "With an empty cache", "From the cache")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["JAX_RNN_CACHE_DIR"] = folder
        for make in cell_zoo.CELLS:
            timing.print_row([make.__name__, seconds(make), seconds(make)])


if __name__ == "__main__":
    main()
