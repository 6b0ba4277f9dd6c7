"""Flax's `RNN` for any NNX cell, on the fastest loop that gives the same result."""

from __future__ import annotations

import operator
from collections.abc import Mapping

import jax
from flax import nnx
from flax.nnx.nn import dtypes
from jax.typing import DTypeLike

from jax_rnn._base.types import ArrayOrList, Implementation, PyTree, Shape
from jax_rnn._checks.arrays import as_float_dtype
from jax_rnn._checks.trees import as_pair
from jax_rnn._engine.time import Steps
from jax_rnn._flax import stock
from jax_rnn._flax.any_cell import RNNResult, Run, ScanBody
from jax_rnn._flax.calls import Marks
from jax_rnn._spec import GRUSpec, LSTMSpec
from jax_rnn.nnx._recurrent import ElmanCell, GRUCell, LSTMCell

_STOCK: dict[type, tuple[type[LSTMSpec | GRUSpec], list[str], list[str]]] = {
    nnx.LSTMCell: (LSTMSpec, ["ii", "if_", "ig", "io"], ["hi", "hf", "hg", "ho"]),
    nnx.OptimizedLSTMCell: (LSTMSpec, ["dense_i"], ["dense_h"]),
    nnx.GRUCell: (GRUSpec, ["dense_i"], ["dense_h"]),
}
_OURS = (LSTMCell, GRUCell, ElmanCell)
_LSTMS = (nnx.LSTMCell, nnx.OptimizedLSTMCell, LSTMCell)
_transforms = getattr(nnx, "compat", nnx)  # Where newer versions keep those that take `StateAxes`.


class RNN(nnx.RNN):
    """`flax.nnx.RNN`, faster. It has the same arguments, state, first values and carry.

    Flax's LSTM and GRU cells run on the hand-written kernels, and other cells are compiled. A cell
    that changes its state or draws on a stream runs in Flax's own scan. Padding follows the rules
    of `jax_rnn.rnn`, so the outputs of skipped steps are zero.

    Args:
        product_dtype: As in `jax_rnn.rnn`.
        implementation: As in `jax_rnn.rnn`.
        checkpoint_every: As in `jax_rnn.rnn`.

    Examples:
        >>> import jax.numpy as jnp, jax_rnn.nnx
        >>> from flax import nnx
        >>> cell, x = nnx.GRUCell(3, 8, rngs=nnx.Rngs(0)), jnp.ones((2, 5, 3))
        >>> bool(jnp.allclose(jax_rnn.nnx.RNN(cell)(x), nnx.RNN(cell)(x), atol=1e-3))
        True
    """

    def __init__(
        self,
        cell: nnx.RNNCellBase,
        *,
        time_major: bool = False,
        return_carry: bool = False,
        reverse: bool = False,
        keep_order: bool = False,
        unroll: int = 1,
        state_axes: Mapping[str, int | type[nnx.Carry] | None] | None = None,
        broadcast_rngs: nnx.filterlib.Filter = None,
        rngs: nnx.Rngs | nnx.RngStream | bool = True,
        product_dtype: DTypeLike | None = None,
        implementation: Implementation = None,
        checkpoint_every: int | None = None,
    ) -> None:
        super().__init__(
            cell, time_major=time_major, return_carry=return_carry, reverse=reverse,
            keep_order=keep_order, unroll=unroll, state_axes=state_axes,
            broadcast_rngs=broadcast_rngs, rngs=rngs,
        )  # fmt: skip
        self.implementation, self.checkpoint_every = implementation, checkpoint_every
        self.product_dtype = product_dtype

    def __call__(
        self,
        inputs: ArrayOrList,
        *,
        initial_carry: PyTree = None,
        seq_lengths: ArrayOrList | None = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        reverse: bool | None = None,
        keep_order: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | None = None,
        mask: ArrayOrList | None = None,
        resets: ArrayOrList | None = None,
        reset_carry: PyTree = None,
    ) -> RNNResult:
        """Runs the cell over sequences. It takes the arguments of Flax's `RNN`, and these.

        Args:
            mask: `[*batch, time]`, false at steps to skip.
            resets: `[*batch, time]`, true where a new sequence starts.
            reset_carry: What a reset restores. By default, what this call drew from the cell's
                `initialize_carry`. With an `initial_carry`, that is drawn with `key(0)`.

        Returns:
            The outputs, or `(carry, outputs)` with `return_carry`.
        """
        run = Run.of(
            self, inputs, Marks(seq_lengths, mask, resets), return_carry=return_carry,
            time_major=time_major, reverse=reverse, keep_order=keep_order,
        )  # fmt: skip
        if not isinstance(rngs, nnx.Rngs | nnx.RngStream | None):
            raise TypeError(f"`rngs` must be such as nnx.Rngs(0), but got {type(rngs).__name__}.")
        stream = rngs.carry.fork() if isinstance(rngs, nnx.Rngs) else rngs or self.rngs
        shape, cell = run.one_step.shape, self.cell
        carry = cell.initialize_carry(shape, stream) if initial_carry is None else initial_carry

        def initialize(input_shape: Shape) -> PyTree:
            return nnx.clone(cell).initialize_carry(input_shape, nnx.RngStream(0, tag="carry"))

        def step(carry: PyTree, x: jax.Array) -> tuple[PyTree, PyTree]:
            return nnx.clone(cell)(carry, x)

        def fresh() -> PyTree:
            return carry if initial_carry is None else initialize(shape)

        default = None if _starts_at_zero(cell) else fresh
        run = run.starting_from(carry, reset_carry, default, type(cell) in _LSTMS)
        reason = None
        maps_state = any(axis not in (None, nnx.Carry) for axis in self.state_axes.values())
        if self.broadcast_rngs is not None or maps_state:
            reason = "it has `state_axes` or `broadcast_rngs`"
        elif fused := _fused(cell, run.inputs):
            return run.fused(fused)
        run = run.with_batch_axes(initialize, step)
        reason = reason or _needs_flax_scan(cell, run)
        if reason is None:
            return run.unrolled(step)
        run.check_scan_serves(reason)

        def step_with_state(carry: PyTree, x: jax.Array) -> PyTree:
            copy = nnx.clone(cell)
            return *as_pair(copy(carry, x), function="cell"), nnx.state(copy)

        return run.scanned(
            self._scan, None if maps_state else run.needs_in_padding(step_with_state)
        )

    def _scan(self, body: ScanBody, carry: PyTree, steps: Steps) -> tuple[PyTree, PyTree]:
        shared = nnx.All(nnx.RngState, self.broadcast_rngs)
        axes = nnx.StateAxes([(shared, None), *self.state_axes.items()])
        scan = _transforms.scan(
            body, in_axes=(axes, nnx.Carry, 0), out_axes=(nnx.Carry, 0), unroll=self.unroll
        )
        split = _transforms.split_rngs(splits=1, only=self.broadcast_rngs, squeeze=True)
        return split(scan)(self.cell, carry, steps)


