"""`python -m jax_rnn`: what is installed, what runs, and whether it is right."""

import argparse
import platform
import sys
from typing import Any

import jax
import jaxlib
import numpy as np

import jax_rnn
from jax_rnn._backends import cpu, cuda, table
from jax_rnn._backends.layer_kernel import LayerKernel
from jax_rnn._compiler.emitter import Emitter

__all__: list[str] = []

_TOLERANCE = 1e-4  # Of the largest magnitude in each array.
_SPECS: tuple[jax_rnn.Spec, ...] = (
    jax_rnn.LSTMSpec(5, 19, bidirectional=True),
    jax_rnn.GRUSpec(5, 19, 2),
    jax_rnn.ElmanSpec(5, 19),
)
_COMPILED = jax_rnn.GRUSpec(5, 19, reset_after=False)  # No hand-written kernel has it.


def _difference(spec: jax_rnn.Spec, implementation: Any) -> float:
    """The largest difference from the scan, over outputs and gradients."""
    rng = np.random.default_rng(0)
    flat = rng.normal(0, 0.2, jax_rnn.params_size(spec)).astype(np.float32)
    inputs = rng.normal(size=(7, 6, spec.input_size)).astype(np.float32)

    def run(name: Any) -> list[Any]:
        def forward(*arrays: Any) -> Any:
            return jax_rnn.rnn(spec, *arrays, seq_lengths=np.arange(7), implementation=name)

        def both_passes(*arrays: Any) -> Any:
            results, pull_back = jax.vjp(forward, *arrays)
            return forward(*arrays), pull_back(results)

        with jax.default_matmul_precision("highest"):
            return jax.tree.leaves(jax.device_get(jax.jit(both_passes)(flat, inputs)))

    pairs = zip(run(implementation), run("xla"), strict=True)
    return float(np.max([abs(got - want).max() / max(1, abs(want).max()) for got, want in pairs]))


def _report(kernel: LayerKernel | Emitter) -> tuple[bool, str]:
    """Whether nothing is wrong with a kernel or an emitter, and its state in words."""
    specs = _SPECS if isinstance(kernel, LayerKernel) else [_COMPILED]
    try:
        device = jax.devices(kernel.platform)[0]
    except RuntimeError:
        return True, f"not in use: JAX has no {kernel.platform} device"
    try:
        if reason := kernel.unavailable():
            return True, f"unavailable, so the scan runs instead: {reason}"
        if kernel.name == cuda.NAME and not cuda.is_a_default():  # A fault would end the report.
            return True, "available, and opt-in: JAX_RNN_PREFER=cuda uses it, and checks it here"
        with jax.default_device(device):
            worst = float(np.max([_difference(spec, kernel.name) for spec in specs]))
    except (ValueError, jax.errors.JaxRuntimeError) as error:
        return False, f"FAILED: {error}"
    if not worst <= _TOLERANCE:
        return False, f"FAILED: differs from xla by {worst:.1e}"
    return True, f"ok: outputs and gradients agree with xla to {worst:.1e}"


def _main() -> int:
    argparse.ArgumentParser(prog="python -m jax_rnn", description=__doc__).parse_args()
    print(f"jax_rnn {jax_rnn.__version__}, Python {platform.python_version()}")
    print(f"jax {jax.__version__}, jaxlib {jaxlib.__version__}, numpy {np.__version__}")
    print(f"devices: {', '.join(f'{d.platform} ({d.device_kind})' for d in jax.devices())}")
    try:
        if cpu.KERNEL.unavailable() is None:
            print(
                f"instruction set: {cpu.instruction_set()} (of {', '.join(cpu.instruction_sets())})"
            )
    except ValueError as error:  # A wrong setting in the environment.
        print(error, file=sys.stderr)
        return 1
    print("xla: ok: the definition, on every platform")
    all_well = True
    for backend in table.BACKENDS:
        for part, title in ((backend.KERNEL, ""), (backend.EMITTER, ", compiled cells")):
            if part is not None:
                well, state = _report(part)
                print(f"{part.name}{title}: {state}", flush=True)
                all_well &= well
    return 0 if all_well else 1


if __name__ == "__main__":
    sys.exit(_main())
