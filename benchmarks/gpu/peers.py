"""Times jax_rnn on a GPU beside Flax's scan, `jax.experimental.rnn` and PyTorch.

Every contestant has the same weights, its own best layout and its default precision, which allows
TF32. Its outputs or its gradient are compared with ours before it is timed.
"""

import argparse
import concurrent.futures
import dataclasses
import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_rnn
from benchmarks import timing
from benchmarks.cases import CASES, STANDARD, Case
from benchmarks.contestant import jax_runner, ours
from benchmarks.timing import Run

OURS, RAGGED = "jax_rnn", "with lengths"
FLAX, EXPERIMENTAL, TORCH = "Flax", "jax.experimental.rnn", "PyTorch"
# The least that a peer's time, divided by ours, should be. "Level" allows a tenth for noise.
TARGETS = {FLAX: 3.0, EXPERIMENTAL: 1.0, TORCH: 0.9}
TIMED = (
    *((case, "float32") for case in STANDARD),
    # PyTorch's forward pass is persistent here even when it trains, and ours is not.
    (Case("between", "LSTM", 32, 100, 64, 192), "float32"),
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
    apply = ours(case, time_major=True)
    return jax_runner(apply, flat, _time_major(case, dtype), arrays, gradient=gradient)


def _flax(case: Case, dtype: str, gradient: bool) -> Run:
    from benchmarks import flax_peer

    # Flax traces its initializers even in `apply`, and the orthogonal one refuses half types.
    options = {"param_dtype": jnp.dtype(dtype), "recurrent_kernel_init": jax.nn.initializers.zeros}
    cell = functools.partial(flax_peer.cell_types(case)[0], **options)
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


def _torch(case: Case, dtype: str, gradient: bool) -> Run | None:
    if not importlib.util.find_spec("torch"):
        return None
    import torch

    from jax_rnn import convert

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    if device == "cuda" and not torch.cuda.is_available():
        return None
    kind: Any = {"LSTM": torch.nn.LSTM, "GRU": torch.nn.GRU, "Elman": torch.nn.RNN}[case.cell]
    module = kind(case.input_size, case.hidden_size, case.layers, bidirectional=case.bidirectional)
    state = convert.to_torch(case.spec, case.params())
    module.load_state_dict({name: torch.tensor(value) for name, value in state.items()})
    module.to(device, getattr(torch, dtype)).train(gradient).flatten_parameters()
    x = torch.tensor(case.inputs()).transpose(0, 1).contiguous().to(device, getattr(torch, dtype))
    weights = list(module.parameters())

    def run() -> Any:
        with torch.inference_mode(not gradient):
            result = module(x)[0]
            if gradient:
                result = torch.autograd.grad(result.square().sum(), weights)
        if device == "cuda":
            torch.cuda.synchronize()
        return result

    return run


CONTESTANTS: dict[str, Callable[[Case, str, bool], Run | None]] = {
    OURS: _ours,
    RAGGED: functools.partial(_ours, ragged=True),
    FLAX: _flax,
    EXPERIMENTAL: _experimental,
    TORCH: _torch,
}


def _comparable(name: str, case: Case, result: Any, gradient: bool) -> np.ndarray:
    """The outputs with time first, or the gradient of the first cell's `w_ih`.

    All of the backward pass goes into that one, and the peers agree on what it is.
    """
    if name == TORCH:
        return (result[0] if gradient else result).float().cpu().numpy()
    if not gradient:
        outputs = np.asarray(result, np.float32)
        return outputs.swapaxes(0, 1) if name == EXPERIMENTAL else outputs
    if name == FLAX:
        cell, gates = result[0]["params"]["cell"], {"LSTM": "ifgo", "GRU": "rzn"}[case.cell]
        return np.vstack([np.asarray(cell[f"i{gate}"]["kernel"], np.float32).T for gate in gates])
    rows = case.spec.num_gates * case.hidden_size
    return np.asarray(result, np.float32)[: rows * case.input_size].reshape(rows, -1)


def _start(name: str, case: Case, dtype: str, gradient: bool) -> tuple[Run, np.ndarray] | None:
    """Compiles a contestant and runs it once."""
    if (run := CONTESTANTS[name](case, dtype, gradient)) is None:
        return None
    return run, _comparable(name, case, run(), gradient)


def measure(case: Case, dtype: str, failures: list[str]) -> dict[str, dict[str, float]]:
    """For each pass, each contestant's milliseconds. One that fails or differs gets none."""
    # Compiling takes most of the time, so it is done side by side, and over before any timing.
    with concurrent.futures.ThreadPoolExecutor(timing.cores()) as pool:
        started = {
            kind: {
                name: pool.submit(_start, name, case, dtype, kind == "gradient")
                for name in CONTESTANTS
            }
            for kind in ("inference", "gradient")
        }
    times = {}
    for kind, contestants in started.items():
        # A scan in a half type also rounds the gradient's running sum at every step.
        tolerance = (5e-2 if dtype == "bfloat16" else 1e-2) * (3 if kind == "gradient" else 1)
        runs, expected = {}, None
        for name, future in contestants.items():
            try:
                if (found := future.result()) is None:
                    continue
                expected = found[1] if name == OURS else expected
                if expected is not None:
                    error = np.linalg.norm(found[1] - expected) / np.linalg.norm(expected)
                    if not error < tolerance:
                        raise ValueError(f"it differs from ours by {error:.2g}")
                runs[name] = found[0]
            except Exception as error:  # One broken contestant must not cost the other figures.
                failures.append(f"FAILED {name}, {case.name} {dtype} {kind}: {error!r:.1000}")
                print(failures[-1])
        times[kind] = timing.race(runs, rounds=3)
    return times


def report(timed: Sequence[tuple[Case, str]]) -> bool:
    """Prints the table and the targets, and returns whether every contestant ran and agreed."""
    failures: list[str] = []
    ratios: dict[str, dict[str, float]] = {peer: {} for peer in TARGETS}
    title = f"Milliseconds on {jax.devices()[0].device_kind}:"
    columns = ("Case", "Batch, steps, input, units, layers", "Type", "Pass", *CONTESTANTS)
    timing.print_header(title, *columns)
    for case, dtype in timed:
        for kind, times in measure(case, dtype, failures).items():
            figures = (times.get(name, "-") for name in CONTESTANTS)
            timing.print_row([case.name, case, dtype, kind, *figures])
            for peer in TARGETS.keys() & times.keys() if OURS in times else ():
                ratios[peer][f"{case.name} {dtype} {kind}"] = times[peer] / times[OURS]

    print()
    for peer, target in TARGETS.items():
        if not (measured := ratios[peer]):
            print(f"{peer} was not timed.")
            continue
        missed = [name for name, ratio in measured.items() if ratio < target]
        print(
            f"{peer} takes {min(measured.values()):.2f} to {max(measured.values()):.2f} times our "
            f"time. Target {target:g}: {'missed in ' + ', '.join(missed) if missed else 'met'}."
        )
    return not failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="shrink the cases, to try the program")
    timed = TIMED
    if parser.parse_args().tiny:
        sizes: dict[str, Any] = {"batch": 2, "steps": 3, "input_size": 4, "hidden_size": 5}
        some = (*TIMED[2:4], *TIMED[-2:])
        timed = tuple((dataclasses.replace(case, **sizes), dtype) for case, dtype in some)
    return 0 if report(timed) else 1


if __name__ == "__main__":
    raise SystemExit(main())
