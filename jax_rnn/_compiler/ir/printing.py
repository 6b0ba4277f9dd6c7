"""A sweep as text, for `explain`, for tests, and for whoever writes a pass."""

import re
from collections.abc import Iterable, Mapping

from jax_rnn._compiler.ir import nodes as ir
from jax_rnn._compiler.ir.nodes import Node, Ref
from jax_rnn._compiler.ir.operations import is_integer
from jax_rnn._compiler.ir.program import Sweep
from jax_rnn._compiler.ir.shared import Shared, leaves_of

_SHORT_TYPES = {"float": "f", "bfloat": "bf", "int": "i", "uint": "u"}


def listing(sweep: Sweep, sections: Mapping[str, Iterable[Node]] | None = None) -> str:
    """One line for each operation, under the titles of `sections`, and then the results."""
    names = {node: name for node in sweep.nodes if (name := _name_of_leaf(node))}
    leaves, lines = set(names), []

    def show(ref: Ref) -> str:
        name = names[ref.node]
        if ref.node.width == 1 or ref == ref.node.whole:
            return name
        return f"{name}[{ref.start}]" if ref.repeated else f"{name}[{ref.start}:{ref.stop}]"

    for title, nodes in (sections or {"each step": sweep.nodes}).items():
        operations = [node for node in nodes if node not in leaves]
        if operations:
            lines.append(f"{title}:")
        for node in operations:
            names[node] = f"v{len(names) - len(leaves)}"
            expression = _expression(node, list(map(show, node.inputs)))
            lines.append(f"  {names[node]}: {_type(node)} = {expression}")

    results = {"carry": sweep.new_carry, "outputs": sweep.outputs, "saved": sweep.saves}
    lines += [f"{name} = {', '.join(map(show, refs))}" for name, refs in results.items() if refs]
    if sweep.saves:
        lines[-1] += f"  # {sum(ref.width for ref in sweep.saves)} values a row and step"
    if sweep.totals:
        lines.append(f"totals = {', '.join(names[node] for node in sweep.totals)}")
    return "\n".join(lines)


def _type(node: Node) -> str:
    name = node.dtype.name
    kind = name.rstrip("0123456789")
    return f"{_SHORT_TYPES.get(kind, kind)}{name.removeprefix(kind)}[{node.width}]"


def _name_of_leaf(node: Node) -> str | None:
    match node.op:
        case ir.Input(kind, number):
            return f"{kind}{number}"
        case ir.Number(value=value):
            return f"{value:.0f}" if is_integer(node.dtype) else f"{value:.7g}"
        case ir.Vector(value):
            return _sources(value)
    return None


def _sources(value: Shared) -> str:
    """The weights that XLA computes it from."""
    return "|".join(f"weights{number}" for number in leaves_of([value])) or "constant"


def _expression(node: Node, inputs: list[str]) -> str:
    name = re.sub("(?<=.)(?=[A-Z])", "_", type(node.op).__name__).lower()
    match node.op:
        case ir.Map(operation, integers):
            name, inputs = operation, [*inputs, *map(str, integers)]
        case ir.Join():
            inputs = [
                f"{text} x{ref.width}" if ref.repeated else text
                for text, ref in zip(inputs, node.inputs, strict=True)
            ]
        case ir.Reduce(kind) | ir.Fold(kind) | ir.ArgReduce(kind):
            name += f"_{kind}"
        case ir.Product(matrix) | ir.ProductOfParts(matrix):
            shape = [matrix.depth, matrix.columns]
            if matrix.blocks > 1:
                shape.insert(0, matrix.blocks)
            inputs = [*inputs, f"{_sources(matrix.value)} as {'x'.join(map(str, shape))}"]
        case ir.Put(adds=True):
            name = "add_at"
        case ir.Opaque(name) | ir.OpaqueSum(name):
            inputs = [*inputs, *map(_sources, ir.shared_values(node.op))]
        case ir.Lookup(_, value) | ir.PackedProduct(_, value):
            inputs = [*inputs, _sources(value)]
    return f"{name}({', '.join(inputs)})"
