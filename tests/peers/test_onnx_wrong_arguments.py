"""The rest of test_wrong_arguments.py: the functions that need the onnx package."""

import pytest
import rnn_cases
from wrong_arguments import NEVER_RIGHT, SELDOM_RIGHT, call, faults

from jax_rnn import GRUSpec, convert

CASE = rnn_cases.draw(GRUSpec(3, 5))
CALLS = [
    call(convert.to_onnx, CASE.spec, CASE.params),
    call(convert.from_onnx, convert.to_onnx(CASE.spec, CASE.params)),
]


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.label)
def test_wrong_arguments_get_our_own_error(call):
    assert not list(faults(call, NEVER_RIGHT | SELDOM_RIGHT))
