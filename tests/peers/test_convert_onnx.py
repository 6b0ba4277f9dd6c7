"""ONNX models in and out, against ONNX Runtime."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
import reference
import torch
from convert_checks import assert_same, case_for, despite, first_h, run, stacked_states
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from rnn_cases import assert_close, draw
from torch import nn

import jax_rnn
from jax_rnn import ElmanSpec, GRUSpec, LSTMSpec
from jax_rnn.convert import from_onnx, from_torch, to_onnx

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
node = helper.make_node


def in_silence(source):
    with warnings.catch_warnings(action="error", category=UserWarning):
        return from_onnx(source)


def execute(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def graph_of(nodes, inputs, outputs, constants):
    def declare(names):
        return [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names]

    tensors = [numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items()]
    return helper.make_graph(nodes, "graph", declare(inputs), declare(outputs), tensors)


def model_of(*graph):
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph_of(*graph), ir_version=8, opset_imports=opsets)


def weights(op, directions=1, width=3, suffix=""):
    rng, rows = np.random.default_rng(len(suffix)), 4 * GATES[op]
    shapes = {"W": (rows, width), "R": (rows, 4), "B": (2 * rows,), "P": (12,)}
    return {
        name + suffix: rng.normal(0, 0.5, (directions, *shape)).astype(np.float32)
        for name, shape in shapes.items()
    }


def one_node(op, peephole=False, **attributes):
    states = ["h", "c"] if op == "LSTM" else ["h"]
    inputs = ["X", "W", "R", "B", "", *states, *["P"] * peephole]
    outputs = ["Y", *(f"Y_{state}" for state in states)]
    constants = weights(op, 1 + (attributes.get("direction") == "bidirectional"))
    nodes = [node(op, inputs, outputs, "rnn", hidden_size=4, **attributes)]
    return model_of(nodes, ["X", *states], outputs, constants)


def assert_node_matches(model):
    spec, params = from_onnx(model)
    inputs, carry = case_for(spec)
    feeds = dict(zip("hc", stacked_states(carry), strict=False), X=inputs.swapaxes(0, 1))
    y, *states = execute(model, feeds)
    final, outputs = run(spec, params, inputs, carry)
    assert_close(
        [outputs, *stacked_states(final)], [y.transpose(2, 0, 1, 3).reshape(3, 5, -1), *states]
    )
    return spec, params


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    "op, attributes",
    [
        ("LSTM", {"peephole": True}),
        ("GRU", {"linear_before_reset": 1}),
        ("GRU", {}),
        ("RNN", {}),
    ],
)
def test_a_node(op, attributes, direction):
    converted = assert_node_matches(one_node(op, direction=direction, **attributes))
    assert_same(from_onnx(one_node(op, direction=direction, layout=1, **attributes)), converted)


@pytest.mark.parametrize(
    "opset, domain, dtype, scale_shape",
    [
        (10, "", np.uint8, ()),
        (13, "", np.int8, (16,)),
        (17, "", np.int8, (1,)),
        (17, "com.microsoft", np.int16, (16,)),
        (21, "", np.int8, (16,)),
    ],
)
def test_weights_and_states_that_are_quantized(opset, domain, dtype, scale_shape):
    """W is stored in integers. R and the state are rounded in the graph, as in training."""
    rng, constants = np.random.default_rng(0), weights("LSTM")
    constants["W8"] = rng.integers(0, 100, constants.pop("W").shape).astype(dtype)
    constants["scale"] = np.float32(rng.uniform(0.01, 0.02, scale_shape))
    constants["zero"] = np.asarray(rng.integers(40, 60, scale_shape), dtype)
    constants["step"], constants["middle"] = np.float32(0.1), dtype(50)
    nodes = [
        node("DequantizeLinear", ["W8", "scale", "zero"], ["W"], domain=domain),
        node("QuantizeLinear", ["R", "scale", "zero"], ["R8"], domain=domain),
        node("DequantizeLinear", ["R8", "scale", "zero"], ["rounded_R"], domain=domain),
        node("QuantizeLinear", ["h", "step", "middle"], ["h8"], domain=domain),
        node("DequantizeLinear", ["h8", "step", "middle"], ["rounded_h"], domain=domain),
        node("LSTM", ["X", "W", "rounded_R", "B", "", "rounded_h"], ["Y"], hidden_size=4),
    ]
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    graph = graph_of(nodes, ["X", "h"], ["Y"], constants)
    model = helper.make_model(graph, ir_version=10, opset_imports=opsets)
    spec, params = in_silence(model)
    inputs, _ = case_for(spec)
    (y,) = execute(model, {"X": inputs.swapaxes(0, 1), "h": np.zeros((1, 3, 4), np.float32)})
    assert_close(run(spec, params, inputs)[1], y[:, 0].swapaxes(0, 1))


def test_the_batch_major_layout():
    """ONNX Runtime does not run it, so the reference is ONNX's own evaluator."""
    nodes = [node("LSTM", ["X", "W", "R", "B"], ["Y"], hidden_size=4, layout=1)]
    model = model_of(nodes, ["X"], ["Y"], weights("LSTM"))
    spec, params = from_onnx(model)
    inputs, _ = case_for(spec)
    (y,) = ReferenceEvaluator(model).run(None, {"X": inputs})
    assert_close(run(spec, params, inputs)[1], y[:, :, 0])


