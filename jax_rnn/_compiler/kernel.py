"""A compiled loop as a `Kernel`, which gives it every transformation."""

import abc
import copy
import functools
import itertools
import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from jax_rnn._base.sharding import vary_like
from jax_rnn._base.types import PyTree
from jax_rnn._compiler import passes
from jax_rnn._compiler.emitter import Unsupported
from jax_rnn._compiler.graph import Node
from jax_rnn._compiler.passes import Core, Pass, Training
from jax_rnn._compiler.shared import evaluator
from jax_rnn._compiler.split import Abilities
from jax_rnn._engine import loop, padding
from jax_rnn._engine.settings import Settings
from jax_rnn._engine.time import Rules, Steps, scan_steps
from jax_rnn._transforms import groups
from jax_rnn._transforms.flow import Flow, Leaf
from jax_rnn._transforms.kernel import Kernel, Operands, PerOperand, Results


class Ran(NamedTuple):
    """The results of a pass, with a leading axis of groups."""

    carry: list[jax.Array]
    outputs: list[jax.Array]
    saved: tuple[jax.Array, ...]
    totals: dict[Node, jax.Array]  # Flat.


class CompiledKernel(Kernel[Settings]):
    """An emitter's subclass runs a `Pass`. Every field of its operands is a list."""

    skips_steps: bool  # Otherwise the step that it is given has the mask's work in it.

    def __init__(self, core: Core) -> None:
        self.core, self.inference = core, passes.inference(core, self.abilities())
        self.prepare(self.inference)
        self._training: Training | None = None
        self._moving, self._used = PerOperand((), (), (), ()), Results((), ())
        self._specialized: dict[tuple[PerOperand, Results], Self | str] = {}

    @classmethod
    @abc.abstractmethod
    def abilities(cls) -> Abilities:
        """What it can do to a row."""

    @abc.abstractmethod
    def prepare(self, one: Pass, other: Pass | None = None) -> None:
        """Readies a pass, or a forward and a backward one, to run. Raises `Unsupported`."""

    @abc.abstractmethod
    def run(self, call: Settings, one: Pass, arrays: dict[str, PyTree], mask: PyTree) -> Ran:
        """Runs a pass on arrays by their `Place.kind`. Only the backward one has `d_carry`."""

    @abc.abstractmethod
    def describe(self, product_dtype: str | None) -> str:
        """A few words for `explain`."""

    def bytes_held(self) -> int:
        """What it keeps for each row and step of inference, beside the operands."""
        return 0

    def slower(self, rows: int, steps: int) -> str | None:
        """Why the scan is expected to be faster, if it is."""
        return None

    def define(self, call: Settings, operands: Operands) -> Results:
        weights, inputs, carry, mask, _, fixed = operands
        shape = self.core.row_shape

        def run_batch(inputs: PyTree, carry: PyTree, mask: PyTree, fixed: PyTree) -> Results:
            def cell(state: PyTree, x: PyTree, _: jax.Array | None) -> PyTree:
                return self.core.step(PerOperand(weights, x, state, fixed))

            steps, rules = Steps(inputs, mask), Rules()
            if mask is not None:
                traced, constants = loop.trace_cell(cell, carry, inputs, len(shape), False)
                constants, rules = padding.with_stand_ins(
                    traced, constants, carry, steps, rules, reverse=call.reverse
                )
                cell = functools.partial(traced, constants)  # type: ignore[assignment]
            options: PyTree = {"reverse": call.reverse, "axis": len(shape)}
            return Results(*scan_steps(cell, carry, steps, rules, **options))

        # The step was traced for one batch, and `vmap` may have joined several.
        rows = len(carry[0])
        lead = (rows // math.prod(shape),) if rows > math.prod(shape) else ()
        arrays = (inputs, carry, mask, fixed)
        arrays = jax.tree.map(lambda a: a.reshape(*lead, *shape, *a.shape[1:]), arrays)
        results = (jax.vmap(run_batch) if lead else run_batch)(*arrays)
        return jax.tree.map(lambda a: a.reshape(rows, *a.shape[len(lead + shape) :]), results)

    def output_types(self, call: Settings, operands: Operands) -> PyTree:
        return [jax.ShapeDtypeStruct((r.width,), r.node.dtype) for r in self.inference.outputs]

    def flow(self, operands: Operands) -> Flow:
        return self.core.flow

    def for_gradients(self, call: Settings, moving: PerOperand) -> Self | None:
        found = self.differentiated(moving)
        return None if isinstance(found, str) else found

    def for_cotangents(self, used: Results) -> Self | None:
        found = self.differentiated(self._moving, used)
        return None if isinstance(found, str) else found

    def differentiated(self, moving: PerOperand, used: Results | None = None) -> Self | str:
        """The kernel for the gradients of these operands, or why there is none.

        By default every result that has a tangent has a cotangent.
        """
        fields = moving._asdict().items()
        leaves = [Leaf(field, n) for field, flags in fields for n, on in enumerate(flags) if on]
        possible = Results(*self.core.flow.reached_by(leaves))
        key = moving, used = moving._replace(carry=possible.carry), used or possible
        if key not in self._specialized:
            own = copy.copy(self)
            try:
                own._training = passes.training(self.core, moving, possible, used, self.abilities())
                own._moving, own._used = key
                own.prepare(own._training.forward, own._training.backward)
                self._specialized[key] = own
            except Unsupported as error:
                self._specialized[key] = str(error)
        return self._specialized[key]

    @property
    def training(self) -> Training:
        """The two passes, once `for_gradients` has made them."""
        assert self._training is not None
        return self._training

    def _arrays(self, operands: Operands) -> dict[str, PyTree]:
        return {kind: getattr(operands, kind) for kind in PerOperand._fields}

    def infer(self, call: Settings, operands: Operands) -> Results:
        return Results(*self.run(call, self.inference, self._arrays(operands), operands.mask)[:2])

    def forward(self, call: Settings, operands: Operands) -> tuple[Results, tuple[jax.Array, ...]]:
        ran = self.run(call, self.training.forward, self._arrays(operands), operands.mask)
        return Results(ran.carry, ran.outputs), ran.saved

    def backward(
        self,
        call: Settings,
        operands: Operands,
        outputs: PyTree,
        residuals: tuple[jax.Array, ...],
        cotangents: Results,
        wanted: PerOperand,
    ) -> PerOperand:
        moving = self._moving._replace(carry=self._used.carry)
        arrays = self._arrays(operands) | {
            "saved": residuals,
            "d_carry": cotangents.carry,
            "d_outputs": cotangents.outputs,
            "d_fixed": [
                jnp.zeros_like(a) for a in itertools.compress(operands.fixed, moving.fixed)
            ],
        }
        ran = self.run(call, self.training.backward, arrays, operands.mask)

        def finish(weights: list[jax.Array], totals: list[jax.Array]) -> list[jax.Array]:
            leaves = dict(enumerate(weights)) | dict(zip(ran.totals, totals, strict=True))
            return list(map(evaluator(leaves.__getitem__), self.training.weight_gradients))

        weights = groups.repeat(operands.weights, groups.count(operands.carry))
        d_weights = vary_like(groups.for_each(finish, weights, list(ran.totals.values())), weights)
        count = sum(moving.carry)
        found = PerOperand(d_weights, ran.outputs, ran.carry[:count], ran.carry[count:])
        return PerOperand(*(_spread(*pair) for pair in zip(found, moving, strict=True)))


def _spread(gradients: list[jax.Array], moving: tuple[bool, ...]) -> list[jax.Array | None]:
    remaining = iter(gradients)
    return [next(remaining) if moves else None for moves in moving]
