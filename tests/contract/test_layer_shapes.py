"""Layouts and floating-point types."""

import functools
import re

import chex
import jax
import numpy as np
import pytest
import rnn_cases as cases

import jax_rnn
from jax_rnn import GRUSpec, LSTMSpec


def cast(tree, dtype):
    return jax.tree.map(lambda leaf: leaf.astype(jax.numpy.dtype(dtype)), tree)


def dtypes(tree):
    return {leaf.dtype.name for leaf in jax.tree.leaves(tree)}


@pytest.mark.parametrize("time_major", [False, True], ids=["batch_major", "time_major"])
@pytest.mark.parametrize("batch_shape", [(), (4,), (2, 1, 3)], ids=["none", "one", "three"])
def test_any_number_of_batch_axes(implementation, batch_shape, time_major):
    spec = GRUSpec(3, 5, bidirectional=True)
    steps = [name for name in ("mask", "resets") if cases.serves(implementation, spec, [name])]
    # Four steps, so that mistaking time for the batch of four raises no error.
    case = cases.draw(spec, int(np.prod(batch_shape)), 4, ["seq_lengths", *steps])

    def rows(tree):
        return jax.tree.map(lambda leaf: leaf.reshape(batch_shape + leaf.shape[1:]), tree)

    def sequences(leaf):
        return np.moveaxis(rows(leaf), len(batch_shape), 0) if time_major else rows(leaf)

    laid_out = case.replace(
        inputs=sequences(case.inputs),
        carry=rows(case.carry),
        steps={k: (rows if v.ndim == 1 else sequences)(v) for k, v in case.steps.items()},
        cotangent=(rows(case.cotangent[0]), sequences(case.cotangent[1])),
    )
    (carry, outputs), (d_params, d_inputs, d_carry) = cases.expected(case)
    want = (rows(carry), sequences(outputs)), (d_params, sequences(d_inputs), rows(d_carry))
    cases.assert_outcome(cases.train(laid_out, implementation, time_major=time_major), want)


@cases.on("cpu", "cudnn", "hoisted")
def test_time_major_sequences_reach_a_kernel_untransposed(implementation):
    case = cases.draw(jax_rnn.GRUSpec(3, 5, 2), batch=7, time=11)

    def loss(params, inputs):
        options = {"time_major": True, "implementation": implementation}
        return (jax_rnn.rnn(case.spec, params, inputs, **options)[1] ** 2).sum()

    lowered = jax.jit(jax.grad(loss, (0, 1))).lower(case.params, case.inputs.swapaxes(0, 1))
    program = lowered.compile().as_text()
    assert "11,7,3]" in program
    assert not re.search(r"f32\[(1,)?7,11,", program)


def test_projection_sets_the_shapes():
    spec = LSTMSpec(3, 5, 2, bidirectional=True, proj_size=2)
    params = jax.eval_shape(jax_rnn.init, jax.random.key(0), spec)
    carry, outputs = jax.eval_shape(jax_rnn.rnn, spec, params, np.ones((1, 4, 3), np.float32))
    assert outputs.shape == (1, 4, 4)
    assert [(entry.c.shape, entry.h.shape) for entry in carry] == [((1, 5), (1, 2))] * 4
    assert [cell.w_ih.shape for cell in params] == [(20, 3), (20, 3), (20, 4), (20, 4)]


def test_a_carry_for_another_batch_is_refused(implementation):
    case = cases.draw(GRUSpec(3, 5), batch=3)
    with pytest.raises(ValueError, match="carry") as error:
        cases.layer(case, implementation)(case.params, case.inputs, (case.carry[0][:2],))
    assert "(2, 5)" in str(error.value) and "(3, 5)" in str(error.value)


def test_eager_call_with_plain_containers(implementation):
    case = cases.draw(LSTMSpec(3, 5)).with_steps(seq_lengths=[5, 0, 2])
    carry, outputs = jax_rnn.rnn(
        case.spec,
        list(case.params),
        case.inputs,
        [tuple(case.carry[0])],
        seq_lengths=[5, 0, 2],
        implementation=implementation,
    )
    assert type(carry) is tuple and type(carry[0]) is jax_rnn.LSTMCarry
    assert isinstance(outputs, jax.Array)
    cases.assert_close((carry, outputs), cases.expected(case).values)


@pytest.mark.filterwarnings("error")
def test_numpys_float64_counts_as_float32_without_x64(implementation):
    case = cases.draw(LSTMSpec(3, 5), dtype="float64")
    got = cases.layer(case, implementation)(case.params, case.inputs, case.carry)
    assert dtypes(got) == {"float32"}
    cases.assert_close(got, cases.expected(case).values)


def test_jaxs_strict_modes_find_nothing(implementation):
    clip = None if implementation == "cudnn" else 0.5
    spec = LSTMSpec(3, 5, 2, dropout=0.5, forget_bias=1.0, cell_clip=clip)
    steps = [s for s in cases.STEP_ARGUMENTS if cases.serves(implementation, spec, [s])]
    case = cases.draw(spec, steps=steps, dtype="bfloat16")
    options = {"dropout_key": jax.random.key(0), "checkpoint_every": 2}
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        lowered = cases.train.lower(case, implementation, **options)
    assert dtypes(lowered.out_info) == {"bfloat16"}


