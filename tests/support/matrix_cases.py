"""Drawn arguments for `matrix_scan`, and its equations in NumPy float64, a sequence at a time."""

import functools

import any_cell
import jax
import numpy as np
import reference

import jax_rnn


def draw(rows=3, steps=21, heads=2, keys=3, values=5, *, key_heads=None, decay="head", beta=True):
    """The arrays that have derivatives, by their names in `matrix_scan`."""
    rng = np.random.default_rng([rows, steps, heads, keys, values])
    query, key = rng.standard_normal((2, rows, steps, key_heads or heads, keys))
    arrays = {
        "query": query / keys**0.5,
        "key": key / np.linalg.norm(key, axis=-1, keepdims=True),
        "value": rng.standard_normal((rows, steps, heads, values)),
        "carry": rng.standard_normal((rows, heads, keys, values)),
    }
    if decay:
        shape = (rows, steps, heads, keys)[: 4 if decay == "key" else 3]
        arrays["log_decay"] = -rng.exponential(0.1, shape)
    if beta:
        arrays["beta"] = rng.uniform(0, 2, (rows, steps, heads))
    return {name: np.float32(array) for name, array in arrays.items()}


def draw_steps(rows=3, steps=21):
    """A full row, an empty one and ragged others, with holes and resets."""
    rng = np.random.default_rng([rows, steps])
    lengths = np.int32([steps, 0, *rng.integers(steps // 2, steps + 1, rows)][:rows])
    mask, resets = rng.random((rows, steps)) < 0.85, rng.random((rows, steps)) < 3 / steps
    return {"seq_lengths": lengths, "mask": mask, "resets": resets}


def with_nan_in_padding(arrays, steps):
    real = steps["mask"] & (np.arange(steps["mask"].shape[1]) < steps["seq_lengths"][:, None])
    spoiled = {name: array.copy() for name, array in arrays.items()}
    for name in arrays.keys() - {"carry"}:
        spoiled[name][~real] = np.nan
    return spoiled


def by_hand(arrays, *, seq_lengths=None, mask=None, resets=None, reverse=False):
    """The final states and the outputs."""
    arrays = {name: np.float64(array) for name, array in arrays.items()}
    value, heads = arrays["value"], arrays["value"].shape[2]
    query, key = (np.repeat(arrays[n], heads // arrays[n].shape[2], 2) for n in ("query", "key"))
    decay = np.exp(arrays.get("log_decay", 0 * key)).reshape(*value.shape[:3], -1, 1)
    finals, outputs = [], np.zeros(value.shape)
    rows = reference._cut_into_sequences(*value.shape[:2], seq_lengths, mask, resets)
    for row, sequences in enumerate(rows):
        if reverse:
            sequences = [times[::-1] for times in reversed(sequences) if times]
        state = arrays["carry"][row]
        for number, times in enumerate(sequences):
            state = state if number == 0 else np.zeros_like(state)
            for time in times:
                state, k, written = decay[row, time] * state, key[row, time], value[row, time]
                if "beta" in arrays:
                    error = written - (k[:, None] @ state)[:, 0]
                    written = arrays["beta"][row, time, :, None] * error
                state = state + k[:, :, None] * written[:, None]
                outputs[row, time] = (query[row, time, :, None] @ state)[:, 0]
        finals.append(state)
    return np.stack(finals), outputs


def scan(implementation, **options):
    """`matrix_scan` as a function of what `draw` returns."""
    return lambda arrays: jax_rnn.matrix_scan(**arrays, **options, implementation=implementation)


def with_gradients(function):
    """A jitted function from arrays and a cotangent to the results and the gradients, in NumPy."""

    @jax.jit
    def train(arrays, cotangent):
        results, pull_back = jax.vjp(function, arrays)
        return results, pull_back(cotangent)[0]

    return lambda *arguments: jax.device_get(train(*arguments))


def cotangent_for(arrays):
    return any_cell.normal_like((arrays["carry"], arrays["value"]), 10)


def assert_matches_by_hand(implementation, arrays, **options):
    """Compares values, and each array's gradient with a central difference."""

    def named(function):
        return lambda *values: function(dict(zip(arrays, values, strict=True)))

    any_cell.assert_matches(
        named(scan(implementation, **options)),
        named(functools.partial(by_hand, **options)),
        *arrays.values(),
    )
