"""What a network is: frozen, hashable descriptions that hold no arrays."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, Literal, TypeVar

import jax

from jax_rnn._base.export_names import static_spec
from jax_rnn._base.types import Activation
from jax_rnn._base.warnings import warn
from jax_rnn._checks.scalars import as_flag, as_function, as_number, as_size


def _as_clip(name: str, value: object) -> float | None:
    if value is None:
        return None
    bound = as_number(name, value)
    if bound <= 0:
        raise ValueError(f"`{name}` must be above 0, but got {bound}. Pass None for no clipping.")
    return bound


@dataclasses.dataclass(frozen=True)
class Spec:
    """What all stacks have in common, whatever their cell.

    Attributes:
        input_size: Features of the inputs.
        hidden_size: Units in each layer and direction.
        num_layers: Layers in the stack.
        bidirectional: Whether each layer also runs backward. Forward features come first.
        reverse: Whether every layer runs backward only. Outputs stay in input order.
        dropout: The rate between layers, applied when a call has a `dropout_key`.
        residual: Whether a layer adds its input to its output, where the two are equally wide.
    """

    input_size: int
    hidden_size: int
    num_layers: int = 1
    _: dataclasses.KW_ONLY
    bidirectional: bool = False
    reverse: bool = False
    dropout: float = 0.0
    residual: bool = False

    def __post_init__(self) -> None:
        self._normalize(as_size, "input_size", "hidden_size", "num_layers")
        self._normalize(as_flag, "bidirectional", "reverse", "residual")
        self._normalize(as_number, "dropout")
        if not 0 <= self.dropout <= 1:
            raise ValueError(f"`dropout` must be a probability in [0, 1], but got {self.dropout}.")
        if self.bidirectional and self.reverse:
            raise ValueError(
                "`bidirectional` and `reverse` are both set, but a bidirectional layer already "
                "runs both ways. Choose one."
            )
        self._check_options()
        if self.residual and not any(map(self._adds_input, range(self.num_layers))):
            raise ValueError(
                f"`residual` is set, but no layer's input is as wide as its output: the widths are "
                f"{self._widths()}. Add a layer, or make `input_size` equal the output's size."
            )
        if self.dropout > 0 and self.num_layers == 1:
            warn(
                f"`dropout={self.dropout}` does nothing with one layer, since it acts between "
                "layers. Add a layer, or apply dropout to the inputs or the outputs."
            )

    def _check_options(self) -> None:
        """Checks and normalizes the fields that a subclass adds."""

    def _cell_output_size(self, input_size: int) -> int:
        """The features of one cell's output, given those of its input."""
        return self.carry_size

    def _has_functions(self) -> bool:
        """Whether the cell runs code of the user's."""
        return any(callable(getattr(self, field.name)) for field in dataclasses.fields(self))

    def _widths(self) -> list[int]:
        """The features of each layer's input, and last of the stack's output."""
        widths = [self.input_size]
        for _ in range(self.num_layers):
            widths.append(self.num_directions * self._cell_output_size(widths[-1]))
        return widths

    def _adds_input(self, layer: int) -> bool:
        widths = self._widths()
        return self.residual and widths[layer] == widths[layer + 1]

    def _normalize(self, convert: Callable[[str, object], object], *names: str) -> None:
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class GatedSpec(Spec):
    """A stack whose cells have `CellParams`: what cuDNN and other frameworks also know."""

    bias: bool = True

    num_gates: ClassVar[int]

    def _check_options(self) -> None:
        self._normalize(as_flag, "bias")


@static_spec("jax_rnn.LSTMSpec")
@dataclasses.dataclass(frozen=True, kw_only=True)
class LSTMSpec(GatedSpec):
    """A stack of LSTM layers, with gates in the order i, f, g, o.

    It takes the arguments of `Spec`, and these.

    Attributes:
        bias: Whether the cells have `b_ih` and `b_hh`.
        proj_size: Projects `h` to this many features.
        peephole: Whether the gates i, f and o also see the cell state.
        forget_bias: A constant added to the forget gate's input. It is not a parameter.
        cell_clip: Clips the cell state to this magnitude.
        proj_clip: Clips the projected `h` to this magnitude.
        gate_fn: Replaces the sigmoid.
        activation_fn: Replaces both uses of tanh.

    Examples:
        >>> import jax_rnn
        >>> spec = jax_rnn.LSTMSpec(3, 8, num_layers=2, bidirectional=True, proj_size=4)
        >>> spec.num_cells, spec.output_size
        (4, 8)
    """

    proj_size: int | None = None
    peephole: bool = False
    forget_bias: float = 0.0
    cell_clip: float | None = None
    proj_clip: float | None = None
    gate_fn: Activation | None = None
    activation_fn: Activation | None = None

    num_gates: ClassVar[int] = 4

    def _check_options(self) -> None:
        super()._check_options()
        if self.proj_size is not None:
            self._normalize(as_size, "proj_size")
        self._normalize(as_flag, "peephole")
        self._normalize(as_number, "forget_bias")
        self._normalize(_as_clip, "cell_clip", "proj_clip")
        self._normalize(as_function, "gate_fn", "activation_fn")
        if self.proj_clip is not None and self.proj_size is None:
            raise ValueError("`proj_clip` is set, but there is no projection. Set `proj_size`.")

    @property
    def carry_size(self) -> int:
        """The features of one cell's `h`."""
        return self.hidden_size if self.proj_size is None else self.proj_size


