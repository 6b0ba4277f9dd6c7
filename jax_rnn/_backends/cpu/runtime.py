"""Loads the CPU kernel's library, and gives it its settings."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator

import jax

from jax_rnn._backends import library
from jax_rnn._backends.cpu import cores

_PASSES = ("infer", "forward", "backward")
_MATRIX_PASSES = ("matrix_forward", "matrix_backward")
_MAX_THREADS = 256
FORMATS = {None: 0, "bfloat16": 1, "int8": 2}  # As in ffi/cpu/formats/products.h.


@functools.cache
def _registered() -> ctypes.CDLL:
    native = library.load("cpu")
    native.jax_rnn_cpu_instruction_sets.restype = ctypes.c_char_p
    native.jax_rnn_cpu_instruction_set.restype = ctypes.c_char_p
    native.jax_rnn_cpu_operations.restype = ctypes.c_char_p
    native.jax_rnn_cpu_products.restype = ctypes.c_char_p
    handlers = {name: native[f"jax_rnn_cpu_{name}"] for name in (*_PASSES, *_MATRIX_PASSES)}
    # The interpreter has one handler, under three names that a profile tells apart.
    handlers |= {f"program_{name}": native.jax_rnn_cpu_program for name in _PASSES}
    for target, handler in handlers.items():
        capsule = jax.ffi.pycapsule(handler)
        jax.ffi.register_ffi_target(f"jax_rnn_cpu_{target}", capsule, platform="cpu")
    return native


def prepare() -> ctypes.CDLL:
    """Registers the handlers, and applies the settings as they are now. Starts no backend.

    Raises:
        library.Unavailable: If the library cannot be used.
        ValueError: If a setting in the environment is wrong.
    """
    native = _registered()
    native.jax_rnn_cpu_set_usable_cores(cores.usable())
    _configure(native, *_settings_from_environment())
    return native


@functools.cache
def load() -> ctypes.CDLL:
    """`prepare` at the first use, since a program may change its settings after its imports."""
    return prepare()


def unavailable() -> str | None:
    """Why the library cannot be used, or None."""
    try:
        load()
    except library.Unavailable as error:
        return str(error)
    return None


def _settings_from_environment() -> tuple[str | None, int | None]:
    threads = os.environ.get("JAX_RNN_CPU_THREADS")
    if threads and not (threads.isdecimal() and 1 <= int(threads) <= _MAX_THREADS):
        raise ValueError(
            f"JAX_RNN_CPU_THREADS must be a number from 1 to {_MAX_THREADS}, but is {threads!r}."
        )
    return os.environ.get("JAX_RNN_CPU_ISA") or None, int(threads) if threads else None


def _configure(native: ctypes.CDLL, isa: str | None, threads: int | None, slices: int = 0) -> None:
    if not native.jax_rnn_cpu_configure((isa or "").encode(), threads or 0, slices):
        raise ValueError(
            f"The instruction set {isa!r} (JAX_RNN_CPU_ISA) is not one of this machine's: "
            f"{native.jax_rnn_cpu_instruction_sets().decode()}."
        )


@functools.cache
def operations() -> dict[str, int]:
    """The interpreter's operations, and their numbers."""
    return {name: n for n, name in enumerate(load().jax_rnn_cpu_operations().decode().split())}


def instruction_sets() -> tuple[str, ...]:
    """The instruction sets that this machine can run, the fastest last."""
    return tuple(load().jax_rnn_cpu_instruction_sets().decode().split())


def instruction_set() -> str:
    """The instruction set in use."""
    return load().jax_rnn_cpu_instruction_set().decode()


def describe(product_dtype: str | None) -> str:
    """A few words for `explain` on the arithmetic in use."""
    line = f"in float32 with {instruction_set()} instructions"
    if product_dtype is None:
        return line
    return f"{line}, and products in {load().jax_rnn_cpu_products(FORMATS[product_dtype]).decode()}"


@contextlib.contextmanager
def forced(
    isa: str | None = None, threads: int | None = None, slices: int | None = None
) -> Iterator[None]:
    """For tests: overrides the kernel's own choices, in programs already compiled too.

    Args:
        isa: The instruction set.
        threads: How many ways the work is split, however small it is.
        slices: How many of those share one sequence, by hidden units.
    """
    usual_isa, usual_threads = _settings_from_environment()
    if threads is not None or slices is not None:
        threads = max(threads or 1, slices or 1)
    _configure(load(), isa or usual_isa, threads or usual_threads, slices or int(bool(threads)))
    try:
        yield
    finally:
        _configure(load(), usual_isa, usual_threads)
