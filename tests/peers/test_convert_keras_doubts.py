"""Keras models that compute more than their layers' weights show, and less usual files."""

import json

import h5py
import jax
import keras
import numpy as np
import pytest
import tf_keras
from convert_checks import assert_same, despite, randomized, run
from rnn_cases import assert_close
from tf_keras.src.layers.rnn import cudnn_gru, cudnn_lstm

from jax_rnn.convert import from_keras, keras2_hard_sigmoid, load_all

pytestmark = pytest.mark.filterwarnings("ignore", "error::UserWarning:test_convert_keras_doubts")
X = np.random.default_rng(0).standard_normal((2, 5, 3), np.float32)


@pytest.fixture(params=[tf_keras, keras], ids=["keras2", "keras3"])
def k(request):
    return request.param


def sources(model, folder):
    paths = [str(folder / name) for name in ("model.keras", "model.h5")]
    for path in paths:
        model.save(path)
    return [model, *paths]


def test_a_mask_is_pointed_out_for_the_layers_that_it_reaches(k, tmp_path):
    tokens, x, layers = k.Input((None,)), k.Input((None, 3)), k.layers
    embedded = layers.Dense(3)(layers.Embedding(5, 3, mask_zero=True)(tokens))
    y = layers.Bidirectional(layers.GRU(2, return_sequences=True), name="first")(embedded)
    y = layers.GRU(3, name="second")(y)
    inner = k.Sequential([k.Input((None, 3)), layers.Masking(), layers.GRU(2, name="inner")])
    outputs = [layers.GRU(2, name="decoder")(layers.RepeatVector(2)(y)), inner(x)]
    model = k.Model([tokens, x], [*outputs, layers.GRU(2, name="plain")(x)])
    for source in sources(model, tmp_path):
        with pytest.warns(UserWarning, match="pass the same `mask`") as caught:
            assert len(load_all(source)) == 5
        masked = {str(warning.message).split("'")[1].rpartition("/")[2] for warning in caught}
        assert masked == {"first", "second", "inner"}
        with pytest.warns(UserWarning, match="`mask`"):
            from_keras(source, prefix="first/forward")


def test_a_mask_in_a_subclassed_model(k):
    class Tagger(k.Model):
        def __init__(self):
            super().__init__()
            self.rnn, self.embed = k.layers.GRU(2), k.layers.Embedding(5, 3, mask_zero=True)

        def call(self, tokens):
            return self.rnn(self.embed(tokens))

    (model := Tagger())(np.ones((1, 2), np.int32))
    with pytest.warns(UserWarning, match="`mask`"):
        from_keras(model)


def test_only_a_state_of_the_models_own_making_is_refused(k, tmp_path):
    x, h = k.Input((None, 3)), k.Input((2,))
    given = k.layers.GRU(2, name="given")(x, initial_state=h)
    model = k.Model([x, h], k.layers.GRU(2, name="made")(x, initial_state=given))
    for source in sources(model, tmp_path):
        assert from_keras(source, prefix="given")[0].hidden_size == 2
        despite("initial_state that the model computes.*`carry`", from_keras, source, prefix="made")


def test_live_layers_that_do_not_start_from_zeros(k):
    class StartsAtOne(k.layers.GRUCell):
        def get_initial_state(self, *args, **kwargs):
            return [np.ones((2, 2), np.float32)]

    (layer := k.layers.RNN(StartsAtOne(2))).build(X.shape)
    with pytest.warns(UserWarning, match="`get_initial_state` of its own"):
        from_keras(layer)
    (layer := k.layers.GRU(2, stateful=True)).build(X.shape)
    from_keras(layer)
    layer(X)
    despite("holds a nonzero state", from_keras, layer)


def test_dropout_that_is_always_on_parts_a_stack(k):
    x = k.Input((None, 3))
    y = k.layers.Dropout(0.5)(k.layers.GRU(3, return_sequences=True, name="a")(x), training=True)
    model = k.Model(x, k.layers.GRU(3, name="b")(y))
    with pytest.raises(ValueError, match="2 RNNs"):
        from_keras(model)
    with pytest.warns(UserWarning, match="'b' was not found to read the outputs of 'a' unchanged"):
        from_keras(model, prefix=["a", "b"])


