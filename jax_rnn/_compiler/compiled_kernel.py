"""A compiled loop as a `Kernel`, which gives it every transformation."""

import abc
import copy
import dataclasses
import itertools
import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from jax_rnn._base.lists import replaced
from jax_rnn._base.sharding import vary_like
from jax_rnn._base.types import PyTree
from jax_rnn._compiler import passes
from jax_rnn._compiler.emitter import Emitter, Target, Unsupported, run_on
from jax_rnn._compiler.front import core as front
from jax_rnn._compiler.front.core import ByKind, Core
from jax_rnn._compiler.ir.shared import evaluator
from jax_rnn._compiler.passes.scheduling import Schedule, schedule
from jax_rnn._engine import loop as loops
from jax_rnn._engine.loop import Arrays, Loop
from jax_rnn._engine.settings import Settings
from jax_rnn._engine.time import Rules, Steps
from jax_rnn._transforms import groups
from jax_rnn._transforms.flow import Flow, Leaf
from jax_rnn._transforms.kernel import HandOn, Kernel, Operands, PerOperand, Results


class Training(NamedTuple):
    """Both sweeps of a gradient."""

    forward: Schedule
    backward: Schedule
    moving: PerOperand  # Which operands have tangents.
    used: Results  # Which results have cotangents.


class Swept(NamedTuple):
    """The results of a sweep, with a leading axis of groups."""

    carry: list[jax.Array]
    outputs: list[jax.Array]
    residuals: tuple[jax.Array, ...]
    totals: list[jax.Array]  # Flat.


