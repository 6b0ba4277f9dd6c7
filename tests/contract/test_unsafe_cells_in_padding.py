"""A padded batch's gradient is the sum of its rows' own, for cells that are not finite at zero."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rnn_cases as cases
from jax import lax
from own_scan import H, W, X, scan, twice
from rnn_cases import TOLERANCES, assert_close

import jax_rnn
from jax_rnn import decoding

GRADIENT = TOLERANCES["float32"][1]
MASK = np.bool_([[1, 1, 1, 1, 1, 1], [0, 1, 0, 1, 0, 0], [0] * 6, [1, 1, 0, 0, 0, 0]])
PADDED = np.where(MASK[..., None], X, np.nan)
COMPILED = cases.on("xla", "cpu", "hoisted")


def unit(v):
    return v / jnp.linalg.norm(v, axis=-1, keepdims=True)


CELLS = {
    "inputs": lambda w, h, x: twice(jnp.tanh(h @ w + unit(x @ w))),
    "carry": lambda w, h, x: twice(unit(h @ w * x)),
    "before": lambda w, h, x: twice(jnp.tanh(h @ w + unit(jnp.sort(x @ w)))),
    "after": lambda w, h, x: (jnp.tanh(h @ w + x), unit(jnp.sort(x * h))),
}
# These run as the scan, and still treat their rows apart.
AWKWARD = {
    "cumsum": lambda v: jnp.cumsum(v, -1),
    "gather": lambda v: v + jnp.take_along_axis(v, v.argmax(-1, keepdims=True), -1),
    "heads": lambda v: jnp.sort(v.reshape(-1, 4)).reshape(v.shape),
    "loop": lambda v: lax.fori_loop(0, 2, lambda _, y: jnp.sin(y), v),
    "convolution": lambda v: lax.conv(v[:, None], W[None, :1, :3], (1,), "SAME")[:, 0],
    "solve": lambda v: jnp.linalg.solve(np.eye(16) + v[:, None] * v[..., None] / 9, v[..., None])[
        ..., 0
    ],
}


def total(results):
    return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(results))


def row_by_row(cell, w, h, x, mask=MASK, reverse=False):
    def of_row(b):
        steps = x[b : b + 1, np.flatnonzero(mask[b])[:: -1 if reverse else 1]]
        return scan(functools.partial(cell, w), h[b : b + 1], steps)

    return total(list(map(of_row, range(len(h)))))


def assert_sum_of_rows(cell, mask=MASK, reverse=False, **options):
    def padded(w, h, x):
        step = functools.partial(cell, w)
        return total(jax_rnn.unroll(step, h, x, mask=mask, reverse=reverse, **options))

    alone = functools.partial(row_by_row, cell, mask=mask, reverse=reverse)
    want = jax.jit(jax.value_and_grad(alone, (0, 1, 2)))(W, H, X)
    assert_close(jax.jit(jax.value_and_grad(padded, (0, 1, 2)))(W, H, PADDED), want, GRADIENT)


@COMPILED
@pytest.mark.parametrize("name", CELLS)
def test_a_cell_that_normalizes(name, implementation):
    assert_sum_of_rows(CELLS[name], implementation=implementation)


@COMPILED
@pytest.mark.parametrize(
    "options",
    [{"reverse": True, "checkpoint_every": 2}, {"mask": MASK & False}, {"padding_value": 0}],
    ids=["backward in chunks", "all rows empty", "padding_value"],
)
def test_whatever_the_options(options, implementation):
    assert_sum_of_rows(CELLS["inputs"], **options, implementation=implementation)


@pytest.mark.parametrize("name", AWKWARD)
def test_a_cell_that_cannot_be_compiled(name):
    assert_sum_of_rows(lambda w, h, x: twice(unit(AWKWARD[name](jnp.tanh(h @ w) * x))))


@COMPILED
def test_a_row_may_end_outside_the_cells_domain(implementation):
    def level(rate):
        def drain(level, _):
            return level - rate * jnp.sqrt(level), None

        options = {"length": 3, "seq_lengths": [1, 2], "implementation": implementation}
        return jax_rnn.unroll(drain, np.float32([1, 16]), None, **options)[0].sum()

    want = jax.grad(lambda r: (1 - r) + (16 - 4 * r) - r * jnp.sqrt(16 - 4 * r))(2.0)
    assert_close(jax.grad(level)(2.0), want)


@COMPILED
def test_an_empty_row_may_have_constants_that_are_not_safe(implementation):
    lengths = np.int32([6, 2, 0, 3])

    def loss(w, lengths, mask):
        def cell(h, x):
            return twice(jnp.tanh(h @ w + x) / lengths[:, None])

        return total(jax_rnn.unroll(cell, H, X, mask=mask, implementation=implementation))

    gradient, mask = jax.jit(jax.grad(loss)), np.arange(6) < lengths[:, None]
    assert_close(gradient(W, lengths, mask), gradient(W, np.maximum(lengths, 1), mask), GRADIENT)


@COMPILED
def test_the_first_real_step_may_start_from_a_reset(implementation):
    def loss(w, h, **options):
        step = functools.partial(CELLS["carry"], w)
        return total(jax_rnn.unroll(step, h, PADDED, mask=MASK, **options)[1])

    resets = np.arange(6) == np.zeros((4, 1))
    options = {"resets": resets, "reset_carry": H, "implementation": implementation}
    want = jax.grad(loss)(W, H, implementation="xla")
    assert_close(jax.grad(loss)(W, 0 * H, **options), want, GRADIENT)


def test_higher_derivatives_and_export_of_the_compiled_loop():
    def loss(w, implementation):
        step = functools.partial(CELLS["carry"], w)
        return total(jax_rnn.unroll(step, H, PADDED, mask=MASK, implementation=implementation))

    def second(f):
        return jax.jit(lambda w: jax.jvp(jax.grad(f), (w,), (w,)))

    want = second(lambda w: row_by_row(CELLS["carry"], w, H, X))(W)
    assert_close(jax.export.export(second(lambda w: loss(w, None)))(W).call(W), want, GRADIENT)


def test_with_jit_disabled():
    def loss(w):
        step = functools.partial(CELLS["inputs"], w)
        return total(jax_rnn.unroll(step, H, PADDED[:, :2], mask=MASK[:, :2]))

    want = jax.grad(loss)(W)
    with jax.disable_jit():
        assert_close(jax.grad(loss)(W), want, GRADIENT)


@COMPILED
@pytest.mark.parametrize("steps", [6, 1])
def test_a_custom_spec(steps, implementation):
    spec = jax_rnn.CustomSpec(16, 16, init_fn=lambda *_: W, step_fn=CELLS["inputs"])
    x, mask = PADDED[:, :steps], MASK[:, :steps]

    def loss(w):
        return total(jax_rnn.rnn(spec, (w,), x, (H,), mask=mask, implementation=implementation))

    want = jax.grad(lambda w: row_by_row(CELLS["inputs"], w, H, X, mask))(W)
    assert_close(jax.grad(loss)(W), want, GRADIENT)


@COMPILED
def test_an_activation_function(implementation):
    spec = jax_rnn.GRUSpec(16, 16, bias=False, activation_fn=unit)
    params = jax_rnn.init(jax.random.key(0), spec)

    def loss(params, x, **options):
        return total(jax_rnn.rnn(spec, params, x, implementation=implementation, **options)[1])

    got = jax.grad(loss)(params, X[:2], mask=np.bool_([[0, 0, 1, 1, 1, 1], [0] * 6]))
    assert_close(got, jax.grad(loss)(params, X[:1, 2:]), GRADIENT)


@pytest.mark.parametrize("padding_value, shown", [(None, 0), (2, 2)])
@pytest.mark.parametrize(
    "mix", [lambda x: x.sum(0) + 0 * x, lambda x: x[::-1], lambda x: np.float32([[1, 1]] * 2) @ x]
)
def test_a_cell_that_mixes_rows_is_shown_zeros_or_the_padding_value(mix, padding_value, shown):
    x, options = np.float32([[[3], [4]], [[5], [6]]]), {"padding_value": padding_value}
    outputs = jax_rnn.unroll(lambda h, x: (h, mix(x)), x[:, 0], x, seq_lengths=[2, 1], **options)[1]
    assert outputs[0, 1] == mix(np.float32([[4], [shown]]))[0]


def test_a_rollout_has_the_gradient_of_a_loop_that_breaks():
    start = np.float32([[1.0], [9.0], [0.2]])

    def step(rate, level, inflow):
        return twice(level + inflow - rate * jnp.sqrt(level))

    def feed(gain, y):
        return gain * jnp.sqrt(y)

    def looped(rate, gain):
        outputs = []
        for level in start:
            inflow = 0.0
            for _ in range(6):
                level, y = step(rate, level, inflow)
                outputs.append(y[0])
                if y[0] <= 0:
                    break
                inflow = feed(gain, y)
        return sum(outputs)

    def rolled(rate, gain):
        return decoding.rollout(
            jax.random.key(0), functools.partial(step, rate), start, 0 * start, max_steps=6,
            feed_fn=lambda key, y, _: feed(gain, y), stop_fn=lambda y: y[:, 0] <= 0,
        ).outputs.sum()  # fmt: skip

    got, want = (jax.value_and_grad(f, (0, 1))(0.6, 0.05) for f in (rolled, looped))
    assert_close(got, want, GRADIENT)


@pytest.mark.parametrize("step_key", [None, jax.random.key(1)], ids=["plain", "with a key"])
def test_scheduled_sampling(step_key):
    lengths = [6, 2, 0, 3]

    def loss(w):
        def step(h, x, *key):
            h = jnp.sort(h)[:, :1] * 0 + h  # So that it runs as the scan.
            return CELLS["inputs"](w, h, x + sum(0 * jax.random.normal(k) for k in key))

        return total(
            decoding.scheduled_sample(
                jax.random.key(0), step, H, X, probability=0, seq_lengths=lengths,
                sample_fn=lambda key, y: y, step_key=step_key,
            )[:3:2]
        )  # fmt: skip

    mask = np.arange(6) < np.array(lengths)[:, None]
    want = jax.grad(lambda w: row_by_row(CELLS["inputs"], w, H, X, mask))(W)
    assert_close(jax.grad(loss)(W), want, GRADIENT)
