"""Notices a Flax module that changes its state inside a step, which is traced only once.

Flax is looked up among the loaded modules, since a program that has not imported it has no such
module. This file holds every private name of Flax's that the library uses.
"""

import contextlib
import copy
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import NamedTuple, TypeAlias, TypeVar

import jax

from jax_rnn._base.types import PyTree

T = TypeVar("T")
Path: TypeAlias = tuple[object, ...]

STEP_KEY_ADVICE = (
    "For noise, take a key for each step, from the loop's `key=` if it has one or else from keys "
    "that you keep in the carry"
)


class Draw(NamedTuple):
    """A step advanced a random stream."""

    complaint: str  # For when the step makes noise of it.
    rewound: Callable[[], contextlib.AbstractContextManager[object]]  # To call the step again in.


@contextlib.contextmanager
def watching_flax_state(draws: list[Draw]) -> Iterator[None]:
    """Surrounds the call of a user's step, and adds to `draws` if it advanced a Linen stream."""
    errors, linen = sys.modules.get("flax.errors"), sys.modules.get("flax.linen")
    try:
        with _watching_linen(linen, draws) if linen else contextlib.nullcontext():
            yield
    except getattr(errors, "TraceContextError", ()) as error:
        raise ValueError(
            "An NNX module changed its state inside the step, such as a dropout stream or batch "
            "statistics, and this loop cannot carry that. Run it with jax_rnn.nnx.RNN. "
            f"{STEP_KEY_ADVICE}, and call `dropout(x, rngs=nnx.Rngs(dropout=key))`."
        ) from error


def has_interceptors() -> bool:
    """Whether someone else intercepts Linen's methods, and so may change what a cell computes."""
    stack = getattr(sys.modules["flax.linen.module"], "_global_interceptor_stack", ())
    return any(not isinstance(interceptor, _Watcher) for interceptor in stack)


def undoing_draws(module: PyTree, trace: Callable[[], T]) -> tuple[T, bool]:
    """Calls `trace`, says whether a bound Linen module drew on a stream, and takes that back."""
    scopes = sys.modules["flax.linen.transforms"].get_module_scopes(module)[0]
    counters: PyTree = dict(enumerate(scope.rng_counters for scope in scopes))
    before, result = _draws(counters), trace()
    after = _draws(counters)
    _set_draws(counters, before)
    return result, after != before


class _Watcher:
    """Remembers the state of each Linen model that was bound outside the step."""

    def __init__(self) -> None:
        self._trace = sys.modules["flax.core.tracers"].current_trace
        self._of_step = self._trace()
        self._inside: dict[int, PyTree] = {}  # Kept alive, so that no other takes their ids.
        self.before: dict[int, tuple[PyTree, list[jax.Array], dict[Path, int]]] = {}

    def __call__(
        self, method: Callable[..., object], args: PyTree, kwargs: PyTree, context: PyTree
    ) -> object:
        self.note(context.module)
        return method(*args, **kwargs)

    def note(self, module: PyTree) -> None:
        if getattr(module, "scope", None) is None or id(root := module.scope.root) in self.before:
            return
        if id(root) in self._inside or root.trace_level in (self._of_step, self._trace()):
            self._inside[id(root)] = root
        else:
            self.before[id(root)] = root, _arrays(root), _draws(root.rng_counters)


@contextlib.contextmanager
def _watching_linen(linen: ModuleType, draws: list[Draw]) -> Iterator[None]:
    watcher = _Watcher()
    stack = getattr(getattr(linen.module, "_context", None), "module_stack", ())
    running = {id(m): m for m in stack if getattr(m, "scope", None) is not None}.values()
    for module in running:  # Those whose methods run the loop.
        watcher.note(module)
    names = [copy.deepcopy(_names(module)) for module in running]
    with linen.intercept_methods(watcher):
        yield
    for root, arrays, _ in watcher.before.values():
        known = set(map(id, arrays))
        if any(isinstance(a, jax.core.Tracer) and id(a) not in known for a in _arrays(root)):
            raise ValueError(
                "A Linen module created or changed a variable inside the step, and this loop "
                "cannot return it. Run the cell with jax_rnn.linen.RNN, or, to create its "
                "parameters, call it once before the loop."
            )

    @contextlib.contextmanager
    def rewound() -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for root, _, counts in watcher.before.values():
                undo.callback(_set_draws, root.rng_counters, _draws(root.rng_counters))
                _set_draws(root.rng_counters, counts)
            for module, earlier in zip(running, names, strict=True):
                undo.callback(_set_names, module, _names(module))
                _set_names(module, earlier)
            yield

    if any(_draws(root.rng_counters) != counts for root, _, counts in watcher.before.values()):
        complaint = (
            "A Linen module drew on a random stream inside the step, so every step would have "
            "the same dropout mask. Run the cell with jax_rnn.linen.RNN and "
            f"split_rngs={{'params': False, 'dropout': True}}. {STEP_KEY_ADVICE}, and call "
            "`dropout(x, rng=key)`."
        )
        draws.append(Draw(complaint, rewound))


def _names(module: PyTree) -> PyTree:
    """What decides the name of the next module that is built inside this one."""
    return module._state.autoname_cursor, module.scope.reservations


def _set_names(module: PyTree, names: PyTree) -> None:
    module._state.autoname_cursor, module.scope.reservations = names


def _arrays(scope: PyTree) -> list[jax.Array]:
    return jax.tree.leaves(scope.variables())


def _draws(counters: PyTree, path: Path = ()) -> dict[Path, int]:
    """How often each stream was drawn on, in each scope where it was."""
    if not isinstance(counters, dict):
        return {path: counters} if counters else {}
    return {p: n for key in counters for p, n in _draws(counters[key], (*path, key)).items()}


def _set_draws(counters: PyTree, draws: dict[Path, int]) -> None:
    for path in _draws(counters) | draws:
        place = counters
        for key in path[:-1]:
            place = place[key]
        place[path[-1]] = draws.get(path, 0)
