"""Long checks of the CPU kernel and the compiler, each in a process of its own. Linux only.

    cases      Drawn calls against the NumPy reference, under AddressSanitizer and UBSan.
    cells      Drawn cells on the interpreter against the scan, under the same sanitizers.
    functions  Every function of jax.lax, jax.numpy and jax.nn in a cell, against the scan.
    training   Many training steps, over which resident memory must stay flat.
    huge       One call whose output has more than 2**31 elements. It needs 10 GB.

That a kernel which cannot allocate raises is among the quick tests.
"""

import argparse
import collections
import os
import random
import subprocess
import sys
import time
import traceback
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import jax_rnn
from jax_rnn._backends import cpu, library

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / "tests"), str(ROOT / "tests" / "support")]

import cell_fuzz  # noqa: E402
import function_sweep  # noqa: E402
import rnn_cases  # noqa: E402
import rnn_fuzz  # noqa: E402

CHECKS = ("cases", "cells", "functions", "training", "huge")
CASES_A_LAYOUT = 50  # Compiling costs as much as this many calls.
# The most rows, steps and features of a layout, and how many small cases one of its cases costs.
REACHES = [((14, 18, 70), 1)] * 7 + [((150, 3, 20), 10), ((3, 400, 20), 10), ((4, 20, 400), 10)]
MOST_GROWTH_MIB = 4  # A leak of half a kilobyte a step passes it in 10,000 steps.
HUGE_NEEDS_GIB = 10


