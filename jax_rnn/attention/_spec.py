"""What an attention mechanism or wrapper is: frozen, hashable descriptions without arrays."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import jax

from jax_rnn._base.types import Activation, PyTree
from jax_rnn._checks.scalars import as_flag, as_number, as_size


def _normalize(spec: Any, convert: Callable[[str, Any], Any], *names: str) -> None:
    for name in names:
        object.__setattr__(spec, name, convert(name, getattr(spec, name)))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Monotonic:
    """Alignments that only move forward (Raffel et al., 2017). The scores get a learned bias.

    Attributes:
        noise: The standard deviation of noise added to the scores when a call has a `key`. It
            pushes training towards choices that `hard` can reproduce.
        hard: Stop at the first positive score, instead of averaging over where to stop. No
            gradient reaches the scores. The same parameters serve both settings.
    """

    noise: float = 0.0
    hard: bool = False

    def __post_init__(self) -> None:
        _normalize(self, as_number, "noise")
        _normalize(self, as_flag, "hard")
        if self.noise < 0:
            raise ValueError(f"`noise` must be at least 0, but got {self.noise}.")


Alignment: TypeAlias = Literal["softmax", "hardmax"] | Monotonic


def _as_alignment(name: str, value: Any) -> Any:
    if isinstance(value, Monotonic) or (isinstance(value, str) and value in ("softmax", "hardmax")):
        return value
    raise ValueError(f'`{name}` must be "softmax", "hardmax" or Monotonic(), but got {value!r}.')


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Bahdanau:
    """Additive attention: `score = tanh(values @ memory_kernel + query @ query_kernel) @ v`.

    Attributes:
        query_size: Features of a query.
        memory_size: Features of one position of the memory.
        num_units: Features of the space in which the two are added.
        normalize: Add a bias inside the tanh, and use `gain * v / |v|` in place of `v`.
        alignment: `"softmax"`, `"hardmax"` or a `Monotonic`.
    """

    query_size: int
    memory_size: int
    num_units: int
    _: dataclasses.KW_ONLY
    normalize: bool = False
    alignment: Alignment = "softmax"

    def __post_init__(self) -> None:
        _normalize(self, as_size, "query_size", "memory_size", "num_units")
        _normalize(self, as_flag, "normalize")
        _normalize(self, _as_alignment, "alignment")

    @property
    def key_size(self) -> int:
        """The features of a key."""
        return self.num_units


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Luong:
    """Multiplicative attention: `score = (values @ memory_kernel) @ query`.

    Attributes:
        query_size: Features of a query.
        memory_size: Features of one position of the memory.
        scale: Multiply the scores by a learned `gain`.
        alignment: `"softmax"`, `"hardmax"` or a `Monotonic`.
    """

    query_size: int
    memory_size: int
    _: dataclasses.KW_ONLY
    scale: bool = False
    alignment: Alignment = "softmax"

    def __post_init__(self) -> None:
        _normalize(self, as_size, "query_size", "memory_size")
        _normalize(self, as_flag, "scale")
        _normalize(self, _as_alignment, "alignment")

    @property
    def key_size(self) -> int:
        """The features of a key."""
        return self.query_size


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class LocationSensitive:
    """Additive attention that also sees where it has attended (Chorowski et al., 2015).

    As in Tacotron 2, the previous alignments and the sum of all earlier ones are convolved along
    the positions. With the result as `location`, the score is
    `tanh(values @ memory_kernel + query @ query_kernel + location @ location_kernel + bias) @ v`.

    Attributes:
        query_size: Features of a query.
        memory_size: Features of one position of the memory.
        num_units: Features of the space in which the terms are added.
        filters: Features of `location`.
        kernel_size: How many positions a filter spans. It is centred, or if the size is even,
            reaches one position further ahead than back.
        alignment: `"softmax"`, `"hardmax"` or a `Monotonic`.
    """

    query_size: int
    memory_size: int
    num_units: int
    _: dataclasses.KW_ONLY
    filters: int = 32
    kernel_size: int = 31
    alignment: Alignment = "softmax"

    def __post_init__(self) -> None:
        _normalize(self, as_size, "query_size", "memory_size", "num_units")
        _normalize(self, as_size, "filters", "kernel_size")
        _normalize(self, _as_alignment, "alignment")

    @property
    def key_size(self) -> int:
        """The features of a key."""
        return self.num_units


Mechanism: TypeAlias = Bahdanau | Luong | LocationSensitive


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class AttentionWrapper:
    """How a cell attends: its output is the query, and the attention joins its next input.

    Attributes:
        mechanisms: One mechanism, or a sequence of them with the same `query_size`. With a
            sequence, parameters, memories and alignments are tuples, and the mechanisms' attention
            is joined on the last axis.
        attention_layer_size: With a size, a mechanism's attention is `[query, context] @ kernel`;
            with None, it is the context. A sequence gives each mechanism its own.
        output_attention: Whether a step outputs the attention, or the cell's own output.
        history_length: How many steps of alignments the state has room for.
        activation_fn: Applied after each attention layer, such as `jnp.tanh`.
        cell_input_fn: `(x, attention) -> the cell's input`. By default it joins the two.
    """

    mechanisms: Mechanism | Sequence[Mechanism]
    _: dataclasses.KW_ONLY
    attention_layer_size: int | Sequence[int | None] | None = None
    output_attention: bool = True
    history_length: int = 0
    activation_fn: Activation | None = None
    cell_input_fn: Callable[[PyTree, jax.Array], PyTree] | None = None

    def __post_init__(self) -> None:
        _normalize(self, _as_mechanisms, "mechanisms")
        _normalize(self, _as_layer_sizes, "attention_layer_size")
        _normalize(self, as_flag, "output_attention")
        if not (isinstance(self.history_length, int) and self.history_length == 0):
            _normalize(self, as_size, "history_length")
        for name in ("activation_fn", "cell_input_fn"):
            if (value := getattr(self, name)) is not None and not callable(value):
                raise TypeError(f"`{name}` must be None or a function, but got {value!r}.")
        count, sizes = len(mechanisms_of(self)), layer_sizes_of(self)
        if len(sizes) != count:
            raise ValueError(
                f"`attention_layer_size` has {len(sizes)} entries, but there are {count} "
                "mechanisms. Pass one entry each, or one int for all."
            )
        if self.activation_fn is not None and all(size is None for size in sizes):
            raise ValueError(
                "`activation_fn` is set, but there is no attention layer. Set "
                "`attention_layer_size`."
            )

    @property
    def attention_size(self) -> int:
        """The features of the attention, which the cell takes after those of `x`."""
        pairs = zip(mechanisms_of(self), layer_sizes_of(self), strict=True)
        return sum(mechanism.memory_size if size is None else size for mechanism, size in pairs)

    @property
    def output_size(self) -> int:
        """The features of a step's output."""
        return self.attention_size if self.output_attention else mechanisms_of(self)[0].query_size


