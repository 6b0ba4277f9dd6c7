"""The recurrent layers of Keras 2 and 3, and how a model connects them."""

import collections
import contextlib
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jax_rnn._params import Params
from jax_rnn._spec import Spec
from jax_rnn.convert import _files, _keras_files
from jax_rnn.convert._arrays import join_name
from jax_rnn.convert._choose import Found, Prefix, convert, joined, natural_order, pair, refused
from jax_rnn.convert._keras_cells import GATES, SIDES, find_in_weights, read_cell
from jax_rnn.convert._keras_files import Entry, Saved
from jax_rnn.convert._stack import Cell

_IDLE_IN_INFERENCE = (
    *("InputLayer", "Identity", "ActivityRegularization", "Dropout", "SpatialDropout1D"),
    *("AlphaDropout", "GaussianDropout", "GaussianNoise"),
)


def from_keras(source: Any, *, prefix: Prefix = None, **spec_options: Any) -> tuple[Spec, Params]:
    """Converts `LSTM`, `GRU`, `SimpleRNN`, `RNN`, `Bidirectional` and cells, of Keras 2 and 3.

    Layers that a model runs one after another, with at most dropout between them, give one stack
    if they fit one spec. Files are read with h5py, without Keras, and run no code.

    Args:
        source: A layer or a model; a mapping of named weights; or a path: `.keras`, `.h5`,
            `.weights.h5`, `.npz`, or a TensorFlow checkpoint from `save_weights`.
        prefix: Chooses among several RNNs by layer name. A list of names stacks them.
        **spec_options: What the source does not record. Weights alone need `gate_fn`, as a
            function or a name such as `"sigmoid"`, or a SimpleRNN's `nonlinearity`; give them
            `activation_fn` and `reverse` too if those were not Keras's defaults.

    Returns:
        `(spec, params)`, for `jax_rnn.rnn`.

    Raises:
        ValueError: If the source holds no RNN or several, is incomplete or damaged, or cannot be
            converted exactly.

    Warns:
        UserWarning: For `go_backwards`, whose outputs Keras leaves last step first.
    """
    saved = _keras_files.load(source)
    walk = _Walk(saved)
    if saved.model is not None:
        with _files.reading(source) if _files.is_path(source) else contextlib.nullcontext():
            walk.visit(saved.model, _Place("", "", ()), None)
    found = [*walk.found, *find_in_weights(saved, walk.unclaimed)]
    sought = "LSTM, GRU or SimpleRNN layer (load a SavedModel with Keras first)"
    return convert(found, prefix, spec_options, sought=sought)


class _Place(NamedTuple):
    """Where a layer is: its name for `prefix`, and its weights' path in both kinds of file."""

    name: str
    by_class: str
    by_name: tuple[str, ...]

    def child(self, name: str, attribute: str) -> "_Place":
        by_name = (*self.by_name, name)
        return _Place(join_name(self.name, name), join_name(self.by_class, attribute), by_name)


