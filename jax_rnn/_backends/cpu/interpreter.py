"""Runs a pass on the vector interpreter in `ffi/cpu/interpreter`."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_rnn._backends.cpu import costs, program, runtime
from jax_rnn._base.types import PyTree
from jax_rnn._compiler import understood
from jax_rnn._compiler.emitter import Unsupported
from jax_rnn._compiler.graph import MOST_NODES, Node
from jax_rnn._compiler.kernel import CompiledKernel, Ran, Settings
from jax_rnn._compiler.passes import Pass, Place
from jax_rnn._compiler.shared import Shared, evaluator
from jax_rnn._compiler.split import Abilities
from jax_rnn._transforms import groups

# `tasks` gives these other operations.
_RENAMED = ("add_any", "convert_element_type", "reduce_precision", "square")
_SMALL_STEP = 512  # The most floats in the carry's widest array, over all rows.


def _instructions(node: Node) -> int:
    if node.op in ("product", "outer"):
        return node.detail.blocks if node.op == "product" else node.detail[0]
    return len(node.inputs) if node.op == "join" else node.op not in ("literal", "shared")


class Interpreter(CompiledKernel):
    """It holds everything as float32: booleans as 0 and 1, and bfloat16 by rounding."""

    name = "cpu"
    platform = "cpu"
    skips_steps = True

    @classmethod
    def abilities(cls) -> Abilities:
        maps = understood.ELEMENTWISE.keys() & {*runtime.operations(), *_RENAMED}
        return Abilities(maps, lambda dtype: dtype in (np.float32, jnp.bfloat16, bool))

    def prepare(self, one: Pass, other: Pass | None = None) -> None:
        for own in filter(None, (one, other)):
            if sum(map(_instructions, own.nodes())) > MOST_NODES:
                raise Unsupported(f"the step has more than {MOST_NODES} operations")

    def describe(self, product_dtype: str | None) -> str:
        count = sum(map(_instructions, self.inference.nodes()))
        return f"the cell compiled to {count} operations, {runtime.describe(product_dtype)}"

    def slower(self, rows: int, steps: int) -> str | None:
        return costs.why_slower(self.inference, rows, steps)

    def residual_types(self, call: Settings, steps: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        width = sum(node.width for node in self.training.forward.saves)
        # Not floats: skipped steps are never written, and must not trip `jax_debug_nans`.
        return (jax.ShapeDtypeStruct((steps, width), np.uint32),) if width else ()

    def run(self, call: Settings, one: Pass, arrays: dict[str, PyTree], mask: PyTree) -> Ran:
        count, rows, steps, _ = arrays["inputs"][0].shape
        is_small = rows * max((node.width for node in one.carry), default=0) <= _SMALL_STEP
        attributes, sources, targets = program.assemble(one, is_small)
        is_backward = "d_carry" in arrays
        leading = (steps, rows) if call.time_major else (rows, steps)

        def in_memory_order(array: jax.Array) -> jax.Array:
            return array.swapaxes(1, 2) if call.time_major and array.ndim == 4 else array

        def shared_values(weights: list[jax.Array]) -> list[jax.Array]:
            evaluate = evaluator(weights.__getitem__)
            values = (evaluate(source) for source in sources if isinstance(source, Shared))
            return [value.astype(np.float32).ravel() for value in values]

        shared = iter(groups.for_each(shared_values, arrays["weights"]))

        def argument(source: Place | Shared) -> jax.Array:
            if isinstance(source, Shared):
                return next(shared)
            array = arrays[source.kind][source.number]
            return array if source.kind == "saved" else in_memory_order(array).astype(np.float32)

        def result(target: Place | Node) -> jax.ShapeDtypeStruct:
            if isinstance(target, Node):
                return jax.ShapeDtypeStruct((count, target.width), np.float32)
            if target.kind == "saved":
                (saved,) = self.residual_types(call, steps)
                return jax.ShapeDtypeStruct((count, rows, *saved.shape), saved.dtype)
            if target.kind == "carry":
                shape = count, rows, one.carry[target.number].width
                return jax.ShapeDtypeStruct(shape, np.float32)
            width = one.outputs[target.number].width
            return jax.ShapeDtypeStruct((count, *leading, width), np.float32)

        name = "backward" if is_backward else "infer" if one is self.inference else "forward"
        values = jax.ffi.ffi_call(f"jax_rnn_cpu_program_{name}", list(map(result, targets)))(
            *([] if mask is None else [mask]),
            *map(argument, sources),
            **attributes,
            sizes=np.array([count, rows, steps], np.int64),
            reverse=call.reverse,
            time_major=call.time_major,
            descending=is_backward,
            format=np.int64(runtime.FORMATS[call.product_dtype]),
        )
        found = dict(zip(targets, values, strict=True))
        return Ran(
            [found[Place("carry", n)].astype(node.dtype) for n, node in enumerate(one.carry)],
            [
                in_memory_order(found[Place("outputs", n)]).astype(ref.node.dtype)
                for n, ref in enumerate(one.outputs)
            ],
            (found[Place("saved", 0)],) if one.saves else (),
            {node: found[node].astype(node.dtype) for node in one.totals},
        )