def test_flat_parameters_have_a_flat_gradient(implementation):
    case = cases.draw(LSTMSpec(3, 5, 2), steps=["seq_lengths"])

    def flatten(params):  # all matrices, then all biases
        return np.concatenate([w.ravel() for k in (0, 2) for p in params for w in p[k : k + 2]])

    values, (d_params, *others) = cases.expected(case)
    got = cases.train(case.replace(params=flatten(case.params)), implementation)
    cases.assert_outcome(got, (values, (flatten(d_params), *others)))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_type_matches_reference_or_is_refused(implementation, kind, dtype):
    with jax.enable_x64(dtype == "float64"):
        case = cases.draw(cases.SPECS[kind](3, 5), steps=["seq_lengths"], dtype=dtype)
        cases.assert_served_as_documented(case, implementation)
        if cases.serves(implementation, case.spec, dtype=dtype):
            assert dtypes(cases.train(case, implementation)) == {dtype}


def test_float32_stays_float32_with_x64_on(implementation):
    clip = None if implementation == "cudnn" else 0.9
    with jax.enable_x64():
        case = cases.draw(LSTMSpec(3, 5, forget_bias=1.0, cell_clip=clip))
        case = case.with_steps(seq_lengths=np.int64([2, 5, 0])).replace(carry=None)
        got = cases.train(case, implementation)
    assert dtypes(got) == {"float32"}
    cases.assert_outcome(got, cases.expected(case))


@cases.on("xla", None)
@pytest.mark.parametrize(
    "weights, inputs, promoted",
    [
        ("float32", "float16", "float32"),
        ("bfloat16", "float32", "float32"),
        ("float32", "float64", "float64"),
        ("bfloat16", "float16", "float32"),
    ],
)
def test_mixed_types_promote_and_the_carry_feeds_back(implementation, weights, inputs, promoted):
    case = cases.draw(GRUSpec(3, 5))
    case = case.replace(params=cast(case.params, weights), inputs=cast(case.inputs, inputs))
    with jax.enable_x64(promoted == "float64"):
        carry, outputs = cases.infer(case.replace(carry=None), implementation)
        again = cases.infer(case.replace(carry=carry), implementation)
    assert dtypes((carry, outputs, again)) == {promoted}
    want = cases.run_reference(case.replace(carry=jax.device_get(carry)))
    cases.assert_close(again, want[:2], cases.TOLERANCES[promoted][0])


@pytest.mark.parametrize("given", [None, "float16", "bfloat16", "float32"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_the_carry_comes_back_in_its_own_type(implementation, dtype, given):
    case = cases.draw(LSTMSpec(3, 5), dtype=dtype)
    carry = given and cast(case.carry, given)
    final, outputs = jax.eval_shape(
        cases.layer(case, implementation), case.params, case.inputs, carry
    )
    assert (dtypes(final), dtypes(outputs)) == ({given or "float32"}, {dtype})


@cases.on("xla", "cpu", "hoisted")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("checkpoint_every", [None, 1])
def test_half_types_keep_their_state_in_float32(implementation, dtype, checkpoint_every):
    """With its gates wide open this LSTM adds 0.01 to c each step. In bfloat16 that stops at 4."""
    spec = LSTMSpec(1, 1)
    bias, zeros = np.float32([30, 30, 0.01, 30]), np.zeros((4, 1))
    params = cast((jax_rnn.CellParams(zeros, zeros, bias, zeros[:, 0], None, None),), dtype)
    inputs, start = cast((np.zeros((1000, 1)), np.zeros(1)), dtype)
    run = functools.partial(
        jax_rnn.rnn, implementation=implementation, checkpoint_every=checkpoint_every
    )
    (carry,), _ = jax.jit(run)(spec, params, inputs, (jax_rnn.LSTMCarry(start, start),))
    assert float(np.asarray(carry.c)[0]) == pytest.approx(10, abs=0.07)


@cases.on("xla", "cpu", "hoisted")
def test_an_empty_row_keeps_a_float32_carry_exactly_beside_half_weights(implementation):
    case = cases.draw(LSTMSpec(3, 5), dtype="bfloat16").with_steps(seq_lengths=[0, 0, 0])
    case = case.replace(carry=cases.draw(case.spec).carry)
    chex.assert_trees_all_equal(cases.infer(case, implementation)[0], case.carry)


def test_more_steps_than_sixteen_bits_count(implementation):
    if implementation == "cuda" and jax.default_backend() == "cpu":
        pytest.skip("the simulator would take minutes")
    inputs = np.ones((65_536, 1), np.float32)
    _, outputs = jax_rnn.rnn(*cases.sum_cell(), inputs, implementation=implementation)
    np.testing.assert_array_equal(np.ravel(outputs), np.arange(1, 65_537))
