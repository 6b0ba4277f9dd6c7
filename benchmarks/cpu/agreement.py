"""Holds the contestants of the compiler's benchmark to one result."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks import cell_zoo

TOLERANCE = 1e-3  # Of each array's largest element. Rounding adds up over hundreds of steps.
JUMP_MARGIN = 1e-4  # Well above what rounding moves a state by.


def difference(result: Any, reference: Any) -> float:
    """The largest in any array, as a share of that array's largest element. NaN is infinite."""
    shares = np.array(jax.tree.leaves(jax.tree.map(_share, result, reference)))
    return float(np.where(np.isnan(shares), np.inf, shares).max())


def _share(result: jax.Array, reference: jax.Array) -> float:
    if result.shape != reference.shape:
        return np.inf
    error = float(np.abs(np.asarray(result) - np.asarray(reference)).max())
    return error / (float(np.abs(np.asarray(reference)).max()) or 1.0)


def clear_of_jumps(
    cell: cell_zoo.Cell,
    distance_to_jump: Callable[[Any], jax.Array],
    inputs: np.ndarray,
    resets: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """`inputs`, drawn again at each step that takes the cell within `JUMP_MARGIN` of a jump.

    There rounding decides whether a unit fires, and two right programs part for the rest of a row.
    """

    def step(carry: Any, x: jax.Array) -> Any:
        carry, _ = cell.step(cell.params, carry, x)
        return carry, distance_to_jump(carry).min(axis=-1) < JUMP_MARGIN

    near_a_jump = jax.jit(lambda *steps: cell_zoo.scan_with_resets(step, cell.carry, *steps))
    inputs = inputs.copy()
    while (near := np.asarray(near_a_jump(inputs, resets))).any():
        first_in_row = near & (near.cumsum(axis=0) == 1)  # Drawing it again changes all after it.
        inputs[first_in_row] = rng.normal(size=inputs[first_in_row].shape)
    return inputs
