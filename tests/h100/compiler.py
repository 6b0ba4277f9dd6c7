"""Compiles a function for an H100 on a machine with no GPU, and says what it would launch.

Nothing runs and nothing is autotuned, so this gives counts and never times. It needs
requirements/h100.txt, and `JAX_PLATFORMS=cpu`.
"""

import contextlib
import functools
import os
import re
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies
from jax.extend import backend

from jax_rnn._backends import cuda, cudnn
from jax_rnn._backends.cudnn.runtime import Gpu

_THUNK = re.compile(r"( *)\d+: k(\w+) *(?:\[.*?\])? *(\S*)")
# These only hold other thunks.
_CONTAINERS = ("While", "Conditional", "Sequential", "DynamicSlice", "DynamicSliceFusion")


class Launch(NamedTuple):
    """One kernel, copy or library call."""

    kind: str  # XLA's name for the thunk, such as "CustomKernel", "Copy" or "CustomCall".
    name: str  # The fusion's name, for a kernel.

    @property
    def is_product(self):
        return self.kind in ("Gemm", "CublasLtMatmul") or "gemm" in self.name


class Program(NamedTuple):
    """A compiled function, as one device sees it."""

    hlo: str  # After optimization.
    outside: list[Launch]  # What is in no loop.
    # For each loop in the order of starting, what one trip of its body launches. That includes the
    # kernel that counts the trips. An inner loop has its own entry, and is not in the outer one's.
    loops: list[list[Launch]]

    @property
    def kernel_calls(self):
        """The names of the library's custom calls, sorted, since the text is in no order."""
        return sorted(re.findall(r'custom_call_target="(jax_rnn_\w+)"', self.hlo))


@functools.cache
def devices(count=1):
    """So many H100s in one host, for meshes and shardings."""
    description = Path(__file__).with_name("device.textproto").read_text()
    return topologies.get_topology_desc(
        platform="cuda", target_config=description, topology=f"1x1x{count}"
    ).devices


@contextlib.contextmanager
def _as_on_a_gpu():
    """Makes the process look to jax_rnn like one with an H100. The self-check has no device."""
    backends = {**backend.backends(), "cuda": None}
    quick = jax.config.values["jax_disable_most_optimizations"]  # tests/conftest.py sets it.
    jax.config.update("jax_disable_most_optimizations", False)
    try:
        with (
            mock.patch.object(backend, "backends", lambda: backends),
            mock.patch.dict(os.environ, JAX_RNN_CUDA_DEVICE="h100"),
            mock.patch.dict(vars(cuda.Persistent.runtime), devices=[]),
            mock.patch.object(jax, "default_backend", lambda: "gpu"),
            mock.patch.dict(vars(cudnn.KERNEL.runtime), devices=[], gpus=[Gpu((9, 0), 132)]),
        ):
            yield
    finally:
        jax.config.update("jax_disable_most_optimizations", quick)


def _read_thunks(text):
    """Sorts XLA's thunk sequence by loop. Depth shows only in the indentation of the thunks."""
    outside, loops = [], []
    enclosing = []  # [indentation, where launches go] for each loop that is open.
    for line in text.splitlines():
        if line.strip() == "body:":
            enclosing[-1][1] = []
            loops.append(enclosing[-1][1])
        if not (thunk := _THUNK.match(line)):
            continue
        indentation, kind, name = len(thunk[1]), thunk[2], thunk[3]
        enclosing = [loop for loop in enclosing if loop[0] < indentation]
        if kind == "While":
            enclosing.append([indentation, []])  # The condition's are dropped: a scan skips it.
        elif kind not in _CONTAINERS:
            (enclosing[-1][1] if enclosing else outside).append(Launch(kind, name))
    return outside, loops


def _as_type(argument):
    """Whatever is not yet on the H100s goes to the first."""
    sharding = getattr(argument, "sharding", None)
    if not isinstance(argument, jax.ShapeDtypeStruct) or sharding is None:
        sharding = jax.sharding.SingleDeviceSharding(devices()[0])
    dtype = argument.dtype if hasattr(argument, "dtype") else np.result_type(argument)
    return jax.ShapeDtypeStruct(np.shape(argument), dtype, sharding=sharding)


def compile_for_h100(function, *arguments, **compiler_options):
    """Arguments are pytrees of arrays or `ShapeDtypeStruct`s, which may be sharded on `devices`."""
    types = jax.tree.map(_as_type, arguments)
    with _as_on_a_gpu(), tempfile.TemporaryDirectory() as dump:
        # A new function each time, so that no trace made for the CPU is found in JAX's caches.
        lowered = jax.jit(lambda *traced: function(*traced)).lower(*types)
        compiled = lowered.compile({"xla_dump_to": dump, **compiler_options})
        (thunks,) = Path(dump).glob("*.thunk_sequence.txt")
        return Program(compiled.as_text(), *_read_thunks(thunks.read_text()))
