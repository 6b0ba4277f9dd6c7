"""The decoders against the same model in a hand-written `lax.scan`.

    python -m benchmarks.cpu.generation

It fails if float32 tokens, or a teacher-forced gradient, differ from the scan's.
"""

import argparse
import functools
import statistics
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, nn

import jax_rnn
from benchmarks import timing
from benchmarks.cpu import agreement
from jax_rnn import attention, decoding

VOCABULARY, EMBEDDING, STEPS = 96, 64, 200
MODELS = ((jax_rnn.GRUSpec, 100), (jax_rnn.LSTMSpec, 200), (jax_rnn.GRUSpec, 320))
ROWS = (1, 4, 16)
_LEAST_AGREEING = 0.75  # Of the rows. One that meets a tie goes its own way from there.
# The pronunciation demo's batch, word length, embedding and decoder.
DEMO_ROWS, DEMO_LENGTH, DEMO_EMBEDDING, DEMO_UNITS = 128, 9, 48, 256


def _cell_by_hand(weights: Any, carry: Any, x: Array) -> tuple[Any, Array]:
    """`weights` has the matrices as `[in, out]`, which XLA multiplies by without a copy."""
    from_x = x @ weights.w_ih + weights.b_ih
    if isinstance(carry, tuple):
        i, f, g, o = jnp.split(from_x + carry[1] @ weights.w_hh + weights.b_hh, 4, -1)
        c = nn.sigmoid(f) * carry[0] + nn.sigmoid(i) * jnp.tanh(g)
        h = nn.sigmoid(o) * jnp.tanh(c)
        return jax_rnn.LSTMCarry(c, h), h
    x_r, x_z, x_n = jnp.split(from_x, 3, -1)
    h_r, h_z, h_n = jnp.split(carry @ weights.w_hh + weights.b_hh, 3, -1)
    z = nn.sigmoid(x_z + h_z)
    h = (1 - z) * jnp.tanh(x_n + nn.sigmoid(x_r + h_r) * h_n) + z * carry
    return h, h


def _generate_by_hand(spec: Any, draws: bool, model: Any, start: Array, key: Array) -> Array:
    (weights,), table, readout = model

    def step(state: Any, time: Array) -> Any:
        carry, y = _cell_by_hand(weights, state[0], table[state[1]])
        logits, step_key = y @ readout, jax.random.fold_in(key, time)
        tokens = jax.random.categorical(step_key, logits) if draws else logits.argmax(-1)
        return (carry, tokens), tokens

    return lax.scan(step, (*jax_rnn.zero_carry(spec, len(start)), start), jnp.arange(STEPS))[1].T


def _generate(
    spec: Any, draws: bool, end: int | None, model: Any, start: Array, key: Array
) -> Array:
    params, table, readout = model

    def step(carry: Any, tokens: Array) -> Any:
        carry, y = jax_rnn.step(spec, params, carry, table[tokens])
        logits = y @ readout
        return carry, logits if end is None else logits.at[:, end].set(-jnp.inf)

    decode: Any = functools.partial(decoding.sample, key) if draws else decoding.greedy
    state = jax_rnn.zero_carry(spec, len(start))
    return decode(step, state, start, end_token=end, max_steps=STEPS).tokens


def _race_generators(spec: Any, rows: int, draws: bool, rounds: int) -> tuple[list[float], bool]:
    keys = jax.random.split(jax.random.key(0), 4)
    params = jax_rnn.init(keys[0], spec)
    table = jax.random.normal(keys[1], (VOCABULARY, EMBEDDING))
    readout = jax.random.normal(keys[2], (spec.hidden_size, VOCABULARY)) / 2

    def contestant(function: Any, weights: Any, *options: Any) -> timing.Run:
        run = functools.partial(function, spec, draws, *options)
        return timing.jitted(run, (weights, table, readout), jnp.arange(rows), keys[3])

    runs = {
        "scan": contestant(_generate_by_hand, jax.tree.map(jnp.transpose, params)),
        "float32": contestant(_generate, params, None),
        "in blocks": contestant(_generate, params, 0),
        "int8": contestant(_generate, jax_rnn.pack(spec, params, dtype=jnp.int8), None),
    }
    agreeing = np.all(runs["float32"]() == runs["scan"](), 1).mean()
    scan, *ours = timing.race(runs, rounds, round_seconds=0.03).values()
    return [scan / time for time in ours], bool(agreeing >= _LEAST_AGREEING)


