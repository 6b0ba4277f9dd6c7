"""The converters on mappings of arrays, which need no other framework."""

import jax
import numpy as np
import pytest
import reference
from convert_checks import assert_same, despite, first_h
from rnn_cases import assert_close, draw

from jax_rnn import ElmanSpec, GRUSpec, LSTMSpec, convert, to_flat
from jax_rnn.convert import from_haiku, from_keras, from_tf1, from_torch, to_torch

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
LSTM = LSTMSpec(3, 4, 2, bidirectional=True)


def state_dict(spec=LSTM, prefix="", seed=0):
    state = to_torch(spec, draw(spec, seed=seed).params)
    return {prefix + key: value for key, value in state.items()}


def normal(*shape):
    return np.random.default_rng(shape).normal(0, 0.5, shape).astype(np.float32)


def test_gate_orders():
    w, zeros = np.float32([[1, 2, 3, 4]]), np.zeros((1, 4), np.float32)
    joined = np.concatenate([w, zeros])
    for converted, h in [
        (from_torch({"weight_ih": w.T, "weight_hh": zeros.T}), 0.90630),
        (from_keras([w, zeros], gate_fn="sigmoid"), 0.90630),
        (from_tf1({"kernel": joined, "bias": zeros[0]}, forget_bias=1.0), 0.91694),
        (from_haiku({"lstm/linear": {"w": joined, "b": zeros[0]}}), 0.91694),
    ]:
        assert first_h(converted, x=1, c=1) == pytest.approx(h, abs=1e-5)


@pytest.mark.parametrize("bias, h", [([[0, 0, 0], [0, 0, 1]], 0.23106), ([0, 0, 1], 0.38080)])
def test_keras_biases_show_where_the_reset_gate_acts(bias, h):
    weights = [np.zeros((1, 3), np.float32)] * 2 + [np.float32(bias)]
    assert first_h(from_keras(weights, gate_fn=None)) == pytest.approx(h, abs=1e-5)


@pytest.mark.parametrize(
    "gate_fn, h",
    [(convert.keras2_hard_sigmoid, 0.34143), (jax.nn.hard_sigmoid, 0.31212), ("sigmoid", 0.36961)],
)
def test_keras_gate_functions(gate_fn, h):
    weights = [np.zeros((1, 4), np.float32)] * 2 + [np.ones(4, np.float32)]
    assert first_h(from_keras(weights, gate_fn=gate_fn)) == pytest.approx(h, abs=1e-5)


def test_default_functions_leave_the_kernels_usable():
    weights = [normal(3, 16), normal(4, 16)]
    converted = from_keras(weights, gate_fn=jax.nn.sigmoid, activation_fn="tanh")
    assert converted[0] == LSTMSpec(3, 4, bias=False)
    with pytest.raises(ValueError, match=r"keras2_hard_sigmoid.*jax\.nn\.hard_sigmoid"):
        from_keras(weights, gate_fn="hard_sigmoid")


@pytest.mark.parametrize(
    "spec", [LSTM, LSTMSpec(3, 4, 12, proj_size=1), GRUSpec(3, 4, bias=False), ElmanSpec(3, 4)]
)
def test_state_dicts_round_trip(spec):
    params = draw(spec).params
    options = {"nonlinearity": "tanh"} if isinstance(spec, ElmanSpec) else {}
    assert_same(from_torch(to_torch(spec, params), **options), (spec, params))


def test_a_flat_vector_goes_out():
    spec = GRUSpec(3, 4)
    assert_close(to_torch(spec, to_flat(spec, draw(spec).params)), state_dict(spec), tolerance=0)


@pytest.mark.parametrize("prefix", ["module.lstm.", "_orig_mod.lstm.", "a.0.rnn.", "lstm_", "a/"])
def test_any_prefix(prefix):
    expected = from_torch(state_dict())
    state = {**state_dict(prefix=prefix), "head.weight": normal(2, 8), "head.bias": normal(2)}
    checkpoint = {"epoch": 3, "note": "text", "state_dict": state, "history": [0.5, None]}
    checkpoint["itself"] = checkpoint
    for source in (state, checkpoint):
        assert_same(from_torch(source), expected)
        assert_same(from_torch(source, prefix=prefix), expected)