def _as_mechanisms(name: str, value: Any) -> Any:
    if isinstance(value, Mechanism):
        return value
    if not (isinstance(value, tuple | list) and all(isinstance(m, Mechanism) for m in value)):
        raise TypeError(
            f"`{name}` must be a Bahdanau, a Luong, a LocationSensitive or a sequence of them, but "
            f"got {value!r}."
        )
    if len(sizes := {mechanism.query_size for mechanism in value}) != 1:
        raise ValueError(
            f"`{name}` must hold at least one mechanism, all with the cell's output size as their "
            f"`query_size`, but the sizes are {sorted(sizes)}."
        )
    return tuple(value)


def _as_layer_sizes(name: str, value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(None if size is None else as_size(name, size) for size in value)
    return None if value is None else as_size(name, value)


def mechanisms_of(spec: AttentionWrapper) -> tuple[Mechanism, ...]:
    """A wrapper's mechanisms, however they were given."""
    return (spec.mechanisms,) if isinstance(spec.mechanisms, Mechanism) else tuple(spec.mechanisms)


def layer_sizes_of(spec: AttentionWrapper) -> tuple[int | None, ...]:
    """The size of each mechanism's attention layer, or None."""
    sizes = spec.attention_layer_size
    return tuple(sizes) if isinstance(sizes, Sequence) else (sizes,) * len(mechanisms_of(spec))


def pack(spec: AttentionWrapper, entries: Sequence[PyTree]) -> PyTree:
    """One entry a mechanism, in the form in which the mechanisms were given."""
    return entries[0] if isinstance(spec.mechanisms, Mechanism) else tuple(entries)


def unpack(spec: AttentionWrapper, name: str, packed: PyTree) -> tuple[PyTree, ...]:
    """Inverts `pack` for the argument `name`."""
    if isinstance(spec.mechanisms, Mechanism):
        return (packed,)
    if type(packed) not in (tuple, list) or len(packed) != len(spec.mechanisms):
        came = f"{len(packed)} entries" if type(packed) in (tuple, list) else type(packed).__name__
        raise ValueError(
            f"`{name}` must be a tuple with an entry for each of the {len(spec.mechanisms)} "
            f"mechanisms, but got {came}."
        )
    return tuple(packed)


def check_mechanism(spec: object) -> None:
    """Raises unless `spec` is a mechanism."""
    if not isinstance(spec, Mechanism):
        raise TypeError(
            "`spec` must be a Bahdanau, a Luong or a LocationSensitive, but got "
            f"{type(spec).__name__}."
        )


def check_wrapper(spec: object) -> None:
    """Raises unless `spec` is a wrapper."""
    if not isinstance(spec, AttentionWrapper):
        raise TypeError(
            f"`spec` must be an AttentionWrapper, but got {type(spec).__name__}. Build one with "
            "AttentionWrapper(mechanism)."
        )
