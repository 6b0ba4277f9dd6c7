"""Puts cheaper operations in place of dearer ones, as XLA does for the scan."""

import numpy as np

from jax_rnn._compiler.emitter import Target
from jax_rnn._compiler.ir import nodes as ir
from jax_rnn._compiler.ir.nodes import Node, Ref
from jax_rnn._compiler.ir.operations import is_integer
from jax_rnn._compiler.ir.program import Program
from jax_rnn._compiler.passes.rewriting import Rewriter, nodes_of, rewritten

_LEAST_DIVISOR, _MOST_DIVISOR = 1e-30, 1e30  # Between these the inverse is a normal float32.


def simplify(program: Program, target: Target) -> Program:
    """Squares, powers of integers and divisions by a number become multiplications."""
    return program.map(rewritten(nodes_of(program), _simplify).finish)


def _simplify(rewriter: Rewriter, node: Node) -> None:
    graph = rewriter.graph
    match node.op, list(map(rewriter.read, node.inputs)):
        case ir.Map("integer_pow", (2,)), [base]:
            rewriter.replace(node, [graph.map("mul", base, base)])
        case ir.Map("integer_pow", (exponent,)), [base] if is_integer(node.dtype):
            one = Ref(graph.add(ir.Number.of(1), [], 1, node.dtype), 0, node.width, repeated=True)
            power = graph.join([one])
            for digit in f"{exponent:b}":
                power = graph.map("mul", power, power)
                power = graph.map("mul", power, base) if digit == "1" else power
            rewriter.replace(node, [power])
        case ir.Map("div"), [dividend, divisor] if inverse := _inverse(divisor.node):
            factor = divisor._replace(node=graph.add(inverse, [], 1, node.dtype))
            rewriter.replace(node, [graph.map("mul", dividend, factor)])


def _inverse(node: Node) -> ir.Number | None:
    """In a type narrower than float32, rounding the inverse would show."""
    if not isinstance(node.op, ir.Number) or node.dtype != np.float32:
        return None
    is_normal = _LEAST_DIVISOR < abs(node.op.value) < _MOST_DIVISOR
    return ir.Number.of(1 / node.op.value) if is_normal else None
