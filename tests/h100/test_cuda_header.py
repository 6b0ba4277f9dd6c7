"""Our own declarations of the CUDA driver, against NVIDIA's header."""

import os
import subprocess
from importlib import metadata
from pathlib import Path

import pytest

DRIVER = (Path(__file__).parents[2] / "ffi" / "cuda" / "driver.h").read_text()


@pytest.mark.parametrize(
    "right, wrong, named",
    [
        ("", "", None),
        ("kClusterSize = 4", "kClusterSize = 3", "CLUSTER_DIMENSION"),
        ("Function, int, size_t", "Function, size_t, int", "BlocksPerMultiprocessor"),
        ("cuCtxPushCurrent_v2", "cuCtxPushCurrent", "cuCtxPushCurrent"),
    ],
)
def test_they_agree_and_a_wrong_one_is_caught(tmp_path, right, wrong, named):
    (tmp_path / "driver.h").write_text(DRIVER.replace(right, wrong))
    include = metadata.distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13/include")
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-fsyntax-only", f"-I{tmp_path}"]
    command += [f"-isystem{include}", Path(__file__).with_name("declarations.cc")]
    errors = subprocess.run(command, capture_output=True, text=True).stderr
    assert named in errors if named else not errors
