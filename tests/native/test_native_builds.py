"""The CPU kernel under the sanitizers, and its NEON build under qemu, held to the reference."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest
import rnn_cases

from jax_rnn import ElmanSpec, GRUSpec, LSTMSpec
from jax_rnn._backends import cpu
from jax_rnn._engine.time import restarts
from jax_rnn._spec import runs_backward

HERE = Path(__file__).parent
SPLITS = 6  # In harness.cc.
ALL = rnn_cases.STEP_ARGUMENTS
BUILDS = {
    "address": ["-DJAX_RNN_SANITIZE=ON", "-DCMAKE_CXX_FLAGS=-fsanitize=address,undefined"],
    "thread": ["-DCMAKE_BUILD_TYPE=None", "-DCMAKE_CXX_FLAGS=-fsanitize=thread -O1"],
    "neon": ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
             "-DCMAKE_EXE_LINKER_FLAGS=-static"],
}  # fmt: skip
CASES = [
    (LSTMSpec(1, 1), 1, 1, ()),
    (LSTMSpec(16, 32, bias=False), 2, 2, ()),
    (LSTMSpec(5, 37, bidirectional=True, peephole=True, cell_clip=0.6, forget_bias=1), 7, 9, ALL),
    (LSTMSpec(67, 83, reverse=True), 13, 3, ("seq_lengths",)),
    (LSTMSpec(35, 67), 13, 17, ("seq_lengths",)),
    (GRUSpec(19, 21), 3, 1, ("resets",)),
    (GRUSpec(2, 3), 7, 2, ()),
    (LSTMSpec(37, 70), 77, 1, ("mask",)),
    (LSTMSpec(21, 37), 96, 1, ()),
    (GRUSpec(701, 83), 6, 17, ()),
    (GRUSpec(3, 17, bidirectional=True), 133, 4, ALL),
    (GRUSpec(7, 9), 2, 300, ("mask",)),
    (GRUSpec(2, 3, bidirectional=True), 128, 90, ("mask",)),
    (ElmanSpec(1030, 20), 8, 3, ()),
    (ElmanSpec(1030, 20), 8, 17, ()),
    (ElmanSpec(33, 141), 9, 5, ALL),
    (ElmanSpec(2, 15, nonlinearity="relu", reverse=True), 5, 6, ("resets",)),
]


@pytest.fixture(scope="module", params=BUILDS)
def harness(request, tmp_path_factory):
    """The command that runs one build, and the instruction sets that it must go through."""
    name, folder = request.param, tmp_path_factory.mktemp(request.param)
    command, sets = [folder / "harness"], cpu.instruction_sets()
    if name == "neon":
        if platform.machine() != "x86_64":
            pytest.skip("cross-compiling is for x86-64 hosts; on Arm the other builds are NEON")
        if not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")):
            pytest.fail("install Debian's g++-aarch64-linux-gnu and qemu-user")
        command, sets = ["qemu-aarch64", *command], ("neon",)
    if name == "thread":  # Older runtimes of this sanitizer fail under address randomization.
        command = ["setarch", "-R", *command]
    headers = f"-DJAX_RNN_FFI_INCLUDE_DIR={jax.ffi.include_dir()}"
    subprocess.run(["cmake", "-S", HERE, "-B", folder, headers, *BUILDS[name]], check=True)
    subprocess.run(["cmake", "--build", folder, "-j", str(os.cpu_count())], check=True)
    return command, sets


def encode(case):
    spec, real = case.spec, case.real_steps()
    sizes = [
        cpu.kernel._cell(spec),
        *case.inputs.shape,
        spec.hidden_size,
        spec.num_directions,
        spec.reverse,
    ]
    options = [getattr(spec, "forget_bias", 0), getattr(spec, "cell_clip", None) or np.inf]
    fresh = None
    if "resets" in case.steps:
        ways = [runs_backward(spec, way) for way in range(spec.num_directions)]
        fresh = np.stack([restarts(case.steps["resets"], real, backward=b) for b in ways], -1)
    arrays = [np.int64(sizes), np.float32(options), case.with_padding(np.nan).inputs]
    arrays += [None if real.all() else real, fresh, case.cotangent[1]]
    for params, carry, d_carry in zip(case.params, case.carry, case.cotangent[0], strict=True):
        arrays += cpu.kernel._cell_arrays(params, carry) + cpu.kernel._state_arrays([d_carry])
    arrays = [np.empty(0) if array is None else array for array in arrays]
    return b"".join(np.int64(array.size).tobytes() + array.tobytes() for array in arrays)


def decode(floats, expected, directions):
    """Cuts one run's results like `expected`, adding up the directions' input gradients."""
    d_params, d_inputs, d_carry = expected.gradients
    leaves, tree = jax.tree.flatten((expected.values, d_params, [d_inputs] * directions, d_carry))
    parts = np.split(floats, np.cumsum([leaf.size for leaf in leaves])[:-1])
    arrays = [part.reshape(leaf.shape) for part, leaf in zip(parts, leaves, strict=True)]
    values, d_params, shares, d_carry = tree.unflatten(arrays)
    return values, (d_params, sum(shares), d_carry)


@pytest.mark.parametrize("spec, batch, time, steps", CASES)
def test_every_instruction_set_and_split_matches_the_reference(harness, spec, batch, time, steps):
    command, sets = harness
    case = rnn_cases.draw(spec, batch, time, steps)
    done = subprocess.run(command, input=encode(case), capture_output=True, timeout=300)
    assert (done.returncode, tuple(done.stderr.decode().split())) == (0, sets), done.stderr.decode()
    expected = rnn_cases.expected(case)
    for run in np.frombuffer(done.stdout, np.float32).reshape(len(sets) * SPLITS, -1):
        results = decode(run, expected, spec.num_directions)
        for got, want, tolerance in zip(
            results, expected, rnn_cases.TOLERANCES["float32"], strict=True
        ):
            rnn_cases.assert_close(got, want, tolerance)
