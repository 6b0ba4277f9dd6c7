"""Which backend runs a call on each platform, and why."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.extend import backend

from jax_rnn._backends import table
from jax_rnn._backends.layer_kernel import LayerKernel
from jax_rnn._backends.matrix import lookalike
from jax_rnn._base.types import Implementation
from jax_rnn._compiler.emitter import Compiled, Emitter, Unsupported
from jax_rnn._engine.call import Call
from jax_rnn._engine.loop import Arrays, Loop, RunLoop
from jax_rnn._transforms.kernel import cannot_run, warn_once, wrong_platform


class Route(NamedTuple):
    """The emitters to try, and then a hand-written kernel that serves the call, or the scan."""

    kernel: LayerKernel | None = None
    emitters: tuple[Emitter, ...] = ()
    reasons: tuple[str, ...] = ()  # Why nothing earlier serves it.
    platform: str | None = None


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
    named = [each for each in table.BACKENDS if implementation == each.NAME]
    candidates = named or table.defaults(platform, call)
    reasons = [] if candidates else [f"there is no faster backend for the platform {platform}"]

    def is_available(part: LayerKernel | Emitter) -> bool:
        if reason := part.unavailable():
            reasons.append(reason)
            if warn and implementation is None:
                warn_once(part.name, reason)
        return reason is None

    emitters: list[Emitter] = []
    for each in candidates:
        if each.KERNEL is not None and (call is not None or each.EMITTER is None):
            if reason := _refusal(each.KERNEL, call):
                reasons.append(reason)
            elif is_available(each.KERNEL):
                return Route(each.KERNEL, tuple(emitters), (), platform if emitters else None)
        if each.EMITTER is not None and is_available(each.EMITTER):
            emitters.append(each.EMITTER)
    if implementation is not None and not emitters:
        raise cannot_run(implementation, _listed(reasons))
    return Route(None, tuple(emitters), tuple(reasons), platform)


def _listed(reasons: Sequence[str]) -> str:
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


class Choice(NamedTuple):
    """The first emitter that takes a loop, and what it made of it. Both are None for the scan."""

    emitter: Emitter | None
    compiled: Compiled | None
    reasons: tuple[str, ...]  # Why nothing earlier does.


def choose(way: Route, loop: Loop, arrays: Arrays, *, thoroughly: bool = False) -> Choice:
    """If `thoroughly`, it also makes the slow checks that are otherwise left until lowering."""
    named, reasons = loop.settings.implementation, list(way.reasons)
    for emitter in way.emitters:
        try:
            compiled = emitter.compile(loop, arrays, way.platform)
            if thoroughly and (reason := compiled.distrust()):
                raise Unsupported(reason, by_this_emitter=True)
        except Unsupported as error:
            reasons.append(str(error))
            if named:
                raise cannot_run(named, _listed(reasons)) from None
            if error.by_this_emitter:
                continue
            break
        if compiled.slower and not named:
            reasons.append(compiled.slower)
            break
        return Choice(emitter, compiled, tuple(reasons))
    return Choice(None, None, tuple(reasons))


def compile_loop(way: Route, loop: Loop, arrays: Arrays) -> RunLoop | None:
    """The loop from the first emitter that takes it, or None for the scan."""
    compiled = choose(way, loop, arrays).compiled
    return compiled and compiled.run


def explain_loop(way: Route, loop: Loop, arrays: Arrays, *, verbose: bool) -> str:
    """What runs the loop, and why nothing earlier does."""
    emitter, compiled, reasons = choose(way, loop, arrays, thoroughly=True)
    has_fallen_back = bool(way.emitters) and emitter is not way.emitters[0]
    advice = lookalike.advice(loop, arrays) if has_fallen_back else ""
    if emitter is None or compiled is None:
        return scan_line(reasons) + advice
    line = f"{emitter.name}: {compiled.describe()}{because(reasons)}{advice}"
    return f"{line}\n\n{compiled.listing()}".rstrip() if verbose else line


def because(reasons: Sequence[str]) -> str:
    """The end of a line of `explain`."""
    return f", because {_listed(reasons)}" if reasons else ""


def scan_line(reasons: Sequence[str]) -> str:
    """What `explain` says of the scan."""
    return f"xla: the scan{because(reasons) or ', as asked'}"


def route_for(implementation: Implementation, call: Call | None, array: object) -> Route:
    """The route on the device of `array`, or on the default one. Raises where running would."""
    concrete = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
    device = next(iter(array.devices())) if concrete else jax.default_device.value  # type: ignore[attr-defined]
    if device is None or isinstance(device, str):
        device = jax.devices(device)[0]
    clients = backend.backends().items()
    platform = next((name for name, client in clients if client is device.client), device.platform)
    way = route(implementation, call, platform, warn=False)
    part = way.kernel or next(iter(way.emitters), None)
    reason = None if part is None else wrong_platform(part.platform, platform)
    if way.kernel is not None and call is not None and reason is None:
        reason = way.kernel.distrust(call, way.kernel.operand_types(call))
    if reason is None:
        return way
    if implementation is not None:
        raise cannot_run(implementation, reason)
    successor = way.kernel.successor if way.kernel else None
    return Route(None, (*way.emitters, successor) if successor else (), (reason,), platform)
