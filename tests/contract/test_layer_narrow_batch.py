"""With many more units than rows, the scan takes products and weight gradients out of its loop."""

import jax
import numpy as np
import pytest
import rnn_cases
from rnn_cases import assert_close

from jax_rnn import ElmanSpec, GRUSpec, LSTMSpec
from jax_rnn._base.compat import jaxprs_in_params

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
def test_values_and_gradients(spec):
    case = rnn_cases.draw(spec, 2, 7, rnn_cases.STEP_ARGUMENTS)
    with jax.default_matmul_precision("highest"):
        values = rnn_cases.infer(case.with_padding(np.nan), "xla")
        got = rnn_cases.train(case.with_padding(np.nan), "xla")
    expected = rnn_cases.expected(case)
    assert_close(values, expected.values)
    assert_close(got.values, expected.values)
    assert_close(got.gradients, expected.gradients, GRADIENT)


@pytest.mark.parametrize("spec", [LSTMSpec(3, 8), GRUSpec(3, 8)])
def test_second_derivatives_equal_those_of_a_wide_batch(spec):
    wide = rnn_cases.draw(spec, 2, 4)

    @jax.jit
    def curvature(params, inputs):
        def loss(params):
            outputs = rnn_cases.layer(wide, "xla")(params, inputs)[1]
            return (outputs[0] ** 2).sum()

        return jax.grad(lambda p: rnn_cases.inner(jax.grad(loss)(p), params))(params)

    with jax.default_matmul_precision("highest"):
        narrow, expected = (curvature(wide.params, x) for x in (wide.inputs[:1], wide.inputs))
    assert_close(narrow, expected, GRADIENT)


def test_a_reset_before_gru_cuts_and_turns_its_weights_outside_the_loop():
    spec = GRUSpec(3, 64, reset_after=False)
    case = rnn_cases.draw(spec, 1, 7)
    program = jax.make_jaxpr(rnn_cases.layer(case, "xla"))(case.params, case.inputs).jaxpr

    def largest_in_loops(jaxpr, in_loop):
        for equation in jaxpr.eqns:
            if in_loop:
                yield max(variable.aval.size for variable in equation.outvars)
            for inner in jaxprs_in_params(equation.params):
                yield from largest_in_loops(inner, in_loop or equation.primitive.name == "scan")

    assert max(largest_in_loops(program, False)) < 64 * 64
