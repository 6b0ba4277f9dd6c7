"""The kinds of cell that were measured to run more slowly on the interpreter than as the scan."""

import numpy as np

from jax_rnn._backends.cpu import cores
from jax_rnn._base.tracing import nested_equations
from jax_rnn._compiler.ir import nodes as ir
from jax_rnn._compiler.ir.nodes import Node
from jax_rnn._compiler.ir.program import Sweep
from jax_rnn._engine.call import Call
from jax_rnn._engine.loop import Loop
from jax_rnn._transforms import autodiff

_NARROW, _FEW_WEIGHTS = 8, 256  # Its vectors run along a row, where XLA's also run across rows.
_FEWEST_USES = 4  # Rows times steps.
_FEW_OPERATIONS, _VECTOR, _SMALL_STEP = 12, 16, 4096
_WEIGHTS_AN_ELEMENT = 6  # So many multiplications in a product cost one elementwise result.
_MOST_BROADCAST_SHARE = 0.25
_MOST_FIXED = 2**14
_SECOND_CACHE_BYTES, _MOST_PACKED_BYTES = 2**20, 2**22


def unpacks_weights(loop: Loop, inference: Sweep) -> str | None:
    """Why the scan is faster, if the cell calls a kernel on packed weights that do not stay so."""
    calls = map(autodiff.request_of, nested_equations(loop.cell.jaxpr.eqns))
    packed = any(isinstance(call, Call) and call.is_packed for call in calls)
    if packed and not any(isinstance(node.op, ir.PackedProduct) for node in inference.nodes):
        return "the cell calls the kernel on packed weights, which compiling would unpack"
    return None


def why_slower(inference: Sweep, rows: int, steps: int) -> str | None:
    """Why the scan is expected to be faster, if it is."""
    nodes = inference.nodes
    widest = max(node.width for node in nodes)
    weights = sum(map(_multiplications, nodes))
    others = [node for node in nodes if node.inputs and not isinstance(node.op, ir.Costly)]
    if weights <= _FEW_WEIGHTS and widest <= _NARROW:
        return "the cell is too narrow to gain from being compiled"
    packed = [node.op.place for node in nodes if isinstance(node.op, ir.PackedProduct)]
    most_bytes = _SECOND_CACHE_BYTES if rows < cores.usable() else _MOST_PACKED_BYTES
    if sum(place.size_in_bytes for place in packed) > most_bytes:
        return "the hand-written kernel shares such large weights among threads"
    fixed = [n for n in nodes if isinstance(n.op, ir.Input) and n.op.kind == "fixed"]
    if sum(node.width for node in fixed) > _MOST_FIXED:
        return "each row has so large a memory of its own that few rows would share a product"
    if weights and rows * steps < _FEWEST_USES:
        return "packing the weights would take longer than so few steps"
    is_small = widest < _VECTOR or rows * widest < _SMALL_STEP
    if not weights and is_small and len(others) <= _FEW_OPERATIONS:
        return "XLA makes one kernel of so small a step"
    work = sum(node.width for node in others) + weights / _WEIGHTS_AN_ELEMENT
    if sum(node.width for node in others if _is_broadcast(node)) > _MOST_BROADCAST_SHARE * work:
        return "much of the step is broadcasts within a row, which XLA does without copying"
    return None


def _multiplications(node: Node) -> int:
    match node.op:
        case ir.Product(matrix) | ir.ProductOfParts(matrix):
            return node.width * matrix.depth
        case ir.PackedProduct(place):
            return node.width * place.depth
    return 0


def _is_broadcast(node: Node) -> bool:
    """Whether it spreads a vector over a matrix, as an outer product does."""
    sources = sum(ref.stop - ref.start for ref in set(node.inputs))
    if isinstance(node.op, ir.Permute):
        sources = int(np.ptp(node.op.columns)) + 1
    return isinstance(node.op, ir.Join | ir.Permute) and node.width >= _NARROW * sources
