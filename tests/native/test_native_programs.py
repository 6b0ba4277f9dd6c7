"""Drawn cells on the interpreter's sanitized and NEON builds, which stand in for its handler."""

import functools
import re
import subprocess

import cell_fuzz
import jax
import numpy as np
import pytest

SPLITS = 3  # In program_harness.cc.
SAVED = 3  # The `ArrayKind` of saved values. That of others is their rank less 2.


def encode(arguments, results, settings):
    mask, *arguments = arguments if arguments[0].dtype == bool else (np.empty(0), *arguments)
    flags = [settings[name] for name in ("reverse", "time_major", "descending")]
    arrays = [np.int64([*settings["sizes"], *flags, len(arguments), len(results)])]
    arrays += [*(settings[name] for name in ("slots", "code", "sections", "tables")), mask]
    for array in (*arguments, *(np.zeros(t.shape, t.dtype) for t in results)):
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
    for run in runs[:-1]:
        np.testing.assert_allclose(run, runs[-1], atol=1e-5 * max(1, np.nanmax(abs(runs))))
    parts = np.split(runs[-1], np.cumsum([t.size for t in results])[:-1])
    return [part.view(t.dtype).reshape(t.shape) for part, t in zip(parts, results, strict=True)]


@pytest.mark.parametrize("seed", range(20, 24))
def test_drawn_cells_match_the_scan_and_no_changed_program_overruns(build, seed, monkeypatch):
    targets = []

    def ffi_call(target, results):
        def call(*arguments, **settings):
            targets.append(target)
            command = build.command("program_harness")
            run = functools.partial(run_in_harness, command, build.sets, results, settings)
            return jax.pure_callback(run, results, *arguments)

        return call

    jax.clear_caches()
    monkeypatch.setattr(jax.ffi, "ffi_call", ffi_call)
    cell_fuzz.check(cell_fuzz.draw(seed), "cpu")
    assert "jax_rnn_cpu_program_backward" in targets
