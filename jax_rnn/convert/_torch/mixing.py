"""The layers with a matrix state: Qwen3-Next's Gated DeltaNet, `Mamba2Mixer` and `mLSTMLayer`."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from jax_rnn._base.types import PyTree
from jax_rnn._cells.gated_delta_net import GatedDeltaNetParams, GatedDeltaNetSpec
from jax_rnn._cells.mamba2 import Mamba2Params, Mamba2Spec
from jax_rnn._cells.mlstm import MLSTMParams, MLSTMSpec
from jax_rnn._checks.scalars import as_size
from jax_rnn._spec import Spec
from jax_rnn.convert._core.arrays import Scope, concatenate
from jax_rnn.convert._core.choose import SourceRNN, refused
from jax_rnn.convert._core.stack import Cell, MixingLayer
from jax_rnn.convert._torch.modules import Settings

Options: TypeAlias = Mapping[str, Any]
_Read: TypeAlias = tuple[type[Spec], PyTree, Options]

# A layer of one of these families has an array of one of these names.
_MARKS = ("A_log", "mlstm_cell.igate.weight", "igate_preact.weight", "ifgate_preact.weight")
_KNOWN = "Transformers' Qwen3NextGatedDeltaNet or Mamba2Mixer, or xlstm.blocks.mlstm's mLSTMLayer"


def find_mixing_layers(
    state: Mapping[str, Any], settings: Mapping[str, Settings], spec_options: Options
) -> Iterator[SourceRNN]:
    """The layers among arrays that have PyTorch's names."""
    marked = (key.removesuffix(m) for key in state for m in _MARKS if f".{key}".endswith(f".{m}"))
    for prefix in dict.fromkeys(marked):
        arrays = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
        name, read = prefix[:-1], next((r for key, r in _READERS.items() if key in arrays), None)
        if read is None:
            yield refused(name, f"has {sorted(arrays)[:12]}, so it is not {_KNOWN}.")
        else:
            layer = _Layer(Scope(prefix, arrays), settings.get(name, Settings()), spec_options)
            yield SourceRNN(name, functools.partial(layer.read_with, read))


