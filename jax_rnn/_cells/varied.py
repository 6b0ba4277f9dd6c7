"""A gated cell with the research options, as a cell like any other."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_rnn._base.types import Activation, PyTree, StepFn
from jax_rnn._cells.gated import GatedCell, Wiring
from jax_rnn._cells.layer_norm import LayerNormParams, NormalizedWiring
from jax_rnn._cells.protocol import Cell, Linear
from jax_rnn._params import CellParams


class VariedParams(NamedTuple):
    """All that stays the same from step to step."""

    cell: CellParams
    norm: LayerNormParams | None
    h_scale: jax.Array | None  # `[rows, features]`: the mask of recurrent dropout, scaled.


@dataclasses.dataclass
class _DroppedWiring(Wiring):
    """Masks `h` only where it enters the recurrent product."""

    inner: Wiring
    scale: jax.Array

    def from_h(self, rows: slice = slice(None)) -> Activation:
        product = self.inner.from_h(rows)
        return lambda h: product(h * self.scale)

    def read_cell_state(self, c: jax.Array) -> jax.Array:
        return self.inner.read_cell_state(c)


@dataclasses.dataclass(frozen=True)
class VariedCell(Cell[Any]):
    """Its input is `(x, held)`: for each array of the carry, the units that zone out, or None."""

    base: GatedCell[Any]
    epsilon: float
    zoneout: tuple[float, ...]  # One rate for each array of the carry, or none.

    def init(self, key: jax.Array, input_size: int, dtype: np.dtype) -> VariedParams:
        return VariedParams(self.base.init(key, input_size, dtype), None, None)

    def step(self, params: VariedParams, carry: PyTree, x: PyTree) -> tuple[PyTree, jax.Array]:
        return self.bind(params)(carry, x)

    def input_map(self, params: VariedParams, linear: Linear) -> Callable[[PyTree], PyTree]:
        from_x = self._wiring(params, linear).from_x()
        return lambda x: (from_x(x[0]), x[1])

    def recurrence(self, params: VariedParams, linear: Linear) -> StepFn:
        wiring = self._wiring(params, linear)
        if params.h_scale is not None:
            wiring = _DroppedWiring(params.cell, linear, wiring, params.h_scale)
        advance = self.base.wire(wiring)

        def recur(old: PyTree, x: PyTree) -> tuple[PyTree, jax.Array]:
            new, h = advance(old, x[0])
            if not self.zoneout:
                return new, h
            leaves, structure = jax.tree.flatten(new)
            held = x[1] or [None] * len(leaves)
            leaves = list(map(_zone_out, self.zoneout, held, jax.tree.leaves(old), leaves))
            return jax.tree.unflatten(structure, leaves), leaves[-1]

        return recur

    def _wiring(self, params: VariedParams, linear: Linear) -> Wiring:
        if params.norm is None:
            return Wiring(params.cell, linear)
        return NormalizedWiring(params.cell, linear, self.base, params.norm, self.epsilon)


def _zone_out(rate: float, held: jax.Array | None, old: jax.Array, new: jax.Array) -> jax.Array:
    if rate == 0:
        return new
    return rate * old + (1 - rate) * new if held is None else jnp.where(held, old, new)
