"""Runs the generated source through the shipped handlers, on the machine in `simulator/`.

It shows that the source is right by the rules that the simulator knows. It is no GPU result.
"""

import contextlib
import ctypes
import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import jax
from cudnn.stand_in import cached_library, compile_library

from jax_rnn._backends import cuda, hoisted, library
from jax_rnn._backends.cuda import planner, runtime
from jax_rnn._backends.cuda.check import SelfCheck
from jax_rnn._backends.cuda.layout import Link
from jax_rnn._backends.cuda.nvrtc import Binary, CompileError
from jax_rnn._compiler.compiled_loop import Compiler

SOURCES = Path(__file__).parent / "simulator"
FFI = Path(__file__).parents[2] / "ffi" / "cuda"
H100 = {"major": 9, "minor": 0, "multiprocessors": 132, "shared_bytes": 227 * 1024}
H100 |= {"largest_cluster": 16, "microseconds_a_sweep": 50_000, "late_sweeps": 0}
# Tiny cells would all run in one block, so these make them use each link.
PLANS = {
    "alone": {"team": 1},
    "cluster": {"team": 2, "link": Link.CLUSTER},
    "mail": {"team": 2, "link": Link.MAIL},
}


@functools.cache
def host():
    """The simulator, which is also the CUDA driver. Kernels find their primitives in it."""
    sources = [*sorted(SOURCES.iterdir()), FFI / "driver.h", FFI / "kernel" / "arguments.h"]
    flags = "-O2", "-U_FORTIFY_SOURCE", "-Wl,-Bsymbolic", "-isystem", jax.ffi.include_dir()
    path = compile_library("simulator", sources, *flags)
    loaded = ctypes.CDLL(str(path))
    loaded.simulator_get.restype = ctypes.c_int64
    for name, value in H100.items():
        loaded.simulator_set(name.encode(), ctypes.c_int64(value))
    return loaded


@functools.cache
def _handlers():
    """A copy of the shipped library, since each copy binds to one driver for good."""
    shipped = Path(library.load("cuda")._name)
    copy = cached_library("cuda", shipped.read_bytes(), functools.partial(shutil.copy, shipped))
    native = ctypes.CDLL(str(copy))
    host().simulator_wrap(
        native.jax_rnn_cuda_prepare,
        native.jax_rnn_cuda_execute,
        native.jax_rnn_cuda_execute_with_mail,
    )
    for sweep in ("infer", "forward", "backward"):
        for link in (Link.ALONE, Link.MAIL):
            handler = getattr(host(), f"simulator_execute{'_with_mail' * (link == Link.MAIL)}")
            name = runtime.target_name(sweep, link)
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    return native


class HostRuntime(runtime.Runtime):
    """The CPU, posing as the card that the simulator is set to when it is first asked."""

    platform = "cpu"

    def __init__(self, edit=lambda text: text):
        self.driver, self.handlers, self._edit = host()._name, _handlers(), edit

    def prepare(self):
        self.card()

    def compile(self, kernel):
        files = dict(kernel.headers) | {"device.cuh": (SOURCES / "device.h").read_text()}
        files = {
            name: self._edit(text) for name, text in (files | {"loop.cc": kernel.text}).items()
        }

        def build(path):
            with tempfile.TemporaryDirectory() as folder:
                for name, text in files.items():
                    Path(folder, name).write_text(text)
                command = [os.environ.get("CXX", "c++"), "-std=c++17", "-w", "-pipe", "-shared"]
                command += ["-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-nostdlib"]
                command += ["loop.cc", self.driver, "-o", path]
                done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            if done.returncode:
                raise CompileError(done.stderr)

        path = cached_library("kernel", repr((files, self.driver)).encode(), build)
        return Binary(bytes(path), 0)


def new_emitter(runtime=None, self_check=False):
    """The self-check would take most of a small test's time, so it is optional."""

    class Simulated(cuda.Persistent):
        platform = "cpu"

    Simulated.runtime = runtime or HostRuntime()
    Simulated.self_check = SelfCheck(Simulated.runtime)
    if not self_check:
        Simulated.self_check.fault = lambda layout: None
    return Compiler(Simulated, Simulated.unavailable, hoisted.EMITTER, joins_directions=True)


shared_emitter = functools.cache(new_emitter)


def over(link):
    """Forces a link of `PLANS`. Any other name leaves it to the planner."""
    return planner.forced(**PLANS.get(link, {}))


@contextlib.contextmanager
def installed(link=None, emitter=None):
    """Makes `implementation="cuda"` run on the CPU, over a link of `PLANS` or as it is planned."""
    before, cuda.EMITTER = cuda.EMITTER, emitter or shared_emitter()
    try:
        with over(link), jax.default_device(jax.devices("cpu")[0]):
            yield
    finally:
        cuda.EMITTER = before


def read(name):
    """One of the simulator's counts."""
    return host().simulator_get(name.encode())


@contextlib.contextmanager
def settings(**values):
    """Changes the simulated card. Wait for the results before leaving the block."""
    before = {name: read(name) for name in values}
    try:
        for name, value in values.items():
            host().simulator_set(name.encode(), ctypes.c_int64(value))
        yield
    finally:
        for name, value in before.items():
            host().simulator_set(name.encode(), ctypes.c_int64(value))
