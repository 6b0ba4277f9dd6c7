"""What needs several devices runs in its own processes, as JAX fixes their number at start-up."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent


def run(*arguments, **variables):
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", **variables}
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_four_devices():
    files = sorted(HERE.glob("*on_four_devices.py"))
    report = run("-m", "pytest", "-q", *files, JAX_NUM_CPU_DEVICES="4")
    assert "skipped" not in report


def test_two_processes_train_as_one_does():
    example = HERE.parents[1] / "examples" / "data_parallel.py"
    one, two = (run(example, "--steps", "30", "--spawn", count) for count in "12")
    assert "2 devices in 2 processes" in two
    assert "cpu: " in two
    alone, together = (np.float64(re.findall(r"loss (\S+)", text)) for text in (one, two))
    assert together[-1] < 0.8 * together[0]
    np.testing.assert_allclose(together, alone, rtol=1e-3)
