"""Tries a kind of kernel on the device itself, before anything relies on it.

The trial has every way in which values cross between threads. Its numbers are small integers, which
every format holds, so the result must equal NumPy's exactly. A wrong number changes the rest.
"""

import concurrent.futures
import functools
import threading
import warnings

import jax
import numpy as np

from jax_rnn._backends.cuda.cutting import cut_into_planes
from jax_rnn._backends.cuda.formats import Format
from jax_rnn._backends.cuda.launch import Run, launch
from jax_rnn._backends.cuda.layout import Layout, Link, Plan
from jax_rnn._backends.cuda.nvrtc import CompileError
from jax_rnn._backends.cuda.planner import Batch
from jax_rnn._backends.cuda.runtime import Built, Runtime
from jax_rnn._compiler.ir import nodes as ir
from jax_rnn._compiler.ir.nodes import Node
from jax_rnn._compiler.ir.program import Sweep
from jax_rnn._compiler.ir.shared import Matrix, Shared
from jax_rnn._compiler.passes.scheduling import schedule

_BATCH, _STEPS, _UNITS, _WIDE, _MODULUS = Batch(2, 11), 9, 40, 200, 7
_FLOAT = np.dtype(np.float32)


class SelfCheck:
    """Remembers one verdict for each link and format."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._faults: dict[tuple[Link, Format], str | None] = {}
        self._lock = threading.Lock()

    def fault(self, layout: Layout) -> str | None:
        """Why kernels of this kind must not run, or None."""
        formats = dict.fromkeys(product.format for product in layout.products)
        faults = (self._fault_of(layout.plan.link, each) for each in formats or [Format.TF32])
        return next(filter(None, faults), None) if self._runtime.devices else None

    def _fault_of(self, link: Link, format: Format) -> str | None:
        with self._lock:
            if (link, format) not in self._faults:
                # JAX is lowering in this thread. A new one can compute.
                with concurrent.futures.ThreadPoolExecutor(1) as thread:
                    fault = thread.submit(self._judge, link, format).result()
                if fault:
                    warnings.warn(
                        f"jax_rnn does without a kind of kernel: {fault}.", RuntimeWarning, 2
                    )
                self._faults[link, format] = fault
            return self._faults[link, format]

    def _judge(self, link: Link, format: Format) -> str | None:
        with (
            jax.default_device(self._runtime.devices[0]),
            jax.disable_jit(False),
            jax.debug_nans(False),
            jax.transfer_guard("allow"),
        ):
            try:
                found = _compare(self._runtime, link, format)
            except (CompileError, jax.errors.JaxRuntimeError) as error:
                if "RESOURCE_EXHAUSTED" in str(error):  # That may pass, and a verdict must not.
                    raise
                found = str(error).strip().rstrip(".")
        kind = f"the {link.name.lower()} link with {format} products"
        return found and f"{kind} failed its self-check on {self._runtime.card().name}: {found}"


def _reference(h: np.ndarray, x: np.ndarray, up: np.ndarray, down: np.ndarray) -> np.ndarray:
    outputs = []
    for step in range(_STEPS):
        sums = np.fmod(h @ up + x[:, :, step], _MODULUS) @ down
        h = np.fmod(sums[..., ::-1] + sums.sum(-1, keepdims=True), _MODULUS)
        outputs.append(h)
    return np.stack(outputs, 2)


@functools.cache
def _trial() -> tuple[Sweep, Node]:
    """The same as a sweep, and its input."""
    graph = ir.Graph()
    h = graph.add(ir.Input("carry", 0), [], _UNITS, _FLOAT)
    x = graph.add(ir.Input("inputs", 0), [], _WIDE, _FLOAT)

    def times(vector: ir.Ref, number: int, columns: int) -> ir.Ref:
        value = Shared((vector.width, columns), _FLOAT, leaf=number)
        matrix = Matrix(value, 1, vector.width, columns, False)
        return graph.product(vector, ir.Product(matrix, None), _FLOAT)

    def sum_modulo(a: ir.Ref, b: ir.Ref) -> ir.Ref:
        modulus = graph.add(ir.Number.of(_MODULUS), [], 1, _FLOAT)
        return graph.map("rem", graph.map("add", a, b), ir.Ref(modulus, 0, a.width, True))

    sums = times(sum_modulo(times(h.whole, 0, _WIDE), x.whole), 1, _UNITS)
    flipped = graph.add(ir.Permute.of(np.arange(_UNITS)[::-1]), [sums], _UNITS, _FLOAT)
    total = graph.add(ir.Reduce("sum"), [sums], 1, _FLOAT)
    new = sum_modulo(flipped.whole, ir.Ref(total, 0, _UNITS, True))
    return Sweep((h,), (new,), (new,)), x


def _compare(runtime: Runtime, link: Link, format: Format) -> str | None:
    sweep, input_node = _trial()
    step = cut_into_planes(schedule(sweep), lambda _: format)
    # Some weights are in registers, and some in shared memory.
    layout = Layout(step, Plan(1 if link == Link.ALONE else 2, link, rows=8, registers=16))
    built = Built(layout, runtime.compile(runtime.source(layout)).image)
    run = Run("infer", _BATCH, _STEPS, False, False, runtime.card().multiprocessors)

    def outputs(h: jax.Array, x: jax.Array, *weights: jax.Array) -> jax.Array:
        written = launch(built, run, list(weights), {sweep.carry[0]: h, input_node: x})[1]
        return written[sweep.outputs[0]]

    rng, sets = np.random.default_rng(0), _BATCH.groups
    shapes = (*_BATCH, _UNITS), (*run.leading, _WIDE), (sets, _UNITS, _WIDE), (sets, _WIDE, _UNITS)
    arrays = [rng.integers(-3, 4, shape).astype(np.float32) for shape in shapes]
    wrong = np.asarray(jax.jit(outputs)(*arrays)) != _reference(*arrays)
    return f"{wrong.sum()} of {wrong.size} outputs are wrong" if wrong.any() else None
