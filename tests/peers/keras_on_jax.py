"""`jax_rnn.keras` against Keras's own layers. test_keras_layers.py runs this on the JAX backend."""

import inspect

import jax
import keras
import numpy as np
import pytest
from convert_checks import assert_same, randomized
from keras import layers, ops
from rnn_cases import assert_close, assert_gradients_close

import jax_rnn.keras
from jax_rnn import convert

pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")
RNG = np.random.default_rng(0)
X = RNG.standard_normal((4, 6, 3), np.float32)
MASK = np.bool_([[1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 1], [1, 0, 0, 1, 0, 1], [0] * 6])
PLAIN = {"kernel_initializer": "zeros", "recurrent_initializer": "zeros"}  # Nothing to compile.
NOISY = {"dropout": 0.3, "recurrent_dropout": 0.3, "seed": 1}
ALL = {"return_sequences": True, "return_state": True}


class MixesRows(layers.Layer):
    """It can tell what a masked step holds, and its output is not its state."""

    state_size = output_size = 3

    def call(self, x, states):
        h = ops.tanh(states[0] + x - ops.mean(x, axis=0))
        return 2 * h, [h]


def stack():
    return [layers.LSTMCell(3, **PLAIN), layers.GRUCell(4, **PLAIN)]


def outcome(make, package, mask, starts_from_zeros):
    """The results in training, the other variables afterwards, and all gradients."""
    keras.utils.set_random_seed(0)
    (layer := make(package)).build(X.shape)
    weights = randomized([np.zeros(v.shape, np.float32) for v in layer.trainable_variables])
    others = [variable.value for variable in layer.non_trainable_variables]
    start = None if starts_from_zeros else randomized(layer.get_initial_state(len(X)))

    def call(weights, x, start):
        return layer.stateless_call(weights, others, x, start, mask=mask, training=True)

    def run(*arguments):
        results, backward, after = jax.vjp(call, *arguments, has_aux=True)
        return (results, after), backward(randomized(results))

    return jax.jit(run)(weights, X, start)


LAYERS = {
    "lstm": lambda k: k.LSTM(4, **PLAIN, **ALL),
    "lstm_backwards_noisy": lambda k: k.LSTM(4, **PLAIN, **ALL, **NOISY, go_backwards=True),
    "gru_last": lambda k: k.GRU(4, **PLAIN, go_backwards=True, dropout=0.5, seed=1),
    "gru_zeros": lambda k: k.GRU(4, "relu", **PLAIN, reset_after=False, zero_output_for_mask=True),
    "simple": lambda k: k.SimpleRNN(4, use_bias=False, **PLAIN, **ALL, **NOISY),
    "wide_enough_to_compile": lambda k: k.GRU(32, **PLAIN, **ALL, **NOISY),
    "stack": lambda k: k.RNN(stack(), **ALL),
    "own_cell": lambda k: k.RNN(MixesRows(), **ALL, go_backwards=True),
    "own_cell_zeros": lambda k: k.RNN(MixesRows(), **ALL, zero_output_for_mask=True),
    "unrolled": lambda k: k.SimpleRNN(4, **PLAIN, **ALL, unroll=True),
}
CASES = [
    *(pytest.param(make, MASK, False, id=name) for name, make in LAYERS.items()),
    pytest.param(LAYERS["gru_last"], None, True, id="no_mask"),
    pytest.param(LAYERS["simple"], np.float32(X > 0.5), True, id="mask_of_features"),
    pytest.param(
        lambda k: layers.Bidirectional(k.GRU(4, **PLAIN, **ALL)), MASK, True, id="bidirectional"
    ),
]


@pytest.mark.parametrize("make, mask, starts_from_zeros", CASES)
def test_results_and_gradients_are_kerass(make, mask, starts_from_zeros):
    ours, theirs = (outcome(make, k, mask, starts_from_zeros) for k in (jax_rnn.keras, layers))
    assert_close(ours[0], theirs[0])
    assert_gradients_close(ours[1], theirs[1])


