"""`load_all`, on the sources that need no other framework."""

import numpy as np
import pytest
import safetensors.numpy
from convert_checks import assert_same
from rnn_cases import draw

from jax_rnn import ElmanSpec, GRUSpec, LSTMSpec, convert

pytestmark = pytest.mark.filterwarnings("error")
SPECS = {"enc": LSTMSpec(3, 4, 2, bidirectional=True), "dec": GRUSpec(8, 2), "aux": ElmanSpec(2, 2)}
MODELS = {name: (spec, draw(spec).params) for name, spec in SPECS.items()}
STATE = {
    f"{name}.{key}": array
    for name, model in MODELS.items()
    for key, array in convert.to_torch(*model).items()
}


def normal(*shape):
    return np.random.default_rng(shape).normal(0, 0.5, shape).astype(np.float32)


def test_each_option_goes_to_the_specs_that_have_it(tmp_path):
    safetensors.numpy.save_file(STATE, tmp_path / "model.safetensors")
    for source in (STATE, tmp_path / "model.safetensors"):
        found = convert.load_all(source, nonlinearity="tanh")
        assert found.keys() == MODELS.keys()
        for name, model in MODELS.items():
            assert_same(found[name], model)
    with pytest.raises(ValueError, match="`nonlinearity` is for 'aux'"):
        convert.load_all(STATE)
    with pytest.raises(TypeError, match="`nonlinear`"):
        convert.load_all(STATE, nonlinear="tanh")


def test_one_that_does_not_convert_is_named_and_left_out():
    broken = {key: value for key, value in STATE.items() if key != "aux.weight_ih_l0"}
    with pytest.warns(UserWarning, match="'aux' cannot be.*weight_ih_l0' is missing") as caught:
        assert list(convert.load_all(broken)) == ["enc", "dec"]
    assert caught[0].filename == __file__
    with pytest.raises(ValueError, match="is missing"):
        convert.load_all({key: value for key, value in broken.items() if key.startswith("aux")})
    with pytest.raises(ValueError, match="holds no RNN"):
        convert.load_all({"embedding": normal(2, 3)})


KERAS = {"kernel": normal(3, 16), "recurrent_kernel": normal(4, 16), "bias": normal(16)}
EQUINOX = {"weight_ih": normal(16, 3), "weight_hh": normal(16, 4), "bias": normal(16)}
TF1 = {"lstm_cell": {"kernel": normal(8, 16), "bias": normal(16)}}
HAIKU = {"w_i": normal(3, 12), "w_h": normal(4, 12), "b": normal(12)}
FLAX = {
    "dense_i": {"kernel": normal(3, 12), "bias": normal(12)},
    "dense_h": {"kernel": normal(4, 12)},
}


@pytest.mark.parametrize(
    "importer, weights, options",
    [
        (convert.from_keras, KERAS, {"gate_fn": "sigmoid"}),
        (convert.from_equinox, EQUINOX, {}),
        (convert.from_haiku, HAIKU, {}),
        (convert.from_flax, FLAX, {}),
        (convert.from_tf1, {"cell_0": TF1, "cell_1": TF1}, {"forget_bias": 1.0}),
    ],
)
def test_the_framework_is_told_from_the_names_and_each_key_is_a_prefix(importer, weights, options):
    source = {"a": weights, "b": weights}
    found = convert.load_all(source, **options)
    assert len(found) == 2
    for name, converted in found.items():
        assert_same(converted, importer(source, prefix=name, **options))
        assert converted[0].num_layers == (2 if importer is convert.from_tf1 else 1)


def test_one_that_is_known_to_differ_is_left_out_unless_strict_is_off():
    state = {**STATE, "aux.gain": np.ones(2, np.float32)}
    with pytest.warns(UserWarning, match="'aux' cannot be.*aux.gain.*strict=False"):
        assert list(convert.load_all(state, nonlinearity="tanh")) == ["enc", "dec"]
    with pytest.warns(UserWarning, match="'aux' also holds") as caught:
        assert_same(
            convert.load_all(state, strict=False, nonlinearity="tanh")["aux"], MODELS["aux"]
        )
    assert caught[0].filename == __file__
    assert_same(convert.from_torch(state, prefix="dec"), MODELS["dec"])
