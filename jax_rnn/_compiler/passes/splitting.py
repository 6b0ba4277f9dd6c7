"""Cuts a product in parts where only some of it belongs in the loop."""

import dataclasses
import enum
import functools
import itertools

import numpy as np

from jax_rnn._compiler.emitter import Target
from jax_rnn._compiler.ir import nodes as ir
from jax_rnn._compiler.ir.nodes import Node, Ref, parts_of
from jax_rnn._compiler.ir.program import Program, Sweep, reached_by
from jax_rnn._compiler.passes.rewriting import Rewriter, nodes_of, rewritten

_MOST_PARTS = 8


def split_by_depth(program: Program, target: Target) -> Program:
    """`[x, h] @ w` becomes `x @ top + h @ bottom`, so that the first can go before the loop."""
    nodes = nodes_of(program)
    reached = reached_by((node for sweep in program.sweeps for node in sweep.carry), nodes)

    def split(rewriter: Rewriter, node: Node) -> None:
        if not isinstance(node.op, ir.Product) or node.op.matrix.blocks > 1:
            return
        (vector,), matrix = node.inputs, node.op.matrix
        if not isinstance(vector.node.op, ir.Join):
            return
        pieces = parts_of(vector.node.inputs, vector.start, vector.stop)
        groups = [list(refs) for _, refs in itertools.groupby(pieces, lambda r: r.node in reached)]
        if not 1 < len(groups) <= _MOST_PARTS:
            return
        graph, terms, start = rewriter.graph, [], 0
        for refs in groups:
            part = graph.join(list(map(rewriter.read, refs)))
            rows = matrix.part(range(start, start + part.width), range(matrix.columns))
            terms.append(graph.product(part, dataclasses.replace(node.op, matrix=rows), node.dtype))
            start += part.width
        rewriter.replace(node, [functools.reduce(functools.partial(graph.map, "add"), terms)])

    return program.map(rewritten(nodes, split).finish)


class _Need(enum.IntEnum):
    """What needs a column."""

    NOTHING = 0
    A_RESULT = 1
    THE_CARRY = 2


def split_by_columns(program: Program, target: Target) -> Program:
    """The columns of `g @ w` that the carry needs are parted from the rest.

    In the gradient of `[x, h] @ w`, those for `x` then leave the loop, or go if nothing reads them.
    """
    return program.map(_split_by_columns)


def _split_by_columns(sweep: Sweep) -> Sweep:
    needs = _needs(sweep)

    def split(rewriter: Rewriter, node: Node) -> None:
        if isinstance(node.op, ir.Join):  # Whoever reads across its pieces joins them again.
            rewriter.replace(node, [part for ref in node.inputs for part in _parts(rewriter, ref)])
        elif isinstance(node.op, ir.Product) or any(
            len(rewriter.pieces(r)) > 1 for r in node.inputs
        ):
            cuts = itertools.pairwise(_cuts(needs[node]))
            rewriter.replace(node, [rewriter.copy_columns(node, *cut) for cut in cuts])

    return rewritten(sweep.nodes, split).finish(sweep)


def _parts(rewriter: Rewriter, ref: Ref) -> list[Ref]:
    return [rewriter.read(ref)] if ref.repeated else rewriter.pieces(ref)


def _cuts(need: np.ndarray) -> list[int]:
    return [0, *(np.flatnonzero(np.diff(need)) + 1).tolist(), len(need)]


def _needs(sweep: Sweep) -> dict[Node, np.ndarray]:
    """The `_Need` of each column. It is the same all along a node that cannot be cut."""
    reached = reached_by(sweep.carry, sweep.nodes)
    needs = {node: np.zeros(node.width, np.int8) for node in sweep.nodes}

    def ask(ref: Ref, need: np.ndarray | int) -> None:
        columns = needs[ref.node][ref.start : ref.stop]
        np.maximum(columns, np.max(need) if ref.repeated else need, out=columns)

    for ref in sweep.results:
        ask(ref, _Need.A_RESULT.value)
    for ref in sweep.new_carry:
        ask(ref, _Need.THE_CARRY.value)
    for node in reversed(sweep.nodes):
        need = needs[node]
        if node not in reached:  # All of it is done before the loop.
            np.minimum(need, _Need.A_RESULT.value, out=need)
        is_plain_product = isinstance(node.op, ir.Product) and node.op.matrix.blocks == 1
        can_be_cut = is_plain_product or isinstance(node.op, ir.Map | ir.Join)
        if not can_be_cut or len(_cuts(need)) > _MOST_PARTS + 1:
            need[:] = need.max()
        start = 0
        for ref in node.inputs:
            if isinstance(node.op, ir.Join):
                ask(ref, need[start : start + ref.width])
                start += ref.width
            else:
                ask(ref, need if isinstance(node.op, ir.Map) else need.max())
    return needs
