"""Choosing one RNN among those that a source holds."""

import collections
import dataclasses
import functools
import itertools
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_rnn._params import Params
from jax_rnn.convert._core.arrays import concatenate
from jax_rnn.convert._core.doubts import COMPARE
from jax_rnn.convert._core.stack import (
    Cell,
    StockSpec,
    both_directions,
    build,
    describe,
    mismatch,
    option_names,
)
from jax_rnn.convert._core.types import Prefix

_MAX_LISTED = 20


@dataclasses.dataclass(eq=False)
class Found:
    """A cell, a layer or a stack in a source.

    Attributes:
        name: What `prefix` calls it.
        read: Gives its cells, or raises ValueError. One that cannot be converted does not stand
            in the way of the others.
        follows: The layer whose outputs it reads unchanged, where the source records that.
        by_name_only: Whether it counts only when `prefix` names it: a part of another, or weights
            that may not be an RNN's.
        link_doubt: A warning for when it is stacked on `follows`, if that link is not certain.
        input_is_recorded: Whether `follows` is all that the source lets it be stacked on.
    """

    name: str
    read: Callable[[], list[Cell]]
    follows: "Found | None" = None
    by_name_only: bool = False
    link_doubt: str | None = None
    input_is_recorded: bool = False

    @functools.cached_property
    def cells(self) -> list[Cell]:
        return self.read()


class Contents(NamedTuple):
    """The RNNs in a source, and, for an error, what was looked for."""

    found: Sequence[Found]
    sought: str


def doubted(found: Found, doubts: Callable[[], Iterable[str]]) -> Found:
    """Makes `found` warn of `doubts()` when it is converted."""
    read = found.read

    def read_with_doubts() -> list[Cell]:
        first, *others = read()
        return [first.doubted(doubts()), *others]

    found.read = read_with_doubts
    return found


def refused(name: str, reason: str) -> Found:
    """An RNN that raises if it is chosen."""

    def read() -> list[Cell]:
        raise ValueError(f"{name!r} {reason}")

    return Found(name, read)


def joined(name: str, parts: Sequence[Found]) -> Found:
    """A stack of parts that can still be chosen by name."""
    for part in parts:
        part.by_name_only = True
    return Found(name, lambda: [cell for part in parts for cell in part.cells])


def natural_order(name: str) -> list[str]:
    """A sort key that puts "layer_2" before "layer_10"."""
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def pair(name: str, forward: Found, backward: Found) -> Found:
    """A bidirectional layer, or stack, of two halves that can still be chosen by name."""
    forward.by_name_only = backward.by_name_only = True

    def read() -> list[Cell]:
        if len(forward.cells) != len(backward.cells):
            raise ValueError(f"The two directions of {name!r} differ in their number of layers.")
        return _side_by_side(forward.cells, backward.cells)

    return Found(name, read)


def _side_by_side(forward: list[Cell], backward: list[Cell]) -> list[Cell]:
    """Joins two stacks that meet only at the top: each layer reads its own direction alone."""
    cells = both_directions(forward[0], backward[0])
    for layer in zip(forward[1:], backward[1:], strict=True):
        for direction, cell in enumerate(both_directions(*layer)):
            w_ih = cell.params.w_ih
            halves = [w_ih, np.zeros(w_ih.shape, w_ih.dtype)]
            w_ih = concatenate(halves[::-1] if direction else halves, axis=1)
            cells.append(dataclasses.replace(cell, params=cell.params._replace(w_ih=w_ih)))
    return cells


def convert(
    contents: Contents, prefix: Prefix, spec_options: Mapping[str, Any]
) -> tuple[StockSpec, Params]:
    """Builds the RNN that `prefix` chooses."""
    found = contents.found
    if not found or prefix is None:
        _check_any(contents)
    if prefix is None or isinstance(prefix, str):
        chosen = _choose(found, prefix)
    elif isinstance(prefix, list | tuple) and prefix and all(isinstance(p, str) for p in prefix):
        chosen = [entry for name in prefix for entry in _choose(found, name)]
    else:
        raise TypeError(f"`prefix` must be a name or a list of names, but got {prefix!r}.")
    cells = _cells(chosen, in_pairs=spec_options.get("bidirectional") is True)
    if spec_options.get("bidirectional") and isinstance(prefix, list | tuple):
        cells = _paired(cells, len(prefix))
    return build(cells, spec_options)


