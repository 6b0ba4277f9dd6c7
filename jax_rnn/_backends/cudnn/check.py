"""Compares cuDNN with the scan on the device itself, before anything relies on it."""

import concurrent.futures
import dataclasses
import functools
import threading
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_rnn._backends import xla
from jax_rnn._backends.cudnn import batch as cudnn_batch
from jax_rnn._backends.cudnn.calls import Algorithm, Job
from jax_rnn._backends.cudnn.runtime import Runtime
from jax_rnn._backends.kernel import Gradients, Operands, Results
from jax_rnn._flat import from_flat
from jax_rnn._params import build_carry, cell_shapes
from jax_rnn._spec import ElmanSpec, GRUSpec, LSTMSpec, Spec

_LENGTHS = (6, 2, 0, 6, 1, 5, 3, 4)
_CLIP = 0.5
# Bounds on |error| / |expected| for each array: far above rounding, far below a wrong equation.
_TOLERANCES = {"float16": 1e-2, "bfloat16": 6e-2, "tf32": 1e-2, "float32": 1e-4, "float64": 1e-9}


class Verdict(NamedTuple):
    """The outcome of one comparison."""

    fault: str | None = None  # What went wrong.
    declined: bool = False  # cuDNN did not run the algorithm asked for, so it is unproven.


class SelfCheck:
    """Remembers one verdict for each kind of cell, type and algorithm."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._verdicts: dict[tuple[Job, np.dtype], Verdict] = {}
        self._lock = threading.Lock()

    def verdict(self, job: Job, dtype: np.dtype) -> Verdict:
        """Runs the comparison, on every model of GPU in the process, unless it has run before."""
        key = (dataclasses.replace(job, spec=_small_spec(job)), dtype)
        with self._lock:
            if key not in self._verdicts:
                # JAX is tracing or lowering in this thread. A new one can compute.
                with concurrent.futures.ThreadPoolExecutor(1) as thread:
                    self._verdicts[key] = thread.submit(self._judge, *key).result()
            return self._verdicts[key]

    def _judge(self, job: Job, dtype: np.dtype) -> Verdict:
        before = self._runtime.fallbacks().to_standard
        for device in self._runtime.devices:
            with (
                jax.default_device(device),
                jax.enable_x64(dtype == np.float64),
                jax.disable_jit(False),
                jax.debug_nans(False),
                jax.transfer_guard("allow"),
            ):
                try:
                    fault = _find_fault(job, dtype)
                except (jax.errors.JaxRuntimeError, ValueError) as error:
                    fault = str(error).strip().rstrip(".")
            if fault:
                return Verdict(
                    f"cuDNN {self._runtime.version} failed a comparison with the scan on "
                    f"{device.device_kind} ({dtype}, {job.algorithm.name}): {fault}"
                )
        lost = self._runtime.fallbacks().to_standard > before
        return Verdict(declined=lost and job.algorithm != Algorithm.STANDARD)


def _small_spec(job: Job) -> Spec:
    """A stack that asks the same of cuDNN as the job's, whatever its sizes."""
    spec, both = job.spec, job.spec.bidirectional
    sizes = (128, 128, 1) if job.algorithm == Algorithm.PERSIST_STATIC else (24, 32, 2)
    if isinstance(spec, LSTMSpec):
        projection = None if spec.proj_size is None else 16
        clip = None if spec.cell_clip is None else _CLIP
        return LSTMSpec(*sizes, bidirectional=both, proj_size=projection, cell_clip=clip)
    if isinstance(spec, GRUSpec):
        return GRUSpec(*sizes, bidirectional=both)
    return ElmanSpec(*sizes, bidirectional=both, nonlinearity=spec.nonlinearity)


def _draw_weights(rng: np.random.Generator, spec: Spec) -> np.ndarray:
    """Random weights. Where the cell has a kink, they keep every unit well to one side of it.

    Otherwise rounding would carry a unit across, and change its gradient altogether.
    """
    odd = np.arange(spec.hidden_size) % 2
    sides = None
    if isinstance(spec, ElmanSpec) and spec.nonlinearity == "relu":
        sides = 4.0 * odd - 2
    elif isinstance(spec, LSTMSpec) and spec.cell_clip is not None:
        # Odd units take in enough to reach the clip at once, and even ones never do.
        sign = rng.choice([-1, 1], spec.hidden_size)
        sides = np.concatenate([6 * odd - 3, 0 * odd, 3 * odd * sign, 0 * odd])
    scale = 0.7 if sides is None else 0.15
    shapes = [shape for cell in cell_shapes(spec) for shape in _matrices(cell)]
    matrices = [rng.normal(0, scale * shape[1] ** -0.5, shape).ravel() for shape in shapes]
    biases = rng.normal(0, scale / 2, (spec.num_cells, 2, spec.num_gates * spec.hidden_size))
    biases[:, 0] += 0 if sides is None else sides
    return np.concatenate([*matrices, biases.ravel()])


