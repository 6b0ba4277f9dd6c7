"""Checks what users get on a GPU when they name no implementation, at the sizes that they use."""

import argparse
import functools
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_rnn
from benchmarks.cases import CASES, STANDARD
from benchmarks.gpu import raw, workloads
from jax_rnn import ElmanSpec, GRUSpec, LSTMSpec
from jax_rnn._backends.cudnn import comparison
from jax_rnn._spec import GatedSpec
from jax_rnn._transforms.kernel import PerOperand, Results

# Specs with their rows and steps: the timed cases, and each side of the algorithms' limits.
SIZES: tuple[tuple[GatedSpec, int, int], ...] = (
    *((case.spec, case.batch, case.steps) for case in (*STANDARD, CASES["world"])),
    (LSTMSpec(64, 192), 32, 100),
    (GRUSpec(29, 193, 2, bidirectional=True), 13, 97),
    (ElmanSpec(65, 256, 2), 100, 80),
    (ElmanSpec(128, 384, nonlinearity="relu"), 16, 100),
    (LSTMSpec(80, 512, 2, proj_size=128), 16, 100),
    (LSTMSpec(768, 768), 16, 128),
)


class Mismatch(Exception):
    """A check ran, and did not find what it should."""


def within(errors: Mapping[str, float], tolerance: float) -> str:
    if wrong := [f"{name} by {e:.2g}" for name, e in errors.items() if not e <= tolerance]:
        raise Mismatch(f"{len(wrong)} of {len(errors)} arrays differ: {', '.join(wrong)}")
    return f"agrees to {max(errors.values()):.1e}"


def check_size(
    spec: GatedSpec, rows: int, steps: int, dtype: str, precision: str | None, ragged: bool
) -> str:
    """Outputs, final states and every gradient, against the reference on the host."""
    operands, cotangents = comparison.draw(spec, jnp.dtype(dtype), rows, steps)
    lengths = None
    if ragged:
        lengths = np.random.default_rng(0).permutation(np.linspace(steps, 0, rows, dtype=np.int32))
        operands = operands._replace(mask=np.arange(steps) < lengths[:, None])

    @jax.jit
    def all_passes(arrays: Any, lengths: Any, cotangents: Results) -> comparison.Answer:
        def layer(*arrays: Any) -> Results:
            return Results(*jax_rnn.rnn(spec, *arrays, seq_lengths=lengths))

        trained, pull_back = jax.vjp(layer, *arrays)
        return comparison.Answer(layer(*arrays), trained, PerOperand(*pull_back(cotangents)))

    with jax.default_matmul_precision(precision):
        line = jax_rnn.explain(spec, *operands[:3], seq_lengths=lengths)
        if not line.startswith("cudnn"):
            raise Mismatch(line)
        before = raw.runtime().fallbacks()
        actual = jax.device_get(all_passes(operands[:3], lengths, cotangents))
    if raw.runtime().fallbacks() != before:
        line += f"; it fell back: {raw.runtime().last_fallback()}"
    errors = comparison.errors(spec, actual, comparison.expected(spec, operands, cotangents))
    tolerance = comparison.TOLERANCES["tf32" if (dtype, precision) == ("float32", None) else dtype]
    try:
        return f"{within(errors, tolerance)} ({line})"
    except Mismatch as mismatch:
        raise Mismatch(f"({line}) {mismatch}") from None


def check_workload(workload: workloads.Workload) -> str:
    """The default on the GPU, against the plain scan on the CPU."""
    with jax.default_matmul_precision("highest"):
        ours = functools.partial(workload.run, None)
        lowered = jax.jit(ours).lower()
        if ("jax_rnn_cudnn" in lowered.as_text()) != workload.on_cudnn:
            raise Mismatch(f"it {'does not run' if workload.on_cudnn else 'runs'} on cuDNN")
        actual = ours() if workload.eager else lowered.compile()()
        with jax.default_device(jax.devices("cpu")[0]):
            desired = jax.jit(functools.partial(workload.run, "xla"))()
    errors = {}
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(desired), strict=True)
    for (path, got), want in pairs:
        got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
        errors[jax.tree_util.keystr(path)] = abs(got - want).max() / abs(want).max(initial=1e-3)
    return within(errors, comparison.TOLERANCES["float32"])


Checks = dict[str, Callable[[], str]]


def _sizes(*variants: tuple[str, str | None, bool]) -> Checks:
    """Each size with each type, precision and raggedness."""
    checks: Checks = {}
    for spec, rows, steps in SIZES if raw.on_gpu() else [(SIZES[2][0], 2, 3)]:
        sizes = f"{spec.input_size}, {spec.hidden_size}, {spec.num_layers}"
        case = f"{'Bi' * spec.bidirectional}{type(spec).__name__}({sizes}), {rows} by {steps}"
        for dtype, precision, ragged in variants:
            name = ", ".join(filter(None, [case, dtype, precision, "ragged" * ragged]))
            if dtype in raw.types():
                checks[name] = functools.partial(
                    check_size, spec, rows, steps, dtype, precision, ragged
                )
    return checks


def _workloads(by_name: Mapping[str, workloads.Workload]) -> Checks:
    return {name: functools.partial(check_workload, each) for name, each in by_name.items()}


GROUPS: dict[str, Callable[[], Checks]] = {
    "layers": lambda: _workloads(workloads.LAYERS),
    "models": lambda: _workloads(workloads.MODELS),
    "sizes-float32": lambda: _sizes(
        ("float32", None, False), ("float32", "highest", False), ("float32", "highest", True)
    ),
    "sizes-half": lambda: _sizes(
        ("float16", None, False), ("bfloat16", None, False), ("bfloat16", None, True)
    ),
}


def run_all(checks: Checks) -> bool:
    """Prints a line for each check. A failure does not end the others."""
    failures = 0
    for name, check in checks.items():
        try:
            print(f"{name}: {check()}")
        except Exception as error:
            print(f"FAILED {name}: {error}")
            if not isinstance(error, Mismatch):
                traceback.print_exc()
            failures += 1
    return not failures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("group", choices=GROUPS)
    raise SystemExit(0 if run_all(GROUPS[parser.parse_args().group]()) else 1)
