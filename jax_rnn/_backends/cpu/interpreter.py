"""Runs a sweep on the vector interpreter in `ffi/cpu/interpreter`."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jax_rnn._backends.cpu import costs, program, runtime, tasks
from jax_rnn._backends.cpu.tasks import Place
from jax_rnn._base.types import PyTree
from jax_rnn._compiler.compiled_kernel import CompiledKernel, Swept
from jax_rnn._compiler.emitter import MOST_NODES, Target, Unsupported
from jax_rnn._compiler.front.core import ByKind
from jax_rnn._compiler.ir import nodes as ir
from jax_rnn._compiler.ir.operations import OPERATIONS, is_integer
from jax_rnn._compiler.ir.shared import Shared, evaluator
from jax_rnn._compiler.passes.scheduling import Schedule
from jax_rnn._engine.loop import Loop
from jax_rnn._engine.settings import Settings
from jax_rnn._transforms import groups

_SMALL_STEP = 512  # The most floats in the carry's widest array, over all rows.
_TYPES = np.float32, jnp.bfloat16, bool, np.int8, np.int16, np.int32, np.uint8, np.uint16, np.uint32
_EXTRAS = (
    *(ir.ArgReduce, ir.Largest, ir.RunningSum, ir.Take, ir.Lookup, ir.Put, ir.SumByIndex),
    *(ir.ProductOfParts, ir.OuterOfParts, ir.PackedProduct),
)


def _lane_type(dtype: np.dtype) -> type:
    return np.int32 if is_integer(dtype) else np.float32


def _in_lanes(array: jax.Array) -> jax.Array:
    return array.astype(_lane_type(array.dtype))


class Interpreter(CompiledKernel):
    """It holds each value in 32 bits: booleans as the floats 0 and 1, and bfloat16 by rounding."""

    name = "cpu"
    platform = "cpu"
    skips_steps = True

    @classmethod
    def target(cls) -> Target:
        operations = OPERATIONS.keys() & {*runtime.operations(), *tasks.RENAMED}
        # Joining products gains nothing here, and copying the weights costs short calls a third.
        return Target(
            operations, _TYPES.__contains__, lambda _: 4, joins_products=False, extras=_EXTRAS
        )

    def check(self, schedule: Schedule) -> None:
        if tasks.count_instructions(schedule.sweep) > MOST_NODES:
            raise Unsupported(f"the step has more than {MOST_NODES} operations")
        for node in schedule.sweep.nodes:
            if node.op == ir.Map("bitcast") and node.dtype.itemsize != 4:
                raise Unsupported("it reads the bits of a narrow float", by_this_emitter=True)

    def describe(self, product_dtype: str | None) -> str:
        count = tasks.count_instructions(self.inference.sweep)
        return f"the cell compiled to {count} operations, {runtime.describe(product_dtype)}"

    def slower(self, loop: Loop, steps: int, platform: str | None) -> str | None:
        rows, sweep = math.prod(loop.settings.batch_shape), self.inference.sweep
        return costs.unpacks_weights(loop, sweep) or costs.why_slower(sweep, rows, steps)

    def residual_types(self, call: Settings, steps: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        width = sum(ref.width for ref in self.training.forward.sweep.saves)
        # Not floats: skipped steps are never written, and must not trip `jax_debug_nans`.
        return (jax.ShapeDtypeStruct((steps, width), np.uint32),) if width else ()

    def run(self, call: Settings, schedule: Schedule, arrays: ByKind, mask: PyTree) -> Swept:
        sweep, (count, rows, steps, _) = schedule.sweep, arrays["inputs"][0].shape
        name = self.name_of(schedule)
        saves = () if schedule is self.inference else self.training.forward.sweep.saves
        is_small = rows * max((node.width for node in sweep.carry), default=0) <= _SMALL_STEP
        attributes, sources, targets, panels = program.assemble(schedule, saves, is_small)

        def in_memory_order(array: jax.Array) -> jax.Array:
            return array.swapaxes(1, 2) if call.time_major and array.ndim == 4 else array

        def shared_values(weights: list[jax.Array]) -> list[jax.Array]:
            evaluate = evaluator(weights.__getitem__)
            values = {
                n: evaluate(s).ravel() for n, s in enumerate(sources) if isinstance(s, Shared)
            }
            return [value if n in panels else _in_lanes(value) for n, value in values.items()]

        shared = iter(groups.for_each(shared_values, arrays["weights"]))

        def argument(source: Place | Shared) -> jax.Array:
            if isinstance(source, Shared):
                return next(shared)
            array = arrays[source.kind][source.number]
            return array if source.kind == "saved" else _in_lanes(in_memory_order(array))

        def result_type(target: Place) -> jax.ShapeDtypeStruct:
            if target.kind == "saved":
                (saved,) = self.residual_types(call, steps)
                return jax.ShapeDtypeStruct((count, rows, *saved.shape), saved.dtype)
            leading, results = {
                "carry": ((rows,), sweep.new_carry),
                "outputs": ((steps, rows) if call.time_major else (rows, steps), sweep.outputs),
                "totals": ((), [node.whole for node in sweep.totals]),
            }[target.kind]
            result = results[target.number]
            return jax.ShapeDtypeStruct((count, *leading, result.width), _lane_type(result.dtype))

        values = jax.ffi.ffi_call(f"jax_rnn_cpu_program_{name}", list(map(result_type, targets)))(
            *([] if mask is None else [mask]),
            *map(argument, sources),
            **attributes,
            sizes=np.array([count, rows, steps], np.int64),
            reverse=call.reverse,
            time_major=call.time_major,
            descending=name == "backward",
            format=np.int64(runtime.FORMATS[call.product_dtype]),
        )
        by_place = dict(zip(targets, values, strict=True))

        def in_their_types(kind: str, likes: PyTree) -> list[jax.Array]:
            results = (in_memory_order(by_place[Place(kind, n)]) for n in range(len(likes)))
            return [array.astype(like.dtype) for array, like in zip(results, likes, strict=True)]

        return Swept(
            in_their_types("carry", sweep.carry),
            in_their_types("outputs", sweep.outputs),
            (by_place[Place("saved", 0)],) if sweep.saves else (),
            in_their_types("totals", sweep.totals),
        )
