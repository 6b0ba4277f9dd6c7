"""Telling files apart by their content, whatever their names end in."""

import glob
import re
import zipfile
from pathlib import Path

_TABLE_MAGIC = bytes.fromhex("57fb808b247547db")  # Ends the index of a TensorFlow checkpoint.
_TORCH_MAGIC = bytes.fromhex("6cfc9c46f9206aa85019")  # Opens a file from before PyTorch 1.6.
_OPENINGS = {
    b"\x89HDF": "hdf5",
    b"\x93NUMPY": "npy",
    b"version https://git-lfs": "lfs",
    **{bytes([0x80, protocol]): "pickle" for protocol in range(2, 6)},
    b"\x08\x01\x12": "saved_model",  # ONNX's versions, which stand in the same place, start at 3.
    b"\x08": "onnx",
    **dict.fromkeys([b"\x1f\x8b\x08", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"], "compressed"),
}
# A GraphDef opens with a node, and that with its name and its operation. It may also be text.
_GRAPH = re.compile(rb"\n[\x80-\xff]{0,4}[\0-\x7f]\n[\x80-\xff]?[\0-\x7f][ -~]+\x12|node \{")
_MODEL_SUFFIXES = (".pt", ".pth", ".ckpt", ".h5", ".onnx", ".pb", ".safetensors")
DESCRIPTIONS = {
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
    "nested_keras": "a zip archive with a Keras model inside; unpack it first, and pass the .keras "
    "file or the model's folder to from_keras",
    "graph": "a frozen TensorFlow graph (a GraphDef), which is not read; pass the checkpoint that "
    "it was made from to from_tf1, or its Const nodes as {node.name: "
    "tf.make_ndarray(node.attr['value'].tensor)}, or export it with tf2onnx for from_onnx",
    "saved_model": "the graph of a TensorFlow SavedModel, whose weights are beside it; pass its "
    "folder to from_tf1, or load it with Keras and pass the model to from_keras",
    "compressed": "a compressed file or a tar archive; unpack it first",
    "json": "a JSON file that holds no weights and lists no shards; pass the weights' file",
    "tflite": "a TensorFlow Lite model, which is not read; convert the model that it was made from",
    "truncated": "a truncated or damaged zip archive",
    "empty": "empty",
    "directory": "a directory, but not an Orbax or TensorFlow checkpoint; pass a file in it",
    "unknown": "of no kind that is known here, or truncated",
}


def identify(path: Path) -> str:
    if path.is_dir():
        return _directory_kind(path)
    stem = checkpoint_stem(path)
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
    if _GRAPH.match(head):
        return "graph"
    if head.startswith(b"{"):
        return "npy" if after_header_line(path) else "json"
    if 0x81 <= head[0] <= 0x8F or head[0] in (0xDE, 0xDF):
        return "msgpack"
    return "tensorflow" if _is_checkpoint_index(Path(f"{path}.index")) else "unknown"


def _zip_kind(path: Path) -> str:
    try:
        with zipfile.ZipFile(path) as archive:
            paths = archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError):
        return "truncated"
    names = {name.rpartition("/")[2] for name in paths}
    if "data.pkl" in names:
        return "torchscript" if "constants.pkl" in names else "torch"
    if "model.weights.h5" in paths:
        return "keras"
    if "model.weights.h5" in names or any(name.endswith(".keras") for name in names):
        return "nested_keras"
    if any(name.endswith(_MODEL_SUFFIXES) for name in names):
        return "nested"
    return "npz" if all(name.endswith(".npy") for name in names) else "zip"


def _directory_kind(path: Path) -> str:
    if (path / "model.weights.h5").is_file():
        return "keras"
    if orbax_items(path):
        return "orbax"
    return "tensorflow" if checkpoint_indexes(path) else "directory"


def after_header_line(path: Path) -> int:
    """Where arrays start after one line of JSON, which Equinox's guide puts first; else 0."""
    with path.open("rb") as file:
        offset = len(file.readline(2**20))
        return offset if file.read(6) == b"\x93NUMPY" else 0


def orbax_items(path: Path) -> dict[str, Path]:
    """The saved trees by name: the one at `path`, or those of a manager's newest step."""
    steps = {}
    for child in path.iterdir():
        if child.is_dir() and (number := child.name.rpartition("_")[2]).isdecimal():
            steps[int(number)] = child
    folders = [path]
    if steps:
        folders.append(steps[max(steps)])
    for folder in folders:
        if (folder / "_METADATA").is_file():
            return {"": folder}
        items = {file.parent.name: file.parent for file in sorted(folder.glob("*/_METADATA"))}
        if not set(items.values()) <= set(steps.values()):
            return items
    return {}


def checkpoint_stem(path: Path) -> str:
    return re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", str(path))


def _ends_like_an_index(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - len(_TABLE_MAGIC)))
        return file.read() == _TABLE_MAGIC


def _is_checkpoint_index(path: Path) -> bool:
    """Other tools write `.index` files too. A damaged one is still known by its data files."""
    data = path.parent.glob(f"{glob.escape(path.stem)}.data-*-of-*")
    return path.is_file() and (_ends_like_an_index(path) or any(data))


def checkpoint_indexes(folder: Path) -> list[Path]:
    indexes = list(filter(_is_checkpoint_index, sorted(folder.glob("*.index"))))
    return indexes or sorted(folder.glob("variables/variables.index"))
