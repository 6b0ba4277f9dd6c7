"""Asks a real GPU what cuDNN's header and documentation leave open, one question a process.

A probe exits with an error where the answer breaks something that jax_rnn relies on.
"""

import argparse
import ctypes
import functools
import itertools
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jax_rnn
from benchmarks.gpu import raw
from jax_rnn import ElmanSpec, GRUSpec, LSTMSpec
from jax_rnn._backends import cudnn, library
from jax_rnn._backends.cudnn import algorithms, calls
from jax_rnn._backends.cudnn.calls import Algorithm, Job
from jax_rnn._spec import GatedSpec

SMALL = Job(LSTMSpec(16, 32, 2, bidirectional=True), Algorithm.STANDARD, allow_tf32=False)
LENGTHS = np.array([7, 2, 5, 1])


def numbers(**cells: GatedSpec) -> bool:
    """Values, gradients and NaN against the reference, for every type and algorithm that we use."""
    faults = 0
    types = [(name, False) for name in (*raw.types(), "float64")] + [("float32", True)]
    for (cell, spec), (name, tf32) in itertools.product(cells.items(), types):
        dtype, gpus = jnp.dtype(name), raw.runtime().gpus
        for algorithm in (
            Algorithm.STANDARD,
            *algorithms.candidates(spec, dtype, False, gpus),
        ):
            verdict = cudnn.KERNEL.self_check.verdict(Job(spec, algorithm, tf32), dtype)
            outcome = next(filter(None, verdict), "agrees")
            wrong = bool(verdict.fault or verdict.loses_nan)
            subject = f"{cell}, {'TF32' if tf32 else name}, {algorithm.name}"
            print(f"{'FAILED ' * wrong}{subject}: {outcome}")
            faults += wrong
    return not faults


def _acceptance(job: Job, buffers: Any) -> str:
    last_reason = raw.runtime().last_fallback
    try:
        if raw.run(raw.infer, job, buffers)[1].to_standard:
            return f"declined ({last_reason()})"
        if not any(fallbacks := raw.run(raw.train, job, buffers)[1]):
            return "runs"
        reason, size = last_reason(), calls.reserve_bytes_per_row
        with mock.patch.object(calls, "reserve_bytes_per_row", lambda *a: 8 * size(*a) + 2**20):
            if not any(raw.run(raw.train, job, buffers)[1]):
                return f"has too small a reserve ({reason})"
    except jax.errors.JaxRuntimeError as error:
        return f"fails ({error})"
    return f"{'inference only' if fallbacks.to_standard else 'no backward pass'} ({reason})"


def acceptance(algorithm: Algorithm) -> bool:
    """Which shapes an algorithm takes, and whether our reserve is large enough for them."""
    shapes: list[tuple[str, GatedSpec, int, Any]] = [
        ("LSTM 17, 3 layers, both ways", LSTMSpec(5, 17, 3, bidirectional=True), 3, None),
        ("LSTM 128", LSTMSpec(128, 128), 8, None),
        ("LSTM 128, ragged", LSTMSpec(128, 128), 4, LENGTHS),
        ("LSTM 128, batch 1000", LSTMSpec(128, 128), 1000, None),
        ("LSTM 192", LSTMSpec(128, 192), 8, None),
        ("LSTM 1024", LSTMSpec(128, 1024), 8, None),
        ("LSTM 64 projected to 24", LSTMSpec(5, 64, 2, proj_size=24), 3, None),
        ("GRU 128, 2 layers", GRUSpec(5, 128, 2), 1, None),
        ("Elman 256", ElmanSpec(128, 256), 8, None),
        ("Elman 384", ElmanSpec(128, 384), 8, None),
    ]
    faults = 0
    for name, spec, batch, lengths in shapes if raw.on_gpu() else shapes[:1]:
        row = {
            dtype: _acceptance(Job(spec, algorithm, True), raw.draw(spec, dtype, batch, 7, lengths))
            for dtype in raw.types()
        }
        if algorithm == Algorithm.STANDARD:
            wrong = set(row.values()) != {"runs"}
        else:  # Most of these shapes are beyond a persistent algorithm, and never given to it.
            wrong = any(answer.startswith("has too small") for answer in row.values())
        answers = ", ".join(f"{dtype} {answer}" for dtype, answer in row.items())
        print(f"{'FAILED ' * wrong}{name}: {answers}")
        faults += wrong
    return not faults


