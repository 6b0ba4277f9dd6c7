"""ONNX's activation attributes, both ways."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jax_rnn._base.types import Activation
from jax_rnn.convert._activations import BY_NAME, Parametric, keras2_hard_sigmoid

_PLAIN = {
    name: BY_NAME[name.lower()] for name in ("Sigmoid", "Tanh", "Relu", "Softsign", "Softplus")
}
_DEFAULT_CONSTANTS: dict[str, tuple[float | None, ...]] = {
    "Affine": (1.0, 0.0),
    "HardSigmoid": (0.2, 0.5),
    "ScaledTanh": (None, None),
    "LeakyRelu": (0.01,),
    "ThresholdedRelu": (1.0,),
    "Elu": (1.0,),
}


def _parametric(name: str, *constants: float) -> Parametric:
    """Rounds the constants as ONNX stores them, so that equal functions compare equal."""
    return Parametric(name, *np.array(constants, np.float32).tolist())


_NAMED: dict[Parametric, Activation] = {
    _parametric("HardSigmoid", 0.2, 0.5): keras2_hard_sigmoid,
    _parametric("HardSigmoid", 1 / 6, 0.5): jax.nn.hard_sigmoid,
    _parametric("Affine", 1, 0): BY_NAME["linear"],
    _parametric("Elu", 1): jax.nn.elu,
    _parametric("LeakyRelu", 0.01): jax.nn.leaky_relu,
}


def read_activations(node_name: str, attributes: Mapping[str, Any]) -> list[Activation]:
    """A node's functions. Only those that take an alpha or a beta use one up."""
    spellings = {name.lower(): name for name in (*_PLAIN, *_DEFAULT_CONSTANTS)}
    supplies = [iter(attributes.get(key, ())) for key in ("activation_alpha", "activation_beta")]
    functions = []
    for stored in attributes.get("activations", ()):
        name = spellings.get(stored.decode(errors="replace").lower())
        if name is None:
            raise ValueError(f"{node_name!r} has the activation {stored!r}, which ONNX lacks.")
        if name in _PLAIN:
            functions.append(_PLAIN[name])
            continue
        constants: list[Any] = list(map(next, supplies, _DEFAULT_CONSTANTS[name]))
        if None in constants:
            raise ValueError(f"{node_name!r} uses {name} without its activation_alpha and beta.")
        function = _parametric(name, *constants)
        functions.append(_NAMED.get(function, function))
    return functions


def write_activations(functions: Sequence[Activation]) -> dict[str, list[Any]]:
    """The attributes that stand for `functions`."""
    plain = {function: name for name, function in _PLAIN.items()}
    parametric: dict[Any, Parametric] = {function: form for form, function in _NAMED.items()}
    names, alphas, betas = [], [], []
    for function in functions:
        form = parametric.get(function, function)
        if isinstance(form, Parametric):
            names.append(form.name)
            alphas.append(form.alpha)
            betas += [] if form.beta is None else [form.beta]
        elif function in plain:
            names.append(plain[function])
        else:
            known = ", ".join(f.__name__ for f in (*plain, *parametric))
            raise ValueError(
                f"`spec` has {getattr(function, '__name__', function)} as its gate_fn or "
                f"activation_fn, which ONNX's recurrent nodes lack. They have {known}."
            )
    written: dict[str, list[Any]] = {
        "activations": names,
        "activation_alpha": alphas,
        "activation_beta": betas,
    }
    return {key: values for key, values in written.items() if values}