def test_several_are_listed_and_chosen():
    gru = GRUSpec(8, 2)
    state = {**state_dict(prefix="net.enc."), **state_dict(gru, "net.enc_2.")}
    with pytest.raises(ValueError, match="2 RNNs") as error:
        from_torch(state)
    assert "prefix='net.enc': bidirectional LSTM, 3 inputs, 4 units, 2 layers" in str(error.value)
    assert "prefix='net.enc_2': GRU, 8 inputs, 2 units, 1 layer" in str(error.value)
    assert [from_torch(state, prefix=p)[0] for p in ("net.enc", "enc", "enc_2.")] == [
        LSTM,
        LSTM,
        gru,
    ]
    for prefix, message in [
        ("net", "2 RNNs under 'net'"),
        ("dec", "'dec' names no RNN(?s:.*)net.enc_2"),
        (["enc", "enc_2"], "differ in kind"),
    ]:
        with pytest.raises(ValueError, match=message):
            from_torch(state, prefix=prefix)


def test_a_list_of_names_stacks_and_pairs():
    state = state_dict()
    names = ["_l0", "_l0_reverse", "_l1", "_l1_reverse"]
    cells = {n: {k.removesuffix(n): v for k, v in state.items() if k.endswith(n)} for n in names}
    assert_same(from_torch(cells, prefix=names, bidirectional=True), from_torch(state))
    with pytest.raises(ValueError, match="reads 8 features, and is given 4"):
        from_torch(cells, prefix=["_l0", "_l1"])
    with pytest.raises(ValueError, match="in pairs"):
        from_torch(cells, prefix=names[:3], bidirectional=True)


@pytest.mark.parametrize("spec", [LSTM, LSTMSpec(3, 4, proj_size=2)])
def test_each_missing_array_is_named(spec):
    state = state_dict(spec, "rnn.")
    for missing in state:
        with pytest.raises(ValueError, match=f"'{missing}' is missing"):
            from_torch({key: value for key, value in state.items() if key != missing})


@pytest.mark.parametrize(
    "change, message",
    [
        ({"weight_ih_l999999999": normal(16, 8)}, "'weight_ih_l2' is missing"),
        ({"bias_hh_l1": normal(15)}, r"`b_hh` the shape \(15,\)"),
        ({"weight_hh_l0": normal(16, 5)}, "maps 5 units to 16"),
        ({"weight_hh_l0": normal(16)}, "'weight_hh_l0' has shape"),
        ({"weight_hh_l0": np.ones((16, 4), np.int8)}, "'weight_hh_l0' has type int8"),
        ({"weight_hh_l0": "text"}, "'weight_hh_l0' has type"),
        ({"weight_ch_l0": normal(12)}, r"also has \['weight_ch_l0'\]"),
        ({"layernorm_i.weight": normal(16)}, r"also has \['layernorm_i.weight'\]"),
        ({"weight_hh_l0_g": normal(16, 1)}, "'weight_hh_l0_v' is missing"),
    ],
)
def test_arrays_that_do_not_fit_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        from_torch({**state_dict(), **change})


@pytest.mark.parametrize("raw", ["rnn.module.weight_hh_l0_raw", "rnn.weight_hh_l0_raw"])
def test_weight_dropout_gives_the_undropped_weight(raw):
    state = state_dict(prefix="rnn.module.")
    dropped = {**state, raw: state["rnn.module.weight_hh_l0"]}
    dropped["rnn.module.weight_hh_l0"] = np.zeros((16, 4), np.float32)
    assert_same(from_torch(dropped), from_torch(state))


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"hidden_size": 5}, ValueError, "`hidden_size=5` was given.*hidden_size=4"),
        ({"bidirectional": True}, ValueError, "`bidirectional=True` was given"),
        ({"reset_after": False}, ValueError, "`reset_after=False` was given"),
        ({"forget_bias": 1.0}, TypeError, "GRUSpec, which has no option `forget_bias`"),
        ({"prefix": 0}, TypeError, "`prefix` must be a name"),
    ],
)
def test_options_that_contradict_the_source(options, error, message):
    with pytest.raises(error, match=message):
        from_torch(state_dict(GRUSpec(4, 4, 2)), **options)


def test_what_is_not_recorded_is_asked_for():
    for attempt, option in [
        (lambda: from_torch(state_dict(ElmanSpec(3, 4))), "nonlinearity"),
        (lambda: from_keras([normal(3, 16), normal(4, 16)]), "gate_fn"),
        (lambda: from_keras([normal(3, 12), normal(4, 12)], gate_fn=None), "reset_after"),
        (lambda: from_tf1(tf1_cell("rnn/lstm_cell")), "forget_bias"),
        (lambda: from_tf1(tf1_cell("rnn/basic_rnn_cell", gates=1)), "nonlinearity"),
    ]:
        with pytest.raises(ValueError, match=f"does not say what `{option}` is"):
            attempt()


