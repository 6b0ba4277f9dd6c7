"""Keeps each test of equality on one side: XLA's or the kernel's.

The gradient of a maximum looks for the operand that equals it. XLA and the kernel may both compute
an operand that the carry does not reach, and need not agree in its last bit.
"""

from jax_rnn._compiler.ir import nodes as ir
from jax_rnn._compiler.ir.nodes import Node
from jax_rnn._compiler.ir.program import needed_for, reached_by
from jax_rnn._compiler.passes.scheduling import Schedule, Stage

_EQUALITIES = (ir.Map("eq"), ir.Map("ne"))
_EXTREMES = [op(kind) for op in (ir.Reduce, ir.Fold) for kind in ("max", "min")]


def moved_into_the_loop(schedule: Schedule) -> Schedule:
    """The same, but the kernel also does the late tests of operands that it has computed itself."""
    stages = schedule.stages

    def is_computed_early(node: Node) -> bool:
        return stages[node] == Stage.BEFORE and isinstance(node.op, ir.Map | ir.Join)

    late = [node for node in schedule.at(Stage.AFTER) if node.op in _EQUALITIES]
    tests = [node.whole for node in late if any(is_computed_early(r.node) for r in node.inputs)]
    moved = [node for node in needed_for(tests) if stages[node] == Stage.AFTER]
    return Schedule(schedule.sweep, {**stages, **dict.fromkeys(moved, Stage.LOOP)})


def left_to_xla(schedule: Schedule) -> set[Node]:
    """XLA takes the extremes of early rows, so it also makes their operands and the early tests."""
    early = schedule.at(Stage.BEFORE)
    compared = needed_for(node.whole for node in schedule.sweep.nodes if node.op in _EQUALITIES)
    extremes = [n for n in compared if n.op in _EXTREMES and schedule.stages[n] == Stage.BEFORE]
    tests = {node for node in reached_by(extremes, early) if node.op in _EQUALITIES}
    return tests | {node.inputs[0].node for node in extremes}
