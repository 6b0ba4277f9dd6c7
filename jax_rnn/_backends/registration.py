"""Tells JAX of the native handlers as the package is imported."""

import contextlib

from jax_rnn._backends import cpu, cuda, cudnn, library


def register_handlers() -> None:
    """Lets an executable that another process compiled find its kernels. Starts no backend.

    A library or a setting that is wrong is left for the first call that needs it to report.
    """
    with contextlib.suppress(library.Unavailable, ValueError):
        cpu.runtime.prepare()
    with contextlib.suppress(library.Unavailable):
        _ = cudnn.KERNEL.runtime.handlers
    with contextlib.suppress(library.Unavailable):
        _ = cuda.Persistent.runtime.handlers
