"""Every number by which the planner chooses. None can make a result wrong.

Each is marked as measured or estimated. `python -m benchmarks.gpu.planner` measures the times on a
card. The estimates are from published instruction rates for an H100, and no GPU has checked them.
"""

from typing import NamedTuple


class Times(NamedTuple):
    """Nanoseconds, for one of each thing that `planner.work_of` counts in a step."""

    barrier: float
    cluster_exchange: float
    mail_exchange: float
    cluster_kilobyte: float  # That a block receives.
    mail_kilobyte: float
    shared_kilobyte: float  # That a block reads from its shared memory.
    tensor_fragment: float  # One `mma` in each warp.
    float32_fragment: float  # The same work without tensor cores.
    element: float  # One operation on one element in each thread.


TIMES = Times(  # All estimated.
    barrier=40,
    cluster_exchange=200,
    mail_exchange=1500,
    cluster_kilobyte=25,
    mail_kilobyte=25,
    shared_kilobyte=5,
    tensor_fragment=6,
    float32_fragment=40,
    element=5,
)

# Measured with NVRTC 12 and 13 on the cells of benchmarks/cell_zoo.py: the registers that a thread
# needs beside weights, sums and planes, and how many more to leave it after a kernel has spilled.
SPARE_REGISTERS, MORE_AFTER_A_SPILL = 64, 32
MOST_BUILDS = 4  # Estimated: so many fit in the time that compiling may take.
MOST_ELEMENTS = 4096  # Estimated for the same reason: operations on elements in a thread's step.

CLUSTER_SHARE = 0.85  # Estimated: of the multiprocessors, those that whole clusters can use.
LONE_BLOCKS_AT_ONCE = 4  # Estimated: on a multiprocessor, if the step has no product.
STEPS_OF_PREFETCH = 4  # Estimated: between asking for a step's inputs and loading them.
