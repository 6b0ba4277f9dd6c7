"""Files that are misnamed, damaged or of the wrong kind, and extras that are missing."""

import gzip
import io
import pickle
import subprocess
import sys
import zipfile

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from convert_checks import assert_same
from rnn_cases import draw

from jax_rnn import GRUSpec, convert

SPEC = GRUSpec(3, 4)
PARAMS = draw(SPEC).params
STATE = convert.to_torch(SPEC, PARAMS)
# from_onnx needs its extra before it looks at a file, so it is tested with the peers.
SOURCES = ["torch", "keras", "tf1", "flax", "haiku", "equinox"]
IMPORTERS = [getattr(convert, f"from_{name}") for name in SOURCES]


def npz(arrays):
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def archive(*names):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as file:
        for name in names:
            file.writestr(name, "")
    return buffer.getvalue()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("serialize", [npz, safetensors.numpy.save])
def test_a_file_is_known_by_its_content(serialize, dtype, path):
    state = {key: value.astype(jnp.dtype(dtype)) for key, value in STATE.items()}
    path.write_bytes(serialize(state))
    converted = convert.from_torch(str(path))
    assert converted[1][0].w_ih.dtype == dtype
    assert_same(converted, convert.from_torch(state))


@pytest.mark.parametrize("serialize", [npz, safetensors.numpy.save])
def test_truncated_anywhere(serialize, path):
    whole = serialize(STATE)
    for size in range(1, len(whole), 37):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"model\.pt.*truncated"):
            convert.from_torch(path)


def test_objects_in_an_archive_are_never_unpickled(path):
    named = {f"rnn.{key}": value for key, value in STATE.items()}
    path.write_bytes(npz({**named, "config": np.array({"units": 4})}))
    assert_same(convert.from_torch(path), (SPEC, PARAMS))
    with np.load(path) as opened:
        assert_same(convert.from_torch(opened), (SPEC, PARAMS))
    path.write_bytes(npz({**STATE, "weight_hh_l0": np.array({"units": 4})}))
    with pytest.raises(ValueError, match="allow_pickle"):
        convert.from_torch(path)


@pytest.mark.parametrize("importer", IMPORTERS)
@pytest.mark.parametrize(
    "content, message",
    [
        (b"", "is empty"),
        (b"<!DOCTYPE html>", "of no kind that is known"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\x08\x08\x12\x07pytorch", "from_onnx reads"),
        (pickle.dumps(STATE), "a pickle, which can run code"),
        (b'{"units": 4}', "a JSON file that holds no weights"),
        (gzip.compress(b"weights"), "unpack it first"),
        (archive("release/model.pt"), "a model inside; unpack it first"),
        (archive("model.keras"), "a Keras model inside; unpack it first"),
        (archive("model/config.json", "model/model.weights.h5"), "a Keras model inside; unpack"),
        (b"\n\x2b\n\x01x\x12\x0bPlaceholder", "frozen TensorFlow graph.*from_tf1"),
        (b'node {\n  name: "x"', "frozen TensorFlow graph"),
        (b"\x08\x01\x12\x9b\x20", "SavedModel.*pass its folder"),
        (archive("notes.txt"), "holds no model"),
        (npz({"embedding": np.ones((2, 3))}), "holds no RNN"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_of_the_wrong_kind(importer, content, message, path):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        importer(path)


@pytest.mark.parametrize("importer", IMPORTERS)
def test_sources_that_are_no_file_or_tree(importer, path):
    with pytest.raises(FileNotFoundError, match=r"model\.pt"):
        importer(path)
    with pytest.raises(ValueError, match="is a directory"):
        importer(path.parent)
    for source in (3, np.ones(3), None):
        with pytest.raises(TypeError, match="`source` must be"):
            importer(source)


@pytest.mark.parametrize("index", [b"of a search tool", bytes.fromhex("0057fb808b247547db")])
def test_an_index_beside_a_file_does_not_make_it_a_tensorflow_checkpoint(index, path):
    path.write_bytes(npz(STATE))
    path.with_name("model.pt.index").write_bytes(index)
    assert_same(convert.from_torch(path), (SPEC, PARAMS))


def test_another_frameworks_names_are_not_half_read():
    cell = {key.removesuffix("_l0"): value for key, value in STATE.items()}
    with pytest.raises(ValueError, match=r"also has.*bias_hh"):
        convert.from_equinox(cell)
    cell["bias"], cell["bias_n"] = cell.pop("bias_ih"), cell.pop("bias_hh")[:4]
    with pytest.raises(ValueError, match=r"also has.*bias_n"):
        convert.from_torch(cell)


@pytest.mark.parametrize(
    "importer, content, module, extra",
    [
        (convert.from_torch, archive("a/data.pkl"), "torch", "torch"),
        (convert.from_torch, safetensors.numpy.save(STATE), "safetensors", "safetensors"),
        (convert.from_keras, archive("model.weights.h5"), "h5py", "keras"),
        (convert.from_keras, b"\x89HDF\r\n", "h5py", "keras"),
        (convert.from_onnx, b"\x08\x08", "onnx", "onnx"),
        (convert.from_tf1, bytes.fromhex("0057fb808b247547db"), "tensorflow", "tensorflow"),
        (convert.from_flax, b"\x81", "flax.serialization", "flax"),
        (lambda _: convert.to_onnx(SPEC, PARAMS), b"", "onnx", "onnx"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_missing_package_names_its_extra(importer, content, module, extra, path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    path.write_bytes(content)
    with pytest.raises(ImportError, match=rf"jax_rnn\[{extra}\]"):
        importer(path)


def test_importing_the_converters_loads_no_framework():
    frameworks = {"flax", "orbax", "torch", "keras", "h5py", "onnx", "tensorflow", "safetensors"}
    program = f"import sys, jax_rnn.convert; print(*{frameworks} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == []


def test_names_that_are_joined_by_commas(path):
    """As JaxMARL's `save_params` writes them."""
    (cell,) = convert.to_flax(SPEC, PARAMS)
    arrays = {
        f"params,ScannedRNN_0,GRUCell_1,{layer},{name}": np.ascontiguousarray(array)
        for layer, weights in cell.items()
        for name, array in weights.items()
    }
    path.write_bytes(safetensors.numpy.save({**arrays, "params,Dense_0,kernel": np.ones((2, 3))}))
    expected = convert.from_flax(cell)
    for prefix in (None, "ScannedRNN_0,GRUCell_1", "ScannedRNN_0/GRUCell_1"):
        assert_same(convert.from_flax(path, prefix=prefix), expected)
    assert_same(convert.load_all(path)["params/ScannedRNN_0/GRUCell_1"], expected)
