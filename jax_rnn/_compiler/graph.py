"""What a step does to one row: a graph of vectors, which does not know how many rows there are."""

import bisect
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from jax_rnn._compiler.emitter import Unsupported
from jax_rnn._compiler.shared import Matrix, in_order

MOST_NODES = 4096  # As docs/custom-cells.md states.
MOST_COLUMNS = 2**20

Op = Literal[
    "input",  # `detail` is its place among the operands.
    "literal",  # `detail` is the number.
    "shared",  # A vector that all rows share. `detail` is a `Shared`.
    "map",  # Elementwise. `detail` is the `Equation`.
    "join",  # Its inputs, end to end.
    "permute",  # `detail` has the input's column for each of its own.
    "reduce",  # Of each of `width` equal parts of the input. `detail` is "sum", "max" or "min".
    "fold",  # As "reduce", but of each column across the input's parts, which are `width` wide.
    "product",  # `detail` is a `Matrix`.
    # These two add up over all rows and steps, and are no node's input.
    "sum",
    "outer",  # Of each pair of the inputs' parts. `detail` is how many parts, and the precision.
]


@dataclasses.dataclass(eq=False)
class Node:
    """A vector for each row and step."""

    op: Op
    inputs: tuple["Ref", ...]
    width: int
    dtype: np.dtype
    detail: Any = None
    varies: bool = False  # Whether the carry reaches it.
    first_column: int = -1

    @property
    def whole(self) -> "Ref":
        """All of it."""
        return Ref(self, 0, self.width)


class Ref(NamedTuple):
    """Consecutive columns of a node, or one column repeated."""

    node: Node
    start: int
    width: int
    repeated: bool = False

    def part(self, start: int, width: int) -> "Ref":
        """Some of its own columns."""
        return self._replace(start=self.start + (0 if self.repeated else start), width=width)


class Graph:
    """Makes nodes, and never the same one twice.

    Every column of every node has a number. An array of those numbers is a view, so slices,
    reshapes, joins and broadcasts are done by NumPy now, and cost nothing when the step runs.
    """

    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._firsts: list[int] = []
        self._known: dict[Hashable, Node] = {}

    def add(
        self,
        op: Op,
        inputs: Iterable[Ref],
        width: int,
        dtype: np.dtype,
        detail: Any = None,
        key: Hashable = None,
    ) -> Node:
        """`key` stands for a `detail` that cannot be compared."""
        refs = tuple(inputs)
        key = op, refs, width, dtype, detail if key is None else key
        if key not in self._known:
            if len(self._nodes) == MOST_NODES:
                raise Unsupported(f"the step has more than {MOST_NODES} operations")
            # A gap keeps a run of numbers from passing from one node into the next.
            first = self._firsts[-1] + self._nodes[-1].width + 1 if self._nodes else 0
            varies = any(ref.node.varies for ref in refs)
            self._known[key] = Node(op, refs, width, np.dtype(dtype), detail, varies, first)
            self._nodes.append(self._known[key])
            self._firsts.append(first)
        return self._known[key]

    def columns(self, ref: Ref) -> np.ndarray:
        """The numbers of its columns."""
        return ref.node.first_column + ref.start + np.arange(ref.width) * (not ref.repeated)

    def runs(self, columns: np.ndarray, most: int) -> list[Ref] | None:
        """The columns as a few references, or None if that takes more than `most`."""
        flat, found, at = columns.ravel(), list[Ref](), 0
        steps = np.diff(flat)
        if np.count_nonzero((steps != 0) & (steps != 1)) >= most:
            return None
        ends = [*np.flatnonzero(np.diff(steps)) + 1, len(steps)]  # Of the stretches of equal steps.
        while at < len(flat):
            if len(found) == most:
                return None
            step = steps[at] if at < len(steps) else None
            width = int(ends[bisect.bisect(ends, at)]) - at + 1 if step in (0, 1) else 1
            node = self._nodes[bisect.bisect(self._firsts, flat[at]) - 1]
            found.append(Ref(node, int(flat[at]) - node.first_column, width, bool(step == 0)))
            at += width
        return found

    def breaks(self, columns: np.ndarray) -> int:
        """How often a column is neither the one before it nor the next: the cost of gathering."""
        steps = np.diff(columns.ravel())
        return int(np.count_nonzero((steps != 0) & (steps != 1)))

    def gather(self, columns: np.ndarray) -> Ref:
        """The columns as one reference, which copies them unless they already lie so."""
        if (runs := self.runs(columns, max(8, columns.size // 16))) is not None:
            return self.join(runs)
        flat = columns.ravel()
        places = np.searchsorted(self._firsts, flat, side="right") - 1
        used, which = np.unique(places, return_inverse=True)
        nodes = [self._nodes[place] for place in used]
        starts = np.cumsum([0, *(node.width for node in nodes)])
        table = flat - np.take(self._firsts, places) + starts[which]
        source = self.join([node.whole for node in nodes])
        return self.add(
            "permute", [source], flat.size, nodes[0].dtype, table, table.tobytes()
        ).whole

    def join(self, refs: Sequence[Ref]) -> Ref:
        """The references end to end, with no column repeated by reference."""
        if len(refs) == 1 and not refs[0].repeated:
            return refs[0]
        return self.add("join", refs, sum(ref.width for ref in refs), refs[0].node.dtype).whole

    def product(self, vector: Ref, matrix: Matrix, dtype: np.dtype) -> Node:
        """Multiplies each of the vector's parts by its block of the matrix."""
        return self.add("product", [vector], matrix.blocks * matrix.columns, dtype, matrix)


def ordered(
    results: Iterable[Node], is_given: Callable[[Node], bool] = lambda _: False
) -> list[Node]:
    """All nodes that the results need, each after its inputs. A given one needs none."""
    return in_order(results, lambda node: [] if is_given(node) else [r.node for r in node.inputs])
