"""What an ONNX model gives an RNN for its initial state and its lengths."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Literal, TypeAlias

from jax_rnn.convert._core.doubts import other_start
from jax_rnn.convert._onnx.graph import Graph, NotConstant, attributes

Source: TypeAlias = Literal["zeros", "constant", "input", "computed"]

COPIES = ("Identity", "Cast", "CastLike")
# Every number that these give is one of their first input's.
_REPEATS = (
    *(*COPIES, "Expand", "Tile", "Slice", "Split", "Gather", "GatherND", "GatherElements"),
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "SplitToSequence", "SequenceAt"),
)
_MAX_DEPTH = 100


def state_doubts(name: str, graph: Graph, x: str, states: Mapping[str, str]) -> Iterator[str]:
    """A difference unless each state, by role, is zeros or an input that the caller passes."""
    constant, computed = [], []
    for role, value in states.items():
        sources = _sources(graph, value, {}) if value else set()
        from_x = "input" in sources and graph.origins(value) == graph.origins(x)
        if "constant" in sources:
            constant.append(role)
        elif from_x or ("computed" in sources and not _is_zero_in_a_trial(graph, value)):
            computed.append(role)
    if constant:
        yield other_start(name, f"has constant, nonzero {' and '.join(constant)}")
    if computed:
        yield other_start(name, f"starts from {' and '.join(computed)} that the graph computes")


def length_doubts(name: str, graph: Graph, lengths: str) -> Iterator[str]:
    """A warning if the model fixes the lengths, which `rnn` takes with each call."""
    if lengths and "constant" in _sources(graph, lengths, {}):
        yield (
            f"{name!r} has constant, nonzero sequence_lens, which parameters do not hold. Pass the "
            "values to jax_rnn.rnn, as `seq_lengths`."
        )


def _is_zero_in_a_trial(graph: Graph, value: str) -> bool:
    """Whether it depends only on shapes and constants, and is zeros for two sets of sizes."""
    with contextlib.suppress(NotConstant):
        return not any(graph.evaluate_all(value, {}, sample)[value].any() for sample in (0, 1))
    return False


def _sources(
    graph: Graph, value: str, known: dict[str, set[Source]], depth: int = 0
) -> set[Source]:
    """Where the numbers in `value` come from."""
    if value not in known:
        known[value] = {"computed"}  # Which stands, if the graph has a cycle or is too deep.
        if depth < _MAX_DEPTH:
            known[value] = _trace(graph, value, known, depth + 1)
    return known[value]


def _trace(graph: Graph, value: str, known: dict[str, set[Source]], depth: int) -> set[Source]:
    with contextlib.suppress(NotConstant):
        return {"constant" if graph.evaluate(value).any() else "zeros"}
    node = graph.producers.get(value)
    if node is None:
        return {"computed" if value in graph.initializers else "input"}
    if node.op_type == "ConstantOfShape":
        return {"constant" if graph.fill_value(node).any() else "zeros"}
    if node.op_type == "DequantizeLinear" and node.input:
        unrounded = graph.behind(node.input[0], ("QuantizeLinear",))
        if unrounded != node.input[0]:  # Quantizing a state and undoing that only rounds it.
            return _sources(graph, unrounded, known, depth)
    if node.op_type == "If":
        index, sources = list(node.output).index(value), set()
        for branch in attributes(node).values():
            for output in branch.output[index : index + 1]:
                sources |= _sources(
                    Graph(branch, graph.opsets, graph), output.name, dict(known), depth
                )
        return sources
    used = {**dict.fromkeys(_REPEATS, slice(1)), "Where": slice(1, 3)}.get(
        node.op_type, slice(None)
    )
    if node.op_type not in (*_REPEATS, "Where", "Concat", "Mul", "Add", "Sub", "Neg", "ReduceSum"):
        return {"computed"}
    parts = [_sources(graph, name, known, depth) for name in node.input[used]]
    if node.op_type in (*_REPEATS, "Where", "Concat"):
        return set().union(*parts)
    zero = [part == {"zeros"} for part in parts[: 1 if node.op_type == "ReduceSum" else None]]
    return {"zeros" if (any if node.op_type == "Mul" else all)(zero) else "computed"}
