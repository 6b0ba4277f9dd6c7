"""ONNX graphs that compute more than their recurrent nodes, and some that only seem to."""

import io
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from convert_checks import assert_same, despite, run
from onnxruntime.quantization import QuantType, quantize_dynamic
from rnn_cases import assert_close
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from jax_rnn.convert import from_onnx, from_torch, load_all

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X = np.random.default_rng(0).standard_normal((3, 5, 3), np.float32)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def exported(forward, *others, x=X, **parts):
    """`forward(model, x, *others)` as a graph for any batch size and length."""
    model, file = type("Model", (nn.Module,), {"forward": forward})(), io.BytesIO()
    for name, part in parts.items():
        setattr(model, name, part)
    names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch", 1: "time"}}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model.eval(), (torch.from_numpy(x), *others), file, dynamo=False, **names)
    return file.getvalue()


def two_layers(between, nonlinearity="tanh"):
    a, b = (nn.RNN(n, 4, nonlinearity=nonlinearity, batch_first=True) for n in (3, 4))
    return exported(lambda m, x: m.b(between(m.a(x)[0]))[0], a=a, b=b)


@pytest.mark.parametrize("between", [lambda y: y.clamp(max=5.0), lambda y: y.clamp(-500.0, 500.0)])
def test_a_clamp_between_unbounded_layers_parts_them(between):
    model = two_layers(between, "relu")
    with pytest.raises(ValueError, match="2 RNNs"):
        from_onnx(model)
    lower, upper = load_all(model)
    with pytest.warns(UserWarning, match="not found to read the outputs of .* unchanged"):
        from_onnx(model, prefix=[lower, upper])


@pytest.mark.parametrize(
    "between, op_type",
    [
        (lambda y: y.clamp(max=5.0), "Clip"),
        (lambda y: y[:, :100], "Slice"),
        (lambda y: y[:, -100:], "Slice"),
        (lambda y: y[:64], "Slice"),
    ],
)
def test_what_a_trial_does_not_show_to_be_idle_is_named(between, op_type):
    model = two_layers(between)
    with pytest.warns(UserWarning, match=f"the graph has {op_type}, which the stack leaves out"):
        assert from_onnx(model)[0].num_layers == 2
    assert from_onnx(model, prefix="b")[0].num_layers == 1


@pytest.mark.parametrize(
    "between",
    [lambda y: torch.cat([y[..., :1], y[..., 1:]], -1), lambda y: y.flip(1).flip(1), lambda y: y],
)
def test_cuts_that_hold_for_every_size_convert_in_silence(between):
    model = two_layers(between)
    ((name, converted),) = load_all(model).items()
    assert converted[0].num_layers == 2
    assert_same(from_onnx(model, prefix=name), converted)


def starting_from(start, *others):
    def forward(m, x, *others):
        return m.rnn(x, start(m, x, *others))[0]

    parts = {"rnn": nn.GRU(3, 4, 2, batch_first=True), "h": nn.Parameter(torch.randn(2, 1, 4))}
    return exported(forward, *others, **parts)


@pytest.mark.parametrize(
    "start",
    [
        lambda m, x: torch.full((2, x.shape[0], 4), 0.5),
        lambda m, x: torch.zeros(2, x.shape[0], 4) + 0.5,
        lambda m, x: torch.ones(2, x.shape[0], 4) * m.h,
        lambda m, x: m.h.repeat(1, x.shape[0], 1).tanh(),
        lambda m, x: torch.cat([x.new_zeros(1, x.shape[0], 4), x.new_ones(1, x.shape[0], 4)]),
        lambda m, x: torch.randn(2, x.shape[0], 4),
        lambda m, x: x.mean((1, 2))[None, :, None].repeat(2, 1, 4),
        lambda m, x: x[None, :, 0, :1].repeat(2, 1, 4),
    ],
)
def test_a_start_that_is_not_zeros_is_refused(start):
    despite("initial_h.*`carry`", from_onnx, starting_from(start))


