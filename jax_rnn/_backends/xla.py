"""The definition: the step functions under `lax.scan`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jax_rnn import cells
from jax_rnn._params import Carry, CellParams, Params
from jax_rnn._spec import ElmanSpec, GRUSpec, LSTMSpec, Spec, runs_backward
from jax_rnn._time import guarded_step, scan_steps

# A step reads all the weights, and its gradient rewrites them all. With so many units for each row,
# that costs more than keeping every step's sums for one large product outside the loop.
_NARROW_FOR_VALUES, _NARROW_FOR_GRADIENTS = 32, 8
_NARROW_FOR_A_STEP = 8  # The same measure, for when `_weights_first` pays.


def run(
    spec: Spec, params: Params, inputs: Any, carry: Carry, mask: Any, restarts: Any
) -> tuple[Carry, jax.Array]:
    """Runs the stack on one group of `Operands`, whose floats all have one type."""
    given = inputs.dtype
    wide = jnp.promote_types(given, jnp.float32)
    params, inputs, carry = jax.tree.map(lambda a: a.astype(wide), (params, inputs, carry))
    xs, mask, restarts = jax.tree.map(lambda a: a.swapaxes(0, 1), (inputs, mask, restarts))
    steps, rows = xs.shape[:2]
    run_cell: Any = _scan
    if steps == 1:
        run_cell = _one_step
    elif _is_narrow(spec, rows, _NARROW_FOR_GRADIENTS) and getattr(spec, "reset_after", True):
        run_cell = _scan_with_late_gradients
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


def _recur(spec: Spec, params: CellParams, carry: Any, from_x: jax.Array, product: Any) -> Any:
    if isinstance(spec, LSTMSpec):
        return cells._lstm_recur(spec, params, carry, from_x, product)
    if isinstance(spec, ElmanSpec):
        return cells._elman_recur(spec, params, carry, from_x, product)
    return cells._gru_recur(spec, params, carry, from_x, product)


def _step(spec: Spec, params: CellParams, carry: Any, x: jax.Array, product: Any) -> Any:
    return _recur(spec, params, carry, cells._linear(x, params.w_ih, params.b_ih, product), product)


def _transposed(params: CellParams) -> CellParams:
    """XLA multiplies by `[in, out]` matrices far faster, and would transpose ours at every step.

    So a loop's matrices are transposed before it and again inside it, which cancels the cell's own.
    The loop passes `cells._times_transposed`, since the default has none to cancel for one row.
    """
    return jax.tree.map(jnp.transpose, params)


def _weights_first(x: jax.Array, weight: jax.Array) -> jax.Array:
    """On a CPU, XLA repacks a product's right side for each call, so that should be the small one.

    The barrier stops it from swapping the sides back.
    """
    return jax.lax.optimization_barrier(jnp.inner(weight, x)).T


def _one_step(spec: Spec, backward: bool, params: CellParams, carry: Any, *steps: Any) -> Any:
    """As from `step`, where a loop would only stop XLA from fusing."""
    rows, product = steps[0].shape[1], cells._product
    if _is_narrow(spec, rows, _NARROW_FOR_A_STEP) and rows > 1 and jax.default_backend() == "cpu":
        product = _weights_first
    cell = functools.partial(_step, spec, params, product=product)
    carry, y = guarded_step(cell, carry, *jax.tree.map(lambda a: a[0], steps))
    return carry, y[None]


def _is_narrow(spec: Spec, rows: int, units_per_row: int) -> bool:
    return not jax.export.is_symbolic_dim(rows) and rows * units_per_row <= spec.carry_size


def _input_products(params: CellParams, xs: jax.Array, mask: Any) -> jax.Array:
    real = xs if mask is None else jnp.where(mask[..., None], xs, 0)
    return cells._linear(real, params.w_ih, params.b_ih)


def _scan(
    spec: Spec, backward: bool, params: CellParams, carry: Any, xs: Any, mask: Any, restart: Any
) -> Any:
    flipped = _transposed(params)
    step: Any = _step
    if _is_narrow(spec, xs.shape[1], _NARROW_FOR_VALUES):
        xs, step = _input_products(params, xs, mask), _recur

    def cell(state: Any, x: jax.Array) -> Any:
        return step(spec, _transposed(flipped), state, x, cells._times_transposed)

    return scan_steps(cell, carry, xs, mask, restart, None, backward=backward)


_scan_with_late_gradients = jax.custom_jvp(_scan, nondiff_argnums=(0, 1))


@_scan_with_late_gradients.defjvp
def _late_gradients(spec: Spec, backward: bool, primals: Any, tangents: Any) -> Any:
    """A change of w_hh acts as a change of each step's b_hh, by that change times the step's `h`.

    Put so, its gradient is one product after the loop. It does not hold for a reset-before GRU.
    """
    (params, carry, xs, mask, restart), (d_params, d_carry, d_xs, _, _) = primals, tangents
    products = functools.partial(_input_products, mask=mask)
    from_x, d_from_x = jax.jvp(products, (params, xs), (d_params, d_xs))

    def others(cell: CellParams) -> Any:
        return cell.w_hr, cell.peephole

    def loop(moving: Any, carry: Any, sums: Any) -> Any:
        flipped = _transposed(params._replace(w_hr=moving[0], peephole=moving[1]))

        def cell(state: Any, step: Any) -> Any:
            (from_x, offset), own = step, _transposed(flipped)
            if offset is not None:
                own = own._replace(b_hh=offset if own.b_hh is None else own.b_hh[None] + offset)
            new_state, y = _recur(spec, own, state, from_x, cells._times_transposed)
            return new_state, (y, state.h if isinstance(spec, LSTMSpec) else state)

        final, (ys, seen) = scan_steps(cell, carry, sums, mask, restart, None, backward=backward)
        return (final, ys), seen

    apart = isinstance(spec, GRUSpec)  # Other cells only see the sum of their two products.
    sums = (from_x, jnp.zeros_like(from_x) if apart else None)
    results, linear, seen = jax.linearize(loop, others(params), carry, sums, has_aux=True)
    offsets = cells._linear(seen, d_params.w_hh, d_params.b_hh)
    d_sums = (d_from_x, offsets) if apart else (d_from_x + offsets, None)
    return results, linear(others(d_params), d_carry, d_sums)
