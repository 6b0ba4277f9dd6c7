"""Telling files apart by their content, and reading the plain containers of arrays."""

import contextlib
import functools
import glob
import json
import os
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jax_rnn._optional import require
from jax_rnn.convert._arrays import Deferred

MAX_WEIGHTS_BYTES = 8 * 2**30
MAX_CONFIG_BYTES = 64 * 2**20
_TABLE_MAGIC = bytes.fromhex("57fb808b247547db")  # Ends the index of a TensorFlow checkpoint.
_TORCH_MAGIC = bytes.fromhex("6cfc9c46f9206aa85019")  # Opens a file from before PyTorch 1.6.
_OPENINGS = {
    b"\x89HDF": "hdf5",
    b"\x93NUMPY": "npy",
    b"version https://git-lfs": "lfs",
    **{bytes([0x80, protocol]): "pickle" for protocol in range(2, 6)},
    b"\x08": "onnx",
    **dict.fromkeys([b"\x1f\x8b\x08", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"], "compressed"),
}
_KINDS = {
    "torch": "a PyTorch checkpoint, which from_torch reads",
    "torchscript": "a TorchScript archive, which holds code; if you trust it, pass "
    "torch.jit.load(path) to from_torch",
    "safetensors": "a safetensors file, which from_torch reads",
    "npz": "a NumPy archive of named arrays",
    "npy": "a run of NumPy arrays, which from_equinox reads",
    "keras": "a Keras archive, which from_keras reads",
    "hdf5": "an HDF5 file, which from_keras reads",
    "onnx": "an ONNX model, which from_onnx reads",
    "tensorflow": "a TensorFlow checkpoint, which from_tf1 reads",
    "msgpack": "a msgpack file, which from_flax reads",
    "orbax": "an Orbax checkpoint, which from_flax reads",
    "pickle": "a pickle, which can run code; if you trust it, load it yourself and pass the result",
    "lfs": "a Git LFS pointer, not the weights; fetch them with `git lfs pull`",
    "zip": "a zip archive that holds no model",
    "nested": "a zip archive with a model inside; unpack it first",
    "compressed": "a compressed file or a tar archive; unpack it first",
    "json": "a JSON file that holds no weights and lists no shards; pass the weights' file",
    "tflite": "a TensorFlow Lite model, which is not read; convert the model that it was made from",
    "truncated": "a truncated or damaged zip archive",
    "empty": "empty",
    "directory": "a directory, but not an Orbax or TensorFlow checkpoint; pass a file in it",
    "unknown": "of no kind that is known here, or truncated",
}


class Refusal(Exception):
    """Why a file that may be sound is not read."""


def check_size(name: str, size: int, limit: int = MAX_WEIGHTS_BYTES) -> None:
    """Refuses a part of a file that is larger than `limit` bytes."""
    if size > limit:
        raise Refusal(f"{name} is over the limit of {limit >> 20} MiB")


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


@contextlib.contextmanager
def reading(path: Any) -> Iterator[None]:
    """Turns whatever a parser raises on a bad file into an error that names the file."""
    try:
        yield
    except (ImportError, PermissionError):
        raise
    except Refusal as error:
        raise ValueError(f"{str(path)!r} cannot be read: {error}.") from error
    except Exception as error:
        raise ValueError(
            f"{str(path)!r} cannot be read, and may be truncated or damaged: "
            f"{str(error) or type(error).__name__}"
        ) from error


def read_file(source: Any, readers: Mapping[str, Callable[[Path], Any]], needed: str) -> Any:
    """Reads `source` with the reader for its kind, whatever its name ends in."""
    path, kind = _absolute(source), kind_of(source)
    if kind not in readers:
        raise ValueError(f"{os.fspath(source)!r} is {_KINDS[kind]}. `source` must be {needed}.")
    if kind == "hdf5" or not (files := shards(path)):  # HDF5's reader joins its own shards.
        return readers[kind](path)
    return {name: array for file in files for name, array in readers[kind](file).items()}


def _absolute(source: Any) -> Path:
    return Path(source).expanduser().absolute()


def kind_of(source: Any) -> str:
    """What a path holds. The index of a sharded model counts as what its shards are."""
    path = _absolute(source)
    kind = _kind(path)
    return _kind(files[0]) if kind == "json" and (files := shards(path)) else kind


def shards(index: Path) -> list[Path]:
    """The files that a JSON index of Keras's or Hugging Face's lists; none for any other path."""
    if _kind(index) != "json":
        return []
    with reading(index):
        check_size("it", index.stat().st_size, MAX_CONFIG_BYTES)
        places = json.loads(index.read_bytes()).get("weight_map", {}).values()
        names = {name for place in places for name in ([place] if type(place) is str else place)}
        files = [index.with_name(Path(name).name) for name in sorted(names)]
        if missing := [file.name for file in files if not file.is_file()]:
            raise Refusal(f"its shard {missing[0]!r} is not beside it")
    return files


def _kind(path: Path) -> str:
    if path.is_dir():
        return _directory_kind(path)
    stem = _checkpoint_stem(path)
    # A file that has the checkpoint's bare name is no part of it, so its content decides.
    if _is_checkpoint_index(Path(f"{stem}.index")) and not (stem == str(path) and path.exists()):
        return "tensorflow"
    if path.exists() and not path.is_file():
        return "unknown"  # Opening a pipe could wait for ever.
    with path.open("rb") as file:
        head = file.read(512)
    if not head:  # Some trainers mark a checkpoint with an empty file of its name.
        return "tensorflow" if _is_checkpoint_index(Path(f"{path}.index")) else "empty"
    if head[8:9] == b"{" and head[4:8] == bytes(4):
        return "safetensors"
    if head.startswith(b"PK"):
        return _zip_kind(path)
    if _ends_like_an_index(path):
        return "tensorflow"
    if _TORCH_MAGIC in head[:32]:
        return "torch"
    if head[257:262] == b"ustar":
        return "compressed"
    if head[4:8] == b"TFL3":
        return "tflite"
    for opening, kind in _OPENINGS.items():
        if head.startswith(opening):
            return kind
    if head.startswith(b"{"):
        return "npy" if _after_header_line(path) else "json"
    if 0x81 <= head[0] <= 0x8F or head[0] in (0xDE, 0xDF):
        return "msgpack"
    return "tensorflow" if _is_checkpoint_index(Path(f"{path}.index")) else "unknown"


def _zip_kind(path: Path) -> str:
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.rpartition("/")[2] for name in archive.namelist()}
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError):
        return "truncated"
    if "data.pkl" in names:
        return "torchscript" if "constants.pkl" in names else "torch"
    if "model.weights.h5" in names:
        return "keras"
    if any(name.endswith((".pt", ".pth", ".ckpt", ".h5", ".keras", ".onnx")) for name in names):
        return "nested"
    return "npz" if all(name.endswith(".npy") for name in names) else "zip"


