"""The cheapest place at which to cut a graph in two."""

import collections
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeAlias, TypeVar

from jax_rnn._compiler.ir.order import in_order

T = TypeVar("T", bound=Hashable)
_Room: TypeAlias = dict[Hashable, dict[Hashable, float]]  # What can still flow along each edge.


def cheapest_cut(
    wanted: Iterable[T],
    inputs_of: Callable[[T], Sequence[T]],
    is_lost: Callable[[T], bool],
    cost: Callable[[T], int],
) -> list[T]:
    """The cheapest items to keep, so that the wanted ones can be had without any that is lost.

    Of the cuts that tie, it is the one nearest to what is wanted.
    """
    wanted = list(wanted)
    items = in_order(wanted, lambda item: [] if is_lost(item) else inputs_of(item))
    room: _Room = collections.defaultdict(dict)

    def connect(source: Hashable, sink: Hashable, capacity: float = math.inf) -> None:
        room[source][sink] = capacity
        room[sink].setdefault(source, 0)

    # Each item is an edge from its result to its operation, so that a cut can pass through it.
    for item in wanted:
        connect("wanted", (item, "result"))
    for item in items:
        connect((item, "result"), (item, "operation"), cost(item))
        if is_lost(item):
            connect((item, "operation"), "lost")
            continue
        for each in inputs_of(item):
            connect((item, "operation"), (each, "result"))
    while "lost" in (came_from := _reachable(room)):
        _fill_path(room, came_from)
    return [i for i in items if (i, "result") in came_from and (i, "operation") not in came_from]


def _reachable(room: _Room) -> dict[Hashable, Hashable]:
    """For each place that more can flow to, the place before it on a shortest way there."""
    came_from: dict[Hashable, Hashable] = {"wanted": None}
    queue: list[Hashable] = ["wanted"]
    for here in queue:
        for there, left in room[here].items():
            if left > 0 and there not in came_from:
                came_from[there] = here
                queue.append(there)
        if "lost" in came_from:
            break
    return came_from


def _fill_path(room: _Room, came_from: dict[Hashable, Hashable]) -> None:
    path: list[Hashable] = ["lost"]
    while (earlier := came_from[path[-1]]) is not None:
        path.append(earlier)
    edges = list(itertools.pairwise(reversed(path)))
    flow = min(room[source][sink] for source, sink in edges)
    for source, sink in edges:
        room[source][sink] -= flow
        room[sink][source] += flow
