"""Numbers every column of every node, so that an array of those numbers is a view.

Slices, reshapes, joins and broadcasts are then done by NumPy now, and cost nothing when the step
runs. Columns are copied only where an operation needs them to lie in a row.
"""

import bisect

import numpy as np

from jax_rnn._compiler.emitter import MOST_NODES, Unsupported
from jax_rnn._compiler.ir import strides
from jax_rnn._compiler.ir.nodes import Graph, Node, Permute, Ref

_FEW_RUNS = 8  # More runs from one node are a `Permute`, in which an emitter may find an order.


class NumberedGraph(Graph):
    """A graph that turns references into views, and views into references."""

    def __init__(self) -> None:
        super().__init__()
        self._in_order: list[Node] = []
        self._firsts: list[int] = []  # The number of each node's first column.
        self._first_of: dict[Node, int] = {}

    def _new(self, node: Node) -> Node:
        if len(self._in_order) == MOST_NODES:
            raise Unsupported(f"the step has more than {MOST_NODES} operations")
        # A gap keeps a run of numbers from passing from one node into the next.
        first = self._firsts[-1] + self._in_order[-1].width + 1 if self._in_order else 0
        self._in_order.append(node)
        self._firsts.append(first)
        self._first_of[node] = first
        return node

    def columns(self, ref: Ref) -> np.ndarray:
        """The numbers of its columns."""
        first = self._first_of[ref.node] + ref.start
        return np.full(ref.width, first) if ref.repeated else first + np.arange(ref.width)

    def runs(self, view: np.ndarray, most: int) -> list[Ref] | None:
        """The view as a few references, or None if that takes more than `most`."""
        runs = strides.runs_of(view, most)
        if runs is None:
            return None
        refs = []
        for start, width, repeated in runs:
            node = self._node_of(start)
            refs.append(Ref(node, start - self._first_of[node], width, repeated))
        return refs

    def gather(self, view: np.ndarray) -> Ref:
        """The view as one reference."""
        is_of_one_node = self._node_of(view.min()) is self._node_of(view.max())
        refs = self.runs(view, _FEW_RUNS if is_of_one_node else strides.worth_copying(view))
        if refs is not None:
            return self.join(refs)
        flat = view.ravel()
        places = np.searchsorted(self._firsts, flat, side="right") - 1
        used, which = np.unique(places, return_inverse=True)
        nodes = [self._in_order[place] for place in used]
        starts = np.cumsum([0, *(node.width for node in nodes)])
        table = flat - np.take(self._firsts, places) + starts[which]
        source = self.join([node.whole for node in nodes])
        return self.add(Permute.of(table), [source], flat.size, source.dtype).whole

    def _node_of(self, column: int) -> Node:
        return self._in_order[bisect.bisect(self._firsts, column) - 1]
