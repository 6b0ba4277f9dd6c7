"""The cells that PyTorch exports as two `Gemm` nodes and the arithmetic after them."""

import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jax_rnn.convert._core.arrays import Deferred
from jax_rnn.convert._core.choose import SourceRNN
from jax_rnn.convert._core.doubts import COMPARE
from jax_rnn.convert._core.stack import Cell
from jax_rnn.convert._onnx.graph import Graph, NotConstant, attributes
from jax_rnn.convert._onnx.states import state_doubts
from jax_rnn.convert._torch.read import find_in_state

_LINEAR = {"alpha": 1, "beta": 1, "transA": 0, "transB": 1}
# All that a stock step is made of. They are smooth or kinked only at 0, so one trial tells.
_ARITHMETIC = ("Add", "Sub", "Mul", "Sigmoid", "Tanh", "Relu")
_INDEXING = ("Split", "Slice", "Identity", "Shape", "Gather", "Div", "Unsqueeze", "Reshape", "Cast")


@dataclasses.dataclass
class _Products:
    """A cell's `Gemm` nodes in one graph: one pair for each step."""

    graph: Graph
    ih: list[Any] = dataclasses.field(default_factory=list)
    hh: list[Any] = dataclasses.field(default_factory=list)


def find_torch_cells(graphs: Sequence[tuple[str, Graph]]) -> Iterator[SourceRNN]:
    """Finds them by their weights' names, and holds the graph to PyTorch's equations."""
    state = {}
    products: dict[str, dict[str, _Products]] = {}
    for path, graph in graphs:
        for node in graph.proto.node:
            if node.op_type != "Gemm" or len(node.input) < 2 or not node.output:
                continue
            match = re.fullmatch(r"(.*)weight_(ih|hh)", node.input[1])
            if match and {"alpha": 1, "beta": 1, "transA": 0, **attributes(node)} == _LINEAR:
                cell_products = products.setdefault(match[1][:-1], {}).setdefault(
                    path, _Products(graph)
                )
                getattr(cell_products, match[2]).append(node)
                # Equal biases are stored once, so a bias goes by its place and not by its name.
                for stem, value in zip(("weight", "bias"), node.input[1:], strict=False):
                    key = f"{match[1]}{stem}_{match[2]}"
                    state[key] = Deferred(functools.partial(graph.weights, key, stem, value))
    for rnn in find_in_state(state, {}):
        uses = list(products.get(rnn.name, {}).values())
        yield SourceRNN(rnn.name, functools.partial(_checked, rnn, uses))


def _checked(rnn: SourceRNN, uses: Sequence[_Products]) -> list[Cell]:
    (cell,) = rnn.cells
    for use in uses:
        products = {node.output[0] for node in (*use.ih, *use.hh)}
        for node in use.graph.proto.node:
            if re.search("Normalization|ReduceMean", node.op_type) and products & set(node.input):
                raise ValueError(
                    f"{cell.name!r} has PyTorch's names for its weights, but its products go into "
                    f"{node.op_type}, so it is no stock cell. Write it yourself and run it with "
                    "jax_rnn.unroll."
                )
        trial = _Trial(use, cell)
        if not trial.passes():
            doubt = (
                f"{cell.name!r} has PyTorch's names for its weights, but the nodes after them were "
                f"not found to be the stock cell's equations, which the result has. {COMPARE}"
            )
            return [cell.doubted([doubt])]
        if trial.nonlinearity:
            cell = cell.with_options(nonlinearity=trial.nonlinearity)
        cell = cell.doubted(state_doubts(cell.name, use.graph, use.ih[0].input[0], trial.starts))
    return [cell]


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _close(value: np.ndarray | None, expected: np.ndarray) -> bool:
    return (
        value is not None
        and value.shape == expected.shape
        and np.allclose(value, expected, 0, 1e-5)
    )


