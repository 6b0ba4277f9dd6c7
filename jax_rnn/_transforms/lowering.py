"""What the primitives of `autodiff` compile to: the kernel if it can run, or its successor."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from jax_rnn._transforms import definitions, groups, partitioning
from jax_rnn._transforms.definitions import Static
from jax_rnn._transforms.kernel import (
    Operands,
    PerOperand,
    Results,
    cannot_run,
    warn_once,
    wrong_platform,
)
from jax_rnn._transforms.primitive import Rule


def _launch_run(static: Static, operands: Operands) -> Any:
    joined = groups.joined(operands, groups.count(operands.weights))
    if static.save:
        results = static.kernel.forward(static.call, joined)
    else:
        results = static.kernel.infer(static.call, joined), ()
    return groups.regroup(results, groups.count(operands.inputs))


def _launch_backward(static: Static, operands: Operands, saved: Any, cotangents: Results) -> Any:
    kernel, call, sets = static.kernel, static.call, groups.count(operands.weights)
    count = max(sets, static.weight_sets or 1)
    joined = groups.joined(operands, count)
    if not kernel.separable and (static.copied or count != sets):
        again = joined._replace(weights=groups.repeat(operands.weights, count))
        results, residuals = kernel.forward(call, again)
        saved = results.outputs, residuals
    outputs, residuals, cotangents = groups.regroup((*saved, cotangents), count)
    assert static.wanted is not None
    gradients = kernel.backward(call, joined, outputs, residuals, cotangents, static.wanted)
    weights, *rows = definitions.summed(static, definitions.keep_wanted(static, joined, gradients))
    return PerOperand(weights, *groups.regroup(rows, groups.count(operands.inputs)))


def _kernel_runs(
    context: Any, platform: str, static: Static, distrust: Callable[[], str | None]
) -> bool:
    kernel, named = static.kernel, static.call.implementation is not None
    if not named and kernel.platform and context.module_context.lowering_parameters.for_export:
        return False  # An exported program must run where jax_rnn is not installed.
    misplaced = wrong_platform(kernel.platform, platform)
    reason = misplaced or distrust()
    if reason and named:
        raise cannot_run(kernel.name, reason)
    if reason and not misplaced:
        warn_once(kernel.name, reason)
    return reason is None


def _handed_on(definition: Rule, static: Static, *arguments: Any) -> Any:
    return definition(static.handed_on(), *arguments)


def _is_partitioned(context: Any, static: Static) -> bool:
    """XLA needs no help to split plain JAX over devices."""
    return static.kernel.platform is not None and partitioning.is_needed(context)


def run(context: Any, platform: str, static: Static, operands: Operands) -> Rule:
    """The function that *run* compiles to."""
    distrust = functools.partial(static.kernel.distrust, static.call, operands)
    if not _kernel_runs(context, platform, static, distrust):
        return functools.partial(_handed_on, definitions.run)
    if not _is_partitioned(context, static):
        return _launch_run

    def on_device(weight_sets: int | None, operands: Operands) -> Any:
        return None, _launch_run(static, operands)

    return lambda _, operands: partitioning.by_rows(platform, on_device, None, operands)[1]


def backward(context: Any, platform: str, static: Static, operands: Operands, *_: Any) -> Rule:
    """The function that *backward* compiles to."""
    distrust = functools.partial(static.kernel.distrust_backward, static.call, operands)
    if not _kernel_runs(context, platform, static, distrust):
        return functools.partial(_handed_on, definitions.backward)
    if not _is_partitioned(context, static):
        return _launch_backward

    def on_device(weight_sets: int | None, *arguments: Any) -> Any:
        # Nothing promises that the compiler splits this call as it did the forward one.
        local = dataclasses.replace(static, weight_sets=weight_sets, copied=True)
        weights, *rows = _launch_backward(local, *arguments)
        return weights, rows

    def launch(_: Static, *arguments: Any) -> PerOperand:
        weights, rows = partitioning.by_rows(platform, on_device, static.weight_sets, *arguments)
        return PerOperand(weights, *rows)

    return launch
