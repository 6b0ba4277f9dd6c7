"""PyTorch's recurrent modules and cells, from their state dicts."""

import argparse
import functools
import pickle
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jax_rnn._optional import require
from jax_rnn._params import CellParams, Params
from jax_rnn._spec import Spec
from jax_rnn.convert import _files
from jax_rnn.convert._arrays import Scope, flatten
from jax_rnn.convert._choose import Found, Prefix, convert, refused
from jax_rnn.convert._stack import NONLINEARITY, Cell, both_directions, count_gates, make_cell

TORCH_NAMES = {
    "w_ih": "weight_ih",
    "w_hh": "weight_hh",
    "b_ih": "bias_ih",
    "b_hh": "bias_hh",
    "w_hr": "weight_hr",
}
_CLASSES = ("LSTM", "GRU", "RNN", "RNNBase", "LSTMCell", "GRUCell", "RNNCell")
_KEY = re.compile(
    r"(?P<scope>|.*?[._/])(?:parametrizations\.)?"
    r"(?P<stem>(?:weight|w|bias|b)_(?:ih|hh|hr))(?P<cell>_l\d+(?:_reverse)?)?"
    r"(?P<variant>_[guv]|_raw|_orig|_mask|\.original\d?)?"
)
# Beside a cell's usual weights, these show a cell of someone's own making.
_OTHER_EQUATIONS = r"(?:weight_|bias)\w*|(?:\w*norm|[lb]n)(?:_\w+|\d*)\.\w+"
_QUANTIZED = re.compile(r"(.*?)\.?(_all_weight_values\.|_packed_weight_ih)")


def from_torch(source: Any, *, prefix: Prefix = None, **spec_options: Any) -> tuple[Spec, Params]:
    """Converts `torch.nn.LSTM`, `GRU` and `RNN`, and their cells.

    Weights keep their type. Weight norm and pruning are multiplied out.

    Args:
        source: A module that is or holds the RNN; a state dict, under any prefix or nested in a
            training checkpoint; or the path of one, as `.pt` (loaded with `weights_only`),
            `.safetensors` or `.npz`.
        prefix: Chooses among several RNNs, as in `"encoder.lstm"`. A list of names stacks them.
        **spec_options: What the source does not record. The state dict of an `nn.RNN` needs
            `nonlinearity`, and only a live module gives `dropout`.

    Returns:
        `(spec, params)`, for `jax_rnn.rnn`.

    Raises:
        ValueError: If the source holds no RNN or several, is incomplete or damaged, or cannot be
            converted exactly.
    """
    settings: dict[str, dict[str, Any]] = {}
    if hasattr(source, "named_modules"):
        source, settings = _read_module(source)
    needed = "a torch.nn.Module, a state dict, or a .pt, .safetensors or .npz file"
    state = flatten(_files.as_tree(source, {"torch": _load}, needed), ".")
    sought = "keys such as 'weight_hh_l0' or 'weight_hh'"
    return convert(list(find_in_state(state, settings)), prefix, spec_options, sought=sought)


