"""Runs a sweep as one launch of a generated kernel, between XLA's work on all steps at once."""

import functools
import math
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_rnn._backends.cuda import comparisons, expressions
from jax_rnn._backends.cuda.arrays import Extent, arrays_of, extent_of
from jax_rnn._backends.cuda.builder import Builder
from jax_rnn._backends.cuda.check import SelfCheck
from jax_rnn._backends.cuda.cutting import cut_into_planes
from jax_rnn._backends.cuda.formats import format_of
from jax_rnn._backends.cuda.launch import Run, launch
from jax_rnn._backends.cuda.planner import Batch
from jax_rnn._backends.cuda.runtime import Built, Runtime
from jax_rnn._backends.library import Unavailable
from jax_rnn._base.sharding import vary_like
from jax_rnn._base.types import PyTree
from jax_rnn._compiler.compiled_kernel import CompiledKernel, Swept
from jax_rnn._compiler.emitter import Emitter, Target, Unsupported
from jax_rnn._compiler.front.core import ByKind, Core
from jax_rnn._compiler.ir import nodes as ir
from jax_rnn._compiler.ir.evaluate import Values
from jax_rnn._compiler.ir.nodes import Node
from jax_rnn._compiler.ir.shared import evaluator
from jax_rnn._compiler.passes.scheduling import Schedule, Stage, size_in_bytes
from jax_rnn._engine.loop import Loop
from jax_rnn._engine.settings import Settings
from jax_rnn._transforms import groups
from jax_rnn._transforms.kernel import HandOn, Operands, cannot_run

_BY_STEP = ("inputs", "d_outputs", "saved")
_GATES_FOR_FREE = 8  # Work outside the loop that is so many times as wide is done whole.


