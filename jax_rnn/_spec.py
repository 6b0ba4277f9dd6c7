"""What a network is: frozen, hashable descriptions that hold no arrays."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal, TypeAlias

import jax
import numpy as np

Activation: TypeAlias = Callable[[jax.Array], jax.Array]


def _concrete_scalar(name: str, value: Any) -> Any:
    """Returns a rank-0 value as a Python scalar."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        if np.ndim(value) != 0:
            raise ValueError(f"`{name}` must be rank 0, but has shape {np.shape(value)}.")
        raise TypeError(
            f"`{name}` is a tracer, but must be known while tracing. Pass a Python value, and mark "
            "it static under `jax.jit`."
        )
    if isinstance(value, list | tuple) or np.ndim(value) != 0:
        shape = np.shape(np.asarray(value, dtype=object))
        raise ValueError(f"`{name}` must be rank 0, but has shape {shape}. Pass a single value.")
    return value.item() if hasattr(value, "item") else value


def as_size(name: str, value: Any, *, least: int = 1) -> Any:
    """Returns an int from `least` up, or a symbolic size from `jax.export` as it is."""
    if jax.export.is_symbolic_dim(value):
        return value
    value = _concrete_scalar(name, value)
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"`{name}` must be an int, but got {value!r}.")
    if value < least:
        raise ValueError(f"`{name}` must be at least {least}, but got {value}.")
    return value


def as_flag(name: str, value: Any) -> bool:
    """Returns a Python bool."""
    value = _concrete_scalar(name, value)
    if not isinstance(value, int) or value not in (0, 1):
        raise TypeError(f"`{name}` must be True or False, but got {value!r}.")
    return bool(value)


def as_number(name: str, value: Any) -> float:
    """Returns a finite Python float."""
    value = _concrete_scalar(name, value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"`{name}` must be a number, but got {value!r}.")
    if not math.isfinite(value):
        raise ValueError(f"`{name}` must be finite, but got {value}.")
    return float(value)


def _as_clip(name: str, value: Any) -> float | None:
    if value is None:
        return None
    bound = as_number(name, value)
    if bound <= 0:
        raise ValueError(f"`{name}` must be above 0, but got {bound}. Pass None for no clipping.")
    return bound


def _as_function(name: str, value: Any) -> Activation | None:
    if value is not None and not (callable(value) and type(value).__hash__ is not None):
        raise TypeError(
            f"`{name}` must be None or a hashable function such as `jax.nn.sigmoid`, "
            f"but got {value!r}."
        )
    return value


