"""Turns a scheduled sweep into the interpreter's tasks."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from jax_rnn._compiler.ir import nodes as ir
from jax_rnn._compiler.ir import strides
from jax_rnn._compiler.ir.nodes import Node, Ref
from jax_rnn._compiler.ir.program import Sweep
from jax_rnn._compiler.ir.shared import Matrix

RENAMED = ("convert", "log2", "reduce_precision")  # The interpreter has these under other names.


class Place(NamedTuple):
    """One of the handler's arguments or results."""

    kind: str  # That of an `Input`, or "carry", "outputs", "saved" or "totals".
    number: int


@dataclasses.dataclass(eq=False)
class Task:
    """An instruction of ffi/cpu/interpreter/operations.h, or one for each block or piece."""

    op: str
    node: Node | None  # What it makes, unless it only writes to a result.
    refs: list[Ref]
    place: Place | None = None  # What it loads, stores or adds to.
    extra: int = 0
    offset: int = 0
    matrix: Matrix | None = None
    scale: float | None = None  # What a sum is multiplied by.

    @property
    def is_product(self) -> bool:
        """Whether it takes all rows at once."""
        return self.op in ("product", "outer")


def tasks_of(sweep: Sweep, saves: Sequence[Ref]) -> list[Task]:
    """Each after those that it reads. `saves` are the forward sweep's, which lie side by side."""
    saved_columns = list(itertools.accumulate((ref.width for ref in saves), initial=0))
    stores = collections.defaultdict(list)
    for number, ref in enumerate(sweep.outputs):
        stores[ref.node].append(Task("store", None, [ref], Place("outputs", number)))
    for ref, column in zip(sweep.saves, saved_columns, strict=False):
        stores[ref.node].append(Task("store", None, [ref], Place("saved", 0), offset=column))
    totals = {node: Place("totals", number) for number, node in enumerate(sweep.totals)}

    tasks = [store for node in sweep.carry for store in stores.pop(node, [])]
    for node in sweep.nodes:
        if isinstance(node.op, ir.Sum):
            tasks.append(Task("add_up", None, list(node.inputs), totals[node]))
        elif isinstance(node.op, ir.Outer):
            tasks.append(Task("outer", None, list(node.inputs), totals[node], node.op.blocks))
        elif not isinstance(node.op, ir.Number | ir.Vector) and node not in sweep.carry:
            tasks.append(_task(node, saved_columns))
        tasks += stores.pop(node, [])
    return tasks


def _task(node: Node, saved_columns: list[int]) -> Task:
    refs = list(node.inputs)
    match node.op:
        case ir.Input("saved", number):
            return Task("load", node, [], Place("saved", 0), offset=saved_columns[number])
        case ir.Input(kind, number):
            return Task("load", node, [], Place(kind, number))
        case ir.Permute() if pieces := _as_pieces(node):
            return Task("join", node, pieces)
        case ir.Product(matrix):
            return Task("product", node, refs, matrix=matrix)
        case ir.Reduce(kind):
            return Task(f"reduce_{kind}", node, refs)
        case ir.Fold(kind):
            return Task(f"fold_{kind}", node, refs)
        case ir.Map("convert"):
            return Task("nonzero" if node.dtype == bool else "copy", node, refs)
        case ir.Map("reduce_precision", (exponent_bits, mantissa_bits)):
            bits = 256 * min(exponent_bits, 8) + min(mantissa_bits, 23)
            return Task("round_to_format", node, refs, extra=bits)
        case ir.Map("log2"):
            return Task("log", node, refs, extra=2)
        case ir.Map("integer_pow", (exponent,)):
            return Task("integer_pow", node, refs, extra=exponent)
        case ir.Map(name):
            return Task(name, node, refs)
    return Task(type(node.op).__name__.lower(), node, refs)


def _as_pieces(node: Node) -> list[Ref] | None:
    """A permutation of long runs is copied faster than it is gathered."""
    if not isinstance(node.op, ir.Permute):
        return None
    (source,), columns = node.inputs, node.op.columns
    runs = strides.runs_of(columns, strides.worth_copying(columns))
    if runs is None:
        return None
    return [Ref(source.node, source.start + run.start, run.width, run.repeated) for run in runs]


def count_instructions(sweep: Sweep) -> int:
    """Before any are fused."""

    def count(node: Node) -> int:
        match node.op:
            case ir.Number() | ir.Vector():
                return 0
            case ir.Product(matrix):
                return matrix.blocks
            case ir.Outer(blocks):
                return blocks
            case ir.Join():
                return len(node.inputs)
        return len(_as_pieces(node) or [node])

    return sum(map(count, sweep.nodes))
