"""Chooses where the loop's vectors are cut into planes, so that most of them line up.

A cut in one vector is carried on to every vector that meets it column by column. No choice here can
make a result wrong: columns that do not line up are fetched through a table, which is only slower.
"""

import collections
import itertools
from collections.abc import Iterable
from typing import NamedTuple

from jax_rnn._compiler.emitter import Unsupported
from jax_rnn._compiler.ir import nodes as ir
from jax_rnn._compiler.ir.nodes import Node, Ref
from jax_rnn._compiler.passes.scheduling import Schedule, Stage

# Of one vector. Without limits, a state that is shifted by one would fall apart into its columns.
MOST_PLANES, _MOST_NARROW_PLANES, _NARROW = 32, 12, 8


class _Alignment(NamedTuple):
    """Some columns of a node, and those of another that must be cut alike."""

    own: Ref
    other: Ref


class Cuts:
    """The planes of each node that the loop holds."""

    def __init__(self, schedule: Schedule) -> None:
        sweep = schedule.sweep
        nodes = list(dict.fromkeys([*sweep.carry, *schedule.at(Stage.LOOP)]))
        self._cuts = {node: _needed_cuts(node) for node in nodes}
        self._alignments: dict[Node, list[_Alignment]] = collections.defaultdict(list)
        for node in nodes:
            self._fit_to_inputs(node)
        for node, ref in zip(sweep.carry, sweep.new_carry, strict=True):
            self._align(node.whole, ref)
        for ref in schedule.written():
            self._cut_around([ref])

    def within(self, ref: Ref) -> list[Ref]:
        """The planes that hold some of these columns. Outside the loop any range is one."""
        if ref.node not in self._cuts:
            return [Ref(ref.node, ref.start, ref.stop - ref.start)]
        ranges = itertools.pairwise(sorted(self._cuts[ref.node]))
        return [Ref(ref.node, a, b - a) for a, b in ranges if a < ref.stop and ref.start < b]

    def _fit_to_inputs(self, node: Node) -> None:
        match node.op:
            case ir.Map():
                for ref in node.inputs:
                    self._align(node.whole, ref)
            case ir.Join():
                start = 0
                for ref in node.inputs:
                    self._align(node.whole.part(start, ref.width), ref)
                    start += ref.width
            case ir.Fold() if is_folded_in_place(node):
                for part in equal_parts(node.inputs[0], node.inputs[0].width // node.width):
                    self._align(node.whole, part)
            case ir.Reduce() | ir.Fold() if node.width <= _MOST_NARROW_PLANES:
                if isinstance(node.op, ir.Reduce) or node.width == 1:
                    self._cut_around(equal_parts(node.whole, node.width))
                    self._cut_around(equal_parts(node.inputs[0], node.width))
            case ir.Product(matrix):
                self._cut_around(equal_parts(node.inputs[0], matrix.blocks))

    def _cut_around(self, refs: Iterable[Ref]) -> None:
        self._try([(ref.node, end) for ref in refs for end in (ref.start, ref.stop)])

    def _align(self, own: Ref, other: Ref) -> None:
        if other.repeated or other.node not in self._cuts:
            self._cut_around([own, other])
            return
        pairs = _Alignment(own, other), _Alignment(other, own)
        wanted = [(ref.node, end) for ref in (own, other) for end in (ref.start, ref.stop)]
        for pair in pairs:
            self._alignments[pair.own.node].append(pair)
            wanted += _mirrored(pair, self._cuts[pair.own.node])
        if not self._try(wanted):
            for pair in pairs:
                self._alignments[pair.own.node].pop()

    def _try(self, wanted: list[tuple[Node, int]]) -> bool:
        """Makes these cuts and all that follow from them, or else none."""
        made = []
        while wanted:
            node, cut = wanted.pop()
            if node not in self._cuts or cut in self._cuts[node]:
                continue
            self._cuts[node].add(cut)
            made.append((node, cut))
            if _are_too_many(self._cuts[node]):
                for node, cut in made:
                    self._cuts[node].remove(cut)
                return False
            for alignment in self._alignments[node]:
                wanted += _mirrored(alignment, [cut])
        return True


def is_folded_in_place(node: Node) -> bool:
    """Whether a `Fold` has so few parts that it is done like a `Map`."""
    return node.inputs[0].width // node.width <= _MOST_NARROW_PLANES


def equal_parts(ref: Ref, count: int) -> list[Ref]:
    """The columns, in so many parts."""
    size = ref.width // count
    return [ref.part(start, size) for start in range(0, ref.width, size)]


def _needed_cuts(node: Node) -> set[int]:
    """Each block of a matrix is a product of its own. Zeros between them would spread a NaN."""
    blocks = node.op.matrix.blocks if isinstance(node.op, ir.Product) else 1
    if blocks > MOST_PLANES:
        raise Unsupported(
            f"a product has {blocks} blocks, and the kernel takes {MOST_PLANES}",
            by_this_emitter=True,
        )
    return set(range(0, node.width + 1, node.width // blocks))


def _mirrored(alignment: _Alignment, cuts: Iterable[int]) -> list[tuple[Node, int]]:
    own, other = alignment
    inside = [cut for cut in cuts if own.start < cut < own.stop]
    return [(other.node, cut - own.start + other.start) for cut in inside]


def _are_too_many(cuts: set[int]) -> bool:
    widths = [stop - start for start, stop in itertools.pairwise(sorted(cuts))]
    narrow = sum(width < _NARROW for width in widths)
    return len(widths) > MOST_PLANES or narrow > _MOST_NARROW_PLANES
