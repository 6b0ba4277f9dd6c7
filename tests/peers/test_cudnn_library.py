"""The shipped handlers against the real libcudnn's own checks and answers, with no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the wheels are for Linux")


@pytest.fixture(scope="module")
def report():
    result = subprocess.run(
        [sys.executable, "-m", "cudnn.real_library.drive"],
        cwd=Path(__file__).parents[1],
        # The fake handle must never reach a real device.
        env={**os.environ, "JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def test_it_is_the_pinned_version(report):
    assert report["version"] == 92900


def test_descriptors_weight_offsets_and_arguments_are_accepted(report):
    assert [run for run in report["sweep"] if run["error"]] == []


def test_no_algorithm_that_we_choose_is_declined_and_the_reserve_always_fits(report):
    assert any("SMALL_H" in run["job"] for run in report["sweep"])
    assert [run for run in report["sweep"] if run["fallbacks"] != [0, 0]] == []


def test_the_reserve_formula_wastes_only_its_padding(report):
    for run in report["sweep"]:
        if not run["ragged"]:
            assert 0 <= run["spare_bytes_per_row"] < 512 + 32 * run["cells"], run


def test_an_algorithm_that_cudnn_declines_falls_back(report):
    run = report["too large to persist"]
    assert (run["error"], run["fallbacks"]) == (None, [2, 0])
    assert "CUDNN_STATUS_NOT_SUPPORTED" in run["reason"]


def test_the_limit_on_steps_is_where_we_split(report):
    assert report["most steps"]["error"] is None
    assert "CUDNN_STATUS_NOT_SUPPORTED" in report["too many steps"]["error"]


def test_errors_carry_cudnns_answers(report):
    assert "it takes 432 bytes, and ours takes 428" in report["short weights"]["error"]
    assert "cudnnSetRNNDataDescriptor: CUDNN_STATUS_BAD_PARAM (" in report["long row"]["error"]
