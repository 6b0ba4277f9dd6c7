"""Compares cuDNN on the device itself with a reference, before anything relies on it."""

import concurrent.futures
import dataclasses
import functools
import re
import threading
from typing import NamedTuple

import jax
import numpy as np

from jax_rnn._backends.cudnn import batch, comparison
from jax_rnn._backends.cudnn.calls import Algorithm, Job
from jax_rnn._backends.cudnn.runtime import Runtime
from jax_rnn._spec import GatedSpec
from jax_rnn._transforms.kernel import Operands, Results

_LENGTHS = (6, 2, 0, 6, 1, 5, 3, 4)
_UNITS = 128  # The most with which every algorithm trains every cell that it serves.
# How XLA, CUDA and cuDNN report a full device. `cudnnCreate` has several statuses for it.
_NO_MEMORY = re.compile(r"RESOURCE_EXHAUSTED|out of (device )?memory|ALLOC\w*_FAILED|cudnnCreate:")
# An error in a computation that has run before may surface as either.
_RUNTIME_ERRORS = (jax.errors.JaxRuntimeError, ValueError)


class Verdict(NamedTuple):
    """The outcome of one comparison. Each field is a reason, and all are None if it passed."""

    fault: str | None = None  # The results are wrong, or there are none.
    declined: str | None = None  # cuDNN did not run the algorithm asked for, so it is unproven.
    loses_nan: str | None = None  # The results are right unless the inputs hold a NaN.


class SelfCheck:
    """Remembers one verdict for each kind of cell, type and algorithm."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._verdicts: dict[tuple[Job, np.dtype], Verdict] = {}
        self._lock = threading.Lock()

    def verdict(self, job: Job, dtype: np.dtype) -> Verdict:
        """Runs the comparison, on every model of GPU in the process, unless it has run before.

        A verdict must never change, or a backward pass could be given a reserve that the scan or
        another algorithm left. So a lack of memory, which may pass, gives none: it raises.
        """
        key = (dataclasses.replace(job, spec=_small_spec(job)), dtype)
        with self._lock:
            if key not in self._verdicts:
                # JAX is tracing or lowering in this thread. A new one can compute.
                with concurrent.futures.ThreadPoolExecutor(1) as thread:
                    self._verdicts[key] = thread.submit(self._judge, *key).result()
            return self._verdicts[key]

    def _judge(self, job: Job, dtype: np.dtype) -> Verdict:
        version = self._runtime.version  # Loads the libraries.
        before, loses_nan = self._runtime.fallbacks().to_standard, None
        for device in self._runtime.devices:
            with (
                jax.default_device(device),
                jax.enable_x64(dtype == np.float64),
                jax.disable_jit(False),
                jax.debug_nans(False),
                jax.transfer_guard("allow"),
            ):
                found = _compare_despite_errors(job, dtype)
            subject = f"cuDNN {version} on {device.device_kind} ({dtype}, {job.algorithm.name})"
            if found.fault:
                return Verdict(f"{subject} failed its self-check: {found.fault}")
            if found.loses_nan:
                loses_nan = f"{subject} {found.loses_nan}"
        if self._runtime.fallbacks().to_standard > before and job.algorithm != Algorithm.STANDARD:
            reason = self._runtime.last_fallback()
            return Verdict(declined=f"{job.algorithm.name} was declined: {reason}")
        return Verdict(loses_nan=loses_nan)


def _small_spec(job: Job) -> GatedSpec:
    """A stack that asks the same of cuDNN as the job's, whatever its sizes."""
    spec = job.spec
    input_size, layers = (_UNITS, 1) if job.algorithm == Algorithm.PERSIST_STATIC else (24, 2)
    options = {n: getattr(spec, n) for n in ("bidirectional", "nonlinearity") if hasattr(spec, n)}
    if spec.carry_size != spec.hidden_size:
        options["proj_size"] = _UNITS // 2
    return type(spec)(input_size, _UNITS, layers, **options)


@functools.partial(jax.jit, static_argnums=0)
def _with_cudnn(job: Job, operands: Operands, cotangents: Results) -> comparison.Answer:
    inferred, _ = batch.forward(job, operands, has_holes=False, training=False)
    trained, reserve = batch.forward(job, operands, has_holes=False, training=True)
    gradients = batch.backward(
        job, operands, trained.outputs, reserve, cotangents, has_holes=False, for_weights=True
    )
    return comparison.Answer(inferred, trained, gradients)


def _compare(job: Job, dtype: np.dtype) -> Verdict:
    operands, cotangents = comparison.draw(job.spec, dtype, len(_LENGTHS), max(_LENGTHS))

    def answers(**changes: np.ndarray | None) -> tuple[comparison.Answer, comparison.Answer]:
        arguments = (operands._replace(**changes), cotangents)
        actual = jax.device_get(_with_cudnn(job, *arguments))
        with np.errstate(invalid="ignore"):
            return actual, comparison.expected(job.spec, *arguments)

    tolerance = comparison.TOLERANCES["tf32" if job.allow_tf32 else dtype.name]
    masks: dict[str, np.ndarray | None] = {"full": None}
    if job.algorithm == Algorithm.STANDARD:
        masks["ragged"] = np.arange(max(_LENGTHS)) < np.array(_LENGTHS)[:, None]
    for rows, mask in masks.items():
        for name, error in comparison.errors(job.spec, *answers(mask=mask)).items():
            if not error <= tolerance:
                return Verdict(f"with {rows} rows, {name} differs by {error:.2g}")

    # A ReLU written with `max` would swallow a NaN, and hide that training has diverged.
    inputs = operands.inputs.copy()
    inputs[0, 1, 0] = np.nan
    actual, desired = answers(inputs=inputs)
    got = np.isnan(np.array([actual.inference.outputs, actual.training.outputs], np.float64))
    want = np.isnan(desired.inference.outputs)
    if (got & ~want).any():
        return Verdict("a NaN in the inputs reaches outputs that do not depend on it")
    return Verdict(loses_nan="loses a NaN in the inputs" if (want & ~got).any() else None)


def _compare_despite_errors(job: Job, dtype: np.dtype) -> Verdict:
    """An error is a fault only if it comes twice, and not for lack of memory."""
    for _ in range(2):
        try:
            return _compare(job, dtype)
        except _RUNTIME_ERRORS as error:
            if _NO_MEMORY.search(text := str(error)):
                error.add_note("jax_rnn was checking cuDNN, and will try again on the next call.")
                raise
    return Verdict(text.strip().rstrip("."))
