"""Keras 2 and 3, live and in each kind of file, against their own outputs."""

import json
import zipfile

import h5py
import jax
import keras
import numpy as np
import pytest
import tf_keras
from convert_checks import assert_same, case_for, despite, first_h, randomized, run, stacked_states
from rnn_cases import assert_close

import jax_rnn.keras
from jax_rnn.convert import from_keras, keras2_hard_sigmoid

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning:test_convert_keras", "ignore:You are saving your model as an HDF5"
)
SEQUENCES = {"return_sequences": True}
X = np.random.default_rng(0).standard_normal((2, 5, 3), np.float32)


@pytest.fixture(params=[tf_keras, keras], ids=["keras2", "keras3"])
def k(request):
    return request.param


def trained(model):
    model.set_weights(randomized(model.get_weights()))
    return model


def sequential(k, *layers):
    return trained(k.Sequential([k.Input((None, 3)), *layers]))


def whole_sources(model, folder):
    """The model, live and in both formats that hold its configuration."""
    paths = [str(folder / name) for name in ("model.keras", "model.h5")]
    for path in paths:
        model.save(path)
    return [model, *paths]


def weight_sources(k, model, folder):
    names = ["model.weights.h5", *(["legacy.h5", "checkpoint_1"] if k is tf_keras else [])]
    paths = [str(folder / name) for name in names]
    for path in paths:
        model.save_weights(path)
    return paths


def assert_all_match(sources, expected, **options):
    converted = from_keras(sources[0], **options)
    assert_close(run(*converted, X)[1], expected)
    for source in sources[1:]:
        assert_same(from_keras(source, **options), converted)
    return converted[0]


@pytest.mark.parametrize(
    "kind, settings, unrecorded",
    [
        ("LSTM", {}, {"gate_fn": "sigmoid"}),
        (
            "LSTM",
            {"use_bias": False, "activation": "relu"},
            {"gate_fn": None, "activation_fn": "relu"},
        ),
        ("GRU", {"reset_after": True}, {"gate_fn": jax.nn.sigmoid}),
        ("GRU", {"reset_after": False}, {"gate_fn": "sigmoid"}),
        ("GRU", {"use_bias": False}, {"gate_fn": "sigmoid", "reset_after": True}),
        ("SimpleRNN", {"activation": "relu"}, {"nonlinearity": "relu"}),
    ],
)
@pytest.mark.parametrize("bidirectional", [False, True])
def test_a_layer_from_every_source(k, kind, settings, unrecorded, bidirectional, tmp_path):
    layer = getattr(k.layers, kind)(4, **SEQUENCES, return_state=True, **settings)
    layer = k.layers.Bidirectional(layer) if bidirectional else layer
    x = k.Input((None, 3))
    model = trained(k.Model(x, k.layers.Dense(2)(layer(x)[0])))
    spec, params = from_keras(layer)
    inputs, carry = case_for(spec)

    def in_keras_order(carry):
        return [
            k.backend.constant(s[cell]) if k is tf_keras else s[cell]
            for cell in range(spec.num_cells)
            for s in stacked_states(carry)
        ]

    expected = layer(inputs, initial_state=in_keras_order(carry))
    final, outputs = run(spec, params, inputs, carry)
    assert_close([outputs, *in_keras_order(final)], expected)
    for source in whole_sources(model, tmp_path):
        assert_same(from_keras(source), (spec, params))
    for source in weight_sources(k, model, tmp_path):
        assert_same(from_keras(source, **unrecorded), (spec, params))
        with pytest.raises(ValueError, match=r"does not say what `(gate_fn|reset_after|nonlin)"):
            from_keras(source)
    if not bidirectional:
        assert_same(from_keras(layer.cell), (spec, params))
        assert_same(from_keras(layer.get_weights(), **unrecorded), (spec, params))


