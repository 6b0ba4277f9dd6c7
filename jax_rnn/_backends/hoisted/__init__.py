"""A scan with only the carry's work inside, and a backward scan of its own. It is plain JAX."""

from jax_rnn._backends.hoisted.scan import HoistedScan
from jax_rnn._compiler.compiled_loop import Compiler

NAME = "hoisted"
DEFAULT_ON = ("cpu", "cuda", "rocm")
KERNEL = None
EMITTER = Compiler(HoistedScan)
