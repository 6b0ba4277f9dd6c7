"""Builds jax_rnn and checks it on this machine's GPU, offline, in under ten minutes.

It first says whether each way of running is right, then times them, and then checks at length.
It needs JAX with CUDA, Flax, pytest, chex, CMake and a C++ compiler. It uses pytest-xdist, PyTorch
and compute-sanitizer if they are there, and installs nothing into the environment.
"""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import importlib.util
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WORK = ROOT / "build" / "gpu-check"
# Seconds from the start at which each stage is stopped. What one saves, the next may use, and what
# is left at the end goes to the steps that were stopped.
JUDGED_BY, TIMED_BY, DONE_BY = 90, 340, 570
STAGES = ("verdicts", "times", "checks")
CORES = os.cpu_count() or 1
OUT_OF_TIME = "out of time"
REHEARSAL = "REHEARSAL on the stand-in for cuDNN and the simulator. Nothing below is a GPU result."


@dataclasses.dataclass(frozen=True)
class Step:
    """One process. It reports each thing that is wrong on a line that starts with FAILED."""

    title: str
    arguments: tuple[str, ...]
    environment: tuple[tuple[str, str], ...] = ()
    may_crash: bool = False  # It gives cuDNN what jax_rnn never does, so a crash is an answer.
    program: str = sys.executable


def _probe(title: str, name: str, may_crash: bool = False, **environment: str) -> Step:
    return Step(title, ("benchmarks/gpu/probes.py", name), tuple(environment.items()), may_crash)