@pytest.mark.parametrize("name", ["LSTM", "GRU", "SimpleRNN"])
def test_the_loop_is_a_kernel_with_a_mask_and_dropout(name):
    (layer := getattr(jax_rnn.keras, name)(32, **PLAIN, **NOISY)).build(X.shape)
    values = [
        [v.value for v in each]
        for each in (layer.trainable_variables, layer.non_trainable_variables)
    ]
    call = jax.jit(lambda x: layer.stateless_call(*values, x, mask=MASK, training=True))
    assert "custom_call @jax_rnn" in call.lower(X).as_text()


@pytest.mark.parametrize("name", jax_rnn.keras.__all__)
def test_the_arguments_are_kerass(name):
    def arguments(package):
        parameters = inspect.signature(getattr(package, name).__init__).parameters
        return [(key, parameter.default) for key, parameter in parameters.items()]

    assert arguments(jax_rnn.keras) == arguments(layers)


def test_a_stateful_layer_goes_on_from_call_to_call():
    def three_calls(k):
        (layer := k.GRU(4, **PLAIN, stateful=True)).build(X.shape)
        layer.set_weights(randomized(layer.get_weights()))
        results = [layer(X, mask=MASK), layer(X, mask=MASK)]
        layer.reset_state()
        return [*results, layer(X, mask=MASK)]

    assert_close(three_calls(jax_rnn.keras), three_calls(layers))


def test_mixed_precision_keeps_kerass_types():
    def make(k):
        return k.GRU(4, **PLAIN, **ALL, dtype="mixed_bfloat16")

    ours, theirs = (outcome(make, k, MASK, True)[0][0] for k in (jax_rnn.keras, layers))
    assert [array.dtype for array in ours] == [array.dtype for array in theirs]
    assert_close(ours, theirs, tolerance=4 * 2**-7)  # Each step rounds to 8 bits.


def test_a_mask_of_the_wrong_shape_is_named():
    with pytest.raises(ValueError, match=r"`mask` has shape \(6, 4\)"):
        jax_rnn.keras.GRU(4, **PLAIN)(X, mask=MASK.T)


def test_fit_gives_the_same_losses_for_a_seed():
    tokens = np.int32(RNG.integers(1, 5, MASK.shape) * MASK)

    def losses(k):
        keras.utils.set_random_seed(0)
        embedding = layers.Embedding(5, 3, mask_zero=True)
        recurrent = k.LSTM(4, recurrent_initializer="glorot_uniform", dropout=0.3)
        model = keras.Sequential([keras.Input((None,), dtype="int32"), embedding, recurrent])
        model.compile(keras.optimizers.SGD(2.0), "mse")
        return np.array(model.fit(tokens, X[:, :4, 0], 2, epochs=4, verbose=0).history["loss"])

    ours = losses(jax_rnn.keras)
    assert_close(ours, losses(layers))
    assert ours[-1] < ours[0]


def model_of(k, seed):
    parts = [
        layers.Bidirectional(k.LSTM(2, **PLAIN, return_sequences=True), name="a"),
        k.GRU(3, **PLAIN, return_sequences=True, name="b"),
        k.SimpleRNN(2, **PLAIN, return_sequences=True, name="c"),
        k.RNN(layers.GRUCell(4, **PLAIN), name="d"),
    ]
    model = keras.Sequential([keras.Input((None, 3)), *parts])
    model.set_weights(randomized(model.get_weights(), seed))
    return model


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("file", ["model.keras", "model.weights.h5", "model.h5"])
def test_saved_weights_load_both_ways_and_convert(file, tmp_path):
    path = str(tmp_path / file)
    for writer, reader in [(layers, jax_rnn.keras), (jax_rnn.keras, layers)]:
        saved, other = model_of(writer, seed=1), model_of(reader, seed=2)
        (saved.save_weights if "weights" in file else saved.save)(path)
        other.load_weights(path)
        assert_close(other.get_weights(), saved.get_weights(), tolerance=0)
    if "weights" not in file:
        assert type(keras.saving.load_model(path).layers[0].backward_layer) is jax_rnn.keras.LSTM
        expected = convert.load_all(other)
        for found in map(convert.load_all, (saved, path)):
            assert list(found) == ["a", "b", "c", "d"]
            for name in found:
                assert_same(found[name], expected[name])
