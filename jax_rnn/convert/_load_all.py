"""Every RNN in a source, of whichever framework."""

import re
from collections.abc import Mapping
from typing import Any

from jax_rnn._base.types import PyTree
from jax_rnn._params import StackParams
from jax_rnn._spec import Spec
from jax_rnn.convert import _equinox, _haiku, _tf1
from jax_rnn.convert._core.arrays import flatten, with_slashes
from jax_rnn.convert._core.choose import Contents, convert_all
from jax_rnn.convert._core.doubts import inherits
from jax_rnn.convert._core.files import TREE_READERS, as_tree, is_path, kind_of, read_tensorflow
from jax_rnn.convert._core.types import FilePath, SpecOption
from jax_rnn.convert._flax import read as read_flax
from jax_rnn.convert._flax.modules import is_module
from jax_rnn.convert._keras import read as read_keras
from jax_rnn.convert._onnx import read as read_onnx
from jax_rnn.convert._torch import read as read_torch

_NEEDED = "a model, its weights, or a file that one of the `from_*` functions reads"
_READERS = {"torch": read_torch.read_torch, "tensorflow": read_tensorflow, **TREE_READERS}


def load_all(
    source: FilePath | PyTree, *, strict: bool = True, **spec_options: SpecOption
) -> dict[str, tuple[Spec, StackParams]]:
    """Converts every RNN in a model or a file, which is read once.

    The framework is told from the object, the file's content or the weights' names.

    Args:
        source: Anything that one of the `from_*` functions takes.
        strict: Whether to leave out an RNN that is known to compute something else, as those
            functions refuse it.
        **spec_options: What the source does not record, as for that function. Each option goes to
            the RNNs whose spec has it.

    Returns:
        `(spec, params)` by name, which is what `prefix` calls the RNN. Layers that the source
        records as one stack give one entry, named by their names joined with `"+"`.

    Raises:
        ValueError: If the source holds no RNN that converts, is damaged, or needs an option.

    Warns:
        UserWarning: For each RNN that is left out because it cannot be converted, and as the
            `from_*` functions do.

    Examples:
        >>> import numpy as np
        >>> from jax_rnn import convert
        >>> def cell(rows):
        ...     return {"weight_ih": np.ones((rows, 3), "f"), "weight_hh": np.ones((rows, 4), "f")}
        >>> found = convert.load_all({"encoder": cell(16), "decoder": cell(12)})
        >>> {name: type(spec).__name__ for name, (spec, params) in found.items()}
        {'encoder': 'LSTMSpec', 'decoder': 'GRUSpec'}
    """
    return convert_all(_contents(source, spec_options), strict, spec_options)


def _contents(source: Any, options: Mapping[str, SpecOption]) -> Contents:
    source = _equinox.with_suffix(source)
    kind = kind_of(source) if is_path(source) else None
    if kind == "onnx" or isinstance(source, bytes) or read_onnx.is_model(source):
        return read_onnx.contents(source)
    if kind in ("keras", "hdf5") or hasattr(source, "get_weights"):
        return read_keras.contents(source)
    if kind == "npy" or inherits(source, "Module", "equinox"):
        return _equinox.contents(source)
    if hasattr(source, "named_modules"):
        return read_torch.contents(source, options)
    if is_module(source):
        return read_flax.contents(source, options)
    return _contents_by_names(as_tree(source, _READERS, _NEEDED), options)


def _contents_by_names(tree: Any, options: Mapping[str, SpecOption]) -> Contents:
    """Asks each framework in turn, from the most to the least distinctive names."""
    if (flax := read_flax.contents(tree, options)).rnns:
        return flax
    nodes: dict[str, Any] = {}
    names = {with_slashes(name) for name in flatten(tree, "/", nodes=nodes)}
    # Equinox's cells have PyTorch's names for the matrices, and others for the biases.
    if any(inherits(node, "Module", "equinox") for node in nodes.values()) or any(
        name.endswith("weight_hh") and f"{name.removesuffix('weight_hh')}bias" in names
        for name in names
    ):
        return _equinox.contents(tree)
    if (torch := read_torch.contents(tree, options)).rnns:
        return torch
    if any(re.search(r"(^|/)recurrent_kernel\b", name) for name in names) or (
        isinstance(tree, list) and names in ({"0", "1"}, {"0", "1", "2"})
    ):
        return read_keras.contents(tree)
    rnns = _haiku.contents(tree).rnns or _tf1.contents(tree, options).rnns
    return Contents(rnns, "weights with the names that any of the `from_*` functions knows")
