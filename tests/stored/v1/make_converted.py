"""Wrote `converted.pickle` with release 0.1.0. It must never be written again.

Run it as `python make_converted.py EMPTY_DIRECTORY`, with Keras and ONNX, to see how it was made.
"""

import pickle
import sys
from pathlib import Path

import keras
import numpy as np
from onnx import TensorProto, helper, numpy_helper

from jax_rnn import convert


def from_keras(activation, **spec_options):
    layer = keras.layers.LSTM(3, activation=activation)
    layer.build((None, None, 2))
    return convert.from_keras(layer, **spec_options)[0]


def from_onnx(**attributes):
    shapes = {"w": (1, 9, 2), "r": (1, 9, 3)}
    weights = [numpy_helper.from_array(np.ones(s, np.float32), name) for name, s in shapes.items()]
    node = helper.make_node("GRU", ["x", "w", "r"], ["y"], hidden_size=3, **attributes)
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy")
    return convert.from_onnx(helper.make_model(helper.make_graph([node], "", [x], [y], weights)))[0]


def main(directory):
    specs = {
        "keras2_hard_sigmoid": from_keras("tanh", activation_fn=convert.keras2_hard_sigmoid),
        "linear": from_keras("linear"),
        "exact_gelu": from_keras("gelu"),
        "Parametric": from_onnx(
            activations=["Sigmoid", "Affine"], activation_alpha=[0.5], activation_beta=[0.25]
        ),
    }
    (directory / "converted.pickle").write_bytes(pickle.dumps(specs))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