def test_a_start_that_is_zeros_or_the_callers_converts_in_silence():
    for model in [
        starting_from(lambda m, x: x.new_zeros(2, x.shape[0], 4)),
        starting_from(lambda m, x: torch.zeros(2, x.shape[0], 4) * m.h),
        starting_from(lambda m, x: torch.zeros(2, x.shape[0], 4).tanh()),
        starting_from(lambda m, x, h: h.transpose(0, 1), torch.ones(3, 2, 4)),
    ]:
        assert from_onnx(model)[0].num_layers == 2


def test_a_packed_export_is_one_stack():
    def forward(m, x):
        lengths = (x[..., 0] != 0).sum(1)
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(m.rnn(packed)[0], batch_first=True)[0]

    rnn = nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True)
    assert_same(from_onnx(exported(forward, rnn=rnn)), from_torch(rnn))


def unrolled(cell, *, product=lambda a: a, gate=torch.sigmoid, keep=lambda new, old: new):
    """Two steps of an LSTM, written out over `cell`'s weights."""

    def forward(m, x):
        h = c = x.new_zeros(x.shape[0], 4)
        for t in range(2):
            from_x = functional.linear(x[:, t], cell.weight_ih, cell.bias_ih)
            from_h = functional.linear(h, cell.weight_hh, cell.bias_hh)
            i, f, g, o = (product(from_x) + product(from_h)).chunk(4, 1)
            new_c = gate(f) * c + gate(i) * g.tanh()
            h, c = gate(o) * new_c.tanh(), keep(new_c, c)
        return h

    return exported(forward, cell=cell)


def test_a_cell_that_only_shares_torchs_names():
    cell = nn.LSTMCell(3, 4)
    assert_same(from_onnx(unrolled(cell)), from_torch(cell))
    with pytest.raises(ValueError, match=r"'cell' has PyTorch's names.*LayerNormalization"):
        from_onnx(unrolled(cell, product=lambda a: functional.layer_norm(a, (16,))))
    for change in [
        {"gate": functional.hardsigmoid},
        {"product": lambda a: a.clamp(-50, 50)},
        {"product": lambda a: 2 * a},
        {"keep": lambda new, old: 0.9 * new + 0.1 * old},
    ]:
        with pytest.warns(UserWarning, match="not found to be the stock cell's equations"):
            from_onnx(unrolled(cell, **change))


def test_an_exported_cell_shows_its_start():
    model = exported(lambda m, x: m.cell(x[:, 0], x.new_ones(x.shape[0], 4)), cell=nn.GRUCell(3, 4))
    despite("nonzero initial_h", from_onnx, model)


def quantized(rnn, folder, **options):
    model = onnx.load_from_string(exported(lambda m, x: m.rnn(x)[0], rnn=rnn))
    with warnings.catch_warnings(action="ignore"):
        quantize_dynamic(model, folder / "small.onnx", **options)
    assert "DynamicQuantizeLSTM" in {n.op_type for n in onnx.load(folder / "small.onnx").graph.node}
    return folder / "small.onnx"


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("weight_type", [QuantType.QInt8, QuantType.QUInt8])
def test_a_quantized_stack_agrees_with_onnx_runtime(per_channel, weight_type, tmp_path):
    rnn = nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True)
    options = {"per_channel": per_channel, "weight_type": weight_type, "reduce_range": True}
    path = quantized(rnn, tmp_path, **options)
    (expected,) = onnxruntime.InferenceSession(path).run(None, {"x": X})
    np.testing.assert_allclose(run(*from_onnx(path), X)[1], expected, atol=5e-3)


def test_weights_of_8_bits_are_said_to_saturate_in_onnx_runtime(tmp_path):
    rnn = nn.LSTM(3, 4, batch_first=True)
    with pytest.warns(UserWarning, match="quantized without `reduce_range`"):
        _, params = from_onnx(quantized(rnn, tmp_path))
    half_a_step = 0.5 / 127 / 2  # PyTorch draws these weights from [-0.5, 0.5].
    assert_close(params, from_torch(rnn)[1], tolerance=half_a_step)