@static_spec("jax_rnn.GRUSpec")
@dataclasses.dataclass(frozen=True, kw_only=True)
class GRUSpec(GatedSpec):
    """A stack of GRU layers, with gates in the order r, z, n.

    It takes the arguments of `Spec`, and these.

    Attributes:
        bias: Whether the cells have `b_ih` and `b_hh`.
        reset_after: Whether `r` acts after the recurrent product, as in cuDNN, PyTorch and Flax,
            or on `h` before it.
        gate_fn: Replaces the sigmoid.
        activation_fn: Replaces tanh.

    Examples:
        >>> import jax, jax_rnn
        >>> spec = jax_rnn.GRUSpec(3, 8, num_layers=3, residual=True)
        >>> params = jax_rnn.init(jax.random.key(0), spec)
        >>> [cell.w_ih.shape for cell in params]
        [(24, 3), (24, 8), (24, 8)]
    """

    reset_after: bool = True
    gate_fn: Activation | None = None
    activation_fn: Activation | None = None

    num_gates: ClassVar[int] = 3

    def _check_options(self) -> None:
        super()._check_options()
        self._normalize(as_flag, "reset_after")
        self._normalize(as_function, "gate_fn", "activation_fn")


@static_spec("jax_rnn.ElmanSpec")
@dataclasses.dataclass(frozen=True, kw_only=True)
class ElmanSpec(GatedSpec):
    """A stack of plain recurrent layers.

    It takes the arguments of `Spec`, and these.

    Attributes:
        bias: Whether the cells have `b_ih` and `b_hh`.
        nonlinearity: `"tanh"` or `"relu"`.

    Examples:
        >>> import jax.numpy as jnp, jax_rnn
        >>> spec = jax_rnn.ElmanSpec(1, 1, bias=False, nonlinearity="relu")
        >>> params = (jax_rnn.CellParams(w_ih=jnp.ones((1, 1)), w_hh=jnp.ones((1, 1))),)
        >>> jax_rnn.rnn(spec, params, jnp.ones((3, 1)))[1].tolist()
        [[1.0], [2.0], [3.0]]
    """

    nonlinearity: Literal["tanh", "relu"] = "tanh"

    num_gates: ClassVar[int] = 1

    def _check_options(self) -> None:
        super()._check_options()
        if not isinstance(self.nonlinearity, str) or self.nonlinearity not in ("tanh", "relu"):
            raise ValueError(
                f'`nonlinearity` must be "tanh" or "relu", but got {self.nonlinearity!r}.'
            )


SpecT = TypeVar("SpecT", bound=Spec)


def check_spec(spec: object, *, symbolic: bool = False) -> None:
    """Raises unless `spec` is a spec, with concrete sizes unless `symbolic`."""
    if not isinstance(spec, Spec):
        raise TypeError(
            f"`spec` must be a spec, such as an LSTMSpec or a CustomSpec, but got "
            f"{type(spec).__name__}."
        )
    for name in () if symbolic else ("input_size", "hidden_size", "num_layers", "proj_size"):
        if jax.export.is_symbolic_dim(size := getattr(spec, name, 0)):
            raise ValueError(
                f"`spec.{name}` is the symbolic size {size}, which only `params_size` takes. "
                "Build the spec with an int."
            )


def cell_input_sizes(spec: Spec) -> list[int]:
    """The features of each cell's input."""
    return [width for width in spec._widths()[:-1] for _ in range(spec.num_directions)]


def layer_spec(spec: SpecT, layer: int) -> SpecT:
    """One layer's cells, as a stack of their own."""
    size = spec._widths()[layer]
    return dataclasses.replace(spec, input_size=size, num_layers=1, dropout=0.0, residual=False)


def runs_backward(spec: Spec, direction: int) -> bool:
    """Whether a layer's cell number `direction` goes from the last step to the first."""
    return spec.reverse or direction == 1
