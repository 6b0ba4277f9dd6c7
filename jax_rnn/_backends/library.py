"""Finds and loads the native libraries, without ever letting a bad one break JAX."""

import ctypes
import functools
import os
import re
import sys
from pathlib import Path

import jax

import jax_rnn

INTERFACE_VERSION = 5  # As in ffi/common/version.cc.


class Unavailable(Exception):
    """A native library cannot be used. The message says why."""


def _find(name: str) -> Path:
    suffix = "dll" if sys.platform == "win32" else "so"
    file = f"libjax_rnn_{name}.{suffix}"
    override = os.environ.get("JAX_RNN_LIBRARY_DIR")
    # Inside a clone Python imports the sources, and the binaries are in the installed package.
    packages = [*map(Path, jax_rnn.__path__), *(Path(entry, "jax_rnn") for entry in sys.path)]
    folders = [Path(override)] if override else [package / "_native" for package in packages]
    for folder in folders:
        if os.path.isfile(folder / file):  # Unlike pathlib, it passes over a forbidden folder.
            return (folder / file).absolute()
    if override:
        raise Unavailable(f"{file} is not in JAX_RNN_LIBRARY_DIR ({override})")
    raise Unavailable(
        f"{file} was not built; install a C++17 compiler and reinstall jax_rnn with --no-cache-dir"
    )


def runtime_ffi_version() -> tuple[int, int]:
    """The FFI version of the installed jaxlib."""
    header = Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h")
    try:
        text = header.read_text(encoding="utf-8")
    except OSError as error:
        raise Unavailable(f"jaxlib's FFI version cannot be read: {error}") from error
    parts = dict(re.findall(r"#define XLA_FFI_API_(MAJOR|MINOR) (\d+)", text))
    if len(parts) != 2:
        raise Unavailable(f"{header} does not state jaxlib's FFI version")
    return int(parts["MAJOR"]), int(parts["MINOR"])


@functools.cache
def load(name: str) -> ctypes.CDLL:
    """Returns `libjax_rnn_<name>`, whose handlers are then safe to register.

    Raises:
        Unavailable: If it is missing, broken, built from other sources, or too new for jaxlib.
    """
    path = _find(name)
    try:
        library = ctypes.CDLL(str(path))
        built = divmod(library.jax_rnn_ffi_version(), 1000)
    except (OSError, AttributeError) as error:
        raise Unavailable(f"{path.name} does not load ({error}); reinstall jax_rnn") from error
    interface = getattr(library, "jax_rnn_interface_version", lambda: 0)()  # 0.1.0 had none.
    if interface != INTERFACE_VERSION:
        raise Unavailable(
            f"{path} was built from other sources: it has interface {interface}, but these need "
            f"{INTERFACE_VERSION}; reinstall jax_rnn"
        )
    # Registering a handler that is too new can stop JAX's backend from starting at all.
    runtime = runtime_ffi_version()
    if built[0] != runtime[0] or built > runtime:
        raise Unavailable(
            f"{path.name} was built for XLA FFI {built[0]}.{built[1]}, but this jaxlib has "
            f"{runtime[0]}.{runtime[1]}; upgrade jaxlib or reinstall jax_rnn"
        )
    return library
