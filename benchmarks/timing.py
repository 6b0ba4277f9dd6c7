"""Times several contestants against each other, and prints tables."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import jax

Run: TypeAlias = Callable[[], Any]  # Returns once the result is ready.
Name = TypeVar("Name")

_ROUND_SECONDS = 0.1
_SETTLE_SECONDS = 0.03  # For the previous contestant's threads to stop spinning.


def jitted(function: Callable[..., Any], *arguments: Any) -> Run:
    """`jax.jit(function)` on arguments that are already on the device."""
    compiled, placed = jax.jit(function), jax.device_put(arguments)
    return lambda: jax.block_until_ready(compiled(*placed))


def _median_seconds(run: Run, round_seconds: float) -> float:
    time.sleep(_SETTLE_SECONDS)
    run()
    times: list[float] = []
    while len(times) < 2 or sum(times) < round_seconds:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def race(
    contestants: Mapping[Name, Run], rounds: int = 5, round_seconds: float = _ROUND_SECONDS
) -> dict[Name, float]:
    """Each contestant's milliseconds: the median call of its best round, taking rounds in turn.

    One that is over twice as slow as another way of running the same thing sits out later rounds.
    Ways of running one thing have names `(thing, way)`.
    """
    best = {name: _median_seconds(run, round_seconds) for name, run in contestants.items()}
    for _ in range(rounds - 1):
        for name, run in contestants.items():
            ways = [t for other, t in best.items() if _thing(other) == _thing(name)]
            if best[name] <= 2 * min(ways):
                best[name] = min(best[name], _median_seconds(run, round_seconds))
    return {name: 1e3 * seconds for name, seconds in best.items()}


def _thing(name: Any) -> Any:
    return name[0] if isinstance(name, tuple) else name


def race_at_their_best(ways: Mapping[str, Sequence[Run]], rounds: int = 5) -> dict[str, float]:
    """For each name, the milliseconds of its fastest way."""
    times = race(
        {(name, i): run for name, runs in ways.items() for i, run in enumerate(runs)}, rounds
    )
    return {name: min(times[name, i] for i in range(len(runs))) for name, runs in ways.items()}


def cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def processor() -> str:
    """The processor's name and the number of cores."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.processor()}, {cores()} cores"


def print_header(title: str, *columns: str) -> None:
    """Starts a Markdown table."""
    print(f"\n{title}\n")
    print_row(columns)
    print("|" + "---|" * len(columns))


def print_row(cells: Iterable[Any]) -> None:
    """Adds a row, with floats to three figures."""
    texts = (f"{float(f'{c:.3g}'):g}" if isinstance(c, float) else str(c) for c in cells)
    print(f"| {' | '.join(texts)} |", flush=True)
