"""What lengths, resets, `step`, `vmap`, long sequences and compiling cost. Needs only Flax."""

import argparse
import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_rnn
from benchmarks import flax_peer, timing
from benchmarks.cases import STANDARD, Case
from benchmarks.contestant import Apply, gradient_of, jax_runner, ours
from jax_rnn._base.types import Implementation


def padding() -> None:
    title = "Time as a share of the plain call's:"
    columns = ("Lengths 1..T, gradient", "Resets, inference", "Resets, gradient")
    timing.print_header(title, "Case", *columns)
    rng = np.random.default_rng(0)
    for case in STANDARD:
        # The middles of `batch` equal parts of 1..T, so that one row has half the steps.
        lengths = np.ceil((rng.permutation(case.batch) + 0.5) * case.steps / case.batch)
        ragged = {"seq_lengths": lengths.astype(np.int32)}
        resets = {"resets": rng.random((case.batch, case.steps)) < 0.05}
        run = functools.partial(jax_runner, ours(case), case.params(), case.inputs())
        inference = timing.race(
            {"plain": run(gradient=False), "resets": run(resets, gradient=False)}
        )
        options = {"plain": {}, "ragged": ragged, "resets": resets}
        gradient = timing.race(
            {name: run(arrays, gradient=True) for name, arrays in options.items()}
        )
        shares = ((gradient, "ragged"), (inference, "resets"), (gradient, "resets"))
        timing.print_row([case.name, *(f"{t[name] / t['plain']:.2f}" for t, name in shares)])


def _scanned(step: Callable[..., Any], carry: Any) -> Apply:
    return lambda weights, xs: jax.lax.scan(functools.partial(step, weights), carry, xs)[1]


def _step_lead(case: Case, implementation: Implementation, *, gradient: bool) -> float:
    params, xs = case.params(), case.inputs().swapaxes(0, 1)
    carry = jax_rnn.zero_carry(case.spec, case.batch)
    scan = _scanned(
        functools.partial(jax_rnn.step, case.spec, implementation=implementation), carry
    )
    variables = {"params": flax_peer.cell_params(case, params[0])}
    state = tuple(carry[0]) if case.cell == "LSTM" else carry[0]
    scans = [_scanned(cell(case.hidden_size).apply, state) for cell in flax_peer.cell_types(case)]
    times = timing.race_at_their_best(
        {
            "ours": [jax_runner(scan, params, xs, gradient=gradient)],
            "Flax": [jax_runner(peer, variables, xs, gradient=gradient) for peer in scans],
        }
    )
    return times["Flax"] / times["ours"]


def step(implementation: Implementation = None) -> None:
    batches = (1, 4, 16, 64)
    title = f"100 calls of `step`, {implementation=}: speed-up over Flax, inference / gradient:"
    timing.print_header(title, "Cell, input, units", *(f"Batch {batch}" for batch in batches))
    for cell, input_size, units in (
        ("GRU", 8, 32),
        ("Elman", 64, 64),
        ("LSTM", 64, 128),
        ("GRU", 256, 256),
        ("LSTM", 300, 500),
    ):
        cases = [Case("step", cell, batch, 100, input_size, units) for batch in batches]
        leads = [
            [_step_lead(case, implementation, gradient=g) for g in (False, True)] for case in cases
        ]
        timing.print_row(
            [f"{cell}, {input_size}, {units}", *(f"{a:.2f}x / {b:.2f}x" for a, b in leads)]
        )


def xla_step() -> None:
    step("xla")


def _print_against_flax(title: str, times: dict[str, float]) -> None:
    lead = times["Flax"] / times["ours"]
    print(
        f"\n{title}: {times['ours']:.1f} ms, Flax {times['Flax']:.1f} ms, {lead:.2f}x", flush=True
    )


def ensemble() -> None:
    case, members = Case("ensemble", "GRU", 4, 128, 128, 128), 16
    params = [case.params(seed) for seed in range(members)]

    def runner(apply: Apply, weights: list[Any], inputs: np.ndarray) -> timing.Run:
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *weights)
        return timing.jitted(jax.vmap(gradient_of(apply), (0, None)), stacked, inputs)

    peer = flax_peer.stack(case, flax_peer.cell_types(case)[0], time_major=True)
    variables = [flax_peer.stack_params(case, member) for member in params]
    runs = {
        "ours": runner(ours(case), params, case.inputs()),
        "Flax": runner(peer, variables, case.inputs().swapaxes(0, 1)),
    }
    _print_against_flax(f"vmap over {members} weight sets, {case}, gradient", timing.race(runs))


def length() -> None:
    timing.print_header("Time for ten times the steps:", "Case", "Inference", "Gradient")
    for case in STANDARD:
        cases = (case, dataclasses.replace(case, steps=10 * case.steps))
        growth = []
        for gradient in (False, True):
            runs = {
                c: jax_runner(ours(c), c.params(), c.inputs(), gradient=gradient) for c in cases
            }
            short, long = timing.race(runs).values()
            growth.append(f"{long / short:.1f}x")
        timing.print_row([case.name, *growth])


def compiling() -> None:
    case = Case("deep", "LSTM", 16, 50, 80, 128, 4, bidirectional=True)
    params, inputs = case.params(), case.inputs()

    def first_call(apply: Apply, weights: Any) -> float:
        times = []
        for _ in range(2):  # The first of all also pays for imports.
            jax.clear_caches()
            start = time.perf_counter()
            jax.jit(gradient_of(apply)).lower(weights, inputs).compile()
            times.append(1e3 * (time.perf_counter() - start))
        return min(times)

    variables = flax_peer.stack_params(case, params)
    peers = [flax_peer.stack(case, cell, time_major=False) for cell in flax_peer.cell_types(case)]
    times = {
        "ours": first_call(ours(case), params),
        "Flax": min(first_call(peer, variables) for peer in peers),
    }
    _print_against_flax(f"Tracing and compiling, {case}, gradient", times)


def main() -> None:
    every: Any = (padding, step, xla_step, ensemble, length, compiling)
    parts = {part.__name__: part for part in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; all by default"
    )
    names = parser.parse_args().parts or list(parts)
    if unknown := set(names) - set(parts):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    print(timing.processor())
    for name in names:
        parts[name]()


if __name__ == "__main__":
    main()
