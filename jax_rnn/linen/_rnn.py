"""Flax's `RNN` for any Linen cell, on the fastest loop that gives the same result."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import TypeVar

import jax
from flax import linen as nn
from flax.core import scope as filters
from flax.core.scope import Filter
from flax.typing import InOutScanAxis
from jax.typing import DTypeLike

from jax_rnn._base.types import ArrayOrList, Implementation, PyTree, Shape, StepFn
from jax_rnn._base.watch_flax import has_interceptors, undoing_draws
from jax_rnn._checks.arrays import as_float_dtype, as_key
from jax_rnn._checks.trees import as_pair
from jax_rnn._engine.padding import Needs
from jax_rnn._engine.time import Steps
from jax_rnn._flax import stock
from jax_rnn._flax.any_cell import RNNResult, Run, ScanBody
from jax_rnn._flax.calls import Marks
from jax_rnn._spec import GRUSpec, LSTMSpec
from jax_rnn.linen._recurrent import ElmanCell, GRUCell, LSTMCell

T = TypeVar("T")

_STOCK: dict[type, tuple[type[LSTMSpec | GRUSpec], str]] = {
    nn.LSTMCell: (LSTMSpec, "ifgo"),
    nn.OptimizedLSTMCell: (LSTMSpec, "ifgo"),
    nn.GRUCell: (GRUSpec, "rzn"),
}
_OURS = (LSTMCell, GRUCell, ElmanCell)
_LSTMS = (nn.LSTMCell, nn.OptimizedLSTMCell, LSTMCell)


class RNN(nn.RNN):
    """`flax.linen.RNN`, faster. It has the same arguments, variables, first values and carry.

    Flax's LSTM and GRU cells run on the hand-written kernels, and other cells are compiled. A cell
    with mutable variables or random streams runs in Flax's own scan. Padding follows the rules of
    `jax_rnn.rnn`, so the outputs of skipped steps are zero.

    Attributes:
        product_dtype: As in `jax_rnn.rnn`.
        implementation: As in `jax_rnn.rnn`.
        checkpoint_every: As in `jax_rnn.rnn`.

    Examples:
        >>> import flax.linen as nn, jax, jax.numpy as jnp, jax_rnn.linen
        >>> theirs, ours = nn.RNN(nn.GRUCell(8)), jax_rnn.linen.RNN(nn.GRUCell(8))
        >>> x = jnp.ones((2, 5, 3))
        >>> variables = theirs.init(jax.random.key(0), x)
        >>> bool(jnp.allclose(ours.apply(variables, x), theirs.apply(variables, x), atol=1e-3))
        True
    """

    cell: nn.RNNCellBase
    time_major: bool = False
    return_carry: bool = False
    reverse: bool = False
    keep_order: bool = False
    unroll: int = 1
    variable_axes: Mapping[Filter, InOutScanAxis] = nn.RNN.variable_axes
    variable_broadcast: Filter = "params"
    variable_carry: Filter = False
    split_rngs: Mapping[Filter, bool] = nn.RNN.split_rngs
    _: dataclasses.KW_ONLY
    product_dtype: DTypeLike | None = None
    implementation: Implementation = None
    checkpoint_every: int | None = None

    def __call__(
        self,
        inputs: ArrayOrList,
        *,
        initial_carry: PyTree = None,
        init_key: jax.Array | None = None,
        seq_lengths: ArrayOrList | None = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        reverse: bool | None = None,
        keep_order: bool | None = None,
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
        if init_key is not None:
            as_key("init_key", init_key)

        def draw(key: jax.Array | None = None) -> PyTree:
            key = jax.random.key(0) if key is None else key
            return self.cell.initialize_carry(key, run.one_step.shape)

        carry = draw(init_key) if initial_carry is None else initial_carry
        fresh = draw if initial_carry is not None else lambda: carry
        default = None if _starts_at_zero(self.cell) else fresh
        run = run.starting_from(carry, reset_carry, default, type(self.cell) in _LSTMS)

        reason = self._scanned_variables()
        # A stock cell writes nothing once it has its parameters.
        is_settled = not (self.variable_axes or self.is_initializing()) and self.cell.variables
        if (reason is None or is_settled) and (fused := _fused(self.cell, run.inputs)):
            return run.fused(fused)
        run = run.with_batch_axes(*_without_state(self.cell))
        reason = reason or self._obstacle_in_a_step(run)
        if reason is None:
            return self._confined(lambda cell: run.unrolled(cell))
        if not self.is_initializing():
            run.check_scan_serves(reason)
        return run.scanned(self._scan, self._needs_in_padding(run))

    @nn.nowrap
    def _needs_in_padding(self, run: Run) -> Needs | None:
        keeps_state = self.variable_axes or not filters.is_filter_empty(self.variable_carry)
        if keeps_state or not self.cell.variables or self.is_initializing():
            return None
        return undoing_draws(
            self.cell, lambda: self._confined(lambda cell: run.needs_in_padding(cell))
        )[0]

    @nn.nowrap
    def _scanned_variables(self) -> str | None:
        """Why only Flax's scan gives the cell's variables their meaning, if so."""
        assert self.scope is not None
        if self.variable_axes or not filters.is_filter_empty(self.variable_carry):
            return "it has `variable_axes` or `variable_carry`"
        written = filters.intersect_filters(self.scope.mutable, self.variable_broadcast)
        if not filters.is_filter_empty(written):
            return "the collections in `variable_broadcast` are mutable"
        return None

    @nn.nowrap
    def _obstacle_in_a_step(self, run: Run) -> str | None:
        """Traces a step, and says what `unroll` could not carry, if anything."""

        def has_rows(cell: nn.Module) -> bool:
            types = jax.eval_shape(lambda h, x: cell(h, x), run.carry, run.one_step)
            return run.has_rows(as_pair(types, function="cell")[1])

        fits, has_drawn = undoing_draws(self.cell, lambda: self._confined(has_rows))
        if has_drawn:
            return "the cell draws on a random stream"
        return None if fits else "the cell has a carry or an output without the batch axes first"

    @nn.nowrap
    def _confined(self, function: Callable[[nn.Module], T]) -> T:
        """Calls `function` on the cell, with only the variables and streams of Flax's scan."""
        streams: Filter = False
        for each in self.split_rngs:
            streams = filters.union_filters(streams, each)
        lifted = nn.map_variables(function, self.variable_broadcast, variables=False, rngs=streams)
        return lifted(self.cell)

    @nn.nowrap
    def _scan(self, body: ScanBody, carry: PyTree, steps: Steps) -> tuple[PyTree, PyTree]:
        scan = nn.scan(
            lambda cell, carry, step: body(cell, carry, step),
            variable_axes=self.variable_axes,
            variable_broadcast=self.variable_broadcast,
            variable_carry=self.variable_carry,
            split_rngs=self.split_rngs,
            unroll=self.unroll,
        )
        return scan(self.cell, carry, steps)


