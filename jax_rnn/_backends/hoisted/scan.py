"""Runs a sweep as a `lax.scan`, between work on all steps at once."""

import collections
import functools
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_rnn._base.sharding import vary_like
from jax_rnn._base.types import PyTree
from jax_rnn._compiler.compiled_kernel import CompiledKernel, Swept
from jax_rnn._compiler.emitter import Target
from jax_rnn._compiler.front.core import ByKind
from jax_rnn._compiler.ir import nodes as ir
from jax_rnn._compiler.ir.evaluate import Values
from jax_rnn._compiler.ir.nodes import Node, Ref
from jax_rnn._compiler.ir.operations import OPERATIONS, is_integer
from jax_rnn._compiler.ir.program import needed_for
from jax_rnn._compiler.ir.shared import evaluator
from jax_rnn._compiler.passes.scheduling import Schedule, Stage, size_in_bytes
from jax_rnn._engine.loop import Loop
from jax_rnn._engine.settings import Settings
from jax_rnn._transforms import groups

_BY_STEP = ("inputs", "d_outputs", "saved")
_EXTRAS = (
    ir.ArgReduce,
    ir.RunningSum,
    ir.Take,
    ir.Lookup,
    ir.Put,
    ir.SumByIndex,
    ir.Opaque,
    ir.OpaqueSum,
)


