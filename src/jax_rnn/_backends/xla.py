"""The definition: the step functions under `lax.scan`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jax_rnn import cells
from jax_rnn._params import Carry, CellParams, Params
from jax_rnn._spec import ElmanSpec, GRUSpec, LSTMSpec, Spec, runs_backward
from jax_rnn._time import guarded_step, scan_steps

# A step reads all the weights, and its gradient rewrites them all. With this many times more units
# than rows, that costs more than keeping every step's sums for one large product outside the loop.
_UNITS_PER_ROW = 8


def run(
    spec: Spec, params: Params, inputs: Any, carry: Carry, mask: Any, restarts: Any
) -> tuple[Carry, jax.Array]:
    """Runs the stack on one group of `Operands`, whose floats all have one type."""
    given = inputs.dtype
    wide = jnp.promote_types(given, jnp.float32)
    params, inputs, carry = jax.tree.map(lambda a: a.astype(wide), (params, inputs, carry))
    xs, mask, restarts = jax.tree.map(lambda a: a.swapaxes(0, 1), (inputs, mask, restarts))
    steps, rows = xs.shape[:2]
    run_cell: Any = _scan_whole_steps
    if steps == 1:
        run_cell = _one_step
    elif not jax.export.is_symbolic_dim(rows) and rows * _UNITS_PER_ROW <= spec.carry_size:
        run_cell = _scan_after_input_product
    finals = []
    for layer in range(spec.num_layers):
        halves = []
        for direction in range(spec.num_directions):
            index = layer * spec.num_directions + direction
            restart = None if restarts is None else restarts[..., direction]
            backward = runs_backward(spec, direction)
            final, ys = run_cell(spec, backward, params[index], carry[index], xs, mask, restart)
            finals.append(final)
            halves.append(ys)
        xs = jnp.concatenate(halves, axis=-1)
    return jax.tree.map(lambda a: a.astype(given), (tuple(finals), xs.swapaxes(0, 1)))


def _recur(spec: Spec, params: CellParams, carry: Any, from_x: jax.Array) -> Any:
    if isinstance(spec, LSTMSpec):
        return cells._lstm_recur(spec, params, carry, from_x)
    if isinstance(spec, ElmanSpec):
        return cells._elman_recur(spec, params, carry, from_x)
    return cells._gru_recur(spec, params, carry, from_x)


def _step(spec: Spec, params: CellParams, carry: Any, x: jax.Array) -> Any:
    return _recur(spec, params, carry, cells._linear(x, params.w_ih, params.b_ih))


def _transposed(params: CellParams) -> CellParams:
    """XLA multiplies by `[in, out]` matrices far faster, and would transpose ours at every step.

    So a loop's matrices are transposed before it and again inside it, which cancels the cell's own.
    """
    return jax.tree.map(jnp.transpose, params)


def _one_step(spec: Spec, backward: bool, params: CellParams, carry: Any, *steps: Any) -> Any:
    """As from `step`, where a loop would only stop XLA from fusing."""
    cell = functools.partial(_step, spec, params)
    carry, y = guarded_step(cell, carry, *jax.tree.map(lambda a: a[0], steps))
    return carry, y[None]


def _scan_whole_steps(
    spec: Spec, backward: bool, params: CellParams, carry: Any, *steps: Any
) -> Any:
    flipped = _transposed(params)

    def cell(state: Any, x: jax.Array) -> Any:
        return _step(spec, _transposed(flipped), state, x)

    xs, mask, restart = steps
    return scan_steps(cell, carry, xs, mask, restart, None, backward=backward)


def _scan_after_input_product(
    spec: Spec, backward: bool, params: CellParams, carry: Any, xs: Any, mask: Any, restart: Any
) -> Any:
    xs = xs if mask is None else jnp.where(mask[..., None], xs, 0)
    arguments = (params, carry, cells._linear(xs, params.w_ih, params.b_ih), mask, restart)
    # Such a GRU's w_hh multiplies more than the previous h.
    if isinstance(spec, GRUSpec) and not spec.reset_after:
        return _scan_recurrence.fun(spec, backward, *arguments)
    return _scan_recurrence(spec, backward, *arguments)


def _scan_with_offsets(
    spec: Spec, backward: bool, params: CellParams, carry: Any, sums: Any, mask: Any, restart: Any
) -> Any:
    """`sums` holds each step's input product, and an offset to its b_hh or None.

    Beside the outputs it returns the `h` that each step saw.
    """
    flipped = _transposed(params)

    def cell(state: Any, step: Any) -> Any:
        (from_x, offset), own = step, _transposed(flipped)
        if offset is not None:
            bias = 0 if own.b_hh is None else own.b_hh[None]
            own = own._replace(b_hh=bias + offset)
        new_state, y = _recur(spec, own, state, from_x)
        return new_state, (y, state.h if isinstance(spec, LSTMSpec) else state)

    return scan_steps(cell, carry, sums, mask, restart, None, backward=backward)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _scan_recurrence(
    spec: Spec, backward: bool, params: CellParams, carry: Any, from_x: Any, mask: Any, restart: Any
) -> Any:
    final, (ys, _) = _scan_with_offsets(
        spec, backward, params, carry, (from_x, None), mask, restart
    )
    return final, ys


@_scan_recurrence.defjvp
def _scan_recurrence_jvp(spec: Spec, backward: bool, primals: Any, tangents: Any) -> Any:
    """A change of w_hh acts as a change of each step's b_hh, by that change times the step's `h`.

    Put so, its gradient is one product after the loop.
    """
    (params, carry, from_x, mask, restart), (d_params, d_carry, d_from_x, _, _) = primals, tangents
    only_sums_matter = not isinstance(spec, GRUSpec)  # Then the offset can join the input's part.

    def others(cell: CellParams) -> Any:
        return cell.w_hr, cell.peephole

    def loop(moving: Any, carry: Any, sums: Any) -> Any:
        own = params._replace(w_hr=moving[0], peephole=moving[1])
        final, (ys, seen) = _scan_with_offsets(spec, backward, own, carry, sums, mask, restart)
        return (final, ys), seen

    sums = (from_x, None if only_sums_matter else jnp.zeros_like(from_x))
    results, linear, seen = jax.linearize(loop, others(params), carry, sums, has_aux=True)
    offsets = cells._linear(seen, d_params.w_hh, d_params.b_hh)
    d_sums = (d_from_x + offsets, None) if only_sums_matter else (d_from_x, offsets)
    return results, linear(others(d_params), d_carry, d_sums)
