"""Where everything lies under one plan: in registers, in shared memory and in the mail.

Sizes and places are in words of 32 bits. ffi/cuda/kernel has the code that reads them.
"""

import dataclasses
import enum
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

from jax_rnn._backends.cuda.formats import Format
from jax_rnn._backends.cuda.planes import (
    AcrossBlocks,
    LookedUp,
    Plane,
    Product,
    Round,
    Step,
    of_origin,
)

THREADS, WARPS = 256, 8
_TILE = _CHUNK = 16  # The outputs and the words that a warp multiplies at a time.
FRAGMENT = 4  # The words of weights that a thread gives to one `mma`.


class Link(enum.IntEnum):
    """How a team's blocks reach each other. As in ffi/cuda/kernel/arguments.h."""

    ALONE = 0
    CLUSTER = 1
    MAIL = 2


class Plan(NamedTuple):
    """How a sweep is spread over the card."""

    team: int  # The blocks that share a tile of rows.
    link: Link
    rows: int  # In a tile: 8 or 16.
    registers: int  # The most in a thread that hold weights. The rest are in shared memory.

    def own(self, width: int) -> int:
        """A block's units of a plane."""
        return rounded_up(math.ceil(width / self.team), 4)

    def elements(self, width: int) -> int:
        """A thread's elements of a plane."""
        return self.rows // WARPS * math.ceil(self.own(width) / 32)

    def __str__(self) -> str:
        if self.team == 1:
            return f"a block for each {self.rows} rows"
        how = ("", " in a cluster", " linked through global memory")[self.link]
        return f"{self.team} blocks{how} for each {self.rows} rows"


def rounded_up(number: int, multiple: int) -> int:
    """To a multiple."""
    return math.ceil(number / multiple) * multiple


@dataclasses.dataclass(eq=False)
class Box:
    """Shared memory that is filled once in each step, by its own block or by the whole team."""

    link: Link
    is_common: bool = True  # Whether the team's blocks all get the same.
    words: int = 0
    words_sent: int = 0  # To one block. The others are padding.
    at: int = 0
    flags_at: int = 0  # In the team's mail, as is the next.
    letters_at: int = 0

    def take(self, rows: int, pitch: int, width: int) -> int:
        """Makes room for a table, and returns its place in the box."""
        start = self.words
        self.words += rounded_up(rows * pitch, 32)
        self.words_sent += rows * width
        return start


class Table(NamedTuple):
    """Planes side by side in a box."""

    box: Box
    at: int
    pitch: int
    format: Format
    starts: list[tuple[Plane, int]]  # In a row.


class Tiling(NamedTuple):
    """How a block's warps share a product. ffi/cuda/kernel/products.cuh explains it."""

    across: int
    tiles: int
    chunks: int

    @property
    def down(self) -> int:
        """The warps that share each output."""
        return WARPS // self.across

    @property
    def fragments(self) -> int:
        """In each thread."""
        return 2 * self.tiles * self.chunks


@dataclasses.dataclass
class ProductLayout:
    """A product's operand, weights and sums."""

    operand: Table
    tiling: Tiling
    sums: Box
    sums_at: int
    sums_pitch: int
    starts: dict[Plane, int]  # Of the results, among a block's own outputs.
    own_outputs: int
    held: int = 0  # The fragments that are in registers.
    weights_at: int = 0  # The others.

    @property
    def scatters(self) -> bool:
        """Whether each block multiplies its own part of the operand, for all outputs."""
        return self.sums.link != Link.ALONE


