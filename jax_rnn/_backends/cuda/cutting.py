"""Turns the loop's part of a schedule into a `Step` of planes."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from jax_rnn._backends.cuda import comparisons, expressions
from jax_rnn._backends.cuda.cuts import Cuts, equal_parts, is_folded_in_place
from jax_rnn._backends.cuda.formats import Format
from jax_rnn._backends.cuda.planes import (
    AcrossBlocks,
    Carried,
    Computed,
    Loaded,
    LookedUp,
    Multiplied,
    Plane,
    Product,
    Step,
    Store,
)
from jax_rnn._compiler.ir import nodes as ir
from jax_rnn._compiler.ir.nodes import Node, Ref, parts_of
from jax_rnn._compiler.ir.order import in_order
from jax_rnn._compiler.passes.scheduling import Schedule, Stage


def cut_into_planes(schedule: Schedule, format_of: Callable[[Node], Format]) -> Step:
    """The sweep must have a carry."""
    return _Cutter(schedule, format_of).step()


def _element(number: int) -> str:
    return f"{{{number}}}(r, j)"


def _column_or_range(ref: Ref) -> Ref:
    return Ref(ref.node, ref.start, ref.stop - ref.start)


def _only_part(ref: Ref) -> Ref | None:
    """The input of a `Join` that holds all these columns."""
    parts = parts_of(ref.node.inputs, ref.start, ref.stop)
    return parts[0] if len(parts) == 1 else None


class _Cutter:
    def __init__(self, schedule: Schedule, format_of: Callable[[Node], Format]) -> None:
        self._schedule, self._format_of, self._cuts = schedule, format_of, Cuts(schedule)
        self._left_to_xla = comparisons.left_to_xla(schedule)
        self._planes: dict[Ref, Plane] = {}
        self._product = functools.cache(self._new_product)

    def step(self) -> Step:
        sweep = self._schedule.sweep
        for node in dict.fromkeys([*sweep.carry, *self._schedule.at(Stage.LOOP)]):
            for ref in self._cuts.within(node.whole):
                self._planes[ref] = self._make(ref)
        carry = {
            self._planes[ref]: self._read(new.part(ref.start, ref.width))
            for node, new in zip(sweep.carry, sweep.new_carry, strict=True)
            for ref in self._cuts.within(node.whole)
        }
        stores = [
            Store(self._read(piece), ref, piece.start - ref.start)
            for ref in self._schedule.written()
            for piece in self._pieces(ref)
        ]
        return Step(carry, stores)

    def _pieces(self, ref: Ref) -> list[Ref]:
        """The columns, cut where their planes end."""
        planes = self._cuts.within(ref)
        return parts_of(planes, ref.start - planes[0].start, ref.stop - planes[0].start)

    def _read(self, ref: Ref) -> Plane:
        """The columns as one plane."""
        plane = self._read_narrow(ref)
        if plane.width < ref.width:
            return Plane(Computed(_element(0)), (plane,), ref.width, ref.dtype)
        return plane

    def _read_narrow(self, ref: Ref) -> Plane:
        """The same, but a repeated column stays one."""
        ref = _column_or_range(ref)
        if ref in self._planes:
            return self._planes[ref]
        if self._schedule.stages[ref.node] == Stage.LOOP:
            self._planes[ref] = self._look_up([ref], np.arange(ref.width)[None])
            return self._planes[ref]
        for early in in_order([ref], self._early_inputs):  # A long chain must not recurse.
            if early not in self._planes:
                self._planes[early] = self._load(early) or self._make(early)
        return self._planes[ref]

    def _is_loaded(self, ref: Ref) -> bool:
        """Of the work that the carry does not reach, the kernel does only what is elementwise."""
        if isinstance(ref.node.op, ir.Join) and _only_part(ref) is None:
            return True
        is_light = isinstance(ref.node.op, ir.Map | ir.Join | ir.Number)
        return not is_light or ref.node in self._left_to_xla

    def _load(self, ref: Ref) -> Plane | None:
        return Plane(Loaded(ref), (), ref.width, ref.dtype) if self._is_loaded(ref) else None

    def _early_inputs(self, ref: Ref) -> list[Ref]:
        if ref in self._planes or self._is_loaded(ref):
            return []
        if isinstance(ref.node.op, ir.Join):
            return list(map(_column_or_range, parts_of(ref.node.inputs, ref.start, ref.stop)))
        return [_column_or_range(each.part(ref.start, ref.width)) for each in ref.node.inputs]

    def _make(self, ref: Ref) -> Plane:
        node, columns = ref.node, np.arange(ref.start, ref.stop)

        def computed(expression: str, refs: Sequence[Ref] = ()) -> Plane:
            inputs = tuple(self._read_narrow(each.part(ref.start, ref.width)) for each in refs)
            return Plane(Computed(expression), inputs, ref.width, ref.dtype)

        match node.op:
            case ir.Input():
                return Plane(Carried(ref), (), ref.width, ref.dtype)
            case ir.Number(value=value):
                return computed(expressions.of_number(value, ref.dtype))
            case ir.Map():
                operands = list(map(_element, range(len(node.inputs))))
                return computed(expressions.of_map(node, operands), node.inputs)
            case ir.Join():
                part = _only_part(ref)
                return self._read(part) if part else self._look_up(node.inputs, columns[None])
            case ir.Permute(columns=taken):
                return self._look_up(node.inputs, taken[columns][None])
            case ir.Product(matrix):
                block, start = divmod(ref.start, matrix.columns)
                pieces = self._pieces(equal_parts(node.inputs[0], matrix.blocks)[block])
                origin = Multiplied(self._product(node, block), start)
                return Plane(origin, tuple(map(self._read, pieces)), ref.width, ref.dtype)
            case ir.Fold(kind) if is_folded_in_place(node):
                parts = equal_parts(node.inputs[0], node.inputs[0].width // node.width)
                combine = f"combine<{expressions.of_reduction(kind)}>({{}}, {{}})".format
                folded = functools.reduce(combine, map(_element, range(len(parts))))
                return computed(expressions.in_type(folded, ref.dtype), parts)
            case ir.Reduce(kind) | ir.Fold(kind):
                is_reduce, size = isinstance(node.op, ir.Reduce), node.inputs[0].width // node.width
                if ref.width == 1 and (is_reduce or node.width == 1):
                    return self._reduce(kind, node.inputs[0].part(ref.start * size, size))
                each = np.arange(size)[:, None]
                taken = columns * size + each if is_reduce else columns + each * node.width
                return self._look_up(node.inputs, taken, kind)
        raise LookupError(f"{node.op} has no value at a step")

    def _new_product(self, node: Node, block: int) -> Product:
        assert isinstance(node.op, ir.Product)
        return Product(node.op.matrix, block, self._format_of(node))

    def _reduce(self, kind: ir.Reduction, ref: Ref) -> Plane:
        planes, name = tuple(map(self._read, self._pieces(ref))), expressions.of_reduction(kind)
        own = expressions.of_identity(kind, ref.dtype)
        for number in range(len(planes)):
            own = f"across_units<{name}>({{{number}}}, r, {own})"
        in_block = Plane(Computed(f"across_lanes<{name}>({own})"), planes, 1, ref.dtype)
        return Plane(AcrossBlocks(kind), (in_block,), 1, ref.dtype)

    def _look_up(
        self, refs: Sequence[Ref], columns: np.ndarray, kind: ir.Reduction = "sum"
    ) -> Plane:
        """`columns` count through the references, laid end to end."""
        sources: list[Ref] = []
        places = []  # Of the references' columns, among those of the sources.
        for ref in refs:
            planes, first = self._cuts.within(ref), sum(source.width for source in sources)
            steps = np.arange(ref.width) * (not ref.repeated)
            places.append(first + ref.start - planes[0].start + steps)
            sources += planes
        inputs = tuple(map(self._read, sources))
        origin = LookedUp(kind, np.concatenate(places)[columns])
        return Plane(origin, inputs, columns.shape[1], refs[0].dtype)
