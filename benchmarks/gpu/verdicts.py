"""Says within seconds whether one way of running on a GPU is right. A crash is an answer too."""

import argparse
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_rnn
from benchmarks.gpu import raw
from benchmarks.gpu.defaults import Checks, run_all, within
from jax_rnn._backends.cuda import planner
from jax_rnn._backends.cuda.layout import Link
from jax_rnn._backends.cudnn.comparison import TOLERANCES

WAYS: dict[str, tuple[Any, dict[str, Any]]] = {
    "cudnn": ("cudnn", {}),
    "hoisted": ("hoisted", {}),
    "cuda-alone": ("cuda", {"team": 1}),
    "cuda-cluster": ("cuda", {"team": 4, "link": Link.CLUSTER}),
    "cuda-mail": ("cuda", {"team": 4, "link": Link.MAIL}),
}


def check(implementation: Any, dtype: str, precision: str | None, size: tuple[int, ...]) -> str:
    """Both directions of a GRU on ragged rows, against the scan on the CPU."""
    rows, steps, units = size
    spec, rng = jax_rnn.GRUSpec(24, units, bidirectional=True), np.random.default_rng(0)
    flat = rng.normal(0, units**-0.5, jax_rnn.params_size(spec))
    arrays = [a.astype(jnp.dtype(dtype)) for a in (flat, rng.normal(size=(rows, steps, 24)))]
    flags: Any = {"seq_lengths": np.linspace(steps, 0, rows, dtype=np.int32)}
    if implementation != "cudnn":
        flags["resets"] = rng.random((rows, steps)) < 0.05

    def both_passes(name: Any, *arrays: Any) -> dict[str, Any]:
        layer = functools.partial(jax_rnn.rnn, spec, **flags, implementation=name)
        outputs, pull_back = jax.vjp(lambda *arrays: layer(*arrays)[1], *arrays)
        return dict(
            zip(("outputs", "weights", "inputs"), (outputs, *pull_back(outputs)), strict=True)
        )

    with jax.default_matmul_precision(precision):
        run = jax.jit(functools.partial(both_passes, implementation))
        got, again = (jax.tree.map(np.float64, jax.device_get(run(*arrays))) for _ in range(2))
    with jax.default_device(jax.devices("cpu")[0]):
        want = jax.jit(functools.partial(both_passes, "xla"))(*map(np.float32, arrays))
    errors = {name: abs(got[name] - want[name]).max() / abs(want[name]).max() for name in got}
    if implementation == "cuda":
        within({f"repeated {name}": abs(got[name] - again[name]).max() for name in got}, 0)
    return within(errors, TOLERANCES["tf32" if (dtype, precision) == ("float32", None) else dtype])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("way", choices=WAYS)
    parser.add_argument("--tiny", action="store_true", help="few rows and steps, for a sanitizer")
    options = parser.parse_args()
    (implementation, plan), size = WAYS[options.way], (11, 5, 20) if options.tiny else (75, 60, 100)
    if plan.get("link") == Link.CLUSTER and raw.runtime().gpus[0].capability < (9, 0):
        print("This card has no clusters.")
        return 0
    variants = [("float32", None), ("float32", "highest"), ("bfloat16", None)]
    checks: Checks = {
        f"{dtype} at {precision or 'default'} precision": functools.partial(
            check, implementation, dtype, precision, size
        )
        for dtype, precision in variants
        if dtype in raw.types()
    }
    with planner.forced(**plan):
        return 0 if run_all(checks) else 1


if __name__ == "__main__":
    raise SystemExit(main())