class _Trial:
    """Runs the nodes after the products on random numbers, and looks for each step's new state."""

    def __init__(self, use: _Products, cell: Cell) -> None:
        self.use, self.gates = use, cell.gates
        self.rng, self.size = np.random.default_rng(0), cell.hidden_size
        self.from_x, self.from_h = self._noise(self.gates), self._noise(self.gates)
        self.values = {node.output[0]: self.from_x for node in use.ih}
        self.values |= {node.output[0]: self.from_h for node in use.hh}
        self.after = set(self.values)  # The values that depend on a product.
        self.states: set[str] = set()  # Those among them that are a right new h or c.
        self.starts: dict[str, str] = {}
        self.nonlinearity: str | None = None

    def _noise(self, gates: int = 1) -> np.ndarray:
        return self.rng.normal(size=(8, gates * self.size)).astype(np.float32)

    def passes(self) -> bool:
        if len(self.use.ih) != len(self.use.hh):
            return False
        products = {node.output[0] for node in self.use.hh}
        expected: dict[str, np.ndarray] = {}
        steps = 0
        for node in self.use.graph.proto.node:
            if products & set(node.output):
                if (h := self._state("initial_h", node.input[0])) is None:
                    return False
                expected = self._from_h(h)
            elif self.after & set(node.input):
                self.after.update(node.output)
                if self.gates == 4 and (old := self._forgotten(node)):
                    if (c := self._state("initial_c", old)) is None:
                        return False
                    expected = self._from_c(c)
                self._run(node)
                for role, wanted in expected.items():
                    if node.op_type in _ARITHMETIC and _close(
                        self.values.get(node.output[0]), wanted
                    ):
                        self.states.add(node.output[0])
                        steps += role != "c"
                        self.nonlinearity = role if self.gates == 1 else None
        return steps == len(self.use.hh)

    def _state(self, role: str, name: str) -> np.ndarray | None:
        """A state that a step reads, which is a first one or the last step's, unchanged."""
        if name in self.after:
            return self.values[name] if name in self.states else None
        self.starts.setdefault(role, name)
        return self.values.setdefault(name, self._noise())

    def _from_h(self, h: np.ndarray) -> dict[str, np.ndarray]:
        total = self.from_x + self.from_h
        if self.gates != 3:
            return {"tanh": np.tanh(total), "relu": np.maximum(total, 0)} if self.gates == 1 else {}
        reset, update, _ = np.split(_sigmoid(total), 3, axis=1)
        candidate = np.tanh(self.from_x[:, -self.size :] + reset * self.from_h[:, -self.size :])
        return {"h": (1 - update) * candidate + update * h}

    def _forgotten(self, node: Any) -> str | None:
        """What the node multiplies by an LSTM's forget gate, which should be the cell state."""
        if node.op_type != "Mul" or len(node.input) != 2:
            return None
        forget = _sigmoid((self.from_x + self.from_h)[:, self.size : 2 * self.size])
        for gate, other in (node.input, node.input[::-1]):
            if _close(self.values.get(gate), forget):
                return other
        return None

    def _from_c(self, c: np.ndarray) -> dict[str, np.ndarray]:
        i, f, g, o = np.split(self.from_x + self.from_h, 4, axis=1)
        c = _sigmoid(f) * c + _sigmoid(i) * np.tanh(g)
        return {"c": c, "h": _sigmoid(o) * np.tanh(c)}

    def _run(self, node: Any) -> None:
        names = [name for name in node.input if name]
        if node.op_type in (*_ARITHMETIC, *_INDEXING) and self.after & set(names) <= set(
            self.values
        ):
            try:
                feeds = {
                    n: self.values[n] if n in self.values else self.use.graph.evaluate(n)
                    for n in names
                }
                # In float32, as the trial's other numbers are, whatever the model's type.
                feeds = {
                    n: a.astype(np.float32) if a.dtype.kind == "f" else a for n, a in feeds.items()
                }
                self.values |= self.use.graph.run(node, feeds)
            except NotConstant:
                pass  # What depends on this node stays unknown.
