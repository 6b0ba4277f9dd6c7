"""Indices that are data mean what they do in JAX, in range and out of it."""

import pytest
from index_cases import WAYS, outcome
from rnn_cases import TOLERANCES, assert_close

GROUPS = [list(WAYS)[start::3] for start in range(3)]


# A lone row has no batch axis to follow, and six rows have the size of every other axis.
@pytest.mark.parametrize("rows, emitters", [(1, ["cpu"]), (6, ["cpu", "hoisted"])])
@pytest.mark.parametrize("names", GROUPS, ids="; ".join)
def test_values_and_gradients_are_the_scans(names, rows, emitters):
    expected = outcome(names, rows, "xla")
    for emitter in emitters:
        assert_close(outcome(names, rows, emitter), expected, TOLERANCES["float32"][1])
