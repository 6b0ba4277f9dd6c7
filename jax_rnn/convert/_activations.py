"""Other frameworks' activation functions, as values that compare equal between calls.

Converted specs hold them, so stored pickles name this module and what it defines. Neither may move.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jax_rnn._base.types import Activation
from jax_rnn._checks.arrays import as_float_array

_TANH = (jnp.tanh, jax.lax.tanh)


def keras2_hard_sigmoid(x: jax.Array) -> jax.Array:
    """`clip(0.2 * x + 0.5, 0, 1)`: `hard_sigmoid` in Keras 2, and ONNX's default `HardSigmoid`.

    In Keras 3 and PyTorch the same name has slope 1/6, which is `jax.nn.hard_sigmoid`.
    """
    return jnp.clip(0.2 * as_float_array("x", x) + 0.5, 0, 1)


def linear(x: jax.Array) -> jax.Array:
    return x


def exact_gelu(x: jax.Array) -> jax.Array:
    return jax.nn.gelu(x, approximate=False)


# The names that mean one thing in every framework.
BY_NAME: dict[str, Activation] = {
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "linear": linear,
    "softsign": jax.nn.soft_sign,
    "softplus": jax.nn.softplus,
    "elu": jax.nn.elu,
    "selu": jax.nn.selu,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "mish": jax.nn.mish,
    "exponential": jnp.exp,
}


@dataclasses.dataclass(frozen=True)
class Parametric:
    """One of ONNX's activations that take constants."""

    name: str
    alpha: float
    beta: float | None = None

    def __call__(self, x: jax.Array) -> jax.Array:
        alpha, beta = self.alpha, self.beta or 0.0
        match self.name:
            case "Affine":
                return alpha * x + beta
            case "HardSigmoid":
                return jnp.clip(alpha * x + beta, 0, 1)
            case "ScaledTanh":
                return alpha * jnp.tanh(beta * x)
            case "LeakyRelu":
                return jax.nn.leaky_relu(x, alpha)
            case "ThresholdedRelu":
                return jnp.where(x > alpha, x, 0)
            case _:
                return jax.nn.elu(x, alpha)


def as_option(option: str, function: Any) -> Any:
    """A function or its name as `gate_fn` or `activation_fn`: None if the kernels have it."""
    if isinstance(function, str):
        if function not in BY_NAME:
            raise ValueError(
                f"`{option}` must be a JAX function or one of {list(BY_NAME)}, but got "
                f"{function!r}. For a hard sigmoid, pass jax_rnn.convert.keras2_hard_sigmoid "
                "(Keras 2, slope 0.2) or jax.nn.hard_sigmoid (Keras 3, slope 1/6)."
            )
        function = BY_NAME[function]
    defaults = (jax.nn.sigmoid, jax.lax.logistic) if option == "gate_fn" else _TANH
    return None if function in defaults else function


def as_nonlinearity(cell_name: str, function: Any) -> str:
    """An Elman cell's function by the name that `ElmanSpec` gives it."""
    if function in _TANH:
        return "tanh"
    if function is jax.nn.relu:
        return "relu"
    raise ValueError(
        f"{cell_name!r} has the activation {getattr(function, '__name__', function)}, but an "
        "ElmanSpec takes only tanh or relu. Write the cell yourself and run it with jax_rnn.unroll."
    )
