"""The builds that the native tests run: two under the sanitizers, and NEON's under qemu.

One emulates the dot product instructions of x86-64, so their paths run on any processor.
"""

import os
import platform
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import jax
import pytest

from jax_rnn._backends import cpu

HERE = Path(__file__).parent
BUILDS = {
    "address": ["-DJAX_RNN_SANITIZE=ON", "-DCMAKE_CXX_FLAGS=-fsanitize=address,undefined",
                f"-DJAX_RNN_EMULATOR={HERE / 'emulated.h'}"],
    "thread": ["-DCMAKE_BUILD_TYPE=None", "-DCMAKE_CXX_FLAGS=-fsanitize=thread -O1"],
    "neon": ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
             "-DCMAKE_EXE_LINKER_FLAGS=-static"],
}  # fmt: skip
EXTENSIONS = {"avx2": ("avx2_vnni",), "avx512": ("avx512_vnni", "avx512_bf16")}


class Build(NamedTuple):
    folder: Path
    launcher: list
    sets: tuple  # The instruction sets that it must go through.

    def command(self, harness):
        return [*self.launcher, self.folder / harness]


@pytest.fixture(scope="session", params=BUILDS)
def build(request, tmp_path_factory):
    name, folder = request.param, tmp_path_factory.mktemp(request.param)
    launcher, sets = [], cpu.instruction_sets()
    if name == "neon":
        if platform.machine() != "x86_64":
            pytest.skip("cross-compiling is for x86-64 hosts; on Arm the other builds are NEON")
        if not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")):
            pytest.fail("install Debian's g++-aarch64-linux-gnu and qemu-user")
        launcher, sets = ["qemu-aarch64"], ("neon", "neon_dot")
    if name == "address":
        bases = [each for each in sets if each not in sum(EXTENSIONS.values(), ())]
        sets = tuple(each for base in bases for each in (base, *EXTENSIONS.get(base, ())))
    if name == "thread":  # Older runtimes of this sanitizer fail under address randomization.
        launcher = ["setarch", "-R"]
    headers = f"-DJAX_RNN_FFI_INCLUDE_DIR={jax.ffi.include_dir()}"
    subprocess.run(["cmake", "-S", HERE, "-B", folder, headers, *BUILDS[name]], check=True)
    subprocess.run(["cmake", "--build", folder, "-j", str(os.cpu_count())], check=True)
    return Build(folder, launcher, sets)
