"""What the primitives compile to: the native kernel where it can run, and else the chunks."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jax_rnn._backends.matrix import chunked, native
from jax_rnn._backends.matrix.definition import Flags, Operands, Options, Results, scan
from jax_rnn._backends.matrix.partitioning import by_rows_and_heads
from jax_rnn._base.types import PyTree
from jax_rnn._transforms import partitioning
from jax_rnn._transforms.kernel import cannot_run


def pass_for(
    name: str, context: Any, platform: str, options: Options, operands: Operands
) -> Callable[..., PyTree]:
    """The `"forward"` or `"backward"` function for the program that is being lowered."""
    if _kernel_runs(context, platform, options, operands):
        if partitioning.is_needed(context):
            return functools.partial(by_rows_and_heads, getattr(native, name))
        return getattr(native, name)
    if options.implementation is None and operands.inputs.value.shape[1] == 1:
        return scan if name == "forward" else _scan_backward  # A chunk launches many more kernels.
    return functools.partial(_in_chunks, getattr(chunked, name), platform)


def _kernel_runs(context: Any, platform: str, options: Options, operands: Operands) -> bool:
    is_named = options.implementation == "cpu"
    # An exported program must run where jax_rnn is not installed.
    is_exported = context.module_context.lowering_parameters.for_export
    if options.implementation == "chunked" or (is_exported and not is_named):
        return False
    sizes = (*operands.inputs.value.shape, *operands.inputs.key.shape)
    reason = native.refusal(platform, operands.state.dtype, sizes, warn=not is_named)
    if reason and is_named:
        raise cannot_run("cpu", reason)
    return reason is None


def _in_chunks(
    run: Callable[..., PyTree], platform: str, options: Options, *arguments: PyTree
) -> PyTree:
    with jax.default_matmul_precision(options.precision):
        return run(platform, options, *arguments)


def _scan_backward(
    options: Options, operands: Operands, flags: Flags, cotangents: Results
) -> Operands:
    return jax.vjp(lambda moving: scan(options, moving, flags), operands)[1](cotangents)[0]