def convert_all(
    contents: Contents, spec_options: Mapping[str, Any]
) -> dict[str, tuple[StockSpec, Params]]:
    """Builds every RNN that can be converted, and warns of the others."""
    _check_any(contents)
    readable, problems = {}, {}
    for stack in _stacks([entry for entry in contents.found if not entry.by_name_only]):
        try:
            readable[_stack_name(stack)] = _cells(stack)
        except ValueError as error:
            problems[_stack_name(stack)] = error
    if not readable:
        raise next(iter(problems.values()))
    known = {name for cells in readable.values() for name in option_names(cells[0])}
    if unknown := [key for key in spec_options if key not in known]:
        raise TypeError(f"No RNN in `source` converts to a spec with the option `{unknown[0]}`.")
    converted = {}
    for name, cells in readable.items():
        own = {key: spec_options[key] for key in option_names(cells[0]) if key in spec_options}
        converted[name] = build(cells, own)
    for name, problem in problems.items():
        warnings.warn(f"{name!r} cannot be converted, and is left out. {problem}", stacklevel=3)
    return converted


def _check_any(contents: Contents) -> None:
    found, sought = contents
    if all(entry.by_name_only for entry in found):
        doubtful = f" If one of these is an RNN, choose it:\n{_listing(found)}" if found else ""
        raise ValueError(f"`source` holds no RNN: it has no {sought}.{doubtful}")


def _cells(stack: Sequence[Found], *, in_pairs: bool = False) -> list[Cell]:
    cells = list(stack[0].cells)
    for below, above in itertools.pairwise(stack):
        first, *others = above.cells
        if above.follows is below and above.link_doubt:
            first = first.doubted([above.link_doubt])
        elif above.follows is not below and above.input_is_recorded and not in_pairs:
            doubt = (
                f"In the source, {above.name!r} was not found to read the outputs of "
                f"{below.name!r} unchanged, as it does in the stack. {COMPARE}"
            )
            first = first.doubted([doubt])
        cells += [first, *others]
    return cells


def _stack_name(stack: Sequence[Found]) -> str:
    return "+".join(entry.name for entry in stack)


def _paired(cells: list[Cell], names: int) -> list[Cell]:
    if any(cell.options.get("bidirectional") for cell in cells):
        return cells
    if len(cells) != names or names % 2:
        raise ValueError(
            "With `bidirectional=True`, `prefix` must name single cells in pairs, forward then "
            f"backward, but its {names} names give {len(cells)} cells."
        )
    layers = map(both_directions, cells[::2], cells[1::2])
    return [cell for layer in layers for cell in layer]


def _choose(found: Sequence[Found], prefix: str | None) -> list[Found]:
    shown = [entry for entry in found if not entry.by_name_only]
    matches = shown
    if prefix is not None:
        for stack in _stacks(shown) if "+" in prefix else ():
            if _stack_name(stack) == prefix:
                return stack
        wanted = prefix.rstrip("./_")
        matches = (
            [entry for entry in found if entry.name == prefix]
            or [entry for entry in found if entry.name.rstrip("./_") == wanted]
            or [entry for entry in shown if _parts(wanted) in _parts(entry.name)]
            or [entry for entry in found if _parts(wanted) in _parts(entry.name)]
        )
        if not matches:
            raise ValueError(
                f"`prefix` {prefix!r} names no RNN. `source` holds:\n{_listing(shown or found)}"
            )
    stacks = _stacks(matches)
    if len(stacks) > 1:
        raise ValueError(
            f"`source` holds {len(stacks)} RNNs{f' under {prefix!r}' if prefix else ''}. "
            f"Choose one:\n{_listing(matches)}\n"
            "If each reads the outputs of the last, a list of their names stacks them; with "
            "bidirectional=True it is read in pairs, forward then backward."
        )
    return stacks[0]


def _parts(name: str) -> str:
    """A name in a form where `in` matches only whole parts."""
    return re.sub(r"[./]+", "/", f"/{name}/")


def _stacks(found: Sequence[Found]) -> list[list[Found]]:
    """Joins the layers that follow one another and fit one spec."""
    readers = collections.Counter(entry.follows for entry in found)
    stacks: list[list[Found]] = []
    ending_in: dict[Found | None, list[Found]] = {}
    for entry in found:
        stack = ending_in.get(entry.follows) if readers[entry.follows] == 1 else None
        if stack is None or not _fit([*stack, entry]):
            stacks.append(stack := [])
        stack.append(entry)
        ending_in[entry] = stack
    return stacks


def _fit(stack: Sequence[Found]) -> bool:
    try:
        return mismatch([cell for entry in stack for cell in entry.cells]) is None
    except ValueError:
        return False  # The listing gives the reason.


def _listing(found: Sequence[Found]) -> str:
    stacks = _stacks(found)
    lines = []
    for stack in stacks[:_MAX_LISTED]:
        names = [entry.name for entry in stack]
        try:
            summary = describe([cell for entry in stack for cell in entry.cells])
        except ValueError as error:
            summary = f"cannot be converted. {error}"
        lines.append(f"  prefix={names if len(names) > 1 else names[0]!r}: {summary}")
    if len(stacks) > _MAX_LISTED:
        lines.append(f"  and {len(stacks) - _MAX_LISTED} more")
    return "\n".join(lines)