def _matrices(cell: dict[str, Any]) -> list[Any]:
    return [cell[name] for name in ("w_ih", "w_hh", "w_hr") if name in cell]


def _draw(spec: Spec, dtype: np.dtype) -> tuple[Operands, Results]:
    """Operands without a mask, and cotangents."""
    rng = np.random.default_rng(0)

    def uniform(bound: float, *shape: int) -> Any:
        return rng.uniform(-bound, bound, (len(_LENGTHS), *shape)).astype(dtype)

    weights, steps = _draw_weights(rng, spec).astype(dtype), max(_LENGTHS)
    carry = build_carry(spec, functools.partial(uniform, _CLIP / 2))
    cotangents = build_carry(spec, functools.partial(uniform, 1))
    operands = Operands(weights, uniform(1.5, steps, spec.input_size), carry, None, None)
    return operands, Results(cotangents, uniform(1, steps, spec.output_size))


def _by_name(spec: Spec, inferred: Results, trained: Results, gradients: Gradients) -> Any:
    return {
        "result of inference": inferred,
        "result of training": trained,
        "gradient": gradients._replace(weights=from_flat(spec, gradients.weights)),
    }


@functools.partial(jax.jit, static_argnums=0)
def _with_scan(spec: Spec, operands: Operands, cotangents: Results) -> Any:
    def run(weights: Any, inputs: Any, carry: Any) -> Results:
        return Results(*xla.run(spec, from_flat(spec, weights), inputs, carry, operands.mask, None))

    with jax.default_matmul_precision("highest"):
        results, pull_back = jax.vjp(run, *operands[:3])
        return _by_name(spec, results, results, Gradients(*pull_back(cotangents)))


@functools.partial(jax.jit, static_argnums=0)
def _with_cudnn(job: Job, operands: Operands, cotangents: Results) -> Any:
    inferred, _ = cudnn_batch.forward(job, operands, has_holes=False, training=False)
    trained, reserve = cudnn_batch.forward(job, operands, has_holes=False, training=True)
    gradients = cudnn_batch.backward(
        job, operands, trained.outputs, reserve, cotangents, has_holes=False, for_weights=True
    )
    return _by_name(job.spec, inferred, trained, gradients)


def _run_both(job: Job, operands: Operands, cotangents: Results) -> tuple[Any, Any]:
    # One compiled scan serves with and without lengths, and for all types up to float32.
    mask = np.ones(operands.inputs.shape[:2], bool) if operands.mask is None else operands.mask
    wide = np.float64 if operands.inputs.dtype == np.float64 else np.float32
    widened = jax.tree.map(lambda a: a.astype(wide), (operands._replace(mask=None), cotangents))
    expected = _with_scan(job.spec, widened[0]._replace(mask=mask), widened[1])
    actual = _with_cudnn(job, operands, cotangents)
    return jax.tree.map(lambda a: np.asarray(a).astype(np.float64), (actual, expected))


def _difference(actual: Any, expected: Any, tolerance: float) -> str | None:
    for name, arrays in actual.items():
        pairs = zip(jax.tree.leaves_with_path(arrays), jax.tree.leaves(expected[name]), strict=True)
        for (path, got), want in pairs:
            error = np.linalg.norm(got - want) / np.linalg.norm(want)
            if not error <= tolerance:
                return f"the {name} differs by {error:.2g} in {jax.tree_util.keystr(path)[1:]}"
    return None


def _find_fault(job: Job, dtype: np.dtype) -> str | None:
    operands, cotangents = _draw(job.spec, dtype)
    tolerance = _TOLERANCES["tf32" if job.allow_tf32 else dtype.name]
    masks: list[Any] = [None]
    if job.algorithm == Algorithm.STANDARD:
        masks.append(np.arange(max(_LENGTHS)) < np.array(_LENGTHS)[:, None])
    for mask in masks:
        both = _run_both(job, operands._replace(mask=mask), cotangents)
        if fault := _difference(*both, tolerance):
            return fault

    # A ReLU or a clip written with `max` would swallow a NaN, and hide that training has diverged.
    inputs = operands.inputs.copy()
    inputs[0, 1, 0] = np.nan
    actual, expected = _run_both(job, operands._replace(inputs=inputs), cotangents)
    for name in ("result of inference", "result of training"):
        if not np.array_equal(np.isnan(actual[name].outputs), np.isnan(expected[name].outputs)):
            return "a NaN in the inputs does not reach the same outputs"
    return None
