"""Cells drawn from a grammar: both emitters give the scan's values and gradients."""

import cell_fuzz
import pytest

import jax_rnn
from jax_rnn._backends import cpu
from jax_rnn._backends.cpu import costs


@pytest.mark.parametrize("seed", range(16))
def test_drawn_cells_compile_and_match_the_scan(seed):
    cell_fuzz.check(cell_fuzz.draw(seed), "cpu", "hoisted")


@pytest.mark.parametrize("place", ["inputs", "outputs"])
@pytest.mark.parametrize("seed", range(100, 103))
def test_any_operation_compiles_away_from_the_carry(seed, place):
    cell_fuzz.check(cell_fuzz.draw(seed + 10 * len(place), place), "cpu", "hoisted")


@pytest.mark.parametrize("seed", range(200, 204))
def test_an_awkward_operation_on_the_carry_changes_no_result(seed, monkeypatch):
    monkeypatch.setattr(costs, "why_slower", lambda *_: None)
    cell_fuzz.check(cell_fuzz.draw(seed, "carry"), None)


@pytest.mark.parametrize("trap", cell_fuzz.TRAPS)
@pytest.mark.parametrize("seed", range(300, 303))
def test_a_trap_around_a_drawn_cell_changes_no_result(seed, trap, monkeypatch):
    monkeypatch.setattr(costs, "why_slower", lambda *_: None)
    drawn = cell_fuzz.with_trap(cell_fuzz.draw(seed + 10 * len(trap)), trap, seed)
    cell_fuzz.check(drawn, *([None] if trap == "rule on weight" else ["cpu", "hoisted"]))


@pytest.mark.parametrize("seed", [16, 17])
def test_every_instruction_set_and_split(seed):
    drawn = cell_fuzz.draw(seed)
    run, expected = cell_fuzz.outcome(drawn, "cpu"), cell_fuzz.outcome(drawn, "xla")()
    for isa in cpu.instruction_sets():
        for threads in (1, 3, 64):
            with cpu.forced(isa, threads):
                cell_fuzz.assert_outcome(run(), expected)


def test_the_drawn_gradients_are_compiled_too():
    for drawn in map(cell_fuzz.draw, range(3)):
        line = cell_fuzz.call(drawn, "cpu", jax_rnn.explain_unroll)(*cell_fuzz.arrays(drawn))
        assert line.startswith("cpu: the cell compiled") and "the scan's" not in line
