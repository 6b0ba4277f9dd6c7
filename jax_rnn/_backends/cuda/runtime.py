"""This process's GPUs, the handlers that launch on them, and the compiler."""

import ctypes
import functools
import hashlib
import re
from typing import Any, NamedTuple

import jax
from jax.extend import backend

from jax_rnn._backends import library
from jax_rnn._backends.cuda import cache, cards, nvrtc, source
from jax_rnn._backends.cuda.cards import Card
from jax_rnn._backends.cuda.layout import Layout, Link
from jax_rnn._backends.cuda.nvrtc import Binary
from jax_rnn._backends.cuda.source import Source

_OLDEST = (8, 0)  # The first with TF32 and bfloat16 products.


def target_name(sweep: str, link: Link) -> str:
    """Of the custom call. Each sweep has its own, so that a profile tells them apart."""
    return f"jax_rnn_cuda_{sweep}{'_with_mail' * (link == Link.MAIL)}"


def register(platform: str, prepare: Any, execute: Any, execute_with_mail: Any) -> None:
    """Registers three C functions as the FFI targets."""
    for sweep in ("infer", "forward", "backward"):
        for link, handler in ((Link.ALONE, execute), (Link.MAIL, execute_with_mail)):
            stages = {"prepare": jax.ffi.pycapsule(prepare), "execute": jax.ffi.pycapsule(handler)}
            jax.ffi.register_ffi_target(target_name(sweep, link), stages, platform=platform)


class Built(NamedTuple):
    """A kernel that is ready to launch."""

    layout: Layout
    image: bytes

    @property
    def key(self) -> str:
        """Stands for all that the handler loads."""
        launch = repr((self.layout.plan, self.layout.shared_bytes)).encode()
        return hashlib.sha256(launch + self.image).hexdigest()


class Runtime:
    """With no GPU, calls can still be lowered for the card that `JAX_RNN_CUDA_DEVICE` names.

    All its members may raise `library.Unavailable`.
    """

    platform = "cuda"
    driver = "libcuda.so.1"

    @functools.cached_property
    def handlers(self) -> ctypes.CDLL:
        """Our native library, registered with JAX."""
        native = library.load("cuda")
        names = "prepare", "execute", "execute_with_mail"
        register("CUDA", *(getattr(native, f"jax_rnn_cuda_{name}") for name in names))
        return native

    @functools.cached_property
    def devices(self) -> list[Any]:
        """The local ones."""
        has_any = self.platform in backend.backends()
        return jax.local_devices(backend=self.platform) if has_any else []

    def card(self) -> Card:
        """What kernels are planned and compiled for."""
        card = self._own_card if self.devices else cards.named()
        if card is None:
            raise library.Unavailable(
                "JAX has no NVIDIA GPU, and JAX_RNN_CUDA_DEVICE names none to compile for"
            )
        if card.capability < _OLDEST:
            raise library.Unavailable(
                f"{card.name} has compute capability {'.'.join(map(str, card.capability))}, and "
                "the generated kernel needs 8.0"
            )
        return card

    @functools.cached_property
    def _own_card(self) -> Card:
        self._call("open", self.driver.encode())
        first, *others = dict.fromkeys(map(self._ask, self.devices))
        if others:
            raise library.Unavailable(
                f"a kernel is compiled for one model of GPU, and this process has both "
                f"{first.name} and {others[0].name}"
            )
        return first

    def _ask(self, device: Any) -> Card:
        self._call("limits", device.local_hardware_id, limits := (ctypes.c_int * 6)())
        major, minor, multiprocessors, shared_bytes, has_clusters, is_cooperative = limits
        largest = cards.largest_cluster((major, minor)) if has_clusters else 1
        sizes = multiprocessors, shared_bytes, largest
        return Card(device.device_kind, (major, minor), *sizes, bool(is_cooperative))

    def prepare(self) -> None:
        """Raises unless there is a card, a compiler for it, and the handlers."""
        capability = self.card().capability
        _ = self.handlers, nvrtc.find().architecture(capability)

    def source(self, layout: Layout) -> Source:
        """The kernel's text, with the headers that the library carries."""
        text, read = source.write(layout), self.handlers.jax_rnn_cuda_header
        read.restype = ctypes.c_char_p
        names = re.findall(r'#include "(.*)"', text)
        return Source(text, tuple((name, read(name.encode()).decode()) for name in names))

    def compile(self, kernel: Source) -> Binary:
        """Raises `nvrtc.CompileError`."""
        compiler, capability = nvrtc.find(), self.card().capability
        key = kernel, compiler.version, compiler.options(capability)
        return cache.cached(key, lambda: compiler.compile(kernel, capability))

    def has_room(self, built: Built) -> bool:
        """Loads the kernel on the first device, and says if a whole team can run there at once."""
        if not self.devices:
            return True
        plan, teams = built.layout.plan, ctypes.c_int()
        image = built.key.encode(), built.image, ctypes.c_size_t(len(built.image))
        launch = plan.team, built.layout.shared_bytes, int(plan.link)
        self._call("load", self.devices[0].local_hardware_id, *image, *launch, ctypes.byref(teams))
        return teams.value > 0

    def _call(self, name: str, *arguments: object) -> None:
        function = getattr(self.handlers, f"jax_rnn_cuda_{name}")
        function.restype = ctypes.c_char_p
        if error := function(*arguments):
            raise library.Unavailable(error.decode(errors="replace"))