@dataclasses.dataclass
class _Layer:
    """A layer's arrays, with a record of which have been read."""

    scope: Scope
    settings: Settings
    spec_options: Options
    used: set[str] = dataclasses.field(default_factory=set)

    @property
    def name(self) -> str:
        return self.scope.prefix[:-1] or "source"

    def read_with(self, read: Callable[["_Layer"], _Read]) -> list[Cell]:
        if self.settings.custom:
            raise ValueError(
                f"{self.name!r} is a {self.settings.custom}, not {_KNOWN}. If it has the same "
                "equations, pass its state_dict()."
            )
        if self.settings.refusal:
            raise ValueError(f"{self.name!r} {self.settings.refusal}.")
        kind, params, options = read(self)
        self.scope.allow_only(*self.used)
        options = {**options, **self.settings.options}
        layer = MixingLayer(name=self.name, gates=0, options=options, params=params, kind=kind)
        return [layer.doubted(self.settings.doubts)]

    def get(self, key: str, *shape: int | None) -> Any:
        """An array of this shape, in which None is any size."""
        self.used.add(key)
        array = self.scope.get(key, len(shape))
        needed = tuple(size or actual for size, actual in zip(shape, array.shape, strict=True))
        if array.shape != needed:
            raise ValueError(
                f"{self.scope.prefix + key!r} has shape {array.shape}, but the layer's other "
                f"arrays need {needed}."
            )
        return array

    def biases(self, **sizes: int) -> list[Any]:
        """The biases of these submodules, which all have one or all lack it."""
        present = any(f"{name}.bias" in self.scope for name in sizes)
        return [self.get(f"{name}.bias", size) if present else None for name, size in sizes.items()]

    def share(self, features: int, heads: int, count: str, size: str) -> dict[str, int]:
        """How the keys' features are cut into heads, which the arrays' shapes do not show."""
        known = {**self.spec_options, **self.settings.options}
        if known.get(count) is not None:
            parts = as_size(count, known[count])
        elif known.get(size) is not None:
            parts = features // as_size(size, known[size])
        elif heads == 1:
            parts = 1
        else:
            raise ValueError(
                f"The source does not say what `{count}` is for {self.name!r}, and it changes the "
                f"result. Pass it, or `{size}`, as the model's config has it."
            )
        if min(features, parts) < 1 or features % parts or heads % parts:
            raise ValueError(
                f"`{count}` and `{size}` must multiply to the {features} features of the keys of "
                f"{self.name!r}, and `{count}` must divide its {heads} heads."
            )
        return {count: parts, size: features // parts}


def _ungrouped(matrix: Any, groups: int, *sizes: int) -> list[Any]:
    """Parts a matrix whose rows hold, for each group in turn, runs of these sizes."""
    by_group, parts, start = matrix.reshape(groups, sum(sizes), -1), [], 0
    for size in sizes:
        parts.append(by_group[:, start : start + size].reshape(groups * size, -1))
        start += size
    return parts


def _read_gated_delta_net(layer: _Layer) -> _Read:
    a_log, norm = layer.get("A_log", None), layer.get("norm.weight", None)
    conv = layer.get("conv1d.weight", None, 1, None)
    heads, values = len(a_log), len(a_log) * len(norm)
    keys = (len(conv) - values) // 2
    shared = layer.share(keys, heads, "num_key_heads", "key_size")
    groups, key_size = shared.values()
    conv = layer.get("conv1d.weight", 2 * keys + values, 1, None)
    qkvz = layer.get("in_proj_qkvz.weight", 2 * keys + 2 * values, None)
    *qkv, w_gate = _ungrouped(qkvz, groups, key_size, key_size, values // groups, values // groups)
    ba = layer.get("in_proj_ba.weight", 2 * heads, qkvz.shape[1])
    w_beta, w_dt = _ungrouped(ba, groups, heads // groups, heads // groups)
    params = GatedDeltaNetParams(
        w_qkv=concatenate(qkv),
        w_gate=w_gate,
        w_beta=w_beta,
        w_dt=w_dt,
        conv=conv[:, 0].T,
        dt_bias=layer.get("dt_bias", heads),
        a_log=a_log,
        norm=norm,
        w_out=layer.get("out_proj.weight", None, values),
    )
    sizes = {"num_heads": heads, "value_size": len(norm), "conv_size": conv.shape[2], **shared}
    return GatedDeltaNetSpec, params, {**sizes, "negative_eigenvalues": False}


def _read_mamba2(layer: _Layer) -> _Read:
    a_log, norm = layer.get("A_log", None), layer.get("norm.weight", None)
    conv = layer.get("conv1d.weight", None, 1, None)
    heads, head_size = len(a_log), max(1, len(norm) // len(a_log))
    inner = heads * head_size
    keys = (len(conv) - inner) // 2
    shared = layer.share(keys, heads, "num_groups", "state_size")
    w_in = layer.get("in_proj.weight", 2 * inner + 2 * keys + heads, None)
    w_out = layer.get("out_proj.weight", None, inner)
    b_in, b_out = layer.biases(in_proj=len(w_in), out_proj=len(w_out))
    params = Mamba2Params(
        w_in=w_in,
        conv=layer.get("conv1d.weight", inner + 2 * keys, 1, None)[:, 0].T,
        dt_bias=layer.get("dt_bias", heads),
        a_log=a_log,
        d=layer.get("D", heads),
        norm=layer.get("norm.weight", inner),
        w_out=w_out,
        b_conv=layer.biases(conv1d=len(conv))[0],
        b_in=b_in,
        b_out=b_out,
    )
    sizes = {"num_heads": heads, "head_size": head_size, "conv_size": conv.shape[2], **shared}
    biases = {"bias": b_in is not None, "conv_bias": params.b_conv is not None}
    return Mamba2Spec, params, sizes | biases


def _read_mlstm(layer: _Layer) -> _Read:
    heads = len(layer.get("mlstm_cell.igate.bias", None))
    head_size = max(1, len(layer.get("learnable_skip", None)) // heads)
    inner, block = heads * head_size, layer.get("q_proj.weight", None, None, None).shape[2]
    w_out = layer.get("proj_down.weight", None, inner)
    b_in, b_out, *b_qkv = layer.biases(
        proj_up=2 * inner, proj_down=len(w_out), q_proj=inner, k_proj=inner, v_proj=inner
    )
    blocks = (layer.get(f"{n}_proj.weight", max(1, inner // block), block, block) for n in "qkv")
    gates = ("mlstm_cell.igate", "mlstm_cell.fgate")
    params = MLSTMParams(
        w_in=layer.get("proj_up.weight", 2 * inner, None),
        conv=layer.get("conv1d.conv.weight", inner, 1, None)[:, 0].T,
        b_conv=layer.get("conv1d.conv.bias", inner),
        w_qkv=concatenate([each[None] for each in blocks]),
        w_gates=concatenate([layer.get(f"{gate}.weight", heads, 3 * inner) for gate in gates]),
        b_gates=concatenate([layer.get(f"{gate}.bias", heads) for gate in gates]),
        norm=layer.get("mlstm_cell.outnorm.weight", inner),
        skip=layer.get("learnable_skip", inner),
        w_out=w_out,
        b_in=b_in,
        b_qkv=None if b_in is None else concatenate([each[None] for each in b_qkv]),
        b_out=b_out,
    )
    sizes = {"num_heads": heads, "head_size": head_size, "block_size": block}
    return MLSTMSpec, params, {**sizes, "conv_size": len(params.conv), "bias": b_in is not None}


_READERS = {
    "in_proj_qkvz.weight": _read_gated_delta_net,
    "in_proj.weight": _read_mamba2,
    "mlstm_cell.igate.weight": _read_mlstm,
}
