"""Keras cells, from their weights and, where there is one, their configuration."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import jax

from jax_rnn._params import CellParams
from jax_rnn.convert import _activations
from jax_rnn.convert._arrays import join_name, scope_at
from jax_rnn.convert._choose import Found, joined, natural_order, pair, refused
from jax_rnn.convert._keras_files import WEIGHT_NAMES, Entry, Saved, label
from jax_rnn.convert._stack import NONLINEARITY, Cell, Unrecorded, count_gates, make_cell

GATES = {"LSTM": 4, "GRU": 3, "SimpleRNN": 1, "LSTMCell": 4, "GRUCell": 3, "SimpleRNNCell": 1}
SIDES = ("forward", "backward")
_GATE_FN = Unrecorded(
    'Pass the layer\'s recurrent_activation: gate_fn="sigmoid" (the default since Keras 2.3 and '
    "TensorFlow 2), jax_rnn.convert.keras2_hard_sigmoid (the default before) or "
    "jax.nn.hard_sigmoid (Keras 3's). Also pass activation_fn if the layer's activation was not "
    "tanh, and reverse=True for go_backwards."
)
_RESET_AFTER = Unrecorded("Pass reset_after=True (the default since TensorFlow 2) or False.")
_HARD_SIGMOIDS = {2: _activations.keras2_hard_sigmoid, 3: jax.nn.hard_sigmoid}


def read_cell(
    name: str, arrays: Mapping[str, Any], entry: Entry | None = None, version: int | None = None
) -> Cell:
    """Converts a cell. Without `entry`, what its weights do not show is left to the caller."""
    config = {} if entry is None else entry["config"]
    scope = scope_at(name, arrays)
    scope.allow_only(*WEIGHT_NAMES)
    w_ih, w_hh = scope.get("kernel", 2).T, scope.get("recurrent_kernel", 2).T
    bias = scope.get("bias", None) if config.get("use_bias", "bias" in scope) else None
    gates = count_gates(name, w_hh) if entry is None else GATES[entry["class_name"]]
    biases = [bias]
    options: dict[str, Any] = {}
    if gates == 3:
        # Two rows of biases go with reset_after. A configuration without it predates the option.
        shown = _RESET_AFTER if bias is None else bias.ndim == 2
        options["reset_after"] = shown if entry is None else config.get("reset_after", False)
        if bias is not None and options["reset_after"]:
            if bias.shape[:-1] != (2,):
                raise ValueError(f"{name!r} has reset_after, but a bias of shape {bias.shape}.")
            biases = list(bias)
    if entry is None:
        options.update({"nonlinearity": NONLINEARITY} if gates == 1 else {"gate_fn": _GATE_FN})
    elif gates == 1:
        function = _function(config["activation"], version)
        options["nonlinearity"] = (
            NONLINEARITY
            if isinstance(function, Unrecorded)
            else _activations.as_nonlinearity(name, function)
        )
    else:
        options["gate_fn"] = _function(config["recurrent_activation"], version)
        options["activation_fn"] = _function(config["activation"], version)
    order = (1, 0, 2) if gates == 3 else None
    return make_cell(name, gates, CellParams(w_ih, w_hh, *biases), order, **options)


def _function(activation: Any, version: int | None) -> Any:
    """The JAX function for a live activation, its name, or its serialized form."""
    name, module = activation or "linear", "keras"
    if isinstance(activation, Mapping):
        is_function = activation.get("class_name") == "function"
        name = activation.get("config" if is_function else "class_name")
        module = activation.get("module") or ""
    elif callable(activation):
        name = getattr(activation, "__name__", type(activation).__name__)
        module = getattr(activation, "__module__", "")
    package = str(module).partition(".")[0]
    if package in ("keras", "tf_keras", "tensorflow", "jax", "torch"):
        if name == "hard_sigmoid" and package.endswith("keras"):
            name = _HARD_SIGMOIDS.get(2 if package == "tf_keras" else version or 0, name)
        if name == "gelu" and package != "jax":
            return _activations.exact_gelu
        if callable(name) or name in _activations.BY_NAME:
            return _activations.BY_NAME.get(name, name)
    return Unrecorded(f"The layer uses {name!r}, which is not known here. Pass a JAX function.")


def find_in_weights(saved: Saved, cells: Mapping[str, Any]) -> list[Found]:
    """The RNNs that no configuration describes, as far as their weights' paths show them."""
    layers: dict[str, list[Found]] = {}
    # Numbered paths give the order. An older HDF5 file lists its cells in order already.
    for path in sorted(
        cells, key=lambda path: natural_order(path) if "cell/cells/" in path else []
    ):
        if any(getattr(array, "ndim", 0) > 2 for array in cells[path].values()):
            continue  # A ConvLSTM.
        name = label(saved, path)
        read = functools.partial(_read_bare_cell, name, cells[path])
        # A layer's cells are the one under it, or those of its StackedRNNCells.
        inner = r"(?<=.)/(cell(/cells/\w+)?|(stacked_rnn_cells\w*/)?\w+_cell(_\d+)?)$"
        layers.setdefault(re.sub(inner, "", path), []).append(Found(name, read))
    found = {path: joined(label(saved, path), parts) for path, parts in layers.items()}
    sides: dict[str, dict[str, Found]] = {}
    for path, layer in found.items():
        if match := re.fullmatch(r"(?:(.*)/)?(forward|backward)_[^/]+", path):
            sides.setdefault(match[1] or "", {})[match[2]] = layer
    pairs = []
    for path, side in sides.items():
        name = label(saved, path)
        if len(side) == 2 or any(join_name(path, f"{key}_layer") in found for key in side):
            halves = (side.get(key) or refused(f"{name}/{key}", "is missing.") for key in SIDES)
            pairs.append(pair(name, *halves))
    stacked = [part for parts in layers.values() if len(parts) > 1 for part in parts]
    return [*pairs, *found.values(), *stacked]


def _read_bare_cell(name: str, arrays: Mapping[str, Any]) -> list[Cell]:
    return [read_cell(name, arrays)]
