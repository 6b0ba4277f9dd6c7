"""Live PyTorch modules: their weights, and what only their attributes and classes show."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from jax_rnn._base.optional import require
from jax_rnn.convert._core.doubts import COMPARE, Difference, inherits, own_code

_CLASSES = ("LSTM", "GRU", "RNN", "RNNBase", "LSTMCell", "GRUCell", "RNNCell")
_IN_A_CALL = ("forward", "__call__", "_call_impl", "permute_hidden", "_update_flat_weights")
# Their hooks only compute a weight, from arrays that the state dict's reader knows.
_WEIGHT_HOOKS = ("WeightNorm", "SpectralNorm", "BasePruningMethod")


@dataclasses.dataclass
class Settings:
    """What a live module records beyond its state dict."""

    custom: str | None = None  # Its class, if that is none of torch.nn's recurrent ones.
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    doubts: list[str] = dataclasses.field(default_factory=list)
    refusal: str | None = None  # What it does that no spec can.


def read_module(root: Any) -> tuple[dict[str, Any], dict[str, Settings]]:
    """A module's state dict for evaluation, and its submodules' settings. It is left as it is."""
    state, settings = dict(root.state_dict()), {}
    for name, module in root.named_modules(remove_duplicate=False):
        if mixing := _mixing_settings(name, module):
            settings[name] = mixing
            continue
        scripted = getattr(module, "original_name", None)  # What TorchScript compiled.
        if scripted not in _CLASSES and not any(inherits(module, c, "torch.nn") for c in _CLASSES):
            settings[name] = Settings(custom=scripted or type(module).__name__)
            continue
        settings[name] = Settings(None, _options(module), list(_doubts(name, module, scripted)))
        scope = f"{name}." if name else ""
        for weight, steps in getattr(module, "parametrizations", {}).items():
            stored = f"{scope}parametrizations.{weight}."
            state = {key: value for key, value in state.items() if not key.startswith(stored)}
            state[scope + weight], random = _in_evaluation(steps)
            if random:
                settings[name].doubts.append(
                    Difference(
                        f"{scope + weight!r} has a parametrization that is random even in eval "
                        "mode, and the result holds one draw of it."
                    )
                )
    return state, settings


def _mixing_settings(name: str, module: Any) -> Settings | None:
    """Those of a layer with a matrix state, or None for any other module."""
    if inherits(module, "Qwen3NextGatedDeltaNet", "transformers"):
        options = {"num_key_heads": module.num_k_heads, "norm_epsilon": module.layer_norm_epsilon}
        refusal = _other_activation(module)
    elif inherits(module, "Mamba2Mixer", "transformers.models.mamba2"):
        options = {"num_groups": module.n_groups, "norm_epsilon": module.layer_norm_epsilon}
        refusal = _other_activation(module) or _other_mamba2(module)
    elif inherits(module, "mLSTMLayer", "xlstm.blocks"):
        options, refusal = {"norm_epsilon": module.mlstm_cell.outnorm.eps}, None
    else:
        return None
    doubts = list(own_code(name, module, ["forward"], "transformers", "xlstm"))
    for inner_name, inner in module.named_modules(prefix=name):
        doubts += _hooks(inner_name, inner)
    return Settings(None, options, doubts, refusal)


def _other_activation(module: Any) -> str | None:
    if module.activation in ("silu", "swish"):
        return None
    return f"has hidden_act={module.activation!r}, but the spec's convolution is followed by SiLU"


def _other_mamba2(module: Any) -> str | None:
    least, most = module.time_step_limit
    if least > 0 or most < math.inf:
        return f"has time_step_limit={(least, most)}, but a Mamba2Spec does not clip its time steps"
    if module.n_groups > 1 and not hasattr(module.norm, "group_size"):
        return (
            f"has n_groups={module.n_groups} and one norm over all of them, but a Mamba2Spec "
            "normalizes each group. Load the model in a newer Transformers, which does too"
        )
    return None


def _options(module: Any) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if isinstance(dropout := getattr(module, "dropout", None), float):
        options["dropout"] = dropout
    mode = getattr(module, "mode", None)
    nonlinearity = mode.removeprefix("RNN_").lower() if isinstance(mode, str) else None
    for candidate in (getattr(module, "nonlinearity", None), nonlinearity):
        if candidate in ("tanh", "relu"):
            options["nonlinearity"] = candidate
    return options


def _doubts(name: str, module: Any, scripted: str | None) -> Iterator[str]:
    if scripted is None:
        yield from own_code(name, module, _IN_A_CALL, "torch.nn")
    elif not module._c.qualified_name.startswith("__torch__.torch.nn."):
        yield (
            f"{name or 'source'!r} was compiled from a class that only shares the name {scripted} "
            f"with torch.nn's, and the result has the stock equations. {COMPARE}"
        )
    yield from _hooks(name, module)


def _hooks(name: str, module: Any) -> Iterator[str]:
    for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
        if not any(inherits(hook, known, "torch.nn") for known in _WEIGHT_HOOKS):
            yield (
                f"{name or 'source'!r} has the forward hook "
                f"{getattr(hook, '__name__', type(hook).__name__)}, which may change what it "
                f"computes and is not converted. {COMPARE}"
            )


def _in_evaluation(parametrizations: Any) -> tuple[Any, bool]:
    """The weight that they compute in eval mode, and whether they drew random numbers."""
    torch = require("torch", "torch")
    modes = {module: module.training for module in parametrizations.modules()}
    buffers = {name: buffer.clone() for name, buffer in parametrizations.named_buffers()}
    try:
        parametrizations.eval()
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            before = torch.get_rng_state()
            weight = torch.func.functional_call(parametrizations, buffers, ())
            return weight, not torch.equal(before, torch.get_rng_state())
    finally:
        for module, training in modes.items():
            module.training = training
