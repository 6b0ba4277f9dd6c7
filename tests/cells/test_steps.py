"""The public step functions of `jax_rnn.cells`."""

import jax
import numpy as np
import pytest
import rnn_cases as cases

from jax_rnn import ElmanSpec, GRUSpec, LSTMSpec, cells

STEPS = [
    (cells.lstm_step, LSTMSpec(3, 5, 2, proj_size=2, peephole=True, forget_bias=1.0)),
    (cells.gru_step, GRUSpec(3, 5, 2, bias=False)),
    (cells.elman_step, ElmanSpec(3, 5, 2)),
]


@pytest.mark.parametrize("step, spec", STEPS, ids=cases.SPECS)
def test_one_step_of_each_layer_matches_reference(step, spec):
    @jax.jit
    def run(case):
        lower, x = step(spec, case.params[0], case.carry[0], case.inputs[:, 0])
        upper, y = step(spec, case.params[1], case.carry[1], x)
        return (lower, upper), y[:, None]

    case = cases.draw(spec, time=1)
    with jax.default_matmul_precision("highest"):
        cases.assert_close(run(case), cases.expected(case).values)


@pytest.mark.parametrize("step, spec", STEPS, ids=cases.SPECS)
def test_usual_slips_are_named(step, spec):
    case = cases.draw(spec)
    params, carry, x = case.params[0], case.carry[0], case.inputs[:, 0]
    with pytest.raises(TypeError, match="`params` must be one cell's"):
        step(spec, case.params, carry, x)
    with pytest.raises(ValueError, match=r"`x` has shape \(3, 3\)"):
        step(spec, case.params[1], carry, x)
    with pytest.raises(ValueError, match=r"has shape \(3, 5\).* need \[1, 5\]"):
        step(spec, params, carry, x[:1])  # which would broadcast
    with pytest.raises(ValueError, match=r"`params\.b_hh` has shape \(1,\)"):
        step(spec, params._replace(b_hh=np.ones(1)), carry, x)
