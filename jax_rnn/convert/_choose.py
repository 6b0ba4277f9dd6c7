"""Choosing one RNN among those that a source holds."""

import collections
import dataclasses
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from jax_rnn._params import Params
from jax_rnn._spec import Spec
from jax_rnn.convert._arrays import concatenate
from jax_rnn.convert._stack import Cell, both_directions, build, describe, mismatch

Prefix: TypeAlias = str | Sequence[str] | None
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
    """

    name: str
    read: Callable[[], list[Cell]]
    follows: "Found | None" = None
    by_name_only: bool = False

    @functools.cached_property
    def cells(self) -> list[Cell]:
        return self.read()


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
    found: Sequence[Found], prefix: Prefix, spec_options: Mapping[str, Any], *, sought: str
) -> tuple[Spec, Params]:
    """Builds the RNN that `prefix` chooses. `sought` says what was looked for, for an error."""
    if not found or (prefix is None and all(entry.by_name_only for entry in found)):
        doubtful = f" If one of these is an RNN, choose it:\n{_listing(found)}" if found else ""
        raise ValueError(f"`source` holds no RNN: it has no {sought}.{doubtful}")
    if prefix is None or isinstance(prefix, str):
        chosen = _choose(found, prefix)
    elif isinstance(prefix, list | tuple) and prefix and all(isinstance(p, str) for p in prefix):
        chosen = [entry for name in prefix for entry in _choose(found, name)]
    else:
        raise TypeError(f"`prefix` must be a name or a list of names, but got {prefix!r}.")
    cells = [cell for entry in chosen for cell in entry.cells]
    if spec_options.get("bidirectional") and isinstance(prefix, list | tuple):
        cells = _paired(cells, len(prefix))
    return build(cells, spec_options)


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
