"""Builds a changed copy of a program, one node at a time."""

import dataclasses
from collections.abc import Callable, Sequence

from jax_rnn._compiler.ir import nodes as ir
from jax_rnn._compiler.ir.nodes import Graph, Node, Ref, parts_of
from jax_rnn._compiler.ir.program import Program, Sweep, needed_for
from jax_rnn._compiler.ir.shared import Shared, as_total, with_leaves


class Rewriter:
    """Knows where each old node's columns are among the new nodes. A node with no inputs stays."""

    def __init__(self) -> None:
        self.graph = Graph()
        self._pieces: dict[Node, Sequence[Ref]] = {}
        self._totals: dict[Node, Shared] = {}

    def replace(self, old: Node, pieces: Sequence[Ref]) -> None:
        """From now on the old node is these, end to end."""
        self._pieces[old] = pieces

    def replace_total(self, old: Node, value: Shared) -> None:
        """From now on the old total is this vector, which is a function of new totals."""
        self._totals[old] = value

    def is_replaced(self, old: Node) -> bool:
        """Whether it has been given its place."""
        return old in self._pieces or old in self._totals

    def pieces(self, old: Ref) -> list[Ref]:
        """Where the columns that an old reference reads now are."""
        return parts_of(self._pieces.get(old.node, [old.node.whole]), old.start, old.stop)

    def read(self, old: Ref) -> Ref:
        """The same, as one reference."""
        pieces = self.pieces(old)
        if old.repeated:
            return pieces[0]._replace(width=old.width, repeated=True)
        return self.graph.join(pieces)

    def copy(self, old: Node) -> Ref:
        """The same operation on the new inputs."""
        if not old.inputs:
            return old.whole
        return self.graph.add(old.op, map(self.read, old.inputs), old.width, old.dtype).whole

    def copy_columns(self, old: Node, start: int, stop: int) -> Ref:
        """Only some of its columns. Where the operation allows, no others are computed."""
        match old.op:
            case ir.Map():
                inputs = [self.read(ref.part(start, stop - start)) for ref in old.inputs]
                return self.graph.add(old.op, inputs, stop - start, old.dtype).whole
            case ir.Join():
                return self.graph.join(list(map(self.read, parts_of(old.inputs, start, stop))))
            case ir.Product(matrix, precision) if matrix.blocks == 1:
                product = ir.Product(
                    matrix.part(range(matrix.depth), range(start, stop)), precision
                )
                return self.graph.product(self.read(old.inputs[0]), product, old.dtype)
        return self.copy(old).part(start, stop - start)

    def finish(self, sweep: Sweep) -> Sweep:
        """The sweep on the new nodes."""
        totals = {
            old: self._totals.get(old) or as_total(self.read(old.whole).node)
            for old in sweep.totals
        }
        return dataclasses.replace(
            sweep,
            new_carry=tuple(map(self.read, sweep.new_carry)),
            outputs=tuple(map(self.read, sweep.outputs)),
            saves=tuple(map(self.read, sweep.saves)),
            weight_gradients=with_leaves(sweep.weight_gradients, totals),
        )


def nodes_of(program: Program) -> list[Node]:
    """Those of all its sweeps, each after its inputs."""
    return needed_for(ref for sweep in program.sweeps for ref in sweep.results)


def rewritten(nodes: Sequence[Node], visit: Callable[[Rewriter, Node], None]) -> Rewriter:
    """Shows `visit` each node in turn, and copies those that it has not replaced."""
    rewriter = Rewriter()
    for node in nodes:
        if not rewriter.is_replaced(node):
            visit(rewriter, node)
        if not rewriter.is_replaced(node):
            rewriter.replace(node, [rewriter.copy(node)])
    return rewriter