@pytest.mark.parametrize(
    "names, alphas, betas",
    [
        (["HardSigmoid", "Softsign"], [0.2], [0.5]),
        (["HardSigmoid", "ScaledTanh"], [0.3, 1.5], [0.4, 0.7]),
        (["Sigmoid", "LeakyRelu"], [0.2], []),
        (["Sigmoid", "Affine"], [0.5], [0.1]),
        (["HardSigmoid", "Elu"], [1 / 6, 0.7], [0.5]),
        (["Sigmoid", "ThresholdedRelu"], [0.3], []),
    ],
)
def test_activations_come_in_and_go_out(names, alphas, betas):
    constants = {"activation_alpha": alphas, **({"activation_beta": betas} if betas else {})}
    converted = assert_node_matches(one_node("GRU", activations=names, **constants))
    assert_same(from_onnx(to_onnx(*converted)), converted)


@pytest.mark.parametrize(
    "op, attributes, message",
    [
        ("LSTM", {"clip": 3.0}, "clip=3, which bounds the gates' inputs"),
        ("LSTM", {"input_forget": 1}, "input_forget"),
        ("LSTM", {"activations": ["Sigmoid", "Tanh", "Relu"]}, "one activation_fn"),
        ("RNN", {"activations": ["Tanh", "Relu"], "direction": "bidirectional"}, "each of its 2"),
        ("RNN", {"activations": ["Sigmoid"]}, "only tanh or relu"),
        ("GRU", {"activations": ["Sigmoid", "Sine"]}, "Sine"),
        ("GRU", {"direction": "sideways"}, "sideways"),
    ],
)
def test_what_a_spec_cannot_express_is_refused(op, attributes, message):
    with pytest.raises(ValueError, match=f"'rnn' .*{message}"):
        from_onnx(one_node(op, **attributes))


def tiny(op, w, b=None, **attributes):
    rows = GATES[op]
    constants = {"W": np.float32(w).reshape(1, rows, 1), "R": np.zeros((1, rows, 1), np.float32)}
    constants["B"] = np.float32([b or [0] * 2 * rows])
    nodes = [node(op, ["X", "W", "R", "B"], ["Y"], hidden_size=1, **attributes)]
    return from_onnx(model_of(nodes, ["X"], ["Y"], constants))


@pytest.mark.parametrize(
    "attributes, h",
    [({"linear_before_reset": 1}, 0.23106), ({"linear_before_reset": 0}, 0.38080), ({}, 0.38080)],
)
def test_where_the_reset_gate_acts(attributes, h):
    converted = tiny("GRU", [0] * 3, [0, 0, 0, 0, 0, 1], **attributes)
    assert first_h(converted) == pytest.approx(h, abs=1e-5)


