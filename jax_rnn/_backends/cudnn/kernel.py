"""cuDNN's fused multi-layer RNN as a `Kernel`: what it serves, and with which algorithm."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_rnn._backends import library
from jax_rnn._backends.cudnn import algorithms as cudnn_algorithms
from jax_rnn._backends.cudnn import batch as cudnn_batch
from jax_rnn._backends.cudnn.calls import Algorithm, Job, reserve_bytes_per_row
from jax_rnn._backends.cudnn.check import SelfCheck
from jax_rnn._backends.cudnn.runtime import Runtime
from jax_rnn._backends.kernel import Call, Gradients, Kernel, Operands, Results
from jax_rnn._flat import from_flat, to_flat
from jax_rnn._params import Params
from jax_rnn._spec import GRUSpec, LSTMSpec, Spec
from jax_rnn._transforms import groups

# JAX's matmul precisions that ask for no more than TF32 gives.
_TF32_PRECISIONS = (
    *(None, "default", "bfloat16", "high", "tensorfloat32"),
    *("TF32_TF32_F32", "BF16_BF16_BF16", "BF16_BF16_F32", "F16_F16_F16", "F16_F16_F32"),
)
_FIRST_VERSION_WITH_BFLOAT16 = 91300
_MAX_ELEMENTS = 2**31 - 1  # cuDNN's sizes and strides are 32 bits wide.


def _inexpressible(spec: Spec) -> str | None:
    for option in ("gate_fn", "activation_fn", "peephole", "proj_clip"):
        if getattr(spec, option, None):
            return f"cuDNN has no `{option}`"
    if isinstance(spec, GRUSpec) and not spec.reset_after:
        return "cuDNN's GRU has only `reset_after=True`"
    if isinstance(spec, LSTMSpec) and (spec.proj_size or 0) >= spec.hidden_size:
        return "cuDNN needs a `proj_size` below `hidden_size`"
    return None


def _each_group(run: Callable[..., Any], *arguments: Any) -> Any:
    """cuDNN takes one set of weights, and whole buffers."""
    if groups.count(arguments) > 1:
        return jax.lax.map(lambda group: run(*group), arguments)
    results = run(*jax.tree.map(lambda a: jnp.squeeze(a, 0), arguments))
    return jax.tree.map(lambda a: jnp.expand_dims(a, 0), results)


class CudnnKernel(Kernel):
    """Its weights are the flat vector, and its one residual is cuDNN's reserve."""

    name = "cudnn"
    fuses_layers = True
    max_steps = 65535
    separable = False

    def __init__(self, runtime: Runtime) -> None:
        self.platform = runtime.platform
        self.runtime = runtime
        self.self_check = SelfCheck(runtime)

    def unavailable(self) -> str | None:
        try:
            self.runtime.version  # noqa: B018  Loads the libraries.
        except library.Unavailable as error:
            return str(error)
        return None

    def refusal(self, call: Call) -> str | None:
        if reason := _inexpressible(call.spec):
            return reason
        if call.has_resets:
            return "cuDNN has no `resets`"
        if call.steps == 1 and call.implementation is None:
            return "a single step has no loop for cuDNN to fuse"
        if call.dtype == jnp.bfloat16 and not self.unavailable():
            version = self.runtime.version
            if version is not None and version < _FIRST_VERSION_WITH_BFLOAT16:
                return f"bfloat16 needs cuDNN 9.13, and this is version {version}"
            if any(gpu.capability < (8, 0) for gpu in self.runtime.gpus):
                return "bfloat16 needs a GPU of compute capability 8.0"
        return None

    def distrust(self, call: Call, operands: Operands) -> str | None:
        spec, (count, batch, steps, _) = call.spec, operands.inputs.shape
        rows = count * batch // groups.count(operands.weights)
        width = max(spec.input_size, spec.num_directions * spec.num_gates * spec.hidden_size)
        largest = max(rows * max(steps, spec.num_cells) * width, operands.weights.shape[1])
        if largest > _MAX_ELEMENTS:
            return (
                f"cuDNN would work on an array of {largest} elements, and takes {_MAX_ELEMENTS} "
                "(`checkpoint_every` or a smaller batch divides the work)"
            )
        # The standard algorithm stands behind the others, so it is always checked.
        for algorithm in (Algorithm.STANDARD, *self._candidates(call)):
            job = self._job(call, algorithm)
            if fault := self.self_check.verdict(job, self.compute_dtype(call)).fault:
                return fault
        return None

    def describe(self, call: Call) -> str:
        batch = math.prod(call.batch_shape)
        infers, trains = (self.choose(call, batch, training) for training in (False, True))
        algorithm = infers.algorithm.name
        if trains != infers:
            algorithm += f" ({trains.algorithm.name} for gradients)"
        tf32 = " with TF32 products" if infers.allow_tf32 else ""
        return f"cuDNN {self.runtime.version}, {algorithm}, {self.compute_dtype(call)}{tf32}"

    def compute_dtype(self, call: Call) -> np.dtype:
        return call.dtype if call.dtype.itemsize == 2 else call.state_dtype

    def pack(self, spec: Spec, params: Params | jax.Array) -> jax.Array:
        return to_flat(spec, params) if isinstance(params, tuple) else params

    def unpack(self, spec: Spec, weights: jax.Array) -> Params:
        return from_flat(spec, weights)

    def residual_types(self, call: Call, steps: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        size = reserve_bytes_per_row(call.spec, self.compute_dtype(call), steps)
        return (jax.ShapeDtypeStruct((size,), np.uint8),)

    def infer(self, call: Call, operands: Operands) -> Results:
        return self._forward(call, operands, training=False)[0]

    def forward(self, call: Call, operands: Operands) -> tuple[Results, tuple[jax.Array, ...]]:
        results, reserve = self._forward(call, operands, training=True)
        return results, (reserve,)

    def backward(
        self,
        call: Call,
        operands: Operands,
        outputs: jax.Array,
        residuals: tuple[jax.Array, ...],
        cotangents: Results,
        *,
        for_weights: bool,
        for_inputs: bool,
    ) -> Gradients:
        job = self.choose(call, operands.inputs.shape[1], training=True)
        run = functools.partial(
            cudnn_batch.backward, job, has_holes=call.has_mask, for_weights=for_weights
        )
        operands = operands._replace(weights=groups.repeat(operands.weights, len(outputs)))
        return _each_group(run, operands, outputs, residuals[0], cotangents)

    def choose(self, call: Call, batch: int, training: bool) -> Job:
        """The fastest algorithm that has shown itself right. The answer never changes."""
        for algorithm in self._candidates(call):
            job = self._job(call, algorithm)
            wins = cudnn_algorithms.wins(algorithm, call.spec, batch, training)
            if wins and not self.self_check.verdict(job, self.compute_dtype(call)).declined:
                return job
        return self._job(call, Algorithm.STANDARD)

    def _forward(self, call: Call, operands: Operands, *, training: bool) -> Any:
        job = self.choose(call, operands.inputs.shape[1], training)
        run = functools.partial(
            cudnn_batch.forward, job, has_holes=call.has_mask, training=training
        )
        return _each_group(run, operands)

    def _candidates(self, call: Call) -> list[Algorithm]:
        ragged, dtype = call.has_lengths or call.has_mask, self.compute_dtype(call)
        return cudnn_algorithms.candidates(call.spec, dtype, ragged, self.runtime.gpus)

    def _job(self, call: Call, algorithm: Algorithm) -> Job:
        allow_tf32 = self.compute_dtype(call) == np.float32 and call.precision in _TF32_PRECISIONS
        return Job(call.spec, algorithm, allow_tf32)
