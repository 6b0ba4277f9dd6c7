"""A case as bare nodes in ONNX Runtime's own layout, with constant weights that it prepacks."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import quantize_dynamic

from benchmarks.cases import Case
from benchmarks.timing import Run


def _model(case: Case, params: Any) -> bytes:
    order = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2], "Elman": [0]}[case.cell]
    directions = case.spec.num_directions
    options: dict[str, Any] = {"linear_before_reset": 1} if case.cell == "GRU" else {}
    options.update(hidden_size=case.hidden_size)
    options.update(direction="bidirectional" if case.bidirectional else "forward")
    nodes, constants = [], {"shape": np.array([case.steps, case.batch, -1])}
    for layer in range(case.layers):
        cells = params[layer * directions : (layer + 1) * directions]
        w, r, b_w, b_r = (
            np.stack(
                [
                    np.concatenate(
                        [np.split(np.asarray(cell[field]), len(order))[i] for i in order]
                    )
                    for cell in cells
                ]
            )
            for field in range(4)
        )
        weights = {f"w{layer}": w, f"r{layer}": r, f"b{layer}": np.concatenate([b_w, b_r], axis=1)}
        constants.update(weights)
        y, kind = f"y{layer}", case.cell.replace("Elman", "RNN")
        nodes.append(helper.make_node(kind, [f"x{layer}", *weights], [y], **options))
        if case.bidirectional:
            nodes.append(helper.make_node("Transpose", [y], [y + "t"], perm=[0, 2, 1, 3]))
            y += "t"
        nodes.append(helper.make_node("Reshape", [y, "shape"], [f"x{layer + 1}"]))

    def sequences(layer: int, width: int) -> Any:
        shape = [case.steps, case.batch, width]
        return [helper.make_tensor_value_info(f"x{layer}", TensorProto.FLOAT, shape)]

    ends = sequences(0, case.input_size), sequences(case.layers, case.spec.output_size)
    tensors = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, case.name, *ends, tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return model.SerializeToString()


def _quantized(model: bytes) -> bytes:
    """It has an int8 form of the LSTM only, so other cells stay as they are."""
    with tempfile.TemporaryDirectory() as folder:
        given, made = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        given.write_bytes(model)
        quantize_dynamic(given, made)
        return made.read_bytes()


def runner(
    case: Case, params: Any, inputs: np.ndarray, *, threads: int, quantized: bool = False
) -> Run:
    """Runs time-major `inputs`, and returns the outputs."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its threads spin during a run, but would otherwise go on into the next contestant's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    model = _quantized(_model(case, params)) if quantized else _model(case, params)
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return lambda: session.run(None, {"x0": inputs})[0]
