"""cuDNN's fused multi-layer RNN as a `Kernel`: what it serves, and with which algorithm."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_rnn._backends import library
from jax_rnn._backends.cudnn import algorithms, batch, cells
from jax_rnn._backends.cudnn.calls import Algorithm, Job, reserve_bytes_per_row
from jax_rnn._backends.cudnn.check import SelfCheck, Verdict
from jax_rnn._backends.cudnn.runtime import Runtime
from jax_rnn._backends.layer_kernel import LayerKernel
from jax_rnn._engine.call import Call
from jax_rnn._params import Params
from jax_rnn._spec import GatedSpec, Spec
from jax_rnn._transforms import groups
from jax_rnn._transforms.kernel import Operands, PerOperand, Results
from jax_rnn._weights.flat import from_flat, to_flat

# JAX's matmul precisions that ask for no more than TF32 gives.
_TF32_PRECISIONS = (
    *(None, "default", "bfloat16", "high", "tensorfloat32"),
    *("TF32_TF32_F32", "BF16_BF16_BF16", "BF16_BF16_F32", "F16_F16_F16", "F16_F16_F32"),
)
_FIRST_VERSION_WITH_BFLOAT16 = 91300
_MAX_ELEMENTS = 2**31 - 1  # cuDNN's sizes and strides are 32 bits wide.


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _each_group(run: Callable[..., Any], *arguments: Any) -> Any:
    """cuDNN takes one set of weights, and whole buffers."""
    if groups.count(arguments) > 1:
        return jax.lax.map(lambda group: run(*group), arguments)
    results = run(*jax.tree.map(lambda a: jnp.squeeze(a, 0), arguments))
    return jax.tree.map(lambda a: jnp.expand_dims(a, 0), results)


def _gated(call: Call) -> GatedSpec:
    assert isinstance(call.spec, GatedSpec)  # `refusal` has turned the others away.
    return call.spec


class CudnnKernel(LayerKernel):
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
        if reason := cells.inexpressible(call.spec):
            return reason
        if call.is_packed or call.settings.product_dtype:
            return "cuDNN takes neither packed weights nor a `product_dtype`"
        if call.has_resets:
            return "cuDNN has no `resets`"
        if call.settings.steps == 1 and call.implementation is None:
            return "a single step has no loop for cuDNN to fuse"
        if call.dtype == jnp.bfloat16 and not self.unavailable():
            version = self.runtime.version
            if version is not None and version < _FIRST_VERSION_WITH_BFLOAT16:
                return f"bfloat16 needs cuDNN 9.13, and this is version {version}"
            if any(gpu.capability < (8, 0) for gpu in self.runtime.gpus):
                return "bfloat16 needs a GPU of compute capability 8.0"
        return None

    def distrust(self, call: Call, operands: Operands) -> str | None:
        spec, (count, size, steps, _) = _gated(call), operands.inputs.shape
        rows = count * size // groups.count(operands.weights)
        width = max(spec.input_size, spec.num_directions * spec.num_gates * spec.hidden_size)
        largest = max(rows * max(steps, spec.num_cells) * width, operands.weights.shape[1])
        if largest > _MAX_ELEMENTS:
            return (
                f"cuDNN would work on an array of {largest} elements, and takes {_MAX_ELEMENTS} "
                "(`checkpoint_every` or a smaller batch divides the work)"
            )
        # The standard algorithm stands behind the others, so only its faults rule cuDNN out.
        standard = self._verdict(call, Algorithm.STANDARD)
        if standard.fault or (standard.loses_nan and call.implementation is None):
            return standard.fault or standard.loses_nan
        if standard.loses_nan:
            _warn_once(f'{standard.loses_nan}. Only implementation="cudnn" makes jax_rnn use it.')
        # These are checked now, since `choose` may be called from inside XLA's compiler.
        for algorithm in self._candidates(call):
            if fault := self._verdict(call, algorithm).fault:
                _warn_once(f"jax_rnn does without one of cuDNN's faster algorithms: {fault}.")
        return None

    def describe(self, call: Call) -> str:
        rows = math.prod(call.settings.batch_shape)
        infers, trains = (self.choose(call, rows, training) for training in (False, True))
        algorithm = infers.algorithm.name
        if trains != infers:
            algorithm += f" ({trains.algorithm.name} for gradients)"
        tf32 = " with TF32 products" if infers.allow_tf32 else ""
        line = f"cuDNN {self.runtime.version}, {algorithm}, {self.compute_dtype(call)}{tf32}"
        objections = (self._objection(call, candidate) for candidate in self._candidates(call))
        return " ".join("; ".join([line, *filter(None, objections)]).split())

    def compute_dtype(self, call: Call) -> np.dtype:
        return call.dtype if call.dtype.itemsize == 2 else call.state_dtype

    def pack(self, spec: Spec, params: Params | jax.Array) -> jax.Array:
        return to_flat(spec, params) if isinstance(params, tuple) else params

    def unpack(self, spec: Spec, weights: jax.Array) -> Params:
        return from_flat(spec, weights)

    def residual_types(self, call: Call, steps: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        size = reserve_bytes_per_row(_gated(call), self.compute_dtype(call), steps)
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
        wanted: PerOperand,
    ) -> PerOperand:
        job = self.choose(call, operands.inputs.shape[1], training=True)
        run = functools.partial(
            batch.backward, job, has_holes=call.has_mask, for_weights=any(wanted.weights)
        )
        operands = operands._replace(weights=groups.repeat(operands.weights, len(outputs)))
        return _each_group(run, operands, outputs, residuals[0], cotangents)

    def choose(self, call: Call, rows: int, training: bool) -> Job:
        """The fastest algorithm that has shown itself right. The answer never changes."""
        for algorithm in self._candidates(call):
            wins = algorithms.wins(algorithm, _gated(call), rows, training)
            if wins and not self._objection(call, algorithm):
                return self._job(call, algorithm)
        return self._job(call, Algorithm.STANDARD)

    def _forward(self, call: Call, operands: Operands, *, training: bool) -> Any:
        job = self.choose(call, operands.inputs.shape[1], training)
        run = functools.partial(batch.forward, job, has_holes=call.has_mask, training=training)
        return _each_group(run, operands)

    def _candidates(self, call: Call) -> list[Algorithm]:
        ragged, dtype = call.has_lengths or call.has_mask, self.compute_dtype(call)
        return algorithms.candidates(_gated(call), dtype, ragged, self.runtime.gpus)

    def _verdict(self, call: Call, algorithm: Algorithm) -> Verdict:
        return self.self_check.verdict(self._job(call, algorithm), self.compute_dtype(call))

    def _objection(self, call: Call, algorithm: Algorithm) -> str | None:
        """Why a persistent algorithm is not used where it would win, or None."""
        return next(filter(None, self._verdict(call, algorithm)), None)

    def _job(self, call: Call, algorithm: Algorithm) -> Job:
        allow_tf32 = self.compute_dtype(call) == np.float32 and call.precision in _TF32_PRECISIONS
        return Job(_gated(call), algorithm, allow_tf32)
