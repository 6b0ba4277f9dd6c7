"""Turns a scheduled sweep into the interpreter's tasks."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jax_rnn._compiler.ir import nodes as ir
from jax_rnn._compiler.ir import strides
from jax_rnn._compiler.ir.nodes import Node, Ref
from jax_rnn._compiler.ir.operations import is_integer
from jax_rnn._compiler.ir.program import Sweep
from jax_rnn._compiler.ir.shared import Matrix

# The interpreter has these under other names.
RENAMED = (
    *("bitcast", "clz", "convert", "log2", "population_count", "reduce_precision", "shift_left"),
    *("shift_right_arithmetic", "shift_right_logical"),
)
_UNSIGNED = 32  # As in ffi/cpu/vector/integers.h.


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
    matrix: Matrix | ir.PackedProduct | None = None
    scale: float | None = None  # What a sum is multiplied by.

    @property
    def is_product(self) -> bool:
        """Whether it takes all rows at once."""
        return self.op in ("product", "outer", "outer_of_parts")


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
        elif isinstance(node.op, ir.OuterOfParts):
            refs, parts = list(node.inputs), node.op.parts
            tasks.append(Task("outer_of_parts", None, refs, totals[node], offset=parts))
        elif isinstance(node.op, ir.SumByIndex):
            tasks.append(Task("sum_by_index", None, list(node.inputs), totals[node], node.op.size))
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
        case ir.Product(matrix) | ir.ProductOfParts(matrix):
            return Task("product", node, refs, matrix=matrix)
        case ir.PackedProduct():
            return Task("product", node, refs, matrix=node.op)
        case ir.Reduce(kind) | ir.Fold(kind):
            name = f"{type(node.op).__name__.lower()}_{kind}"
            if not is_integer(node.dtype):
                return Task(name, node, refs)
            count, code = refs[0].width // node.width, type_code(node.dtype)
            return Task(f"int_{name}", node, refs, extra=count, offset=code)
        case ir.ArgReduce(kind):
            return Task(f"arg_{kind}", node, refs, extra=refs[0].width // node.width)
        case ir.Largest(length):
            return Task("largest", node, refs, extra=length, offset=refs[0].width // length)
        case ir.RunningSum(length, reverse):
            return Task("running_sum", node, refs, extra=length, offset=int(reverse))
        case ir.Take(size):
            return Task("take", node, refs, extra=size, offset=refs[1].width // size)
        case ir.Lookup(size):
            return Task("lookup", node, refs, extra=size)
        case ir.Put(size, adds):
            name = "put" if not adds else "int_add_at" if is_integer(node.dtype) else "add_at"
            return Task(name, node, refs, extra=size, offset=refs[0].width)
        case ir.Map("bitcast"):
            return Task("copy", node, refs)
        case ir.Map(name) if name != "select_n" and any(
            map(is_integer, (refs[0].dtype, node.dtype))
        ):
            return _on_integers(name, node)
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


def type_code(dtype: np.dtype) -> int:
    """How an instruction is told a type of integers."""
    return 32 - 8 * dtype.itemsize + _UNSIGNED * (dtype.kind == "u")


def _on_integers(name: str, node: Node) -> Task:
    refs = list(node.inputs)
    dtype = refs[0].dtype
    if name == "convert" and is_integer(node.dtype):
        name, dtype = name if is_integer(dtype) else "from_float", node.dtype
    elif name == "convert":
        name = "nonzero" if node.dtype == bool else "to_float"
    return Task(f"int_{name}", node, refs, extra=type_code(dtype))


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
