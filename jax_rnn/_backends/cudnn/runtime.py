"""Loads the cuDNN handlers, and says what GPUs this process has."""

import ctypes
import functools
from typing import Any, NamedTuple

import jax
from jax.extend import backend

from jax_rnn._backends import library

# Inference and training share a handler, but not a name, so that a profile tells them apart.
INFER = "jax_rnn_cudnn_infer"
FORWARD = "jax_rnn_cudnn_forward"
BACKWARD = "jax_rnn_cudnn_backward"


class Gpu(NamedTuple):
    """What the choice of algorithm depends on."""

    capability: tuple[int, ...]
    multiprocessors: int


class Fallbacks(NamedTuple):
    """How often the handlers have taken a slower way to the same result."""

    to_standard: int  # Forward passes for which cuDNN declined a persistent algorithm.
    repeated_forward: int  # Backward passes that could not use the reserve.


def register(platform: str, forward: Any, backward: Any) -> None:
    """Registers two C functions as the FFI targets."""
    for target, handler in ((INFER, forward), (FORWARD, forward), (BACKWARD, backward)):
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(handler), platform=platform)


class Runtime:
    """cuDNN on this process's CUDA devices. With none, calls can still be lowered."""

    platform = "cuda"
    libraries = ("libcudnn.so.9", "libcuda.so.1")

    @functools.cached_property
    def devices(self) -> list[Any]:
        """One local device of each model."""
        if self.platform not in backend.backends():
            return []
        local = jax.local_devices(backend=self.platform)
        return list({device.device_kind: device for device in reversed(local)}.values())

    @functools.cached_property
    def gpus(self) -> list[Gpu]:
        """The properties of `devices`."""
        return [
            Gpu(tuple(map(int, d.compute_capability.split("."))), getattr(d, "core_count", 0))
            for d in self.devices
        ]

    @functools.cached_property
    def handlers(self) -> ctypes.CDLL:
        """Our native library, registered with JAX. Raises `library.Unavailable`."""
        native = library.load("cudnn")
        register("CUDA", native.jax_rnn_cudnn_forward, native.jax_rnn_cudnn_backward)
        return native

    @functools.cached_property
    def version(self) -> int | None:
        """Loads cuDNN, and returns a version such as 91300, or None without a device.

        Raises `library.Unavailable`.
        """
        open_libraries = self.handlers.jax_rnn_cudnn_open
        if not self.devices:
            return None
        # JAX's backend has started by now, so the names find the copies that it loaded.
        open_libraries.restype = ctypes.c_size_t
        error = ctypes.create_string_buffer(1024)
        names = (name.encode() for name in self.libraries)
        if version := open_libraries(*names, error, ctypes.c_size_t(len(error))):
            return version
        raise library.Unavailable(error.value.decode(errors="replace"))

    def fallbacks(self) -> Fallbacks:
        """The counts since the process began."""
        counts = [ctypes.c_int64() for _ in Fallbacks._fields]
        self.handlers.jax_rnn_cudnn_fallbacks(*map(ctypes.byref, counts))
        return Fallbacks(*(count.value for count in counts))

    def last_fallback(self) -> str:
        """Why the latest of the `fallbacks` was taken, in cuDNN's words where it gave any."""
        reason = ctypes.create_string_buffer(2048)
        self.handlers.jax_rnn_cudnn_last_fallback(reason, ctypes.c_size_t(len(reason)))
        return reason.value.decode(errors="replace")
