"""How many kernels each step of a gradient launches on an H100, beside the user's own scan."""

import functools
import statistics
from pathlib import Path

import jax
import numpy as np
import pytest
from h100.compiler import compile_for_h100

import jax_rnn

ROWS, STEPS, INPUTS, UNITS = 64, 64, 64, 128
DATA = np.zeros((STEPS, ROWS, INPUTS), np.float32), np.zeros((STEPS, ROWS), bool)
MOST_SHARE = 0.45


@pytest.fixture(scope="module")
def zoo():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2])
        from benchmarks import cell_zoo

    return cell_zoo


def launches(run, params):
    program = compile_for_h100(jax.grad(lambda *a: (run(*a) ** 2).sum()), params, *DATA)
    assert len(program.loops) == 2 and not program.kernel_calls
    return sum(map(len, program.loops))


@functools.cache
def launches_of_the_scan(zoo, make):
    cell = make(ROWS, INPUTS, UNITS)
    return launches(functools.partial(zoo.own_scan, cell), cell.params)


def test_unroll_launches_under_half_as_many(zoo):
    shares = {}
    for make in zoo.CELLS:
        cell = make(ROWS, INPUTS, UNITS)

        def ours(params, x, resets, cell=cell):
            step = functools.partial(cell.step, params)
            return jax_rnn.unroll(step, cell.carry, x, resets=resets, time_major=True)[1]

        shares[make.__name__] = launches(ours, cell.params) / launches_of_the_scan(zoo, make)
    print(shares, statistics.geometric_mean(shares.values()))
    assert statistics.geometric_mean(shares.values()) <= MOST_SHARE
    assert max(shares.values()) < 1


def test_rnn_with_resets_launches_under_half_as_many(zoo):
    shares = []
    for kind, make in ((jax_rnn.GRUSpec, zoo.flax_gru), (jax_rnn.LSTMSpec, zoo.flax_lstm)):
        spec = kind(INPUTS, UNITS)

        def ours(params, x, resets, spec=spec):
            return jax_rnn.rnn(spec, params, x, resets=resets, time_major=True)[1]

        params = jax_rnn.init(jax.random.key(0), spec)
        shares.append(launches(ours, params) / launches_of_the_scan(zoo, make))
    print(shares)
    assert statistics.geometric_mean(shares) <= MOST_SHARE


@pytest.mark.parametrize("name", ["conv_lstm", "kalman"])
def test_an_opaque_operation_costs_no_more_launches_than_in_the_scan(zoo, name):
    from benchmarks import published_cells

    case = getattr(published_cells, name)(8, 16, 64)

    def ours(params, inputs):
        step = functools.partial(case.step, params)
        return jax_rnn.unroll(step, case.carry, inputs, implementation="hoisted")[1]

    def scan(params, inputs):
        return published_cells.own_scan(case, params, case.carry, inputs, None)

    def count(run):
        works = run, jax.grad(lambda *a: (run(*a) ** 2).sum())
        return [sum(map(len, compile_for_h100(f, case.params, case.inputs).loops)) for f in works]

    counts = np.array([count(ours), count(scan)])
    print(counts)
    assert (counts[0] <= counts[1]).all()