def test_hard_sigmoid_means_what_its_version_meant(k, tmp_path):
    model = k.Sequential(
        [k.Input((None, 1)), k.layers.LSTM(1, recurrent_activation="hard_sigmoid")]
    )
    model.set_weights([np.zeros((1, 4)), np.zeros((1, 4)), np.ones(4)])
    gate_fn, h = (keras2_hard_sigmoid, 0.34143) if k is tf_keras else (jax.nn.hard_sigmoid, 0.31212)
    assert float(model(np.zeros((1, 1, 1)))[0, 0]) == pytest.approx(h, abs=1e-5)
    for source in whole_sources(model, tmp_path):
        converted = from_keras(source)
        assert converted[0].gate_fn is gate_fn
        assert first_h(converted) == pytest.approx(h, abs=1e-5)


@pytest.mark.parametrize(
    "name", [None, "softsign", "softplus", "elu", "selu", "swish", "gelu", "mish", "sigmoid"]
)
def test_activations(k, name, tmp_path):
    model = sequential(k, k.layers.GRU(2, activation=name, **SEQUENCES))
    assert_all_match(whole_sources(model, tmp_path), model(X))


def test_a_function_of_the_users_is_asked_for(k, tmp_path):
    def halved(x):
        return 0.5 * k.activations.tanh(x)

    model = sequential(k, k.layers.LSTM(2, activation=halved, **SEQUENCES))
    for source in whole_sources(model, tmp_path):
        with pytest.raises(ValueError, match=r"`activation_fn`.*not known here"):
            from_keras(source)
    assert_all_match([model], model(X), activation_fn=lambda x: 0.5 * jax.nn.tanh(x))


def test_a_stack_through_dropout_and_nested_models(k, tmp_path):
    def layer(name):
        return k.layers.Bidirectional(k.layers.GRU(2, **SEQUENCES), name=name)

    x = k.Input((None, 4))
    inner = k.Model(x, layer("third")(k.layers.Dropout(0.5)(layer("second")(x))), name="inner")
    model = sequential(k, layer("first"), k.layers.Dropout(0.5), inner, layer("fourth"))
    model.get_layer("inner").get_layer("second").trainable = False  # It changes the saved order.
    sources = whole_sources(model, tmp_path)
    assert assert_all_match(sources, model(X)).num_layers == 4
    assert_all_match(sources, model.get_layer("first")(X), prefix="first")
    assert from_keras(sources[1], prefix="inner")[0].num_layers == 2


def test_a_masked_stack(k, tmp_path):
    """A configuration records a given mask as one more input of each layer."""
    tokens, embedding = (
        np.int32([[2, 1, 0, 3], [1, 2, 0, 0]]),
        k.layers.Embedding(4, 3, mask_zero=True),
    )
    x = k.Input((None,), dtype="int32")
    mask = embedding.compute_mask(x)
    y = k.layers.LSTM(2, **SEQUENCES, dropout=0.5)(embedding(x), mask=mask)
    model = trained(k.Model(x, k.layers.LSTM(2)(y, mask=mask)))
    for source in whole_sources(model, tmp_path):
        with pytest.warns(UserWarning, match="`mask`"):
            converted = from_keras(source)
        carry, _ = run(*converted, embedding.get_weights()[0][tokens], mask=tokens > 0)
        assert_close(carry[-1].h, model(tokens))


def test_stacked_cells(k, tmp_path):
    cells = [k.layers.SimpleRNNCell(2) for _ in range(11)]  # "10" sorts before "2".
    model = sequential(k, k.layers.Bidirectional(k.layers.RNN(cells, **SEQUENCES)))
    sources = [*whole_sources(model, tmp_path), *weight_sources(k, model, tmp_path)]
    assert assert_all_match(sources, model(X), nonlinearity="tanh").num_layers == 11


def test_stacked_cells_of_two_kinds_are_chosen_one_by_one(k, tmp_path):
    cells = [k.layers.LSTMCell(3), k.layers.LSTMCell(3), k.layers.GRUCell(3)]
    for source in whole_sources(sequential(k, k.layers.RNN(cells, name="rnn")), tmp_path):
        with pytest.raises(ValueError, match="'rnn/0' and 'rnn/2' differ in kind"):
            from_keras(source)
        for index, cell in enumerate(cells):
            assert_same(from_keras(source, prefix=f"rnn/{index}"), from_keras(cell))


