"""The parts of `make gpu-check` that need no build and no GPU."""

import importlib.util
import sys
import time
from pathlib import Path

import pytest
from cudnn.stand_in import fault

import jax_rnn
from jax_rnn._backends import cpu

ROOT = Path(__file__).parents[2]


@pytest.fixture
def load(monkeypatch):
    def load(path):
        monkeypatch.syspath_prepend(ROOT)
        name = path.removesuffix(".py").replace("/", ".")
        spec = importlib.util.spec_from_file_location(name, ROOT / path)
        monkeypatch.setitem(sys.modules, spec.name, importlib.util.module_from_spec(spec))
        spec.loader.exec_module(sys.modules[spec.name])
        return sys.modules[spec.name]

    return load


@pytest.fixture
def tool(load):
    return load("tools/gpu_check.py")


@pytest.fixture
def check(tool, tmp_path):
    made = tool.Check(tmp_path / "report", False, tmp_path)
    made._environment["JAX_PLATFORMS"] = "cpu"
    return made


@pytest.fixture
def as_default(kernel, monkeypatch):
    monkeypatch.setattr(cpu, "KERNEL", kernel)


def verdicts(check):
    return {step.title: verdict for step, verdict in check.verdicts.items()}


def test_every_probe_and_every_group_of_defaults_is_run(tool, load):
    probes, defaults = load("benchmarks/gpu/probes.py"), load("benchmarks/gpu/defaults.py")
    assert {step.arguments[1] for step in tool.PROBES} == set(probes.PROBES)
    assert {step.arguments[1] for step in tool.DEFAULTS} == set(defaults.GROUPS)
    assert tuple(load("benchmarks/gpu/verdicts.py").WAYS) == tool.WAYS
    assert all((ROOT / f"benchmarks/gpu/{name}.py").exists() for name in tool.TIMINGS.values())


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
    assert load("benchmarks/gpu/probes.py").PROBES[probe]()
    assert finding in capsys.readouterr().out


def test_failures_and_overruns_count_but_an_allowed_crash_does_not(tool, check, tmp_path):
    crash = "import os; os.kill(os.getpid(), 9)"
    steps = [
        tool.Step("fine", ("-c", "print('an answer')")),
        tool.Step("allowed", ("-c", crash), may_crash=True),
        tool.Step("crash", ("-c", crash)),
        tool.Step("error", ("-c", "print('FAILED here'); raise SystemExit(3)"), may_crash=True),
        tool.Step("absent", ("--help",), program=str(tmp_path / "absent")),
    ]
    assert not check.run(*steps, deadline=600, at_once=2)
    check.run(tool.Step("late", ("-c", "")), deadline=0)
    expected = {"crash": "exit -9", "error": "exit 3", "absent": "exit 127", "late": "out of time"}
    assert verdicts(check) == expected
    assert "an answer" in (tmp_path / "report").read_text()
    assert "FAILED: error (exit 3)\n  FAILED here" in check.summary()


def test_time_that_is_left_goes_to_the_steps_that_were_stopped(tool, check):
    check.run(tool.Step("late", ("-c", "")), deadline=0)
    check.run(tool.Step("wrong", ("-c", "raise SystemExit(1)")), deadline=600)
    check.finish_stopped(600)
    assert verdicts(check) == {"wrong": "exit 1"}
    assert 540 < tool.DONE_BY < 590


def test_steps_share_what_they_compile(tool, check, tmp_path):
    program = "import jax; jax.config.update('jax_log_compiles', True); jax.jit(abs)(1.0)"
    for hits in (0, 1):
        assert check.run(tool.Step("compile", ("-c", program)), deadline=600)
        assert (tmp_path / "report").read_text().count("cache hit for 'jit_abs'") == hits


STUCK_SUITE = """
import pathlib, time
def test_wrong(): assert 6 * 7 == 43
def test_stuck(): pathlib.Path(__file__).with_name("stuck").touch(); time.sleep(600)
"""


