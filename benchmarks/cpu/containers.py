"""The kernel with 32 threads in XLA's pool on few cores, as in a container on a large host.

The pool's size is fixed when JAX starts, so each setting has a process, and they take turns.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

from benchmarks import timing
from benchmarks.cases import CASES, STANDARD, Case
from benchmarks.contestant import jax_runner, ours
from jax_rnn._backends.cpu import cores

ROUNDS = 5
LARGE_POOL = {"NPROC": "32", "PJRT_NPROC": "32"}
SETTINGS = {
    "A thread for each core": dict.fromkeys(LARGE_POOL, str(cores.usable())),
    "Pool of 32": LARGE_POOL,
    "Pool of 32, all used": LARGE_POOL | {"JAX_RNN_CPU_THREADS": "32"},
}


def _apply(variables: dict[str, str]) -> None:
    os.environ.update(variables)


@functools.lru_cache(maxsize=1)
def _runner(case: Case, gradient: bool) -> timing.Run:
    apply = ours(case, implementation="cpu")
    return jax_runner(apply, case.params(), case.inputs(), gradient=gradient)


def _milliseconds(case: Case, gradient: bool) -> float:
    return timing.race({"ours": _runner(case, gradient)}, rounds=1)["ours"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}")
    names = parser.parse_args().cases
    if unknown := set(names) - set(CASES):
        parser.error(f"there is no case {', '.join(sorted(unknown))}")
    print(timing.processor())
    timing.print_header("Milliseconds, and then multiples of them:", "Case", *SETTINGS)
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(ProcessPoolExecutor(1, spawn, _apply, (variables,)))
            for variables in SETTINGS.values()
        ]
        for case in [CASES[name] for name in names] or STANDARD:
            for gradient in (False, True):
                rounds = [
                    [each.submit(_milliseconds, case, gradient).result() for each in processes]
                    for _ in range(ROUNDS)
                ]
                usual, *others = map(min, zip(*rounds, strict=True))
                name = f"{case.name}, {'gradient' if gradient else 'inference'}"
                timing.print_row([name, usual, *(f"{time / usual:.2f}x" for time in others)])


if __name__ == "__main__":
    main()
