"""A stack of any cell in NumPy float64, a row and a step at a time, and comparisons with it.

A cell is given as `step(params, carry, x) -> (carry, y)` on one row, without a batch axis.
"""

import jax
import numpy as np
import reference
import rnn_cases

import jax_rnn


def run(spec, step, params, inputs, carry, reset_carry, **steps):
    """Returns the final carry and the outputs. Both carries have an entry a cell, rows first."""
    given = (steps.get(name) for name in rnn_cases.STEP_ARGUMENTS)
    rows = reference._cut_into_sequences(*inputs.shape[:2], *given)
    ways, finals = (False, True) if spec.bidirectional else (spec.reverse,), []
    for _ in range(spec.num_layers):
        halves = []
        for backward in ways:
            own = (tree[len(finals)] for tree in (params, carry, reset_carry))
            final, half = _run_cell(step, *own, inputs, rows, backward)
            finals.append(final)
            halves.append(half)
        outputs = np.concatenate(halves, axis=-1)
        if spec.residual and outputs.shape == inputs.shape:
            for row, sequences in enumerate(rows):
                for times in sequences:
                    outputs[row, times] += inputs[row, times]
        inputs = outputs
    return tuple(finals), outputs


def _run_cell(step, params, carry, reset_carry, inputs, rows, backward):
    finals, outputs = [], {}
    for row, sequences in enumerate(rows):
        if backward:
            sequences = [times[::-1] for times in reversed(sequences) if times]
        state = jax.tree.map(lambda leaf, row=row: leaf[row], carry)
        for number, times in enumerate(sequences):
            if number > 0:
                state = jax.tree.map(
                    lambda fresh, old, row=row: old if fresh is None else fresh[row],
                    reset_carry,
                    state,
                    is_leaf=lambda leaf: leaf is None,
                )
            for time in times:
                state, outputs[row, time] = step(params, state, inputs[row, time])
        finals.append(state)
    joined = np.zeros((*inputs.shape[:2], len(next(iter(outputs.values())))))
    for place, y in outputs.items():
        joined[place] = y
    return rnn_cases.stack(finals), joined


def gated_step(spec):
    """The step of `reference`'s LSTM, GRU or Elman cell."""

    def step(params, carry, x):
        one = type(spec)(len(x), spec.hidden_size)
        result = reference.rnn(one, [params], x[None, None], jax.tree.map(np.atleast_2d, (carry,)))
        leaves = [leaf[0] for leaf in jax.tree.leaves(result.carry)]
        return jax.tree.unflatten(jax.tree.structure(carry), leaves), result.outputs[0, 0]

    return step


def normal_like(tree, seed, scale=1.0):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda leaf: np.float32(scale * rng.standard_normal(leaf.shape)), tree)


def draw_steps(batch=4, time=6, names=rnn_cases.STEP_ARGUMENTS):
    """Lengths, a mask with holes, and resets."""
    return rnn_cases.draw(jax_rnn.ElmanSpec(1, 1), batch, time, names, seed=3).steps


def assert_matches(function, by_hand, *arguments):
    """Compares values, and each argument's gradient with a central difference of `by_hand`."""
    wide = jax.tree.map(np.float64, arguments)
    expected = by_hand(*wide)
    cotangent = normal_like(expected, 10)

    @jax.jit
    def train(*arguments):
        values, pullback = jax.vjp(function, *arguments)
        return values, pullback(cotangent)

    values, gradients = jax.device_get(train(*arguments))
    rnn_cases.assert_close(values, expected)
    for index, gradient in enumerate(gradients):
        direction = normal_like(gradient, index)

        def moved(size, index=index, direction=direction):
            own = jax.tree.map(lambda a, d: a + size * np.float64(d), wide[index], direction)
            return _inner(by_hand(*wide[:index], own, *wide[index + 1 :]), cotangent)

        slope = (moved(1e-6) - moved(-1e-6)) / 2e-6
        rnn_cases.assert_gradients_close(_inner(gradient, direction), slope)


def _inner(tree, other):
    pairs = zip(jax.tree.leaves(tree), jax.tree.leaves(other), strict=True)
    return sum(np.vdot(np.float64(a), b) for a, b in pairs)
