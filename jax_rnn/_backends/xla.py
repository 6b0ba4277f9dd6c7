"""The definition: a cell's step under `lax.scan`, with its products laid out as XLA likes them."""

import functools

import jax
import jax.numpy as jnp

from jax_rnn._base.types import Activation, PyTree
from jax_rnn._cells.protocol import Linear, add_bias, plain_linear
from jax_rnn._engine import layers
from jax_rnn._engine.call import Call
from jax_rnn._engine.time import Rules, Steps, guarded_step, padded, scan_steps

# A step reads all the weights, and its gradient rewrites them all. With so many units for each row,
# that costs more than keeping every step's sums for one large product outside the loop.
_NARROW_FOR_VALUES, _NARROW_FOR_GRADIENTS = 32, 8
_NARROW_FOR_A_STEP = 8  # The same measure, for when `_weights_first` pays.


def run_cell(call: Call, params: PyTree, carry: PyTree, steps: Steps, rules: Rules) -> PyTree:
    """A `layers.RunCell`."""
    rows, length = jax.tree.leaves(steps)[0].shape[:2]
    if length == 1:
        return _one_step(call, params, carry, steps, rules)
    if _is_narrow(call, rows, _NARROW_FOR_GRADIENTS) and _maps(call, params):
        return _scan_with_late_gradients(call, params, carry, steps, rules)
    return _scan(call, params, carry, steps, rules)


run_layer = functools.partial(layers.cell_by_cell, run_cell)


def _is_narrow(call: Call, rows: int, units_per_row: int) -> bool:
    return not jax.export.is_symbolic_dim(rows) and rows * units_per_row <= call.spec.carry_size


def _transposed_once(weight: jax.Array, bias: jax.Array | None) -> Activation:
    """XLA multiplies by `[in, out]` matrices far faster, and would transpose ours at every step."""
    transposed = weight.T
    return lambda v: add_bias(v @ transposed, bias)


def _weights_first(weight: jax.Array, bias: jax.Array | None) -> Activation:
    """On a CPU, XLA repacks a product's right side for each call, so that should be the small one.

    The barrier stops it from swapping the sides back.
    """
    return lambda v: add_bias(jax.lax.optimization_barrier(jnp.inner(weight, v)).T, bias)


def _one_step(call: Call, params: PyTree, carry: PyTree, steps: Steps, rules: Rules) -> PyTree:
    """As from `step`, where a loop would only stop XLA from fusing."""
    rows = jax.tree.leaves(steps)[0].shape[0]
    linear: Linear = plain_linear
    if _is_narrow(call, rows, _NARROW_FOR_A_STEP) and rows > 1 and jax.default_backend() == "cpu":
        linear = _weights_first
    step = layers.reporting(call, call.cell.bind(params, linear))
    carry, y = guarded_step(step, carry, jax.tree.map(lambda a: a[:, 0], steps), rules)
    return carry, jax.tree.map(lambda a: a[:, None], y)


def _mapped_inputs(call: Call, params: PyTree, steps: Steps) -> PyTree:
    """The work on the inputs alone, for all steps at once, with time first in memory."""
    inputs = steps.inputs if steps.real is None else padded(steps.inputs, steps.real)
    return _swapped(call.cell.input_map(params, plain_linear)(_swapped(inputs)))


def _swapped(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda a: a.swapaxes(0, 1), tree)


def _scan(call: Call, params: PyTree, carry: PyTree, steps: Steps, rules: Rules) -> PyTree:
    if _is_narrow(call, jax.tree.leaves(steps)[0].shape[0], _NARROW_FOR_VALUES):
        steps = steps._replace(inputs=_mapped_inputs(call, params, steps))
        step = call.cell.recurrence(params, _transposed_once)
    else:
        step = call.cell.bind(params, _transposed_once)
    return scan_steps(layers.reporting(call, step), carry, steps, rules, reverse=call.spec.reverse)


def _maps(call: Call, params: PyTree) -> list[tuple[jax.Array, jax.Array | None]]:
    """The matrices and biases that the cell's recurrence asks for, in order."""
    found = []

    def note(weight: jax.Array, bias: jax.Array | None) -> Activation:
        found.append((weight, bias))
        return plain_linear(weight, bias)

    call.cell.recurrence(params, note)
    return found


_scan_with_late_gradients = jax.custom_jvp(_scan, nondiff_argnums=(0,))


@_scan_with_late_gradients.defjvp
def _late_gradients(call: Call, primals: PyTree, tangents: PyTree) -> PyTree:
    """A change of a matrix acts as an offset to each step's product: that change times its vector.

    Put so, the matrix's gradient is one product after the loop.
    """
    (params, carry, steps, rules), (d_params, d_carry, d_steps, d_rules) = primals, tangents

    def before(params: PyTree, inputs: PyTree) -> PyTree:
        return _maps(call, params), _mapped_inputs(call, params, steps._replace(inputs=inputs))

    (maps, mapped), (d_maps, d_mapped) = jax.jvp(
        before, (params, steps.inputs), (d_params, d_steps.inputs)
    )
    products = [_transposed_once(*own) for own in maps]

    def loop(params: PyTree, carry: PyTree, rules: Rules, inputs: PyTree) -> PyTree:
        def step(state: PyTree, x: PyTree, time: jax.Array | None) -> PyTree:
            seen: list[list[jax.Array]] = []

            def offset_linear(*_: object) -> Activation:
                index = len(seen)
                seen.append([])

                def apply(v: jax.Array) -> jax.Array:
                    seen[index].append(v)
                    return products[index](v) + x[1][index]

                return apply

            recur = layers.reporting(call, call.cell.recurrence(params, offset_linear))
            state, y = recur(state, x[0], time)
            return state, (y, [vector for (vector,) in seen])

        timed = steps._replace(inputs=inputs)
        final, (ys, seen) = scan_steps(step, carry, timed, rules, reverse=call.spec.reverse)
        return (final, ys), seen

    lead = jax.tree.leaves(mapped)[0]
    zeros = [jnp.zeros_like(lead, shape=(*lead.shape[:2], len(weight))) for weight, _ in maps]
    results, linear, seen = jax.linearize(loop, params, carry, rules, (mapped, zeros), has_aux=True)
    offsets = [plain_linear(*own)(v) for own, v in zip(d_maps, _swapped(seen), strict=True)]
    return results, linear(d_params, d_carry, d_rules, (d_mapped, _swapped(offsets)))
