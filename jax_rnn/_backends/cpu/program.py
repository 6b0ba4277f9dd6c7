"""Gives each value of a pass a place, and writes the interpreter's program.

ffi/cpu/interpreter/program.h describes the format.
"""

import collections
import enum
import itertools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_rnn._backends.cpu import runtime
from jax_rnn._backends.cpu.tasks import Section, Task, tasks_of
from jax_rnn._compiler.graph import Node, Ref
from jax_rnn._compiler.passes import Pass, Place
from jax_rnn._compiler.shared import Shared

_ACROSS_COLUMNS = ("permute", "reduce", "fold")
_EXACT = ("load", "join", "permute", "select_n")


class _Rows(enum.IntEnum):
    """For how many rows a slot has room."""

    ONE = 0
    TILE = 1
    COHORT = 2
    BLOCK = 3
    PACKED = 4


class _Operand(NamedTuple):
    slot: int = -1
    column: int = 0
    repeated: bool = False

    def at(self, offset: int) -> "_Operand":
        return self._replace(column=self.column + offset)


class Program(NamedTuple):
    """What the handler takes."""

    attributes: dict[str, np.ndarray]
    arguments: list[Place | Shared]
    results: list[Place | Node]  # "carry", "outputs" and "saved", and nodes that are totals.


def assemble(one: Pass, is_small: bool) -> Program:
    """See `tasks_of` for `is_small`."""
    return _Assembler(one, tasks_of(one, is_small)).program()


def _bits(number: float) -> int:
    return int(np.float32(number).view(np.int32))