def test_gate_order():
    assert first_h(tiny("LSTM", [1, 2, 3, 4]), x=1, c=1) == pytest.approx(0.82202, abs=1e-5)


def test_reversed_outputs_stay_in_order():
    nodes = [node("RNN", ["X", "W", "W"], ["Y"], direction="reverse", activations=["Relu"])]
    converted = from_onnx(model_of(nodes, ["X"], ["Y"], {"W": np.ones((1, 1, 1), np.float32)}))
    assert run(*converted, np.float32([[1], [2], [3]]))[1].ravel().tolist() == [6, 5, 3]


def two_layers(between, layouts=(0, 0), directions=2, upper_inputs=(), **constants):
    settings = {"hidden_size": 4, "direction": "bidirectional" if directions == 2 else "forward"}
    nodes = [
        node("GRU", ["X", "W", "R", "B"], ["Y", "H"], "a", layout=layouts[0], **settings),
        *between,
        node(
            "GRU",
            ["X2", "W2", "R2", "B2", *upper_inputs],
            ["Y2"],
            "b",
            layout=layouts[1],
            **settings,
        ),
    ]
    constants |= weights("GRU", directions) | weights("GRU", directions, 4 * directions, "2")
    return model_of(nodes, ["X"], ["Y2"], {"join": [0, 0, -1], "one": [1], **constants})


def transpose(source, result, *perm):
    return node("Transpose", [source], [result], perm=perm)


def join(source, result="X2"):
    return node("Reshape", [source, "join"], [result])


SQUEEZE = node("Squeeze", ["Y", "one"], ["X2"])


@pytest.mark.parametrize(
    "model",
    [
        two_layers([transpose("Y", "T", 0, 2, 1, 3), join("T")]),
        two_layers([join("Y")], layouts=(1, 1)),
        two_layers([join("Y", "J"), transpose("J", "X2", 1, 0, 2)], layouts=(1, 0)),
        two_layers([SQUEEZE], directions=1),
        two_layers(
            [node("Squeeze", ["Y", "one"], ["S"]), node("Dropout", ["S"], ["X2"])], directions=1
        ),
        two_layers(
            [
                node("Split", ["Y"], ["F", "K"], axis=1),
                node("Concat", ["F", "K"], ["C"], axis=3),
                node("Squeeze", ["C", "one"], ["X2"]),
            ]
        ),
    ],
)
def test_chained_nodes_are_one_stack(model):
    spec, params = in_silence(model)
    assert spec.num_layers == 2
    assert_close(params, [from_onnx(model, prefix=name)[1] for name in "ab"], tolerance=0)


@pytest.mark.parametrize(
    "model",
    [
        two_layers([transpose("Y", "T", 0, 2, 3, 1), join("T")]),  # Directions interleaved.
        two_layers([transpose("Y", "T", 2, 0, 1, 3), join("T")]),  # Batch taken for time.
        two_layers([join("Y")]),
        two_layers([transpose("Y", "T", 0, 2, 1, 3), node("Relu", ["T"], ["A"]), join("A")]),
        two_layers([SQUEEZE], directions=1, upper_inputs=["", "H"]),
        two_layers([node("Identity", ["X"], ["X2"])]),
    ],
)
def test_nodes_with_anything_else_between_are_listed(model):
    with pytest.raises(ValueError, match=r"2 RNNs(?s:.*)prefix='a'(?s:.*)prefix='b'"):
        from_onnx(model)