class HoistedScan(CompiledKernel):
    """Each array that its loop writes costs a launch, so it writes one for each type."""

    name = "hoisted"
    platform = None
    skips_steps = False

    @classmethod
    def target(cls) -> Target:
        def accepts(dtype: np.dtype) -> bool:
            return jnp.issubdtype(dtype, jnp.floating) or is_integer(dtype) or dtype == np.bool_

        return Target(OPERATIONS, accepts, lambda dtype: dtype.itemsize, True, _EXTRAS)

    def describe(self, product_dtype: str | None) -> str:
        count = len(_products(self.inference.at(Stage.LOOP)))
        return f"a scan with {count} product{'s' * (count != 1)} left in the loop"

    def slower(self, loop: Loop, steps: int, platform: str | None) -> str | None:
        nodes = self.inference.sweep.nodes
        if platform == "cpu" and any(isinstance(node.op, ir.Opaque) for node in nodes):
            return "on a CPU, hoisting gains nothing around such an operation"
        if platform == "cpu" and not _products(nodes):
            return "the step has no product to move out of the loop"
        return None

    def bytes_held(self) -> int:
        """The wider of the two sweeps. The backward one writes a cotangent for every product."""
        schedule = self.inference
        products = _products(schedule.sweep.nodes)
        outside = {*_hoisted(schedule), *(p for p in products if schedule.stages[p] != Stage.LOOP)}
        written = [ref for ref in schedule.written() if ref not in schedule.sweep.outputs]
        forward = size_in_bytes([*written, *(node.whole for node in outside)])
        return max(forward, size_in_bytes(node.whole for node in products))

    def residual_types(self, call: Settings, steps: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        return tuple(
            jax.ShapeDtypeStruct((steps, sum(ref.width for ref in refs)), refs[0].dtype)
            for refs in _residuals(self.training.forward)
        )

    def run(self, call: Settings, schedule: Schedule, arrays: ByKind, mask: PyTree) -> Swept:
        is_backward = "d_carry" in arrays
        forward = self.training.forward if is_backward else None
        weights = groups.repeat(arrays["weights"], groups.count(arrays["carry"]))
        # With time first throughout, XLA cancels the transposes of the residuals.
        timed = {kind: _swap(arrays[kind]) for kind in _BY_STEP if kind in arrays}
        run = functools.partial(_run, schedule, forward, call.reverse != is_backward)
        swept = groups.for_each(run, arrays | timed | {"weights": weights})
        return swept._replace(outputs=_swap(swept.outputs), residuals=_swap(swept.residuals))


def _swap(arrays: PyTree) -> PyTree:
    return jax.tree.map(lambda array: array.swapaxes(1, 2), arrays)


def _products(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if isinstance(node.op, ir.Costly)]


def _hoisted(schedule: Schedule) -> list[Node]:
    """What is done for all steps before the loop. Elementwise work fuses, and stays inside."""

    def is_hoisted(node: Node) -> bool:
        is_heavy = isinstance(node.op, ir.Costly | ir.Reduce | ir.Fold)
        return is_heavy and schedule.stages[node] == Stage.BEFORE

    in_loop = needed_for([*schedule.sweep.new_carry, *schedule.written()], is_hoisted)
    return list(filter(is_hoisted, in_loop))


def _written(schedule: Schedule) -> list[list[Ref]]:
    """The columns of each array that the loop writes."""
    by_type = collections.defaultdict(list)
    for ref in schedule.written():
        by_type[ref.dtype].append(ref)
    return list(by_type.values())


def _residuals(forward: Schedule) -> list[list[Ref]]:
    """The columns of each residual: the loop's arrays as they are, and what it never holds."""
    saves = forward.sweep.saves
    inside = {ref.dtype for ref in saves if forward.stages[ref.node] == Stage.LOOP}
    outside = [[ref] for ref in saves if forward.stages[ref.node] != Stage.LOOP]
    return [refs for refs in _written(forward) if refs[0].dtype in inside] + outside


def _give(values: Values, layout: Iterable[list[Ref]], arrays: Iterable[jax.Array]) -> None:
    for refs, array in zip(layout, arrays, strict=True):
        values.give(refs, lax.split(array, [ref.width for ref in refs], array.ndim - 1))


def _run(schedule: Schedule, forward: Schedule | None, reverse: bool, arrays: ByKind) -> Swept:
    """Runs one group. `forward` is the sweep that made the residuals, if this is a backward one."""
    sweep, shared = schedule.sweep, evaluator(arrays["weights"].__getitem__)
    for node in sweep.nodes:  # The loop must find these done.
        for value in ir.shared_values(node.op):
            shared(value)
    inputs = {n: n.op for n in (*sweep.nodes, *sweep.carry) if isinstance(n.op, ir.Input)}

    def values_of(operands: ByKind, like: jax.Array) -> Values:
        if forward is not None:
            residuals = Values(shared, like)
            _give(residuals, _residuals(forward), operands["saved"])
            operands = operands | {"saved": list(map(residuals.full, forward.sweep.saves))}
        values = Values(shared, like)
        for node, place in inputs.items():
            if node not in sweep.carry:
                values.give([node.whole], [operands[place.kind][place.number]])
        return values

    hoisted, written = [node.whole for node in _hoisted(schedule)], _written(schedule)

    def step(carry: list[jax.Array], timed: tuple[ByKind, Sequence[jax.Array]]) -> PyTree:
        inside = values_of(arrays | timed[0], arrays["carry"][0])
        inside.give([*(node.whole for node in sweep.carry), *hoisted], [*carry, *timed[1]])
        results = [jnp.concatenate(list(map(inside.full, refs)), -1) for refs in written]
        return vary_like(list(map(inside.full, sweep.new_carry)), carry), results

    outside = values_of(arrays, arrays["inputs"][0])
    initial = [arrays[inputs[node].kind][inputs[node].number] for node in sweep.carry]
    timed = {kind: arrays[kind] for kind in _BY_STEP if kind in arrays}
    carry, wrote = lax.scan(
        step, initial, (timed, list(map(outside.full, hoisted))), reverse=reverse
    )
    _give(outside, written, wrote)
    residuals = tuple(
        wrote[written.index(refs)] if refs in written else outside.full(*refs)
        for refs in _residuals(schedule)
    )
    outputs, totals = list(map(outside.full, sweep.outputs)), list(map(outside.total, sweep.totals))
    return vary_like(Swept(carry, outputs, residuals, totals), arrays)
