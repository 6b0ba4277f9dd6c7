"""Our stacks as ONNX models."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jax_rnn._base.optional import require
from jax_rnn._checks.scalars import as_flag
from jax_rnn._params import CellParams, Params
from jax_rnn._spec import ElmanSpec, GRUSpec, LSTMSpec
from jax_rnn.convert._activations import BY_NAME, as_option
from jax_rnn.convert._core.arrays import reorder_gates
from jax_rnn.convert._core.export import check_exportable, exported_cells
from jax_rnn.convert._core.stack import FUNCTIONS, StockSpec
from jax_rnn.convert._onnx.activations import write_activations
from jax_rnn.convert._onnx.read import GATE_ORDERS, PEEPHOLE_ORDER

if TYPE_CHECKING:
    import onnx

# Old enough for the runtimes that are in use.
_OPSET, _IR_VERSION = 17, 8
_OP_TYPES = {4: "LSTM", 3: "GRU", 1: "RNN"}


def to_onnx(
    spec: StockSpec, params: Params | jax.Array, *, seq_lengths: bool = False, carry: bool = False
) -> "onnx.ModelProto":
    """An ONNX model with one LSTM, GRU or RNN node a layer, for any batch size and length.

    Its first input is `inputs`, `[batch, time, input_size]`, and its first output is `outputs`,
    `[batch, time, output_size]`. It computes what `jax_rnn.rnn` does without dropout.

    Args:
        spec: The stack. Its `forget_bias` is added to the input biases.
        params: Its parameters, as a tuple or a flat vector. The model is float16 if they all are,
            and otherwise float32; bfloat16 is widened.
        seq_lengths: Whether to add the int32 input `seq_lengths`, `[batch]`.
        carry: Whether to add the input `initial_h` and the output `final_h`, and for an LSTM then
            `initial_c` and `final_c`. Each is `[num_cells, batch, hidden_size]`.

    Returns:
        An `onnx.ModelProto`, for `onnx.save`.

    Raises:
        TypeError: If the spec is not an `LSTMSpec`, `GRUSpec` or `ElmanSpec`.
        ValueError: For an option or a function that ONNX's nodes lack, or float64.
    """
    check_exportable(spec, "an ONNX node", ["reverse", "peephole", "reset_after", *FUNCTIONS])
    seq_lengths, carry = as_flag("seq_lengths", seq_lengths), as_flag("carry", carry)
    cells = exported_cells(spec, params)
    dtype = np.result_type(*jax.tree.leaves(cells))
    if dtype == np.float64:
        raise ValueError(
            "`params` is float64, in which ONNX Runtime runs no recurrent node. Cast it to float32."
        )
    graph = _Builder(dtype)
    states = ("h", "c")[: 2 if isinstance(spec, LSTMSpec) else 1] if carry else ()
    x = graph.node("Transpose", "inputs", perm=[1, 0, 2])
    finals = []
    for layer in range(spec.num_layers):
        span = [layer * spec.num_directions, (layer + 1) * spec.num_directions]
        weights = _weights(spec, cells[slice(*span)])
        named = {role: graph.constant(a.astype(dtype), f"{role}_{layer}") for role, a in weights}
        bounds = [graph.constant([index]) for index in span] if carry else []
        initial = [graph.node("Slice", f"initial_{state}", *bounds) for state in states]
        inputs = [x, named["W"], named["R"], named.get("B", "")]
        inputs += [
            "seq_lengths" if seq_lengths else "",
            *[*initial, "", ""][:2],
            named.get("P", ""),
        ]
        y, *final = graph.recurrent(spec, f"layer_{layer}", inputs, len(states))
        finals.append(final)
        y = graph.node("Transpose", y, perm=[0, 2, 1, 3])
        x = graph.node("Reshape", y, graph.constant([0, 0, spec.output_size]))
    graph.node("Transpose", x, perm=[1, 0, 2], output="outputs")
    for state, parts in zip(states, zip(*finals, strict=True), strict=True):
        _finish_state(graph, state, parts, seq_lengths)
    return graph.model(spec, states, seq_lengths)


def _weights(spec: StockSpec, cells: list[CellParams]) -> list[tuple[str, np.ndarray]]:
    order = np.argsort(GATE_ORDERS[spec.num_gates]).tolist()

    def stacked(field: str) -> np.ndarray:
        return np.stack([reorder_gates(getattr(cell, field), order) for cell in cells])

    weights = [("W", stacked("w_ih")), ("R", stacked("w_hh"))]
    if spec.bias:
        weights.append(("B", np.concatenate([stacked("b_ih"), stacked("b_hh")], axis=1)))
    if cells[0].peephole is not None:
        peepholes = [reorder_gates(cell.peephole, PEEPHOLE_ORDER).ravel() for cell in cells]
        weights.append(("P", np.stack(peepholes)))
    return weights


def _finish_state(graph: "_Builder", state: str, parts: Any, seq_lengths: bool) -> None:
    final = graph.node("Concat", *parts, axis=0, output=None if seq_lengths else f"final_{state}")
    if seq_lengths:  # ONNX Runtime zeroes the state of an empty row, which has to pass through.
        empty = graph.node("Equal", "seq_lengths", graph.constant(np.int32(0)))
        empty = graph.node("Unsqueeze", empty, graph.constant([1]))
        graph.node("Where", empty, f"initial_{state}", final, output=f"final_{state}")


def _attributes(spec: StockSpec) -> dict[str, Any]:
    direction = "bidirectional" if spec.bidirectional else "reverse" if spec.reverse else "forward"
    attributes: dict[str, Any] = {"hidden_size": spec.hidden_size, "direction": direction}
    if isinstance(spec, ElmanSpec):
        functions = [BY_NAME[spec.nonlinearity]]
    else:
        gate_fn = as_option("gate_fn", spec.gate_fn) or BY_NAME["sigmoid"]
        activation_fn = as_option("activation_fn", spec.activation_fn) or BY_NAME["tanh"]
        functions = [gate_fn] + [activation_fn] * (spec.num_gates - 2)
    if isinstance(spec, GRUSpec):
        attributes["linear_before_reset"] = int(spec.reset_after)
    return {**attributes, **write_activations(functions * spec.num_directions)}


class _Builder:
    """Collects nodes and constants, and names their values."""

    def __init__(self, dtype: np.dtype) -> None:
        self.onnx = require("onnx", "onnx")
        self.dtype = dtype
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def constant(self, value: Any, name: str | None = None) -> str:
        name = name or f"constant_{len(self.constants)}"
        self.constants.append(self.onnx.numpy_helper.from_array(np.asarray(value), name))
        return name

    def node(self, op_type: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        output = output or f"{op_type.lower()}_{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(op_type, inputs, [output], **attributes))
        return output

    def recurrent(
        self, spec: StockSpec, name: str, inputs: list[str], num_states: int
    ) -> list[str]:
        while not inputs[-1]:
            inputs = inputs[:-1]
        outputs = [f"{name}_{role}" for role in "yhc"[: 1 + num_states]]
        op_type = _OP_TYPES[spec.num_gates]
        node = self.onnx.helper.make_node(op_type, inputs, outputs, name, **_attributes(spec))
        self.nodes.append(node)
        return outputs

    def model(self, spec: StockSpec, states: tuple[str, ...], seq_lengths: bool) -> Any:
        helper = self.onnx.helper

        def declare(name: str, shape: list[Any], dtype: Any = self.dtype) -> Any:
            element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            return helper.make_tensor_value_info(name, element, shape)

        inputs = [declare("inputs", ["batch", "time", spec.input_size])]
        outputs = [declare("outputs", ["batch", "time", spec.output_size])]
        if seq_lengths:
            inputs.append(declare("seq_lengths", ["batch"], np.int32))
        for state in states:
            inputs.append(declare(f"initial_{state}", [spec.num_cells, "batch", spec.hidden_size]))
            outputs.append(declare(f"final_{state}", [spec.num_cells, "batch", spec.hidden_size]))
        return helper.make_model(
            helper.make_graph(self.nodes, "jax_rnn", inputs, outputs, self.constants),
            producer_name="jax_rnn",
            ir_version=_IR_VERSION,
            opset_imports=[helper.make_opsetid("", _OPSET)],
        )
