"""The kernel of `matrix_scan` on the sanitized and NEON builds, against the scan."""

import functools
import subprocess

import matrix_cases
import numpy as np
import pytest
from rnn_cases import assert_gradients_close

from jax_rnn._engine.time import real_steps, restarts

OPERANDS = ("query", "key", "value", "log_decay", "beta", "carry")
CASES = {
    "ragged": ((3, 37, 4, 19, 21), {"key_heads": 2, "decay": "key"}, True),
    "one_wide_head": ((1, 65, 1, 3, 115), {"beta": False}, False),
    "smallest": ((2, 1, 1, 1, 1), {"decay": None}, False),
}


@functools.cache
def encoded_with_answers(name):
    sizes, kind, reverse = CASES[name]
    steps = matrix_cases.draw_steps(*sizes[:2])
    arrays = matrix_cases.with_nan_in_padding(matrix_cases.draw(*sizes, **kind), steps)
    cotangent, none = matrix_cases.cotangent_for(arrays), np.empty(0, np.float32)
    train = matrix_cases.with_gradients(matrix_cases.scan("xla", **steps, reverse=reverse))
    results, gradients = train(arrays, cotangent)

    real = real_steps(steps["seq_lengths"], steps["mask"], sizes[1])
    decays = arrays.get("log_decay", none).size // np.prod(sizes[:3])
    header = np.int64([*sizes[:3], arrays["key"].shape[2], *sizes[3:], decays, reverse])
    parts = [header, real, restarts(steps["resets"], real, reverse=reverse)]
    parts += [*(arrays.get(key, none) for key in OPERANDS), *cotangent]
    data = b"".join(np.int64(a.size).tobytes() + np.asarray(a).tobytes() for a in parts)
    return data, [a.ravel() for a in (*(gradients.get(key, none) for key in OPERANDS), *results)]


@pytest.mark.parametrize("name", CASES)
def test_both_passes_on_each_instruction_set_and_split(build, name):
    data, expected = encoded_with_answers(name)
    command = [*build.command("matrix_harness"), *build.sets]
    done = subprocess.run(command, input=data, capture_output=True, timeout=300)
    assert done.returncode == 0 and not done.stderr, done.stderr.decode()
    ends = np.cumsum([array.size for array in expected])
    for run in np.frombuffer(done.stdout, np.float32).reshape(2 * len(build.sets), ends[-1]):
        assert_gradients_close(np.split(run, ends[:-1]), expected)