def _directory_kind(path: Path) -> str:
    if (path / "model.weights.h5").is_file():
        return "keras"
    if _orbax_items(path):
        return "orbax"
    return "tensorflow" if _checkpoint_indexes(path) else "directory"


def _after_header_line(path: Path) -> int:
    """Where arrays start after one line of JSON, which Equinox's guide puts first; else 0."""
    with path.open("rb") as file:
        offset = len(file.readline(2**20))
        return offset if file.read(6) == b"\x93NUMPY" else 0


def _deferred(path: Path, load: Callable[[str], Any], names: list[str]) -> dict[str, Deferred]:
    def guarded(name: str) -> Any:
        with reading(path):
            return load(name)

    return {name: Deferred(functools.partial(guarded, name)) for name in names}


def read_npz(path: Path) -> dict[str, Deferred]:
    def load(name: str) -> np.ndarray:
        with np.load(path, allow_pickle=False) as archive:
            return archive[name]

    with reading(path), np.load(path, allow_pickle=False) as archive:
        return _deferred(path, load, archive.files)


def read_safetensors(path: Path) -> dict[str, Deferred]:
    safetensors = require("safetensors", "safetensors")
    with reading(path):
        file = safetensors.safe_open(str(path), framework="numpy")
        return _deferred(path, file.get_tensor, file.keys())


ARRAY_READERS: dict[str, Callable[[Path], Any]] = {"npz": read_npz, "safetensors": read_safetensors}