def zero_lengths(lengths: list[int]) -> bool:
    """What cuDNN does with empty rows, which jax_rnn never gives it."""
    buffers = raw.draw(SMALL.spec, "float32", len(lengths), 7, lengths)
    try:
        raw.run(raw.infer, SMALL, buffers)
        print("Inference runs.")
        results = raw.run(raw.train, SMALL, buffers)[0]
    except jax.errors.JaxRuntimeError as error:
        print(f"It fails: {error}")
    else:
        kept = np.array_equal(results["states"][0][:, 1], buffers.states[0][:, 1])
        print(f"Training runs. The empty row keeps its state: {kept}.")
    return True


def padding() -> bool:
    """What cuDNN writes to padding and reads from it. jax_rnn zeroes it both ways."""
    buffers = raw.draw(SMALL.spec, "float32", len(LENGTHS), 7, LENGTHS)
    skipped = np.arange(7)[:, None] >= LENGTHS
    dy = np.ones((*skipped.shape, SMALL.spec.output_size), np.float32)
    # Freed at once, so that memory which cuDNN leaves unwritten is likely to hold NaN.
    jax.block_until_ready([jnp.full(buffers.x.shape, np.nan) for _ in range(256)])
    results = raw.run(raw.train, SMALL, buffers, dy)[0]
    for name in ("y", "dx"):
        print(f"The padding of {name} is zero: {not results[name][skipped].any()}.")

    def spoil(array: np.ndarray) -> np.ndarray:
        return np.where(skipped[..., None], np.float32(np.nan), array)

    spoiled = {"x": (buffers._replace(x=spoil(buffers.x)), dy), "dy": (buffers, spoil(dy))}
    for source, arguments in spoiled.items():
        results = raw.run(raw.train, SMALL, *arguments)[0]
        results.update({name: results[name][~skipped] for name in ("y", "dx")})
        leaks = [
            n
            for n, tree in results.items()
            if any(np.isnan(a).any() for a in jax.tree.leaves(tree))
        ]
        print(f"NaN in the padding of {source} reaches: {', '.join(leaks) or 'nothing'}.")
    return True


def repeatability(repeats: int = 20) -> bool:
    """Whether the same call gives the same bits."""
    print(f"CUBLAS_WORKSPACE_CONFIG={os.environ.get('CUBLAS_WORKSPACE_CONFIG', '(unset)')}")
    spec, size = LSTMSpec(64, 128, 2, bidirectional=True), (32, 50) if raw.on_gpu() else (1, 2)
    for dtype, algorithm in itertools.product(
        raw.types(), (Algorithm.STANDARD, Algorithm.PERSIST_STATIC_SMALL_H)
    ):
        run = jax.jit(functools.partial(raw.train, Job(spec, algorithm, True)))
        buffers = raw.draw(spec, dtype, *size)
        results = (jax.tree.leaves(jax.device_get(run(buffers))) for _ in range(repeats))
        distinct = {b"".join(leaf.tobytes() for leaf in leaves) for leaves in results}
        print(f"{dtype}, {algorithm.name}: {len(distinct)} distinct results in {repeats} runs")
    return True


def alignment() -> bool:
    """Whether cuDNN takes pointers that are off by one element. XLA's never are."""
    nvidia, driver = map(ctypes.CDLL, raw.runtime().libraries)
    pointer, size, default_stream = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p(1)
    steps, batch, width = 7, 8, 64
    spec = ElmanSpec(width, width)
    buffers = raw.draw(spec, "float32", batch, steps)

    def call(name: str, *arguments: Any) -> None:
        if status := getattr(nvidia if name.startswith("cudnn") else driver, name)(*arguments):
            raise RuntimeError(f"{name} returned {status}")

    def create(kind: str) -> Any:
        call(f"cudnnCreate{kind}", ctypes.byref(made := pointer()))
        return made

    def ints(*values: int) -> Any:
        return (ctypes.c_int * len(values))(*values)

    handle, rnn, data, state = map(
        create, ("", "RNNDescriptor", "RNNDataDescriptor", "TensorDescriptor")
    )
    call("cudnnSetStream", handle, default_stream)
    # Standard algorithm, tanh, two biases, one way, linear input, float32 without TF32, one layer.
    call("cudnnSetRNNDescriptor_v8", rnn, 0, 1, 2, 0, 0, 0, 0, 3, width, width, width, 1, None, 0)
    call("cudnnSetRNNDataDescriptor", data, 0, 1, steps, batch, width, ints(*[steps] * batch), None)
    call(
        "cudnnSetTensorNdDescriptor",
        state,
        0,
        3,
        ints(1, batch, width),
        ints(batch * width, width, 1),
    )
    call(
        "cudnnGetRNNTempSpaceSizes",
        handle,
        rnn,
        0,
        data,
        ctypes.byref(needed := size()),
        ctypes.byref(size()),
    )

    def outputs(offset: int) -> np.ndarray:
        host = (buffers.x, np.zeros_like(buffers.x), buffers.weights)
        arrays = [jnp.array(np.pad(array.ravel(), (offset, 0))) for array in host]
        work = jnp.zeros(needed.value + 1, np.uint8)
        jax.block_until_ready((arrays, work))
        x, y, w = (pointer(array.unsafe_buffer_pointer() + 4 * offset) for array in arrays)
        states = (state, None, None) * 2
        memory = (size(buffers.weights.nbytes), w, needed, pointer(work.unsafe_buffer_pointer()))
        call(
            "cudnnRNNForward",
            handle,
            rnn,
            0,
            None,
            data,
            x,
            data,
            y,
            *states,
            *memory,
            size(0),
            None,
        )
        call("cuStreamSynchronize", default_stream)
        return np.asarray(arrays[1])[offset:]

    aligned = outputs(0)
    try:
        error = np.abs(outputs(1) - aligned).max() / np.abs(aligned).max()
        print(f"It runs, and its outputs differ from the aligned ones by {error:.2g}.")
    except RuntimeError as failure:
        print(f"It fails: {failure}.")
    return True


