"""Drawn cells on the interpreter's sanitized and NEON builds, which stand in for its handler."""

import functools
import re
import subprocess

import cell_fuzz
import index_cases
import integer_cases
import jax
import numpy as np
import pytest
from rnn_cases import TOLERANCES, assert_close

import jax_rnn
from jax_rnn._backends.cpu import runtime

INSTRUCTION_WORDS = 17
SPLITS = 3  # In program_harness.cc.
SAVED = 3  # The `ArrayKind` of saved values. That of others is their rank less 2.


def encode(arguments, results, settings):
    mask, *arguments = arguments if arguments[0].dtype == bool else (np.empty(0), *arguments)
    flags = [settings[name] for name in ("reverse", "time_major", "descending")]
    arrays = [np.int64([*settings["sizes"], *flags, len(arguments), len(results)])]
    arrays += [*(settings[name] for name in ("slots", "code", "sections", "tables")), mask]
    for array in (*arguments, *(np.zeros(t.shape, t.dtype) for t in results)):
        array = array.view(np.float32) if array.itemsize < 4 else array  # Packed weights.
        kind = SAVED if array.dtype == np.uint32 else array.ndim - 2
        arrays += [np.int64([kind, array.shape[-1]]), array]
    return b"".join(np.int64(a.size).tobytes() + np.asarray(a).tobytes() for a in arrays)


def run_in_harness(command, sets, results, settings, *arguments):
    """Checks that all instruction sets and splits agree, and returns the last one's results."""
    data = encode(list(map(np.asarray, arguments)), results, settings)
    done = subprocess.run([*command, *sets], input=data, capture_output=True, timeout=300)
    report = re.fullmatch(r"refused (\d+) of (\d+)\n", done.stderr.decode())
    assert done.returncode == 0 and report, done.stderr.decode()
    assert 0 < int(report[1]) < int(report[2])
    runs = np.frombuffer(done.stdout, np.float32).reshape(len(sets) * SPLITS, -1)
    parts = np.split(runs, np.cumsum([t.size for t in results])[:-1], axis=1)
    floats = [part for part, t in zip(parts, results, strict=True) if t.dtype == np.float32]
    largest = max(np.abs(part[np.isfinite(part)]).max(initial=1) for part in floats)
    for part, result in zip(parts, results, strict=True):
        for run in part[:-1]:
            if result.dtype == np.int32:
                np.testing.assert_array_equal(run.view(np.int32), part[-1].view(np.int32))
            elif (
                result.dtype == np.float32
            ):  # Saved values are of all types, and show in gradients.
                np.testing.assert_allclose(run, part[-1], atol=1e-5 * largest)
    return [part[-1].view(t.dtype).reshape(t.shape) for part, t in zip(parts, results, strict=True)]


@pytest.fixture
def operations(build, monkeypatch):
    """Sends the interpreter's calls to the harness, and collects the names of what they hold."""
    seen, names = set(), list(runtime.operations())

    def ffi_call(target, results):
        def call(*arguments, **settings):
            seen.update([target], (names[op] for op in settings["code"][::INSTRUCTION_WORDS]))
            command = build.command("program_harness")
            run = functools.partial(run_in_harness, command, build.sets, results, settings)
            return jax.pure_callback(run, results, *arguments)

        return call

    jax.clear_caches()
    monkeypatch.setattr(jax.ffi, "ffi_call", ffi_call)
    return seen


@pytest.mark.parametrize("seed", range(20, 24))
def test_drawn_cells_match_the_scan_and_no_changed_program_overruns(operations, seed):
    cell_fuzz.check(cell_fuzz.draw(seed), "cpu")
    assert "jax_rnn_cpu_program_backward" in operations


def test_every_instruction_on_integers(operations):
    operands = integer_cases.operands(np.int16)
    expected = jax.jit(integer_cases.every_operation)(*operands)
    got = integer_cases.in_a_cell("cpu", operands)
    jax.tree.map(np.testing.assert_array_equal, got, expected)
    assert {name for name in runtime.operations() if name.startswith("int_")} <= operations


def test_indices_out_of_range_stay_inside_their_arrays(operations):
    names = [
        "rows, filled",
        "along heads",
        "edge list",
        "ring buffer",
        "extremes",
        "convolution",
        "top k",
    ]
    got, expected = (index_cases.outcome(names, 5, name) for name in ("cpu", "xla"))
    assert_close(got, expected, TOLERANCES["float32"][1])
    wanted = "take lookup put add_at sum_by_index arg_max arg_min largest running_sum"
    assert {*wanted.split(), "product_of_parts", "outer_of_parts"} <= operations


def test_packed_weights_are_read_inside_their_panels(operations):
    spec, types = jax_rnn.GRUSpec(5, 7), ("float32", "bfloat16", "int8")
    params = jax_rnn.init(jax.random.key(0), spec)
    x = np.random.default_rng(0).standard_normal((3, 2, 5), np.float32)
    sets = [jax_rnn.pack(spec, params, dtype=dtype) for dtype in types]

    def run(step_on, implementation):
        def cell(carries, x):
            step = functools.partial(jax_rnn.step, spec, implementation=step_on)
            return [step(each, c, x)[0] for each, c in zip(sets, carries, strict=True)], None

        first = [jax_rnn.zero_carry(spec, 3)] * len(sets)
        return jax_rnn.unroll(cell, first, x, implementation=implementation)[0]

    assert_close(run("cpu", "cpu"), run("xla", "xla"))
    assert {f"{dtype}_panels" for dtype in types} <= operations
