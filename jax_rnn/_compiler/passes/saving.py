"""Chooses what the forward sweep saves, and has the backward sweep compute the rest from that."""

import bisect
import collections
import dataclasses
import itertools
from collections.abc import Iterable

from jax_rnn._compiler.emitter import Target, Unsupported
from jax_rnn._compiler.ir import nodes as ir
from jax_rnn._compiler.ir.nodes import Node, Ref, parts_of
from jax_rnn._compiler.ir.order import in_order
from jax_rnn._compiler.ir.program import Program, Sweep, reached_by
from jax_rnn._compiler.passes.min_cut import cheapest_cut
from jax_rnn._compiler.passes.rewriting import Rewriter, rewritten

_MOST_SEGMENTS = 16  # A node that is read in more is saved whole or not at all.


def choose_what_to_save(program: Program, target: Target) -> Program:
    """The fewest bytes from which the backward sweep gets all that it needs without a product."""
    if program.backward is None or program.full_backward is None:
        return program
    segments = _Segments(program.full_backward)
    saved = cheapest_cut(
        segments.wanted_by(program.full_backward),
        segments.inputs_of,
        _is_lost,
        lambda segment: segment.width * target.itemsize(segment.dtype),
    )
    saves = _merged(saved)
    forward = dataclasses.replace(program.forward, saves=tuple(saves))
    return Program(forward, _reading_saved(program.backward, segments, set(saved), saves))


def _is_carry(segment: Ref) -> bool:
    return isinstance(segment.node.op, ir.Input) and segment.node.op.kind == "carry"


def _is_lost(segment: Ref) -> bool:
    """Whether it is gone after its step, unless a product is repeated."""
    return _is_carry(segment) or isinstance(segment.node.op, ir.Costly)


def _backward_nodes(sweep: Sweep) -> set[Node]:
    """Those that only the backward sweep can compute. The rest are values of the forward one."""
    inputs = [n for n in sweep.nodes if isinstance(n.op, ir.Input) and n.op.kind.startswith("d_")]
    return reached_by([*inputs, *sweep.totals], sweep.nodes)


def _reads(segment: Ref) -> list[Ref]:
    """The columns that these columns are computed from."""
    node = segment.node
    if isinstance(node.op, ir.Map):
        return [ref.part(segment.start, segment.width) for ref in node.inputs]
    if isinstance(node.op, ir.Join):
        return parts_of(node.inputs, segment.start, segment.stop)
    return list(node.inputs)


class _Segments:
    """Cuts each forward value wherever a reader starts or stops, such as between a GRU's gates."""

    def __init__(self, backward: Sweep) -> None:
        self._cuts: dict[Node, list[int]] = {}
        ends: dict[Node, set[int]] = collections.defaultdict(set)
        for ref in backward.results:
            ends[ref.node] |= {ref.start, ref.stop}
        backward_nodes = _backward_nodes(backward)
        for node in reversed(backward.nodes):
            cuts = sorted(ends[node] | {0, node.width})
            if node not in backward_nodes and len(cuts) <= _MOST_SEGMENTS + 1:
                self._cuts[node] = cuts
            for ref in itertools.chain.from_iterable(map(_reads, self.within([node.whole]))):
                ends[ref.node] |= {ref.start, ref.stop}

    def within(self, refs: Iterable[Ref]) -> list[Ref]:
        """The segments that hold these columns."""
        segments = []
        for ref in refs:
            cuts = self._cuts.get(ref.node, [0, ref.node.width])
            around = cuts[
                bisect.bisect(cuts, ref.start) - 1 : bisect.bisect_left(cuts, ref.stop) + 1
            ]
            segments += [Ref(ref.node, low, high - low) for low, high in itertools.pairwise(around)]
        return segments

    def inputs_of(self, segment: Ref) -> list[Ref]:
        """The segments that this one is computed from."""
        return self.within(_reads(segment))

    def wanted_by(self, backward: Sweep) -> list[Ref]:
        """The segments of forward values that meet cotangents."""
        backward_nodes = _backward_nodes(backward)
        refs = [ref for node in backward.nodes if node in backward_nodes for ref in node.inputs]
        return self.within(r for r in (*backward.results, *refs) if r.node not in backward_nodes)


def _merged(segments: list[Ref]) -> list[Ref]:
    """Neighbours are saved as one."""
    places = {node: n for n, node in enumerate(dict.fromkeys(each.node for each in segments))}
    merged: list[Ref] = []
    for segment in sorted(segments, key=lambda each: (places[each.node], each.start)):
        if merged and (merged[-1].node, merged[-1].stop) == (segment.node, segment.start):
            merged[-1] = merged[-1]._replace(width=merged[-1].width + segment.width)
        else:
            merged.append(segment)
    return merged


def _reading_saved(
    backward: Sweep, segments: _Segments, saved: set[Ref], saves: list[Ref]
) -> Sweep:
    def inputs_of(segment: Ref) -> list[Ref]:
        return [] if segment in saved else segments.inputs_of(segment)

    recomputed = set(in_order(segments.wanted_by(backward), inputs_of)) - saved
    if any(map(_is_carry, recomputed)):
        raise Unsupported("the gradient of some outputs needs more than that of all")
    numbers = {(ref.node, ref.start): number for number, ref in enumerate(saves)}

    def visit(rewriter: Rewriter, node: Node) -> None:
        # Columns that are not needed stay apart, since what they are computed from may be lost.
        groups = itertools.groupby(
            segments.within([node.whole]), lambda each: (each in saved, each in recomputed)
        )
        pieces = []
        for (is_saved, _), group in groups:
            (ref,) = _merged(list(group))
            if is_saved:
                place = ir.Input("saved", numbers[node, ref.start])
                pieces.append(rewriter.graph.add(place, [], ref.width, ref.dtype).whole)
            else:
                pieces.append(rewriter.copy_columns(node, ref.start, ref.stop))
        rewriter.replace(node, pieces)

    return rewritten(backward.nodes, visit).finish(backward)