def sanitized_environment() -> dict[str, str]:
    """Builds the kernel with the sanitizers, and returns the variables that load it."""
    build = ROOT / "build" / "sanitized"
    compiler = os.environ.get("CXX", "c++")
    options = ["-DJAX_RNN_SANITIZE=ON", f"-DJAX_RNN_FFI_INCLUDE_DIR={jax.ffi.include_dir()}"]
    for command in (
        ["cmake", "-S", str(ROOT), "-B", str(build), *options],
        ["cmake", "--build", str(build), "--target", "jax_rnn_cpu", "-j", str(os.cpu_count())],
    ):
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    # The sanitizer must load first, and can wrap C++ exceptions only if it finds them then.
    preload = [
        subprocess.check_output([compiler, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return {
        "JAX_RNN_LIBRARY_DIR": str(build / "ffi" / "cpu"),
        "LD_PRELOAD": ":".join(preload),
        # Python frees little at exit, and recording a stack for each of XLA's blocks is slow.
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
    }


def prepare_sanitized_run() -> None:
    if not hasattr(library.load("cpu"), "__asan_init"):
        sys.exit("the kernel that was loaded has no sanitizers")
    jax.config.update("jax_disable_most_optimizations", True)  # Compiling takes most of the time.


def check_cells(count: int, seed: int) -> str:
    """Draws cells, and runs each on every instruction set, with a drawn number of threads."""
    prepare_sanitized_run()
    # Unoptimized, the scan may round a maximum's operand in two ways, and so lose its gradient.
    jax.config.update("jax_disable_most_optimizations", False)
    rng = random.Random(seed)
    for _ in range(cells := count // CASES_A_LAYOUT):
        drawn = cell_fuzz.draw(own := rng.getrandbits(30), rng.choice([None, "inputs", "outputs"]))
        if trap := rng.choice([None, None, "unused", "rule on inputs", "singular", "counters"]):
            drawn = cell_fuzz.with_trap(drawn, trap, own)
        run, expected = cell_fuzz.outcome(drawn, "cpu"), cell_fuzz.outcome(drawn, "xla")()
        for isa in cpu.instruction_sets():
            with cpu.forced(isa, threads := rng.randint(1, 8)):
                try:
                    cell_fuzz.assert_outcome(run(), expected)
                except AssertionError as error:
                    error.add_note(f"cell {own} of {seed=}: {isa=}, {threads=}")
                    raise
        jax.clear_caches()
    return f"{cells:,} cells agree, in values and gradients"


def check_functions() -> str:
    """Reports every case that differs, since a new JAX may change several at once."""
    jax.config.update("jax_disable_most_optimizations", True)
    cases = list(function_sweep.distinct_cases(function_sweep.names()))
    cells, failed = collections.Counter[str](), 0
    for case in cases:
        try:
            cells += function_sweep.check(case)
        except Exception:
            traceback.print_exc(limit=0)
            failed += 1
        jax.clear_caches()
    if failed:
        sys.exit(f"functions: {failed} of {len(cases):,} calls differ on JAX {jax.__version__}")
    return f"{len(cases):,} calls agree on JAX {jax.__version__}; their cells were {dict(cells)}"


def check_cases(count: int, seed: int) -> str:
    """Draws layouts, and for each of them numbers, masks, instruction sets and splits."""
    prepare_sanitized_run()
    rng, done, layouts, with_gradients = random.Random(seed), 0, 0, 0
    while done < count:
        largest, cost = rng.choice(REACHES)
        layout = rnn_fuzz.draw_layout(rng, "cpu", largest=largest)
        for _ in range(min(CASES_A_LAYOUT // cost, count - done)):
            isa, threads = (
                rng.choice(cpu.instruction_sets()),
                rng.choice([None, rng.randint(1, 64)]),
            )
            slices = threads and rng.choice([1, rng.randint(1, threads)])
            try:
                with cpu.forced(isa, threads, slices):
                    with_gradients += rnn_fuzz.check(rnn_fuzz.draw_case(rng, layout), "cpu")
            except AssertionError as error:
                error.add_note(f"case {done} of {seed=}: {layout}, {isa=}, {threads=}, {slices=}")
                raise
            done += 1
        layouts += 1
        jax.clear_caches()
    return f"{done:,} cases in {layouts} layouts agree; {with_gradients:,} in their gradients too"


def memory_mib(file: str, field: str) -> float:
    """A field of /proc/meminfo or /proc/self/status."""
    fields = dict(line.split(":", 1) for line in Path("/proc", file).read_text().splitlines())
    return int(fields[field].split()[0]) / 1024


def check_training(count: int, seed: int) -> str:
    """Teaches a stack to repeat its previous input, on new ragged batches."""
    spec, rng = jax_rnn.LSTMSpec(8, 32, 2), np.random.default_rng(seed)
    optimizer = optax.adam(3e-3)

    def loss(params: Any, inputs: Any, lengths: Any) -> jax.Array:
        _, outputs = jax_rnn.rnn(spec, params, inputs, seq_lengths=lengths, implementation="cpu")
        errors = ((outputs[:, 1:, :8] - inputs[:, :-1]) ** 2).mean(-1)
        return errors.mean(where=np.arange(1, inputs.shape[1]) < lengths[:, None])

    @jax.jit
    def update(params: Any, state: Any, *batch: Any) -> tuple[Any, Any, jax.Array]:
        value, gradients = jax.value_and_grad(loss)(params, *batch)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, value

    params = jax_rnn.init(jax.random.key(seed), spec)
    state, losses, resident = optimizer.init(params), np.ones(count), np.ones(count)
    for step in range(count):
        inputs = rng.random((16, 24, 8), np.float32) - 0.5
        params, state, losses[step] = update(params, state, inputs, rng.integers(2, 25, 16))
        resident[step] = memory_mib("self/status", "VmRSS")
    warm = resident[count // 10 :]
    report = (
        f"{count:,} steps took the loss from {losses[0]:.2g} to {losses[-1]:.2g}; resident memory "
        f"after the first tenth was {warm[0]:.1f} MiB, and at most {warm.max():.1f} from then on"
    )
    if warm.max() - warm[0] > MOST_GROWTH_MIB or not losses[-1] < losses[0]:
        sys.exit(f"training: {report}")
    return report


def check_huge(seed: int) -> str:
    """Compares rows on both sides of element 2**31 with the reference."""
    if (free := memory_mib("meminfo", "MemAvailable") / 1024) < HUGE_NEEDS_GIB:
        sys.exit(f"huge: {HUGE_NEEDS_GIB} GiB of memory are needed, but {free:.1f} are free")
    spec, rows, steps = jax_rnn.GRUSpec(1, 32), 2**16 + 16, 2**10
    inputs = np.random.default_rng(seed).standard_normal((rows, steps, 1), np.float32)
    case = rnn_cases.draw(spec, seed=seed).replace(inputs=inputs, carry=None)
    (final,), outputs = jax.tree.map(np.asarray, rnn_cases.infer(case, "cpu"))
    some = [0, 2**14, 2**15, 2**16 - 1, 2**16, rows - 1]  # The first two edges are in bytes.
    want = rnn_cases.run_reference(case.replace(inputs=inputs[some]))
    rnn_cases.assert_close((final[some], outputs[some]), (want.carry, want.outputs))
    np.testing.assert_array_equal(final, outputs[:, -1])
    peak = memory_mib("self/status", "VmHWM") / 1024
    return f"an output of {outputs.size:,} elements agrees, at a peak of {peak:.1f} GiB"


def main() -> None:
    """Runs each check in a child process, and fails if any did."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", choices=CHECKS, help="run one check")
    parser.add_argument("--count", type=int, default=10_000, help="cases, and steps (%(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="for everything drawn (%(default)s)")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if sys.platform != "linux":
        parser.error("the checks need Linux")
    if args.count < 100 or args.seed < 0:
        parser.error("--count must be at least 100, and --seed at least 0")

    if args.child:
        start = time.process_time()
        report = {
            "cases": lambda: check_cases(args.count, args.seed),
            "cells": lambda: check_cells(args.count, args.seed),
            "functions": check_functions,
            "training": lambda: check_training(args.count, args.seed),
            "huge": lambda: check_huge(args.seed),
        }[args.only]()
        print(f"{args.only}: {report} ({time.process_time() - start:.0f} CPU seconds)")
        return

    failed = []
    for check in [args.only] if args.only else CHECKS:
        print(f"{check}: running", flush=True)
        variables = os.environ | {"JAX_PLATFORMS": "cpu", "OPENBLAS_NUM_THREADS": "1"}
        if check in ("cases", "cells"):
            variables |= sanitized_environment()
        command = [sys.executable, __file__, *sys.argv[1:], "--only", check, "--child"]
        if subprocess.run(command, env=variables).returncode:
            failed.append(check)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
