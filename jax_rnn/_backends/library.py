"""Finds and loads the native libraries, without ever letting a bad one break JAX."""

import ctypes
import functools
import os
import re
import sys
from pathlib import Path

import jax

import jax_rnn


class Unavailable(Exception):
    """A native library cannot be used. The message says why."""


def _find(name: str) -> Path:
    suffix = "dll" if sys.platform == "win32" else "so"
    file = f"libjax_rnn_{name}.{suffix}"
    override = os.environ.get("JAX_RNN_LIBRARY_DIR")
    # An editable install has two package folders: the sources, and what was built.
    folders = [Path(override)] if override else [Path(p, "_native") for p in jax_rnn.__path__]
    for folder in folders:
        if (folder / file).is_file():
            return folder / file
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
        Unavailable: If it is missing, broken or too new for the installed jaxlib.
    """
    path = _find(name)
    try:
        library = ctypes.CDLL(str(path))
        built = divmod(library.jax_rnn_ffi_version(), 1000)
    except (OSError, AttributeError) as error:
        raise Unavailable(f"{path.name} does not load ({error}); reinstall jax_rnn") from error
    # Registering a handler that is too new can stop JAX's backend from starting at all.
    runtime = runtime_ffi_version()
    if built[0] != runtime[0] or built > runtime:
        raise Unavailable(
            f"{path.name} was built for XLA FFI {built[0]}.{built[1]}, but this jaxlib has "
            f"{runtime[0]}.{runtime[1]}; upgrade jaxlib or reinstall jax_rnn"
        )
    return library
