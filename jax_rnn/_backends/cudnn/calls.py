"""The custom calls, on arrays in cuDNN's own layout. ffi/cudnn/handlers.cc is the other side."""

import dataclasses
import enum
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_rnn._backends.cudnn import runtime
from jax_rnn._backends.cudnn.cells import cell_of
from jax_rnn._spec import GatedSpec


class Algorithm(enum.IntEnum):
    """The values of `cudnnRNNAlgo_t` that we use."""

    STANDARD = 0
    PERSIST_STATIC = 1
    PERSIST_STATIC_SMALL_H = 3


@dataclasses.dataclass(frozen=True)
class Job:
    """A stack, and how cuDNN is to compute it."""

    spec: GatedSpec
    algorithm: Algorithm
    allow_tf32: bool


class Buffers(NamedTuple):
    """What both passes read."""

    x: Any  # [T, B, features]
    weights: Any  # The flat vector, with biases.
    states: tuple[Any, ...]  # h, then an LSTM's c, each [cells, B, features].
    lengths: Any  # [B] int32 in 1..T, or None, which spares the call a wait for the device.


def reserve_bytes_per_row(spec: GatedSpec, dtype: Any, steps: int) -> int:
    """Room for what cuDNN saves for its backward pass.

    Shapes are needed before there is a device to ask. The formula was fitted to cuDNN's answers,
    and the handlers compare it with the real answer on every call.
    """
    hidden = spec.hidden_size
    per_cell = cell_of(spec).saved_per_unit * hidden
    if spec.carry_size != hidden:
        per_cell += hidden + spec.carry_size
    between_layers = (spec.num_cells - spec.num_directions) * hidden
    padding = 512 + 32 * spec.num_cells
    return np.dtype(dtype).itemsize * steps * (spec.num_cells * per_cell + between_layers) + padding


def _attributes(job: Job, buffers: Buffers) -> dict[str, Any]:
    spec = job.spec
    return {
        "cell": np.int32(cell_of(spec).mode),
        "algorithm": np.int32(job.algorithm),
        "hidden_size": np.int32(spec.hidden_size),
        "carry_size": np.int32(spec.carry_size),
        "layers": np.int32(spec.num_layers),
        "directions": np.int32(spec.num_directions),
        "allow_tf32": job.allow_tf32,
        "ragged": buffers.lengths is not None,
    }


def _types(*arrays: Any) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]


def forward(job: Job, buffers: Buffers, *, training: bool) -> tuple[Any, tuple[Any, ...], Any]:
    """Returns y, the final states, and the reserve, which is None unless `training`."""
    (steps, batch, _), dtype = buffers.x.shape, buffers.x.dtype
    types = [jax.ShapeDtypeStruct((steps, batch, job.spec.output_size), dtype)]
    types += _types(*buffers.states)
    if training:
        row = reserve_bytes_per_row(job.spec, dtype, steps)
        types.append(jax.ShapeDtypeStruct((batch, row), np.uint8))
    call = jax.ffi.ffi_call(runtime.FORWARD if training else runtime.INFER, types)
    y, *states = call(*jax.tree.leaves(buffers), **_attributes(job, buffers))
    reserve = states.pop() if training else None
    return y, tuple(states), reserve


def backward(
    job: Job,
    buffers: Buffers,
    y: Any,
    reserve: Any,
    dy: Any,
    dstates: tuple[Any, ...],
    *,
    for_weights: bool,
) -> tuple[Any, Any, tuple[Any, ...]]:
    """Returns the gradients of x, of the weights (None unless `for_weights`) and of the states."""
    operands = jax.tree.leaves((buffers, y, dy, dstates, reserve))
    types = _types(reserve, buffers.x, *buffers.states, *([buffers.weights] if for_weights else []))
    # cuDNN overwrites the reserve. Told so, XLA copies it first if anything else still needs it.
    aliases = {len(operands) - 1: 0}
    call = jax.ffi.ffi_call(runtime.BACKWARD, types, input_output_aliases=aliases)
    _, dx, *rest = call(*operands, **_attributes(job, buffers))
    dweights = rest.pop() if for_weights else None
    return dx, dweights, tuple(rest)
