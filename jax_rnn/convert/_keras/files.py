"""Saved Keras models, as a configuration and named weights. Keras is not imported."""

import contextlib
import dataclasses
import json
import re
import shutil
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

from jax_rnn._base.optional import require
from jax_rnn.convert._core.arrays import by_scope, flatten, join_name
from jax_rnn.convert._core.files import (
    MAX_CONFIG_BYTES,
    MAX_WEIGHTS_BYTES,
    Refusal,
    as_tree,
    check_size,
    read_tensorflow,
    reading,
    shards,
)

Entry: TypeAlias = Mapping[str, Any]  # A layer as Keras serializes it: `class_name` and `config`.

WEIGHT_NAMES = ("kernel", "recurrent_kernel", "bias")
_CELL_PATH = re.compile(r"(^|/|_)cell(_\d+)?$")
_OURS = "jax_rnn>"  # How the registered names of our layers begin.
_NEEDED = "a Keras layer or model, a mapping of its weights, or a .keras or .h5 file"


@dataclasses.dataclass
class Saved:
    """What a source records.

    Attributes:
        cells: The weights of what may be recurrent cells, by path, in Keras's order.
        model: The configuration, unless the source has only weights.
        version: That of the Keras that wrote it, if known.
        by_class: Whether paths go by class and attribute, as in `.keras`, or by layer name.
        labels: The layers' own names by path, where paths go by class.
    """

    cells: dict[str, dict[str, Any]]
    model: Entry | None = None
    version: str | None = None
    by_class: bool = False
    labels: dict[str, str] = dataclasses.field(default_factory=dict)


def load(source: Any) -> Saved:
    """Reads a file or a container of weights."""
    readers = {"keras": _read_archive, "hdf5": _read_hdf5, "tensorflow": read_tensorflow}
    tree = as_tree(source, readers, _NEEDED)
    if isinstance(tree, Saved):
        return tree
    if isinstance(tree, list | tuple):  # From get_weights().
        if len(tree) not in (2, 3):
            raise ValueError(
                f"`source` is a list of {len(tree)} arrays, but only that of one LSTM, GRU or "
                "SimpleRNN can be told apart: kernel, recurrent kernel, bias. Pass the model."
            )
        return Saved({"": dict(zip(WEIGHT_NAMES, tree, strict=False))})
    return Saved(_named_cells(flatten(tree, "/")))


