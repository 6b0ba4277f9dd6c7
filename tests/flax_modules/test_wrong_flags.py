"""A negative or NaN flag is refused where it is known, and makes its row NaN where it is traced."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rnn_cases as cases
from flax import nnx

import jax_rnn
import jax_rnn.linen
import jax_rnn.nnx
from jax_rnn import GRUSpec, LSTMSpec, attention, decoding, research

CASE = cases.draw(GRUSpec(3, 5), 2, 4)
SPEC, PARAMS, X = CASE.spec, CASE.params, CASE.inputs
KEY = jax.random.key(0)


def running_sum(**options):
    return jax_rnn.unroll(lambda h, x: (h + x, h + x), np.zeros((2, 3), "f"), X, **options)


def time_major(**flags):
    flags = {name: array.T for name, array in flags.items()}
    cell, inputs = lambda h, x: (h + x, h + x), X.swapaxes(0, 1)
    final, outputs = jax_rnn.unroll(cell, np.zeros((2, 3), "f"), inputs, **flags, time_major=True)
    return final, outputs.swapaxes(0, 1)


def one_step(mask=None, resets=None):
    mask, reset = (None if flags is None else flags[:, 2] for flags in (mask, resets))
    return jax_rnn.step(SPEC, PARAMS, CASE.carry, X[:, 0], mask=mask, reset=reset)


def in_linen(module, **flags):
    return module.init_with_output(KEY, X, **flags, return_carry=True)[0]


class Counting(nnx.SimpleCell):
    """It changes its state, so Flax's scan runs it."""

    def __init__(self):
        super().__init__(3, 5, rngs=nnx.Rngs(0))
        self.count = nnx.BatchStat(jnp.zeros(()))

    def __call__(self, carry, x):
        self.count[...] += 1
        return super().__call__(carry, x)


def in_flaxs_scan(**flags):
    layer = jax_rnn.nnx.RNN(Counting(), reverse=True, return_carry=True)
    return layer(X, initial_carry=CASE.carry[0], **flags)


ENTRIES = {
    "rnn": functools.partial(jax_rnn.rnn, SPEC, PARAMS, X),
    "packed": lambda **flags: jax_rnn.rnn(SPEC, jax_rnn.pack(SPEC, PARAMS), X, **flags),
    "research": functools.partial(research.rnn, SPEC, PARAMS, X, return_carries=True),
    "step": one_step,
    "unroll": running_sum,
    "time_major": time_major,
    "linear_scan": functools.partial(jax_rnn.linear_scan, 0.5, X),
    "associative": functools.partial(jax_rnn.linear_scan, 0.5j, X, implementation="associative"),
    "stack": functools.partial(in_linen, jax_rnn.linen.GRU(5)),
    "stock_cell": functools.partial(in_linen, jax_rnn.linen.RNN(nn.GRUCell(5), reverse=True)),
    "any_cell": functools.partial(in_linen, jax_rnn.linen.RNN(nn.MGUCell(5))),
    "flaxs_scan": in_flaxs_scan,
}
WRONG = [np.float32(-np.inf), np.float16(-1e4), np.float32(-0.5), np.int8(-1), np.float32("nan")]


def flags_with(value):
    return np.array([[0, 0, value, 0], [1, 0, 2, 1]], value.dtype)


def assert_only_the_first_row_is_nan(results, expected):
    for got, want in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
        assert got.dtype == want.dtype and np.isnan(got[0]).all()
        np.testing.assert_allclose(got[1], want[1], atol=1e-6)


@pytest.mark.parametrize("name", ["mask", "resets"])
@pytest.mark.parametrize("entry", ENTRIES)
def test_known_flags_are_refused(entry, name):
    for value in WRONG:
        with pytest.raises(ValueError, match=rf"`{name.rstrip('s')}s?` holds (-|nan).*== 0"):
            jax.eval_shape(functools.partial(ENTRIES[entry], **{name: flags_with(value)}))


