"""Keras cells, from their weights and, where there is one, their configuration."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from jax_rnn._params import CellParams
from jax_rnn.convert._core.arrays import concatenate, join_name, scope_at
from jax_rnn.convert._core.choose import SourceRNN, joined, natural_order, pair, refused
from jax_rnn.convert._core.stack import NONLINEARITY, Cell, Unrecorded, count_gates, make_cell
from jax_rnn.convert._keras import activations
from jax_rnn.convert._keras.files import WEIGHT_NAMES, Entry, Saved, label

GATES = {
    **dict.fromkeys(["LSTM", "LSTMCell", "CuDNNLSTM"], 4),
    **dict.fromkeys(["GRU", "GRUCell", "CuDNNGRU"], 3),
    **dict.fromkeys(["SimpleRNN", "SimpleRNNCell"], 1),
}
SIDES = ("forward", "backward")
_RESET_AFTER = Unrecorded("Pass reset_after=True (the default since TensorFlow 2) or False.")


def read_cell(
    name: str, arrays: Mapping[str, Any], saved: Saved, entry: Entry | None = None
) -> Cell:
    """Converts a cell. Without `entry`, what its weights do not show is left to the caller."""
    config = {} if entry is None else entry["config"]
    scope = scope_at(name, arrays)
    scope.allow_only(*WEIGHT_NAMES)
    w_ih, w_hh = scope.get("kernel", 2).T, scope.get("recurrent_kernel", 2).T
    cudnn = entry is not None and entry["class_name"].startswith("CuDNN")
    bias = scope.get("bias", None) if config.get("use_bias", cudnn or "bias" in scope) else None
    gates = count_gates(name, w_hh) if entry is None else GATES[entry["class_name"]]
    biases = [bias]
    options: dict[str, Any] = {}
    # Only cuDNN's layers have both biases in one vector.
    if gates > 1 and bias is not None and bias.shape == (2 * len(w_hh),):
        cudnn, biases = True, list(bias.reshape(2, -1))
        w_ih, w_hh = _from_cudnn(w_ih, gates), _from_cudnn(w_hh, gates)
        options = {"reset_after": True} if gates == 3 else {}
    elif cudnn:
        raise ValueError(
            f"{name!r} is a cuDNN layer, but its bias is not of length {2 * len(w_hh)}."
        )
    elif gates == 3:
        # Two rows of biases go with reset_after. A configuration without it predates the option.
        shown = _RESET_AFTER if bias is None else bias.ndim == 2
        options["reset_after"] = shown if entry is None else config.get("reset_after", False)
        if bias is not None and options["reset_after"]:
            if bias.shape[:-1] != (2,):
                raise ValueError(f"{name!r} has reset_after, but a bias of shape {bias.shape}.")
            biases = list(bias)
    if not cudnn or "activation" in config:  # cuDNN has only the sigmoid and tanh.
        options.update(_functions(name, gates, None if entry is None else config, saved))
    order = (1, 0, 2) if gates == 3 else None
    return make_cell(name, gates, CellParams(w_ih, w_hh, *biases), order, **options)


def _from_cudnn(matrix: Any, gates: int) -> Any:
    """In cuDNN's kernels, each gate's `[in, units]` block holds a `[units, in]` matrix by rows."""
    size = len(matrix) // gates
    blocks = [matrix[gate * size : (gate + 1) * size] for gate in range(gates)]
    return concatenate([block.T.reshape(block.shape) for block in blocks])


def _functions(
    name: str, gates: int, config: Mapping[str, Any] | None, saved: Saved
) -> dict[str, Any]:
    if config is None:
        gate_fn = activations.unrecorded_gate_fn(saved.version, by_class=saved.by_class)
        return {"nonlinearity": NONLINEARITY} if gates == 1 else {"gate_fn": gate_fn}
    if gates == 1:
        return {"nonlinearity": activations.nonlinearity(name, config["activation"], saved.version)}
    return {
        "gate_fn": activations.function(config["recurrent_activation"], saved.version),
        "activation_fn": activations.function(config["activation"], saved.version),
    }


def find_in_weights(saved: Saved, cells: Mapping[str, Any]) -> list[SourceRNN]:
    """The RNNs that no configuration describes, as far as their weights' paths show them."""
    layers: dict[str, list[SourceRNN]] = {}
    # Numbered paths give the order. An older HDF5 file lists its cells in order already.
    for path in sorted(
        cells, key=lambda path: natural_order(path) if "cell/cells/" in path else []
    ):
        if any(getattr(array, "ndim", 0) > 2 for array in cells[path].values()):
            continue  # A ConvLSTM.
        name = label(saved, path)
        read = functools.partial(_read_bare_cell, name, cells[path], saved)
        # A layer's cells are the one under it, or those of its StackedRNNCells.
        inner = r"(?<=.)/(cell(/cells/\w+)?|(stacked_rnn_cells\w*/)?\w+_cell(_\d+)?)$"
        layers.setdefault(re.sub(inner, "", path), []).append(SourceRNN(name, read))
    rnns = {path: joined(label(saved, path), parts) for path, parts in layers.items()}
    sides: dict[str, dict[str, SourceRNN]] = {}
    for path, layer in rnns.items():
        if match := re.fullmatch(r"(?:(.*)/)?(forward|backward)_[^/]+", path):
            sides.setdefault(match[1] or "", {})[match[2]] = layer
    pairs = []
    for path, side in sides.items():
        name = label(saved, path)
        if len(side) == 2 or any(join_name(path, f"{key}_layer") in rnns for key in side):
            halves = (side.get(key) or refused(f"{name}/{key}", "is missing.") for key in SIDES)
            pairs.append(pair(name, *halves))
    stacked = [part for parts in layers.values() if len(parts) > 1 for part in parts]
    return [*pairs, *rnns.values(), *stacked]


def _read_bare_cell(name: str, arrays: Mapping[str, Any], saved: Saved) -> list[Cell]:
    return [read_cell(name, arrays, saved)]
