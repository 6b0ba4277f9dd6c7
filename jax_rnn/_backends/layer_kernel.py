"""What a backend must provide to run whole layers of the cells that it knows."""

import abc
import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jax_rnn._backends import hoisted, xla
from jax_rnn._base.rows import at_least_float32
from jax_rnn._base.types import PyTree
from jax_rnn._checks.trees import cast_floats
from jax_rnn._compiler.emitter import Emitter, run_on
from jax_rnn._engine import layers, loop
from jax_rnn._engine.call import Call
from jax_rnn._engine.layers import Cells, Outputs, Runner, Timed
from jax_rnn._engine.time import Rules, Steps, TimedStep
from jax_rnn._params import Carry, Params
from jax_rnn._spec import Spec
from jax_rnn._transforms import autodiff
from jax_rnn._transforms.kernel import Kernel, Operands, Results
from jax_rnn._weights.flat import from_flat, params_size
from jax_rnn._weights.trees import build_carry


class LayerKernel(Kernel[Call]):
    """A hand-written kernel. It asks which cell a call has, and refuses those it does not know.

    Every float of its operands is in `compute_dtype`. `inputs` is one array, and `fixed` is what a
    reset restores, if not zeros. Without `Call.has_mask`, each row's real steps come first.
    """

    platform: str
    successor: Emitter = hoisted.EMITTER  # Takes over if it fails its check, or is being exported.
    fuses_layers: bool = False  # Otherwise it is given one layer at a time.
    max_steps: int | None = None  # Longer sequences are given in chunks.

    @abc.abstractmethod
    def unavailable(self) -> str | None:
        """Loads the kernel on first use. Returns why that failed, or None."""

    @abc.abstractmethod
    def refusal(self, call: Call) -> str | None:
        """Why it does not serve the call, or None. Reads like "it has no projection"."""

    @abc.abstractmethod
    def describe(self, call: Call) -> str:
        """A few words for `explain` on what runs."""

    @abc.abstractmethod
    def compute_dtype(self, call: Call) -> np.dtype:
        """The type that weights, inputs and carry are cast to."""

    def pack(self, spec: Spec, params: Params | jax.Array) -> PyTree:
        """Turns parameters, a tuple or a flat vector, into the kernel's weights, differentiably."""
        return params if isinstance(params, tuple) else from_flat(spec, params)

    def unpack(self, spec: Spec, weights: PyTree) -> Params:
        """Parameters with which the scan, given `spec`, computes what the kernel does."""
        return weights

    def runner(self, call: Call) -> Runner:
        """The kernel, as the engine sees it."""
        return Runner(self._run_piece, self.compute_dtype(call), self.fuses_layers, self.max_steps)

    def _run_piece(
        self, call: Call, cells: Cells, carry: Carry, timed: Timed
    ) -> tuple[Carry, Outputs]:
        weights, fixed = self.pack(call.spec, cells.params), cells.reset_carry or None
        operands = Operands(weights, timed.inputs, carry, timed.mask, timed.restarts, fixed)
        final, outputs = autodiff.run(self, call, operands, call.settings.time_major)
        return final, Outputs(outputs)

    def define(self, call: Call, operands: Operands, hand_on: bool = False) -> Results:
        call = dataclasses.replace(call, wrappers=())  # They have acted outside the kernel.
        dtype = operands.inputs.dtype
        wide = at_least_float32(dtype)
        weights, inputs, carry, mask, restarts, fixed = cast_floats(operands, wide)
        cells = Cells(self.unpack(call.spec, weights), fixed or ())
        run_cell = functools.partial(_run_cell_on, self.successor) if hand_on else xla.run_cell
        final, outputs = layers.layer_by_layer(
            functools.partial(layers.cell_by_cell, run_cell),
            call,
            cells,
            carry,
            Timed(inputs, mask, restarts),
        )
        return cast_floats(Results(final, outputs.y), dtype)

    def output_types(self, call: Call, operands: Operands) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((call.spec.output_size,), operands.inputs.dtype)

    def operand_types(self, call: Call) -> Operands:
        """The types of its operands for a whole call, which `explain` shows to `distrust`."""
        spec, dtype = call.spec, self.compute_dtype(call)
        rows = (1, max(1, math.prod(call.settings.batch_shape)))
        length = call.settings.steps
        steps = (*rows, max(1, min(length, self.max_steps or length)))

        def operands() -> Operands:
            weights = self.pack(spec, jnp.zeros(params_size(spec), dtype))
            return Operands(
                jax.tree.map(lambda leaf: leaf[None], weights),
                jnp.zeros((*steps, spec.input_size), dtype),
                build_carry(spec, lambda size: jnp.zeros((*rows, size), dtype)),
                jnp.zeros(steps, bool) if call.has_mask or call.has_lengths else None,
                jnp.zeros((*steps, spec.num_directions), bool) if call.has_resets else None,
            )

        return jax.eval_shape(operands)


def _run_cell_on(
    emitter: Emitter, call: Call, step: TimedStep, carry: PyTree, steps: Steps, rules: Rules
) -> PyTree:
    return run_on(emitter, *loop.of_rows(call.settings, step, carry, steps, rules))