class RoundLayout:
    """A round's boxes: two that its inputs are put in, and two for the products' sums."""

    def __init__(self, each: Round, plan: Plan) -> None:
        self._plan = plan
        self.inputs, self.own_inputs = Box(plan.link), Box(Link.ALONE)
        self.sums, self.own_sums = Box(plan.link, is_common=False), Box(Link.ALONE)
        self.products = {key: self._product(key, made) for key, made in each.products.items()}
        looked_at = [p for plane in of_origin(each.results, LookedUp) for p in plane.inputs]
        self.table = self._table(list(dict.fromkeys(looked_at)), Format.FLOAT32, self.inputs)
        across = of_origin(each.results, AcrossBlocks) if plan.team > 1 else {}
        self.across = {plane: self.inputs.take(plan.rows, plan.team, plan.team) for plane in across}

    @property
    def boxes(self) -> list[Box]:
        """Those that hold something."""
        return [b for b in (self.inputs, self.own_inputs, self.sums, self.own_sums) if b.words]

    def _row_words(self, planes: Iterable[Plane], format: Format, box: Box) -> list[int]:
        blocks = 1 if box.link == Link.ALONE else self._plan.team
        return [blocks * self._plan.own(plane.width) // format.per_word for plane in planes]

    def _table(self, planes: list[Plane], format: Format, box: Box, pitch: int = 0) -> Table:
        *starts, width = itertools.accumulate(self._row_words(planes, format, box), initial=0)
        at = box.take(self._plan.rows, pitch or width, width)
        return Table(box, at, pitch or width, format, list(zip(planes, starts, strict=True)))

    def _product(self, product: Product, results: list[Plane]) -> ProductLayout:
        plan, inputs = self._plan, list(results[0].inputs)
        *starts, own_outputs = itertools.accumulate((plan.own(p.width) for p in results), initial=0)
        own_words = sum(self._row_words(inputs, product.format, self.own_inputs))
        scatters = plan.team > 1 and own_words > own_outputs
        box, sums = (self.own_inputs, self.sums) if scatters else (self.inputs, self.own_sums)
        senders = plan.team if scatters else 1
        words = sum(self._row_words(inputs, product.format, box))
        tiling = _tiling(words, senders * own_outputs)
        # These pitches spread what a warp reads or writes over all the banks.
        pitch, sums_pitch = tiling.down * tiling.chunks * _CHUNK | 16, own_outputs | 4
        return ProductLayout(
            self._table(inputs, product.format, box, pitch),
            tiling,
            sums,
            sums.take(senders * tiling.down * plan.rows, sums_pitch, own_outputs),
            sums_pitch,
            dict(zip(results, starts, strict=True)),
            own_outputs,
        )


def _tiling(words: int, outputs: int) -> Tiling:
    """The least padding, and then the fewest partial sums."""
    tilings = [
        Tiling(
            across,
            math.ceil(outputs / (_TILE * across)),
            math.ceil(words / (_CHUNK * (WARPS // across))),
        )
        for across in (8, 4, 2, 1)
    ]
    return min(tilings, key=lambda tiling: tiling.tiles * tiling.chunks)


class Layout:
    """A step under a plan."""

    def __init__(self, step: Step, plan: Plan) -> None:
        self.step, self.plan = step, plan
        self.rounds = [RoundLayout(each, plan) for each in step.rounds]
        self.products = {key: p for each in self.rounds for key, p in each.products.items()}
        self.boxes = [box for each in self.rounds for box in each.boxes]
        self.shared_words = self.mail_words = 0
        for box in self.boxes:
            self._place_box(box)
        self.words_of_boxes = self.shared_words
        registers = plan.registers
        for product in self.products.values():
            product.held = min(product.tiling.fragments, registers // FRAGMENT)
            registers -= product.held * FRAGMENT
            product.weights_at = self.shared_words
            self.shared_words += (product.tiling.fragments - product.held) * FRAGMENT * THREADS

    @property
    def shared_bytes(self) -> int:
        """For one block."""
        return 4 * self.shared_words

    def _place_box(self, box: Box) -> None:
        box.at = self.shared_words
        self.shared_words += 4 + 2 * box.words if box.link == Link.CLUSTER else box.words
        if box.link == Link.MAIL:
            box.flags_at = self.mail_words
            box.letters_at = box.flags_at + rounded_up(self.plan.team, 32)
            letters = 2 * (1 if box.is_common else self.plan.team)
            self.mail_words = box.letters_at + letters * box.words