class _Assembler:
    def __init__(self, one: Pass, tasks: list[Task]) -> None:
        self.one, self.slots = one, list[tuple[int, int, int]]()
        self.code: dict[Section, list[list[int]]] = {section: [] for section in Section}
        self.tables: list[int] = []
        self.arguments: dict[Place | Shared, int] = {}
        self.results: dict[Place | Node, int] = {}
        self.constants: dict[object, _Operand] = {}
        self.places = {node: self._slot(_Rows.COHORT, node.width) for node in one.carry}
        self.new_carry = list(one.new_carry)
        self.tasks = self._with_carry_kept(tasks)
        self._place_values()

    def _slot(self, rows: _Rows, width: int, depth: int = 0) -> _Operand:
        self.slots.append((rows, width, depth))
        return _Operand(len(self.slots) - 1)

    def _with_carry_kept(self, tasks: list[Task]) -> list[Task]:
        """Copies the carry for those who read it after the step has begun to replace it."""
        copies: dict[Node, Node] = {}

        def kept(ref: Ref) -> Ref:
            if ref.node not in self.one.carry:
                return ref
            copy = copies.setdefault(ref.node, Node("join", (), ref.node.width, ref.node.dtype))
            return ref._replace(node=copy)

        for task in tasks:
            if task.phase[0] == Section.AFTER:
                task.refs = list(map(kept, task.refs))
        pairs = zip(self.new_carry, self.one.carry, strict=True)
        self.new_carry = [new if new == old.whole else kept(new) for new, old in pairs]
        first = [
            Task("copy", new, [old.whole], phase=(Section.STEP, 0)) for old, new in copies.items()
        ]
        return sorted([*first, *tasks], key=lambda task: task.phase)

    def _place_values(self) -> None:
        tasks = self.tasks
        makers = {task.node: task for task in tasks if task.node is not None}
        touches = collections.defaultdict(list)  # The numbers of the tasks that write or read it.
        for number, task in enumerate(tasks):
            for node in filter(None, [task.node, *(ref.node for ref in task.refs)]):
                touches[node].append(number)

        # A join's pieces are made where it wants them.
        inside: dict[Node, tuple[Node, int]] = {}
        for task in tasks:
            starts = itertools.accumulate((ref.width for ref in task.refs), initial=0)
            for ref, start in zip(task.refs, starts, strict=False) if task.op == "join" else ():
                if task.node is not None and ref == ref.node.whole and ref.node in makers:
                    inside.setdefault(ref.node, (task.node, start))
        for new, old in zip(self.new_carry, self.one.carry, strict=True):
            is_free = new.node in makers and new.node not in inside and new.node not in self.places
            if (
                is_free
                and new == new.node.whole
                and self._may_replace(makers[new.node], old, touches)
            ):
                self.places[new.node] = self.places[old]

        families = collections.defaultdict(list)
        for node in makers:
            root, column = node, 0
            while root in inside:
                root, column = inside[root][0], column + inside[root][1]
            families[root].append((node, column))
        carried = {ref.node for ref in self.new_carry}
        spans = {
            root: sorted(n for node, _ in own for n in touches[node])
            for root, own in families.items()
        }
        tiles: dict[_Operand, int] = {}  # Each with the last task that needs it.
        for root in sorted(set(families) - set(self.places), key=lambda r: spans[r][0]):
            phases = {tasks[number].phase for number in spans[root]}
            is_carried = any(node in carried for node, _ in families[root])
            if len(phases) == 1 and not (is_carried or min(phases)[1] % 2):
                free = (o for o, last in tiles.items() if last < spans[root][0])
                slot = next((o for o in free if self.slots[o.slot][1] == root.width), None)
                slot = slot or self._slot(_Rows.TILE, root.width)
                tiles[slot] = spans[root][-1]
            else:
                in_step = all(section == Section.STEP for section, _ in phases)
                slot = self._slot(_Rows.COHORT if in_step else _Rows.BLOCK, root.width)
            self.places.update((node, slot.at(column)) for node, column in families[root])

    def _may_replace(self, maker: Task, old: Node, touches: dict[Node, list[int]]) -> bool:
        """Whether a task may write its result straight over the old carry."""
        assert maker.node is not None
        if maker.op == "join" or any(
            self.tasks[n].phase[0] != Section.STEP for n in touches[maker.node]
        ):
            return False
        is_elementwise = not (maker.is_product or maker.op.startswith(_ACROSS_COLUMNS))
        in_place = is_elementwise and all(r.node is not old or r == old.whole for r in maker.refs)
        return max(touches[old], default=-1) < self.tasks.index(maker) + in_place

    def _emit(
        self,
        section: Section,
        op: str,
        width: int,
        *operands: _Operand,
        extra: int = 0,
        offset: int = 0,
        array: int = -1,
    ) -> None:
        """The first operand is the result."""
        padded = [*operands, *[_Operand()] * (4 - len(operands))]
        head = [runtime.operations()[op], width, extra, offset, array]
        self.code[section].append([*head, *itertools.chain(*padded)])

    def _argument(self, source: Place | Shared) -> int:
        return self.arguments.setdefault(source, len(self.arguments))

    def _result(self, target: Place | Node) -> int:
        return self.results.setdefault(target, len(self.results))

    def _read(self, ref: Ref) -> _Operand:
        node = ref.node
        if node in self.places:
            return self.places[node].at(ref.start)._replace(repeated=ref.repeated)
        key = ref if ref.repeated or node.op == "literal" else node.whole
        if key not in self.constants:
            slot = self._slot(_Rows.ONE, key.width)
            if node.op == "literal":
                self._emit(Section.SETUP, "fill", key.width, slot, extra=_bits(node.detail))
            elif ref.repeated:  # Spread out once, it is read as any other vector.
                source = self._read(node.whole).at(ref.start)._replace(repeated=True)
                self._emit(Section.SETUP, "copy", key.width, slot, source)
            else:
                self._emit(
                    Section.SETUP, "load", key.width, slot, array=self._argument(node.detail)
                )
            self.constants[key] = slot
        return self.constants[key].at(0 if key is ref else ref.start)

    def _write_task(self, task: Task) -> None:
        section, sources = task.phase[0], list(map(self._read, task.refs))
        target = _Operand() if task.node is None else self.places[task.node]
        width = task.refs[0].width if task.node is None else task.node.width
        if task.op in ("load", "store"):
            place, column = task.detail
            array = self._argument(place) if task.op == "load" else self._result(place)
            self._emit(section, task.op, width, target, *sources, offset=column, array=array)
        elif task.op == "join":
            for ref, source in zip(task.refs, sources, strict=True):
                if source != target:
                    self._emit(section, "copy", ref.width, target, source)
                target = target.at(ref.width)
        elif task.op == "permute":
            where = {"extra": task.refs[0].width, "offset": len(self.tables)}
            self._emit(section, "permute", width, target, *sources, **where)
            self.tables += task.detail.tolist()
        elif task.op.startswith(("reduce", "fold")):
            scale = _bits(1 if task.detail is None else task.detail)
            count = task.refs[0].width // width
            self._emit(section, task.op, width, target, *sources, extra=count, offset=scale)
        elif task.op == "add_up":
            self._emit(section, task.op, width, target, *sources, array=self._result(task.detail))
        elif task.op == "outer":
            blocks, array = task.detail.detail[0], self._result(task.detail)
            depth, width = (ref.width // blocks for ref in task.refs)
            for block in range(blocks):
                pair = sources[0].at(block * depth), sources[1].at(block * width)
                where = {"extra": depth, "offset": block * depth * width, "array": array}
                self._emit(section, "outer", width, target, *pair, **where)
        elif task.op == "product":
            self._write_product(task, target, sources)
        else:
            extra, offset = task.detail or (0, 0)
            self._emit(section, task.op, width, target, *sources, extra=extra, offset=offset)
        if task.node and task.node.dtype == jnp.bfloat16 and task.op not in _EXACT:
            self._emit(section, "round_to_bfloat16", width, target, target)

    def _write_product(self, task: Task, target: _Operand, sources: list[_Operand]) -> None:
        matrix = task.detail
        depth, width = matrix.depth, matrix.columns
        for block in range(matrix.blocks):
            key = matrix.value, matrix.is_transposed, depth, width, block
            if key not in self.constants:
                self.constants[key] = packed = self._slot(_Rows.PACKED, width, depth)
                where = {"offset": block * depth * width, "array": self._argument(matrix.value)}
                op = "pack_transposed" if matrix.is_transposed else "pack"
                self._emit(Section.SETUP, op, width, packed, extra=depth, **where)
            start = [source.at(block * width) for source in sources[1:]]
            operands = target.at(block * width), sources[0].at(block * depth), self.constants[key]
            self._emit(task.phase[0], "product", width, *operands, *start, extra=depth)

    def program(self) -> Program:
        for task in self.tasks:
            self._write_task(task)
        for number, (new, old) in enumerate(zip(self.new_carry, self.one.carry, strict=True)):
            slot, final = self.places[old], self._result(Place("carry", number))
            self._emit(Section.BEGIN, "load", old.width, slot, array=self._argument(old.detail))
            if (source := self._read(new)) != slot:
                self._emit(Section.STEP, "copy", old.width, slot, source)
            self._emit(Section.END, "store", old.width, _Operand(), slot, array=final)
        attributes: dict[str, list] = {
            "slots": self.slots,
            "code": [line for section in Section for line in self.code[section]],
            "sections": [len(self.code[section]) for section in Section],
            "tables": self.tables or [0],
        }
        flat = {name: np.ravel(values).astype(np.int32) for name, values in attributes.items()}
        return Program(flat, list(self.arguments), list(self.results))
