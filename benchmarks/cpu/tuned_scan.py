"""Finds the fastest `lax.scan` that a cell's author could write: unrolled, hoisted or both."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

from benchmarks import timing
from benchmarks.timing import Run

FACTORS, THOROUGH_FACTORS = (2, 4), (2, 4, 8)


@dataclasses.dataclass(frozen=True)
class Form:
    """A way to write the scan."""

    hoisted: bool
    unroll: int = 1

    def __str__(self) -> str:
        name = "hoisted" if self.hoisted else "plain"
        return name if self.unroll == 1 else f"{name}, unroll={self.unroll}"


PLAIN, HOISTED = Form(hoisted=False), Form(hoisted=True)


def trial(
    plain: Run, hoisted: Run, compile_form: Callable[[Form], Run], *, thorough: bool
) -> tuple[Form, dict[Form, Run]]:
    """The fastest form besides the plain one, and all that were tried.

    Compiling takes most of the time. So only the faster of the plain and the hoisted form is
    unrolled, unless the trial is `thorough`.
    """
    race = functools.partial(timing.race, rounds=5 if thorough else 1, round_seconds=0.03)
    runs = {HOISTED: hoisted}
    if thorough:
        forms = [Form(form.hoisted, n) for form in (PLAIN, HOISTED) for n in THOROUGH_FACTORS]
    else:
        faster = _fastest(race({PLAIN: plain, **runs}))
        forms = [Form(faster.hoisted, factor) for factor in FACTORS]
    runs |= _compile_side_by_side(compile_form, forms)
    return _fastest(race(runs)), runs


def _fastest(times: Mapping[Form, float]) -> Form:
    return min(times, key=times.__getitem__)


def _compile_side_by_side(
    compile_form: Callable[[Form], Run], forms: Iterable[Form]
) -> dict[Form, Run]:
    with ThreadPoolExecutor(timing.cores()) as pool:
        futures = {form: pool.submit(compile_form, form) for form in forms}
    return {form: future.result() for form, future in futures.items()}
