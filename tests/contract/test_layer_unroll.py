"""`unroll` keeps the layers' contract for a user's own cell."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rnn_cases as cases

import jax_rnn


def add(total, x):
    return total + x, total + x


def lists(tree):
    return jax.tree.map(lambda leaf: np.asarray(leaf).tolist(), tree)


@pytest.mark.parametrize("reverse", [False, True], ids=["forward", "reverse"])
@pytest.mark.parametrize("checkpoint_every", [None, 3])
def test_own_cell_matches_reference(reverse, checkpoint_every):
    def run(case, params, inputs, carry):
        ((w_ih, w_hh, b_ih, b_hh, *_),) = params

        def cell(carry, x):
            h = jnp.tanh(x @ w_ih.T + b_ih + carry[0] @ w_hh.T + b_hh)
            return (h,), h

        options = {"reverse": reverse, "checkpoint_every": checkpoint_every}
        return jax_rnn.unroll(cell, carry, inputs, **case.steps, **options)

    @jax.jit
    def train(case):
        values, pull = jax.vjp(functools.partial(run, case), case.params, case.inputs, case.carry)
        return values, pull(case.cotangent)

    for seed in range(5):
        spec = jax_rnn.ElmanSpec(3, 5, reverse=reverse)
        case = cases.draw(spec, 6, 7, cases.STEP_ARGUMENTS, seed=seed)
        with jax.default_matmul_precision("highest"):
            cases.assert_outcome(train(case.with_padding(np.nan)), cases.expected(case))


def test_pytrees_of_any_type_and_rank():
    def cell(carry, x):
        carry = {"count": carry["count"] + x["token"], "grid": carry["grid"] + x["grid"]}
        return carry, (carry["count"], carry["count"] > 0, None)

    carry = {"count": np.int32([5, 5]), "grid": np.zeros((2, 1, 2), np.float32)}
    inputs = {"token": np.int32([[1, 2, 3]] * 2), "grid": np.ones((2, 3, 1, 2), np.float32)}
    carry, outputs = jax_rnn.unroll(cell, carry, inputs, seq_lengths=[3, 1])
    assert lists(carry) == {"count": [11, 6], "grid": [[[3, 3]], [[1, 1]]]}
    assert lists(outputs) == ([[6, 8, 11], [6, 0, 0]], [[True] * 3, [True, False, False]], None)
    assert [leaf.dtype.name for leaf in jax.tree.leaves(outputs)] == ["int32", "bool"]


def test_random_keys_in_the_carry_and_the_inputs():
    def cell(key, other):
        return jax.random.fold_in(key, 1), jax.random.bits(other)

    def run(keys, others):
        return jax_rnn.unroll(cell, keys, others, mask=np.bool_([1, 0, 1]), batch_ndim=0)

    key, others = jax.random.key(0), jax.random.split(jax.random.key(1), 3)
    final, outputs = jax.jit(run)(key, others)
    assert final == jax.random.fold_in(jax.random.fold_in(key, 1), 1)
    assert lists(outputs) == lists([jax.random.bits(others[0]), 0, jax.random.bits(others[2])])


@pytest.mark.parametrize(
    "reverse, outputs, final", [(False, [11, 13, 103, 107], 107), (True, [103, 102, 17, 14], 103)]
)
def test_a_reset_goes_to_reset_carry(reverse, outputs, final):
    def run(reset_carry):
        x, resets = np.float32([[1, 2, 3, 4]]), np.bool_([[0, 0, 1, 0]])
        options = {"resets": resets, "reset_carry": reset_carry, "reverse": reverse}
        return jax_rnn.unroll(add, np.float32([10]), x, **options)

    assert lists(jax.jit(run)(np.float32([100]))) == ([final], [outputs])
    assert lists(jax.jit(jax.grad(lambda r: run(r)[1].sum()))(np.float32([100]))) == [2]


def test_reset_carry_may_be_a_key_or_a_scalar_but_is_never_truncated():
    def final(carry, reset_carry):
        options = {"resets": [0, 1], "reset_carry": reset_carry, "batch_ndim": np.int64(0)}
        return jax_rnn.unroll(lambda carry, x: (carry, x), carry, np.ones(2), **options)[0]

    key, number = final((jax.random.key(0), np.float16([1, 2])), (jax.random.key(1), 3))
    assert key == jax.random.key(1) and lists(number) == [3, 3] and number.dtype == np.float16
    with pytest.raises(TypeError, match=r"reset_carry.*float32.*int32"):
        final(np.int32(0), 0.7)


@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("batch_shape", [(), (4,), (2, 3)], ids=str)
def test_batch_axes_and_time_major(batch_shape, time_major):
    rng, axis = np.random.default_rng(0), 0 if time_major else len(batch_shape)
    shape = (*batch_shape[:axis], 4, *batch_shape[axis:])
    x, mask = np.float32(rng.integers(1, 9, shape)), rng.random(shape) < 0.6
    options = {"mask": mask, "batch_ndim": len(batch_shape), "time_major": time_major}
    got = jax_rnn.unroll(add, np.zeros(batch_shape, np.float32), x, **options)
    assert lists(got) == lists(((x * mask).sum(axis), (x * mask).cumsum(axis) * mask))


def test_a_skipped_step_shows_the_cell_zeros():
    """Were the cell shown the padding, its square's gradient would be 0 * inf."""

    def loss(weight, x):
        def cell(total, x):
            return add(total, weight * x * x)

        return jax_rnn.unroll(cell, np.float32([0]), x, seq_lengths=[1])[0].sum()

    gradients = jax.jit(jax.grad(loss, (0, 1)))(2.0, np.float32([[3, np.inf, np.nan]]))
    assert lists(gradients) == (9, [[12, 0, 0]])


@pytest.mark.parametrize("shape", [(2, 0), (0, 3)], ids=["no_steps", "no_rows"])
@pytest.mark.parametrize("checkpoint_every", [None, 2])
def test_nothing_to_run(shape, checkpoint_every):
    start, flags = np.full(shape[0], 7, np.float32), np.ones(shape, bool)
    options = {"mask": flags, "resets": flags, "checkpoint_every": checkpoint_every}
    run = jax.jit(functools.partial(jax_rnn.unroll, add, **options))
    carry, outputs = run(start, np.ones(shape, np.float32))
    assert lists(carry) == lists(start) and outputs.shape == shape


def test_lengths_are_refused_when_concrete_and_clamped_when_traced():
    def run(lengths):
        start, x = np.float32([0, 0]), np.ones((2, 4), np.float32)
        return jax_rnn.unroll(add, start, x, seq_lengths=lengths)[0]

    with pytest.raises(ValueError, match="seq_lengths"):
        run(np.int32([-1, 9]))
    assert lists(jax.jit(run)(np.int32([-1, 9]))) == [0, 4]


def test_checkpointing_never_shows_the_cell_a_step_that_is_not_there():
    """With no padding the cell need not be finite at zero, whatever the chunks' size."""

    def loss(weight):
        def cell(total, x):
            return add(total, weight / x)

        x = np.float32([[1, 2, 4, 8, 8]])
        return jax_rnn.unroll(cell, np.float32([0]), x, checkpoint_every=3)[0].sum()

    assert lists(jax.jit(jax.value_and_grad(loss))(3.0)) == (6, 2)