def _load(path: Path) -> Any:
    torch = require("torch", "torch")
    # Plain data that training checkpoints hold beside the weights, and that runs no code.
    makers: list[Any] = [value.__reduce__()[0] for value in (np.empty(0), np.float64())]
    harmless = [argparse.Namespace, np.ndarray, np.dtype, *makers]
    harmless += {type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"}
    harmless += [(maker, f"numpy.core.multiarray.{maker.__name__}") for maker in makers]  # NumPy 1.
    allowed = torch.serialization.get_safe_globals()
    with (
        _files.reading(path),
        torch.serialization.safe_globals([entry for entry in harmless if entry not in allowed]),
        path.open("rb") as file,  # Given a path, torch.load goes by its ending.
    ):
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            culprit = re.search(r"GLOBAL (\w+(\.\w+)+)", str(error))
            if culprit is None:
                raise
    raise ValueError(
        f"{str(path)!r} holds a pickled {culprit[1]}, which `weights_only` refuses because loading "
        "it can run code. If you trust the file, pass torch.load(path, weights_only=False); or "
        "save model.state_dict()."
    )


def _read_module(root: Any) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """A module's state dict, and the options that only its attributes record."""
    state = dict(root.state_dict())
    settings: dict[str, dict[str, Any]] = {}
    for name, module in root.named_modules(remove_duplicate=False):
        scope = f"{name}." if name else ""
        for weight in getattr(module, "parametrizations", ()):
            stored = f"{scope}parametrizations.{weight}."
            state = {key: value for key, value in state.items() if not key.startswith(stored)}
            state[scope + weight] = getattr(module, weight)
        classes = [base.__name__ for base in type(module).__mro__ if _is_torchs(base)]
        classes.append(getattr(module, "original_name", ""))  # What TorchScript compiled.
        settings[name] = {"custom": None if set(classes) & set(_CLASSES) else type(module).__name__}
        if isinstance(dropout := getattr(module, "dropout", None), float) and dropout:
            settings[name]["dropout"] = dropout
        mode = getattr(module, "mode", None)
        nonlinearity = mode.removeprefix("RNN_").lower() if isinstance(mode, str) else None
        for candidate in (getattr(module, "nonlinearity", None), nonlinearity):
            if candidate in ("tanh", "relu"):
                settings[name]["nonlinearity"] = candidate
    return state, settings


def _is_torchs(module_type: type) -> bool:
    return module_type.__module__.startswith("torch.nn.")


def find_in_state(
    state: Mapping[str, Any], settings: Mapping[str, Mapping[str, Any]]
) -> Iterator[Found]:
    """The RNNs among arrays that have PyTorch's names."""
    scopes: dict[str, dict[str, Any]] = {}
    quantized = {}
    for key, value in state.items():
        if match := _QUANTIZED.match(key):
            quantized[match[1]] = refused(match[1], "is quantized. Convert the float model.")
        elif match := _KEY.fullmatch(key):
            stem = TORCH_NAMES.get(match["stem"], match["stem"])
            scope, cell, variant = match["scope"], match["cell"] or "", match["variant"] or ""
            if variant == "_raw" and f"{scope}module.weight_ih{cell}" in state:
                scope += "module."  # fastai's weight dropout keeps it on the wrapper.
            scopes.setdefault(scope, {})[stem + cell + variant] = value
    for scope, arrays in scopes.items():
        name = scope[:-1]
        own = re.compile(f"{re.escape(scope)}({_OTHER_EQUATIONS})")
        for key, value in state.items():
            if (match := own.fullmatch(key)) and not _KEY.fullmatch(key):
                arrays[match[1]] = value
        read = functools.partial(_read_stack, name, Scope(scope, arrays), settings.get(name, {}))
        yield Found(name, read)
    yield from quantized.values()


def _read_stack(name: str, scope: Scope, settings: Mapping[str, Any]) -> list[Cell]:
    if settings.get("custom"):
        raise ValueError(
            f"{name!r} is a {settings['custom']}, not one of torch.nn's recurrent modules. If it "
            "has the same equations, pass its state_dict()."
        )
    matches = [match for key in scope.arrays if (match := _KEY.fullmatch(key))]
    scope.allow_only(*(match[0] for match in matches))
    stems = {"weight_ih", "weight_hh", *(match["stem"] for match in matches)}
    if stems & {"bias_ih", "bias_hh"}:
        stems |= {"bias_ih", "bias_hh"}
    suffixes = {match["cell"] or "" for match in matches}
    if suffixes == {""}:
        return [_read_cell(name, scope, "", stems, settings)]
    scope.allow_only(*(match[0] for match in matches if match["cell"]))
    cells = []
    paired = any(suffix.endswith("_reverse") for suffix in suffixes)
    for layer in range(1 + max(int(suffix[2:].removesuffix("_reverse")) for suffix in suffixes)):
        layer_cells = [
            _read_cell(name, scope, f"_l{layer}{direction}", stems, settings)
            for direction in ("", "_reverse")[: 1 + paired]
        ]
        cells += both_directions(*layer_cells) if paired else layer_cells
    return cells


def _read_cell(
    name: str, scope: Scope, suffix: str, stems: set[str], settings: Mapping[str, Any]
) -> Cell:
    params = CellParams(
        **{
            field: _weight(scope, stem + suffix, 1 if stem.startswith("bias") else 2)
            for field, stem in TORCH_NAMES.items()
            if stem in stems
        }
    )
    rows, width = params.w_hh.shape
    if params.w_hr is None and rows % 4 == 0 and rows > 4 * width:
        scope.get(f"weight_hr{suffix}", 2)  # Only a projection makes an LSTM's state so narrow.
    gates = count_gates(name, params.w_hh) if params.w_hr is None else 4
    options = {"dropout": settings.get("dropout", 0.0)}
    if gates == 1:
        options["nonlinearity"] = settings.get("nonlinearity", NONLINEARITY)
    if gates == 3:
        options["reset_after"] = True
    return make_cell(name, gates, params, **options)


def _weight(scope: Scope, key: str, ndim: int) -> Any:
    """A weight as the module uses it in evaluation, however it is stored."""
    if f"{key}_raw" in scope:  # Weight dropout; any plain copy is a stale, dropped one.
        return scope.get(f"{key}_raw", ndim)
    if f"{key}_u" in scope or f"{key}.original" in scope:
        raise ValueError(
            f"{scope.prefix + key!r} is stored through spectral norm or another parametrization "
            "that a state dict does not describe. Remove it from the module first, or pass a live "
            "module that uses torch.nn.utils.parametrize."
        )
    if f"{key}_orig" in scope or f"{key}_mask" in scope:
        return scope.get(f"{key}_orig", ndim) * scope.get(f"{key}_mask", ndim)
    for gain, direction in (("_g", "_v"), (".original0", ".original1")):
        if key + gain in scope or key + direction in scope:
            return _weight_norm(scope, key + gain, scope.get(key + direction, ndim))
    return scope.get(key, ndim)


def _weight_norm(scope: Scope, gain_key: str, direction: Any) -> Any:
    gain = scope.get(gain_key, None)
    shape = gain.shape or (1,) * direction.ndim
    if len(shape) != direction.ndim or any(
        size not in (1, full) for size, full in zip(shape, direction.shape, strict=True)
    ):
        raise ValueError(
            f"{scope.prefix + gain_key!r} has shape {gain.shape}, which is not that of a weight "
            f"norm's gain for a weight of shape {direction.shape}."
        )
    wide = direction.astype(np.float64)
    axes = tuple(axis for axis, size in enumerate(shape) if size == 1)
    norm = np.sqrt(np.square(wide).sum(axes, keepdims=True))
    return (wide * gain.astype(np.float64) / norm).astype(direction.dtype)
