"""Which backend runs a call on each platform, and why."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
from jax.extend import backend

from jax_rnn._backends import table
from jax_rnn._backends.layer_kernel import LayerKernel
from jax_rnn._base.types import Implementation
from jax_rnn._compiler.emitter import Emitter, Unsupported
from jax_rnn._engine.call import Call
from jax_rnn._engine.loop import Arrays, Loop, RunLoop
from jax_rnn._transforms.kernel import cannot_run, warn_once, wrong_platform

Line: TypeAlias = Callable[[], str]  # Only `explain` pays for putting it together.


class Route(NamedTuple):
    """A hand-written kernel that serves the call, or else an emitter to try, or else the scan."""

    kernel: LayerKernel | None = None
    emitter: Emitter | None = None
    reasons: tuple[str, ...] = ()  # Why nothing earlier serves it.


def check_implementation(implementation: object, *others: str) -> None:
    """Raises unless `implementation` is None, a backend's name or one of `others`."""
    names = [*(each.NAME for each in table.BACKENDS), "xla", *others]
    if implementation is not None and not (
        isinstance(implementation, str) and implementation in names
    ):
        listed = ", ".join(f'"{name}"' for name in names)
        raise ValueError(
            f"`implementation` must be None or one of {listed}, but got {implementation!r}."
        )


def routes(implementation: Implementation, call: Call | None) -> dict[str, Route]:
    """The route on each platform that this process has, with the CPU first.

    Without a `call`, the cell is one that no hand-written kernel knows.
    """
    platforms = sorted(backend.backends(), key=lambda name: name != "cpu")
    if implementation is not None:
        platforms = platforms[-1:]
    return {platform: route(implementation, call, platform, warn=True) for platform in platforms}


def route(implementation: Implementation, call: Call | None, platform: str, *, warn: bool) -> Route:
    """The route on one platform. Raises if a named implementation has none."""
    if implementation == "xla":
        return Route()
    candidates = [
        each
        for each in table.BACKENDS
        if (implementation == each.NAME if implementation else platform in each.DEFAULT_ON)
    ]
    reasons = [] if candidates else [f"there is no faster backend for the platform {platform}"]

    def is_available(part: LayerKernel | Emitter) -> bool:
        if reason := part.unavailable():
            reasons.append(reason)
            if warn and implementation is None:
                warn_once(part.name, reason)
        return reason is None

    for each in candidates:
        if each.KERNEL is not None and (call is not None or each.EMITTER is None):
            if reason := _refusal(each.KERNEL, call):
                reasons.append(reason)
            elif is_available(each.KERNEL):
                return Route(each.KERNEL)
        if each.EMITTER is not None and is_available(each.EMITTER):
            return Route(None, each.EMITTER, tuple(reasons))
    if implementation is not None:
        raise cannot_run(implementation, _listed(reasons))
    return Route(reasons=tuple(reasons))


def _listed(reasons: list[str] | tuple[str, ...]) -> str:
    return "; and ".join(dict.fromkeys(reasons))


def _refusal(kernel: LayerKernel, call: Call | None) -> str | None:
    if call is None:
        return f'the "{kernel.name}" kernel runs only the built-in cells'
    if any(map(jax.export.is_symbolic_dim, (*call.settings.batch_shape, call.settings.steps))):
        return "it takes no symbolic sizes"
    for wrapper in call.wrappers:
        if wrapper.acts_in_the_loop:
            return f"the hand-written kernel has no `{wrapper.name}`"
    if call.resets_partly:
        return "the hand-written kernel resets all of the carry"
    return kernel.refusal(call)


def compile_loop(way: Route, traced: Loop, arrays: Arrays) -> tuple[RunLoop | None, Line]:
    """The compiled loop, or None for the scan, and what `explain` says."""
    named, (_, emitter, reasons) = traced.settings.implementation, way
    if emitter is None:
        return None, functools.partial(scan_line, reasons)
    try:
        compiled = emitter.compile(traced, arrays)
    except Unsupported as error:
        if named:
            raise cannot_run(named, _listed((*reasons, str(error)))) from None
        return None, functools.partial(scan_line, (*reasons, str(error)))
    if compiled.slower and not named:
        return None, functools.partial(scan_line, (*reasons, compiled.slower))
    why = f", because {_listed(reasons)}" if reasons else ""
    return compiled.run, lambda: f"{emitter.name}: {compiled.describe()}{why}"


def scan_line(reasons: tuple[str, ...]) -> str:
    return f"xla: the scan, because {_listed(reasons)}" if reasons else "xla: the scan, as asked"


def route_for(implementation: Implementation, call: Call | None, array: object) -> Route:
    """The route on the device of `array`, or on the default one. Raises where running would."""
    concrete = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
    device = next(iter(array.devices())) if concrete else jax.default_device.value  # type: ignore[attr-defined]
    if device is None or isinstance(device, str):
        device = jax.devices(device)[0]
    clients = backend.backends().items()
    platform = next((name for name, client in clients if client is device.client), device.platform)
    way = route(implementation, call, platform, warn=False)
    part = way.kernel or way.emitter
    reason = None if part is None else wrong_platform(part.platform, platform)
    if way.kernel is not None and call is not None and reason is None:
        reason = way.kernel.distrust(call, way.kernel.operand_types(call))
    if reason and implementation:
        raise cannot_run(implementation, reason)
    return Route(reasons=(reason,)) if reason else way
