"""Reading a path with the reader for its kind, and the plain containers of arrays."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jax_rnn._base.optional import require
from jax_rnn.convert._core import kinds
from jax_rnn.convert._core.arrays import Deferred

MAX_WEIGHTS_BYTES = 8 * 2**30
MAX_CONFIG_BYTES = 64 * 2**20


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
        raise ValueError(
            f"{os.fspath(source)!r} is {kinds.DESCRIPTIONS[kind]}. `source` must be {needed}."
        )
    if kind == "hdf5" or not (files := shards(path)):  # HDF5's reader joins its own shards.
        return readers[kind](path)
    return {name: array for file in files for name, array in readers[kind](file).items()}


def _absolute(source: Any) -> Path:
    return Path(source).expanduser().absolute()


def kind_of(source: Any) -> str:
    """What a path holds. The index of a sharded model counts as what its shards are."""
    path = _absolute(source)
    kind = kinds.identify(path)
    return kinds.identify(files[0]) if kind == "json" and (files := shards(path)) else kind


def shards(index: Path) -> list[Path]:
    """The files that a JSON index of Keras's or Hugging Face's lists; none for any other path."""
    if kinds.identify(index) != "json":
        return []
    with reading(index):
        check_size("it", index.stat().st_size, MAX_CONFIG_BYTES)
        places = json.loads(index.read_bytes()).get("weight_map", {}).values()
        names: set[str] = set()
        for place in places:
            names.update([place] if isinstance(place, str) else place)
        files = [index.with_name(Path(name).name) for name in sorted(names)]
        if missing := [file.name for file in files if not file.is_file()]:
            raise Refusal(f"its shard {missing[0]!r} is not beside it")
    return files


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
            file.seek(kinds.after_header_line(path))
        while file.peek(1):
            arrays.append(np.lib.format.read_array(file, allow_pickle=False))
    return arrays


def read_msgpack(path: Path) -> Any:
    serialization = require("flax.serialization", "flax")
    with reading(path):
        return serialization.msgpack_restore(path.read_bytes())


def read_orbax(path: Path) -> Any:
    orbax = require("orbax.checkpoint", "flax")
    trees = {}
    for name, folder in kinds.orbax_items(path).items():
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


def _newest_checkpoint(folder: Path) -> Path:
    indexes = kinds.checkpoint_indexes(folder)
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
    stem = kinds.checkpoint_stem(_newest_checkpoint(path) if path.is_dir() else path)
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
