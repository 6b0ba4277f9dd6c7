"""The options of `research.rnn`, each as a wrapper around the cells of a stack."""

import dataclasses
import functools
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax

from jax_rnn._base.types import PyTree
from jax_rnn._cells import cell_of
from jax_rnn._cells.layer_norm import LayerNormParams, NormalizedMatrix, normalized_c
from jax_rnn._cells.linear import Matrix, linear
from jax_rnn._cells.shapes import cell_carry_types
from jax_rnn._engine import noise, time
from jax_rnn._engine.call import Call
from jax_rnn._engine.wrappers import CellStep, Masks, Recorder, Wrapper
from jax_rnn._params import Carry
from jax_rnn._spec import LSTMSpec, Spec, runs_backward


@dataclasses.dataclass(frozen=True)
class LayerNorm(Wrapper):
    """Normalizes both products, and an LSTM's `c` on its way to `h`. It must be the innermost."""

    name = "layer_norm"
    epsilon: float

    def wrap(self, call: Call, step: CellStep, weights: LayerNormParams, masks: Masks) -> CellStep:
        if isinstance(call.spec, LSTMSpec):
            cuts: tuple[int, ...] = ()
            read_c = functools.partial(normalized_c, weights, self.epsilon)
            step = functools.partial(step, read_c=read_c)
        else:  # A GRU's candidate is normalized apart from its two gates.
            cuts = (2 * call.spec.hidden_size,)

        def normalized_step(params: PyTree, carry: PyTree, x: jax.Array) -> PyTree:
            w_ih = NormalizedMatrix(params.w_ih, weights.scale_ih, cuts, self.epsilon)
            w_hh = NormalizedMatrix(params.w_hh, weights.scale_hh, cuts, self.epsilon)
            return step(params._replace(w_ih=w_ih, w_hh=w_hh), carry, x)

        return normalized_step


@dataclasses.dataclass(frozen=True)
class Zoneout(Wrapper):
    """Units keep their old values at random. Without masks, each takes its expected value."""

    name = "zoneout"
    rates: tuple[float, ...]  # One for each array of a cell's carry.

    def draw(self, call: Call, key: jax.Array, cell_index: int) -> Masks:
        leading = (*call.settings.batch_shape, call.settings.steps)
        keys, sizes = _cell_keys(call.spec, key, cell_index)[1:], _carry_sizes(call.spec)
        held = [
            jax.random.bernoulli(array_key, rate, (*leading, size)) if rate else None
            for array_key, rate, size in zip(keys, self.rates, sizes, strict=True)
        ]
        return Masks(by_step=held)

    def wrap(self, call: Call, step: CellStep, weights: None, masks: Masks) -> CellStep:
        held = masks.by_step or [None] * len(self.rates)

        def zoned_step(params: PyTree, old: PyTree, x: jax.Array) -> PyTree:
            new, structure = jax.tree.flatten(step(params, old, x)[0])
            arrays = list(map(_zone_out, self.rates, held, jax.tree.leaves(old), new))
            return jax.tree.unflatten(structure, arrays), arrays[-1]

        return zoned_step


def _zone_out(rate: float, held: jax.Array | None, old: jax.Array, new: jax.Array) -> jax.Array:
    if rate == 0:
        return new
    return rate * old + (1 - rate) * new if held is None else jnp.where(held, old, new)


@dataclasses.dataclass(frozen=True)
class RecurrentDropout(Wrapper):
    """Masks `h` only where it enters the recurrent product, with one mask for all steps."""

    name = "recurrent_dropout"
    rate: float

    def draw(self, call: Call, key: jax.Array, cell_index: int) -> Masks:
        ones = jnp.ones((*call.settings.batch_shape, call.spec.carry_size), call.state_dtype)
        return Masks(by_row=noise.drop(_cell_keys(call.spec, key, cell_index)[0], ones, self.rate))

    def wrap(self, call: Call, step: CellStep, weights: None, masks: Masks) -> CellStep:
        def dropped_step(params: PyTree, carry: PyTree, x: jax.Array) -> PyTree:
            return step(params._replace(w_hh=_MaskedMatrix(params.w_hh, masks.by_row)), carry, x)

        return dropped_step


@dataclasses.dataclass(frozen=True, eq=False)
class _MaskedMatrix(Matrix):
    """Its product is `W (mask * v)`."""

    weight: jax.Array | Matrix
    mask: jax.Array  # `[rows, features]`, scaled so that the mean stays.

    def times(self, v: jax.Array) -> jax.Array:
        return linear(self.weight, v * self.mask)

    def __getitem__(self, rows: slice) -> Self:
        return dataclasses.replace(self, weight=self.weight[rows])


@dataclasses.dataclass(frozen=True)
class InputDropout(Wrapper):
    """Masks each layer's input, with one mask for all steps and both directions."""

    name = "input_dropout"
    acts_in_the_loop = False
    rate: float

    def draw(self, call: Call, key: jax.Array, cell_index: int) -> Masks:
        layer, direction = divmod(cell_index, call.spec.num_directions)
        if direction > 0:
            return Masks()
        shape = (*call.settings.batch_shape, 1, call.spec._widths()[layer])
        stream = jax.random.fold_in(key, call.spec.num_layers + layer)
        return Masks(by_row=jax.random.bernoulli(stream, 1 - self.rate, shape))

    def layer_input(self, x: jax.Array, row_mask: jax.Array) -> jax.Array:
        return noise.apply(row_mask, x, self.rate)


@dataclasses.dataclass(frozen=True)
class ReturnCarries(Recorder):
    """Adds each cell's carry after each step. At a skipped step it is the one passing through."""

    name = "return_carries"

    def record(self, carry: PyTree) -> PyTree:
        return carry

    def result(
        self, call: Call, initial: Carry, records: tuple[PyTree, ...], mask: jax.Array | None
    ) -> Carry:
        carries = []
        for index, (start, history) in enumerate(zip(initial, records, strict=True)):
            reverse = runs_backward(call.spec, index % call.spec.num_directions)
            fill = functools.partial(_fill_skipped_steps, mask, reverse)
            carries.append(jax.tree.map(fill, start, history))
        return tuple(carries)


def _fill_skipped_steps(
    mask: jax.Array | None, reverse: bool, start: jax.Array, history: jax.Array
) -> jax.Array:
    """Gives a skipped step the value of the last real step that ran before it, or else `start`."""
    history = history.astype(start.dtype)
    if mask is None or 0 in mask.shape:
        return history
    numbers, steps = lax.broadcasted_iota(jnp.int32, mask.shape, 1), mask.shape[1]
    if reverse:
        last = lax.cummin(jnp.where(mask, numbers, steps), 1, reverse=True)
    else:
        last = lax.cummax(jnp.where(mask, numbers, -1), 1)
    places = last.reshape(last.shape + (1,) * (history.ndim - 2))
    passed = jnp.take_along_axis(history, places, axis=1, mode="clip")
    return time.select_rows((last < 0) | (last == steps), start[:, None], passed)


def _carry_sizes(spec: Spec) -> list[int]:
    return [leaf.shape[0] for leaf in jax.tree.leaves(cell_carry_types(cell_of(spec), ()))]


def _cell_keys(spec: Spec, key: jax.Array, cell_index: int) -> jax.Array:
    """A cell's key for recurrent dropout, and then its key for zoneout of each array."""
    stream = jax.random.fold_in(key, 2 * spec.num_layers + cell_index)
    return jax.random.split(stream, 1 + len(_carry_sizes(spec)))
