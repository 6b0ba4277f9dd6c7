"""Which implementation runs a call, and why."""

import functools
import math
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import backend

from jax_rnn._backends import cpu, cudnn
from jax_rnn._backends.kernel import Call, Kernel, Operands
from jax_rnn._flat import params_size
from jax_rnn._params import build_carry


class Choice(NamedTuple):
    """The kernel for each kind of platform, with None for the scan."""

    on_cpu: Kernel | None
    elsewhere: Kernel | None


def _kernels() -> dict[str, Kernel]:
    return {"cpu": cpu.KERNEL, "cudnn": cudnn.KERNEL}


@functools.cache
def warn_once(name: str, reason: str) -> None:
    """Tells the user that a kernel which should have run does not."""
    warnings.warn(
        f'jax_rnn runs the slower scan in place of its "{name}" kernel: {reason}.',
        RuntimeWarning,
        stacklevel=2,
    )


def cannot_run(name: str, reason: str) -> ValueError:
    """The error for a named implementation that does not serve the call."""
    return ValueError(
        f'implementation="{name}" cannot run this call: {reason}. Pass implementation=None to get '
        "the fastest one that can."
    )


def _refusal(kernel: Kernel, call: Call) -> str | None:
    if any(map(jax.export.is_symbolic_dim, (*call.batch_shape, call.steps))):
        return "it takes no symbolic sizes"
    return kernel.refusal(call)


def _default(kernel: Kernel, call: Call) -> Kernel | None:
    if _refusal(kernel, call):
        return None
    if reason := kernel.unavailable():
        warn_once(kernel.name, reason)
        return None
    return kernel


def choose(call: Call) -> Choice:
    """Chooses among the platforms that this process has. Lowering for any other gives the scan."""
    if call.implementation == "xla":
        return Choice(None, None)
    if call.implementation is not None:
        kernel = _kernels()[call.implementation]
        if reason := _refusal(kernel, call) or kernel.unavailable():
            raise cannot_run(kernel.name, reason)
        return Choice(kernel, kernel)
    platforms = set(backend.backends())
    on_cpu = _default(cpu.KERNEL, call) if "cpu" in platforms else None
    if platforms == {"cpu"}:
        return Choice(on_cpu, on_cpu)
    elsewhere = _default(cudnn.KERNEL, call) if "cuda" in platforms else None
    return Choice(on_cpu if "cpu" in platforms else elsewhere, elsewhere)


def _platform_of(inputs: Any) -> str:
    concrete = isinstance(inputs, jax.Array) and not isinstance(inputs, jax.core.Tracer)
    device = next(iter(inputs.devices())) if concrete else jax.default_device.value
    if device is None or isinstance(device, str):
        device = jax.devices(device)[0]
    clients = backend.backends().items()
    return next((name for name, client in clients if client is device.client), device.platform)


def _operand_types(kernel: Kernel, call: Call) -> Operands:
    spec, dtype = call.spec, kernel.compute_dtype(call)
    rows = (1, max(1, math.prod(call.batch_shape)))
    steps = (*rows, max(1, min(call.steps, kernel.max_steps or call.steps)))

    def operands() -> Operands:
        weights = kernel.pack(spec, jnp.zeros(params_size(spec), dtype))
        return Operands(
            jax.tree.map(lambda leaf: leaf[None], weights),
            jnp.zeros((*steps, spec.input_size), dtype),
            build_carry(spec, lambda size: jnp.zeros((*rows, size), dtype)),
            jnp.zeros(steps, bool) if call.has_mask or call.has_lengths else None,
            jnp.zeros((*steps, spec.num_directions), bool) if call.has_resets else None,
        )

    return jax.eval_shape(operands)


def explain(call: Call, inputs: Any) -> str:
    """One line on what runs on the device of `inputs`. Raises where running would."""
    if call.implementation == "xla":
        return "xla: the scan, as asked"
    platform = _platform_of(inputs)
    if call.implementation is not None:
        kernel = _kernels()[call.implementation]
    elif platform in ("cpu", "cuda"):
        kernel = _kernels()["cpu" if platform == "cpu" else "cudnn"]
    else:
        return f"xla: the scan, because there is no kernel for the platform {platform}"
    reason = _refusal(kernel, call) or kernel.unavailable() or wrong_platform(kernel, platform)
    reason = reason or kernel.distrust(call, _operand_types(kernel, call))
    if reason is None:
        return f"{kernel.name}: {kernel.describe(call)}"
    if call.implementation is not None:
        raise cannot_run(kernel.name, reason)
    return f"xla: the scan, because the native kernel does not serve this call: {reason}"


def wrong_platform(kernel: Kernel, platform: str) -> str | None:
    """Why the kernel cannot run on `platform`, or None."""
    if platform == kernel.platform:
        return None
    return f"it runs on the platform {kernel.platform}, not {platform}"
