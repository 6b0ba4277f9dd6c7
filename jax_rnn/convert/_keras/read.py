"""The recurrent layers of Keras 2 and 3, and how a model connects them."""

import collections
import contextlib
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jax_rnn._params import Params
from jax_rnn.convert._core.arrays import join_name
from jax_rnn.convert._core.choose import (
    Contents,
    SourceRNN,
    convert,
    doubted,
    joined,
    natural_order,
    pair,
    refused,
)
from jax_rnn.convert._core.doubts import other_start
from jax_rnn.convert._core.files import is_path, reading
from jax_rnn.convert._core.stack import Cell, StockSpec
from jax_rnn.convert._core.types import FilePath, KerasLayer, NamedArrays, Prefix, SpecOption
from jax_rnn.convert._keras import files, live
from jax_rnn.convert._keras.cells import GATES, SIDES, find_in_weights, read_cell
from jax_rnn.convert._keras.config import (
    cell_entries,
    class_name,
    doubts_within,
    drops_mask,
    layer_name,
    makes_mask,
    passes,
    tensors,
    wraps_cell,
)
from jax_rnn.convert._keras.files import Entry, Saved

_IDLE_IN_INFERENCE = (
    *("InputLayer", "Identity", "ActivityRegularization", "Dropout", "SpatialDropout1D"),
    *("AlphaDropout", "GaussianDropout", "GaussianNoise"),
)


def from_keras(
    source: KerasLayer | NamedArrays | Sequence[object] | FilePath,
    *,
    prefix: Prefix = None,
    strict: bool = True,
    **spec_options: SpecOption,
) -> tuple[StockSpec, Params]:
    """Converts `LSTM`, `GRU`, `SimpleRNN`, `RNN`, `Bidirectional` and cells, of Keras 2 and 3.

    `CuDNNLSTM` and `CuDNNGRU` convert too. Layers that a model runs one after another, with at most
    dropout between them, give one stack if they fit one spec. Files are read with h5py, without
    Keras, and run no code.

    Args:
        source: A layer or a model; a mapping of named weights; or a path: `.keras`, `.h5`,
            `.weights.h5`, the `.weights.json` of its shards, `.npz`, or a TensorFlow checkpoint
            from `save_weights`.
        prefix: Chooses among several RNNs by layer name. A list of names stacks them.
        strict: Whether to refuse a layer that starts from a state of the model's own making, or
            from the one that it holds as `stateful`. If False, that is a warning.
        **spec_options: What the source does not record. Weights alone need `gate_fn`, as a
            function or a name such as `"sigmoid"`, or a SimpleRNN's `nonlinearity`; give them
            `activation_fn` and `reverse` too if those were not Keras's defaults.

    Returns:
        `(spec, params)`, for `jax_rnn.rnn`.

    Raises:
        ValueError: If the source holds no RNN or several, is incomplete or damaged, or cannot be
            converted exactly.

    Warns:
        UserWarning: If the model masks the layer's steps, and for `go_backwards`, whose outputs
            Keras leaves last step first.

    Examples:
        >>> import numpy as np, jax_rnn
        >>> from jax_rnn import convert
        >>> weights = [np.ones(shape, np.float32) for shape in [(3, 16), (4, 16), (16,)]]
        >>> spec, params = convert.from_keras(weights, gate_fn="sigmoid")  # layer.get_weights()
        >>> spec == jax_rnn.LSTMSpec(3, 4)
        True
    """
    return convert(contents(source), prefix, strict, spec_options)


def contents(source: Any) -> Contents:
    """The RNNs in whatever `from_keras` takes."""
    saved = live.load(source) if live.is_live(source) else files.load(source)
    walk = _Walk(saved)
    if saved.model is not None:
        with reading(source) if is_path(source) else contextlib.nullcontext():
            walk.visit(saved.model, _Place("", "", ()), _Flow())
    rnns = [*walk.rnns, *find_in_weights(saved, walk.unclaimed)]
    sought = "LSTM, GRU or SimpleRNN layer (load a SavedModel with Keras first)"
    return Contents(rnns, sought)


class _Place(NamedTuple):
    """Where a layer is: its name for `prefix`, and its weights' path in both kinds of file."""

    name: str
    by_class: str
    by_name: tuple[str, ...]

    def child(self, name: str, attribute: str) -> "_Place":
        by_name = (*self.by_name, name)
        return _Place(join_name(self.name, name), join_name(self.by_class, attribute), by_name)


