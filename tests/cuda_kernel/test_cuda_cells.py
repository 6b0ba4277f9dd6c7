"""The generated source computes what the scan does, whatever the cell and the plan."""

import functools
from pathlib import Path

import cell_fuzz
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rnn_cases
from cuda_kernel import simulation
from cuda_kernel.cells import arrays_of_gated, assert_like_scan, gated, normal, unrolled
from jax import lax

import jax_rnn
from jax_rnn._backends.cuda import planner
from jax_rnn._backends.cuda.layout import Link
from jax_rnn._compiler.ir.operations import OPERATIONS

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).parents[2])
    from benchmarks import cell_zoo

LINKS = list(simulation.PLANS)
NOT_OF_FLOATS = {
    "and",
    "bitcast",
    "clamp",
    "clz",
    "convert",
    "not",
    "or",
    "population_count",
    "select_n",
    "xor",
}
NOT_OF_FLOATS |= {"shift_left", "shift_right_arithmetic", "shift_right_logical"}


@pytest.mark.parametrize(
    "number", range(len(cell_zoo.CELLS)), ids=lambda n: cell_zoo.CELLS[n].__name__
)
def test_the_zoo(number):
    cell, rng = cell_zoo.CELLS[number](9, 3, 36), np.random.default_rng(number)
    flags = {"mask": rng.random((9, 4)) < 0.8, "resets": rng.random((9, 4)) < 0.2}
    carry = jax.tree.map(lambda leaf: abs(normal(*leaf.shape)) + 0.5, cell.carry)
    with planner.forced(team=3, link=(Link.CLUSTER, Link.MAIL)[number % 2]):
        assert_like_scan(cell.step, cell.params, carry, normal(9, 4, 3), **flags)


def is_taken(drawn):
    """The grammar also has lookups and the like, which it hands on."""
    try:
        line = cell_fuzz.call(drawn, "cuda", jax_rnn.explain_unroll)(*cell_fuzz.arrays(drawn))
    except ValueError:
        return False
    return "gradients are" not in line


@pytest.mark.parametrize("number", range(4))
def test_drawn_cells(link, number):
    first = 400 + 100 * LINKS.index(link) + 20 * number
    cell_fuzz.check(next(filter(is_taken, map(cell_fuzz.draw, range(first, first + 20)))), "cuda")


def shifted(w, h, x):
    h = jnp.tanh(jnp.roll(h, 1, -1) @ w + 0.5 * jnp.roll(h, -3, -1) + x)
    return h, h[:, 5:17]


def grouped(w, h, x):
    groups = (h @ w + x).reshape(len(h), 20, 2)
    groups = (
        jax.nn.softmax(groups, -1)
        + groups.min(1, keepdims=True)
        + groups.sum((1, 2))[:, None, None] / 9
    )
    h = jnp.tanh(groups.swapaxes(1, 2).reshape(h.shape))
    return h, h


def with_scalars(w, h, x):
    size = jax.nn.sigmoid(h @ w[:, :1])
    wide = jnp.tanh(jnp.concatenate([size, h[:, :7] + x[:, :7]], -1) @ w[:8])
    h = size * wide + h.max(-1, keepdims=True) / 4 - jnp.any(h > 1.5, -1, keepdims=True)
    return h, size


@pytest.mark.parametrize("step", [shifted, grouped, with_scalars])
def test_columns_that_do_not_line_up(link, step):
    assert_like_scan(step, normal(40, 40, scale=0.2), normal(3, 40), normal(3, 4, 40))


def test_parts_of_a_carry_may_swap_or_stand_still():
    def step(w, carry, x):
        a, b, still, _ = carry
        return (b, a + still * x * w, still, x), a

    carry = tuple(normal(3, 70, seed=seed) for seed in range(4))
    assert_like_scan(step, normal(70), carry, normal(3, 4, 70))


@pytest.mark.parametrize("old", [lambda h: h, lax.stop_gradient])
def test_a_maximum_is_found_again_by_its_gradient(old):
    def step(w, h, x):
        soft = jnp.tanh(jnp.exp(x * w) + x * x)
        h = 0.3 * h + jnp.maximum(old(0.5 * jnp.sin(h) + 0.5), soft) + soft.max(-1, keepdims=True)
        return h, h

    assert_like_scan(step, normal(50), normal(4, 50), normal(4, 6, 50, scale=0.5))


@pytest.mark.parametrize(
    "plan",
    [
        {"team": 1, "rows": 16, "registers": 0},
        {"team": 1, "rows": 8, "registers": 48},
        {"team": 5, "rows": 16, "link": Link.CLUSTER, "registers": 8},
        {"team": 16, "rows": 8, "link": Link.CLUSTER},
        {"team": 35, "rows": 8, "link": Link.MAIL},
    ],
    ids=str,
)
def test_any_plan(plan):
    def normed(w, h, x):
        return gated(w, h * lax.rsqrt(jnp.mean(h * h, -1, keepdims=True)), x)

    rows = 19 if plan["team"] < 16 else 2
    with planner.forced(**plan):
        assert_like_scan(normed, *arrays_of_gated(70, rows, 3), reverse=True)


