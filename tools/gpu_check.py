"""Builds jax_rnn and checks its cuDNN path on this machine's GPU, offline, in eight minutes.

It needs JAX with CUDA, pytest, chex, pip, scikit-build-core, CMake and a C++ compiler, and uses
pytest-xdist, Flax and PyTorch if they are there. It installs nothing into the environment.
"""

import argparse
import concurrent.futures
import dataclasses
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WORK = ROOT / "build" / "gpu-check"
SITE = WORK / "site"
# Seconds from the start at which each stage is stopped. What one saves, the next may use.
BUILT_BY, CHECKED_BY, PEERS_BY, DONE_BY = 120, 270, 410, 465
REHEARSAL = "REHEARSAL on the host stand-in for cuDNN. Nothing below is a GPU result."


@dataclasses.dataclass(frozen=True)
class Step:
    """One Python process."""

    title: str
    arguments: tuple[str, ...]
    environment: dict[str, str] = dataclasses.field(default_factory=dict)
    may_crash: bool = False  # It gives cuDNN what jax_rnn never does, so a crash is an answer.


def _probe(title: str, name: str, may_crash: bool = False, **environment: str) -> Step:
    return Step(title, ("benchmarks/gpu_probes.py", name), environment, may_crash)


PROBES = (
    _probe("Numbers: LSTM and GRU", "numbers-lstm"),
    _probe("Numbers: projection and clip", "numbers-options"),
    _probe("Numbers: Elman", "numbers-elman"),
    _probe("Shapes and reserve: STANDARD", "accepts-standard"),
    _probe("Shapes and reserve: PERSIST_STATIC_SMALL_H", "accepts-small-h"),
    _probe("Shapes and reserve: PERSIST_STATIC", "accepts-static"),
    _probe("The plugin: FFI version, scratch memory, default choice", "plugin"),
    _probe("Among CUDA graphs", "graphs", XLA_FLAGS="--xla_gpu_graph_min_graph_size=1"),
    _probe("One empty row", "one-empty-row", may_crash=True),
    _probe("All rows empty", "all-rows-empty", may_crash=True),
    _probe("Padding", "padding"),
    _probe("Repeatability", "repeatability"),
    _probe(
        "Repeatability with cuBLAS's switch", "repeatability", CUBLAS_WORKSPACE_CONFIG=":4096:2"
    ),
    _probe("Misaligned pointers", "alignment", may_crash=True),
)


class Check:
    """Runs steps against one clock, and keeps their output in a report."""

    def __init__(self, report: Path, rehearse: bool) -> None:
        self.failed: list[str] = []
        self._report, self._rehearse, self._start = report, rehearse, time.monotonic()
        self._environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(
                filter(None, [str(SITE), str(ROOT / "tests"), os.environ.get("PYTHONPATH")])
            ),
            "PYTHONUNBUFFERED": "1",
            "JAX_RNN_LIBRARY_DIR": str(SITE / "jax_rnn" / "_native"),
            "JAX_PLATFORMS": "cpu" if rehearse else "cuda,cpu",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # Several processes share the GPU.
        }
        self._environment.pop("CUBLAS_WORKSPACE_CONFIG", None)
        report.parent.mkdir(parents=True, exist_ok=True)
        report.write_text("")

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def say(self, text: str) -> None:
        print(text, flush=True)
        with self._report.open("a") as report:
            print(text, file=report)

    def _execute(self, step: Step, deadline: float) -> tuple[int | None, str]:
        """The exit status, which is None if time ran out, and the output."""
        on_stand_in = self._rehearse and step.arguments[0].endswith(".py")
        command = [sys.executable, *("-m", "cudnn.rehearse") * on_stand_in, *step.arguments]
        limit = None if self._rehearse else max(0, deadline - self.elapsed)
        # A file, not a pipe, which a stopped step's own workers could hold open.
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            try:
                status = subprocess.run(
                    command,
                    cwd=ROOT,
                    env=self._environment | step.environment,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    timeout=limit,
                ).returncode
            except subprocess.TimeoutExpired:
                status = None
            output.seek(0)
            return status, output.read()

    def run(self, *steps: Step, deadline: float, at_once: int = 1) -> bool:
        """Reports the steps in order, and returns whether all so far have passed."""
        with concurrent.futures.ThreadPoolExecutor(at_once) as pool:
            outcomes = pool.map(lambda step: self._execute(step, deadline), steps)
            for step, (status, output) in zip(steps, outcomes, strict=True):
                verdict = "out of time" if status is None else f"exit {status}" if status else "ok"
                self.say(
                    f"\n== {step.title}: {verdict} ({self.elapsed:.0f} s in)\n{output.rstrip()}"
                )
                crashed = status is not None and status < 0
                if status != 0 and not (step.may_crash and crashed):
                    self.failed.append(f"{step.title} ({verdict})")
        return not self.failed


def run_stages(check: Check, rehearse: bool) -> None:
    """Stops early only if there is nothing to check."""
    # Asked for by name, since JAX falls back to the CPU when it sees no GPU.
    platform = "cpu" if rehearse else "cuda"
    devices = Step("Devices", ("-c", f"import jax; print(jax.devices('{platform}'))"))
    if not check.run(devices, deadline=BUILT_BY):
        check.say("\nThis needs JAX with CUDA, and a GPU. With neither, try --rehearse.")
        return
    shutil.rmtree(SITE, ignore_errors=True)
    offline = ("--no-index", "--no-build-isolation", "--no-deps", "--quiet")
    build = Step("Build", ("-m", "pip", "install", *offline, "--target", str(SITE), str(ROOT)))
    if not check.run(build, deadline=BUILT_BY):
        return

    half = max(1, min(8, (os.cpu_count() or 1) // 2))
    workers = ("-n", str(half)) if half > 1 and importlib.util.find_spec("xdist") else ()
    contract = ("-m", "pytest", "tests/contract", "-k", "cudnn", "-q", "--tb=short", *workers)
    check.run(Step("Contract suite", contract), *PROBES, deadline=CHECKED_BY, at_once=half + 1)

    # Timings have the GPU to themselves.
    tiny = ("--tiny",) * rehearse
    check.run(Step("Beside the peers", ("benchmarks/gpu.py", *tiny)), deadline=PEERS_BY)
    check.run(Step("Algorithms", ("benchmarks/gpu_algorithms.py", *tiny)), deadline=DONE_BY)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=WORK / "report.txt", help="where to write")
    parser.add_argument("--rehearse", action="store_true", help="try this program with no GPU")
    options = parser.parse_args()
    check = Check(options.report, options.rehearse)
    if options.rehearse:
        check.say(REHEARSAL)
    run_stages(check, options.rehearse)
    summary = f"FAILED: {'; '.join(check.failed)}" if check.failed else "Every step ran and passed"
    where = " on the stand-in, not a GPU" * options.rehearse
    check.say(f"\n{summary}{where}, in {check.elapsed:.0f} s. The report is {options.report}")
    return 1 if check.failed else 0


if __name__ == "__main__":
    sys.exit(main())