class _Flow(NamedTuple):
    """What is known of the sequences that go into a layer, or come out of it."""

    rnn: SourceRNN | None = None  # The RNN whose outputs they are, unchanged.
    masked: bool = False
    recorded: bool = True  # Whether the source says where they come from.


class _Walk:
    """Finds the RNNs in a configuration, and gives each its weights."""

    def __init__(self, saved: Saved) -> None:
        self.saved = saved
        self.unclaimed = dict(saved.cells)
        self.rnns: list[SourceRNN] = []
        self.time_major: dict[SourceRNN | None, bool] = {}

    def visit(
        self, entry: Entry, place: _Place, reads: _Flow, *, computed_state: bool = False
    ) -> _Flow:
        """Returns what the layer gives out. `computed_state`: the model computes its start."""
        kind, config = class_name(entry), entry["config"]
        if kind in _IDLE_IN_INFERENCE and not passes(entry.get("inbound_nodes"), "training"):
            return reads
        if kind == "Bidirectional" or kind in GATES or wraps_cell(kind, config):
            return self._add(entry, place, reads, computed_state)
        if kind == "TimeDistributed" and "layer" in config:
            inner = place._replace(by_class=join_name(place.by_class, "layer"))
            self.visit(config["layer"], inner, _Flow())
        elif kind in ("Sequential", "Functional", "Model") or (
            entry.get("live") and config["layers"]
        ):
            layers = list(_children(config, place))
            if kind != "Sequential":
                return self._visit_graph(layers, config.get("output_layers", []), reads)
            for layer, child in layers:
                reads = self.visit(layer, child, reads)
            return reads
        return _Flow(None, makes_mask(entry) or (reads.masked and not drops_mask(entry)))

    def _visit_graph(self, layers: list[tuple[Entry, _Place]], outputs: Any, reads: _Flow) -> _Flow:
        inputs = {layer_name(layer) for layer, _ in layers if layer["class_name"] == "InputLayer"}
        gives = dict.fromkeys(inputs, reads if len(inputs) == 1 else _Flow(None, reads.masked))
        # A subclass does not record its calls, so any of its layers may read any one's mask.
        any_mask = reads.masked or any(makes_mask(layer) for layer, _ in layers)
        for layer, place in layers:
            if layer_name(layer) in inputs:
                continue
            calls = layer.get("inbound_nodes", [])
            sources = [list(tensors(call)) for call in calls]
            masked = (
                passes(calls, "mask")
                or (any_mask and not calls)
                or any(
                    gives.get(name, _Flow()).masked
                    for call in sources
                    for name, i in call
                    if i == 0
                )
            )
            computed_state = any(name not in inputs for call in sources for name, _ in call[1:])
            # A layer that is called twice, or starts from a computed state, is no plain layer.
            name, output = sources[0][0] if len(calls) == 1 and sources[0] else ("", 0)
            below = gives.get(name, _Flow()).rnn if output == 0 and not computed_state else None
            flow = self.visit(
                layer, place, _Flow(below, masked, len(calls) == 1), computed_state=computed_state
            )
            gives[layer_name(layer)] = flow if len(calls) == 1 else _Flow(None, flow.masked)
            any_mask = any_mask or flow.masked
        for name, output in tensors(outputs):
            return gives.get(name, _Flow()) if output == 0 else _Flow()
        return _Flow(None, any_mask)

    def _add(self, entry: Entry, place: _Place, reads: _Flow, computed_state: bool) -> _Flow:
        config, name = entry["config"], place.name or layer_name(entry)
        weights, first = self._claim(place), len(self.rnns)
        if class_name(entry) == "Bidirectional":
            rnn = self._bidirectional(name, config, weights)
            config = config["layer"]["config"]
        else:
            rnn = self._layer(name, entry, list(weights.values()))
        self.time_major[rnn] = config.get("time_major", False)
        if self.time_major.get(reads.rnn) == self.time_major[rnn]:
            rnn.follows = reads.rnn
        rnn.input_is_recorded = reads.recorded
        self.rnns.append(rnn)
        doubts = list(doubts_within(entry))
        if reads.masked:
            doubts.append(
                f"{name!r} skips the steps that the model masks, as with `mask_zero` or a Masking "
                "layer. Parameters do not hold that: pass the same `mask` to jax_rnn.rnn."
            )
        if computed_state:
            doubts.append(other_start(name, "has an initial_state that the model computes"))
        for part in self.rnns[first:]:
            doubted(part, doubts.copy)
        return _Flow(rnn, reads.masked) if config.get("return_sequences") else _Flow()

    def _claim(self, place: _Place) -> dict[str, Any]:
        """Takes the cells under a layer, in order."""
        if self.saved.by_class:
            pattern = re.escape(place.by_class) + "(/|$)" if place.by_class else ""
            paths = sorted((p for p in self.unclaimed if re.match(pattern, p)), key=natural_order)
        else:
            # A path is the outermost layer's name, then the variable's, which has the innermost
            # layer's name in it, perhaps with a number added.
            group = [p for p in self.unclaimed if p.split("/")[:1] == list(place.by_name[:1])]
            paths = group
            if len(place.by_name) > 1:
                innermost = re.escape(place.by_name[-1])
                exact = [p for p in group if re.search(rf"/{innermost}(/|$)", p)]
                paths = exact or [p for p in group if re.search(rf"/{innermost}_\d+(/|$)", p)]
        return {path: self.unclaimed.pop(path) for path in paths}

    def _layer(self, name: str, entry: Entry, weights: Sequence[Any]) -> SourceRNN:
        cells = list(cell_entries(entry))
        if odd := [class_name(cell) for cell in cells if class_name(cell) not in GATES]:
            return refused(name, f"is a {odd[0]}, and only LSTM, GRU and SimpleRNN convert.")
        weights = [cell["weights"] for cell in cells if cell.get("weights")] or weights
        if len(weights) != len(cells):
            return refused(
                name,
                f"has {len(cells)} cells, and weights for {len(weights)}: they are missing, or "
                "the layer is not built yet.",
            )
        if self.saved.by_class:  # Such files number the cells of each class on their own.
            stored = sorted(range(len(cells)), key=lambda index: cells[index]["class_name"])
            weights = [weights[stored.index(index)] for index in range(len(cells))]
        names = [f"{name}/{index}" for index in range(len(cells))] if len(cells) > 1 else [name]
        backward = entry["config"].get("go_backwards")

        def read(index: int) -> list[Cell]:
            cell = read_cell(names[index], weights[index], self.saved, cells[index])
            flips = "go_backwards=True" if index == len(cells) - 1 else None
            cell = cell.with_options(reverse=False)
            return [cell.reversed(flips_time=flips) if backward else cell]

        parts = [SourceRNN(names[i], functools.partial(read, i)) for i in range(len(cells))]
        if len(parts) == 1:
            return parts[0]
        self.rnns += parts
        return joined(name, parts)

    def _bidirectional(self, name: str, config: Mapping[str, Any], weights: Any) -> SourceRNN:
        forward = config["layer"]
        mirrored = {**forward, "config": {**forward["config"], "go_backwards": True}}
        cells = list(weights.values())
        if self.saved.by_class:  # "backward_layer" sorts first.
            cells = [weights[p] for side in SIDES for p in weights if f"{side}_layer/" in f"{p}/"]
        count = len(list(cell_entries(forward)))
        halves = [
            self._layer(f"{name}/forward", forward, cells[:count]),
            self._layer(f"{name}/backward", config.get("backward_layer", mirrored), cells[count:]),
        ]
        self.rnns += halves
        both = pair(name, *halves)
        if forward["config"].get("go_backwards"):
            problem, remedy = "a forward layer with go_backwards=True", "flip the inputs in time"
        elif config.get("merge_mode", "concat") not in ("concat", None):
            problem = f"merge_mode={config['merge_mode']!r}"
            remedy = "merge the two halves of the outputs yourself"
        else:
            return both
        return refused(
            name,
            f"has {problem}, which a spec cannot express. Pass "
            f"prefix={[half.name for half in halves]} and bidirectional=True, and {remedy}.",
        )


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", name).lower()


def _children(config: Any, place: _Place) -> Iterator[tuple[Entry, _Place]]:
    counts: collections.Counter[str] = collections.Counter()
    layers = config if isinstance(config, list) else config["layers"]  # A list before 2.2.3.
    for layer in layers:
        stem = _snake_case(layer["class_name"])
        attribute = f"layers/{stem}_{counts[stem]}" if counts[stem] else f"layers/{stem}"
        counts[stem] += 1
        yield layer, place.child(layer_name(layer), attribute)
