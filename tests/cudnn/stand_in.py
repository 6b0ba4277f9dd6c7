"""Runs the shipped cuDNN handlers on the CPU platform, against the stand-in in `host/`.

It shows that our side of the calls is right. It says nothing about a real GPU.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import jax

from jax_rnn._backends import cudnn, library
from jax_rnn._backends.cudnn import runtime
from jax_rnn._backends.cudnn.check import Verdict

SOURCES = Path(__file__).parent / "host"
CACHE = Path(__file__).parents[2] / "build" / "cudnn-stand-in"


def cached_library(name, fingerprint, make):
    """The file that `make(path)` writes. A rename publishes it, so workers may race."""
    path = CACHE / f"{name}-{hashlib.sha256(fingerprint).hexdigest()[:16]}.so"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            make(Path(folder, path.name))
            Path(folder, path.name).replace(path)
    return path


def compile_library(name, sources, *flags):
    """Builds the `.cc` files among `sources` into a shared library, unless that has been done."""
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-O1", "-shared", "-fPIC"]
    command += [*(str(path) for path in sources if path.suffix == ".cc"), *flags]
    fingerprint = repr((command, jax.__version__, [path.read_bytes() for path in sources])).encode()
    return cached_library(
        name, fingerprint, lambda out: subprocess.run([*command, "-o", out], check=True)
    )


@functools.cache
def host():
    """The stand-in for cuDNN, the CUDA driver, and XLA's stream and allocator."""
    flags = ("-isystem", jax.ffi.include_dir())
    loaded = ctypes.CDLL(str(compile_library("host", sorted(SOURCES.iterdir()), *flags)))
    loaded.stand_in_get.restype = ctypes.c_int64
    return loaded


def private_handlers():
    """A copy of the shipped library, since each copy binds to one cuDNN for good."""
    shipped = Path(library.load("cudnn")._name)
    copy = cached_library("handlers", shipped.read_bytes(), functools.partial(shutil.copy, shipped))
    return ctypes.CDLL(str(copy))


@functools.cache
def _registered_handlers():
    native = private_handlers()
    host().stand_in_wrap(native.jax_rnn_cudnn_forward, native.jax_rnn_cudnn_backward)
    runtime.register("cpu", host().stand_in_forward, host().stand_in_backward)
    return native


class HostRuntime(runtime.Runtime):
    """The CPU, posing as one H100."""

    platform = "cpu"

    def __init__(self):
        self.libraries = (host()._name, host()._name)
        self.handlers = _registered_handlers()
        self.gpus = [runtime.Gpu((9, 0), 132)]


def new_kernel(self_check=False):
    """A kernel on the stand-in. The self-check would spoil the counts, so it is optional."""
    kernel = cudnn.CudnnKernel(HostRuntime())
    if not self_check:
        kernel.self_check.verdict = lambda job, dtype: Verdict()
    return kernel


shared_kernel = functools.cache(new_kernel)


def install():
    """Makes `implementation="cudnn"` run on the CPU. The default there does not change."""
    cudnn.KERNEL = shared_kernel()


def read(name):
    """One of the stand-in's counts, or a `last_*` value."""
    return host().stand_in_get(name.encode())


@contextlib.contextmanager
def counting(*names):
    """Yields a dict that says, after the block, how much these counts or fallbacks grew in it."""

    def counts():
        fallbacks = shared_kernel().runtime.fallbacks()._asdict()
        return {name: fallbacks.get(name, read(name)) for name in names}

    before, grown = counts(), {}
    yield grown
    grown.update({name: count - before[name] for name, count in counts().items()})


@contextlib.contextmanager
def fault(name, value=1):
    """Makes the stand-in misbehave. Wait for the results before leaving the block."""
    host().stand_in_set(name.encode(), ctypes.c_int64(value))
    try:
        yield
    finally:
        host().stand_in_set(name.encode(), ctypes.c_int64(0))
