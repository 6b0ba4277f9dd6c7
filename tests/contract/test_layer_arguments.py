"""Arguments that are promoted, that are taken with a warning, or that are too large."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rnn_cases as cases

import jax_rnn
from jax_rnn import GRUSpec, cells

CASE = cases.draw(GRUSpec(3, 5), 2, 4)


@pytest.mark.parametrize("dtype", [np.int32, np.uint8, bool])
def test_integer_and_boolean_features_count_as_numbers(implementation, dtype):
    case = CASE.replace(inputs=abs(2 * CASE.inputs).astype(dtype))
    cases.assert_close(cases.infer(case, implementation), cases.expected(case).values)


def test_integer_features_take_the_parameters_type():
    spec, params, x = CASE.spec, jax.tree.map(jnp.bfloat16, CASE.params), np.ones((2, 3), np.int32)
    h = jnp.bfloat16(CASE.carry[0])
    assert jax.eval_shape(jax_rnn.step, spec, params, None, x)[1].dtype == jnp.bfloat16
    assert jax.eval_shape(cells.gru_step, spec, params[0], h, x)[1].dtype == jnp.bfloat16


def test_dropout_on_one_layer_gets_a_warning_at_the_callers_line():
    with pytest.warns(UserWarning, match=r"dropout.*one layer") as caught:
        GRUSpec(3, 5, dropout=0.5)
    assert [warning.filename for warning in caught] == [__file__]


def test_ordinary_masks_and_dropout_get_no_warning():
    case = cases.draw(GRUSpec(3, 5, 2, dropout=0.5), 2, 4)
    mask = np.float32([[1, 2, 0, 0.5]] * 2)
    with warnings.catch_warnings(action="error"):
        jax.eval_shape(cases.layer(case, None, mask=mask, dropout_key=jax.random.key(0)),
                       case.params, case.inputs)  # fmt: skip


ENTRIES = {
    "rnn": lambda x: jax_rnn.rnn(GRUSpec(1, 1), np.ones(12, np.float32), x),
    "unroll": lambda x: jax_rnn.unroll(lambda h, x: (h + x, h), np.zeros((1, 1)), x),
    "length": lambda x: jax_rnn.unroll(lambda h, _: (h, h), np.zeros(1), None, length=x.shape[1]),
    "linear_scan": lambda x: jax_rnn.linear_scan(0.5, x, implementation="xla"),
}


@pytest.mark.parametrize("entry", ENTRIES)
def test_steps_up_to_the_limit_are_taken_and_more_are_refused(entry):
    def outputs(steps):
        return jax.eval_shape(ENTRIES[entry], jax.ShapeDtypeStruct((1, steps, 1), np.float32))[1]

    assert outputs(2**31 - 1).shape[1] == 2**31 - 1
    for steps in (2**31, 2**33):
        with pytest.raises(ValueError, match=rf"at most 2\*\*31 - 1 .* has {steps}"):
            outputs(steps)
