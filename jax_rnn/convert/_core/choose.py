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

from jax_rnn._checks.scalars import as_flag
from jax_rnn._params import StackParams
from jax_rnn.convert._core.arrays import concatenate
from jax_rnn.convert._core.doubts import COMPARE, Difference
from jax_rnn.convert._core.stack import (
    Cell,
    both_directions,
    build,
    describe,
    mismatch,
    option_names,
)
from jax_rnn.convert._core.types import Prefix

_MAX_LISTED = 20


@dataclasses.dataclass(eq=False)
class SourceRNN:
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
    follows: "SourceRNN | None" = None
    by_name_only: bool = False
    link_doubt: str | None = None
    input_is_recorded: bool = False

    @functools.cached_property
    def cells(self) -> list[Cell]:
        return self.read()


class Contents(NamedTuple):
    """The RNNs in a source, and, for an error, what was looked for."""

    rnns: Sequence[SourceRNN]
    sought: str


def doubted(rnn: SourceRNN, doubts: Callable[[], Iterable[str]]) -> SourceRNN:
    """Gives `rnn` the `doubts()`, which are looked for when it is converted."""
    read = rnn.read

    def read_with_doubts() -> list[Cell]:
        first, *others = read()
        return [first.doubted(doubts()), *others]

    rnn.read = read_with_doubts
    return rnn


def refused(name: str, reason: str) -> SourceRNN:
    """An RNN that raises if it is chosen."""

    def read() -> list[Cell]:
        raise ValueError(f"{name!r} {reason}")

    return SourceRNN(name, read)


def joined(name: str, parts: Sequence[SourceRNN]) -> SourceRNN:
    """A stack of parts that can still be chosen by name."""
    for part in parts:
        part.by_name_only = True
    return SourceRNN(name, lambda: [cell for part in parts for cell in part.cells])


def natural_order(name: str) -> list[str]:
    """A sort key that puts "layer_2" before "layer_10"."""
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def pair(name: str, forward: SourceRNN, backward: SourceRNN) -> SourceRNN:
    """A bidirectional layer, or stack, of two halves that can still be chosen by name."""
    forward.by_name_only = backward.by_name_only = True

    def read() -> list[Cell]:
        if len(forward.cells) != len(backward.cells):
            raise ValueError(f"The two directions of {name!r} differ in their number of layers.")
        return _side_by_side(forward.cells, backward.cells)

    return SourceRNN(name, read)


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
    contents: Contents, prefix: Prefix, strict: bool, spec_options: Mapping[str, Any]
) -> tuple[Any, StackParams]:
    """Builds the RNN that `prefix` chooses."""
    rnns, strict = contents.rnns, as_flag("strict", strict)
    if not rnns or prefix is None:
        _check_any(contents)
    if prefix is None or isinstance(prefix, str):
        chosen = _choose(rnns, prefix)
    elif isinstance(prefix, list | tuple) and prefix and all(isinstance(p, str) for p in prefix):
        chosen = [rnn for name in prefix for rnn in _choose(rnns, name)]
    else:
        raise TypeError(f"`prefix` must be a name or a list of names, but got {prefix!r}.")
    cells = _cells(chosen, in_pairs=spec_options.get("bidirectional") is True)
    if spec_options.get("bidirectional") and isinstance(prefix, list | tuple):
        cells = _paired(cells, len(prefix))
    if strict and (refusal := _refusal(cells)):
        raise refusal
    return build(cells, spec_options)


