"""ONNX's LSTM, GRU and RNN nodes."""

import collections
import contextlib
import functools
import itertools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jax_rnn._base.optional import require
from jax_rnn._params import CellParams, Params
from jax_rnn.convert._activations import as_nonlinearity
from jax_rnn.convert._core.arrays import reorder_gates
from jax_rnn.convert._core.choose import Contents, SourceRNN, convert
from jax_rnn.convert._core.doubts import inherits
from jax_rnn.convert._core.files import Refusal, is_path, read_file, reading
from jax_rnn.convert._core.stack import Cell, StockSpec, both_directions, make_cell
from jax_rnn.convert._core.types import FilePath, OnnxModel, OnnxProgram, Prefix, SpecOption
from jax_rnn.convert._onnx.activations import read_activations
from jax_rnn.convert._onnx.graph import (
    QUANTIZED,
    RECURRENT,
    Graph,
    attributes,
    inputs_of,
    is_recurrent,
)
from jax_rnn.convert._onnx.links import link
from jax_rnn.convert._onnx.quantized import dequantized, saturation_doubts
from jax_rnn.convert._onnx.states import length_doubts, state_doubts
from jax_rnn.convert._onnx.torch_cells import find_torch_cells

# Where ONNX keeps each of our gates: i, o, f, c and z, r, h. Its peepholes run i, o, f.
GATE_ORDERS = {4: (0, 2, 3, 1), 3: (1, 0, 2), 1: (0,)}
PEEPHOLE_ORDER = (0, 2, 1)


def from_onnx(
    source: OnnxModel | OnnxProgram | bytes | FilePath,
    *,
    prefix: Prefix = None,
    strict: bool = True,
    **spec_options: SpecOption,
) -> tuple[StockSpec, Params]:
    """Converts the LSTM, GRU and RNN nodes of an ONNX model, in its graph or in subgraphs.

    Nodes that feed one another with only a change of layout between them give one stack. Weights
    may be constants or computed from constants, as by `DequantizeLinear`. An `LSTMCell` or
    `GRUCell` that PyTorch exported as `Gemm` nodes is found by its weights' names, and its
    equations are checked. ONNX Runtime's `DynamicQuantizeLSTM` gives float32 weights, and runs
    without rounding its inputs to 8 bits.

    Args:
        source: An `onnx.ModelProto`, its bytes, or the path of an `.onnx` file.
        prefix: Chooses among several RNNs by node name. A list of names stacks them.
        strict: Whether to refuse a model that makes its own initial state, which `rnn` takes as an
            argument. If False, that is a warning.
        **spec_options: Further options of the spec, such as `dropout`.

    Returns:
        `(spec, params)`, for `jax_rnn.rnn`.

    Raises:
        ValueError: If the source holds no RNN or several, is incomplete or damaged, or has `clip`,
            `input_forget` or activations that a spec cannot express.

    Warns:
        UserWarning: If the model fixes its lengths, has operations in a stack that are not known to
            be idle, or has quantized weights on which ONNX Runtime can saturate.
    """
    return convert(contents(source), prefix, strict, spec_options)


def is_model(source: object) -> bool:
    return inherits(source, "Message", "google") or hasattr(type(source), "model_proto")


def contents(source: Any) -> Contents:
    """The RNNs in whatever `from_onnx` takes."""
    graphs = list(_load(source).walk())
    rnns = [*_find_nodes(graphs), *find_torch_cells(graphs)]
    sought = (
        "LSTM, GRU or RNN node. An RNN that was exported as a Loop or unrolled has to be converted "
        "from its own framework; PyTorch's nn.RNN keeps its node with dynamo=False"
    )
    return Contents(rnns, sought)


def _load(source: Any) -> Graph:
    onnx = require("onnx", "onnx")
    needed = "an onnx.ModelProto, its bytes or an .onnx file"
    model = getattr(source, "model_proto", source)  # As torch.onnx.export returns it.
    if is_path(source):
        model = read_file(source, {"onnx": functools.partial(_read_file, onnx)}, needed)
    elif isinstance(source, bytes):
        with reading("source"):
            model = onnx.load_model_from_string(source)
    elif not isinstance(model, onnx.ModelProto):
        raise TypeError(f"`source` must be {needed}, but got {type(source).__name__}.")
    with reading(source if is_path(source) else "source"):
        if not model.opset_import:  # It is written after the graph.
            raise ValueError("it names no operator set")
        if model.functions:
            model = require("onnx.inliner", "onnx").inline_local_functions(model)
    # Shapes only serve to link nodes. Inference fails on some valid models, as over 2 GiB.
    with contextlib.suppress(Exception):
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    opsets = {
        re.sub(r"^ai\.onnx$", "", entry.domain): entry.version for entry in model.opset_import
    }
    return Graph(model.graph, opsets)


def _read_file(onnx: Any, path: Path) -> Any:
    with reading(path):
        try:
            return onnx.load(path, format="protobuf")
        except onnx.checker.ValidationError as error:
            raise Refusal(f"its external data cannot be opened ({error})") from error


