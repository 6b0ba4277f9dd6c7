"""Keras's activations, whose meaning depends on their module and on Keras's version."""

from collections.abc import Mapping
from typing import Any

import jax

from jax_rnn._base.types import Activation
from jax_rnn.convert import _activations
from jax_rnn.convert._core.stack import Unrecorded

_PACKAGES = ("keras", "tf_keras", "tensorflow", "jax", "torch")
# Keras's functions and layers that have no name here, and are certainly neither tanh nor relu.
_OTHERS = (
    *("leaky_relu", "celu", "glu", "softmax", "log_softmax", "log_sigmoid", "sparsemax", "gelu"),
    *("hard_sigmoid", "hard_silu", "hard_swish", "hard_tanh", "hard_shrink", "soft_shrink"),
    *("tanh_shrink", "sparse_plus", "sparse_sigmoid", "squareplus"),
    *("LeakyReLU", "PReLU", "ELU", "Softmax", "ThresholdedReLU"),
)


def _major(version: str | None) -> int | None:
    """3 for "3.1.0"."""
    first = (version or "").partition(".")[0]
    return int(first) if first.isdecimal() else None


def _identify(activation: Any) -> tuple[Any, str]:
    """The name and module of a live activation, its name, or its serialized form."""
    if isinstance(activation, Mapping):
        name_key = "config" if activation.get("class_name") == "function" else "class_name"
        return activation.get(name_key), activation.get("module") or ""
    if callable(activation):
        name = getattr(activation, "__name__", type(activation).__name__)
        return name, getattr(activation, "__module__", None) or ""
    return activation or "linear", "keras"


def function(activation: Any, version: str | None) -> Activation | Unrecorded:
    """The JAX function that an activation stands for."""
    name, module = _identify(activation)
    package, *inside = module.split(".")
    if package in _PACKAGES and isinstance(name, str):
        if name == "hard_sigmoid" and package.endswith("keras"):
            if package == "tf_keras" or "legacy" in inside or _major(version) == 2:
                return _activations.keras2_hard_sigmoid
            if _major(version) == 3:
                return jax.nn.hard_sigmoid
        if name == "gelu" and package != "jax":
            # keras.ops.gelu is approximate by default, and keras.activations.gelu is exact.
            return (
                jax.nn.gelu if package == "keras" and "ops" in inside else _activations.exact_gelu
            )
        if name in _activations.BY_NAME:
            return _activations.BY_NAME[name]
    return Unrecorded(f"The layer uses {name!r}, which is not known here. Pass a JAX function.")


def nonlinearity(cell_name: str, activation: Any, version: str | None) -> str | Unrecorded:
    """A SimpleRNN's activation, as `ElmanSpec` names it."""
    name, module = _identify(activation)
    known = function(activation, version)
    if not isinstance(known, Unrecorded):
        return _activations.as_nonlinearity(cell_name, known)
    if module.partition(".")[0] in _PACKAGES and name in _OTHERS:
        return _activations.as_nonlinearity(cell_name, name)
    return Unrecorded(
        f"The layer uses {name!r}, which is not known here. Give `nonlinearity` only if that is "
        "exactly one of the two that an ElmanSpec takes. Otherwise write the cell yourself and "
        "run it with jax_rnn.unroll."
    )


def unrecorded_gate_fn(version: str | None, *, by_class: bool) -> Unrecorded:
    """Asks for `gate_fn`, with the default of the Keras that wrote the weights."""
    new, old = 'gate_fn="sigmoid"', "gate_fn=jax_rnn.convert.keras2_hard_sigmoid"
    numbers = [int(part) for part in (version or "").split(".")[:2] if part.isdecimal()]
    if version == "2.2.4-tf":
        default = (
            f"The file is from Keras {version}, whose default is {new} under TensorFlow 2 and "
            f"{old} under TensorFlow 1."
        )
    elif numbers:
        usual = new if numbers >= [2, 3] else old
        default = f"The file is from Keras {version}, whose default is {usual}."
    elif by_class:
        default = f"The file's format is that of Keras 2.12 and later, whose default is {new}."
    else:
        default = f"The default is {new} since Keras 2.3 and TensorFlow 2, and {old} before."
    return Unrecorded(
        f"Pass the layer's recurrent_activation. {default} Also pass activation_fn if the layer's "
        "activation was not tanh, and reverse=True for go_backwards."
    )