def graphs() -> bool:
    """Whether our calls, which stay outside CUDA graphs, are right among captured ones."""
    spec = SMALL.spec
    flat = raw.draw(spec, "float32", 1, 1).weights

    @functools.partial(jax.jit, static_argnums=3)
    @jax.grad
    def gradient(flat: Any, inputs: Any, lengths: Any, implementation: Any) -> Any:
        def body(total: Any, x: Any) -> Any:
            options = {"seq_lengths": lengths, "implementation": implementation}
            return total + jnp.sin(jax_rnn.rnn(spec, flat, jnp.tanh(x), **options)[1]).sum(), None

        return jax.lax.scan(body, 0.0, inputs)[0]

    rng, errors = np.random.default_rng(0), []
    with jax.default_matmul_precision("highest"):
        for _ in range(5):
            inputs = rng.standard_normal((3, 4, 7, spec.input_size), np.float32)
            lengths = rng.integers(0, 8, 4, np.int32)
            got, want = (gradient(flat, inputs, lengths, name) for name in ("cudnn", "xla"))
            errors.append(np.linalg.norm(got - want) / np.linalg.norm(want))
    print(
        f"Over 5 replays with new data, gradients differ from the scan's by {np.max(errors):.2g}."
    )
    return bool(np.max(errors) < 1e-4)


def plugin() -> bool:
    """Whether the plugin takes our handlers and gives them scratch, and they are the default."""
    runtime = raw.runtime()
    built = divmod(runtime.handlers.jax_rnn_ffi_version(), 1000)
    print(f"{runtime.devices[0].device_kind}, {runtime.gpus[0]}, cuDNN {runtime.version}")
    print(
        f"JAX {jax.__version__} has FFI {library.runtime_ffi_version()}; we were built for {built}."
    )
    buffers = raw.draw(SMALL.spec, "float32", 4, 7)
    finite = np.isfinite(raw.run(raw.train, SMALL, buffers)[0]["dw"]).all()
    print(f"Both passes ran with their workspace from XLA's allocator; finite: {finite}.")
    line = jax_rnn.explain(SMALL.spec, buffers.weights, buffers.x, time_major=True)
    print(f"By default: {line}")
    return bool(finite) and line.startswith("cudnn")


PROBES: dict[str, Callable[[], bool]] = {
    "numbers-lstm": lambda: numbers(LSTM=LSTMSpec(128, 128), GRU=GRUSpec(128, 128)),
    "numbers-projection": lambda: numbers(projection=LSTMSpec(128, 128, proj_size=64)),
    "numbers-elman": lambda: numbers(
        tanh=ElmanSpec(128, 128), relu=ElmanSpec(128, 128, nonlinearity="relu")
    ),
    "accepts-standard": lambda: acceptance(Algorithm.STANDARD),
    "accepts-small-h": lambda: acceptance(Algorithm.PERSIST_STATIC_SMALL_H),
    "accepts-static": lambda: acceptance(Algorithm.PERSIST_STATIC),
    "one-empty-row": lambda: zero_lengths([7, 0, 3]),
    "all-rows-empty": lambda: zero_lengths([0, 0, 0]),
    "padding": padding,
    "repeatability": repeatability,
    "alignment": alignment,
    "graphs": graphs,
    "plugin": plugin,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("probe", choices=PROBES)
    raise SystemExit(0 if PROBES[parser.parse_args().probe]() else 1)
