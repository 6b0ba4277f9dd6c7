"""What a backend must provide to run any cell."""

import abc
from collections.abc import Callable
from typing import NamedTuple

from jax_rnn._engine.loop import Arrays, Loop, RunLoop


class Unsupported(Exception):
    """The cell cannot be compiled. The message says why."""


class Compiled(NamedTuple):
    """A loop that is ready to run."""

    run: RunLoop
    describe: Callable[[], str]  # A few words for `explain`.
    slower: str | None = None  # Why the scan is expected to beat it, if it is.


class Emitter(abc.ABC):
    """Compiles traced cells."""

    name: str
    platform: str | None  # None if it emits plain JAX.

    def unavailable(self) -> str | None:
        """Loads what it needs on first use. Returns why that failed, or None."""
        return None

    @abc.abstractmethod
    def compile(self, loop: Loop, arrays: Arrays) -> Compiled:
        """Reads only the arrays' types. Raises `Unsupported`."""