class CompiledKernel(Kernel[Settings]):
    """An emitter's subclass runs a `Schedule`. Every field of its operands is a list."""

    skips_steps: bool  # Otherwise the step that it is given has the mask's work in it.
    training: Training  # Only a kernel that `differentiated` gave has it.

    def __init__(self, core: Core, settings: Settings, successor: Emitter | None) -> None:
        self.core, self.settings, self.successor = core, settings, successor
        program = passes.optimize(front.for_values(core, self.target()), self.target())
        self.inference = schedule(program.forward)
        self.check(self.inference)
        self._differentiated: dict[tuple[PerOperand, Results], Self | Unsupported] = {}
        self._forward_sweeps: dict[PerOperand, Schedule] = {}  # One serves any cotangents.

    @classmethod
    @abc.abstractmethod
    def target(cls) -> Target:
        """What it can do to a row, and what that costs."""

    def check(self, schedule: Schedule) -> None:
        """Raises `Unsupported` if it cannot run this sweep."""

    @abc.abstractmethod
    def run(self, call: Settings, schedule: Schedule, arrays: ByKind, mask: PyTree) -> Swept:
        """Runs a sweep on arrays by `Input.kind`. A backward one has its residuals as "saved"."""

    @abc.abstractmethod
    def describe(self, product_dtype: str | None) -> str:
        """A few words for `explain`."""

    @abc.abstractmethod
    def slower(self, loop: Loop, steps: int, platform: str | None) -> str | None:
        """Why the scan is expected to be faster, if it is."""

    def bytes_held(self) -> int:
        """What a sweep holds for each row and step, beside operands, results and residuals."""
        return 0

    def bytes_for_free(self) -> int:
        """For each row and step: if all that is held comes to no more, no budget applies."""
        return 0

    def distrust(self, call: Settings, operands: Operands | None) -> str | None:
        """Without operands it judges the batch that was traced."""
        return None

    def name_of(self, schedule: Schedule) -> str:
        """Which of its sweeps this is, for the names of custom calls."""
        if schedule is self.inference:
            return "infer"
        return "forward" if schedule is self.training.forward else "backward"

    def define(self, call: Settings, operands: Operands, hand_on: bool = False) -> Results:
        shape, emitter = self.core.row_shape, self.successor if hand_on else None

        def run_batch(inputs: PyTree, carry: PyTree, mask: PyTree, fixed: PyTree) -> Results:
            def cell(state: PyTree, x: PyTree, _: jax.Array | None) -> PyTree:
                return self.core.step(PerOperand(operands.weights, x, state, fixed))

            traced, constants = loops.trace_cell(cell, carry, inputs, len(shape), False)
            loop = Loop(traced, dataclasses.replace(call, batch_shape=shape))
            arrays = Arrays(constants, carry, Steps(inputs, mask), Rules())
            return Results(*run_on(emitter, *loops.with_stand_ins(loop, arrays)))

        # The step was traced for one batch, and `vmap` may have joined several.
        rows = len(operands.carry[0])
        lead = (rows // math.prod(shape),) if rows > math.prod(shape) else ()
        by_row = operands.inputs, operands.carry, operands.mask, operands.fixed
        by_row = jax.tree.map(lambda a: a.reshape(*lead, *shape, *a.shape[1:]), by_row)
        results = jax.vmap(run_batch)(*by_row) if lead else run_batch(*by_row)
        return jax.tree.map(lambda a: a.reshape(rows, *a.shape[len(lead + shape) :]), results)

    def output_types(self, call: Settings, operands: Operands) -> PyTree:
        return [jax.ShapeDtypeStruct((r.width,), r.dtype) for r in self.inference.sweep.outputs]

    def flow(self, operands: Operands) -> Flow:
        return self.core.flow

    def for_gradients(self, call: Settings, moving: PerOperand) -> Self | HandOn:
        return self._or_hand_on(self.differentiated(moving))

    def for_cotangents(self, used: Results) -> Self | HandOn:
        return self._or_hand_on(self.differentiated(self.training.moving, used))

    def _or_hand_on(self, kernel: Self | Unsupported) -> Self | HandOn:
        if not isinstance(kernel, Unsupported):
            return kernel
        return HandOn.TO_SUCCESSOR if kernel.by_this_emitter else HandOn.TO_SCAN

    def differentiated(self, moving: PerOperand, used: Results | None = None) -> Self | Unsupported:
        """The kernel for the gradients of these operands, or why there is none.

        By default every result that has a tangent has a cotangent.
        """
        fields = moving._asdict().items()
        leaves = [Leaf(field, n) for field, flags in fields for n, on in enumerate(flags) if on]
        possible = Results(*self.core.flow.reached_by(leaves))
        key = moving._replace(carry=possible.carry), used or possible
        if key not in self._differentiated:
            try:
                self._differentiated[key] = self._trained(*key, possible)
            except Unsupported as error:  # Its traceback would keep tracers alive.
                refusal = Unsupported(str(error), by_this_emitter=error.by_this_emitter)
                self._differentiated[key] = refusal
        return self._differentiated[key]

    def _trained(self, moving: PerOperand, used: Results, possible: Results) -> Self:
        program = front.for_gradients(self.core, self.target(), moving, possible, used)
        forward, backward = map(schedule, passes.optimize(program, self.target()).sweeps)
        if moving not in self._forward_sweeps:
            self.check(forward)
        forward = self._forward_sweeps.setdefault(moving, forward)
        self.check(backward)
        kernel = copy.copy(self)
        kernel.training = Training(forward, backward, moving, used)
        return kernel

    def infer(self, call: Settings, operands: Operands) -> Results:
        swept = self.run(call, self.inference, _by_kind(operands), operands.mask)
        return Results(swept.carry, swept.outputs)

    def forward(self, call: Settings, operands: Operands) -> tuple[Results, tuple[jax.Array, ...]]:
        swept = self.run(call, self.training.forward, _by_kind(operands), operands.mask)
        return Results(swept.carry, swept.outputs), swept.residuals

    def backward(
        self,
        call: Settings,
        operands: Operands,
        outputs: PyTree,
        residuals: tuple[jax.Array, ...],
        cotangents: Results,
        wanted: PerOperand,
    ) -> PerOperand:
        _, backward, moving, used = self.training
        arrays = _by_kind(operands) | {
            "saved": list(residuals),
            "d_carry": cotangents.carry,
            "d_outputs": cotangents.outputs,
            "d_fixed": list(map(jnp.zeros_like, itertools.compress(operands.fixed, moving.fixed))),
        }
        swept = self.run(call, backward, arrays, operands.mask)

        def finish(weights: list[jax.Array], totals: list[jax.Array]) -> list[jax.Array]:
            leaves = dict(enumerate(weights)) | dict(
                zip(backward.sweep.totals, totals, strict=True)
            )
            return list(map(evaluator(leaves.__getitem__), backward.sweep.weight_gradients))

        weights = groups.repeat(operands.weights, groups.count(operands.carry))
        d_weights = vary_like(groups.for_each(finish, weights, swept.totals), weights)
        carried = sum(used.carry)
        gradients = d_weights, swept.outputs, swept.carry[:carried], swept.carry[carried:]
        pairs = zip(moving._replace(carry=used.carry), gradients, strict=True)
        return PerOperand(
            *(replaced([None] * len(flags), flags, arrays) for flags, arrays in pairs)
        )


def _by_kind(operands: Operands) -> ByKind:
    return {kind: getattr(operands, kind) for kind in PerOperand._fields}
