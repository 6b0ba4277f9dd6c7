"""Lists of which only some items take part, such as the operands that have tangents."""

from collections.abc import Iterable
from typing import Any


def replaced(items: Iterable[Any], flags: Iterable[bool], new: Iterable[Any]) -> list[Any]:
    """The items, with the next of `new` in place of each that is flagged."""
    remaining = iter(new)
    return [next(remaining) if flag else item for item, flag in zip(items, flags, strict=True)]
