"""Times jax_rnn on a GPU beside Flax's scan, `jax.experimental.rnn` and PyTorch.

Every contestant has the same weights, its own best layout and its default precision, which allows
TF32. Its outputs are compared with ours before it is timed.
"""

import argparse
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import timing
from cases import CASES, STANDARD, Case
from contestant import jax_runner, ours
from timing import Run

import jax_rnn

OURS, RAGGED = "jax_rnn", "with lengths"
FLAX, EXPERIMENTAL, TORCH = "Flax", "jax.experimental.rnn", "PyTorch"
# The least that a peer's time, divided by ours, should be. "Level" allows a tenth for noise.
TARGETS = {FLAX: 3.0, EXPERIMENTAL: 1.0, TORCH: 0.9}
TIMED = (
    *((case, "float32") for case in STANDARD),
    (CASES["world"], "float32"),
    (CASES["speech"], "bfloat16"),
    (Case("persistent", "LSTM", 16, 1024, 768, 768), "float16"),
)


def _cast(tree: Any, dtype: str) -> Any:
    return jax.tree.map(lambda array: jnp.asarray(array, dtype), tree)


def _time_major(case: Case, dtype: str) -> jax.Array:
    return _cast(case.inputs().swapaxes(0, 1), dtype)


def _ours(case: Case, dtype: str, gradient: bool, ragged: bool = False) -> Run:
    flat = _cast(jax_rnn.to_flat(case.spec, case.params()), dtype)
    # Full lengths, to show what having them costs: the wait, and the standard algorithm.
    arrays = {"seq_lengths": np.full(case.batch, case.steps, np.int32)} if ragged else {}
    apply = ours(case, time_major=True, implementation="cudnn")
    return jax_runner(apply, flat, _time_major(case, dtype), arrays, gradient=gradient)


def _flax(case: Case, dtype: str, gradient: bool) -> Run:
    import flax_peer

    cell = functools.partial(flax_peer.cell_types(case)[0], param_dtype=jnp.dtype(dtype))
    variables = _cast(flax_peer.stack_params(case, case.params()), dtype)
    apply = flax_peer.stack(case, cell, time_major=True)
    return jax_runner(apply, variables, _time_major(case, dtype), gradient=gradient)


def _experimental(case: Case, dtype: str, gradient: bool) -> Run | None:
    from jax.experimental import rnn

    if (case.cell, dtype) != ("LSTM", "float32"):
        return None
    options = (case.input_size, case.hidden_size, case.layers, 0.0, case.bidirectional)

    def apply(flat: jax.Array, inputs: jax.Array, lengths: jax.Array) -> jax.Array:
        zeros = jnp.zeros((case.spec.num_cells, case.batch, case.hidden_size))
        return rnn.lstm(inputs, zeros, zeros, flat, lengths, *options)[0]

    flat, lengths = jax_rnn.to_flat(case.spec, case.params()), np.full(case.batch, case.steps, "i4")
    return jax_runner(apply, flat, case.inputs(), lengths, gradient=gradient)


def _torch(case: Case, dtype: str, gradient: bool) -> Run:
    import torch

    from jax_rnn import convert

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    kind: Any = {"LSTM": torch.nn.LSTM, "GRU": torch.nn.GRU, "Elman": torch.nn.RNN}[case.cell]
    module = kind(case.input_size, case.hidden_size, case.layers, bidirectional=case.bidirectional)
    state = convert.to_torch(case.spec, case.params())
    module.load_state_dict({name: torch.tensor(value) for name, value in state.items()})
    module.to(device, getattr(torch, dtype)).train(gradient).flatten_parameters()
    x = torch.tensor(case.inputs()).transpose(0, 1).contiguous().to(device, getattr(torch, dtype))
    weights = list(module.parameters())

    def run() -> Any:
        with torch.inference_mode(not gradient):
            outputs = module(x)[0]
            if gradient:
                torch.autograd.grad(outputs.square().sum(), weights)
        if device == "cuda":
            torch.cuda.synchronize()
        return outputs

    return run


OTHERS: dict[str, Callable[[Case, str, bool], Run | None]] = {
    RAGGED: functools.partial(_ours, ragged=True),
    FLAX: _flax,
    EXPERIMENTAL: _experimental,
    TORCH: _torch,
}


def _check_outputs(name: str, outputs: Any, expected: jax.Array) -> None:
    got = np.asarray(outputs.float().cpu() if name == TORCH else outputs, np.float32)
    got = got.swapaxes(0, 1) if name == EXPERIMENTAL else got
    want = np.asarray(expected, np.float32)
    error = np.linalg.norm(got - want) / np.linalg.norm(want)
    if not error < (5e-2 if expected.dtype == jnp.bfloat16 else 1e-2):
        raise SystemExit(f"The outputs of {name} differ from ours by {error:.2g}.")


def measure(case: Case, dtype: str, gradient: bool, absent: dict[str, str]) -> dict[str, float]:
    """Each contestant's milliseconds. A peer that cannot run is noted in `absent`."""
    runs = {OURS: _ours(case, dtype, gradient)}
    expected = runs[OURS]()
    for name, make in OTHERS.items():
        try:
            if (run := make(case, dtype, gradient)) is None:
                continue
            outputs = run()
        except Exception as error:  # One broken peer must not cost the other figures.
            if name not in TARGETS:
                raise
            absent.setdefault(name, f"{case.name}, {dtype}: {error!r:.300}")
            continue
        if not gradient:
            _check_outputs(name, outputs, expected)
        runs[name] = run
    return timing.race(runs, rounds=3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="shrink the cases, to try the program")
    timed = list(TIMED)
    if parser.parse_args().tiny:
        sizes: dict[str, Any] = {"batch": 2, "steps": 3, "input_size": 4, "hidden_size": 5}
        timed = [(dataclasses.replace(case, **sizes), dtype) for case, dtype in TIMED[2::2]]
        timed.append((dataclasses.replace(CASES["speech"], **sizes), "float32"))

    absent: dict[str, str] = {}
    ratios: dict[str, dict[str, float]] = {peer: {} for peer in TARGETS}
    title = f"Milliseconds on {jax.devices()[0].device_kind}:"
    columns = ("Case", "Batch, steps, input, units, layers", "Type", "Pass", OURS, *OTHERS)
    timing.print_header(title, *columns)
    for case, dtype in timed:
        for kind in ("inference", "gradient"):
            times = measure(case, dtype, kind == "gradient", absent)
            figures = (times.get(name, "-") for name in (OURS, *OTHERS))
            timing.print_row([case.name, case, dtype, kind, *figures])
            for peer in TARGETS.keys() & times.keys():
                ratios[peer][f"{case.name} {dtype} {kind}"] = times[peer] / times[OURS]

    print()
    for peer, target in TARGETS.items():
        if peer in absent:
            print(f"{peer} did not always run ({absent[peer]}).")
        if not (measured := ratios[peer]):
            continue
        missed = [name for name, ratio in measured.items() if ratio < target]
        print(
            f"{peer} takes {min(measured.values()):.2f} to {max(measured.values()):.2f} times our "
            f"time. Target {target:g}: {'missed in ' + ', '.join(missed) if missed else 'met'}."
        )


if __name__ == "__main__":
    main()
