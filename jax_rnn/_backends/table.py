"""The backends, in the order in which the default tries them. The scan comes after them all."""

from collections.abc import Collection
from typing import Protocol

from jax_rnn._backends import cpu, cuda, cudnn, hoisted
from jax_rnn._backends.layer_kernel import LayerKernel
from jax_rnn._compiler.emitter import Emitter
from jax_rnn._engine.call import Call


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


BACKENDS: list[Backend] = [cpu, cuda, cudnn, hoisted]


def defaults(platform: str, call: Call | None) -> list[Backend]:
    """Those that a call which names none tries on the platform, in order."""
    tried = [each for each in BACKENDS if each is not cuda or cuda.is_a_default()]
    is_wide = call is not None and call.spec.hidden_size > cuda.AHEAD_OF_CUDNN_UP_TO
    if cuda in tried and is_wide and not cuda.is_preferred():
        tried.remove(cuda)
        tried.insert(tried.index(cudnn) + 1, cuda)
    return [each for each in tried if platform in each.DEFAULT_ON]