def _needs_flax_scan(cell: nnx.RNNCellBase, run: Run) -> str | None:
    """Traces a step of a copy of the cell, and says what `unroll` could not carry, if anything."""
    changed = []

    def step(carry: PyTree, x: jax.Array) -> PyTree:
        copy = nnx.clone(cell)
        before = jax.tree.leaves(nnx.state(copy))
        result = copy(carry, x)
        after = jax.tree.leaves(nnx.state(copy))
        changed.append(len(before) != len(after) or any(map(operator.is_not, before, after)))
        return result

    _, y = as_pair(jax.eval_shape(step, run.carry, run.one_step), function="cell")
    if changed[0]:
        return "the cell changes its state or draws on a stream"
    return (
        None
        if run.has_rows(y)
        else "the cell has a carry or an output without the batch axes first"
    )


def _starts_at_zero(cell: PyTree) -> bool:
    return type(cell) in (*_STOCK, *_OURS) and getattr(cell, "carry_init", None) is None


def _is_plain(layer: PyTree, dtype: object) -> bool:
    """Whether a cell's layer is still Flax's, and not an adapter or a quantized one."""
    return (
        type(layer) is nnx.Linear
        and layer.dot_general is jax.lax.dot_general
        and layer.promote_dtype is dtypes.promote_dtype
        and (layer.dtype, layer.precision) == (dtype, None)
        and getattr(layer, "preferred_element_type", None) is None
    )


def _fused(cell: PyTree, inputs: jax.Array) -> stock.Fused | None:
    """The cell as a stack, if it is certain to compute what the stack does."""
    if type(cell) in _OURS and cell.implementation is None and cell.product_dtype is None:
        dtype = None if cell.dtype is None else as_float_dtype("dtype", cell.dtype)
        return stock.Fused(cell.spec, cell._weights().params, dtype, cell.param_dtype)
    if type(cell) not in _STOCK or not stock.has_usual_functions(cell.gate_fn, cell.activation_fn):
        return None
    spec_type, *names = _STOCK[type(cell)]
    sides = [[getattr(cell, name) for name in side] for side in names]
    if not all(_is_plain(layer, cell.dtype) for side in sides for layer in side):
        return None
    from_x, from_h = (
        [stock.Dense(each.kernel[...], each.bias[...] if each.use_bias else None) for each in side]
        for side in sides
    )
    return stock.fuse(spec_type, from_x, from_h, inputs, cell.dtype)