def test_weights_computed_from_constants_in_the_branches_of_an_if():
    stored = weights("GRU")
    plain = model_of([node("GRU", ["X", "W", "R", "B"], ["Y"])], ["X"], ["Y"], stored)
    nodes = [
        node("Constant", [], ["half"], value=numpy_helper.from_array(stored["W"] / 2)),
        node("Add", ["half", "half"], ["W"]),
        transpose("R_T", "R", 0, 2, 1),
        node("GRU", ["X", "W", "R", "B"], ["Y"]),
    ]

    def branching(other_bias):
        branches = [graph_of(nodes, [], ["Y"], {"B": bias}) for bias in (stored["B"], other_bias)]
        choice = node("If", ["flag"], ["Z"], "if", then_branch=branches[0], else_branch=branches[1])
        return model_of([choice], ["X", "flag"], ["Z"], {"R_T": stored["R"].swapaxes(1, 2)})

    assert_same(from_onnx(branching(stored["B"])), from_onnx(plain))
    with pytest.raises(ValueError, match=r"2 RNNs(?s:.*)if/then_branch"):
        from_onnx(branching(-stored["B"]))
    assert_same(from_onnx(branching(-stored["B"]), prefix="then_branch"), from_onnx(plain))


@pytest.mark.parametrize(
    "nodes, message",
    [
        ([], "depends on 'V', which is not a constant"),
        ([node("RandomNormal", [], ["V"], shape=[1, 12, 3])], "not a constant"),
        ([node("Neg", ["U"], ["V"]), node("Neg", ["V"], ["U"])], "computed from itself"),
        ([node("ConstantOfShape", ["huge"], ["V"])], "over the limit"),
        ([node("Identity", ["P"], ["V"])], "must have 3 axes"),
        ([node("Concat", ["W", "W"], ["V"], axis=0)], r"needs it to start \(1, 12\)"),
    ],
)
def test_weights_that_cannot_be_had_are_refused(nodes, message):
    nodes = [*nodes, node("GRU", ["X", "V", "R"], ["Y"])]
    with pytest.raises(ValueError, match=f"W.*{message}"):
        from_onnx(model_of(nodes, ["X"], ["Y"], {**weights("GRU"), "huge": [2**16] * 3}))


def test_a_learned_initial_state_is_refused():
    nodes = [
        node("Expand", ["h0", "size"], ["h"]),
        node("GRU", ["X", "W", "R", "", "", "h"], ["Y"]),
    ]
    model = model_of(nodes, ["X", "size"], ["Y"], {**weights("GRU"), "h0": np.ones(4, np.float32)})
    despite("nonzero initial_h.*`carry`", from_onnx, model)


def test_files(tmp_path):
    model, path = one_node("LSTM"), tmp_path / "model.json"
    converted, whole = from_onnx(model), model.SerializeToString()
    path.write_bytes(whole)
    assert_same(from_onnx(path), converted)
    assert_same(from_onnx(whole), converted)
    for size in (2, len(whole) // 2, len(whole) - 6, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"model.json.*truncated"):
            from_onnx(path)

    path = tmp_path / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    assert_same(from_onnx(path), converted)
    with pytest.raises(ValueError, match="external data"):
        from_onnx(onnx.load(path, load_external_data=False))
    (tmp_path / "weights").write_bytes(b"short")
    with pytest.raises(ValueError, match="truncated"):
        from_onnx(path)
    (tmp_path / "weights").unlink()
    with pytest.raises(ValueError, match=r"cannot be read: its external data.*weights"):
        from_onnx(path)


class Tagger(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.embed, self.rnn = nn.Linear(2, 3), rnn

    def forward(self, x):
        result = self.rnn(self.embed(x))
        return result[0] if isinstance(result, tuple) else result


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(3, 4, 3, bidirectional=True, batch_first=True, dropout=0.5),
        lambda: nn.GRU(3, 48, 2),
        lambda: nn.GRU(3, 4, 2, bias=False, bidirectional=True),
    ],
)
def test_both_of_torchs_exporters(make, dynamo, dynamic, tmp_path):
    model, path = Tagger(make()).eval(), tmp_path / "model.onnx"
    sizes = {}
    if dynamic and dynamo:
        sizes["dynamic_shapes"] = [{0 if model.rnn.batch_first else 1: "batch"}]
    elif dynamic:
        sizes.update(input_names=["x"], dynamic_axes={"x": [0, 1]}, do_constant_folding=False)
    torch.onnx.export(model, (torch.ones(2, 5, 2),), path, dynamo=dynamo, verbose=False, **sizes)
    assert_same(in_silence(path), from_torch(model, dropout=0.0))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("make", [nn.LSTMCell, nn.GRUCell])