def test_teams_that_wait_for_mail_take_several_tiles_and_sets_of_weights_each():
    arrays = [np.stack([a, a[::-1], 0.5 * a]) for a in arrays_of_gated(rows=11, steps=3)]
    with simulation.settings(multiprocessors=5):
        emitter = simulation.new_emitter()
        with simulation.installed("mail", emitter):
            got = jax.device_get(jax.jit(jax.vmap(unrolled(gated, "cuda")))(*arrays))
    rnn_cases.assert_close(got, jax.vmap(unrolled(gated, "xla"))(*arrays))


def test_default_products_are_tf32_and_repeat_to_the_bit(link):
    arrays = arrays_of_gated(40, steps=3)
    with jax.default_matmul_precision(None):
        got, expected = assert_like_scan(gated, *arrays, tolerances=(2**-9, 2**-8))
        run = jax.jit(unrolled(gated, "cuda"))
        np.testing.assert_array_equal(run(*arrays)[1], run(*arrays)[1])
    assert abs(got[0][1] - expected[0][1]).max() > 1e-5


@pytest.mark.parametrize(
    "dtype, link", [("bfloat16", "cluster"), ("float16", "mail")], indirect=["link"]
)
def test_a_cell_in_a_half_type(dtype, link):
    arrays = [jnp.asarray(a, dtype) for a in arrays_of_gated(40, steps=3)]
    assert_like_scan(gated, *arrays, tolerances=rnn_cases.TOLERANCES[dtype])
    cell = functools.partial(gated, arrays[0])
    assert f"{dtype} products" in jax_rnn.explain_unroll(cell, *arrays[1:], implementation="cuda")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_layer_on_half_arrays_multiplies_in_their_type(dtype):
    case = rnn_cases.draw(jax_rnn.GRUSpec(3, 20), dtype=dtype)
    with jax.default_matmul_precision(None):
        line = jax_rnn.explain(case.spec, case.params, case.inputs, implementation="cuda")
        assert f"{dtype} products" in line
        rnn_cases.assert_outcome(rnn_cases.train(case, "cuda"), rnn_cases.expected(case), dtype)


def test_a_nan_stays_in_its_row_and_its_head(link):
    def step(w, h, x):
        h = jnp.einsum("bhi,hio->bho", h.reshape(-1, 2, 9), w).reshape(h.shape) + x
        return h, h

    arrays = normal(2, 9, 9, scale=0.3), normal(3, 18), normal(3, 4, 18)
    arrays[2][1, 1, 0], arrays[2][2, 2, 17] = np.nan, np.inf
    got, expected = (unrolled(step, name)(*arrays)[1] for name in ("cuda", "xla"))
    np.testing.assert_allclose(got, expected, atol=1e-5)


@pytest.mark.filterwarnings("ignore:overflow")
def test_every_operation_on_ordinary_and_special_numbers():
    special = [
        0,
        -0.0,
        0.5,
        -0.5,
        1,
        -1,
        1.5,
        2.5,
        -3.7,
        0.1,
        20,
        -100,
        1e30,
        np.inf,
        -np.inf,
        np.nan,
    ]
    a, b = (np.float32(grid) for grid in np.meshgrid(special, special))
    integers = {"integer_pow": [(-3,), (0,), (6,)], "reduce_precision": [(8, 7), (5, 10), (4, 23)]}

    def results(a, b):
        yield from (
            lax.clamp(b, a, b + 1),
            lax.select(a < b, a, b),
            (a > 0) ^ ~(b > 0) | (a > b) & (b > 1),
        )
        yield from (a.astype(jnp.bfloat16), a.astype(jnp.float16), a.astype(bool))
        for name in sorted(OPERATIONS.keys() - NOT_OF_FLOATS):
            operation = OPERATIONS[name]
            for extra in integers.get(name, [()]):
                yield operation.function(*(a, b)[: operation.arity], *extra)

    for half in (slice(0, None, 2), slice(1, None, 2)):  # All at once would be too many arrays.

        def step(_, carry, x, half=half):
            return (carry[0], [made.astype("f") for made in results(carry[0], x)][half]), None

        arrays = None, (a, [b for _ in results(a, b)][half]), b[:, None].repeat(2, 1)
        got, expected = (unrolled(step, name)(*arrays)[0][1] for name in ("cuda", "xla"))
        np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("spec", [jax_rnn.MinGRUSpec(3, 300), jax_rnn.LRUSpec(3, 9)], ids=type)
def test_the_linear_cells_have_no_product_and_no_exchange(spec):
    params, inputs = jax_rnn.init(jax.random.key(0), spec), normal(3, 5, 3)
    line = jax_rnn.explain(spec, params, inputs, implementation="cuda")
    assert "no product" in line and "cluster" not in line and "global memory" not in line

    def gradient(name):
        return jax.grad(lambda p: jax_rnn.rnn(spec, p, inputs, implementation=name)[1].var())

    rnn_cases.assert_gradients_close(*(jax.jit(gradient(n))(params) for n in ("cuda", "xla")))


def test_a_complex_linear_scan():
    a, b = (normal(3, 6, 5, scale=0.5, seed=n) + 1j * normal(3, 6, 5, scale=0.5) for n in (1, 2))
    run = functools.partial(jax_rnn.linear_scan, a, b, seq_lengths=[6, 0, 3], reverse=True)
    np.testing.assert_allclose(
        run(implementation="cuda")[1], run(implementation="xla")[1], atol=1e-5
    )