def test_weights_alone_stack_only_when_told(k, tmp_path):
    model = sequential(k, *(k.layers.LSTM(3, **SEQUENCES, name=n) for n in ("lstm", "lstm_1")))
    for source in weight_sources(k, model, tmp_path)[:2]:
        with pytest.raises(ValueError, match=r"2 RNNs(?s:.*)prefix='lstm':(?s:.*)prefix='lstm_1':"):
            from_keras(source, gate_fn="sigmoid")
        assert_all_match([source], model(X), gate_fn="sigmoid", prefix=["lstm", "lstm_1"])


@pytest.mark.parametrize("case", ["dense", "widths", "kinds", "state", "backward", "branch"])
def test_layers_that_are_no_stack_are_listed(k, case, tmp_path):
    x = k.Input((None, 3))
    backward = case == "backward"
    y, state = k.layers.GRU(3, **SEQUENCES, return_state=True, go_backwards=backward, name="a")(x)
    kind = k.layers.LSTM if case == "kinds" else k.layers.GRU
    second = kind(2 if case == "widths" else 3, **SEQUENCES, go_backwards=backward, name="b")
    y = {"dense": k.layers.Dense(3)(y), "branch": x}.get(case, y)
    y = second(y, initial_state=state) if case == "state" else second(y)
    model = trained(k.Model(x, [y, state]))
    for source in whole_sources(model, tmp_path):
        with pytest.raises(ValueError, match="2 RNNs") as error:
            from_keras(source)
        assert "prefix='a': GRU, 3 inputs" in str(error.value)
        assert "prefix='b'" in str(error.value)
        if case == "state":
            assert_same(despite("`carry`", from_keras, source, prefix="b"), from_keras(second))
        elif not backward:
            assert_same(from_keras(source, prefix="b"), from_keras(second))


def test_go_backwards_is_said_to_differ(k, tmp_path):
    layer = k.layers.SimpleRNN(1, "relu", use_bias=False, go_backwards=True, **SEQUENCES)
    model = k.Sequential([k.Input((None, 1)), layer])
    model.set_weights([np.ones((1, 1))] * 2)
    x = np.float32([[[1], [2], [3]]])
    assert np.ravel(model(x)).tolist() == [3, 5, 6]
    for source in whole_sources(model, tmp_path):
        with pytest.warns(UserWarning, match=r"go_backwards.*last step first") as caught:
            converted = from_keras(source)
        assert caught[0].filename == __file__
        assert run(*converted, x)[1].ravel().tolist() == [6, 5, 3]


def test_another_merge_mode_is_refused_with_a_way_out(k, tmp_path):
    model = sequential(k, k.layers.Bidirectional(k.layers.LSTM(2, **SEQUENCES), "sum", name="b"))
    for source in whole_sources(model, tmp_path):
        with pytest.raises(ValueError, match=r"merge_mode='sum'.*\['b/forward', 'b/backward'\]"):
            from_keras(source)
        converted = from_keras(source, prefix=["b/forward", "b/backward"], bidirectional=True)
        outputs = run(*converted, X)[1]
        assert_close(outputs[..., :2] + outputs[..., 2:], model(X))


def test_a_subclassed_model(k, tmp_path):
    class Tagger(k.Model):
        def __init__(self, **settings):
            super().__init__(**settings)
            self.encoder = k.layers.Bidirectional(k.layers.GRU(2, **SEQUENCES))

        def call(self, x):
            return self.encoder(x)

    model = Tagger()
    model(X)
    assert_all_match([trained(model)], model(X))
    model.save(path := str(tmp_path / "model.keras"))
    assert_all_match([path, *weight_sources(k, model, tmp_path)], model(X), gate_fn="sigmoid")


