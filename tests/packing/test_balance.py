"""int8 on features in different units, and on columns that only look as if they were."""

import functools

import jax
import numpy as np
import pytest
import rnn_cases
from rnn_cases import assert_close

import jax_rnn
from jax_rnn import ElmanSpec, GRUSpec, LSTMSpec, pack, research
from jax_rnn._backends import cpu
from jax_rnn._weights.packed import _read_layout

SPEC = LSTMSpec(40, 64)
RNG = np.random.default_rng


@functools.cache
def ordinary(spec=SPEC):
    params = jax.device_get(jax_rnn.init(jax.random.key(0), spec))
    return params, RNG(0).standard_normal((4, 20, spec.input_size), np.float32)


def error(spec, params, inputs, run=jax_rnn.rnn, **options):
    exact = run(spec, params, inputs)[1]
    rounded = run(spec, pack(spec, params, dtype="int8", **options), inputs)[1]
    return np.linalg.norm(rounded - exact) / np.linalg.norm(exact)


def changed(matrix, *changes):
    matrix = matrix.copy()
    for place, factor in changes:
        matrix[place] *= factor
    return matrix


def at_random(share, shape=(256, 40)):
    return RNG(1).random(shape) < share


UNITS = {
    "one_large": [1e3] + [1] * 39,
    "one_small": [1e-3] + [1] * 39,
    "one_a_little_larger": [12] + [1] * 39,
    "most_large": [1e4] * 30 + [1] * 10,
    "most_small": [1e-4] * 30 + [1] * 10,
    "all_different": np.geomspace(1e-8, 1e8, 40),
    "none_ordinary": np.geomspace(1e6, 1e9, 40),
}
ODD_WEIGHTS = {
    "none": [],
    "outlier": [(np.s_[5, 7], 1e3)],
    "outliers": [(at_random(0.002), 30)],
    "loud_row": [(np.s_[5], 100)],
    "dead_row": [(np.s_[5], 1e-8)],
    "zero_columns": [(np.s_[:, 5:30], 0)],
    "dead_column": [(np.s_[:, 5], 1e-6)],
    "dead_columns": [(np.s_[:, 5:35], 1e-6)],
    "dead_but_for_a_few": [(np.s_[3:, 5:35], 1e-6)],
    "pruned_column": [(np.s_[20:, 5], 0)],
    "pruned_to_an_outlier": [(np.s_[1:, 5], 0), (np.s_[0, 5], 1e3)],
    "pruned": [(at_random(0.9), 0)],
    "nearly_all_pruned": [(at_random(0.99), 0)],
    "all_zero": [(np.s_[:, :], 0)],
}


def in_units(units, changes=(), spec=SPEC):
    ((cell,), inputs), units = ordinary(spec), np.float32(units)
    return spec, (cell._replace(w_ih=changed(cell.w_ih, *changes) / units),), inputs * units


@pytest.mark.parametrize("units", UNITS)
def test_the_features_units_do_not_matter(units):
    assert error(*in_units(UNITS[units])) < 0.015


@pytest.mark.parametrize("odd", list(ODD_WEIGHTS)[:-1])
def test_odd_weights_are_no_worse_for_the_balance(odd):
    case = in_units(1, ODD_WEIGHTS[odd])
    assert error(*case) <= 1.05 * error(*case, balance=False)


@pytest.mark.parametrize("odd", ["outlier", "dead_row", "zero_columns", "dead_column", "pruned"])
@pytest.mark.parametrize("units", ["one_large", "one_small"])
def test_units_do_not_matter_beside_odd_weights(units, odd):
    alike = error(*in_units(1, ODD_WEIGHTS[odd]))
    assert error(*in_units(UNITS[units], ODD_WEIGHTS[odd])) < 1.3 * alike


@pytest.mark.parametrize("change", [(np.s_[9, 0], 30), (np.s_[:, 0], 0), (np.s_[20:, 0], 0)])
def test_a_feature_in_large_units_may_itself_have_odd_weights(change):
    assert error(*in_units(UNITS["one_large"], [change])) < 0.02


def test_a_matrix_of_zeros_gives_zeros():
    spec, params, inputs = in_units(1, ODD_WEIGHTS["all_zero"])
    assert not jax_rnn.rnn(spec, pack(spec, params, dtype="int8", balance=True), inputs)[1].any()


