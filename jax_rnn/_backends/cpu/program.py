"""Writes the interpreter's program. ffi/cpu/interpreter/program.h describes the format."""

import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_rnn._backends.cpu import runtime
from jax_rnn._backends.cpu.fusion import fused
from jax_rnn._backends.cpu.phases import Section, phases_of
from jax_rnn._backends.cpu.slots import Memory, Operand, Room
from jax_rnn._backends.cpu.tasks import Place, Task, tasks_of, type_code
from jax_rnn._compiler.ir import nodes as ir
from jax_rnn._compiler.ir.nodes import Ref
from jax_rnn._compiler.ir.operations import is_integer
from jax_rnn._compiler.ir.shared import Matrix, Shared
from jax_rnn._compiler.passes.scheduling import Schedule

_EXACT = (
    "load",
    "join",
    "permute",
    "select_n",
    "take",
    "lookup",
    "put",
)  # These need no rounding to bfloat16.
_PANEL, _WORD_BYTES = 16, 4  # As in ffi/cpu/formats/products.h.


class Assembled(NamedTuple):
    """What the handler takes."""

    attributes: dict[str, np.ndarray]
    arguments: list[Place | Shared]
    results: list[Place]
    panels: set[int]  # The arguments that are packed weights, which keep their type.


def assemble(schedule: Schedule, saves: Sequence[Ref], is_small: bool) -> Assembled:
    """See `tasks_of` for `saves`, and `phases_of` for `is_small`."""
    sweep = schedule.sweep
    tasks = fused(tasks_of(sweep, saves), schedule)
    memory = Memory(sweep, phases_of(tasks, schedule, is_small))
    assembler = _Assembler(memory)
    for task in memory.tasks:
        assembler.write_task(task, memory.phases[task].section)
    for number, (new, old) in enumerate(zip(memory.new_carry, sweep.carry, strict=True)):
        assert isinstance(old.op, ir.Input)
        first = Place(old.op.kind, old.op.number)
        assembler.write_carry(memory.places[old], new, first, Place("carry", number))
    return assembler.finish()


def _bits(number: float, dtype: np.dtype | None = None) -> int:
    if dtype is not None and is_integer(dtype):
        return int(np.int64(number).astype(np.int32))
    return int(np.float32(number).view(np.int32))