@pytest.mark.parametrize(
    "spec, option",
    [
        (LSTMSpec(3, 4, peephole=True), "peephole"),
        (LSTMSpec(3, 4, cell_clip=1.0), "cell_clip"),
        (LSTMSpec(3, 4, proj_size=4), "proj_size"),
        (LSTMSpec(3, 4, bias=False, forget_bias=1.0), "forget_bias"),
        (GRUSpec(3, 4, reset_after=False), "reset_after"),
        (GRUSpec(3, 4, gate_fn=jax.nn.hard_sigmoid), "gate_fn"),
        (ElmanSpec(3, 4, reverse=True), "reverse"),
    ],
)
def test_what_torch_cannot_express_is_refused(spec, option):
    with pytest.raises(ValueError, match=f"`spec` has {option}="):
        to_torch(spec, draw(spec).params)


def tf1_cell(scope, width=3, gates=4):
    rng = np.random.default_rng(list(scope.encode()))
    shapes = {"kernel": (width + 4, 4 * gates), "bias": (4 * gates,)}
    return {f"{scope}/{k}": rng.normal(0, 0.5, s).astype(np.float32) for k, s in shapes.items()}


def tf1_stack(scope, layers):
    cells = [tf1_cell(f"{scope}/cell_{n}/lstm_cell", 4 if n else 3) for n in layers]
    return {name: value for cell in cells for name, value in cell.items()}


def test_tf1_variables_beside_the_cell_are_ignored():
    cell = tf1_cell("model/rnn/my_name")
    others = {f"{name}/Adam": -value for name, value in cell.items()}
    others |= tf1_cell("model/dense") | tf1_cell("model/rnn/output_projection_wrapper")
    others |= {"bias": normal(2), "projection/kernel": normal(4, 2), "global_step": np.int64(7)}
    named = {f"{name}:0": value for name, value in {**cell, **others}.items()}
    assert_same(from_tf1(named, forget_bias=1.0), from_tf1(cell, forget_bias=1.0))


def test_tf1_layers_go_by_number():
    variables = dict(sorted(tf1_stack("rnn/multi_rnn_cell", range(11)).items()))
    _, params = from_tf1(variables, forget_bias=0.0)
    for layer in (2, 10):
        assert_close(
            params[layer], from_tf1(variables, prefix=f"cell_{layer}", forget_bias=0.0)[1], 0
        )


def test_tf1_stacks_that_meet_only_at_the_top():
    """`bidirectional_dynamic_rnn` over two `MultiRNNCell`s."""
    scopes = [f"bidirectional_rnn/{side}/multi_rnn_cell" for side in ("fw", "bw")]
    towers, x = [tf1_stack(scope, range(2)) for scope in scopes], normal(2, 5, 3)
    variables, halves = towers[0] | towers[1], []
    for side in ("fw", "bw"):
        tower = from_tf1(variables, prefix=side, forget_bias=1.0, reverse=side == "bw")
        halves.append(reference.rnn(*tower, x).outputs)
    both = reference.rnn(*from_tf1(variables, forget_bias=1.0), x)
    assert_close(both.outputs, np.concatenate(halves, axis=-1))


@pytest.mark.parametrize(
    "variables, message",
    [
        (tf1_stack("rnn/multi_rnn_cell", [1]), "cell_0' is missing"),
        (tf1_stack("rnn/multi_rnn_cell", [0, 2]), "cell_1' is missing"),
        (tf1_cell("bidirectional_rnn/fw/lstm_cell"), "bidirectional_rnn/bw"),
        ({"rnn/lstm_cell/bias": normal(16)}, "'rnn/lstm_cell/kernel' is missing"),
        (tf1_cell("rnn/lstm_cell") | {"rnn/lstm_cell/w_i_diag": normal(4)}, "w_f_diag' is missing"),
        (tf1_cell("rnn/gru_cell/gates", gates=2), "'rnn/gru_cell/candidate/kernel' is missing"),
        (tf1_cell("rnn/layer_norm_basic_lstm_cell"), "not a plain LSTM"),
        (tf1_cell("dense"), "holds no RNN(?s:.*)prefix='dense'"),
        ({"cudnn_lstm/opaque_kernel": normal(99)}, "opaque_kernel"),
    ],
)
def test_tf1_variables_that_do_not_convert(variables, message):
    with pytest.raises(ValueError, match=message):
        from_tf1(variables, forget_bias=1.0)


def test_further_arrays_inside_a_cell_are_refused():
    gru = {"w_i": normal(3, 12), "w_h": normal(4, 12), "b": normal(12)}
    params = {"gru": gru, "gru/layer_norm": {"scale": normal(4)}}
    assert_same(
        despite(r"also holds \['layer_norm/scale'\]", from_haiku, params), from_haiku({"gru": gru})
    )
    variables = tf1_cell("rnn/lstm_cell") | {"rnn/lstm_cell/norm/gamma": normal(4)}
    despite(r"also holds \['norm/gamma'\]", from_tf1, variables, forget_bias=1.0)