def test_the_states_units_do_not_matter():
    spec = ElmanSpec(40, 64, 2, nonlinearity="relu", bias=False)
    (first, second), inputs = ordinary(spec)
    units = changed(np.ones(64, np.float32), (3, 1e3), (4, 1e-3))
    first = first._replace(
        w_ih=units[:, None] * first.w_ih, w_hh=units[:, None] * first.w_hh / units
    )
    params = first, second._replace(w_ih=second.w_ih / units)
    assert error(spec, params, inputs) < 0.03 < error(spec, params, inputs, balance=False)


def test_a_projection_is_balanced():
    """The first unit's output gate is nearly shut, and the projection makes up for it."""
    spec = LSTMSpec(40, 64, proj_size=32)
    (cell,), inputs = ordinary(spec)
    b_ih = changed(cell.b_ih)
    b_ih[3 * 64] = -8
    params = (cell._replace(b_ih=b_ih, w_hr=changed(cell.w_hr, (np.s_[:, 0], 1e3))),)
    assert error(spec, params, inputs) < 0.03 < error(spec, params, inputs, balance=False)


@pytest.mark.parametrize("reset_after", [True, False])
def test_cells_that_cut_a_matrix_and_normalize(reset_after):
    spec = GRUSpec(40, 64, reset_after=reset_after)
    run = functools.partial(research.rnn, layer_norm=research.init_layer_norm(spec))
    assert error(*in_units(UNITS["all_different"], spec=spec), run) < 0.03


def test_every_path_gives_the_same_step():
    case = rnn_cases.draw(LSTMSpec(21, 37, bidirectional=True, peephole=True), 5, 1)
    of_x, of_h = (np.geomspace(1e-3, 1e3, size, dtype="f") for size in (21, 37))
    params = [cell._replace(w_ih=cell.w_ih / of_x, w_hh=cell.w_hh / of_h) for cell in case.params]
    carry = tuple(state._replace(h=state.h * of_h) for state in case.carry)
    arguments = pack(case.spec, params, dtype="int8"), case.inputs * of_x, carry
    run = functools.partial(jax_rnn.rnn, case.spec)
    expected = run(*arguments, implementation="xla")
    assert_close(expected, run(params, *arguments[1:]), 0.03)
    assert_close(run(*arguments, implementation="hoisted"), expected)
    for isa in cpu.instruction_sets():
        for split in ({}, {"threads": 6, "slices": 3}):
            with cpu.forced(isa, **split):
                assert_close(run(*arguments, implementation="cpu"), expected)
    exported = jax.export.deserialize(jax.export.export(jax.jit(run))(*arguments).serialize())
    assert_close(exported.call(*arguments), expected)


def test_only_weights_that_may_need_a_balance_get_one():
    def shapes(params, wrap=lambda f: f, **options):
        weights = wrap(functools.partial(pack, SPEC, dtype="int8", **options))(params)
        return jax.tree.map(np.shape, weights)[0].vectors

    alike, unlike = ordinary()[0], in_units(UNITS["one_large"])[1]
    without, balanced = (4 * 256,), (4 * 256 + 40 + 64,)
    assert shapes(alike) == shapes(unlike, balance=False) == without
    assert shapes(alike, jax.jit, balance=False) == without
    assert shapes(unlike) == shapes(alike, balance=True) == shapes(alike, jax.jit) == balanced
    closed_over = jax.eval_shape(lambda: pack(SPEC, alike, dtype="int8"))
    assert closed_over[0].vectors.shape == without


def test_the_layout_in_a_program_exported_without_balances_is_that_of_ordinary_weights():
    stored = b'[["GRUSpec", [["w_ih", [192, 40]], ["w_hh", [192, 64]]], "int8", "float32"]]'
    spec = GRUSpec(40, 64, bias=False)
    (cell,) = pack(spec, ordinary(spec)[0], dtype="int8")
    assert _read_layout(stored) == (cell.layout,)
    assert [leaf.shape for leaf in jax.tree.leaves(cell)] == [(192 * 104,), (2 * 192,)]


def test_each_set_of_weights_has_its_own_balance():
    cases = [in_units(UNITS[units])[1:] for units in ("one_large", "one_small")]

    def run(params, inputs):
        return jax_rnn.rnn(SPEC, pack(SPEC, params, dtype="int8"), inputs[:, :1])

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        together = jax.jit(jax.vmap(run))(*rnn_cases.stack(cases))
    assert_close(together, rnn_cases.stack(run(*case) for case in cases))
