"""Lists the plans that fit a card, with the fastest first."""

import collections
import contextlib
import functools
import math
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from jax_rnn._backends.cuda import constants
from jax_rnn._backends.cuda.arrays import MOST_ARRAYS, Extent, arrays_of, extent_of
from jax_rnn._backends.cuda.cards import Card
from jax_rnn._backends.cuda.constants import Times
from jax_rnn._backends.cuda.formats import Format
from jax_rnn._backends.cuda.layout import (
    FRAGMENT,
    THREADS,
    WARPS,
    Layout,
    Link,
    Plan,
    ProductLayout,
)
from jax_rnn._backends.cuda.planes import Loaded, LookedUp, Step, of_origin
from jax_rnn._compiler.emitter import Unsupported

_REGISTERS = 255  # Of a thread, on every card.
_forced: dict[str, Any] = {}


class Batch(NamedTuple):
    """The rows of one launch."""

    groups: int
    rows: int  # In each.

    def tiles(self, plan: Plan) -> int:
        """How many there are to run."""
        return self.groups * math.ceil(self.rows / plan.rows)


@contextlib.contextmanager
def forced(**fields: Any) -> Iterator[None]:
    """For tests and tuning: what is compiled meanwhile has these fields of `Plan`.

    A step in which no thread needs another has no link, whatever is asked.
    """
    before = dict(_forced)
    _forced.update(fields)
    try:
        yield
    finally:
        _forced.clear()
        _forced.update(before)


def what_is_forced() -> Hashable:
    """For keys of caches."""
    return frozenset(_forced.items())


def layouts(step: Step, card: Card, spills: int = 0) -> list[Layout]:
    """All that fit, for any batch, once so many kernels have spilled. Raises `Unsupported`."""
    if (count := arrays_of(step).mail + 1) > MOST_ARRAYS:
        raise _declined(f"the kernel would take {count} arrays, and takes at most {MOST_ARRAYS}")
    spare = constants.SPARE_REGISTERS + spills * constants.MORE_AFTER_A_SPILL
    live = _live_planes(step)
    fitting, shortage = [], f"{card.name} cannot run the plan that was forced"
    for plan in _plans(step, card):
        if sum(plan.elements(plane.width) for plane in step.planes) > constants.MOST_ELEMENTS:
            shortage = "the step is so long that compiling its kernel would be slow"
            continue
        products = Layout(step, plan).products.values()
        needed = spare + max((_registers_for_sums(p, plan) for p in products), default=0)
        needed += max(sum(n * plan.elements(width) for width, n in each) for each in live)
        if needed > _REGISTERS:
            shortage = f"the step's values do not fit in the registers of {card.name}"
            continue
        registers = _forced.get("registers", _REGISTERS - needed)
        layout = Layout(step, plan._replace(registers=registers))
        if layout.shared_bytes <= card.shared_bytes:
            fitting.append(layout)
        else:
            shortage = _lack_of_memory(step, card)
    if not fitting:
        raise _declined(shortage)
    return fitting


def _declined(reason: str) -> Unsupported:
    return Unsupported(reason, by_this_emitter=True)


def _lack_of_memory(step: Step, card: Card) -> str:
    size = sum(p.matrix.depth * p.matrix.columns * p.format.dtype.itemsize for p in step.products)
    return (
        f"the loop's {size / 2**20:.1f} MiB of weights, with the values that its threads exchange, "
        f"do not fit on the chip of {card.name}"
    )


def _plans(step: Step, card: Card) -> Iterator[Plan]:
    """They end with the one that asks least of a block."""
    widest = max(plane.width for plane in step.planes)
    if step.rounds:
        most = min(card.multiprocessors, THREADS)
        shares = {4 * math.ceil(widest / (4 * team)) for team in range(1, most + 1)}
    else:
        shares = {32, 64, 128}
    teams = [_forced["team"]] if "team" in _forced else {math.ceil(widest / s) for s in shares}
    for team in sorted(teams):
        for link in _links(step, card, team):
            for rows in [_forced["rows"]] if "rows" in _forced else (16, 8):
                yield Plan(team, link, rows, registers=0)