def convert_all(
    contents: Contents, strict: bool, spec_options: Mapping[str, Any]
) -> dict[str, tuple[Any, StackParams]]:
    """Builds every RNN that can be converted, and warns of the others."""
    strict = as_flag("strict", strict)
    _check_any(contents)
    readable, problems = {}, {}
    for stack in _stacks([rnn for rnn in contents.rnns if not rnn.by_name_only]):
        try:
            readable[_stack_name(stack)] = _cells(stack)
        except ValueError as error:
            problems[_stack_name(stack)] = error
    known = {name for cells in readable.values() for name in option_names(cells[0])}
    for name, cells in list(readable.items()):
        if strict and (refusal := _refusal(cells)):
            problems[name] = refusal
            del readable[name]
    if not readable:
        raise next(iter(problems.values()))
    if unknown := [key for key in spec_options if key not in known]:
        raise TypeError(f"No RNN in `source` converts to a spec with the option `{unknown[0]}`.")
    converted = {}
    for name, cells in readable.items():
        its_options = {
            key: spec_options[key] for key in option_names(cells[0]) if key in spec_options
        }
        converted[name] = build(cells, its_options)
    for name, problem in problems.items():
        warnings.warn(f"{name!r} cannot be converted, and is left out. {problem}", stacklevel=3)
    return converted


def _refusal(cells: Sequence[Cell]) -> ValueError | None:
    """The error for cells whose source is known to compute something else."""
    differences = [text for cell in cells for text in cell.doubts if isinstance(text, Difference)]
    if not differences:
        return None
    return ValueError(
        "The result would not compute what the source does. "
        f"{' '.join(dict.fromkeys(differences))} To convert it all the same, pass strict=False."
    )


def _check_any(contents: Contents) -> None:
    rnns, sought = contents
    if all(rnn.by_name_only for rnn in rnns):
        doubtful = f" If one of these is an RNN, choose it:\n{_listing(rnns)}" if rnns else ""
        raise ValueError(f"`source` holds no RNN: it has no {sought}.{doubtful}")


def _cells(stack: Sequence[SourceRNN], *, in_pairs: bool = False) -> list[Cell]:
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


def _stack_name(stack: Sequence[SourceRNN]) -> str:
    return "+".join(rnn.name for rnn in stack)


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


def _choose(rnns: Sequence[SourceRNN], prefix: str | None) -> list[SourceRNN]:
    shown = [rnn for rnn in rnns if not rnn.by_name_only]
    matches = shown
    if prefix is not None:
        if "+" in prefix:
            for stack in _stacks(shown):
                if _stack_name(stack) == prefix:
                    return stack
        wanted = prefix.rstrip("./_")
        matches = (
            [rnn for rnn in rnns if rnn.name == prefix]
            or [rnn for rnn in rnns if rnn.name.rstrip("./_") == wanted]
            or [rnn for rnn in shown if _parts(wanted) in _parts(rnn.name)]
            or [rnn for rnn in rnns if _parts(wanted) in _parts(rnn.name)]
        )
        if not matches:
            raise ValueError(
                f"`prefix` {prefix!r} names no RNN. `source` holds:\n{_listing(shown or rnns)}"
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
    return re.sub(r"[./,]+", "/", f"/{name}/")


def _stacks(rnns: Sequence[SourceRNN]) -> list[list[SourceRNN]]:
    """Joins the layers that follow one another and fit one spec."""
    readers = collections.Counter(rnn.follows for rnn in rnns)
    stacks: list[list[SourceRNN]] = []
    ending_in: dict[SourceRNN | None, list[SourceRNN]] = {}
    for rnn in rnns:
        stack = ending_in.get(rnn.follows) if readers[rnn.follows] == 1 else None
        if stack is None or not _fit([*stack, rnn]):
            stacks.append(stack := [])
        stack.append(rnn)
        ending_in[rnn] = stack
    return stacks


def _fit(stack: Sequence[SourceRNN]) -> bool:
    try:
        return mismatch([cell for rnn in stack for cell in rnn.cells]) is None
    except ValueError:
        return False  # The listing gives the reason.


def _listing(rnns: Sequence[SourceRNN]) -> str:
    stacks = _stacks(rnns)
    lines = []
    for stack in stacks[:_MAX_LISTED]:
        names = [rnn.name for rnn in stack]
        try:
            summary = describe([cell for rnn in stack for cell in rnn.cells])
        except ValueError as error:
            summary = f"cannot be converted. {error}"
        lines.append(f"  prefix={names if len(names) > 1 else names[0]!r}: {summary}")
    if len(stacks) > _MAX_LISTED:
        lines.append(f"  and {len(stacks) - _MAX_LISTED} more")
    return "\n".join(lines)
