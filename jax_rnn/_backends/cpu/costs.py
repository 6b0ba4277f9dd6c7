"""The kinds of cell that were measured to run more slowly on the interpreter than as the scan."""

from jax_rnn._compiler.graph import Node
from jax_rnn._compiler.passes import Pass

_NARROW, _FEW_WEIGHTS = 8, 256  # Its vectors run along a row, where XLA's also run across rows.
_FEWEST_USES = 4  # Rows times steps.
_FEW_OPERATIONS, _VECTOR, _SMALL_STEP = 12, 16, 4096
_WEIGHTS_AN_ELEMENT = 6  # So many multiplications in a product cost one elementwise result.
_MOST_BROADCAST_SHARE = 0.25


def why_slower(inference: Pass, rows: int, steps: int) -> str | None:
    """Why the scan is expected to be faster, if it is."""
    nodes = inference.nodes()
    widest = max(node.width for node in nodes)
    weights = sum(node.width * node.detail.depth for node in nodes if node.op == "product")
    others = [node for node in nodes if node.inputs and node.op != "product"]
    if weights <= _FEW_WEIGHTS and widest <= _NARROW:
        return "the cell is too narrow to gain from being compiled"
    if weights and rows * steps < _FEWEST_USES:
        return "packing the weights would take longer than so few steps"
    is_small = widest < _VECTOR or rows * widest < _SMALL_STEP
    if not weights and is_small and len(others) <= _FEW_OPERATIONS:
        return "XLA makes one kernel of so small a step"
    work = sum(node.width for node in others) + weights / _WEIGHTS_AN_ELEMENT
    if sum(node.width for node in others if _is_broadcast(node)) > _MOST_BROADCAST_SHARE * work:
        return "much of the step is broadcasts within a row, which XLA does without copying"
    return None


def _is_broadcast(node: Node) -> bool:
    """Whether it spreads a vector over a matrix, as an outer product does."""
    sources = sum(1 if ref.repeated else ref.width for ref in set(node.inputs))
    return node.op in ("join", "permute") and node.width >= _NARROW * sources
