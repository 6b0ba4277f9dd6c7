"""What a backend must provide to run any cell."""

import abc
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from jax_rnn._base.types import PyTree
from jax_rnn._engine.loop import Arrays, Loop, RunLoop, scan

MOST_NODES = 4096  # docs/custom-cells.md states these two.
MOST_COLUMNS = 2**20


class Unsupported(Exception):
    """The cell cannot be compiled. The message says why."""

    def __init__(self, reason: str, *, by_this_emitter: bool = False) -> None:
        super().__init__(reason)
        self.by_this_emitter = by_this_emitter  # Otherwise no other emitter need try.

    def about(self, subject: str) -> "Unsupported":
        """The same refusal, with what it speaks of put before its reason."""
        return Unsupported(f"{subject} {self}", by_this_emitter=self.by_this_emitter)


class Target(NamedTuple):
    """What the front and the passes need to know of an emitter."""

    operations: Collection[str]  # Its share of `ir.operations.OPERATIONS`.
    accepts: Callable[[np.dtype], bool]
    itemsize: Callable[[np.dtype], int]  # The bytes in which it saves a value.
    joins_products: bool  # Whether one wide product beats several narrow ones.
    extras: Collection[type] = ()  # Which it has of the kinds of node that `ir.nodes` sets apart.


class Compiled(NamedTuple):
    """A loop that is ready to run. What is slow to find out is a function."""

    run: RunLoop
    describe: Callable[[], str]  # A few words.
    listing: Callable[[], str] = str  # The passes, as they will run.
    slower: str | None = None  # Why the scan is expected to beat it, if it is.
    distrust: Callable[[], str | None] = lambda: None  # What lowering will find against it.
    gradient_refusal: Callable[[], str | None] = lambda: None


class Emitter(abc.ABC):
    """Compiles traced cells."""

    name: str
    platform: str | None  # None if it emits plain JAX.
    joins_directions: bool = False  # Whether a layer's two directions are best run as an ensemble.

    def unavailable(self) -> str | None:
        """Loads what it needs on first use. Returns why that failed, or None."""
        return None

    @abc.abstractmethod
    def compile(self, loop: Loop, arrays: Arrays, platform: str | None) -> Compiled:
        """Reads only the arrays' types, and the platform if it is known. Raises `Unsupported`."""


def run_on(emitter: Emitter | None, loop: Loop, arrays: Arrays) -> tuple[PyTree, PyTree]:
    """Runs a loop on the emitter, or as the scan if there is none or it declines."""
    if emitter is None:
        return scan(loop, arrays)
    try:
        compiled = emitter.compile(loop, arrays, None)
    except Unsupported:
        return scan(loop, arrays)
    return compiled.run(arrays)
