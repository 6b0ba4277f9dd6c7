"""Where cuDNN's persistent algorithms, which keep the recurrent weights on chip, should win.

The limits are those that PyTorch arrived at by measurement. `make gpu-check` times them again.
"""

from collections.abc import Sequence

import numpy as np

from jax_rnn._backends.cudnn.calls import Algorithm
from jax_rnn._backends.cudnn.runtime import Gpu
from jax_rnn._spec import ElmanSpec, GRUSpec, Spec


def _small_h_limit(spec: Spec, training: bool) -> int:
    # cuDNN's backward pass has the lower limit, and both passes must use one algorithm.
    return (128 if training else 192) * (2 if isinstance(spec, ElmanSpec) else 1)


def _suits_static(spec: Spec, dtype: np.dtype, gpus: Sequence[Gpu]) -> bool:
    return (
        dtype == np.float16
        and spec.num_cells == 1
        and not isinstance(spec, GRUSpec)
        and spec.hidden_size <= 1024
        and spec.hidden_size % 128 == spec.input_size % 128 == 0
        and bool(gpus)
        and all(g.capability >= (8, 0) and g.capability != (8, 6) for g in gpus)
        and all(g.multiprocessors >= 98 for g in gpus)
    )


def candidates(spec: Spec, dtype: np.dtype, ragged: bool, gpus: Sequence[Gpu]) -> list[Algorithm]:
    """The persistent algorithms that some batch size and pass would use, best first."""
    if ragged or dtype == np.float64 or spec.carry_size != spec.hidden_size:
        return []
    found = []
    if spec.hidden_size <= _small_h_limit(spec, training=False):
        found.append(Algorithm.PERSIST_STATIC_SMALL_H)
    if _suits_static(spec, dtype, gpus):
        found.append(Algorithm.PERSIST_STATIC)
    return found


def wins(candidate: Algorithm, spec: Spec, batch: int, training: bool) -> bool:
    """Whether one of the `candidates` should beat the standard algorithm here."""
    if candidate == Algorithm.PERSIST_STATIC_SMALL_H:
        return spec.hidden_size <= _small_h_limit(spec, training)
    if isinstance(spec, ElmanSpec) and batch >= 96 and spec.hidden_size >= 896:
        return False
    return batch % 8 == 0 and batch <= 128
