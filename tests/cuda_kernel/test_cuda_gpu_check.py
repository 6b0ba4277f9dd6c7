"""The programs with which `make gpu-check` judges and times the generated kernel."""

import importlib
import sys
from pathlib import Path

import pytest
from cuda_kernel import simulation
from cudnn import stand_in

from jax_rnn._backends import cuda, cudnn


@pytest.fixture
def run(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    monkeypatch.setattr(cudnn, "KERNEL", stand_in.shared_kernel())
    monkeypatch.setattr(cuda.Persistent, "runtime", simulation.HostRuntime())

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments, "--tiny"])
        return importlib.import_module(f"benchmarks.gpu.{name}").main()

    return run


def test_a_verdict_tells_a_right_kernel_from_a_wrong_one(run, capsys):
    wrong = simulation.HostRuntime(
        lambda text: text.replace("weights, low, high", "weights, low, low")
    )
    with simulation.installed(None, simulation.new_emitter(wrong)):
        assert run("verdicts", "cuda-mail") == 1
    lines = capsys.readouterr().out.splitlines()
    assert [line.startswith("FAILED") for line in lines] == [True, False, True]  # Of tensor cores.


def test_the_sweep_prints_constants(run, capsys):
    run("planner")
    assert "Times(barrier=" in capsys.readouterr().out