class _Walk:
    """Finds the RNNs in a configuration, and gives each its weights."""

    def __init__(self, saved: Saved) -> None:
        self.saved = saved
        self.unclaimed = dict(saved.cells)
        self.found: list[Found] = []
        self.time_major: dict[Found | None, bool] = {}

    def visit(self, entry: Entry, place: _Place, reads: Found | None) -> Found | None:
        """Returns the RNN whose sequences the layer gives out, given the one that it reads."""
        kind, config = _class_name(entry), entry["config"]
        if kind in _IDLE_IN_INFERENCE:
            return reads
        if kind == "Bidirectional" or kind in GATES or _wraps_cell(kind, config):
            return self._add(entry, place, reads)
        if kind == "TimeDistributed" and "layer" in config:
            inner = place._replace(by_class=join_name(place.by_class, "layer"))
            self.visit(config["layer"], inner, None)
        elif kind in ("Sequential", "Functional", "Model") or entry.get("live"):
            return self._visit_model(kind, config, place, reads)
        return None

    def _visit_model(self, kind: str, config: Any, place: _Place, reads: Found | None) -> Any:
        layers = config if isinstance(config, list) else config["layers"]  # A list before 2.2.3.
        counts: collections.Counter[str] = collections.Counter()
        gives: dict[str, Found | None] = {}
        inputs = {_name(layer) for layer in layers if layer["class_name"] == "InputLayer"}
        for layer in layers:
            stem = _snake_case(layer["class_name"])
            attribute = f"layers/{stem}_{counts[stem]}" if counts[stem] else f"layers/{stem}"
            counts[stem] += 1
            child = place.child(_name(layer), attribute)
            if kind == "Sequential":
                reads = self.visit(layer, child, reads)
            elif _name(layer) in inputs:
                gives[_name(layer)] = reads if len(inputs) == 1 else None
            else:
                # A layer that is called twice, or starts from a computed state, is no plain layer.
                calls = layer.get("inbound_nodes", [])
                first, *states = (list(_tensors(calls)) if len(calls) == 1 else []) or [("", 0)]
                plain = first[1] == 0 and all(name in inputs for name, _ in states)
                output = self.visit(layer, child, gives.get(first[0]) if plain else None)
                gives[_name(layer)] = output if len(calls) == 1 else None
        if kind == "Sequential":
            return reads
        outputs = list(_tensors(config.get("output_layers", [])))
        return gives.get(outputs[0][0]) if outputs and outputs[0][1] == 0 else None

    def _add(self, entry: Entry, place: _Place, reads: Found | None) -> Found | None:
        config, name = entry["config"], place.name or _name(entry)
        weights = self._claim(place)
        if _class_name(entry) == "Bidirectional":
            found = self._bidirectional(name, config, weights)
            config = config["layer"]["config"]
        else:
            found = self._layer(name, entry, list(weights.values()))
        self.time_major[found] = config.get("time_major", False)
        if self.time_major.get(reads) == self.time_major[found]:
            found.follows = reads
        self.found.append(found)
        return found if config.get("return_sequences") else None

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
                own = re.escape(place.by_name[-1])
                exact = [p for p in group if re.search(rf"/{own}(/|$)", p)]
                paths = exact or [p for p in group if re.search(rf"/{own}_\d+(/|$)", p)]
        return {path: self.unclaimed.pop(path) for path in paths}

    def _layer(self, name: str, entry: Entry, weights: Sequence[Any]) -> Found:
        cells = list(_cell_entries(entry))
        if odd := [_class_name(cell) for cell in cells if _class_name(cell) not in GATES]:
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
            cell = read_cell(names[index], weights[index], cells[index], self.saved.version)
            flips = "go_backwards=True" if index == len(cells) - 1 else None
            cell = cell.with_options(reverse=False)
            return [cell.reversed(flips_time=flips) if backward else cell]

        parts = [Found(names[i], functools.partial(read, i)) for i in range(len(cells))]
        if len(parts) == 1:
            return parts[0]
        self.found += parts
        return joined(name, parts)

    def _bidirectional(self, name: str, config: Mapping[str, Any], weights: Any) -> Found:
        forward = config["layer"]
        mirrored = {**forward, "config": {**forward["config"], "go_backwards": True}}
        cells = list(weights.values())
        if self.saved.by_class:  # "backward_layer" sorts first.
            cells = [weights[p] for side in SIDES for p in weights if f"{side}_layer/" in p]
        count = len(list(_cell_entries(forward)))
        halves = [
            self._layer(f"{name}/forward", forward, cells[:count]),
            self._layer(f"{name}/backward", config.get("backward_layer", mirrored), cells[count:]),
        ]
        self.found += halves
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


def _class_name(entry: Entry) -> str:
    """The class, marked if it only shares its name with one of Keras's."""
    module = entry.get("module", "keras") or ""
    own = module.partition(".")[0] in ("keras", "tf_keras", "tensorflow")
    return entry["class_name"] if own else f"custom {entry['class_name']}"


def _name(entry: Entry) -> str:
    return entry.get("name") or entry["config"].get("name", "")


def _wraps_cell(kind: str, config: Any) -> bool:
    if kind in ("RNN", "StackedRNNCells"):
        return True
    return "go_backwards" in config and ("units" in config or "cell" in config)


def _cell_entries(entry: Entry) -> Iterator[Entry]:
    kind, config = _class_name(entry), entry["config"]
    if kind == "StackedRNNCells":
        for cell in config["cells"]:
            yield from _cell_entries(cell)
    elif "cell" in config and (kind == "RNN" or kind in GATES):
        yield from _cell_entries(config["cell"])
    else:
        yield entry


def _snake_case(class_name: str) -> str:
    return re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", class_name).lower()


def _tensors(node: Any) -> Iterator[tuple[str, int]]:
    """The `[layer, call, output]` references other than masks, as (layer, output)."""
    if isinstance(node, Mapping):
        node = [value for key, value in node.items() if key != "mask"]
    if isinstance(node, list | tuple):
        if [type(item) for item in node[:3]] == [str, int, int]:
            yield node[0], node[2]
            node = node[3:]
        for item in node:
            yield from _tensors(item)