def _without_state(cell: nn.Module) -> tuple[Callable[[Shape], PyTree], StepFn]:
    """The cell's `initialize_carry` and step on variables of their own, to trace their shapes."""

    def call(method: str, *arguments: PyTree) -> PyTree:
        copy = cell.copy(parent=None)
        return copy.init_with_output(jax.random.key(0), *arguments, method=method)[0]

    return (
        lambda input_shape: call("initialize_carry", jax.random.key(0), input_shape),
        lambda carry, x: call("__call__", carry, x),
    )


def _starts_at_zero(cell: PyTree) -> bool:
    return type(cell) in (*_STOCK, *_OURS) and cell.carry_init in (None, nn.initializers.zeros)


def _fused(cell: PyTree, inputs: jax.Array) -> stock.Fused | None:
    """The cell as a stack, if it is certain to compute what the stack does."""
    if has_interceptors():
        return None
    if type(cell) in _OURS and cell.implementation is None and cell.product_dtype is None:
        spec, weights = cell._spec_and_weights("inputs", inputs)
        dtype = None if cell.dtype is None else as_float_dtype("dtype", cell.dtype)
        return stock.Fused(spec, weights.params, dtype, cell.param_dtype)
    if type(cell) not in _STOCK or not stock.has_usual_functions(cell.gate_fn, cell.activation_fn):
        return None
    (spec_type, gates), params = _STOCK[type(cell)], nn.unbox(cell.variables.get("params", {}))
    biased = {"hi", "hf", "hg", "ho"} if spec_type is LSTMSpec else {"ir", "iz", "in", "hn"}

    def dense(name: str) -> stock.Dense:
        return stock.Dense(params[name]["kernel"], params[name]["bias"] if name in biased else None)

    try:
        from_x, from_h = ([dense(side + gate) for gate in gates] for side in "ih")
    except KeyError:  # Flax's cell will say which is missing.
        return None
    return stock.fuse(spec_type, from_x, from_h, inputs, cell.dtype)
