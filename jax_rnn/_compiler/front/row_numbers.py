"""Finds `x[jnp.arange(rows), ids]`, which seems to mix the rows, but gives each its own index."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jax_rnn._compiler.front.equations import Equation, Var

_NAMES = "gather", "scatter", "scatter-add"


class Pairing(NamedTuple):
    """One number of each start only counts along an axis of the starts."""

    component: int
    axis: int


def find(equation: Equation, makers: Mapping[Var, Equation]) -> Pairing | None:
    """None unless that number picks single places, along an axis that is just as long."""
    if equation.name not in _NAMES or equation.indices:
        return None
    whole, starts = equation.inputs[:2]
    join, shape = makers.get(starts), starts.aval.shape
    _, dropped, indexed, *batching = equation.params["dimension_numbers"]
    if join is None or join.name != "concatenate" or any(batching):
        return None
    if join.params["dimension"] != len(shape) - 1 or not 1 < len(join.inputs) == len(indexed):
        return None
    for component, piece in enumerate(join.inputs):
        if piece.integers is None or piece.aval.shape[-1] != 1 or indexed[component] not in dropped:
            continue
        for axis, counted in enumerate(np.indices((*shape[:-1], 1), sparse=True)[:-1]):
            is_as_long = shape[axis] == whole.aval.shape[indexed[component]]
            if is_as_long and (piece.integers == counted).all():
                return Pairing(component, axis)
    return None


def paired(
    equation: Equation, pairing: Pairing, whole: jax.Array, starts: jax.Array, *part: jax.Array
) -> list[jax.Array]:
    """The same gather or scatter, with the two axes paired as `vmap` would have them."""
    params: dict[str, Any] = {**equation.params, "indices_are_sorted": False}
    windows, dropped, indexed, *_ = numbers = params["dimension_numbers"]
    own = indexed[pairing.component]
    dropped, others = (tuple(axis for axis in axes if axis != own) for axes in (dropped, indexed))
    params["dimension_numbers"] = type(numbers)(windows, dropped, others, (own,), (pairing.axis,))
    # With one start for each, no two can meet. JAX's gradient of a write is then simpler.
    params["unique_indices"] |= math.prod(starts.shape[:-1]) == whole.shape[own]
    last = starts.ndim - 1
    kept = [
        lax.index_in_dim(starts, n, last) for n in range(len(indexed)) if n != pairing.component
    ]
    return [equation.eqn.primitive.bind(whole, lax.concatenate(kept, last), *part, **params)]
