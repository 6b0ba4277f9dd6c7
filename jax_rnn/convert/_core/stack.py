"""Cells in our layout, and the spec and parameters that a run of them makes."""

import dataclasses
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jax_rnn._base.types import PyTree
from jax_rnn._params import CellParams, StackParams
from jax_rnn._spec import ElmanSpec, GatedSpec, GRUSpec, LSTMSpec, Spec
from jax_rnn._weights.trees import cell_shapes
from jax_rnn.convert import _activations
from jax_rnn.convert._core.arrays import reorder_gates
from jax_rnn.convert._core.doubts import is_from

StockSpec: TypeAlias = LSTMSpec | GRUSpec | ElmanSpec  # The cells that other frameworks have.
SPEC_TYPES: dict[int, type[StockSpec]] = {4: LSTMSpec, 3: GRUSpec, 1: ElmanSpec}
FUNCTIONS = ("gate_fn", "activation_fn")


@dataclasses.dataclass(frozen=True)
class Unrecorded:
    """Stands for a spec option that changes the result and that the caller has to give."""

    advice: str


NONLINEARITY = Unrecorded('Pass nonlinearity="tanh" or "relu".')


@dataclasses.dataclass(frozen=True)
class Cell:
    """One layer in one direction, with the spec options that its source records."""

    name: str
    gates: int
    params: CellParams
    options: Mapping[str, Any]
    doubts: tuple[str, ...] = ()  # What its source may compute besides, or is known to.
    flips_time: str | None = None  # The setting by which its source gives the last step first.

    @property
    def spec_type(self) -> type[Spec]:
        return SPEC_TYPES[self.gates]

    @property
    def input_size(self) -> int:
        return self.params.w_ih.shape[1]

    @property
    def hidden_size(self) -> int:
        return self.params.w_hh.shape[0] // self.gates

    @property
    def proj_size(self) -> int | None:
        return None if self.params.w_hr is None else self.params.w_hr.shape[0]

    def with_options(self, **options: Any) -> "Cell":
        return dataclasses.replace(self, options={**self.options, **options})

    def reversed(self, *, flips_time: str | None = None) -> "Cell":
        """The cell run backward. `flips_time` names a setting that leaves the outputs flipped."""
        return dataclasses.replace(self.with_options(reverse=True), flips_time=flips_time)

    def doubted(self, doubts: Iterable[str]) -> "Cell":
        return dataclasses.replace(self, doubts=(*self.doubts, *doubts))

    def warnings(self) -> tuple[str, ...]:
        if self.flips_time is None:
            return self.doubts
        return (
            *self.doubts,
            f"{self.name!r} has {self.flips_time}, so its outputs come last step first. The spec "
            "has reverse=True, which keeps them in input order: flip their time axis to match.",
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class MixingLayer(Cell):
    """A layer with a matrix state. It has no gates, and its options hold all its inner sizes."""

    params: PyTree  # The first is a matrix that reads the input.
    kind: type[Spec]

    @property
    def spec_type(self) -> type[Spec]:
        return self.kind

    @property
    def input_size(self) -> int:
        return self.params[0].shape[1]

    @property
    def hidden_size(self) -> int:
        return self.params.w_out.shape[0]

    @property
    def proj_size(self) -> None:
        return None


def is_stock(spec: object) -> bool:
    """Whether `spec` is one of the three, and not another of ours that derives from one."""
    ours = (base for base in type(spec).__mro__ if is_from(base, "jax_rnn"))
    return next(ours, None) in SPEC_TYPES.values()


def option_names(cell: Cell) -> list[str]:
    """The fields of the spec that the cell converts to."""
    return [field.name for field in dataclasses.fields(cell.spec_type)]


def count_gates(name: str, w_hh: Any) -> int:
    """The number of gates, from a recurrent matrix `[G*H, H]`."""
    rows, hidden = w_hh.shape
    if rows % hidden or rows // hidden not in SPEC_TYPES:
        raise ValueError(
            f"The recurrent matrix of {name!r} maps {hidden} units to {rows}, but an LSTM's maps "
            f"them to {4 * hidden}, a GRU's to {3 * hidden} and an Elman cell's to {hidden}."
        )
    return rows // hidden


def make_cell(
    name: str, gates: int, params: CellParams, order: Sequence[int] | None = None, **options: Any
) -> Cell:
    """Checks a cell's shapes. `order` says where its source keeps each of our gates."""
    hidden = (params.w_hh if params.w_hr is None else params.w_hr).shape[1]
    width, rows = params.w_hh.shape[1], gates * hidden
    needed = [(rows, params.w_ih.shape[1]), (rows, width), (rows,), (rows,), (width, hidden)]
    for field, array, shape in zip(params._fields, params, [*needed, (3, hidden)], strict=True):
        if array is not None and array.shape != shape:
            raise ValueError(
                f"{name!r} gives `{field}` the shape {array.shape}, but a cell with {gates} gates "
                f"of {hidden} units needs {shape}. The arrays do not belong to one such cell."
            )
    if order is not None:
        gated = [None if array is None else reorder_gates(array, order) for array in params[:4]]
        params = CellParams._make([*gated, *params[4:]])
    return Cell(name or "source", gates, params, _with_plain_functions(options))


def _with_plain_functions(options: Mapping[str, Any]) -> dict[str, Any]:
    for key, value in options.items():
        if isinstance(value, jax.Array | np.ndarray) and value.ndim:
            raise ValueError(f"`{key}` must be a single value, but has shape {value.shape}.")
    return {
        key: _activations.as_option(key, value) if key in FUNCTIONS else value
        for key, value in options.items()
    }


def both_directions(forward: Cell, backward: Cell) -> list[Cell]:
    """Two cells as one bidirectional layer."""
    paired = [cell.with_options(bidirectional=True, reverse=False) for cell in (forward, backward)]
    return [dataclasses.replace(cell, flips_time=None) for cell in paired]


def mismatch(cells: Sequence[Cell]) -> str | None:
    """Why the cells are not the layers of one spec, or None if they are."""
    first = cells[0]
    directions = 2 if first.options.get("bidirectional") else 1
    expected = _traits(first)
    for index, cell in enumerate(cells):
        traits = _traits(cell)
        for trait in {**expected, **traits}:
            if (traits.get(trait) or None) != (expected.get(trait) or None):
                return (
                    f"{first.name!r} and {cell.name!r} differ in {trait} "
                    f"({expected.get(trait)} and {traits.get(trait)})"
                )
        below = (first.proj_size or first.hidden_size) * directions
        width = first.input_size if index < directions else below
        if cell.input_size != width:
            return f"{cell.name!r} reads {cell.input_size} features, and is given {width}"
        if cell.flips_time and index < len(cells) - 1:
            return f"{cell.name!r} hands its outputs on last step first"
    return None


def _traits(cell: Cell) -> dict[str, Any]:
    sizes = {"hidden_size": cell.hidden_size, "proj_size": cell.proj_size}
    return {"kind": cell.spec_type.__name__, **sizes, **cell.options}


def describe(cells: Sequence[Cell]) -> str:
    """A few words on a stack, for a list to choose from."""
    first = cells[0]
    paired = first.options.get("bidirectional") is True
    layers = len(cells) // (2 if paired else 1)
    kind = first.spec_type.__name__.removesuffix("Spec")
    return (
        f"{'bidirectional ' if paired else ''}{kind}, {first.input_size} inputs, "
        f"{first.hidden_size} units, {layers} layer{'s' if layers > 1 else ''}"
    )


def build(cells: Sequence[Cell], spec_options: Mapping[str, Any]) -> tuple[Any, StackParams]:
    """The spec and parameters of a stack, given what the caller adds to its source's record."""
    spec_type, known = cells[0].spec_type, option_names(cells[0])
    if unknown := [key for key in spec_options if key not in known]:
        raise TypeError(
            f"{cells[0].name!r} converts to {spec_type.__name__}, which has no option "
            f"`{unknown[0]}`. Its options are {', '.join(known)}."
        )
    from_caller = _with_plain_functions(spec_options)
    cells = [
        cell.with_options(
            **_merge(cell.name, {"bidirectional": False, **cell.options}, from_caller)
        )
        for cell in cells
    ]
    if reason := mismatch(cells):
        raise ValueError(
            f"The cells do not make one stack: {reason}. Choose each on its own with `prefix`, "
            "and run them one after another."
        )
    spec = spec_type(**_merge(cells[0].name, _sizes(cells), cells[0].options))
    for text in dict.fromkeys(text for cell in cells for text in cell.warnings()):
        warnings.warn(text, stacklevel=4)
    if not isinstance(spec, GatedSpec):
        return spec, tuple(jax.tree.map(_copy, cell.params) for cell in cells)
    return spec, tuple(map(_finish, cells, cell_shapes(spec)))


def _sizes(cells: Sequence[Cell]) -> dict[str, Any]:
    first = cells[0]
    paired = bool(first.options.get("bidirectional"))
    sizes: dict[str, Any] = {
        "input_size": first.input_size,
        "hidden_size": first.hidden_size,
        "num_layers": len(cells) // (2 if paired else 1),
    }
    if first.gates:
        sizes["bias"] = any(c.params.b_ih is not None or c.params.b_hh is not None for c in cells)
    if first.gates == 4:
        sizes["proj_size"] = first.proj_size
        sizes["peephole"] = any(cell.params.peephole is not None for cell in cells)
    return sizes


def _merge(
    name: str, recorded: Mapping[str, Any], from_caller: Mapping[str, Any]
) -> dict[str, Any]:
    for key, value in recorded.items():
        if isinstance(value, Unrecorded):
            if key not in from_caller:
                raise ValueError(
                    f"The source does not say what `{key}` is for {name!r}, and it changes the "
                    f"result. {value.advice}"
                )
        elif key not in (*FUNCTIONS, "dropout") and from_caller.get(key, value) != value:
            raise ValueError(
                f"`{key}={from_caller[key]!r}` was given, but {name!r} has {key}={value!r}. "
                "Leave it out."
            )
    return {**recorded, **from_caller}


def _finish(cell: Cell, shapes: Mapping[str, tuple[int, ...]]) -> CellParams:
    fields = {}
    for field, shape in shapes.items():
        array = getattr(cell.params, field)
        if array is None:  # A bias or peephole that the cell lacks acts as zeros.
            array = np.zeros(shape, cell.params.w_hh.dtype)
        fields[field] = _copy(array)
    return CellParams(**fields)


def _copy(array: Any) -> Any:
    """The source may go on training in place. A float64 that JAX would round stays in NumPy."""
    exact = jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
    if not isinstance(array, jax.core.Tracer):
        array = np.array(array, order="C")
    return jnp.asarray(array) if exact else array
