"""Compiles a kernel with the NVRTC that came with JAX. It needs neither a GPU nor a driver."""

import contextlib
import ctypes
import functools
import importlib.util
import re
from pathlib import Path
from typing import NamedTuple

from jax_rnn._backends.cuda.source import Source
from jax_rnn._backends.library import Unavailable

_WHEEL_FOLDERS = {13: "cu13", 12: "cuda_nvrtc"}  # In the order in which JAX tries its plugins.
# Division and roots to two units in the last place, as XLA has them.
_OPTIONS = ("-std=c++17", "--prec-div=false", "--prec-sqrt=false", "-w", "-Xptxas=-v")


class Binary(NamedTuple):
    """A compiled kernel."""

    image: bytes
    spilled_bytes: int  # In a thread.


class CompileError(Exception):
    """NVRTC refused a kernel."""


class Nvrtc:
    """One major version. Raises `Unavailable`."""

    def __init__(self, major: int) -> None:
        name, spec = f"libnvrtc.so.{major}", importlib.util.find_spec("nvidia")
        roots = spec.submodule_search_locations or [] if spec else []
        paths = [Path(root, _WHEEL_FOLDERS[major], "lib", name) for root in roots]
        path = next(filter(Path.exists, paths), None)
        try:
            for builtins in path.parent.glob("libnvrtc-builtins.so.*") if path else ():
                ctypes.CDLL(str(builtins))  # Some wheels do not find it by themselves.
            self._library = ctypes.CDLL(str(path or name))
        except OSError as error:
            raise Unavailable(
                f'NVRTC {major} does not load ({error}); `pip install "jax[cuda{major}]"` brings it'
            ) from error
        self._library.nvrtcGetErrorString.restype = ctypes.c_char_p
        numbers = ctypes.c_int(), ctypes.c_int()
        self._call("Version", *map(ctypes.byref, numbers))
        self.version = ".".join(str(number.value) for number in numbers)

    def architecture(self, capability: tuple[int, int]) -> int:
        """The newest that it knows whose cubins run on the card. Raises `Unavailable`."""
        count = ctypes.c_int()
        self._call("GetNumSupportedArchs", ctypes.byref(count))
        self._call("GetSupportedArchs", known := (ctypes.c_int * count.value)())
        major, minor = capability
        if fitting := [each for each in known if 10 * major <= each <= 10 * major + minor]:
            return max(fitting)
        raise Unavailable(
            f"NVRTC {self.version} does not know compute capability {major}.{minor}; upgrade it"
        )

    def options(self, capability: tuple[int, int]) -> tuple[str, ...]:
        """They ask for a cubin, since a driver that is older than NVRTC cannot load its PTX."""
        return f"-arch=sm_{self.architecture(capability)}", *_OPTIONS

    def compile(self, source: Source, capability: tuple[int, int]) -> Binary:
        """Raises `CompileError`."""
        program, (names, texts) = ctypes.c_void_p(), zip(*source.headers, strict=True)
        headers = len(names), _strings(texts), _strings(names)
        self._call("CreateProgram", ctypes.byref(program), source.text.encode(), b"loop", *headers)
        try:
            options = self.options(capability)
            failed = self._library.nvrtcCompileProgram(program, len(options), _strings(options))
            log = self._read(program, "ProgramLog").decode(errors="replace").strip("\0\n")
            if failed:
                raise CompileError(f"NVRTC {self.version} failed: {' '.join(log.split())[:500]}")
            spilled = sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))
            return Binary(self._read(program, "CUBIN"), spilled)
        finally:
            self._library.nvrtcDestroyProgram(ctypes.byref(program))

    def _read(self, program: ctypes.c_void_p, what: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"Get{what}Size", program, ctypes.byref(size))
        self._call(f"Get{what}", program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, f"nvrtc{name}")(*arguments):
            raise CompileError(f"nvrtc{name}: {self._library.nvrtcGetErrorString(status).decode()}")


def _strings(texts: tuple[str, ...]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


@functools.cache
def find() -> Nvrtc:
    """That of JAX's plugin, whose driver is new enough, or else either. Raises `Unavailable`."""
    plugins = [m for m in _WHEEL_FOLDERS if importlib.util.find_spec(f"jax_cuda{m}_plugin")]
    *others, last = plugins[:1] or sorted(_WHEEL_FOLDERS)
    for major in others:
        with contextlib.suppress(Unavailable):
            return Nvrtc(major)
    return Nvrtc(last)
