"""`make bench-compiler` races programs that compute one thing, and says so if they do not."""

import functools
import json
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

pytest.importorskip("flax")

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).parents[2])
    from benchmarks import cell_zoo, timing
    from benchmarks.cpu import agreement, compiler, hoisted_zoo, tuned_scan


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs the program on a tiny case, with made-up times."""
    times = {"ours": 1.0, "plain": 6.0, "tuned": 2.0}
    monkeypatch.setattr(timing, "race", lambda runs, *_, **__: {n: times.get(n, 1.0) for n in runs})
    monkeypatch.setattr(tuned_scan, "FACTORS", (2,))
    arguments = f"compiler --cells oscillator --shape 2 4 3 4 --json {tmp_path / 'figures'}"
    monkeypatch.setattr(sys, "argv", arguments.split())
    return lambda: (compiler.main(), json.loads((tmp_path / "figures").read_text()))


@pytest.mark.parametrize("make", cell_zoo.CELLS)
def test_a_hoisted_form_is_its_cell(make):
    cell, rng = make(2, 3, 8), np.random.default_rng(0)
    # Flax's biases start as zeros, which would hide a missing one.
    params = jax.tree.map(lambda p: np.float32(rng.normal(0, 0.5, p.shape)), cell.params)
    arguments = params, np.float32(rng.normal(size=(5, 2, 3))), np.eye(5, 2, -2, bool)
    hoisted = functools.partial(hoisted_zoo.hoisted_scan, hoisted_zoo.BY_CELL[make], cell.carry)
    want = jax.jit(functools.partial(cell_zoo.own_scan, cell))(*arguments)
    assert want.any()
    assert agreement.difference(jax.jit(hoisted)(*arguments), want) < 1e-5


def test_both_speed_ups_are_written(run):
    status, figures = run()
    mean = figures["summaries"]["Geometric mean"]["Gradient"]
    assert (status, mean["over_plain"], mean["over_tuned"]) == pytest.approx((0, 6, 2))


def test_a_wrong_gradient_fails_it(run, monkeypatch, capsys):
    by_unroll = compiler.by_unroll

    def with_half_the_gradient(*arguments):
        outputs = by_unroll(*arguments)
        return (outputs + jax.lax.stop_gradient(outputs)) / 2

    monkeypatch.setattr(compiler, "by_unroll", with_half_the_gradient)
    assert run()[0] == 1
    failures = [line for line in capsys.readouterr().out.splitlines() if "FAILED" in line]
    assert failures == ["FAILED: oscillator / 2, 4, 3, 4 / Gradient: ours differs by 5.0e-01"]


def test_a_nan_in_any_array_is_a_difference():
    ones = np.ones(2)
    assert agreement.difference([ones, ones * np.nan], [ones, ones]) == np.inf


def test_the_second_mean_leaves_out_the_small_shape():
    records = [
        {"units": units} | dict.fromkeys(compiler.WORKS, dict.fromkeys(compiler.FIGURES, lead))
        for units, lead in [(32, 8.0), (128, 2.0)]
    ]
    means = [by_work["Gradient"]["over_tuned"] for by_work in compiler.summarize(records).values()]
    assert means == pytest.approx([4, 2, 2, 8])


def test_only_an_input_at_the_threshold_is_drawn_again():
    cell = cell_zoo.spiking(2, 1, 1)
    inputs, resets = np.zeros((3, 2, 1), np.float32), np.zeros((3, 2), bool)
    inputs[1, 0] = 1 / cell.params["w"][0]
    distance = cell_zoo.DISTANCE_TO_JUMP[cell_zoo.spiking]
    cleared = agreement.clear_of_jumps(cell, distance, inputs, resets, np.random.default_rng(0))
    assert np.argwhere(cleared != inputs).tolist() == [[1, 0, 0]]
