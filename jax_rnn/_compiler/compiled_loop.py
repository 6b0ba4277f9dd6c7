"""From a traced loop to a function that runs it: a kernel, with XLA's work on both sides."""

import functools
import math
from collections.abc import Callable

import jax

from jax_rnn._base import custom_rules
from jax_rnn._base.sharding import explicit_axes, with_rows_placed_like
from jax_rnn._base.types import PyTree
from jax_rnn._checks.arrays import is_float
from jax_rnn._compiler.compiled_kernel import CompiledKernel
from jax_rnn._compiler.emitter import Compiled, Emitter, Unsupported
from jax_rnn._compiler.front.step import SplitStep
from jax_rnn._engine import loop as loops
from jax_rnn._engine.loop import Arrays, Loop
from jax_rnn._transforms import autodiff
from jax_rnn._transforms.kernel import Operands, PerOperand

# What work outside the loop may hold at once, beside as much again as the inputs and outputs take.
# Past that the loop runs in chunks. docs/custom-cells.md states it.
_SPARE_BYTES = 64 * 2**20


class Compiler(Emitter):
    """The emitter of a kind of `CompiledKernel`.

    Args:
        kind: What runs the loop's core.
        unavailable: See `Emitter`.
        successor: Takes over by default what a kernel turns out not to serve, such as an export.
        joins_directions: See `Emitter`.
    """

    def __init__(
        self,
        kind: type[CompiledKernel],
        unavailable: Callable[[], str | None] = lambda: None,
        successor: Emitter | None = None,
        *,
        joins_directions: bool = False,
    ) -> None:
        self.name, self.platform, self.joins_directions = kind.name, kind.platform, joins_directions
        self._kind, self._unavailable, self._successor = kind, unavailable, successor

    def unavailable(self) -> str | None:
        return self._unavailable()

    def compile(self, loop: Loop, arrays: Arrays, platform: str | None) -> Compiled:
        _check_any_emitter_may_try(loop, arrays)
        steps, rows = loops.length(loop, arrays.steps), math.prod(loop.settings.batch_shape)
        if steps * rows == 0 or not jax.tree.leaves(arrays.carry):
            scan = functools.partial(loops.scan, loop)
            return Compiled(scan, lambda: "no loop, as nothing is carried")
        if steps == 1 and loop.settings.implementation is None:
            raise Unsupported("a single step has no loop to compile")

        target = self._kind.target()
        skips = self._kind.skips_steps and arrays.steps.real is not None
        step = SplitStep(loop, arrays, target, skips=skips)
        if skips and not step.outputs_come_from_the_core:
            # Work after the loop must see at a skipped step what it would see in the scan.
            step = SplitStep(loop, arrays, target, skips=False)
        kernel = self._kind(step.core(arrays), loop.settings, self._successor)

        held = step.bytes_held() + rows * kernel.bytes_held()
        allowed = _SPARE_BYTES + steps * step.bytes_of_inputs_and_outputs()
        is_free = held <= rows * kernel.bytes_for_free()
        most_steps = None if is_free else max(1, allowed // held)
        run_chunk = functools.partial(_run, loop, step, kernel)
        return Compiled(
            functools.partial(loops.in_chunks, run_chunk, loop, size=most_steps, recompute=False),
            functools.partial(_describe, loop, step, kernel),
            functools.partial(_listing, kernel),
            kernel.slower(loop, steps, platform),
            functools.partial(kernel.distrust, loop.settings, None),
            functools.partial(_gradient_refusal, kernel),
        )


def _check_any_emitter_may_try(loop: Loop, arrays: Arrays) -> None:
    sizes = [size for leaf in jax.tree.leaves(arrays) for size in leaf.shape]
    if any(map(jax.export.is_symbolic_dim, sizes)):
        raise Unsupported("the compiler takes no symbolic sizes")
    if loop.cell.jaxpr.effects or custom_rules.has_effects(loop.cell.jaxpr.eqns):
        raise Unsupported(
            "the cell or one of its custom rules has effects, such as `debug.print`, which must "
            "run in order"
        )
    first_other_axis = 1 if loop.settings.batch_shape else 0
    splits = [explicit_axes(array) for array in arrays.constants]
    splits += [explicit_axes(array)[first_other_axis:] for array in jax.tree.leaves(arrays[1:])]
    if any(map(any, splits)):
        raise Unsupported("an array is split over an explicit mesh, and not by rows alone")


def _run(
    loop: Loop, step: SplitStep, kernel: CompiledKernel, arrays: Arrays
) -> tuple[PyTree, PyTree]:
    (weights, inputs, carry, fixed), constants, timed = step.before(arrays)
    mask = arrays.steps.real if step.skips else None
    carry, mask, fixed = jax.tree.map(lambda a: a.reshape(-1, a.shape[-1]), (carry, mask, fixed))
    by_row = list(map(step.layout.joined, inputs)), carry, mask, fixed
    inputs, carry, mask, fixed = with_rows_placed_like(by_row, jax.lax.stop_gradient(carry[0]))
    operands = Operands(weights, inputs, carry, mask, None, fixed)
    final, results = autodiff.run(kernel, loop.settings, operands, loop.settings.time_major)
    return step.after(final, results, constants, timed)


def _with_all_gradients(kernel: CompiledKernel) -> CompiledKernel | Unsupported:
    return kernel.differentiated(PerOperand(*(tuple(map(is_float, t)) for t in kernel.core.types)))


def _gradient_refusal(kernel: CompiledKernel) -> str | None:
    trained = _with_all_gradients(kernel)
    return str(trained) if isinstance(trained, Unsupported) else None


def _describe(loop: Loop, step: SplitStep, kernel: CompiledKernel) -> str:
    line = kernel.describe(loop.settings.product_dtype)
    if step.operations_outside:
        line += f", and {step.operations_outside} operations outside the loop"
    refusal = _with_all_gradients(kernel)
    if not isinstance(refusal, Unsupported):
        return line
    if kernel.successor and refusal.by_this_emitter and loop.settings.implementation is None:
        return f'{line} (gradients are handed on to "{kernel.successor.name}": {refusal})'
    return f"{line} (gradients are the scan's: {refusal})"


def _listing(kernel: CompiledKernel) -> str:
    sections = {"forward pass": kernel.inference}
    if not isinstance(trained := _with_all_gradients(kernel), Unsupported):
        sections["forward pass of a gradient"] = trained.training.forward
        sections["backward pass"] = trained.training.backward
    return "\n\n".join(f"# {title}\n{schedule}" for title, schedule in sections.items())
