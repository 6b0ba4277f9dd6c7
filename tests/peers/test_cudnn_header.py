"""Our own declarations of cuDNN and the CUDA driver, against NVIDIA's headers."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from cudnn.real_library import wheels

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the wheels are for Linux")

API = (Path(__file__).parents[2] / "ffi" / "cudnn" / "api.h").read_text()
COMPARISON = Path(wheels.__file__).with_name("declarations.cc")


def compare(api, folder):
    (folder / "api.h").write_text(api)
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-fsyntax-only", f"-I{folder}"]
    return subprocess.run(
        [*command, *wheels.include_flags(), COMPARISON], capture_output=True, text=True
    )


def test_the_declarations_agree(tmp_path):
    result = compare(API, tmp_path)
    assert result.returncode == 0, result.stderr


def test_every_enumerator_is_compared():
    enums = re.findall(r"enum class (\w+) : int \{(.*?)\}", API, re.DOTALL)
    declared = {f"{name}::{value}" for name, body in enums for value in re.findall(r"k\w+", body)}
    assert declared == set(re.findall(r"SAME_VALUE\((\w+::\w+)", COMPARISON.read_text()))


@pytest.mark.parametrize(
    "right, wrong, named",
    [
        ("kBfloat16 = 9", "kBfloat16 = 8", "CUDNN_DATA_BFLOAT16"),
        ("Algorithm, Cell, BiasMode", "Cell, Algorithm, BiasMode", "cudnnSetRNNDescriptor_v8"),
        ("cuMemcpyDtoHAsync_v2", "cuMemcpyDtoHAsync", "cuMemcpyDtoHAsync"),
    ],
)
def test_a_wrong_declaration_is_caught(tmp_path, right, wrong, named):
    result = compare(API.replace(right, wrong), tmp_path)
    assert re.search(f"static.assert.*{named}", result.stderr)
