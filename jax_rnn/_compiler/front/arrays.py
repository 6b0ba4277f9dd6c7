"""Moves a step's arrays to the layout of a kernel and back, and maps work over time."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jax_rnn._base import compat, custom_rules, tracing
from jax_rnn._base.types import Shape
from jax_rnn._checks.trees import is_key
from jax_rnn._compiler.front import equations
from jax_rnn._compiler.front.equations import Equation, Var
from jax_rnn._compiler.front.rows import Axes
from jax_rnn._engine.time import move_axis

# A variable's values at all steps, and which of their axes is time.
Timed: TypeAlias = dict[Var, tuple[jax.Array, int]]

# Under `vmap` these fail, or mean something else.
_UNMAPPABLE = ("cond", "ffi_call", "pure_callback", "rng_bit_generator", "shard_map")


class Layout:
    """A kernel sees a row of each array as one vector, and no batch axis of size 1.

    Reshaping is done with time where the user has it, so that XLA needs no transposed copy.
    """

    def __init__(self, batch_shape: Shape, time_major: bool, axes: Mapping[Var, Axes]) -> None:
        self.row_shape = tuple(size for size in batch_shape if size != 1)
        self._batch_ndim, self._time_major, self._axes = len(batch_shape), time_major, axes

    def flat(self, var: Var, array: jax.Array, time_axis: int | None = None) -> jax.Array:
        """As `[*row_shape, width]`, with time before or after the rows if it has a time axis."""
        axes, rows = list(self._axes[var]), list(self.row_shape)
        if time_axis is not None:
            axes = [axis + (axis >= time_axis) for axis in axes]
            place = 0 if self._time_major else len(axes)
            axes.insert(place, time_axis)
            rows.insert(place, array.shape[time_axis])
        array = jnp.moveaxis(jnp.asarray(array), axes, range(len(axes)))
        return array.reshape(*rows, var.aval.size // math.prod(self.row_shape))

    def shaped(self, var: Var, flat: jax.Array) -> jax.Array:
        """The inverse of `flat` for one step."""
        axes = self._axes[var]
        array = flat.reshape((*self.row_shape, *self._shape_of_a_row(var)))
        return jnp.moveaxis(array, range(len(axes)), axes).astype(var.aval.dtype)

    def _shape_of_a_row(self, var: Var) -> Shape:
        return tuple(n for axis, n in enumerate(var.aval.shape) if axis not in self._axes[var])

    def zeros(self, like: jax.Array, steps: int) -> jax.Array:
        """A flat input of one zero for each row and step."""
        axis = 0 if self._time_major else len(self.row_shape)
        return jnp.repeat(jnp.expand_dims(jnp.zeros_like(like[..., :1]), axis), steps, axis)

    def joined(self, flat: jax.Array) -> jax.Array:
        """A flat array with a time axis, as `[rows, time, width]`."""
        if self._time_major:
            return flat.reshape(len(flat), -1, flat.shape[-1]).swapaxes(0, 1)
        return flat.reshape(-1, *flat.shape[-2:])

    def parted(self, var: Var, joined: jax.Array) -> tuple[jax.Array, int]:
        """The inverse of `flat` and `joined`: the variable at all steps, and its time axis."""
        steps, axes, of_a_row = joined.shape[1], self._axes[var], self._shape_of_a_row(var)
        if self._time_major:
            array, time_axis = joined.swapaxes(0, 1).reshape(steps, *self.row_shape, *of_a_row), 0
            sources = list(range(len(axes) + 1))
        else:
            array = joined.reshape(*self.row_shape, steps, *of_a_row)
            time_axis, sources = self._time_axis(var), [len(axes), *range(len(axes))]
        places = [time_axis, *(axis + (axis >= time_axis) for axis in axes)]
        return jnp.moveaxis(array, sources, places).astype(var.aval.dtype), time_axis

    def _time_axis(self, var: Var) -> int:
        return 0 if self._time_major else min(self._batch_ndim, var.aval.ndim)

    def over_time(
        self,
        work: Sequence[Equation],
        constants: Mapping[Var, jax.Array],
        timed: Timed,
        wanted: Collection[Var],
    ) -> Timed:
        """Runs equations of one step on all steps."""
        if not wanted:
            return {}
        wanted = list(wanted)

        def one_step(arrays: list[jax.Array]) -> list[jax.Array]:
            read = equations.run(work, {**constants, **dict(zip(timed, arrays, strict=True))})
            return [jnp.asarray(read(var)) for var in wanted]

        if all(_is_mappable(equation, constants) for equation in work):
            inward, outward = list(map(self._time_axis, timed)), list(map(self._time_axis, wanted))
            all_steps = jax.vmap(one_step, [inward], outward)
        else:
            inward, outward = [0] * len(timed), [0] * len(wanted)
            all_steps = functools.partial(lax.map, one_step)
        moves = zip(timed.values(), inward, strict=True)
        results = all_steps(
            [move_axis(array, axis, wanted_axis) for (array, axis), wanted_axis in moves]
        )
        return dict(zip(wanted, zip(results, outward, strict=True), strict=True))


def _is_mappable(equation: Equation, constants: Collection[Var]) -> bool:
    def is_rbg(aval: jax.Array) -> bool:  # Mapped keys of this kind draw other numbers.
        return is_key(aval) and "rbg" in str(aval.dtype)

    # Mapped, a rule would give a constant one gradient for each step, and all would be held.
    # One that only constants reach would act once, on the sum of its cotangents.
    shared = [var for var in equation.inputs if var in constants]
    is_learned = any(jnp.issubdtype(var.aval.dtype, jnp.inexact) for var in shared)
    if is_learned and equation.acts_at_each_step:
        return False
    return not any(
        eqn.primitive.name in _UNMAPPABLE
        or custom_rules.is_unknown(eqn)
        or any(is_rbg(var.aval) for var in eqn.invars)
        or not compat.has_batching_rule(eqn)
        for eqn in tracing.nested_equations([equation.eqn])
    )