WAYS = ("cudnn", "hoisted", "cuda-alone", "cuda-cluster", "cuda-mail")
TIMINGS = {
    "The generated kernel": "generated",
    "The planner's constants": "planner",
    "Matrix states": "matrix_states",
    "Beside the peers": "peers",
    "The hoisted scan": "hoisted",
    "Algorithms": "algorithms",
    "Beside a tuned Flax": "tuned_flax",
}
DEFAULTS = tuple(
    Step(f"By default: {title}", ("benchmarks/gpu/defaults.py", name))
    for name, title in {
        "layers": "options and transformations",
        "models": "Flax modules, attention and decoding",
        "sizes-float32": "real sizes in float32",
        "sizes-half": "real sizes in half types",
    }.items()
)
PROBES = (
    _probe("The plugin: FFI version, scratch memory, default choice", "plugin"),
    _probe("Numbers: LSTM and GRU", "numbers-lstm"),
    _probe("Numbers: projection", "numbers-projection"),
    _probe("Numbers: Elman", "numbers-elman"),
    _probe("Shapes and reserve: STANDARD", "accepts-standard"),
    _probe("Shapes and reserve: PERSIST_STATIC_SMALL_H", "accepts-small-h"),
    _probe("Shapes and reserve: PERSIST_STATIC", "accepts-static"),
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


def sanitized(tool: str, way: str) -> Step:
    """A small run of the generated kernel under one of compute-sanitizer's tools."""
    quiet = "--report-api-errors", "no"  # XLA's own probes of the driver may fail.
    options = "--tool", tool, "--error-exitcode", "1", "--kernel-name", "kne=loop", *quiet
    program = sys.executable, "benchmarks/gpu/verdicts.py", way, "--tiny"
    return Step(f"{way} under {tool}", (*options, *program), program="compute-sanitizer")


def suite(title: str, *selection: str, workers: int = 1) -> Step:
    """A run of pytest that has named its tests and shown their failures, wherever it is stopped."""
    parallel = ("-n", str(workers)) if workers > 1 and importlib.util.find_spec("xdist") else ()
    options = ("-p", "failures_at_once", "-v", "--tb=short", "-rN")
    return Step(title, ("-m", "pytest", *options, *parallel, *selection))


def _search_path(variable: str, *folders: Path) -> str:
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Ends a step and its workers. Each Python among them first prints where it stands."""
    with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGABRT)
        time.sleep(1)
        os.killpg(process.pid, signal.SIGKILL)
        process.wait(5)


class Check:
    """Runs steps against one clock, and keeps their output in a report."""

    def __init__(self, report: Path, rehearse: bool, work: Path = WORK) -> None:
        self.work, self.rehearse = work, rehearse
        self.verdicts: dict[Step, str] = {}  # Of the steps that have not passed.
        self._findings: dict[Step, list[str]] = {}
        self._report, self._start = report, time.monotonic()
        self._interrupted = threading.Event()
        self._environment = {
            **os.environ,
            "PATH": _search_path("PATH", Path(sys.executable).parent),
            "PYTHONPATH": _search_path("PYTHONPATH", ROOT, ROOT / "tests", ROOT / "tools"),
            "PYTHONUNBUFFERED": "1",
            "PYTHONFAULTHANDLER": "1",
            "JAX_RNN_LIBRARY_DIR": str(work / "built" / "libraries"),
            "JAX_RNN_CACHE_DIR": str(work / "kernels"),
            "JAX_PLATFORMS": "cpu" if rehearse else "cuda,cpu",
            "JAX_COMPILATION_CACHE_DIR": str(work / "compiled"),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            # Several processes share the GPU and the cores.
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "OPENBLAS_NUM_THREADS": "2",
        }
        for name in ("CUBLAS_WORKSPACE_CONFIG", "JAX_RNN_PREFER"):
            self._environment.pop(name, None)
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

        def is_over() -> bool:
            return self._interrupted.is_set() or (self.elapsed >= deadline and not self.rehearse)

        if is_over():
            return None, "It was not started."
        on_stand_in = self.rehearse and step.arguments[0].endswith(".py")
        command = [step.program, *("-m", "cudnn.rehearse") * on_stand_in, *step.arguments]
        # A file, not a pipe, which a stopped step's own workers could hold open.
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            try:
                process = subprocess.Popen(
                    command,
                    cwd=ROOT,
                    env=self._environment | dict(step.environment),
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
            except FileNotFoundError:
                return 127, f"FAILED: {step.program} is not installed."
            while (status := process.poll()) is None and not is_over():
                time.sleep(0.05)
            if status is None:
                _stop(process)
            output.seek(0)
            return status, output.read()

    def _record(self, step: Step, status: int | None, output: str) -> None:
        verdict = OUT_OF_TIME if status is None else f"exit {status}" if status else "ok"
        self.say(f"\n== {step.title}: {verdict} ({self.elapsed:.0f} s in)\n{output.rstrip()}")
        findings = re.findall(r"^FAILED.*", output, re.MULTILINE)
        if status == 0 or (step.may_crash and status is not None and status < 0):
            # A second try does not undo what the first one found.
            if not self._findings.get(step):
                self.verdicts.pop(step, None)
        else:
            self.verdicts[step] = verdict
            self._findings[step] = [*dict.fromkeys([*self._findings.get(step, []), *findings])]

    def run(self, *steps: Step, deadline: float, at_once: int = 1) -> bool:
        """Reports each step as it ends, and returns whether these have passed."""
        with concurrent.futures.ThreadPoolExecutor(at_once) as pool:
            running = {pool.submit(self._execute, step, deadline): step for step in steps}
            try:
                for done in concurrent.futures.as_completed(running):
                    self._record(running[done], *done.result())
            except BaseException:
                self._interrupted.set()  # The steps are in their own sessions, so Ctrl-C missed.
                raise
        return self.verdicts.keys().isdisjoint(steps)

    def finish_stopped(self, deadline: float) -> None:
        """Runs again what ran out of time. What it had compiled by then is in the cache."""
        for step in [step for step, verdict in self.verdicts.items() if verdict == OUT_OF_TIME]:
            if self.elapsed < deadline:
                self.run(step, deadline=deadline)

    def summary(self) -> str:
        """Each step that failed, with the first things that it found."""
        lines = []
        for step, verdict in self.verdicts.items():
            findings = self._findings[step]
            lines += [f"FAILED: {step.title} ({verdict})", *(f"  {f:.300}" for f in findings[:10])]
            lines += [f"  and {len(findings) - 10} more"] * (len(findings) > 10)
        return "\n".join(lines) or "Every step ran and passed."


def build(check: Check, *names: str, deadline: float, source: Path = ROOT) -> bool:
    """Builds with CMake itself, since pip would pass over a failure and install no kernels."""
    folder = check.work / "built"
    options = (
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={folder}/libraries",
    )
    targets = "--target", *(f"jax_rnn_{name}" for name in names)
    load = f"from jax_rnn._backends.library import load; [load(name) for name in {names}]"
    steps = [
        Step("Configure", ("-S", str(source), "-B", str(folder), *options), program="cmake"),
        Step(
            "Build", ("--build", str(folder), "--parallel", str(CORES), *targets), program="cmake"
        ),
        Step("Load the libraries", ("-c", load)),
    ]
    return all(check.run(step, deadline=deadline) for step in steps)


def give_verdicts(check: Check) -> None:
    """Each way has a process of its own, since a faulty kernel ends it."""
    tiny = ("--tiny",) * check.rehearse
    steps = [Step(way, ("benchmarks/gpu/verdicts.py", way, *tiny)) for way in WAYS]
    check.run(*steps, deadline=JUDGED_BY, at_once=min(CORES, len(steps)))
    lines = (f"  {step.title}: {check.verdicts.get(step, 'right')}" for step in steps)
    check.say("\n".join([f"\nAfter {check.elapsed:.0f} s:", *lines]))


def take_times(check: Check, deadline: float) -> None:
    """One at a time, so that each has the GPU to itself."""
    for title, name in TIMINGS.items():
        arguments = f"benchmarks/gpu/{name}.py", *("--tiny",) * check.rehearse
        check.run(Step(title, arguments), deadline=deadline)


def check_at_length(check: Check) -> None:
    if not build(check, "cpu", deadline=DONE_BY):
        return
    half = max(1, min(8, CORES // 2))
    selection = "tests/contract", "-k", "cuda or cudnn or hoisted"
    steps = [suite("Contract suite", *selection, workers=half), *DEFAULTS, *PROBES]
    if shutil.which("compute-sanitizer") and not check.rehearse:
        tools = "memcheck", "racecheck", "synccheck"
        steps[1:1] = [sanitized(tool, way) for tool in tools for way in WAYS if "cuda" in way]
    else:
        check.say("\nNothing runs under compute-sanitizer, which needs a GPU and must be on PATH.")
    check.run(*steps, deadline=DONE_BY, at_once=half + 1)


def run_stages(check: Check, stages: Sequence[str]) -> None:
    """Stops early only if there is nothing to check."""
    # Asked for by name, since JAX falls back to the CPU when it sees no GPU.
    platform = "cpu" if check.rehearse else "cuda"
    devices = Step("Devices", ("-c", f"import jax; print(jax.devices('{platform}'))"))
    if not check.run(devices, deadline=JUDGED_BY):
        check.say("\nThis needs JAX with CUDA, and a GPU. With neither, try --rehearse.")
        return
    shutil.rmtree(check.work / "built", ignore_errors=True)
    if not build(check, "cuda", "cudnn", deadline=DONE_BY):  # The CPU's takes longer, and can wait.
        return
    if "verdicts" in stages:
        give_verdicts(check)
    if "times" in stages:
        take_times(check, TIMED_BY if "checks" in stages else DONE_BY)
    if "checks" in stages:
        check_at_length(check)
    check.finish_stopped(DONE_BY)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=WORK / "report.txt", help="where to write")
    parser.add_argument("--rehearse", action="store_true", help="try this program with no GPU")
    parser.add_argument("--only", choices=STAGES, nargs="+", help="give all the time to these")
    options = parser.parse_args()
    # A stopped step aborts, and a core file of it would be gigabytes long.
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    check = Check(options.report, options.rehearse)
    if options.rehearse:
        check.say(REHEARSAL)
    run_stages(check, options.only or STAGES)
    where = " on the stand-in, not a GPU" * options.rehearse
    check.say(f"\n{check.summary()}\nIt took {check.elapsed:.0f} s{where}. See {options.report}")
    return 1 if check.verdicts else 0


if __name__ == "__main__":
    sys.exit(main())