def _race_teachers(mechanism: Any, rounds: int) -> tuple[float, bool]:
    """The gradient of a decoder that is fed its last attention."""
    wrapper, keys = attention.AttentionWrapper(mechanism), jax.random.split(jax.random.key(0), 4)
    spec = jax_rnn.LSTMSpec(DEMO_EMBEDDING + wrapper.attention_size, DEMO_UNITS)
    encoded = jax.random.normal(keys[2], (DEMO_ROWS, DEMO_LENGTH, DEMO_UNITS)) / 4
    inputs = jax.random.normal(keys[3], (DEMO_ROWS, DEMO_LENGTH, DEMO_EMBEDDING))

    def loss(by_hand: bool, model: Any, inputs: Array) -> Array:
        params, of_attention, encoded = model
        memory = attention.prepare(wrapper, of_attention, encoded)
        first = attention.zero_state(wrapper, memory, jax_rnn.zero_carry(spec, DEMO_ROWS))
        weights = jax.tree.map(jnp.transpose, params[0])

        def inner(carry: Any, x: Array) -> Any:
            if not by_hand:
                return jax_rnn.step(spec, params, carry, x)
            state, y = _cell_by_hand(weights, carry[0], x)
            return (state,), y

        cell = attention.wrap(wrapper, of_attention, memory, inner)
        if by_hand:
            return jnp.sum(lax.scan(cell, first, inputs.swapaxes(0, 1))[1] ** 2)
        return jnp.sum(decoding.teacher_force(cell, first, inputs).outputs ** 2)

    model = jax_rnn.init(keys[0], spec), attention.init(keys[1], wrapper), encoded
    runs = {
        by_hand: timing.jitted(jax.grad(functools.partial(loss, by_hand)), model, inputs)
        for by_hand in (True, False)
    }
    times = timing.race(runs, rounds)
    difference = agreement.difference(runs[False](), runs[True]())
    return times[True] / times[False], difference <= agreement.TOLERANCE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["sample", "greedy", "attention"])
    parser.add_argument("--rounds", type=int, default=3)
    options, all_agree = parser.parse_args(), True
    for name in ("sample", "greedy"):
        if options.only not in (None, name):
            continue
        title = f"Speed-up of `{name}` over a hand-written scan. {timing.processor()}."
        timing.print_header(
            title, "Model", "Rows", "float32", "With an end token", "int8", "Agrees"
        )
        table = []
        for kind, units in MODELS:
            for rows in ROWS:
                spec = kind(EMBEDDING, units)
                ratios, agrees = _race_generators(spec, rows, name == "sample", options.rounds)
                timing.print_row([f"{kind.__name__} {units}", rows, *ratios, agrees])
                table.append(ratios)
                all_agree &= agrees
        means = map(statistics.geometric_mean, zip(*table, strict=True))
        timing.print_row(["Geometric mean", "", *means, ""])
    if options.only in (None, "attention"):
        timing.print_header("The gradient of `teacher_force`.", "Attention", "Speed-up", "Agrees")
        sizes = DEMO_UNITS, DEMO_UNITS
        for mechanism in (attention.Luong(*sizes), attention.Bahdanau(*sizes, DEMO_UNITS)):
            ratio, agrees = _race_teachers(mechanism, options.rounds)
            timing.print_row([type(mechanism).__name__, ratio, agrees])
            all_agree &= agrees
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main())