class Persistent(CompiledKernel):
    """The weights stay on the chip for the whole of a sweep."""

    name = "cuda"
    platform = Runtime.platform
    skips_steps = False
    runtime: ClassVar[Runtime] = Runtime()
    self_check: ClassVar[SelfCheck] = SelfCheck(runtime)

    def __init__(self, core: Core, settings: Settings, successor: Emitter | None) -> None:
        self._builders: dict[Schedule, Builder] = {}  # `differentiated` shares it.
        super().__init__(core, settings, successor)

    @classmethod
    def unavailable(cls) -> str | None:
        """Loads what it needs. Returns why that failed, or None."""
        try:
            cls.runtime.prepare()
        except Unavailable as error:
            return str(error)
        return None

    @classmethod
    def target(cls) -> Target:
        def itemsize(dtype: np.dtype) -> int:
            # If a comparison were cheaper to save than its operands, the backward sweep might make
            # one of them again, a little differently, and look for it in a saved maximum.
            return 4 if dtype == np.bool_ else dtype.itemsize

        accepts = expressions.TYPES.__contains__
        return Target(expressions.OPERATIONS, accepts, itemsize, joins_products=True)

    def check(self, schedule: Schedule) -> None:
        if not schedule.sweep.carry:  # XLA does all of it.
            return
        is_backward = _input_of(schedule.sweep.carry[0]).kind != "carry"
        formats = functools.partial(format_of, settings=self.settings, is_backward=is_backward)
        step = cut_into_planes(comparisons.moved_into_the_loop(schedule), formats)
        self._builders[schedule] = Builder(step, self.runtime, self.self_check)

    def _or_hand_on(self, kernel: Self | Unsupported) -> Self | HandOn:
        is_named = self.settings.implementation is not None
        if is_named and isinstance(kernel, Unsupported) and kernel.by_this_emitter:
            raise cannot_run(self.name, f"in its gradient, {kernel}")
        return super()._or_hand_on(kernel)

    def distrust(self, call: Settings, operands: Operands | None) -> str | None:
        is_training = hasattr(self, "training")
        return self._refusal(self.training.forward if is_training else self.inference, operands)

    def distrust_backward(self, call: Settings, operands: Operands) -> str | None:
        return self.distrust(call, operands) or self._refusal(self.training.backward, operands)

    def _refusal(self, schedule: Schedule, operands: Operands | None) -> str | None:
        if schedule not in self._builders:
            return None
        if len(self.runtime.devices) > 1:  # Each may get fewer rows, and so another plan.
            self._builders[schedule].check_every_kind()
        built = self._builders[schedule].build(self._batch_of(operands))
        return built if isinstance(built, str) else None

    def _batch_of(self, operands: Operands | None) -> Batch:
        if operands is None:
            return Batch(1, math.prod(self.core.row_shape))
        sets = groups.count(operands.weights)
        return Batch(sets, math.prod(operands.inputs[0].shape[:2]) // sets)

    def _built(self, schedule: Schedule, batch: Batch) -> Built:
        built = self._builders[schedule].build(batch)
        assert isinstance(built, Built)  # `distrust` has passed it.
        return built

    def describe(self, product_dtype: str | None) -> str:
        layout = self._built(self.inference, self._batch_of(None)).layout
        formats = " and ".join(dict.fromkeys(str(product.format) for product in layout.products))
        products = f"{formats} products" if formats else "no product in the loop"
        return f"one kernel for {self.runtime.card().name}, {layout.plan}, with {products}"

    def slower(self, loop: Loop, steps: int, platform: str | None) -> str | None:
        return None

    def bytes_held(self) -> int:
        schedule = self.inference
        written = [ref for ref in schedule.written() if ref not in schedule.sweep.outputs]
        outside = [node for node in _products(schedule) if schedule.stages[node] != Stage.LOOP]
        return size_in_bytes([*written, *(node.whole for node in outside)])

    def bytes_for_free(self) -> int:
        """A chunk costs launches, so the input products of all steps are held, as cuDNN does."""
        schedule = self.inference
        gates = [node for node in _products(schedule) if schedule.stages[node] == Stage.LOOP]
        widest = max(
            size_in_bytes(n.whole for n in nodes) for nodes in (gates, schedule.sweep.carry)
        )
        return _GATES_FOR_FREE * widest

    def residual_types(self, call: Settings, steps: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        saves = self.training.forward.sweep.saves
        return tuple(jax.ShapeDtypeStruct((steps, ref.width), ref.dtype) for ref in saves)

    def run(self, call: Settings, schedule: Schedule, arrays: ByKind, mask: PyTree) -> Swept:
        sweep, (count, rows, steps, _) = schedule.sweep, arrays["inputs"][0].shape
        name = self.name_of(schedule)
        order = call.time_major, call.reverse != (name == "backward")
        run = Run(name, Batch(count, rows), steps, *order, self.runtime.card().multiprocessors)

        def in_memory_order(tree: PyTree) -> PyTree:
            return jax.tree.map(lambda a: a.swapaxes(1, 2), tree) if call.time_major else tree

        by_group = arrays | {k: in_memory_order(arrays[k]) for k in _BY_STEP if k in arrays}
        by_group["weights"] = groups.repeat(arrays["weights"], count)
        values_of = functools.partial(_values, schedule, call.time_major)
        carry, refs, written = [], comparisons.moved_into_the_loop(schedule).written(), []
        if sweep.carry:
            built = self._built(schedule, run.batch)
            read = arrays_of(built.layout.step).read
            given = {n: _array_of(n, arrays) for n in read if extent_of(n) == Extent.ROW}
            timed = [node for node in read if extent_of(node) == Extent.STEP]

            def before(operands: ByKind) -> list[jax.Array]:
                return list(map(values_of(operands).full, (node.whole for node in timed)))

            given |= zip(timed, groups.for_each(before, by_group), strict=True)
            finals, wrote = launch(built, run, arrays["weights"], given)
            carry, written = [finals[node] for node in sweep.carry], [wrote[ref] for ref in refs]

        def after(operands: ByKind, written: list[jax.Array]) -> PyTree:
            values = values_of(operands)
            values.give(refs, written)
            timed = list(map(values.full, sweep.outputs)), tuple(map(values.full, sweep.saves))
            return timed, list(map(values.total, sweep.totals))

        timed, totals = groups.for_each(after, by_group, written)
        outputs, residuals = in_memory_order(timed)
        return vary_like(Swept(carry, outputs, residuals, totals), arrays)


def _products(schedule: Schedule) -> list[Node]:
    return [node for node in schedule.sweep.nodes if isinstance(node.op, ir.Product)]


def _input_of(node: Node) -> ir.Input:
    assert isinstance(node.op, ir.Input)
    return node.op


def _array_of(node: Node, arrays: ByKind) -> jax.Array:
    return arrays[_input_of(node).kind][_input_of(node).number]


def _values(schedule: Schedule, time_major: bool, arrays: ByKind) -> Values:
    """XLA's side of one group, in memory order."""
    like = arrays["inputs"][0]
    values = Values(evaluator(arrays["weights"].__getitem__), like)
    for node in schedule.at(Stage.BEFORE):
        if isinstance(node.op, ir.Input):
            array = _array_of(node, arrays)
            if extent_of(node) == Extent.ROW and not time_major:
                array = jnp.broadcast_to(array[:, None], (*like.shape[:2], node.width))
            values.give([node.whole], [array])
    return values
