"""Keeps compiled kernels on disk. A cache that is damaged or cannot be written only costs time."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from jax_rnn._backends.cuda.nvrtc import Binary

_DIGEST, _COUNT = 32, 4  # A file holds a digest of the rest, the spilled bytes, and the cubin.


def _folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("JAX_RNN_CACHE_DIR") or Path(home, "jax_rnn"))


def cached(key: object, compile_kernel: Callable[[], Binary]) -> Binary:
    """The text of `key` must hold all that the result depends on."""
    path = _folder() / f"{hashlib.sha256(repr(key).encode()).hexdigest()}.kernel"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(body := stored[_DIGEST:]).digest() == stored[:_DIGEST]:
            return Binary(body[_COUNT:], int.from_bytes(body[:_COUNT]))
    binary = compile_kernel()
    body = binary.spilled_bytes.to_bytes(_COUNT) + binary.image
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            Path(folder, path.name).write_bytes(hashlib.sha256(body).digest() + body)
            Path(folder, path.name).replace(path)
    return binary