@pytest.mark.parametrize("name, value", [("mask", WRONG[0]), ("resets", WRONG[3])])
@pytest.mark.parametrize("entry", ENTRIES)
def test_traced_flags_make_their_row_nan(entry, name, value):
    run, flags = jax.jit(ENTRIES[entry]), flags_with(value)
    assert_only_the_first_row_is_nan(run(**{name: flags}), run(**{name: flags > 0}))


@cases.on("xla", "cpu", "cudnn", "hoisted")
def test_every_implementation_gives_nan_in_values_and_gradients(implementation):
    case = cases.draw(LSTMSpec(3, 5, bidirectional=True), 2, 4)

    @jax.jit
    def run(mask):
        layer = cases.layer(case, implementation, mask=mask)
        results, back = jax.vjp(layer, case.params, case.inputs)
        return results, back(jax.tree.map(jnp.ones_like, results))[0]

    for value in (WRONG[0], WRONG[-1]):
        (results, gradients), expected = run(flags_with(value)), run(flags_with(value) > 0)
        assert_only_the_first_row_is_nan(results, expected[0])
    gradients = run(np.float32([[1, 1, -1, 1], [1, 1, 1, 1]]))[1]
    assert np.isnan(gradients[0].w_ih).all()


def test_a_cell_that_steps_with_numbers_for_flags_is_still_compiled():
    def cell(carry, x):
        return jax_rnn.step(SPEC, PARAMS, carry, x[0], reset=x[1], implementation="xla")

    def run(flags):
        return jax_rnn.unroll(cell, CASE.carry, (X, flags), implementation="cpu")[1][:, 2:]

    flags = flags_with(np.int32(-1))
    assert_only_the_first_row_is_nan(run(flags), run(flags > 0))


def test_traced_zeros_skip_every_step_and_make_no_nan():
    with jax.debug_nans(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        carry, outputs = jax.jit(ENTRIES["rnn"])(CASE.carry, mask=np.float32([[0, -0.0] * 2] * 2))
    assert not outputs.any()
    np.testing.assert_array_equal(carry, CASE.carry)


@pytest.mark.parametrize("entry", ["rnn", "unroll", "linear_scan"])
def test_booleans_cost_no_check(entry):
    def makes_nan(dtype):
        flags = np.ones((2, 4), dtype)
        return "nan" in str(jax.make_jaxpr(ENTRIES[entry])(mask=flags, resets=flags))

    assert makes_nan(np.int32) and not makes_nan(bool)


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize(
    "alignment", ["softmax", "hardmax", attention.Monotonic(), attention.Monotonic(hard=True)]
)
def test_attention(alignment, by_hand):
    spec = attention.Luong(3, 3, alignment=alignment)
    params = attention.init(KEY, spec)

    def attend(mask):
        memory = attention.prepare(spec, params, X, mask=None if by_hand else mask)
        memory = memory._replace(mask=mask) if by_hand else memory
        return attention.attend(spec, params, memory, X[:, 0])

    mask = flags_with(WRONG[0])
    with pytest.raises(ValueError, match="mask` holds -inf"):
        attend(mask)
    # Hard alignments may hold only 0 and 1, whatever the scores, so only their context is NaN.
    first = int(alignment in ("hardmax", attention.Monotonic(hard=True)))
    assert_only_the_first_row_is_nan(jax.jit(attend)(mask)[first:], attend(mask > 0)[first:])


@pytest.mark.parametrize("dropped", [-np.inf, -1e4])
def test_a_loss_takes_negative_weights_but_no_additive_mask(dropped):
    loss = functools.partial(decoding.sequence_loss, X, np.zeros((2, 4), int), divide_by="count")
    mask = np.float32([[0, 0, 0, dropped], [0, 0, dropped, dropped]])
    with pytest.raises(ValueError, match="`weights == 0`"):
        loss(mask)
    assert np.isnan(jax.jit(loss)(mask))
    for run in (loss, jax.jit(loss)):
        cases.assert_close(run(-np.float32(mask == 0)), -loss(mask == 0))
