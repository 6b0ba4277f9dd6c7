"""Any cell as one generated kernel, for NVIDIA GPUs. docs/gpu.md is its manual."""

import os

from jax_rnn._backends import hoisted
from jax_rnn._backends.cuda.kernel import Persistent
from jax_rnn._compiler.compiled_loop import Compiler

# A fault in a kernel ends the user's process. Set this once a GPU has passed `make gpu-check`.
HAS_PASSED_ON_A_GPU = False
AHEAD_OF_CUDNN_UP_TO = 512  # Units. Estimated; `make gpu-check` measures it.

NAME = "cuda"
DEFAULT_ON = ("cuda",)
KERNEL = None
EMITTER = Compiler(Persistent, Persistent.unavailable, hoisted.EMITTER, joins_directions=True)


def is_preferred() -> bool:
    """Whether `JAX_RNN_PREFER` puts it before all others."""
    name = os.environ.get("JAX_RNN_PREFER", "")
    if name not in ("", NAME):
        raise ValueError(f'JAX_RNN_PREFER must be "{NAME}" or empty, but is {name!r}.')
    return name == NAME


def is_a_default() -> bool:
    """Whether calls that name no implementation may run on it."""
    return is_preferred() or HAS_PASSED_ON_A_GPU
