"""The backends, in the order in which the default tries them. The scan comes after them all.

Each is a module that holds:
    NAME: What `implementation` calls it.
    DEFAULT_ON: The platforms on which the default tries it.
    KERNEL: A `LayerKernel`, which runs whole layers of the cells that it knows, or None.
    EMITTER: An `Emitter`, which compiles any cell, or None.
"""

from types import ModuleType

from jax_rnn._backends import cpu, cudnn, hoisted

BACKENDS: tuple[ModuleType, ...] = (cpu, cudnn, hoisted)