def test_torchs_cells_which_are_exported_as_products(make, dynamo, tmp_path):
    class Stepper(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = make(3, 4)

        def forward(self, x, h):
            return self.cell(x, (h, h) if make is nn.LSTMCell else h)

    model, path = Stepper().eval(), tmp_path / "model.onnx"
    model.cell.bias_hh.data.copy_(model.cell.bias_ih)  # The exporters store equal arrays once.
    torch.onnx.export(model, (torch.ones(2, 3), torch.ones(2, 4)), path, dynamo=dynamo)
    assert_same(in_silence(path), from_torch(model))


@pytest.mark.filterwarnings("ignore")
def test_torchs_plain_rnn_needs_the_older_exporter(tmp_path):
    model, path = Tagger(nn.RNN(3, 4, 2, nonlinearity="relu")).eval(), tmp_path / "model.onnx"
    torch.onnx.export(model, (torch.ones(2, 5, 2),), path, dynamo=False)
    assert_same(in_silence(path), from_torch(model))
    with pytest.raises(ValueError, match="dynamo=False"):
        from_onnx(torch.onnx.export(model, (torch.ones(2, 5, 2),), dynamo=True))


SPECS = [
    LSTMSpec(3, 4, 2, bidirectional=True, peephole=True, forget_bias=1.0),
    LSTMSpec(3, 4, bias=False, gate_fn=jax.nn.soft_sign, activation_fn=jax.nn.relu),
    GRUSpec(3, 4, 3, reverse=True),
    GRUSpec(3, 4, bidirectional=True, reset_after=False, gate_fn=jax.nn.hard_sigmoid),
    ElmanSpec(3, 4, 2, bidirectional=True, nonlinearity="relu"),
    ElmanSpec(3, 4, reverse=True),
]


@pytest.mark.parametrize("carry", [False, True])
@pytest.mark.parametrize("lengths", [False, True])
@pytest.mark.parametrize("spec", SPECS)
def test_exported_models_run(spec, lengths, carry):
    params = draw(spec).params
    model = to_onnx(spec, params, seq_lengths=lengths, carry=carry)
    onnx.checker.check_model(model, full_check=True)
    for batch, time in [(3, 5), (1, 2)]:
        case = draw(spec, batch, time, ["seq_lengths"] * lengths)
        given = case.carry if carry else None
        expected = reference.rnn(spec, params, case.inputs, given, **case.steps)
        values = [case.inputs, *case.steps.values(), *stacked_states(case.carry)[: 2 * carry]]
        names = [value.name for value in model.graph.input]
        finals = stacked_states(expected.carry)[: 2 * carry]
        assert_close(
            execute(model, dict(zip(names, values, strict=True))), [expected.outputs, *finals]
        )
    back = in_silence(model)
    assert back[0].num_layers == spec.num_layers
    assert_close(
        reference.rnn(*back, case.inputs)[:2], reference.rnn(spec, params, case.inputs)[:2]
    )


@pytest.mark.parametrize("dtype, stored", [("float16", "float16"), ("bfloat16", "float32")])
def test_half_types_go_out(dtype, stored):
    case = draw(LSTMSpec(3, 4), dtype=dtype)
    model = to_onnx(case.spec, jax_rnn.to_flat(case.spec, case.params))
    (outputs,) = execute(model, {"inputs": case.inputs.astype(stored)})
    assert outputs.dtype == stored
    assert_close(outputs, reference.rnn(case.spec, case.params, case.inputs).outputs, 1e-3)


@pytest.mark.parametrize("option", [{"proj_size": 2}, {"cell_clip": 1.0}, {"gate_fn": jnp.sin}])
def test_what_onnx_cannot_express_is_refused(option):
    case = draw(LSTMSpec(3, 4, **option))
    with pytest.raises(ValueError, match=next(iter(option))):
        to_onnx(case.spec, case.params)