def test_a_stopped_suite_has_shown_its_failures_and_where_it_stood(
    tool, check, tmp_path, monkeypatch
):
    (tmp_path / "test_it.py").write_text(STUCK_SUITE)
    give_up = time.monotonic() + 120
    clock = property(lambda _: int((tmp_path / "stuck").exists() or time.monotonic() > give_up))
    monkeypatch.setattr(tool.Check, "elapsed", clock)
    monkeypatch.setitem(check._environment, "PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    check.run(tool.suite("suite", str(tmp_path / "test_it.py")), deadline=1)
    report = (tmp_path / "report").read_text()
    assert verdicts(check) == {"suite": "out of time"}
    assert "assert (6 * 7) == 43" in report and "in test_stuck" in report
    assert "::test_wrong" in check.summary()


@pytest.mark.parametrize(
    "rules, failed, text",
    [
        ("project(it CXX)\nadd_library(jax_rnn_cuda it.cc)", "Build", "this does not compile"),
        ("project(it NONE)\nadd_custom_target(jax_rnn_cuda)", "Load the libraries", "is not in"),
    ],
)
def test_a_build_that_gives_no_kernels_fails_and_says_why(
    tool, check, tmp_path, rules, failed, text
):
    (tmp_path / "CMakeLists.txt").write_text(f"cmake_minimum_required(VERSION 3.18)\n{rules}")
    (tmp_path / "it.cc").write_text("#error this does not compile")
    assert not tool.build(check, "cuda", deadline=600, source=tmp_path)
    assert list(verdicts(check)) == [failed]
    assert text in (tmp_path / "report").read_text()


def test_a_wrong_gradient_at_a_real_width_is_found_by_name(load, as_default, capsys):
    defaults, spec = load("benchmarks/gpu/defaults.py"), jax_rnn.GRUSpec(3, 200)

    def right():
        return defaults.check_size(spec, 2, 3, "float32", "highest", True)

    def wrong():
        with fault("halve_weight_gradients"):
            return right()

    assert not defaults.run_all({"wrong": wrong, "right": right})
    first, second = capsys.readouterr().out.splitlines()
    assert first.startswith("FAILED wrong") and "gradients.weights[0]['w_hh'] by 0.5" in first
    assert second.startswith("right: agrees")


def test_a_workload_fails_if_it_misses_cudnn_or_differs(load, kernel, monkeypatch):
    defaults = load("benchmarks/gpu/defaults.py")
    workload = defaults.workloads.LAYERS["An ensemble"]
    with pytest.raises(defaults.Mismatch, match="does not run on cuDNN"):
        defaults.check_workload(workload)
    monkeypatch.setattr(cpu, "KERNEL", kernel)
    with fault("swap_gates"), pytest.raises(defaults.Mismatch, match="arrays differ"):
        defaults.check_workload(workload)


def test_flax_runs_in_half_types_and_a_wrong_peer_costs_only_its_own_figures(
    load, as_default, monkeypatch, capsys
):
    gpu = load("benchmarks/gpu/peers.py")

    def doubled(*arguments):
        run = gpu._ours(*arguments)
        return lambda: 2 * run()

    contestants = {gpu.OURS: gpu._ours, "doubled": doubled, gpu.FLAX: gpu._flax}
    monkeypatch.setattr(gpu, "CONTESTANTS", contestants)
    monkeypatch.setattr(gpu.timing, "race", lambda runs, rounds: dict.fromkeys(runs, 7))
    case = gpu.Case("tiny", "GRU", 2, 3, 4, 5)
    assert not gpu.report([(case, "float16"), (case, "bfloat16")])
    output = capsys.readouterr().out
    assert output.count("| 7 | - | 7 |") == output.count("FAILED doubled") == 4


def test_without_a_gpu_it_fails_before_building(tool, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(sys, "argv", ["gpu_check.py", "--report", str(tmp_path / "report")])
    assert tool.main() == 1
    report = (tmp_path / "report").read_text()
    assert "needs JAX with CUDA" in report and "Build" not in report
