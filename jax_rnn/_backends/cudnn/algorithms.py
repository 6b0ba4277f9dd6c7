"""Where cuDNN's persistent algorithms, which keep the recurrent weights on chip, should win.

The limits are those that PyTorch arrived at by measurement. `make gpu-check` times them again.
"""

from collections.abc import Sequence

import numpy as np

from jax_rnn._backends.cudnn.calls import Algorithm
from jax_rnn._backends.cudnn.cells import cell_of
from jax_rnn._backends.cudnn.runtime import Gpu
from jax_rnn._spec import GatedSpec


def _suits_static(spec: GatedSpec, dtype: np.dtype, gpus: Sequence[Gpu]) -> bool:
    return (
        dtype == np.float16
        and spec.num_cells == 1
        and spec.hidden_size <= max(cell_of(spec).static_units)
        and spec.hidden_size % 128 == spec.input_size % 128 == 0
        and bool(gpus)
        and all(g.capability >= (8, 0) and g.capability != (8, 6) for g in gpus)
        and all(g.multiprocessors >= 98 for g in gpus)
    )


def candidates(
    spec: GatedSpec, dtype: np.dtype, ragged: bool, gpus: Sequence[Gpu]
) -> list[Algorithm]:
    """The persistent algorithms that some batch size and pass would use, best first."""
    if ragged or dtype == np.float64 or spec.carry_size != spec.hidden_size:
        return []
    found = []
    if spec.hidden_size <= max(cell_of(spec).small_h_units):
        found.append(Algorithm.PERSIST_STATIC_SMALL_H)
    if _suits_static(spec, dtype, gpus):
        found.append(Algorithm.PERSIST_STATIC)
    return found


def wins(candidate: Algorithm, spec: GatedSpec, batch: int, training: bool) -> bool:
    """Whether one of the `candidates` should beat the standard algorithm here."""
    cell = cell_of(spec)
    if candidate == Algorithm.PERSIST_STATIC_SMALL_H:
        # Between the two limits PyTorch trains with a persistent forward pass and a standard
        # backward one. Our handlers give a reserve only to the algorithm that wrote it, so both
        # passes are standard there. The case "between" in benchmarks/gpu.py times the difference.
        forward, backward = cell.small_h_units
        return spec.hidden_size <= (backward if training else forward)
    few_rows, many_rows = cell.static_units
    fits = spec.hidden_size <= (few_rows if batch < 96 else many_rows)
    return fits and batch % 8 == 0 and batch <= 128
