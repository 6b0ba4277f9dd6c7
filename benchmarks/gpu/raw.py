"""cuDNN through our handlers but without our guards, for the programs that study it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jax_rnn
from jax_rnn._backends import cudnn
from jax_rnn._backends.cudnn import calls
from jax_rnn._backends.cudnn.calls import Buffers, Job
from jax_rnn._backends.cudnn.runtime import Fallbacks, Runtime


def runtime() -> Runtime:
    """The loaded libraries. Exits if there are none, or no device for them."""
    if reason := cudnn.KERNEL.unavailable():
        raise SystemExit(f"cuDNN is unavailable: {reason}.")
    if not cudnn.KERNEL.runtime.devices:
        raise SystemExit("JAX has no CUDA device.")
    return cudnn.KERNEL.runtime


def on_gpu() -> bool:
    """False in a rehearsal, which is too slow for the real sizes."""
    return jax.default_backend() == "gpu"


def types() -> list[str]:
    """The types up to float32 that this cuDNN takes on this GPU."""
    loaded = runtime()
    new = (loaded.version or 0) >= 91300 and all(gpu.capability >= (8, 0) for gpu in loaded.gpus)
    return ["float32", "float16", *["bfloat16"] * new]


def draw(spec: jax_rnn.Spec, dtype: Any, batch: int, steps: int, lengths: Any = None) -> Buffers:
    """Seeded buffers in host memory."""
    rng = np.random.default_rng(0)

    def uniform(bound: float, *shape: int) -> np.ndarray:
        return ((2 * rng.random(shape, np.float32) - 1) * bound).astype(jax.numpy.dtype(dtype))

    widths = (spec.carry_size, spec.hidden_size)[: 1 + isinstance(spec, jax_rnn.LSTMSpec)]
    return Buffers(
        uniform(1, steps, batch, spec.input_size),
        uniform(spec.hidden_size**-0.5, jax_rnn.params_size(spec)),
        tuple(uniform(1, spec.num_cells, batch, width) for width in widths),
        None if lengths is None else np.asarray(lengths, np.int32),
    )


def infer(job: Job, buffers: Buffers) -> jax.Array:
    """The outputs."""
    return calls.forward(job, buffers, training=False)[0]


def train(job: Job, buffers: Buffers, dy: Any = None) -> dict[str, Any]:
    """Both passes. The results are their own cotangents, unless `dy` is given."""
    y, states, reserve = calls.forward(job, buffers, training=True)
    dx, dw, dstates = calls.backward(
        job, buffers, y, reserve, y if dy is None else dy, states, for_weights=True
    )
    return {"y": y, "states": states, "dx": dx, "dw": dw, "dstates": dstates}


def run(function: Callable[..., Any], job: Job, *arguments: Any) -> tuple[Any, Fallbacks]:
    """Compiles and runs `infer` or `train`, and also returns the fallbacks that it took."""
    before = runtime().fallbacks()
    results = jax.device_get(jax.jit(functools.partial(function, job))(*arguments))
    return results, Fallbacks(*np.subtract(runtime().fallbacks(), before).tolist())