def read_npy_run(path: Path) -> list[np.ndarray]:
    """Arrays written one after another, as Equinox saves a tree's leaves."""
    arrays = []
    with reading(path), path.open("rb") as file:
        if file.peek(1).startswith(b"{"):
            file.seek(_after_header_line(path))
        while file.peek(1):
            arrays.append(np.lib.format.read_array(file, allow_pickle=False))
    return arrays


def read_msgpack(path: Path) -> Any:
    serialization = require("flax.serialization", "flax")
    with reading(path):
        return serialization.msgpack_restore(path.read_bytes())


def _orbax_items(path: Path) -> dict[str, Path]:
    """The saved trees by name: the one at `path`, or those of a manager's newest step."""
    steps = {}
    for child in path.iterdir():
        if child.is_dir() and (number := child.name.rpartition("_")[2]).isdecimal():
            steps[int(number)] = child
    for folder in [path, *([steps[max(steps)]] if steps else [])]:
        if (folder / "_METADATA").is_file():
            return {"": folder}
        items = {file.parent.name: file.parent for file in sorted(folder.glob("*/_METADATA"))}
        if not set(items.values()) <= set(steps.values()):
            return items
    return {}


def read_orbax(path: Path) -> Any:
    orbax = require("orbax.checkpoint", "flax")
    trees = {}
    for name, folder in _orbax_items(path).items():
        with reading(folder), orbax.PyTreeCheckpointer() as checkpointer:
            metadata = checkpointer.metadata(folder)
            tree = getattr(metadata, "item_metadata", metadata).tree
            # As NumPy, because the devices that wrote it need not be here.
            as_numpy = jax.tree.map(functools.partial(_restore_args, orbax), tree)
            trees[name] = checkpointer.restore(folder, restore_args=as_numpy)
    return trees if len(trees) > 1 else trees.popitem()[1]


def _restore_args(orbax: Any, metadata: Any) -> Any:
    is_array = getattr(metadata, "shape", None) is not None
    return orbax.RestoreArgs(restore_type=np.ndarray if is_array else None)


TREE_READERS = {"msgpack": read_msgpack, "orbax": read_orbax}


def _checkpoint_stem(path: Path) -> str:
    return re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", str(path))


def _ends_like_an_index(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - len(_TABLE_MAGIC)))
        return file.read() == _TABLE_MAGIC


def _is_checkpoint_index(path: Path) -> bool:
    """Other tools write `.index` files too. A damaged one is still known by its data files."""
    data = path.parent.glob(f"{glob.escape(path.stem)}.data-*-of-*")
    return path.is_file() and (_ends_like_an_index(path) or any(data))


def _checkpoint_indexes(folder: Path) -> list[Path]:
    indexes = list(filter(_is_checkpoint_index, sorted(folder.glob("*.index"))))
    return indexes or sorted(folder.glob("variables/variables.index"))


def _newest_checkpoint(folder: Path) -> Path:
    indexes = _checkpoint_indexes(folder)
    if len(indexes) == 1:
        return indexes[0]
    # The state file holds a path on the machine that trained the model, so only its end is used.
    state = folder / "checkpoint"
    text = state.read_text(errors="replace") if state.is_file() else ""
    newest = re.search(r'^model_checkpoint_path: "(?:.*[/\\])?(.*)"', text, re.MULTILINE)
    if newest is None or folder / f"{newest[1]}.index" not in indexes:
        raise ValueError(
            f"{str(folder)!r} holds the checkpoints {[index.stem for index in indexes]}, and does "
            "not say which is the newest. Pass the path of one."
        )
    return folder / newest[1]


def read_tensorflow(path: Path) -> dict[str, Deferred]:
    stem = _checkpoint_stem(_newest_checkpoint(path) if path.is_dir() else path)
    tensorflow = require("tensorflow", "tensorflow")
    with reading(path):
        reader = tensorflow.train.load_checkpoint(stem)
        return _deferred(path, reader.get_tensor, sorted(reader.get_variable_to_shape_map()))


def as_tree(source: Any, readers: Mapping[str, Callable[[Path], Any]], needed: str) -> Any:
    """What the file holds if `source` is a path, and `source` itself if it holds arrays."""
    if is_path(source):
        return read_file(source, {**ARRAY_READERS, **readers}, needed)
    if source is None or (not isinstance(source, Mapping) and jax.tree_util.all_leaves([source])):
        raise TypeError(f"`source` must be {needed}, but got {type(source).__name__}.")
    return source
