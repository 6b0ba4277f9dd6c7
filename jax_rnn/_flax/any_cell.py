"""A call of `RNN`, and its three ways to run: on a kernel, compiled, or in Flax's own scan."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Protocol, Self, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_rnn._api.layers import rnn
from jax_rnn._api.pack import check_product_dtype
from jax_rnn._api.unroll import unroll
from jax_rnn._backends.choice import check_implementation
from jax_rnn._base.tracing import trace
from jax_rnn._base.types import Implementation, PyTree, Shape, StepFn
from jax_rnn._checks.arrays import as_flags, as_lengths
from jax_rnn._checks.flags import as_booleans, with_nan_rows, wrong_rows
from jax_rnn._checks.named import as_named, is_named, named_like
from jax_rnn._checks.scalars import as_flag, as_interval
from jax_rnn._checks.trees import (
    as_arrays,
    as_next_carry,
    as_pair,
    as_reset_carry,
    cast_floats,
    is_key,
)
from jax_rnn._engine import padding, time
from jax_rnn._engine.padding import Needs
from jax_rnn._engine.settings import Settings
from jax_rnn._engine.time import Rules, Steps
from jax_rnn._flax.batch_axes import BatchAxes
from jax_rnn._flax.calls import Flagged, Marks, as_flax_returns, flip_real_steps, override
from jax_rnn._flax.stock import Fused
from jax_rnn._flax.stored import completed
from jax_rnn._params import LSTMCarry

RNNResult: TypeAlias = PyTree | tuple[PyTree, PyTree]
ScanBody: TypeAlias = Callable[[StepFn, PyTree, Steps], tuple[PyTree, PyTree]]
# Scans a body, whose first argument is the cell, over a carry and time-major steps.
FlaxScan: TypeAlias = Callable[[ScanBody, PyTree, Steps], tuple[PyTree, PyTree]]


class Layer(Flagged, Protocol):
    """The attributes of `RNN`."""

    cell: PyTree
    reverse: bool
    keep_order: bool
    product_dtype: DTypeLike | None
    implementation: Implementation
    checkpoint_every: int | None


@dataclasses.dataclass(frozen=True)
class Run:
    """The checked arguments of a call."""

    inputs: jax.Array
    marks: Marks
    settings: Settings
    carry_axes: BatchAxes
    output_axes: BatchAxes
    return_carry: bool
    keep_order: bool
    carry: PyTree = None
    reset_carry: PyTree = None
    named_pair: PyTree = None  # The named tuple that an LSTM's `(c, h)` was given as.

    @classmethod
    def of(cls, layer: Layer, inputs: object, marks: Marks, **flags: bool | None) -> Self:
        """Checks a call. Flags that are None come from `layer`."""
        chosen = {k: as_flag(k, override(flag, getattr(layer, k))) for k, flag in flags.items()}
        check_implementation(layer.implementation)
        if not hasattr(layer.cell, "num_feature_axes"):
            raise TypeError(
                f"`cell` must be a Flax cell, with `num_feature_axes` and `initialize_carry`, but "
                f"got {type(layer.cell).__name__}."
            )
        x = as_arrays("inputs", inputs)
        if not isinstance(x, jax.Array):
            raise TypeError(f"`inputs` must be one array, but got {type(inputs).__name__}.")
        if x.ndim <= layer.cell.num_feature_axes:
            raise ValueError(
                f"`inputs` has shape {x.shape}, but needs a time axis and the cell's "
                f"{layer.cell.num_feature_axes} feature axes."
            )
        leading = x.shape[: x.ndim - layer.cell.num_feature_axes]
        axis = 0 if chosen["time_major"] else len(leading) - 1
        batch_shape = leading[:axis] + leading[axis + 1 :]
        marks = Marks(
            as_lengths(marks.seq_lengths, batch_shape, leading[axis]),
            as_flags("mask", marks.mask, leading),
            as_flags("resets", marks.resets, leading),
        )
        settings = Settings(
            batch_shape=batch_shape,
            steps=leading[axis],
            time_major=chosen["time_major"],
            reverse=chosen["reverse"],
            product_dtype=check_product_dtype(layer.product_dtype),
            checkpoint_every=as_interval(layer.checkpoint_every),
            precision=jax.default_matmul_precision.value,
            implementation=layer.implementation,
        )
        axes = BatchAxes(batch_shape)
        return cls(x, marks, settings, axes, axes, chosen["return_carry"], chosen["keep_order"])

    @property
    def one_step(self) -> jax.ShapeDtypeStruct:
        """The type of what the cell is given at a step."""
        shape = self.settings.batch_shape + self.inputs.shape[len(self.settings.batch_shape) + 1 :]
        return jax.ShapeDtypeStruct(shape, self.inputs.dtype)

    def starting_from(
        self, carry: PyTree, reset_carry: PyTree, draw: Callable[[], PyTree] | None, is_lstm: bool
    ) -> Self:
        """Adds the carries. `draw` gives what a reset restores by default, unless that is zeros."""
        carry = as_arrays("initial_carry", carry)
        named_pair = type(carry) if is_lstm and is_named(carry) else None
        if is_lstm:
            carry = _plain_pair("initial_carry", carry)
            reset_carry = _plain_pair("reset_carry", reset_carry)
        structure = jax.tree.structure(carry)
        if reset_carry is None and self.marks.resets is not None and draw is not None:
            name = "initialize_carry(...)"
            drawn = named_like(name, as_arrays(name, draw()), carry)
            reset_carry = time.without_keys(jax.tree.unflatten(structure, jax.tree.leaves(drawn)))
        else:
            reset_carry = named_like("reset_carry", reset_carry, carry)
        fresh = None if reset_carry is None else as_reset_carry(reset_carry, carry)
        return dataclasses.replace(self, carry=carry, reset_carry=fresh, named_pair=named_pair)

    def with_batch_axes(self, initialize: Callable[[Shape], PyTree], step: StepFn) -> Self:
        """Finds the cell's batch axes, if the call treats its rows differently."""
        lengths, mask, resets = self.marks
        if lengths is None and mask is None and resets is None:
            return self
        batch_shape = self.settings.batch_shape
        axes = BatchAxes.traced(batch_shape, self.carry, self.one_step, initialize, step)
        needs_rows = self.return_carry or mask is not None or resets is not None
        if needs_rows and (shapes := axes[0].merged(self.carry)):
            raise ValueError(
                f"The cell's carry has an array of shape {shapes[0]} that merges the batch, "
                f"{batch_shape}, with other axes, so padding and resets cannot find its rows. "
                "Give the batch axes of its own, and reshape inside the cell."
            )
        return dataclasses.replace(self, carry_axes=axes[0], output_axes=axes[1])

    def has_rows(self, y: PyTree) -> bool:
        """Whether the carry and a step's output have the batch axes first in every leaf."""
        return self.carry_axes.come_first(self.carry) and self.output_axes.come_first(y)

    def fused(self, cell: Fused) -> RNNResult:
        """Runs an LSTM or GRU as a stack of one layer."""
        settings = self.settings
        params, x = cell.params, self.inputs
        if cell.dtype is not None:
            params, x = cast_floats(params, cell.dtype), x.astype(cell.dtype)
        finals, outputs = rnn(
            dataclasses.replace(cell.spec, reverse=settings.reverse), params, x,
            (self.carry,), **self.marks._asdict(), time_major=settings.time_major,
            reset_carry=None if self.reset_carry is None else (self.reset_carry,),
            checkpoint_every=settings.checkpoint_every, product_dtype=settings.product_dtype,
            implementation=settings.implementation,
        )  # fmt: skip
        (final,), outputs = as_flax_returns(finals, outputs, (self.carry,), cell.counts_float32_as)
        return self._result(final, outputs, flip=settings.reverse and not self.keep_order)

    def unrolled(self, cell: StepFn) -> RNNResult:
        """Runs a cell that changes no state."""
        settings = self.settings
        final, outputs = unroll(
            cell, self.carry, self.inputs, **self.marks._asdict(), reset_carry=self.reset_carry,
            batch_ndim=len(settings.batch_shape), time_major=settings.time_major,
            reverse=settings.reverse, checkpoint_every=settings.checkpoint_every,
            product_dtype=settings.product_dtype, implementation=settings.implementation,
        )  # fmt: skip
        return self._result(final, outputs, flip=settings.reverse and not self.keep_order)

    def check_scan_serves(self, reason: str) -> None:
        """Objects to the options that Flax's scan cannot honour."""
        settings = self.settings
        asked = {"implementation": settings.implementation, "product_dtype": settings.product_dtype}
        for name, value in asked.items():
            if value not in (None, "xla"):
                raise ValueError(
                    f"`{name}` is {value!r}, but only Flax's scan serves this call, "
                    f"since {reason}. Pass {name}=None."
                )
        if settings.checkpoint_every is not None:
            warnings.warn(
                f"`checkpoint_every` does nothing here: the call runs in Flax's scan, since "
                f"{reason}. Use Flax's `remat` on the cell.",
                stacklevel=3,
            )

    def needs_in_padding(self, step: Callable[[PyTree, jax.Array], PyTree]) -> Needs | None:
        """What a skipped step must show the cell. `step` may also give the state that it keeps."""
        if (self.marks.seq_lengths is None and self.marks.mask is None) or 0 in self.inputs.shape:
            return None
        axes = self.carry_axes

        def on_rows(rows: PyTree, x: jax.Array) -> PyTree:
            new, y, *state = step(axes.with_rows(rows, self.carry), x)
            by_row = axes.rows_of(new, new), self.output_axes.rows_of(y, y)
            # State must see zeros, so a row that reaches it counts as mixed.
            kept = [jnp.sum(a) for a in jax.tree.leaves(state) if not is_key(jax.typeof(a))]
            return completed(by_row, (new, y)), kept

        rows = axes.rows_of(self.carry, self.carry)
        by_row = [True] * (len(jax.tree.leaves(rows)) + 1)
        return padding.needs_of(
            trace(on_rows, rows, self.one_step)[0], by_row, self.settings.batch_shape
        )

    def scanned(self, scan: FlaxScan, needs: Needs | None) -> RNNResult:
        """Runs in Flax's scan. Like Flax it reverses the inputs, so steps get the same keys."""
        settings = self.settings
        axis, (lengths, mask, resets) = len(settings.batch_shape), self.marks
        mask, resets = time.move_axis((mask, resets), settings.time_axis, axis)
        wrong, (mask, resets) = wrong_rows((mask, resets), axis), as_booleans((mask, resets))
        real = time.real_steps(lengths, mask, settings.steps)  # type: ignore[arg-type]
        restart = None if resets is None else time.restarts(resets, real, reverse=settings.reverse)
        steps = Steps(self.inputs, *time.move_axis((real, restart), axis, settings.time_axis))
        if settings.reverse:
            steps = self._flipped(steps)
        guarded = functools.partial(self._guarded, self._rules(steps, needs))
        final, outputs = scan(guarded, self.carry, time.move_axis(steps, settings.time_axis, 0))
        if wrong is not None:
            final = _with_nan_rows(wrong, self.carry_axes, final)
            outputs = jax.vmap(functools.partial(_with_nan_rows, wrong, self.output_axes))(outputs)
        if settings.reverse and self.keep_order:
            outputs = self._in_input_order(outputs)
        outputs = jax.tree.map(
            lambda y: jnp.moveaxis(y, 0, min(settings.time_axis, y.ndim - 1)), outputs
        )
        return self._result(final, outputs, flip=False)

    def _rules(self, steps: Steps, needs: Needs | None) -> Rules:
        """For the arrays of the carry that have batch axes, with those first."""
        rows_of = functools.partial(self.carry_axes.rows_of, like=self.carry)
        rules = Rules(None if self.reset_carry is None else rows_of(self.reset_carry))
        if needs is None:
            return rules
        steps = time.move_axis(steps, self.settings.time_axis, len(self.settings.batch_shape))
        return padding.stand_ins(needs, rows_of(self.carry), steps, rules, reverse=False)

    def _guarded(
        self, rules: Rules, cell: StepFn, carry: PyTree, step: Steps
    ) -> tuple[PyTree, PyTree]:
        """One step under the rules for padding, which leave arrays without batch axes alone."""
        whole: list[PyTree] = []  # The new carry and the output, with all their arrays.
        axes = self.carry_axes

        def on_rows(rows: PyTree, x: jax.Array, _: object) -> tuple[PyTree, PyTree]:
            new, y = as_pair(cell(axes.with_rows(rows, carry), x), function="cell")
            new, y = as_next_carry(new, carry, function="cell"), as_arrays("y", y)
            whole.extend((new, y))
            return axes.rows_of(new, new), self.output_axes.rows_of(y, y)

        new, y = time.guarded_step(on_rows, axes.rows_of(carry, carry), step, rules)
        return axes.with_rows(new, whole[0]), self.output_axes.with_rows(y, whole[1])

    def _in_input_order(self, outputs: PyTree) -> PyTree:
        """Flips time-major outputs, wherever they have the batch axes."""
        axes, (leaves, structure) = self.output_axes, jax.tree.flatten(outputs)
        places = axes.places([jax.ShapeDtypeStruct(y.shape[1:], y.dtype) for y in leaves])

        def flip(y: jax.Array, place: int | None) -> jax.Array:
            if place is None:
                return jnp.flip(y, 0)
            like_inputs = jnp.moveaxis(axes.moved(y, 1 + place, 1), 0, self.settings.time_axis)
            flipped = jnp.moveaxis(self._flipped(like_inputs), self.settings.time_axis, 0)
            return axes.moved(flipped, 1, 1 + place)

        return jax.tree.unflatten(structure, map(flip, leaves, places))

    def _flipped(self, tree: PyTree) -> PyTree:
        leading = len(self.settings.batch_shape) + 1
        return jax.tree.map(
            lambda a: flip_real_steps(a, self.marks, self.settings.time_axis, leading), tree
        )

    def _result(self, final: PyTree, outputs: PyTree, *, flip: bool) -> RNNResult:
        outputs = self._flipped(outputs) if flip else outputs
        if self.named_pair is not None:
            final = as_named("carry", LSTMCarry(*final), self.named_pair)
        return (final, outputs) if self.return_carry else outputs


def _with_nan_rows(wrong: jax.Array, axes: BatchAxes, tree: PyTree) -> PyTree:
    """An array without batch axes belongs to every row."""
    rows = with_nan_rows(wrong, axes.rows_of(tree, tree))
    return axes.with_rows(rows, with_nan_rows(wrong.any(), tree))


def _plain_pair(name: str, carry: PyTree) -> PyTree:
    return tuple(as_named(name, carry, LSTMCarry)) if is_named(carry) else carry
