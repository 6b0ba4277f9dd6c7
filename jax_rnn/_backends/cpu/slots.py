"""Gives each value of a sweep a place in the interpreter's memory."""

import collections
import dataclasses
import enum
import itertools
from typing import NamedTuple

from jax_rnn._backends.cpu.phases import Phase, Section
from jax_rnn._backends.cpu.tasks import Task
from jax_rnn._compiler.ir import nodes as ir
from jax_rnn._compiler.ir.nodes import Node, Ref
from jax_rnn._compiler.ir.program import Sweep


class Room(enum.IntEnum):
    """For how many rows a slot has room. As in ffi/cpu/interpreter/program.h."""

    ONE = 0
    TILE = 1
    COHORT = 2
    BLOCK = 3
    PACKED = 4


class Slot(NamedTuple):
    """A piece of the interpreter's memory."""

    room: Room
    width: int
    depth: int = 0  # Of a packed matrix.


class Operand(NamedTuple):
    """Where an instruction finds a vector. The default is none."""

    slot: int = -1
    column: int = 0
    repeated: bool = False

    def at(self, offset: int) -> "Operand":
        """So many columns further on."""
        return self._replace(column=self.column + offset)


class Memory:
    """The slots of a sweep, and its tasks in the order of running."""

    def __init__(self, sweep: Sweep, phases: dict[Task, Phase]) -> None:
        self.slots: list[Slot] = []
        self.places = {node: self.new_slot(Room.COHORT, node.width) for node in sweep.carry}
        self._carry = sweep.carry
        self.new_carry, self.phases = _with_carry_kept(sweep, phases)
        self.tasks = sorted(self.phases, key=self.phases.__getitem__)
        self._makers = {task.node: task for task in self.tasks if task.node is not None}
        # The numbers of the tasks that write or read each node.
        self._touches: dict[Node, list[int]] = collections.defaultdict(list)
        for number, task in enumerate(self.tasks):
            for node in filter(None, [task.node, *(ref.node for ref in task.refs)]):
                self._touches[node].append(number)
        inside = self._pieces_of_joins()
        self._place_over_the_carry(inside)
        self._place_the_rest(inside)

    def new_slot(self, room: Room, width: int, depth: int = 0) -> Operand:
        """Its first column."""
        self.slots.append(Slot(room, width, depth))
        return Operand(len(self.slots) - 1)

    def _pieces_of_joins(self) -> dict[Node, tuple[Node, int]]:
        """A join's pieces are made where it wants them: in that node, from that column on."""
        inside: dict[Node, tuple[Node, int]] = {}
        for node, task in self._makers.items():
            if task.op != "join":
                continue
            starts = itertools.accumulate((ref.width for ref in task.refs), initial=0)
            for ref, start in zip(task.refs, starts, strict=False):
                if ref == ref.node.whole and ref.node in self._makers:
                    inside.setdefault(ref.node, (node, start))
        return inside

    def _place_over_the_carry(self, inside: dict[Node, tuple[Node, int]]) -> None:
        for new, old in zip(self.new_carry, self._carry, strict=True):
            node = new.node
            is_free = node in self._makers and node not in inside and node not in self.places
            if is_free and new == node.whole and self._may_replace(node, old):
                self.places[node] = self.places[old]

    def _may_replace(self, new: Node, old: Node) -> bool:
        """Whether a task may write its result straight over the old carry."""
        maker = self._makers[new]
        sections = {self.phases[self.tasks[number]].section for number in self._touches[new]}
        if maker.op == "join" or sections != {Section.STEP}:
            return False
        is_across = maker.is_product or maker.op.startswith("reduce")  # A fused `Map` may be.
        is_elementwise = isinstance(new.op, ir.Map | ir.Input) and not is_across
        in_place = is_elementwise and all(r.node is not old or r == old.whole for r in maker.refs)
        return max(self._touches[old], default=-1) < self.tasks.index(maker) + in_place

    def _place_the_rest(self, inside: dict[Node, tuple[Node, int]]) -> None:
        families = collections.defaultdict(list)  # The nodes that lie in each outermost one.
        for node in self._makers:
            root, column = node, 0
            while root in inside:
                root, column = inside[root][0], column + inside[root][1]
            families[root].append((node, column))
        spans = {
            root: sorted(number for node, _ in family for number in self._touches[node])
            for root, family in families.items()
            if root not in self.places
        }
        carried = {ref.node for ref in self.new_carry}
        tiles: dict[Operand, int] = {}  # Each with the last task that needs it.
        for root, span in sorted(spans.items(), key=lambda item: item[1][0]):
            phases = {self.phases[self.tasks[number]] for number in span}
            is_carried = any(node in carried for node, _ in families[root])
            if len(phases) == 1 and not is_carried and not min(phases).is_product:
                free = (tile for tile, last in tiles.items() if last < span[0])
                slot = next((t for t in free if self.slots[t.slot].width == root.width), None)
                slot = slot or self.new_slot(Room.TILE, root.width)
                tiles[slot] = span[-1]
            else:
                in_step = all(phase.section in (Section.BEGIN, Section.STEP) for phase in phases)
                slot = self.new_slot(Room.COHORT if in_step else Room.BLOCK, root.width)
            self.places.update((node, slot.at(column)) for node, column in families[root])


def _with_carry_kept(
    sweep: Sweep, phases: dict[Task, Phase]
) -> tuple[list[Ref], dict[Task, Phase]]:
    """Copies the carry for those who read it after the step has begun to replace it."""
    copies: dict[Node, Node] = {}

    def kept(ref: Ref) -> Ref:
        if ref.node not in sweep.carry:
            return ref
        copy = Node(ir.Join(), (ref.node.whole,), ref.node.width, ref.dtype)
        return ref._replace(node=copies.setdefault(ref.node, copy))

    later = {}
    for task, phase in phases.items():
        is_late = phase.section == Section.AFTER
        later[dataclasses.replace(task, refs=list(map(kept, task.refs))) if is_late else task] = (
            phase
        )
    pairs = zip(sweep.new_carry, sweep.carry, strict=True)
    new_carry = [new if new == old.whole else kept(new) for new, old in pairs]
    first = {Task("copy", copy, [old.whole]): Phase(Section.STEP) for old, copy in copies.items()}
    return new_carry, first | later
