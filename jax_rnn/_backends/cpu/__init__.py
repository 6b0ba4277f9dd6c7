"""Our C++ library in `ffi/cpu`."""

from jax_rnn._backends import hoisted
from jax_rnn._backends.cpu.interpreter import Interpreter
from jax_rnn._backends.cpu.kernel import CpuKernel
from jax_rnn._backends.cpu.runtime import forced, instruction_set, instruction_sets, unavailable
from jax_rnn._compiler.compiled_loop import Compiler

__all__ = [
    "DEFAULT_ON",
    "EMITTER",
    "KERNEL",
    "NAME",
    "forced",
    "instruction_set",
    "instruction_sets",
]

NAME = "cpu"
DEFAULT_ON = ("cpu",)
KERNEL = CpuKernel()
EMITTER = Compiler(Interpreter, unavailable, successor=hoisted.EMITTER)
