"""Training with products in bfloat16."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rnn_cases
import rounding
from rnn_cases import STEP_ARGUMENTS, assert_close, draw

import jax_rnn
from jax_rnn import ElmanSpec, GRUSpec, LSTMSpec
from jax_rnn._backends import cpu


@functools.partial(jax.jit, static_argnums=1)
def train(case, implementation):
    layer = rnn_cases.layer(case, implementation, product_dtype=jnp.bfloat16)
    values, pull_back = jax.vjp(layer, case.params, case.inputs, case.carry)
    return values, pull_back(case.cotangent)


def assert_follows_the_reference(case, outcome):
    values, gradients = outcome
    result = rounding.run_reference(case, "bfloat16", follow=values[1])
    assert_close(values, result[:2])
    assert_close(gradients, rnn_cases.expected(case, result).gradients, rounding.GRADIENT_TOLERANCE)


@pytest.mark.parametrize(
    "spec, batch, time, steps",
    [
        (LSTMSpec(5, 37, bidirectional=True, peephole=True), 7, 5, STEP_ARGUMENTS),
        (GRUSpec(35, 21), 3, 1, ()),
        (ElmanSpec(3, 67), 9, 17, ("seq_lengths",)),
    ],
)
def test_values_and_gradients_in_every_set_and_split(spec, batch, time, steps):
    case = draw(spec, batch, time, steps).with_padding(np.nan)
    assert_follows_the_reference(case, train(case, "xla"))
    for isa in cpu.instruction_sets():
        for threads, slices in ((1, 1), (6, 3)):
            with cpu.forced(isa, threads, slices):
                assert_follows_the_reference(case, train(case, "cpu"))


@rnn_cases.on("cpu", "hoisted")
def test_compiled_cells(implementation):
    case = draw(GRUSpec(7, 19, gate_fn=jax.nn.hard_sigmoid), 5, 7, ("mask",))
    for isa in cpu.instruction_sets() if implementation == "cpu" else [None]:
        with cpu.forced(isa):
            assert_follows_the_reference(case, train(case, implementation))


@rnn_cases.on("xla", "cpu")
def test_a_custom_cell_has_its_products_rounded(implementation):
    def step_fn(params, h, x):
        recurrent = jax.jit(lambda h, w: jnp.einsum("bi,oi->bo", h, w))(h, params.w_hh)
        return (jnp.tanh(x @ params.w_ih.T + recurrent),) * 2

    case = draw(ElmanSpec(3, 5, bias=False), 4, 6)
    spec = jax_rnn.CustomSpec(3, 5, init_fn=lambda *_: case.params[0], step_fn=step_fn)
    assert_follows_the_reference(case, train(case.replace(spec=spec), implementation))


def test_only_the_argument_lowers_the_precision():
    case = draw(LSTMSpec(9, 8), 3, 1)
    step = functools.partial(jax_rnn.step, case.spec, case.params, case.carry, case.inputs[:, 0])
    with jax.default_matmul_precision("bfloat16"):
        assert_close(step()[0], rnn_cases.run_reference(case).carry)
    assert_close(step(product_dtype="bfloat16")[0], rounding.run_reference(case, "bfloat16").carry)
    line = jax_rnn.explain(case.spec, case.params, case.inputs, product_dtype="bfloat16")
    assert line.startswith("cpu: ") and "products in bfloat16" in line
    with pytest.raises(ValueError, match="For int8, pack"):
        step(product_dtype="int8")


@rnn_cases.on("xla", "cpu", "hoisted")
def test_unroll_rounds_the_products_of_a_closure(implementation):
    case = draw(ElmanSpec(3, 9, bias=False), 4, 6)
    (params,), (h,) = case.params, case.carry

    def cell(h, x):
        return (jnp.tanh(x @ params.w_ih.T + h @ params.w_hh.T),) * 2

    options = {"product_dtype": "bfloat16", "implementation": implementation}
    outputs = jax_rnn.unroll(cell, h, case.inputs, **options)[1]
    assert_close(outputs, rounding.run_reference(case, "bfloat16", follow=outputs).outputs)