@dataclasses.dataclass(frozen=True)
class _Stack:
    input_size: int
    hidden_size: int
    num_layers: int = 1
    _: dataclasses.KW_ONLY
    bidirectional: bool = False
    reverse: bool = False
    bias: bool = True
    dropout: float = 0.0

    num_gates: ClassVar[int]

    def __post_init__(self) -> None:
        self._normalize(as_size, "input_size", "hidden_size", "num_layers")
        self._normalize(as_flag, "bidirectional", "reverse", "bias")
        self._normalize(as_number, "dropout")
        if not 0 <= self.dropout <= 1:
            raise ValueError(f"`dropout` must be a probability in [0, 1], but got {self.dropout}.")
        if self.bidirectional and self.reverse:
            raise ValueError(
                "`bidirectional` and `reverse` are both set, but a bidirectional layer already "
                "runs both ways. Choose one."
            )

    def _normalize(self, convert: Callable[[str, Any], Any], *names: str) -> None:
        for name in names:
            object.__setattr__(self, name, convert(name, getattr(self, name)))

    @property
    def num_directions(self) -> int:
        """2 if bidirectional, else 1."""
        return 2 if self.bidirectional else 1

    @property
    def num_cells(self) -> int:
        """The number of entries in `params` and in a carry."""
        return self.num_layers * self.num_directions

    @property
    def carry_size(self) -> int:
        """The features of one cell's `h`."""
        return self.hidden_size

    @property
    def output_size(self) -> int:
        """The features of the outputs."""
        return self.num_directions * self.carry_size


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class LSTMSpec(_Stack):
    """A stack of LSTM layers, with gates in the order i, f, g, o.

    Attributes:
        input_size: Features of the inputs.
        hidden_size: Units in each layer and direction.
        num_layers: Layers in the stack.
        bidirectional: Whether each layer also runs backward. Forward features come first.
        reverse: Whether every layer runs backward only. Outputs stay in input order.
        bias: Whether the cells have `b_ih` and `b_hh`.
        dropout: The rate between layers, applied when a call has a `dropout_key`.
        proj_size: Projects `h` to this many features.
        peephole: Whether the gates i, f and o also see the cell state.
        forget_bias: A constant added to the forget gate's input. It is not a parameter.
        cell_clip: Clips the cell state to this magnitude.
        proj_clip: Clips the projected `h` to this magnitude.
        gate_fn: Replaces the sigmoid.
        activation_fn: Replaces both uses of tanh.
    """

    proj_size: int | None = None
    peephole: bool = False
    forget_bias: float = 0.0
    cell_clip: float | None = None
    proj_clip: float | None = None
    gate_fn: Activation | None = None
    activation_fn: Activation | None = None

    num_gates: ClassVar[int] = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.proj_size is not None:
            self._normalize(as_size, "proj_size")
        self._normalize(as_flag, "peephole")
        self._normalize(as_number, "forget_bias")
        self._normalize(_as_clip, "cell_clip", "proj_clip")
        self._normalize(_as_function, "gate_fn", "activation_fn")
        if self.proj_clip is not None and self.proj_size is None:
            raise ValueError("`proj_clip` is set, but there is no projection. Set `proj_size`.")

    @property
    def carry_size(self) -> int:
        """The features of one cell's `h`."""
        return self.hidden_size if self.proj_size is None else self.proj_size


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class GRUSpec(_Stack):
    """A stack of GRU layers, with gates in the order r, z, n.

    It takes the arguments of `LSTMSpec` from `input_size` to `dropout`, and these.

    Attributes:
        reset_after: Whether `r` acts after the recurrent product, as in cuDNN, PyTorch and Flax,
            or on `h` before it.
        gate_fn: Replaces the sigmoid.
        activation_fn: Replaces tanh.
    """

    reset_after: bool = True
    gate_fn: Activation | None = None
    activation_fn: Activation | None = None

    num_gates: ClassVar[int] = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        self._normalize(as_flag, "reset_after")
        self._normalize(_as_function, "gate_fn", "activation_fn")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class ElmanSpec(_Stack):
    """A stack of plain recurrent layers.

    It takes the arguments of `LSTMSpec` from `input_size` to `dropout`, and this.

    Attributes:
        nonlinearity: `"tanh"` or `"relu"`.
    """

    nonlinearity: Literal["tanh", "relu"] = "tanh"

    num_gates: ClassVar[int] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.nonlinearity, str) or self.nonlinearity not in ("tanh", "relu"):
            raise ValueError(
                f'`nonlinearity` must be "tanh" or "relu", but got {self.nonlinearity!r}.'
            )


Spec: TypeAlias = LSTMSpec | GRUSpec | ElmanSpec


def check_spec(spec: Any, *, symbolic: bool = False) -> None:
    """Raises unless `spec` is a spec, with concrete sizes unless `symbolic`."""
    if not isinstance(spec, Spec):
        raise TypeError(
            f"`spec` must be an LSTMSpec, GRUSpec or ElmanSpec, but got {type(spec).__name__}."
        )
    for name in () if symbolic else ("input_size", "hidden_size", "num_layers", "proj_size"):
        if jax.export.is_symbolic_dim(size := getattr(spec, name, 0)):
            raise ValueError(
                f"`spec.{name}` is the symbolic size {size}, which only `params_size` takes. "
                "Build the spec with an int."
            )


def layer_spec(spec: Spec, layer: int) -> Spec:
    """One layer of the stack, as a stack of its own."""
    input_size = spec.input_size if layer == 0 else spec.output_size
    return dataclasses.replace(spec, input_size=input_size, num_layers=1, dropout=0.0)


def runs_backward(spec: Spec, direction: int) -> bool:
    """Whether a layer's cell number `direction` goes from the last step to the first."""
    return spec.reverse or direction == 1
