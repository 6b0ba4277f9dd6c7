"""With many more units than rows, a step's time goes into the weights, so their layout matters."""

import math
import re

import jax
import numpy as np
import pytest
import rnn_cases
from rnn_cases import assert_close

from jax_rnn import ElmanSpec, GRUSpec, LSTMSpec

GRADIENT = rnn_cases.TOLERANCES["float32"][1]
SPECS = [
    LSTMSpec(3, 19, proj_size=16, peephole=True, cell_clip=0.8, bidirectional=True),
    GRUSpec(3, 16),
    GRUSpec(3, 16, bias=False, reverse=True),
    GRUSpec(3, 64, reset_after=False),
    LSTMSpec(3, 64, reverse=True),
    ElmanSpec(3, 16, 2),
]


@pytest.mark.parametrize("spec", SPECS)
def test_values_and_gradients_with_products_outside_the_loop(spec):
    case = rnn_cases.draw(spec, 2, 7, rnn_cases.STEP_ARGUMENTS)
    with jax.default_matmul_precision("highest"):
        values = rnn_cases.infer(case.with_padding(np.nan), "hoisted")
        got = rnn_cases.train(case.with_padding(np.nan), "hoisted")
    expected = rnn_cases.expected(case)
    assert_close(values, expected.values)
    assert_close(got.values, expected.values)
    assert_close(got.gradients, expected.gradients, GRADIENT)


@pytest.mark.parametrize("spec", [SPECS[0], SPECS[3]])
def test_a_single_step_has_no_loop_and_on_a_cpu_puts_the_weights_first(spec):
    case = rnn_cases.draw(spec, 2, 1, rnn_cases.STEP_ARGUMENTS)
    with jax.default_matmul_precision("highest"):
        got = rnn_cases.train(case.with_padding(np.nan), "xla")
    expected = rnn_cases.expected(case)
    assert_close(got.values, expected.values)
    assert_close(got.gradients, expected.gradients, GRADIENT)

    program = jax.jit(rnn_cases.layer(case, "xla")).lower(case.params, case.inputs).as_text()
    assert "stablehlo.while" not in program
    assert ("optimization_barrier" in program) == (jax.default_backend() == "cpu")


def test_a_reset_before_gru_cuts_and_turns_its_weights_outside_the_loop():
    spec = GRUSpec(3, 64, reset_after=False)
    case = rnn_cases.draw(spec, 1, 7)
    program = jax.jit(rnn_cases.layer(case, "hoisted")).lower(case.params, case.inputs)
    from_the_loop_on = program.as_text().partition("stablehlo.while")[2]
    shapes = re.findall(
        r"stablehlo\.(?:slice|transpose) .*-> tensor<([\dx]+)xf32>", from_the_loop_on
    )
    assert max(math.prod(map(int, shape.split("x"))) for shape in shapes) < 64 * 64