def test_what_has_other_equations_is_refused(k, tmp_path):
    class Halved(k.layers.LSTMCell):
        def call(self, inputs, states, training=False):
            return super().call(0.5 * inputs, states, training=training)

    flipped = k.layers.GRU(2, go_backwards=True)
    for layer, message in [
        (k.layers.RNN(Halved(2)), "is a (custom )?Halved"),
        (k.layers.SimpleRNN(2, "sigmoid"), "activation sigmoid.*only tanh or relu"),
        (k.layers.Bidirectional(flipped, backward_layer=k.layers.GRU(2)), "go_backwards"),
        (k.layers.Dense(2), "holds no RNN"),
    ]:
        for source in whole_sources(sequential(k, layer), tmp_path):
            with pytest.raises(ValueError, match=message):
                from_keras(source)
    with pytest.raises(ValueError, match="not built"):
        from_keras(k.layers.LSTM(2))


def test_a_convolutional_lstm_is_not_taken_for_one(k, tmp_path):
    model = k.Sequential([k.Input((None, 4, 3)), k.layers.ConvLSTM1D(2, 1)])
    for source in [*whole_sources(model, tmp_path), *weight_sources(k, model, tmp_path)]:
        with pytest.raises(ValueError, match=r"holds no RNN|ConvLSTM1D|must have 2 axes"):
            from_keras(source, gate_fn="sigmoid")


def test_damaged_and_misnamed_files(k, tmp_path):
    model = sequential(k, k.layers.LSTM(2, name="lstm"))
    _, archive, hdf5 = whole_sources(model, tmp_path)
    other = tmp_path / "other.onnx"
    for path in (archive, hdf5):
        with open(path, "rb") as file:
            whole = file.read()
        other.write_bytes(whole)
        assert_same(from_keras(other), from_keras(model))
        other.write_bytes(whole[: len(whole) // 2])
        with pytest.raises(ValueError, match=r"other.onnx.*truncated"):
            from_keras(other)

    with zipfile.ZipFile(archive) as file:
        file.extractall(folder := tmp_path / "unzipped")
    assert_same(from_keras(folder), from_keras(model))
    for key, name in [("2", "bias"), ("1", "recurrent_kernel")]:
        with h5py.File(folder / "model.weights.h5", "r+") as file:
            del file[f"layers/lstm/cell/vars/{key}"]
        with pytest.raises(ValueError, match=f"'lstm/{name}' is missing"):
            from_keras(folder)
    (folder / "config.json").write_text(json.dumps({"class_name": "Sequential"}))
    with pytest.raises(ValueError, match=r"unzipped.*damaged"):
        from_keras(folder)


def test_a_file_as_keras_2_1_wrote_it(tmp_path):
    """A list of layers, names in bytes, no cell in the paths, and no `reset_after` yet."""
    layer = tf_keras.layers.GRU(
        2, recurrent_activation="hard_sigmoid", reset_after=False, **SEQUENCES
    )
    model = sequential(tf_keras, layer)
    config = {**layer.get_config(), "name": "gru_1"}
    del config["reset_after"], config["time_major"]
    names = [f"gru_1_1/{name}:0".encode() for name in ("kernel", "recurrent_kernel", "bias")]
    with h5py.File(tmp_path / "old.h5", "w") as file:
        layers = [{"class_name": "GRU", "config": config}]
        file.attrs["model_config"] = np.bytes_(
            json.dumps({"class_name": "Sequential", "config": layers})
        )
        root = file.create_group("model_weights")
        root.attrs.update(layer_names=np.array([b"gru_1"]), keras_version=np.bytes_("2.1.2"))
        group = root.create_group("gru_1")
        group.attrs["weight_names"] = np.array(names)
        group.update(zip(names, layer.get_weights(), strict=True))
    assert_all_match([tmp_path / "old.h5"], model(X))
    with h5py.File(tmp_path / "old.h5", "r+") as file:
        del file.attrs["model_config"]
    assert_all_match([tmp_path / "old.h5"], model(X), prefix="gru_1", gate_fn=keras2_hard_sigmoid)


@pytest.mark.parametrize("name", jax_rnn.keras.__all__)
def test_our_layers_refuse_this_backend(name):
    argument = keras.layers.GRUCell(2) if name == "RNN" else 2
    with pytest.raises(RuntimeError, match=f"{name} needs Keras's JAX backend.*is 'tensorflow'"):
        getattr(jax_rnn.keras, name)(argument)
