"""Sizes below, on and across the CPU kernel's edges, in each instruction set and split of work.

Vectors hold 4, 8 or 16 floats, strips up to 64 columns and tiles 1 to 24 rows. The kernel also
changes strategy with many rows, long sequences and wide layers, and packs its weights only past a
number of steps: 2 backward, and up to 16 forward. Before that, and for a large w_ih in a call of
few blocks, 96 rows or more make it pack a strip at a time. For one step of up to 16 rows, or 4
with small weights, XLA forms the matrices' gradients.
"""

import concurrent.futures
import pathlib
import sys
import threading

import chex
import jax
import numpy as np
import pytest
import rnn_cases as cases

from jax_rnn import GRUSpec, LSTMSpec
from jax_rnn._backends import cpu

# batch, time, input, hidden
SMALL = [(1, 1, 1, 1), (7, 5, 9, 17), (6, 9, 16, 32)]
EDGES = [
    *SMALL,
    (1, 8, 2, 3),
    (2, 4, 4, 4),
    (3, 3, 5, 7),
    (8, 1, 8, 8),
    (16, 1, 5, 35),
    (16, 1, 5, 91),
    (3, 1, 21, 37),
    (4, 1, 170, 99),
    (33, 1, 9, 19),
    (5, 2, 15, 15),
    (4, 6, 17, 16),
    (11, 3, 31, 33),
    (12, 2, 64, 63),
    (13, 3, 63, 64),
    (25, 2, 65, 65),
    (128, 2, 3, 9),
    (131, 3, 7, 20),
    (3, 17, 5, 7),
    (4, 18, 17, 16),
    (11, 17, 31, 33),
    (13, 17, 64, 63),
    (25, 17, 63, 65),
    (1, 700, 3, 18),
    (9, 90, 6, 5),
    (1, 2, 33, 321),
    (7, 4, 530, 307),
    (2, 17, 1030, 70),
    (101, 1, 13, 37),
    (9, 32, 1001, 201),
]
# threads, and how many of them share one sequence by hidden units
SPLITS = [(None, None), (1, 1), (2, 1), (2, 2), (3, 3), (6, 2), (7, 1), (64, 1), (64, 4), (64, 64)]


def size_id(size):
    return "x".join(map(str, size))


def assert_every_variant_matches_reference(case, desired):
    for isa in cpu.instruction_sets():
        for threads, slices in SPLITS:
            with cpu.forced(isa=isa, threads=threads, slices=slices):
                try:
                    cases.assert_matches_reference(case, "cpu", desired)
                except AssertionError as error:
                    error.add_note(f"with {isa=}, {threads=}, {slices=}")
                    raise


@cases.on("xla", "cudnn")
@pytest.mark.parametrize("size", SMALL, ids=size_id)
@pytest.mark.parametrize("kind", cases.SPECS)
def test_size_matches_reference(implementation, kind, size):
    batch, time, *widths = size
    case = cases.draw(cases.SPECS[kind](*widths), batch, time)
    cases.assert_matches_reference(case, implementation)


@cases.on("cpu")
@pytest.mark.parametrize("size", EDGES, ids=size_id)
@pytest.mark.parametrize("kind", cases.SPECS)
def test_every_instruction_set_and_split(implementation, kind, size):
    batch, time, *widths = size
    options = {"peephole": True, "cell_clip": 1.0} if kind == "lstm" and batch % 2 else {}
    spec = cases.SPECS[kind](*widths, bidirectional=time % 3 != 2, **options)
    ragged = cases.draw(spec, batch, time, ["mask", "resets"])
    # One compiled function serves both, and only a full batch fills the largest tiles.
    full = ragged.with_steps(
        mask=np.ones((batch, time), bool), resets=np.zeros((batch, time), bool)
    )
    for case in (full, ragged.with_padding(np.nan)):
        assert_every_variant_matches_reference(case, cases.expected(case))


@cases.on("cpu")
@pytest.mark.parametrize("steps", [(), ("seq_lengths",)], ids=["full", "ragged"])
@pytest.mark.parametrize("kind", cases.SPECS)
def test_every_instruction_set_and_split_on_a_stack(implementation, kind, steps):
    case = cases.draw(cases.SPECS[kind](5, 37, 3, reverse=bool(steps)), 14, 7, steps)
    assert_every_variant_matches_reference(case, cases.expected(case))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/cpuinfo")
def test_every_instruction_set_of_this_machine_is_offered():
    flags = pathlib.Path("/proc/cpuinfo").read_text().split()
    needs = {"baseline": "sse2", "avx2": "avx2", "avx512": "avx512f", "neon": "asimd"}
    assert set(cpu.instruction_sets()) >= {isa for isa, flag in needs.items() if flag in flags}
    for isa in cpu.instruction_sets():
        with cpu.forced(isa=isa):
            assert cpu.instruction_set() == isa


def test_repeating_a_call_gives_the_same_bits(implementation):
    case = cases.draw(GRUSpec(9, 17), 7, 5)
    first = cases.train(case, implementation)
    for _ in range(3):
        chex.assert_trees_all_equal(cases.train(case, implementation), first)


@cases.on("cpu")
@pytest.mark.parametrize("threads, slices", [(None, None), (8, 1), (8, 4), (64, 8)])
def test_eight_python_threads_get_the_same_bits(implementation, threads, slices):
    """Callers fill XLA's pool, so a kernel that waited for its own tasks would hang here."""
    case = cases.draw(LSTMSpec(24, 130, 2, bidirectional=True), 9, 12, ["seq_lengths"])
    case = jax.device_put(case, jax.devices("cpu")[0])
    start = threading.Barrier(8)

    def run():
        return jax.device_get((cases.train(case, "cpu"), cases.infer(case, "cpu")))

    def run_at_once(_):
        start.wait()
        return [run() for _ in range(3)]

    with cpu.forced(threads=threads, slices=slices):
        alone = run()
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            results = list(pool.map(run_at_once, range(8)))
    cases.assert_outcome(alone[0], cases.expected(case))
    for repeats in results:
        chex.assert_trees_all_equal(alone, *repeats)
