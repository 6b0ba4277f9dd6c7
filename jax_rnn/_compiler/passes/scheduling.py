"""Decides for every emitter what is done before the loop, in it, and after it."""

import collections
import dataclasses
import enum
from collections.abc import Iterable, Mapping

from jax_rnn._compiler.ir import nodes as ir
from jax_rnn._compiler.ir.nodes import Node, Ref
from jax_rnn._compiler.ir.printing import listing
from jax_rnn._compiler.ir.program import Sweep, needed_for, reached_by
from jax_rnn._compiler.passes.min_cut import cheapest_cut

# Work that only the results need stays in the loop if that writes so many times less, of more
# bytes a row than this. Otherwise a matrix state would be written at every step.
_WORTH_SHRINKING, _FEW_BYTES = 4, 4096


class Stage(enum.IntEnum):
    """When a node can be done. An emitter may do cheap work in the loop all the same."""

    BEFORE = 0  # The carry does not reach it.
    LOOP = 1
    AFTER = 2  # The carry does not need it.


@dataclasses.dataclass(frozen=True, eq=False)
class Schedule:
    """A sweep, with a stage for each of its nodes and its carry."""

    sweep: Sweep
    stages: Mapping[Node, Stage]

    def at(self, stage: Stage) -> list[Node]:
        """The nodes of a stage, each after its inputs."""
        return [node for node in self.sweep.nodes if self.stages[node] == stage]

    def written(self) -> list[Ref]:
        """The columns that leave the loop at each step, each once."""
        sweep = self.sweep
        late = [ref for node in self.at(Stage.AFTER) for ref in node.inputs]
        refs = [*sweep.outputs, *sweep.saves, *late]
        return _covering(ref for ref in refs if self.stages[ref.node] == Stage.LOOP)

    def __str__(self) -> str:
        titles = ("before the loop", "in the loop", "after the loop")
        return listing(self.sweep, dict(zip(titles, map(self.at, Stage), strict=True)))


def schedule(sweep: Sweep) -> Schedule:
    """The loop holds what the carry both reaches and needs."""
    reached = reached_by(sweep.carry, sweep.nodes)
    stages = dict.fromkeys(sweep.nodes, Stage.BEFORE) | dict.fromkeys(reached, Stage.AFTER)
    in_loop = reached & {*sweep.carry, *needed_for(sweep.new_carry)}
    plain = Schedule(sweep, stages | dict.fromkeys(in_loop, Stage.LOOP))
    return Schedule(sweep, {**plain.stages, **dict.fromkeys(_shrinking(plain), Stage.LOOP)})


def size_in_bytes(refs: Iterable[Ref]) -> int:
    """Of these columns, for one row and step."""
    return sum(ref.width * ref.dtype.itemsize for ref in refs)


def _shrinking(plain: Schedule) -> list[Node]:
    """The late work that is better done in the loop, since what it gives is far narrower."""
    written, sweep, stages = size_in_bytes(plain.written()), plain.sweep, plain.stages
    if written <= _FEW_BYTES:
        return []

    def reached(refs: Iterable[Ref]) -> list[Node]:
        return [ref.node for ref in refs if stages[ref.node] != Stage.BEFORE]

    late_totals = [node for node in plain.at(Stage.AFTER) if isinstance(node.op, ir.Total)]
    narrowest = cheapest_cut(
        reached([*sweep.outputs, *sweep.saves, *(ref for t in late_totals for ref in t.inputs)]),
        lambda node: reached(node.inputs),
        lambda node: stages[node] == Stage.LOOP,
        lambda node: size_in_bytes([node.whole]),
    )
    edge = [node.whole for node in narrowest]
    if _WORTH_SHRINKING * size_in_bytes(edge) > written:
        return []
    return [node for node in needed_for(edge) if stages[node] == Stage.AFTER]


def _covering(refs: Iterable[Ref]) -> list[Ref]:
    """The fewest references that hold these columns and no others."""
    by_node = collections.defaultdict(list)
    for ref in refs:
        by_node[ref.node].append((ref.start, ref.stop))
    covering = []
    for node, ranges in by_node.items():
        (start, stop), *later = sorted(ranges)
        for next_start, next_stop in later:
            if next_start > stop:
                covering.append(Ref(node, start, stop - start))
                start = next_start
            stop = max(stop, next_stop)
        covering.append(Ref(node, start, stop - start))
    return covering