def _links(step: Step, card: Card, team: int) -> list[Link]:
    if not step.rounds:
        return [Link.ALONE]
    possible = {
        Link.MAIL: 1 < team <= min(card.multiprocessors, THREADS) and card.has_cooperative_launch,
        Link.CLUSTER: 1 < team <= card.largest_cluster,
        Link.ALONE: team == 1,
    }
    return [link for link, can in possible.items() if can and _forced.get("link", link) == link]


def _registers_for_sums(product: ProductLayout, plan: Plan) -> int:
    in_float32 = product.operand.format is Format.FLOAT32
    return 4 * product.tiling.tiles * (plan.rows // WARPS + in_float32)


def _live_planes(step: Step) -> set[frozenset[tuple[int, int]]]:
    """For each moment of a step, how many planes of each width are in registers."""
    loaded = of_origin(step.planes, Loaded)
    timed = [plane for plane, each in loaded.items() if extent_of(each.ref.node) == Extent.STEP]
    order = [p for each in step.rounds for part in each for p in part] + step.last
    live = {*step.carry.values(), *(loaded.keys() - timed)}
    widths = collections.Counter(plane.width for plane in (*live, *timed))  # These wait a step.
    moments = {frozenset(widths.items())}
    for plane in reversed(order):
        widths[plane.width] -= plane in live
        live.discard(plane)
        widths.update(each.width for each in set(plane.inputs) - live)
        live.update(plane.inputs)
        moments.add(frozenset(widths.items()))
    return moments


def work_of(layout: Layout) -> Times:
    """How many of each thing that takes time a block does in a step."""
    plan, kilobytes = layout.plan, 4 / 1024
    work: dict[str, float] = dict.fromkeys(Times._fields, 0)
    work["element"] = sum(plan.elements(plane.width) for plane in layout.step.planes)
    for plane, origin in of_origin(layout.step.planes, LookedUp).items():
        work["element"] += len(origin.columns) * plan.elements(plane.width)
    work["barrier"] = 2 * len(layout.rounds)
    for box in layout.boxes:
        if box.link != Link.ALONE:
            work[f"{box.link.name.lower()}_exchange"] += 1
            work[f"{box.link.name.lower()}_kilobyte"] += box.words_sent * kilobytes
    for product in layout.products.values():
        fragments, chunks = product.tiling.fragments, product.tiling.chunks
        in_float32 = product.operand.format is Format.FLOAT32
        kind = "float32_fragment" if in_float32 else "tensor_fragment"
        work[kind] += fragments * plan.rows // WARPS
        weights = (fragments - product.held) * FRAGMENT
        passes = plan.rows // 2 if in_float32 else 1
        operand = 4 * chunks * (plan.rows if in_float32 else plan.rows // WARPS)
        parts = product.tiling.down * (plan.team if product.scatters else 1)
        sums = parts * sum(plan.elements(plane.width) for plane in product.starts)
        work["shared_kilobyte"] += (passes * weights + operand + sums) * THREADS * kilobytes
    return Times(**work)


def waves(layout: Layout, card: Card, batch: Batch) -> int:
    """How many tiles a team runs, one after another."""
    plan, blocks = layout.plan, float(card.multiprocessors)
    if plan.link == Link.CLUSTER:
        blocks *= constants.CLUSTER_SHARE
    elif plan.link == Link.ALONE:
        blocks *= 1 if layout.products else constants.LONE_BLOCKS_AT_ONCE
        return math.ceil(batch.tiles(plan) * plan.team / blocks)
    return math.ceil(batch.tiles(plan) / max(1, blocks // plan.team))


def nanoseconds_a_step(layout: Layout, card: Card, batch: Batch) -> float:
    """An estimate, for the whole batch."""
    pairs = zip(work_of(layout), constants.TIMES, strict=True)
    return waves(layout, card, batch) * sum(count * time for count, time in pairs)


def fastest_first(fitting: list[Layout], card: Card, batch: Batch) -> list[Layout]:
    """Of equals, the smaller team."""
    return sorted(fitting, key=functools.partial(nanoseconds_a_step, card=card, batch=batch))
