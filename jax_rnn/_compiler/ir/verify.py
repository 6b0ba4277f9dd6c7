"""Checks that a program is well formed, so that a faulty pass is named and not run."""

import numpy as np

from jax_rnn._compiler.ir import nodes as ir
from jax_rnn._compiler.ir.nodes import Node, Ref
from jax_rnn._compiler.ir.operations import OPERATIONS
from jax_rnn._compiler.ir.program import Program, Sweep


class Malformed(Exception):
    """A fault in the compiler."""


def verify(program: Program) -> None:
    """Raises `Malformed` at the first node or result that breaks a rule."""
    for sweep in program.sweeps:
        for node in sweep.nodes:
            for ref in node.inputs:
                _check_ref(ref, may_repeat=isinstance(node.op, ir.Map | ir.Join))
            if not _fits_its_inputs(node):
                inputs = [f"{ref.dtype}[{ref.width}]" for ref in node.inputs]
                name = type(node.op).__name__
                raise Malformed(f"a {name} of {inputs} cannot be {node.dtype}[{node.width}]")
        _check_results(sweep)
    if program.backward is not None and program.full_backward is None:
        _check_saved(program.forward, program.backward)


def _check_ref(ref: Ref, *, may_repeat: bool) -> None:
    if not 0 <= ref.start < ref.stop <= ref.node.width:
        raise Malformed(f"columns {ref.start}:{ref.stop} are read of {ref.node.width}")
    if ref.repeated and not may_repeat:
        raise Malformed("a repeated column is read where a vector must lie in memory")
    if isinstance(ref.node.op, ir.Total):
        raise Malformed("a total is read before the loop has ended")


def _fits_its_inputs(node: Node) -> bool:
    widths = [ref.width for ref in node.inputs]
    keeps_type = all(ref.dtype == node.dtype for ref in node.inputs)
    match node.op:
        case ir.Input():
            return not widths
        case ir.Number():
            return not widths and node.width == 1
        case ir.Vector(value):
            return not widths and (value.shape, value.dtype) == ((node.width,), node.dtype)
        case ir.Map(name):
            is_known = name in OPERATIONS
            return (
                is_known
                and widths == [node.width] * OPERATIONS[name].arity
                and _is_typed(name, node)
            )
        case ir.Join():
            return keeps_type and sum(widths) == node.width
        case ir.Permute(columns=columns):
            is_inside = len(widths) == 1 and 0 <= columns.min() <= columns.max() < widths[0]
            return keeps_type and is_inside and len(columns) == node.width
        case ir.Reduce() | ir.Fold():
            return keeps_type and len(widths) == 1 and widths[0] % node.width == 0
        case ir.Product(matrix):
            sizes = [matrix.blocks * matrix.depth], matrix.blocks * matrix.columns
            return (widths, node.width) == sizes
        case ir.Sum():
            return keeps_type and widths == [node.width]
        case ir.Outer(blocks):
            return len(widths) == 2 and widths[0] * widths[1] == node.width * blocks
        case ir.ProductOfParts(matrix):
            parts, rest = divmod(node.width, matrix.columns)
            return (matrix.blocks, rest, widths) == (1, 0, [parts * matrix.depth])
        case ir.OuterOfParts(parts):
            return len(widths) == 2 and widths[0] * widths[1] == node.width * parts**2
        case ir.ArgReduce():
            return len(widths) == 1 and widths[0] % node.width == 0 and node.dtype == np.int32
        case ir.Largest(length):
            parts, rest = divmod(sum(widths), length)
            fits = len(widths) == 1 and rest == node.width % parts == 0 and node.width <= widths[0]
            return fits and node.dtype == np.int32
        case ir.RunningSum(length):
            return keeps_type and widths == [node.width] and node.width % length == 0
        case ir.Take() | ir.Lookup() | ir.Put() | ir.SumByIndex():
            return _fits_its_indices(node.op, node)
        case ir.PackedProduct(place):
            return keeps_type and (widths, node.width) == ([place.depth], place.columns)
        case ir.Opaque() | ir.OpaqueSum():
            return bool(widths)


def _fits_its_indices(op: ir.Take | ir.Lookup | ir.Put | ir.SumByIndex, node: Node) -> bool:
    indices, *others = node.inputs
    arrays = [(ref.width, ref.dtype) for ref in others]
    own, entries = (node.width, node.dtype), (indices.width * op.size, node.dtype)
    if isinstance(op, ir.Lookup):
        arrays.append((op.table.shape[0], op.table.dtype))
    if isinstance(op, ir.Take | ir.Lookup):
        fits = own == entries and [dtype for _, dtype in arrays] == [node.dtype]
    else:
        fits = arrays == ([entries, own] if isinstance(op, ir.Put) else [entries])
    is_whole = all(width % op.size == 0 for width, _ in (own, *arrays))
    return fits and is_whole and indices.dtype == np.int32


def _is_typed(name: str, node: Node) -> bool:
    types = [ref.dtype for ref in node.inputs]
    if name == "convert":
        return True
    if name == "bitcast":
        return types[0].itemsize == node.dtype.itemsize
    if name == "select_n":
        return types == [np.dtype(bool), node.dtype, node.dtype]
    result = np.dtype(bool) if OPERATIONS[name].gives_booleans else types[0]
    return len(set(types)) == 1 and node.dtype == result


def _check_results(sweep: Sweep) -> None:
    for ref in (*sweep.new_carry, *sweep.outputs, *sweep.saves):
        _check_ref(ref, may_repeat=False)
    old, new = ([(each.width, each.dtype) for each in c] for c in (sweep.carry, sweep.new_carry))
    if old != new:
        raise Malformed(f"the carry changes from {old} to {new}")


def _check_saved(forward: Sweep, backward: Sweep) -> None:
    for node in backward.nodes:
        match node.op:
            case ir.Input("carry"):
                raise Malformed("the backward sweep reads a carry that was not saved")
            case ir.Input("saved", number):
                saved = [(ref.width, ref.dtype) for ref in forward.saves[number : number + 1]]
                if saved != [(node.width, node.dtype)]:
                    raise Malformed(f"saved[{number}] is not what the forward sweep saves")
