"""PyTorch's checkpoints, read without running the code that they name."""

import argparse
import functools
import math
import os
import pickle
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_rnn._base.optional import require
from jax_rnn.convert._core.arrays import Deferred
from jax_rnn.convert._core.files import Refusal, check_size, reading

_PLAIN_DATA = ("builtins", "__builtin__", "collections", "copyreg", "copy_reg", "_codecs")
_STORAGE_TYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "QInt32": "int32",
    "Short": "int16",
    "Char": "int8",
    "QInt8": "int8",
    "Byte": "uint8",
    "QUInt8": "uint8",
    "Untyped": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}


def load(path: Path) -> tuple[Any, list[str]]:
    """What a checkpoint holds, and the classes and functions whose objects were skipped."""
    torch = require("torch", "torch")
    with reading(path), path.open("rb") as file:  # Given a path, torch goes by its ending.
        try:
            return _load_weights_only(torch, file), []
        except pickle.UnpicklingError:
            # It refuses all of a file for one object beside the weights, or for pickle protocol 4.
            file.seek(0)
            reader = _TensorReader(path)
            return reader.load(file), reader.skipped


def _load_weights_only(torch: Any, file: IO[bytes]) -> Any:
    # Plain data that training checkpoints hold beside the weights, and that runs no code.
    makers: list[Any] = [value.__reduce__()[0] for value in (np.empty(0), np.float64())]
    harmless = [argparse.Namespace, np.ndarray, np.dtype, *makers]
    harmless += {type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"}
    harmless += [(maker, f"numpy.core.multiarray.{maker.__name__}") for maker in makers]  # NumPy 1.
    allowed = torch.serialization.get_safe_globals()
    with (
        torch.serialization.safe_globals([entry for entry in harmless if entry not in allowed]),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Detected pickle protocol")
        return torch.load(file, map_location="cpu", weights_only=True)


class _Skipped(dict):
    """Stands for any object. It keeps a mapping's items, and drops arguments and state."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if self.pickled_name == "OrderedDict" and args:  # type: ignore[attr-defined]
            self.update(args[0])  # As Python 2 wrote it.

    def __call__(self, *args: Any) -> "_Skipped":
        return type(self)()

    def __setstate__(self, state: Any) -> None:
        pass

    append = extend = add = __setstate__


class _Unread(Deferred):
    """Stands for an object of NumPy's or PyTorch's, which is an error only if it is a weight."""

    def __new__(cls, *args: Any) -> "_Unread":
        unread = super().__new__(cls)
        Deferred.__init__(unread, unread._refuse)
        return unread

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass

    def _refuse(self) -> None:
        raise ValueError(
            "A weight is not a tensor, and only tensors are read from a file that `weights_only` "
            "refuses. Save the state dict alone, with the default pickle protocol."
        )


class _Storage(NamedTuple):
    key: str
    dtype: np.dtype
    size: int


class _TensorReader:
    """Finds the tensors in a checkpoint. Nothing that the file names is imported or called."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.skipped: list[str] = []
        self.storages: dict[str, _Storage] = {}
        self.folder = ""  # Of the records in a zip archive.
        self.offsets: dict[str, int] = {}  # Of the storages in a file from before PyTorch 1.6.

    def load(self, file: IO[bytes]) -> Any:
        if file.read(2) == b"PK":
            with zipfile.ZipFile(file) as archive:
                self.folder = archive.namelist()[0].partition("/")[0]
                order = zipfile.Path(archive, f"{self.folder}/byteorder")
                if order.exists() and order.read_bytes() != b"little":
                    raise Refusal("it is big-endian. Save its state dict alone")
                check_size("data.pkl", archive.getinfo(f"{self.folder}/data.pkl").file_size)
                with archive.open(f"{self.folder}/data.pkl") as record:
                    return self._unpickle(record)
        file.seek(0)
        _magic, _version, _system, content, keys = (self._unpickle(file) for _ in range(5))
        end = file.tell()
        for key in keys:
            self.offsets[key] = end + 8  # After its length.
            end += 8 + self.storages[key].size * self.storages[key].dtype.itemsize
        if end > os.fstat(file.fileno()).st_size:
            raise EOFError("it ends before its tensors do")
        return content

    def _unpickle(self, file: IO[bytes]) -> Any:
        # The one written in C allocates as much memory as an index in the file says.
        unpickler: Any = pickle._Unpickler(file, encoding="latin1")
        unpickler.find_class, unpickler.persistent_load = self._stand_in, self._storage
        return unpickler.load()

    def _stand_in(self, module: str, name: str) -> Callable[..., Any]:
        if module in ("torch._utils", "torch._tensor") and name.startswith("_rebuild"):
            return lambda *args: self._rebuild(name, args)
        if module == "torch" or module.partition(".")[0] == "numpy":
            return type("Unread", (_Unread,), {"pickled_name": name})
        if module not in _PLAIN_DATA:
            self.skipped.append(f"{module}.{name}")
        return type("Skipped", (_Skipped,), {"pickled_name": name})

    def _storage(self, saved: tuple[Any, ...]) -> Any:
        if saved[0] == "module":  # A class, with its source code.
            return saved[1]
        _, kind, key, _device, size, *view = saved
        if any(view):
            raise Refusal("it is from before PyTorch 0.4. Save its state dict alone")
        dtype = jnp.dtype(_STORAGE_TYPES[kind.pickled_name.removesuffix("Storage")])
        return self.storages.setdefault(key, _Storage(key, dtype, size))

    def _rebuild(self, function: str, args: tuple[Any, ...]) -> Any:
        if function.startswith("_rebuild_parameter"):
            return args[0]
        if function.startswith("_rebuild_from_type") and args[1].pickled_name == "Tensor":
            return args[0](*args[2])
        return Deferred(functools.partial(self._tensor, function, args))

    def _tensor(self, function: str, args: tuple[Any, ...]) -> np.ndarray:
        with reading(self.path):
            if function not in ("_rebuild_tensor", "_rebuild_tensor_v2") or any(args[6:]):
                raise Refusal(f"a weight is no plain tensor, but made by {function}")
            storage, offset, shape, strides = args[:4]
            width = storage.dtype.itemsize
            check_size("a tensor", max(storage.size, math.prod(shape)) * width)
            data = self._bytes(storage.key, storage.size * width)
            steps = [stride * width for stride in strides]
            return np.ndarray(shape, storage.dtype, data, offset * width, steps)  # Checks bounds.

    def _bytes(self, key: str, count: int) -> bytes:
        with self.path.open("rb") as file:
            if key in self.offsets:
                file.seek(self.offsets[key])
                return file.read(count)
            with (
                zipfile.ZipFile(file) as archive,
                archive.open(f"{self.folder}/data/{key}") as data,
            ):
                return data.read(count)