def _named_cells(weights: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    plain = {
        re.sub(r":0$|/\.ATTRIBUTES/VARIABLE_VALUE$", "", name): value
        for name, value in weights.items()
    }
    return {
        path: arrays
        for path, arrays in by_scope(plain).items()
        if "recurrent_kernel" in arrays or _CELL_PATH.search(path)
    }


def _text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _parse_config(text: str | bytes) -> Entry:
    return json.loads(text, object_hook=_as_stock)


def _as_stock(entry: dict[str, Any]) -> dict[str, Any]:
    """A layer of `jax_rnn.keras` as the one of Keras's whose results it has."""
    name = entry.get("registered_name", entry.get("class_name"))
    if isinstance(name, str) and name.startswith(_OURS):
        return {**entry, "module": "keras.layers", "class_name": name.removeprefix(_OURS)}
    return entry


def _read_archive(path: Path) -> Saved:
    require("h5py", "keras")
    with reading(path), contextlib.ExitStack() as stack:
        if path.is_dir():  # As `save(zipped=False)` and the model hubs store it.
            folder: Any = path
            weights: Any = path / "model.weights.h5"
        else:
            archive = stack.enter_context(zipfile.ZipFile(path))
            if "config.json" not in archive.namelist():
                raise Refusal("it is a zip archive with only a model's weights; unpack it first")
            for member in archive.infolist():
                is_config = member.filename.endswith("json")
                limit = MAX_CONFIG_BYTES if is_config else MAX_WEIGHTS_BYTES
                check_size(member.filename, member.file_size, limit)
            folder = zipfile.Path(archive)
            # HDF5 seeks all the time, and a zip member seeks by reading from its start.
            weights = stack.enter_context(tempfile.TemporaryFile())
            with archive.open("model.weights.h5") as member_file:
                shutil.copyfileobj(member_file, weights)
        saved = _parse_hdf5(weights)
        saved.model = _parse_config((folder / "config.json").read_bytes())
        metadata = json.loads((folder / "metadata.json").read_bytes())
        saved.version = _text(metadata.get("keras_version", ""))
        return saved


def _read_hdf5(path: Path) -> Saved:
    h5py = require("h5py", "keras")
    shard_paths = shards(path)
    # One shard may hold a cell's matrices and the next its bias, so none is read alone.
    index = path.with_name(re.sub(r"_\d{5}\.weights\.h5$", ".weights.json", path.name))
    if index != path and index.is_file() and path in (siblings := shards(index)):
        shard_paths = siblings
    with reading(path), contextlib.ExitStack() as stack:
        if not shard_paths:
            return _parse_hdf5(path)
        files = [stack.enter_context(h5py.File(shard, "r")) for shard in shard_paths]
        return _read_by_class(files, h5py)


def _parse_hdf5(source: Path | IO[bytes]) -> Saved:
    h5py = require("h5py", "keras")
    with h5py.File(source, "r") as file:
        root = file.get("model_weights", file)
        if "layer_names" not in root.attrs and "layer_names0" not in root.attrs:
            return _read_by_class([file], h5py)
        weights = {}
        for layer in _names(root, "layer_names"):
            for name in _names(root[layer], "weight_names"):
                weights[f"{layer}/{name}"] = root[layer][name]
        cells = {path: _read_all(arrays) for path, arrays in _named_cells(weights).items()}
        config = file.attrs.get("model_config")
        model = None if config is None else _parse_config(config)
        return Saved(cells, model, _text(root.attrs.get("keras_version", "")))


def _names(group: Any, attribute: str) -> list[str]:
    """A list of names, which Keras splits over numbered attributes when it is long."""
    parts = [key for key in group.attrs if re.fullmatch(rf"{attribute}\d*", key)]
    parts.sort(key=lambda key: (len(key), key))
    return [_text(name) for key in parts for name in group.attrs[key]]


def _read_by_class(files: list[Any], h5py: Any) -> Saved:
    saved = Saved({}, by_class=True)
    variables: dict[str, dict[str, Any]] = {}

    def visit(name: str, node: Any) -> None:
        # Keras 2.12 and 2.13 had another name for "layers", and wrote backslashes on Windows.
        name = name.replace("\\", "/").replace("_layer_checkpoint_dependencies", "layers")
        path, _, last = name.rpartition("/")
        if last != "vars" or not isinstance(node, h5py.Group):
            return
        if "name" in node.attrs:
            saved.labels[path] = _text(node.attrs["name"])
        variables.setdefault(path, {}).update(node)

    for file in files:
        file.visititems(visit)
    names = dict(zip("012", WEIGHT_NAMES, strict=True))
    for path, arrays in variables.items():
        if arrays and (_CELL_PATH.search(path) or _looks_recurrent(arrays)):
            saved.cells[path] = _read_all({names.get(k, k): v for k, v in arrays.items()})
    return saved


def _looks_recurrent(variables: Any) -> bool:
    """Whether these are the variables of an LSTMCell or GRUCell under some other attribute."""
    shapes = [variables[key].shape for key in "01" if key in variables]
    if list(map(len, shapes)) != [2, 2] or len(variables) > 3:
        return False
    (_, columns), (hidden, recurrent_columns) = shapes
    return columns == recurrent_columns and columns in (3 * hidden, 4 * hidden)


def _read_all(datasets: Mapping[str, Any]) -> dict[str, np.ndarray]:
    for dataset in datasets.values():
        if dataset.external or dataset.is_virtual:
            raise Refusal(f"{dataset.name} keeps its values in another file")
        check_size(dataset.name, dataset.nbytes)
    return {name: dataset[()] for name, dataset in datasets.items()}


def label(saved: Saved, path: str) -> str:
    """A short name for a path, with the layers' own names where the file has them."""
    parts = path.split("/")
    names = [saved.labels.get("/".join(parts[: i + 1]), part) for i, part in enumerate(parts)]
    if saved.by_class:
        return join_name(*(name for name in names if name != "layers"))
    # An older HDF5 file puts a layer's name before its variables' names, which start with it too.
    repeated = names[:1] == names[1:2] and not path.startswith("layer_with_weights")
    return join_name(*names[repeated:])
