"""Sorts a graph without recursing, since a deep cell makes long chains."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


def in_order(results: Iterable[T], inputs_of: Callable[[T], Sequence[T]]) -> list[T]:
    """All that the results need, each after its inputs."""
    seen: set[T] = set()
    order: list[T] = []
    stack = [(item, False) for item in reversed(list(results))]
    while stack:
        item, is_ready = stack.pop()
        if is_ready:
            order.append(item)
        elif item not in seen:
            seen.add(item)
            stack.append((item, True))
            stack += [(each, False) for each in reversed(inputs_of(item))]
    return order
