"""Whether one recurrent ONNX node reads another's outputs, as the next layer of a stack would."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jax_rnn.convert._core.doubts import COMPARE
from jax_rnn.convert._onnx.graph import MAX_COMPUTED_ELEMENTS, Graph, attributes, inputs_of
from jax_rnn.convert._onnx.states import COPIES

# These can only move numbers about, and a probe shows where to. Dropout is idle if it passes one.
_LAYOUT = (*COPIES, "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Concat", "Dropout")
# A probe of one size shows what these do only along axes whose size is fixed.
_CUTS = ("Slice", "Split", "Gather")
_TO_THE_END = 2**31 - 1


def link(graph: Graph, below: Any, above: Any, shape: tuple[int, int]) -> tuple[bool, str | None]:
    """Whether the two may be a stack, and a warning unless that is certain.

    Exporters join the directions in many ways, so numbers are sent along the path between them.
    `shape` is the lower node's number of directions and of units.
    """
    lower, upper = inputs_of(below), inputs_of(above)
    lengths = {graph.behind(inputs["sequence_lens"], COPIES) for inputs in (lower, upper)}
    states = graph.origins(upper["initial_h"]) | graph.origins(upper["initial_c"])
    if len(lengths) > 1 or states & set(below.output):
        return False, None
    probes = [_probe(graph, below, above, shape, sample) for sample in (0, 1)]
    if probes[0] is None:
        return False, None
    between = _nodes_between(graph, below.output[0], upper["X"])
    unknown = {node.op_type for node in between if not _only_moves(node, probes)}
    if not unknown and probes[1] is not None:
        return True, None
    return True, (
        f"Between {below.name or below.op_type!r} and {above.name or above.op_type!r} the graph "
        f"has {' and '.join(sorted(unknown)) or 'a change of layout'}, which the stack leaves out. "
        f"It changed nothing in a short trial, but may on other values or sizes. {COMPARE} "
        "`prefix` gives each layer on its own."
    )


def _probe(
    graph: Graph, below: Any, above: Any, shape: tuple[int, int], sample: int
) -> dict[str, np.ndarray] | None:
    """The values on the way, if random outputs arrive as a stack would pass them on."""
    lower, target = inputs_of(below), inputs_of(above)["X"]
    try:
        first, second, _ = graph.sample_shape(lower["X"], sample) or (3 + sample, 2 + sample, 0)
        if first * second * shape[0] * shape[1] > MAX_COMPUTED_ELEMENTS:
            return None
        rng = np.random.default_rng(0)
        outputs = rng.uniform(-1, 1, (first, second, *shape))
        functions = {name.lower() for name in attributes(below).get("activations", ())}
        if functions - {b"sigmoid", b"hardsigmoid", b"tanh", b"softsign"}:  # They have no bound.
            outputs *= 10 ** rng.uniform(0, 4, outputs.shape)
        dtype = graph.evaluate(lower["R"]).dtype
        outputs = outputs.astype(np.float32 if dtype.kind in "iu" else dtype)
        layouts = [attributes(node).get("layout", 0) for node in (below, above)]
        probe = {below.output[0]: outputs if layouts[0] else outputs.swapaxes(1, 2)}
        values = graph.evaluate_all(target, probe, sample)
    except ValueError:
        return None
    joined = outputs.reshape(first, second, -1)
    expected = joined if layouts[0] == layouts[1] else joined.swapaxes(0, 1)
    return values if np.array_equal(values[target], expected) else None


def _nodes_between(graph: Graph, start: str, end: str) -> Iterator[Any]:
    """The nodes through which the values of `start`, not only its shape, reach `end`."""
    pending, seen = [end], {start, end}
    while pending:
        value = pending.pop()
        if value != start and start in graph.origins(value):
            yield (node := graph.producers[value])
            pending += set(node.input) - seen
            seen.update(node.input)


def _only_moves(node: Any, probes: list[Any]) -> bool:
    if node.op_type in _LAYOUT:
        return True
    if node.op_type not in _CUTS or probes[1] is None:
        return False
    sizes = [values[node.input[0]].shape for values in probes]
    return all(sizes[0][axis] == sizes[1][axis] for axis in _cut_axes(node, probes[0]))


def _cut_axes(node: Any, values: Mapping[str, np.ndarray]) -> list[int]:
    settings = attributes(node)
    if node.op_type != "Slice":
        return [settings.get("axis", 0)]
    for role, name in zip(("starts", "ends", "axes", "steps"), node.input[1:], strict=False):
        if name:  # These were attributes before operator set 10.
            settings[role] = values[name].tolist()
    count = len(settings["starts"])
    axes, steps = settings.get("axes", range(count)), settings.get("steps", [1] * count)
    return [
        axis
        for axis, start, end, step in zip(
            axes, settings["starts"], settings["ends"], steps, strict=True
        )
        if (start, step) not in ((0, 1), (-1, -1)) or end * step < _TO_THE_END
    ]
