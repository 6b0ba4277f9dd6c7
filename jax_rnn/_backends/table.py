"""The backends, in the order in which the default tries them. The scan comes after them all."""

from collections.abc import Collection
from typing import Protocol

from jax_rnn._backends import cpu, cudnn, hoisted
from jax_rnn._backends.layer_kernel import LayerKernel
from jax_rnn._compiler.emitter import Emitter


class Backend(Protocol):
    """What the `__init__.py` of a backend's folder holds."""

    @property
    def NAME(self) -> str:
        """What `implementation` calls it."""

    @property
    def DEFAULT_ON(self) -> Collection[str]:
        """The platforms on which the default tries it."""

    @property
    def KERNEL(self) -> LayerKernel | None:
        """Runs whole layers of the cells that it knows."""

    @property
    def EMITTER(self) -> Emitter | None:
        """Compiles any cell."""


BACKENDS: list[Backend] = [cpu, cudnn, hoisted]
