"""cuDNN's fused RNN, for NVIDIA GPUs."""

from jax_rnn._backends.cudnn.kernel import CudnnKernel
from jax_rnn._backends.cudnn.runtime import Runtime

NAME = "cudnn"
DEFAULT_ON = ("cuda",)
KERNEL = CudnnKernel(Runtime())
EMITTER = None
