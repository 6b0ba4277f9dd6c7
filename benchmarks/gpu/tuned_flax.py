"""Times jax_rnn on a GPU beside Flax's scan with the settings that cut its cost of launching."""

import argparse
import concurrent.futures
import dataclasses
from typing import Any

import jax
from flax import linen

from benchmarks import flax_peer, timing
from benchmarks.cases import CASES, Case
from benchmarks.contestant import gradient_of, ours

# These put a whole scan into one CUDA graph. Unlike XLA_FLAGS, an option cannot say "+WHILE".
ONE_GRAPH = {
    "xla_gpu_enable_command_buffer": (
        "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,DYNAMIC_SLICE_FUSION,WHILE"
    ),
    "xla_gpu_command_buffer_unroll_loops": True,
}
WAYS: dict[str, tuple[int, dict[str, Any]]] = {
    "Flax": (1, {}),
    "in one graph": (1, ONE_GRAPH),
    "unroll=4": (4, {}),
    "both": (4, ONE_GRAPH),
}


def flax_gradient(case: Case, unroll: int) -> tuple[Any, Any]:
    """The function of variables and time-major inputs for a case of one cell, and the variables."""
    cell = flax_peer.cell_types(case)[0](case.hidden_size)
    (variables,) = flax_peer.stack_params(case, case.params())
    return gradient_of(linen.RNN(cell, time_major=True, unroll=unroll).apply), variables


def compare(case: Case) -> None:
    """Prints one row."""
    inputs = case.inputs().swapaxes(0, 1)

    def runner(function: Any, weights: Any, options: dict[str, Any]) -> timing.Run:
        placed = jax.device_put((weights, inputs))
        compiled = jax.jit(function).lower(*placed).compile(options)
        return lambda: jax.block_until_ready(compiled(*placed))

    programs: dict[str, Any] = {
        "jax_rnn": (gradient_of(ours(case, time_major=True)), case.params(), {})
    }
    programs |= {way: (*flax_gradient(case, n), options) for way, (n, options) in WAYS.items()}
    with concurrent.futures.ThreadPoolExecutor(len(programs)) as pool:
        runs = {name: pool.submit(runner, *program) for name, program in programs.items()}
    times = timing.race({name: run.result() for name, run in runs.items()}, rounds=3)
    ratio = min(times[way] for way in WAYS) / times["jax_rnn"]
    timing.print_row([case, *times.values(), ratio])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="shrink the cases, to try the program")
    cases = [CASES["policy"], CASES["stream"]]
    if parser.parse_args().tiny:
        cases = [dataclasses.replace(cases[0], batch=2, steps=5, input_size=3, hidden_size=4)]
    columns = ("Batch, steps, input, units, layers", "jax_rnn", *WAYS, "Flax's best / ours")
    timing.print_header("A gradient in float32, in milliseconds:", *columns)
    for case in cases:
        compare(case)


if __name__ == "__main__":
    main()