class _Assembler:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._code: dict[Section, list[list[int]]] = {section: [] for section in Section}
        self._tables: list[int] = []
        self._arguments: dict[Place | Shared, int] = {}
        self._results: dict[Place, int] = {}
        self._panels: set[int] = set()
        self._constants: dict[Hashable, Operand] = {}

    def _emit(
        self,
        section: Section,
        op: str,
        width: int,
        *operands: Operand,
        extra: int = 0,
        offset: int = 0,
        array: int = -1,
    ) -> None:
        """The first operand is the result."""
        padded = [*operands, *[Operand()] * (4 - len(operands))]
        head = [runtime.operations()[op], width, extra, offset, array]
        self._code[section].append([*head, *itertools.chain(*padded)])

    def _argument(self, source: Place | Shared) -> int:
        return self._arguments.setdefault(source, len(self._arguments))

    def _result(self, target: Place) -> int:
        return self._results.setdefault(target, len(self._results))

    def _read(self, ref: Ref) -> Operand:
        node = ref.node
        if node in self._memory.places:
            return self._memory.places[node].at(ref.start)._replace(repeated=ref.repeated)
        if isinstance(node.op, ir.Vector) and not ref.repeated:
            return self._constant(node.whole).at(ref.start)
        return self._constant(ref)

    def _constant(self, ref: Ref) -> Operand:
        """A repeated column is spread out once, and then read as any other vector."""
        if ref in self._constants:
            return self._constants[ref]
        op, slot = ref.node.op, self._memory.new_slot(Room.ONE, ref.width)
        if isinstance(op, ir.Number):
            self._emit(Section.SETUP, "fill", ref.width, slot, extra=_bits(op.value, ref.dtype))
        elif ref.repeated:
            source = self._constant(ref.node.whole).at(ref.start)._replace(repeated=True)
            self._emit(Section.SETUP, "copy", ref.width, slot, source)
        else:
            assert isinstance(op, ir.Vector)
            self._emit(Section.SETUP, "load", ref.width, slot, array=self._argument(op.value))
        self._constants[ref] = slot
        return slot

    def _packed(self, matrix: Matrix, block: int) -> Operand:
        if (matrix, block) not in self._constants:
            depth, width = matrix.depth, matrix.columns
            slot = self._constants[matrix, block] = self._memory.new_slot(Room.PACKED, width, depth)
            where = {"offset": block * depth * width, "array": self._argument(matrix.value)}
            op = "pack_transposed" if matrix.is_transposed else "pack"
            self._emit(Section.SETUP, op, width, slot, extra=depth, **where)
        return self._constants[matrix, block]

    def write_task(self, task: Task, section: Section) -> None:
        sources = list(map(self._read, task.refs))
        if task.node is None:
            self._write_to_result(task, section, sources)
            return
        op, target, width = task.node.op, self._memory.places[task.node], task.node.width
        if task.place is not None:
            array = self._argument(task.place)
            self._emit(section, "load", width, target, offset=task.offset, array=array)
        elif isinstance(task.matrix, ir.PackedProduct):
            self._write_packed_product(task.matrix, section, target, *sources)
        elif task.matrix is not None:
            parts = width // (task.matrix.blocks * task.matrix.columns)
            self._write_product(task.matrix, parts, section, target, *sources)
        elif task.op == "join":
            starts = itertools.accumulate((ref.width for ref in task.refs), initial=0)
            for ref, source, start in zip(task.refs, sources, starts, strict=False):
                if source != target.at(start):
                    self._emit(section, "copy", ref.width, target.at(start), source)
        elif isinstance(op, ir.Permute):
            where = {"extra": task.refs[0].width, "offset": len(self._tables)}
            self._emit(section, "permute", width, target, *sources, **where)
            self._tables += op.columns.tolist()
        elif isinstance(op, ir.Lookup):
            array = self._argument(op.table)
            self._emit(section, "lookup", width, target, *sources, extra=op.size, array=array)
        elif task.op.startswith(("reduce", "fold")):
            count, scale = task.refs[0].width // width, 1 if task.scale is None else task.scale
            self._emit(section, task.op, width, target, *sources, extra=count, offset=_bits(scale))
        else:
            self._emit(
                section, task.op, width, target, *sources, extra=task.extra, offset=task.offset
            )
        if task.node.dtype == jnp.bfloat16 and task.op not in _EXACT:
            self._emit(section, "round_to_bfloat16", width, target, target)
        elif task.op == "int_add_at":
            code = type_code(task.node.dtype)
            self._emit(section, "int_convert", width, target, target, extra=code)

    def _write_to_result(self, task: Task, section: Section, sources: list[Operand]) -> None:
        assert task.place is not None
        array = self._result(task.place)
        if task.op == "outer_of_parts":
            depth, width = (ref.width // task.offset for ref in task.refs)
            where = {"extra": depth, "offset": task.offset, "array": array}
            self._emit(section, task.op, width, Operand(), *sources, **where)
            return
        if task.op != "outer":
            where = {"extra": task.extra, "offset": task.offset, "array": array}
            self._emit(section, task.op, task.refs[-1].width, Operand(), *sources, **where)
            return
        blocks = task.extra
        depth, width = (ref.width // blocks for ref in task.refs)
        for block in range(blocks):
            pair = sources[0].at(block * depth), sources[1].at(block * width)
            where = {"extra": depth, "offset": block * depth * width, "array": array}
            self._emit(section, "outer", width, Operand(), *pair, **where)

    def _write_product(
        self,
        matrix: Matrix,
        parts: int,
        section: Section,
        target: Operand,
        vector: Operand,
        *added: Operand,
    ) -> None:
        depth, width = matrix.depth, matrix.columns
        op, offset = ("product", 0) if parts == 1 else ("product_of_parts", parts)
        for block in range(matrix.blocks):
            factors = vector.at(block * depth), self._packed(matrix, block)
            start = [operand.at(block * width) for operand in added]
            self._emit(
                section,
                op,
                width,
                target.at(block * width),
                *factors,
                *start,
                extra=depth,
                offset=offset,
            )

    def _write_packed_product(
        self,
        op: ir.PackedProduct,
        section: Section,
        target: Operand,
        vector: Operand,
        *added: Operand,
    ) -> None:
        place, scales = op.place, Operand()
        if place.layout.product_dtype == "int8":
            width = -(-place.columns // _PANEL) * _PANEL + place.depth
            value = op.vectors.derive(place.scales_and_balance, (width,))
            scales = self._constant(ir.Node(ir.Vector(value), (), width, value.dtype).whole)
        where = {"offset": place.first_byte // _WORD_BYTES, "array": self._argument(op.matrices)}
        self._panels.add(where["array"])
        name, operands = f"{place.layout.product_dtype}_panels", (target, vector, scales, *added)
        self._emit(section, name, place.columns, *operands, extra=place.depth, **where)

    def write_carry(self, slot: Operand, new: Ref, first: Place, final: Place) -> None:
        self._emit(Section.BEGIN, "load", new.width, slot, array=self._argument(first))
        if (source := self._read(new)) != slot:
            self._emit(Section.STEP, "copy", new.width, slot, source)
        self._emit(Section.END, "store", new.width, Operand(), slot, array=self._result(final))

    def finish(self) -> Assembled:
        attributes: dict[str, Sequence] = {
            "slots": self._memory.slots,
            "code": [line for section in Section for line in self._code[section]],
            "sections": [len(self._code[section]) for section in Section],
            "tables": self._tables or [0],
        }
        flat = {name: np.ravel(values).astype(np.int32) for name, values in attributes.items()}
        return Assembled(flat, list(self._arguments), list(self._results), self._panels)
