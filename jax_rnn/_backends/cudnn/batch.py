"""Runs one batch through cuDNN under our contract, which asks for more than cuDNN gives.

cuDNN takes time first, runs forward over right-padded rows, fails on empty ones, and promises
nothing about padding. So each row's real steps are moved to its front in the order of running,
padding is zeroed on the way in and out, and an empty row runs one step that is thrown away.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_rnn._backends.cudnn import calls
from jax_rnn._backends.cudnn.calls import Buffers, Job
from jax_rnn._backends.cudnn.cells import Mode, cell_of
from jax_rnn._params import Carry, LSTMCarry
from jax_rnn._spec import GatedSpec
from jax_rnn._transforms.kernel import Operands, PerOperand, Results
from jax_rnn._weights.flat import params_size


class _Rows:
    """Moves a batch's sequences and states to cuDNN's layout and back."""

    def __init__(self, spec: GatedSpec, mask: Any, has_holes: bool) -> None:
        self._is_lstm = cell_of(spec).mode == Mode.LSTM
        self._flips = spec.reverse and mask is None
        self._mask = self._kept = self._places = self._sources = self._lengths = None
        if mask is None:
            return
        self._mask = mask = mask.T
        self._lengths = lengths = mask.sum(axis=0, dtype=np.int32)
        steps = jax.lax.broadcasted_iota(np.int32, mask.shape, 0)
        self._kept = steps < lengths[None]
        if has_holes or spec.reverse:
            ranks = jnp.cumsum(mask, axis=0, dtype=np.int32) - 1 if has_holes else steps
            self._places = jnp.where(mask, lengths[None] - 1 - ranks if spec.reverse else ranks, 0)
            # Reversing a prefix undoes itself; closing holes does not.
            self._sources = self._places
            if has_holes:
                self._sources = jnp.argsort(jnp.where(mask, self._places, len(mask)), axis=0)

    @property
    def lengths(self) -> Any:
        return None if self._lengths is None else jnp.maximum(self._lengths, 1)

    def _move(self, sequences: Any, sources: Any, keep: Any) -> Any:
        if self._flips:
            return jnp.flip(sequences, axis=0)
        if sources is not None:
            sequences = jnp.take_along_axis(sequences, sources[..., None], axis=0, mode="clip")
        return sequences if keep is None else jnp.where(keep[..., None], sequences, 0)

    def sequences_in(self, sequences: Any) -> Any:
        return self._move(sequences.swapaxes(0, 1), self._sources, self._kept)

    def sequences_out(self, sequences: Any) -> Any:
        return self._move(sequences, self._places, self._mask).swapaxes(0, 1)

    def _unless_empty(self, carry: Carry, if_empty: Carry) -> Carry:
        if self._lengths is None:
            return carry
        empty = self._lengths[:, None] == 0
        return jax.tree.map(lambda a, b: jnp.where(empty, b, a), carry, if_empty)

    def states_in(self, carry: Any) -> tuple[Any, ...]:
        carry = self._unless_empty(carry, jax.tree.map(jnp.zeros_like, carry))
        if self._is_lstm:
            return jnp.stack([cell.h for cell in carry]), jnp.stack([cell.c for cell in carry])
        return (jnp.stack(carry),)

    def states_out(self, states: tuple[Any, ...], if_empty: Carry) -> Carry:
        h, *c = map(jnp.unstack, states)
        return self._unless_empty(tuple(map(LSTMCarry, c[0], h)) if c else h, if_empty)


def _weight_space(spec: GatedSpec, flat: jax.Array) -> jax.Array:
    """The flat vector itself, unless biases must be added: every algorithm takes both kinds."""
    forget_bias = getattr(spec, "forget_bias", 0.0)
    if not spec.bias:
        flat = jnp.pad(flat, (0, params_size(dataclasses.replace(spec, bias=True)) - len(flat)))
    if not forget_bias:
        return flat
    offsets = np.zeros((spec.num_cells, 2, spec.num_gates, spec.hidden_size), flat.dtype)
    offsets[:, 0, 1] = forget_bias
    matrices, biases = jnp.split(flat, [len(flat) - offsets.size])
    return jnp.concatenate([matrices, biases + offsets.ravel()])


def _buffers(spec: GatedSpec, rows: _Rows, operands: Operands) -> Buffers:
    x, weights = rows.sequences_in(operands.inputs), _weight_space(spec, operands.weights)
    return Buffers(x, weights, rows.states_in(operands.carry), rows.lengths)


def forward(
    job: Job, operands: Operands, *, has_holes: bool, training: bool
) -> tuple[Results, jax.Array | None]:
    """Returns the results and the reserve. `operands` are one group's, without that axis."""
    rows = _Rows(job.spec, operands.mask, has_holes)
    y, states, reserve = calls.forward(job, _buffers(job.spec, rows, operands), training=training)
    return Results(rows.states_out(states, operands.carry), rows.sequences_out(y)), reserve


def backward(
    job: Job,
    operands: Operands,
    outputs: jax.Array,
    reserve: Any,
    cotangents: Results,
    *,
    has_holes: bool,
    for_weights: bool,
) -> PerOperand:
    """The gradients, given what `forward` returned for the same job and operands."""
    rows = _Rows(job.spec, operands.mask, has_holes)
    y = rows.sequences_in(outputs)
    dy = jnp.zeros_like(y) if cotangents.outputs is None else rows.sequences_in(cotangents.outputs)
    dx, dweights, dstates = calls.backward(
        job,
        _buffers(job.spec, rows, operands),
        y,
        reserve,
        dy,
        rows.states_in(cotangents.carry),
        for_weights=for_weights,
    )
    return PerOperand(
        dweights[: len(operands.weights)] if for_weights else None,
        rows.sequences_out(dx),
        rows.states_out(dstates, cotangents.carry),
    )