def test_the_gelu_of_keras_ops_is_the_approximate_one(tmp_path):
    layer = keras.layers.GRU(4, activation=keras.ops.gelu, return_sequences=True)
    model = keras.Sequential([keras.Input((None, 3)), layer])
    model.set_weights(randomized(model.get_weights()))
    for source in sources(model, tmp_path):
        converted = from_keras(source)
        assert converted[0].activation_fn is jax.nn.gelu
    assert_close(run(*converted, X)[1], model(X))


def test_a_leaky_simple_rnn_is_not_offered_relu(k, tmp_path):
    model = k.Sequential([k.Input((None, 3)), k.layers.SimpleRNN(2, activation="leaky_relu")])
    for source in sources(model, tmp_path):
        for options in ({}, {"nonlinearity": "relu"}):
            with pytest.raises(ValueError, match=r"activation leaky_relu.*Write the cell yourself"):
                from_keras(source, **options)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("bidirectional", [False, True])
def test_cudnn_layers_convert_as_keras_itself_reads_them(kind, bidirectional, tmp_path):
    """They can be built on a CPU but not run, so their weights go into plain layers."""

    def model_of(layer_type):
        layer = layer_type(4, return_sequences=True)
        layer = tf_keras.layers.Bidirectional(layer) if bidirectional else layer
        return tf_keras.Sequential([tf_keras.Input((None, 3)), layer])

    cudnn = model_of({"LSTM": cudnn_lstm.CuDNNLSTM, "GRU": cudnn_gru.CuDNNGRU}[kind])
    cudnn.set_weights(randomized(cudnn.get_weights()))
    cudnn.save_weights(weights := str(tmp_path / "weights.h5"))
    (plain := model_of(getattr(tf_keras.layers, kind))).load_weights(weights)
    converted = from_keras(weights)
    assert_close(run(*converted, X)[1], plain(X))
    for source in sources(cudnn, tmp_path):
        assert_same(from_keras(source), converted)


def test_sharded_weights(tmp_path):
    model = keras.Sequential([keras.Input((None, 20)), keras.layers.LSTM(20)])
    model.set_weights(randomized(model.get_weights()))
    model.save_weights(index := tmp_path / "m.weights.json", max_shard_size=6500 / 2**30)
    shards = sorted(tmp_path.glob("*.h5"))
    assert len(shards) == 3  # The bias is on its own.
    for source in (index, shards[0]):
        assert_same(from_keras(source, gate_fn="sigmoid"), from_keras(model))
    shards[2].unlink()
    with pytest.raises(ValueError, match=f"shard '{shards[2].name}' is not beside it"):
        from_keras(index, gate_fn="sigmoid")


def old_file(path, version, **config):
    with h5py.File(path, "w") as file:
        file.attrs.update(layer_names=["lstm"], keras_version=version)
        if config:
            layers = [{"class_name": "LSTM", "config": {"name": "lstm", **config}}]
            file.attrs["model_config"] = json.dumps({"class_name": "Sequential", "config": layers})
        group = file.create_group("lstm")
        shapes = {"lstm/kernel:0": (3, 8), "lstm/recurrent_kernel:0": (2, 8)}
        group.attrs["weight_names"] = list(shapes)
        group.update({name: np.ones(shape, np.float32) for name, shape in shapes.items()})
    return path


@pytest.mark.parametrize(
    "version, default",
    [
        ("2.2.4", r"\S*keras2_hard_sigmoid\. "),
        ("2.3.1", r'"sigmoid"\. '),
        ("2.10.0", r'"sigmoid"\. '),
        ("2.2.4-tf", r'"sigmoid" under TensorFlow 2 and \S*keras2_hard_sigmoid under'),
    ],
)
def test_asking_for_gate_fn_gives_the_versions_default(version, default, tmp_path):
    with pytest.raises(ValueError, match=f"Keras {version}, whose default is gate_fn={default}"):
        from_keras(old_file(tmp_path / "old.h5", version))


def test_two_conversions_of_an_old_file_share_one_compiled_program(tmp_path):
    path = old_file(
        tmp_path / "old.h5", "2.2.4", activation="gelu", recurrent_activation="hard_sigmoid"
    )
    first, second = (from_keras(path)[0] for _ in range(2))
    assert first.gate_fn is keras2_hard_sigmoid
    assert first == second and hash(first) == hash(second)
