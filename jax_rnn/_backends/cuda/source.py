"""Writes a kernel's C++, on top of the headers in ffi/cuda/kernel. It holds no text of a user's."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jax_rnn._backends.cuda import constants, expressions
from jax_rnn._backends.cuda.arrays import Extent, arrays_of, extent_of
from jax_rnn._backends.cuda.expressions import TYPES
from jax_rnn._backends.cuda.layout import WARPS, Box, Layout, Link, RoundLayout, Table
from jax_rnn._backends.cuda.planes import (
    AcrossBlocks,
    Carried,
    Computed,
    Loaded,
    LookedUp,
    Multiplied,
    Plane,
    Round,
    of_origin,
)
from jax_rnn._compiler.ir.nodes import Ref

_KERNEL = """\
constexpr int kTeam = {team}, kRowsPerWarp = {rows_per_warp};
#include "arguments.h"
#include "device.cuh"
#include "numbers.cuh"
#include "integers.cuh"
#include "planes.cuh"
#include "boxes.cuh"
#include "tables.cuh"
#include "products.cuh"

{types}

KERNEL loop(const Arguments a) {{
  Team team{{a.arrays[{mail}], i64{{block_index() / kTeam}} * {mail_words}, 0}};
  {start}
  const i64 tiles = i64{{a.groups}} * tiles_in_group(a);
  for (i64 number = block_index() / kTeam; number < tiles; number += block_count() / kTeam) {{
    const Tile tile(a, number);
    {before}
    ONE_BY_ONE(step, a.steps) {{
      {step}
      ++team.turn;
    }}
    {after}
  }}
  {end}
}}
"""


class Source(NamedTuple):
    """All that a compiler is given."""

    text: str
    headers: tuple[tuple[str, str], ...]  # Names and texts.


def write(layout: Layout) -> str:
    """The kernel `loop`. Rows, steps, direction and the order of axes are its arguments."""
    return _Writer(layout).kernel()


def _lines(lines: Iterable[str], indent: int) -> str:
    return ("\n" + " " * indent).join(lines)


def _template(name: str, *arguments: object) -> str:
    return f"{name}<{', '.join(map(str, arguments))}>"


class _Writer:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._step, self._arrays = layout, layout.step, arrays_of(layout.step)
        self._names = {plane: f"v{number}" for number, plane in enumerate(self._step.planes)}
        self._boxes = {box: f"Box{number}" for number, box in enumerate(layout.boxes)}
        self._products = {key: f"product{number}" for number, key in enumerate(layout.products)}
        given = of_origin(self._step.planes, Loaded) | of_origin(self._step.planes, Carried)
        self._given = {plane: origin.ref for plane, origin in given.items()}
        self._timed = [p for p, ref in self._given.items() if extent_of(ref.node) == Extent.STEP]

    def kernel(self) -> str:
        layout = self._layout
        in_cluster = layout.plan.link == Link.CLUSTER
        start = [f"clear_boxes<{layout.words_of_boxes}>();"] * bool(layout.boxes)
        start += [f"{name}::start();" for b, name in self._boxes.items() if b.link == Link.CLUSTER]
        return _KERNEL.format(
            team=layout.plan.team,
            rows_per_warp=layout.plan.rows // WARPS,
            types=_lines((f"using {n} = {self._box(box)};" for box, n in self._boxes.items()), 0),
            mail=self._arrays.mail,
            mail_words=layout.mail_words,
            start=_lines(start + ["sync_cluster();"] * in_cluster, 2),
            before=_lines(self._before(), 4),
            step=_lines(self._one_step(), 6),
            after=_lines(self._after(), 4),
            end="sync_cluster();" * in_cluster,  # No block may leave while it can be sent to.
        )

    @staticmethod
    def _box(box: Box) -> str:
        if box.link == Link.CLUSTER:
            return _template("ClusterBox", box.at, box.words, 4 * box.words_sent)
        if box.link == Link.MAIL:
            mail = int(box.is_common), box.flags_at, box.letters_at
            return _template("MailBox", box.at, box.words, *mail)
        return _template("OwnBox", box.at)

    def _table(self, table: Table) -> str:
        return _template("Table", self._boxes[table.box], table.at, table.pitch, table.format.value)

    def _define(self, plane: Plane, expression: str, name: str = "") -> str:
        held = TYPES[plane.dtype].held
        return f"PLANE({name or self._names[plane]}, {held}, {plane.width}, {expression});"

    def _columns(self, field: str, array: object, pitch: int, columns: Ref) -> str:
        number, stored = self._arrays.number(field, array), TYPES[columns.dtype].stored
        return _template("Columns", stored, number, pitch, columns.start, columns.width)

    def _source_of(self, plane: Plane) -> str:
        ref = self._given[plane]
        return self._columns("read", ref.node, ref.node.width, ref)

    def _widened(self, plane: Plane) -> str:
        return self._define(plane, f"widen(stored_{self._names[plane]}(r, j))")

    def _before(self) -> Iterator[str]:
        for key, place in self._layout.products.items():
            sums = self._boxes[place.sums], place.sums_at, place.sums_pitch, place.own_outputs
            weights = *place.tiling, place.held, place.weights_at
            name, number = self._products[key], self._arrays.number("weights", key)
            yield f"{_template('Product', self._table(place.operand), *sums, *weights)} {name};"
            yield f"{name}.load_weights(a.arrays[{number}], tile.set(a));"
        for plane, ref in self._given.items():
            extent = extent_of(ref.node)
            where = "by_step(a, 0)" if extent == Extent.STEP else f"by_{extent.name.lower()}(a)"
            read = f"{self._source_of(plane)}::read(a, tile.{where})"
            yield f"auto stored_{self._names[plane]} = {read};"
            if extent != Extent.STEP:
                yield self._widened(plane)

    def _after(self) -> Iterator[str]:
        for plane in self._step.carry:
            ref = self._given[plane]
            columns = self._columns("final", ref.node, ref.node.width, ref)
            yield f"{columns}::write(a, tile.by_row(a), {self._names[plane]});"

    def _one_step(self) -> Iterator[str]:
        yield "const Place now = tile.by_step(a, step), next = tile.by_step(a, step, 1);"
        yield f"const Place later = tile.by_step(a, step, {constants.STEPS_OF_PREFETCH});"
        yield from map(self._widened, self._timed)
        for level, each in enumerate(self._step.rounds):
            yield from self._round(level, each, self._layout.rounds[level])
        yield from self._unhurried(len(self._step.rounds), self._step.last)
        for old, new in self._step.carry.items():  # Two parts of a carry may swap.
            yield f"const auto new_{self._names[old]} = {self._names[new]};"
        for name in map(self._names.get, self._step.carry):
            yield f"{name} = new_{name};"

    def _computed(self, planes: list[Plane]) -> Iterator[str]:
        for plane, origin in of_origin(planes, Computed).items():
            yield self._define(plane, origin.expression.format(*map(self._names.get, plane.inputs)))

    def _unhurried(self, level: int, planes: list[Plane]) -> Iterator[str]:
        """What no exchange of this level waits for. The first loads the next step's inputs."""
        for plane in self._timed if level == 0 else ():
            yield f"stored_{self._names[plane]} = {self._source_of(plane)}::read(a, next);"
            yield f"{self._source_of(plane)}::ask_for(a, later);"
        yield from self._computed(planes)
        for plane, written, start in self._step.stores:
            if plane.level == level:
                part = Ref(written.node, start, plane.width)
                columns = self._columns("written", written, written.width, part)
                yield f"{columns}::write(a, now, {self._names[plane]});"

    def _round(self, level: int, each: Round, place: RoundLayout) -> Iterator[str]:
        """Each of its two barriers also keeps the next step from the boxes that the other opens."""
        yield from self._computed(each.first)
        for table in (*(product.operand for product in place.products.values()), place.table):
            for plane, start in table.starts:
                yield f"{self._table(table)}::put<{start}>(team, {self._names[plane]});"
        for plane in place.across:
            yield f"{self._across(plane, place)}::put(team, {self._names[plane.inputs[0]]});"
        if place.boxes:
            yield "sync_block();"
        yield from self._call(place.inputs, "announce")
        yield from self._unhurried(level, each.meanwhile)
        yield from self._call(place.inputs, "wait")
        yield from (f"{self._products[key]}.multiply(team);" for key in place.products)
        multiplied = of_origin(each.results, Multiplied)
        yield from (self._result(p, place) for p in each.results if p not in multiplied)
        if any(box.link == Link.ALONE for box in place.boxes):
            yield "sync_block();"
        yield from self._call(place.sums, "announce")
        yield from self._call(place.sums, "wait")
        yield from (self._result(plane, place) for plane in multiplied)

    def _call(self, box: Box, function: str) -> Iterator[str]:
        if box.words and box.link != Link.ALONE:
            yield f"{self._boxes[box]}::{function}(team);"

    def _across(self, plane: Plane, place: RoundLayout) -> str:
        assert isinstance(plane.origin, AcrossBlocks)
        kind = expressions.of_reduction(plane.origin.kind)
        return _template("AcrossBlocks", self._boxes[place.inputs], place.across[plane], kind)

    def _result(self, plane: Plane, place: RoundLayout) -> str:
        match plane.origin:
            case Multiplied(product):
                get = _template("get", place.products[product].starts[plane], plane.width)
                value = f"{self._products[product]}.{get}(team, r, j)"
            case LookedUp(kind, columns):
                how = TYPES[plane.dtype].held, expressions.of_reduction(kind), *columns.shape
                places = f"a.arrays[{self._arrays.number('places', plane.origin)}]"
                look_up = f"{self._table(place.table)}::{_template('look_up', *how)}"
                value = f"{look_up}(team, {places}, r, j)"
            case AcrossBlocks(kind) if plane in place.across:
                identity = expressions.of_identity(kind, plane.dtype)
                value = f"{self._across(plane, place)}::get(team, r, {identity})"
            case _:  # The team is one block.
                value = f"{self._names[plane.inputs[0]]}(r, j)"
        return self._define(plane, expressions.in_type(value, plane.dtype))
