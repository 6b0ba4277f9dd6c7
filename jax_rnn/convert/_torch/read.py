"""PyTorch's recurrent modules and cells, from their state dicts."""

import functools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jax_rnn._params import CellParams, StackParams
from jax_rnn._spec import Spec
from jax_rnn.convert._core.arrays import Scope, flatten
from jax_rnn.convert._core.choose import Contents, SourceRNN, convert, doubted, refused
from jax_rnn.convert._core.doubts import stored_states, unused_arrays
from jax_rnn.convert._core.files import as_tree
from jax_rnn.convert._core.stack import (
    NONLINEARITY,
    Cell,
    both_directions,
    count_gates,
    make_cell,
)
from jax_rnn.convert._core.types import FilePath, NamedArrays, Prefix, SpecOption, TorchModule
from jax_rnn.convert._torch import files
from jax_rnn.convert._torch.mixing import find_mixing_layers
from jax_rnn.convert._torch.modules import Settings, read_module

TORCH_NAMES = {
    "w_ih": "weight_ih",
    "w_hh": "weight_hh",
    "b_ih": "bias_ih",
    "b_hh": "bias_hh",
    "w_hr": "weight_hr",
}
_KEY = re.compile(
    r"(?P<scope>|.*?[._/])(?:parametrizations\.)?"
    r"(?P<stem>(?:weight|w|bias|b)_(?:ih|hh|hr))(?P<cell>_l\d+(?:_reverse)?)?"
    r"(?P<variant>_[guv]|_raw|_orig|_mask|\.original\d?)?"
)
# Beside a cell's usual weights, these show a cell of someone's own making.
_OTHER_EQUATIONS = r"(?:weight_|bias)\w*|(?:\w*norm|[lb]n)(?:_\w+|\d*)\.\w+"
_QUANTIZED = re.compile(r"(.*?)\.?(_all_weight_values\.|_packed_weight_ih)")


def from_torch(
    source: TorchModule | NamedArrays | FilePath,
    *,
    prefix: Prefix = None,
    strict: bool = True,
    **spec_options: SpecOption,
) -> tuple[Spec, StackParams]:
    """Converts `torch.nn.LSTM`, `GRU` and `RNN`, their cells, and three layers with matrix states.

    Those are Transformers' `Qwen3NextGatedDeltaNet` and `Mamba2Mixer`, and the `mLSTMLayer` of
    `xlstm.blocks`. Beside an LSTM, a GRU or an RNN, they count only if `prefix` names them.

    Weights keep their type. Weight norm and pruning are multiplied out. A module is read as in
    eval mode, and is not changed.

    Args:
        source: A module that is or holds the RNN; a state dict, under any prefix or nested in a
            training checkpoint; or the path of one, as `.pt` (none of whose code is run),
            `.safetensors`, the JSON index of their shards, or `.npz`.
        prefix: Chooses among several RNNs, as in `"encoder.lstm"`. A list of names stacks them.
        strict: Whether to refuse an RNN with further arrays, a learned initial state or a random
            parametrization. If False, that is a warning.
        **spec_options: What the source does not record. The state dict of an `nn.RNN` needs
            `nonlinearity`, and only a live module gives `dropout`. That of a Gated DeltaNet needs
            `num_key_heads`, and that of a Mamba-2 `num_groups`.

    Returns:
        `(spec, params)`, for `jax_rnn.rnn`.

    Raises:
        ValueError: If the source holds no RNN or several, is incomplete or damaged, or cannot be
            converted exactly.

    Warns:
        UserWarning: If the RNN has a `forward` or a hook of its own.

    Examples:
        >>> import numpy as np, jax_rnn
        >>> from jax_rnn import convert
        >>> state_dict = {
        ...     "lstm.weight_ih_l0": np.ones((16, 3), np.float32),
        ...     "lstm.weight_hh_l0": np.ones((16, 4), np.float32),
        ... }
        >>> spec, params = convert.from_torch(state_dict)
        >>> spec == jax_rnn.LSTMSpec(3, 4, bias=False)
        True
    """
    return convert(contents(source, spec_options), prefix, strict, spec_options)


def contents(source: Any, spec_options: Mapping[str, SpecOption]) -> Contents:
    """The RNNs in whatever `from_torch` takes."""
    settings: dict[str, Settings] = {}
    if hasattr(source, "named_modules"):
        source, settings = read_module(source)
    needed = "a torch.nn.Module, a state dict, or a .pt, .safetensors or .npz file"
    state = flatten(as_tree(source, {"torch": read_torch}, needed), ".")
    rnns = list(find_in_state(state, settings))
    layers = list(find_mixing_layers(state, settings, spec_options))
    for layer in layers:
        layer.by_name_only = bool(rnns)
    return Contents(rnns + layers, "keys such as 'weight_hh_l0' or 'weight_hh'")


def read_torch(path: Path) -> Any:
    """A checkpoint's tensors. It raises if the RNN can only be in one of the skipped objects."""
    content, skipped = files.load(path)
    if not skipped:
        return content
    state = flatten(content, ".")
    if any(find_in_state(state, {})) or any(find_mixing_layers(state, {}, {})):
        return content
    culprit = next(
        (name for name in skipped if name.startswith("torch.nn.modules.rnn")), skipped[0]
    )
    raise ValueError(
        f"{str(path)!r} has no RNN's state dict, and holds a pickled {culprit}, which "
        "`weights_only` refuses because loading it can run code. If you trust the file, pass "
        "torch.load(path, weights_only=False); or save model.state_dict()."
    )


def find_in_state(
    state: Mapping[str, Any], settings: Mapping[str, Settings]
) -> Iterator[SourceRNN]:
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
        other_equations = re.compile(f"{re.escape(scope)}({_OTHER_EQUATIONS})")
        for key, value in state.items():
            if (match := other_equations.fullmatch(key)) and not _KEY.fullmatch(key):
                arrays[match[1]] = value
        live = settings.get(name)
        read = functools.partial(_read_stack, name, Scope(scope, arrays), live or Settings())
        yield doubted(SourceRNN(name, read), functools.partial(_doubts, scope, state, live))
    yield from quantized.values()


def _doubts(scope: str, state: Mapping[str, Any], live: Settings | None) -> Iterator[str]:
    name = scope[:-1]
    yield from stored_states(name, state, ".")
    if live is not None:
        yield from live.doubts
    # Only a subclass has more in its own part of a state dict, and stock code reads none of it.
    if (live is None or live.doubts) and not scope.endswith("_"):
        inside = {k: v for k, v in state.items() if k.startswith(scope) and not _KEY.fullmatch(k)}
        yield from unused_arrays(name, inside)


def _read_stack(name: str, scope: Scope, settings: Settings) -> list[Cell]:
    if settings.custom:
        raise ValueError(
            f"{name!r} is a {settings.custom}, not one of torch.nn's recurrent modules. If it "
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


def _read_cell(name: str, scope: Scope, suffix: str, stems: set[str], settings: Settings) -> Cell:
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
    options = {"dropout": settings.options.get("dropout", 0.0)}
    if gates == 1:
        options["nonlinearity"] = settings.options.get("nonlinearity", NONLINEARITY)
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
