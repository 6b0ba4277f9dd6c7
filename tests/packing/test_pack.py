"""`pack`, and calls on packed weights."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rnn_cases
import rounding
from rnn_cases import STEP_ARGUMENTS, assert_close, draw

import jax_rnn
from jax_rnn import ElmanSpec, GRUSpec, LSTMSpec, pack
from jax_rnn._backends import cpu

DTYPES = pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
NARROW = pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
SMALL = draw(LSTMSpec(3, 5), 4, 6)


def packed(case, dtype):
    return case.replace(params=pack(case.spec, case.params, dtype=dtype))


def product(matrix, vectors, dtype, implementation):
    """`vectors @ matrix.T`, through a ReLU cell with a unit for each sign."""
    units, depth = matrix.shape
    spec = ElmanSpec(depth, 2 * units, bias=False, nonlinearity="relu")
    cell = jax_rnn.CellParams(np.concatenate([matrix, -matrix]), np.zeros((2 * units,) * 2, "f"))
    weights = pack(spec, (cell,), dtype=dtype)
    y = np.asarray(jax_rnn.step(spec, weights, None, vectors, implementation=implementation)[1])
    return y[:, :units] - y[:, units:]


def every_way():
    for isa in cpu.instruction_sets():
        with cpu.forced(isa):
            yield "cpu"
    yield "xla"


@DTYPES
@pytest.mark.parametrize(
    "spec, batch, time, steps",
    [
        (LSTMSpec(5, 37, bidirectional=True, peephole=True, forget_bias=1), 7, 5, STEP_ARGUMENTS),
        (GRUSpec(67, 83, reverse=True), 13, 3, ("seq_lengths",)),
        (ElmanSpec(1, 1, bias=False), 1, 2, ()),
    ],
)
def test_each_step_matches_the_reference_in_every_set_and_split(spec, batch, time, steps, dtype):
    case = draw(spec, batch, time, steps).with_padding(np.nan)
    ready = packed(case, dtype)
    for implementation in every_way():
        results = [rnn_cases.infer(ready, implementation)]
        if implementation == "cpu":
            with cpu.forced(cpu.instruction_set(), threads=6, slices=3):
                results.append(jax.block_until_ready(rnn_cases.infer(ready, implementation)))
        for result in results:
            assert_close(result, rounding.run_reference(case, dtype, follow=result[1])[:2])


@NARROW
@rnn_cases.on("xla", "cpu", "hoisted")
@pytest.mark.parametrize(
    "spec",
    [
        LSTMSpec(3, 6, 2, proj_size=4, gate_fn=jax.nn.hard_sigmoid),
        GRUSpec(3, 5, reset_after=False, bidirectional=True),
    ],
)
def test_cells_without_a_hand_written_kernel(spec, dtype, implementation):
    case = draw(spec, 8, 4, ("mask", "resets"))
    outputs = rnn_cases.infer(packed(case, dtype), implementation)[1]
    errors = abs(outputs - rounding.run_reference(case, dtype).outputs).max((1, 2))
    assert np.sort(errors)[-2] < 1e-5  # A rounding may flip in one row.
    assert errors.max() < 0.02


def test_extreme_int8_products_are_exact():
    matrix, vectors = rounding.extreme_factors()
    for implementation in every_way():
        got = product(matrix, vectors, "int8", implementation)
        np.testing.assert_array_equal(got, vectors @ matrix.T)


@pytest.mark.parametrize(
    "dtype, given, seen",
    [
        ("int8", [127, 0.5, 1.5, 2.5, -2.5, 126.5], [127, 0, 2, 2, -2, 126]),
        ("bfloat16", [257, 259, -257, 257.01, 3, 0], [256, 260, -256, 258, 3, 0]),
    ],
)
def test_ties_round_to_even_in_both_factors(dtype, given, seen):
    given, identity = np.float32([given]), np.eye(6, dtype="f")
    for implementation in every_way():
        assert_close(product(identity, given, dtype, implementation)[0], np.float32(seen))
        assert_close(product(given, identity, dtype, implementation)[:, 0], np.float32(seen))


@NARROW
def test_rows_of_any_size_keep_to_themselves(dtype):
    rng = np.random.default_rng(0)
    matrix, vectors = rng.standard_normal((2, 7, 21), np.float32)
    matrix[0] = 0
    vectors *= np.float32([0, 1e-25, 1e30, 1, 1, 1, 1])[:, None]
    vectors[4, 20] = np.uint32(0x7F800001).view("f")  # Rounding its bits would give infinity...
    vectors[5, 3] = np.uint32(0xFFFFFFFF).view("f")  # ...or zero.
    vectors[6, 0] = np.inf
    expected = rounding.rounded(vectors[:4], dtype) @ rounding.rounded(matrix, dtype).T
    for implementation in every_way():
        got = product(matrix, vectors, dtype, implementation)
        np.testing.assert_allclose(got[:4], expected, rtol=1e-4)
        assert np.isnan(got[4:6]).all() and not np.isfinite(got[6]).any()


def test_weights_that_are_not_finite():
    (cell,) = SMALL.params
    for value in (np.nan, np.inf):
        w_ih = cell.w_ih.copy()
        w_ih[2, 1] = value
        params = (cell._replace(w_ih=w_ih),)
        with pytest.raises(ValueError, match=r"params\[0\].w_ih` is not finite"):
            pack(SMALL.spec, params, dtype="int8")
        weights = jax.jit(functools.partial(pack, dtype="int8"))(SMALL.spec, params)
        for way in ("cpu", "xla"):
            y = jax_rnn.step(SMALL.spec, weights, None, SMALL.inputs[0, 0], implementation=way)[1]
            assert np.isnan(y).tolist() == [False, False, True, False, False]


@pytest.mark.parametrize("dtype, bound", [("float32", 1e-5), ("bfloat16", 0.01), ("int8", 0.02)])
def test_errors_are_small_and_do_not_grow(dtype, bound):
    spec = GRUSpec(24, 40, 2, residual=True)
    params = jax_rnn.init(jax.random.key(0), spec)
    inputs = np.random.default_rng(0).standard_normal((20_000, 24), np.float32)
    exact = np.asarray(jax_rnn.rnn(spec, params, inputs)[1])
    error = np.asarray(jax_rnn.rnn(spec, pack(spec, params, dtype=dtype), inputs)[1]) - exact
    first, last = (
        np.linalg.norm(error[s]) / np.linalg.norm(exact[s]) for s in np.s_[:2000, -2000:]
    )
    assert first < bound and last <= 1.1 * first


@DTYPES
def test_a_stream_gives_the_sequence_and_copies_no_weights(dtype):
    case = packed(draw(LSTMSpec(40, 113), 1, 4), dtype)
    step = jax.jit(jax_rnn.step).lower(case.spec, case.params, case.carry, case.inputs[:, 0])
    step, carry, outputs = step.compile(), case.carry, []
    for x in case.inputs.swapaxes(0, 1):
        carry, y = step(case.spec, case.params, carry, x)
        outputs.append(y)
    assert_close((carry, np.stack(outputs, 1)), rnn_cases.infer(case, "cpu"))
    assert step.memory_analysis().temp_size_in_bytes < 4096
    share = sum(a.nbytes for a in jax.tree.leaves(case.params)) / 4 / jax_rnn.params_size(case.spec)
    assert share < {"float32": 1.05, "bfloat16": 0.55, "int8": 0.3}[dtype]


def test_a_cell_that_steps_on_packed_weights_keeps_them_packed():
    case = packed(draw(LSTMSpec(12, 20), 4, 5), "int8")
    arguments = functools.partial(jax_rnn.step, case.spec, case.params), case.carry, case.inputs
    assert_close(jax_rnn.unroll(*arguments), rnn_cases.infer(case, "cpu"))
    assert "packed_product" in jax_rnn.explain_unroll(*arguments, verbose=True)
    assert_close(jax_rnn.unroll(*arguments, implementation="hoisted"), rnn_cases.infer(case, "cpu"))


def test_vmap_over_weights_and_rows():
    cases = [draw(LSTMSpec(3, 5, peephole=True), 2, 4, ("resets",), seed=seed) for seed in range(3)]

    def run(case):
        return rnn_cases.infer(packed(case, "int8"), "cpu")

    expected = rnn_cases.stack(map(run, cases))
    assert_close(jax.jit(jax.vmap(run))(rnn_cases.stack(cases)), expected)
    first = packed(cases[0], "int8")
    by_row = jax.vmap(lambda x, c, r: jax_rnn.rnn(first.spec, first.params, x, c, resets=r))
    assert_close(by_row(first.inputs, first.carry, first.steps["resets"]), run(cases[0]))


def test_types_and_options_are_those_of_the_unpacked_call():
    case = draw(GRUSpec(3, 5, 2, dropout=0.5), 2, 5, ("resets",), dtype="bfloat16")
    options = {"dropout_key": jax.random.key(0), "reset_carry": case.carry, "checkpoint_every": 2}
    flat = jax_rnn.to_flat(case.spec, case.params)
    got = rnn_cases.infer(case.replace(params=pack(case.spec, flat)), None, **options)
    expected = rnn_cases.infer(case, None, **options)
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, expected)
    assert_close(got, expected, 2**-7)


def test_none_keeps_float64():
    with jax.enable_x64():
        case = draw(GRUSpec(3, 5), dtype="float64")
        assert_close(rnn_cases.infer(packed(case, None), None), rnn_cases.expected(case)[0], 1e-12)


@NARROW
def test_an_exported_program_takes_packed_weights_and_needs_no_kernel(dtype):
    weights, run = packed(SMALL, dtype).params, jax.jit(functools.partial(jax_rnn.step, SMALL.spec))
    arguments = weights, SMALL.carry, SMALL.inputs[:, 0]
    exported = jax.export.deserialize(jax.export.export(run)(*arguments).serialize())
    assert "custom_call @jax_rnn" not in exported.mlir_module()
    assert_close(exported.call(*arguments), run(*arguments))


def test_explain_names_the_products():
    line = jax_rnn.explain(SMALL.spec, packed(SMALL, "int8").params, SMALL.inputs)
    assert (
        line.startswith("cpu: the native kernel on packed weights") and "products in int8" in line
    )
    with cpu.forced(cpu.instruction_sets()[0]):
        line = jax_rnn.explain(SMALL.spec, packed(SMALL, "bfloat16").params, SMALL.inputs)
    assert "no bfloat16 dot product" in line


@rnn_cases.on("xla", "cpu")
def test_differentiating_is_an_error(implementation):
    def loss(params, inputs):
        return jax_rnn.rnn(SMALL.spec, params, inputs, implementation=implementation)[1].sum()

    bfloat16, int8 = (packed(SMALL, dtype).params for dtype in ("bfloat16", "int8"))
    for function, first in [
        (jax.grad(loss), bfloat16),
        (jax.grad(jax.jit(loss), allow_int=True), int8),
        (jax.grad(loss, 1), int8),
        (jax.grad(lambda p, x: loss(pack(SMALL.spec, p, dtype="int8"), x)), SMALL.params),
    ]:
        with pytest.raises(TypeError, match="Packed weights are for inference"):
            function(first, SMALL.inputs)
    frozen = jax.jit(lambda scale: scale * loss(int8, SMALL.inputs))
    assert_close(jax.grad(frozen)(2.0), frozen(1.0))


def test_mistakes_are_named():
    spec, weights, x = SMALL.spec, packed(SMALL, "int8").params, SMALL.inputs
    custom = jax_rnn.CustomSpec(3, 5, init_fn=lambda *_: (), step_fn=lambda _, c, x: (c, x))
    halved = jax.tree.map(lambda a: a.astype(jnp.float16), weights)
    for call, message in [
        (lambda: pack(custom, [()]), "is a CustomSpec"),
        (lambda: pack(spec, SMALL.params, dtype="float16"), "`dtype` must be"),
        (lambda: pack(spec, weights), "holds packed weights"),
        (lambda: jax_rnn.to_flat(spec, weights), "holds packed weights"),
        (lambda: jax_rnn.rnn(spec, weights[0], x), "the whole tuple that `pack` returned"),
        (lambda: jax_rnn.rnn(custom, weights, x), "packed, but `spec` is a CustomSpec"),
        (lambda: jax_rnn.rnn(ElmanSpec(3, 20), weights, x), "packed for LSTMSpec"),
        (lambda: jax_rnn.rnn(LSTMSpec(4, 5), weights, x), r"\(20, 3\).*\(20, 4\)"),
        (lambda: jax_rnn.rnn(dataclasses.replace(spec, bias=False), weights, x), "b_ih"),
        (lambda: jax_rnn.rnn(LSTMSpec(3, 5, 2), weights, x), "2 cells"),
        (lambda: jax_rnn.rnn(LSTMSpec(3, 5, 2), weights + SMALL.params, x), "not packed alike"),
        (lambda: jax_rnn.rnn(spec, halved, x), "unchanged"),
        (lambda: jax_rnn.rnn(spec, weights, x, product_dtype="bfloat16"), "packed for int8"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    deep = ElmanSpec(2**17 + 1, 1, bias=False)
    with pytest.raises(ValueError, match="131072"):
        pack(deep, np.ones(jax_rnn.params_size(deep), "f"), dtype="int8")
