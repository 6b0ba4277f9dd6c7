"""All that the rest of the library knows of a cell: its parameters, its carry and its step."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_rnn._base.types import Activation, PyTree, Shape, StepFn
from jax_rnn._checks.arrays import is_float
from jax_rnn._checks.trees import as_tree_like
from jax_rnn._params import Initializer
from jax_rnn._spec import Spec, SpecT

# Given an `[out, in]` matrix and a bias or None, returns `v -> v W^T + b`.
Linear: TypeAlias = Callable[[jax.Array, jax.Array | None], Activation]

Method = TypeVar("Method", bound=Callable[..., PyTree])

_ALL_ZEROS: set[Callable[..., PyTree]] = set()


def all_zeros(zero_carry: Method) -> Method:
    """Marks a `zero_carry` that gives only zeros. One that overrides it does not inherit that."""
    _ALL_ZEROS.add(zero_carry)
    return zero_carry


def add_bias(sums: jax.Array, bias: jax.Array | None) -> jax.Array:
    """`sums + bias`, which also holds where JAX is told to promote no ranks."""
    return sums if bias is None else sums + jnp.broadcast_to(bias, sums.shape)


def plain_linear(weight: jax.Array, bias: jax.Array | None) -> Activation:
    """The `Linear` for a step outside our own loops."""
    # For a single row, XLA would really transpose the weights, at every step of a caller's loop.
    return lambda v: add_bias(jnp.inner(v, weight) if v.size == v.shape[-1] else v @ weight.T, bias)


@dataclasses.dataclass(frozen=True)
class Cell(abc.ABC, Generic[SpecT]):
    """One cell of a stack, in any layer and direction. A new one needs `init` and `step`."""

    spec: SpecT

    @abc.abstractmethod
    def init(self, key: jax.Array, input_size: int, dtype: np.dtype) -> PyTree:
        """Draws the parameters."""

    @abc.abstractmethod
    def step(self, params: PyTree, carry: PyTree, x: jax.Array) -> tuple[PyTree, jax.Array]:
        """Advances `[rows, ...]` arrays by one step, and returns the carry and the output."""

    @all_zeros
    def zero_carry(self, batch_shape: Shape, dtype: np.dtype) -> PyTree:
        """The carry at the start of a sequence."""
        return jnp.zeros((*batch_shape, self.spec.hidden_size), dtype)

    @property
    def starts_at_zero(self) -> bool:
        """Whether `zero_carry` is known to be all zeros, which makes resets a little cheaper."""
        return type(self).zero_carry in _ALL_ZEROS

    # A cell may split its step in two, so that a loop can do more of the work before it starts.

    def input_map(self, params: PyTree, linear: Linear) -> Callable[[PyTree], PyTree]:
        """The work on `x` alone, for any leading axes."""
        return lambda x: x

    def recurrence(self, params: PyTree, linear: Linear) -> StepFn:
        """The rest of the step. It applies each map from `linear` exactly once."""
        return functools.partial(self.step, params)

    def bind(self, params: PyTree, linear: Linear = plain_linear) -> StepFn:
        """The whole step, as `(carry, x) -> (carry, y)`."""
        from_x, recur = self.input_map(params, linear), self.recurrence(params, linear)
        return lambda carry, x: recur(carry, from_x(x))

    # The rest follows from the above.

    def init_with(
        self, key: jax.Array, input_size: int, dtype: np.dtype, given: Mapping[str, Initializer]
    ) -> PyTree:
        """`init`, with the initializers that the caller gave."""
        if given:
            raise ValueError(
                f"`{next(iter(given))}` does not apply to a {type(self.spec).__name__}, whose "
                "cells draw their own parameters. Leave it out."
            )
        return self.init(key, input_size, dtype)

    def param_types(self, input_size: int) -> PyTree:
        """The parameters' shapes and types, when they are drawn in float32."""
        return _traced_param_types(self, input_size)

    def carry_types(self, batch_shape: Shape) -> PyTree:
        """The same for the carry."""
        return jax.eval_shape(lambda: self.zero_carry(batch_shape, np.dtype(np.float32)))

    def flat_section(self, path: jax.tree_util.KeyPath) -> int:
        """The flat vector holds a section of every cell before it holds the next."""
        return 0

    def check_params(self, name: str, params: object, input_size: int) -> PyTree:
        """Returns `params` with arrays for leaves, or raises if they do not fit."""
        advice = "Use the spec that these parameters were made for."
        return as_tree_like(name, params, self.param_types(input_size), advice)

    def check_carry(self, name: str, carry: object, batch_shape: Shape) -> PyTree:
        """The same for a carry."""
        advice = f"Build it with zero_carry(spec, {batch_shape})."
        return as_tree_like(name, carry, self.carry_types(batch_shape), advice)


class SplitCell(Cell[SpecT]):
    """A cell that is written as `draw`, `input_map` and `recurrence`."""

    @abc.abstractmethod
    def draw(self, key: jax.Array, input_size: int, dtype: np.dtype) -> PyTree:
        """Draws the parameters in a type of at least 32 bits."""

    def init(self, key: jax.Array, input_size: int, dtype: np.dtype) -> PyTree:
        return cast_floats(self.draw(key, input_size, np.promote_types(dtype, np.float32)), dtype)

    def step(self, params: PyTree, carry: PyTree, x: jax.Array) -> tuple[PyTree, jax.Array]:
        return self.bind(params)(carry, x)


@functools.lru_cache(maxsize=256)
def _traced_param_types(cell: Cell[Any], input_size: int) -> PyTree:
    return jax.eval_shape(lambda: cell.init(jax.random.key(0), input_size, np.dtype(np.float32)))


def cast_floats(tree: PyTree, dtype: np.dtype) -> PyTree:
    """Casts the leaves that are real floats, and leaves the others."""
    return jax.tree.map(lambda leaf: leaf.astype(dtype) if is_float(leaf) else leaf, tree)


@functools.singledispatch
def cell_of(spec: Spec) -> Cell[Any]:
    """The cell that a spec describes."""
    raise TypeError(
        f"`spec` is a {type(spec).__name__}, which describes no cell. For a cell of your own, "
        "use CustomSpec."
    )


CellType = TypeVar("CellType", bound=type[Cell[Any]])


def register(spec_type: type[Spec]) -> Callable[[CellType], CellType]:
    """Makes a class the cell of this type of spec."""

    def decorate(cell_type: CellType) -> CellType:
        cell_of.register(spec_type, cell_type)
        return cell_type

    return decorate