def _find_nodes(graphs: list[tuple[str, Graph]]) -> list[SourceRNN]:
    nodes = [(p, g, node) for p, g in graphs for node in g.proto.node if is_recurrent(node)]
    counts = collections.Counter(node.name for _, _, node in nodes)
    by_graph: dict[str, list[SourceRNN]] = {}
    giving: dict[tuple[str, str], tuple[Any, SourceRNN]] = {}
    for index, (path, graph, node) in enumerate(nodes):
        name = node.name
        if not name or counts[name] > 1:
            name = f"{path}{name or node.op_type}_{index}"
        entry = SourceRNN(
            name, functools.partial(_read_node, name, graph, node), input_is_recorded=True
        )
        origins = graph.origins(inputs_of(node)["X"])
        if len(origins) == 1 and (below := giving.get((path, origins.pop()))):
            _stack_on(graph, *below, node, entry)
        giving[path, "".join(node.output[:1])] = node, entry
        by_graph.setdefault(path, []).append(entry)
    # Exporters write an RNN once in each branch of an If, as for calls with and without a state.
    for earlier, later in itertools.combinations(by_graph.values(), 2):
        if _same_cells(earlier, later):
            for entry in later:
                entry.by_name_only = True
    return [entry for entries in by_graph.values() for entry in entries]


def _same_cells(first: list[SourceRNN], second: list[SourceRNN]) -> bool:
    try:
        cells = [[cell for entry in side for cell in entry.cells] for side in (first, second)]
    except ValueError:
        return False
    return len(cells[0]) == len(cells[1]) and all(
        cell.options == other.options and all(map(np.array_equal, cell.params, other.params))
        for cell, other in zip(*cells, strict=True)
    )


def _stack_on(graph: Graph, below: Any, lower: SourceRNN, above: Any, upper: SourceRNN) -> None:
    try:
        shape = len(lower.cells), lower.cells[0].hidden_size
    except ValueError:
        return  # The listing gives the reason.
    linked, upper.link_doubt = link(graph, below, above, shape)
    upper.follows = lower if linked else None


def _read_node(name: str, graph: Graph, node: Any) -> list[Cell]:
    gates, settings, inputs = RECURRENT[node.op_type], attributes(node), inputs_of(node)
    direction = settings.get("direction", b"forward").decode(errors="replace")
    if direction not in ("forward", "reverse", "bidirectional"):
        raise ValueError(f"{name!r} has the direction {direction!r}, which ONNX lacks.")
    directions = 2 if direction == "bidirectional" else 1
    options = {"reverse": direction == "reverse", **_options(name, gates, directions, settings)}
    arrays = {
        role: dequantized(name, graph, inputs, role)
        if node.op_type == QUANTIZED and ndim == 3
        else graph.weights(name, role, inputs[role], ndim)
        for role, ndim in {"W": 3, "R": 3, "B": 2, "P": 2}.items()
        if inputs[role] or role in ("W", "R")
    }
    hidden: Any = settings.get("hidden_size", arrays["R"].shape[2])
    for role, size in {"W": gates, "R": gates, "B": 2 * gates, "P": 3}.items():
        if role in arrays and arrays[role].shape[:2] != (directions, size * hidden):
            raise ValueError(
                f"The input {role} of {name!r} has shape {arrays[role].shape}, but a {direction} "
                f"{node.op_type} of {hidden} units needs it to start {(directions, size * hidden)}."
            )
    cells = []
    for side in range(directions):
        params = CellParams(arrays["W"][side], arrays["R"][side])
        if "B" in arrays:
            b_ih, b_hh = arrays["B"][side].reshape(2, -1)
            params = params._replace(b_ih=b_ih, b_hh=b_hh)
        if "P" in arrays:
            peephole = reorder_gates(arrays["P"][side].reshape(3, -1), PEEPHOLE_ORDER)
            params = params._replace(peephole=peephole)
        cells.append(make_cell(name, gates, params, GATE_ORDERS[gates], **options))
    cells = both_directions(*cells) if directions == 2 else cells
    states = {role: inputs[role] for role in ("initial_h", "initial_c")}
    first = cells[0].doubted(state_doubts(name, graph, inputs["X"], states))
    if node.op_type == QUANTIZED:
        first = first.doubted(saturation_doubts(name, graph, inputs))
    return [first.doubted(length_doubts(name, graph, inputs["sequence_lens"])), *cells[1:]]


def _options(name: str, gates: int, directions: int, settings: Mapping[str, Any]) -> dict[str, Any]:
    if "clip" in settings:
        raise ValueError(
            f"{name!r} has clip={settings['clip']:g}, which bounds the gates' inputs. A spec "
            "cannot express that: its cell_clip bounds the cell state."
        )
    if settings.get("input_forget"):
        raise ValueError(f"{name!r} has input_forget=1, and a spec cannot couple those gates.")
    count = max(gates - 1, 1)
    defaults = [jax.nn.sigmoid, jax.nn.tanh, jax.nn.tanh][:count] if gates > 1 else [jax.nn.tanh]
    functions = read_activations(name, settings)[: count * directions] or defaults * directions
    if functions != functions[:count] * directions or len(functions) != count * directions:
        raise ValueError(
            f"{name!r} has the activations {settings['activations']}, but a spec needs the same "
            f"{count} in each of its {directions} directions."
        )
    if gates == 1:
        return {"nonlinearity": as_nonlinearity(name, functions[0])}
    if functions[1] != functions[count - 1]:
        raise ValueError(
            f"{name!r} has the activations {settings['activations']}, but a spec has one "
            "activation_fn for the candidate and the output."
        )
    options: dict[str, Any] = {"gate_fn": functions[0], "activation_fn": functions[1]}
    if gates == 3:
        options["reset_after"] = bool(settings.get("linear_before_reset", 0))
    return options
