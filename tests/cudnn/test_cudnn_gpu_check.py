"""The parts of `make gpu-check` that need no build and no GPU."""

import importlib.util
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def load(monkeypatch):
    def load(path):
        monkeypatch.syspath_prepend((ROOT / path).parent)
        spec = importlib.util.spec_from_file_location(Path(path).stem, ROOT / path)
        monkeypatch.setitem(sys.modules, spec.name, importlib.util.module_from_spec(spec))
        spec.loader.exec_module(sys.modules[spec.name])
        return sys.modules[spec.name]

    return load


def test_every_probe_is_run(load):
    names = {step.arguments[1] for step in load("tools/gpu_check.py").PROBES}
    assert names == set(load("benchmarks/gpu_probes.py").PROBES)


@pytest.mark.parametrize(
    "probe, finding",
    [
        ("padding", "NaN in the padding of x reaches: dw."),
        ("one-empty-row", "CUDNN_STATUS_BAD_PARAM"),
        ("alignment", "differ from the aligned ones by 0."),
        ("accepts-standard", "float32 runs"),
    ],
)
def test_probes_find_what_the_stand_in_does(load, capsys, probe, finding):
    assert load("benchmarks/gpu_probes.py").PROBES[probe]()
    assert finding in capsys.readouterr().out


def test_failures_and_overruns_count_but_an_allowed_crash_does_not(load, tmp_path):
    tool = load("tools/gpu_check.py")
    check, crash = tool.Check(tmp_path / "report", False), "import os; os.kill(os.getpid(), 9)"
    steps = [
        tool.Step("fine", ("-c", "print('an answer')")),
        tool.Step("allowed", ("-c", crash), may_crash=True),
        tool.Step("crash", ("-c", crash)),
        tool.Step("error", ("-c", "raise SystemExit(3)"), may_crash=True),
    ]
    assert not check.run(*steps, deadline=600, at_once=2)
    check.run(tool.Step("slow", ("-c", "import time; time.sleep(600)")), deadline=0)
    assert check.failed == ["crash (exit -9)", "error (exit 3)", "slow (out of time)"]
    assert "an answer" in (tmp_path / "report").read_text()


def test_without_a_gpu_it_fails_before_building(load, tmp_path, monkeypatch):
    tool = load("tools/gpu_check.py")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(sys, "argv", ["gpu_check.py", "--report", str(tmp_path / "report")])
    assert tool.main() == 1
    report = (tmp_path / "report").read_text()
    assert "needs JAX with CUDA" in report and "Build" not in report
