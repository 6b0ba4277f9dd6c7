"""What the planner knows of a GPU."""

import os
from typing import NamedTuple

_KIB = 1024


class Card(NamedTuple):
    """A model of GPU, or a slice of one."""

    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int  # The most for one block.
    largest_cluster: int  # It may turn out smaller once a kernel is loaded.
    has_cooperative_launch: bool = True


def largest_cluster(capability: tuple[int, int]) -> int:
    """Of a card that has clusters. Only the data centre's go past the portable size."""
    return 16 if capability[0] in (9, 10) else 8


# For compiling where there is no GPU. A real one is asked.
KNOWN = {
    "a100": Card("A100", (8, 0), 108, 163 * _KIB, 1),
    "a10": Card("A10", (8, 6), 72, 99 * _KIB, 1),
    "l4": Card("L4", (8, 9), 58, 99 * _KIB, 1),
    "l40": Card("L40", (8, 9), 142, 99 * _KIB, 1),
    "rtx4090": Card("RTX 4090", (8, 9), 128, 99 * _KIB, 1),
    "h100": Card("H100", (9, 0), 132, 227 * _KIB, 16),
    "h200": Card("H200", (9, 0), 132, 227 * _KIB, 16),
    "b200": Card("B200", (10, 0), 148, 227 * _KIB, 16),
    "rtx5090": Card("RTX 5090", (12, 0), 170, 99 * _KIB, 8),
}


def named() -> Card | None:
    """The card that `JAX_RNN_CUDA_DEVICE` names."""
    name = os.environ.get("JAX_RNN_CUDA_DEVICE", "")
    if name and name.lower() not in KNOWN:
        raise ValueError(f"JAX_RNN_CUDA_DEVICE must be one of {', '.join(KNOWN)}, but is {name!r}.")
    return KNOWN.get(name.lower())
