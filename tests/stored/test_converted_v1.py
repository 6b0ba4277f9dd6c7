"""Converted specs hold activations that `convert` defines, which a pickle names by module."""

import math
import pickle
from pathlib import Path

import numpy as np
import pytest
from rnn_cases import assert_close

STORED = Path(__file__).resolve().parent / "v1" / "converted.pickle"
DEFINITIONS = {
    "keras2_hard_sigmoid": lambda x: min(max(0.2 * x + 0.5, 0), 1),
    "linear": lambda x: x,
    "exact_gelu": lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2,
    "Parametric": lambda x: 0.5 * x + 0.25,
}


@pytest.mark.parametrize("name", DEFINITIONS)
def test_a_pickled_spec_opens_with_its_activation(name):
    spec = pickle.loads(STORED.read_bytes())[name]
    assert (spec.input_size, spec.hidden_size) == (2, 3)
    points = np.linspace(-3, 3, 13, dtype=np.float32)
    assert_close(spec.activation_fn(points), np.float32([DEFINITIONS[name](x) for x in points]))
