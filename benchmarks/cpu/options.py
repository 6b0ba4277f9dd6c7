"""What compiled options cost beside the hand-written kernel, and `step` as `unroll`'s cell."""

import argparse
import functools
import statistics
from typing import Any

import jax
import numpy as np

import jax_rnn
from benchmarks import flax_peer, timing
from benchmarks.cases import Case
from benchmarks.contestant import Apply, jax_runner
from benchmarks.cpu.compiler import SHAPES
from jax_rnn import GRUSpec, LSTMSpec, research

KEY = jax.random.key(0)


def _layer(spec: jax_rnn.Spec, layer_norm: bool = False, **options: Any) -> tuple[Apply, Any]:
    def apply(weights: Any, x: jax.Array, resets: jax.Array) -> jax.Array:
        return research.rnn(spec, weights[0], x, resets=resets, layer_norm=weights[1], **options)[1]

    return apply, (jax_rnn.init(KEY, spec), research.init_layer_norm(spec) if layer_norm else None)


def _with_carries(spec: LSTMSpec) -> tuple[Apply, Any]:
    def apply(params: Any, x: jax.Array, resets: jax.Array) -> jax.Array:
        _, outputs, (carries,) = research.rnn(spec, params, x, resets=resets, return_carries=True)
        return outputs + carries.c

    return apply, jax_rnn.init(KEY, spec)


def options() -> None:
    """Each option's time as a multiple of its plain cell's."""
    columns: list[dict[str, float]] = []
    for rows, steps, inputs, units in SHAPES:
        lstm, rng = LSTMSpec(inputs, units), np.random.default_rng(0)
        layers = {
            "LSTM": _layer(lstm),
            "LSTM, layer norm": _layer(lstm, layer_norm=True),
            "LSTM, zoneout in evaluation": _layer(lstm, zoneout=0.1),
            "LSTM, recurrent dropout": _layer(lstm, recurrent_dropout=0.1, dropout_key=KEY),
            "LSTM, return_carries": _with_carries(lstm),
            "LSTM, hard sigmoid": _layer(LSTMSpec(inputs, units, gate_fn=jax.nn.hard_sigmoid)),
            "LSTM, projection to half": _layer(LSTMSpec(inputs, units, proj_size=units // 2)),
            "GRU": _layer(GRUSpec(inputs, units)),
            "GRU, reset before": _layer(GRUSpec(inputs, units, reset_after=False)),
        }
        data = np.float32(rng.normal(size=(rows, steps, inputs))), rng.random((rows, steps)) < 0.02
        for gradient in (False, True):
            times = timing.race(
                {name: jax_runner(*own, *data, gradient=gradient) for name, own in layers.items()}
            )
            columns.append({n: t / times[n.split(",")[0]] for n, t in times.items() if "," in n})
    titles = [f"{shape} {work}" for shape in SHAPES for work in ("inference", "gradient")]
    timing.print_header("Time over the plain cell's, with resets:", "Option", *titles)
    for name in columns[0]:
        timing.print_row([name, *(column[name] for column in columns)])
    ratios = [ratio for column in columns for ratio in column.values()]
    print(f"\nOn average {statistics.mean(ratios):.2f}, and at most {max(ratios):.2f}.")


def _step_lead(case: Case, *, gradient: bool) -> float:
    params, xs = case.params(), case.inputs().swapaxes(0, 1)
    carry = jax_rnn.zero_carry(case.spec, case.batch)

    def ours(params: Any, xs: jax.Array) -> jax.Array:
        cell = functools.partial(jax_rnn.step, case.spec, params)
        return jax_rnn.unroll(cell, carry, xs, time_major=True)[1]

    def theirs(cell: Any, variables: Any, xs: jax.Array) -> jax.Array:
        state = tuple(carry[0]) if case.cell == "LSTM" else carry[0]
        return jax.lax.scan(functools.partial(cell(case.hidden_size).apply, variables), state, xs)[
            1
        ]

    variables = {"params": flax_peer.cell_params(case, params[0])}
    peers = [functools.partial(theirs, cell) for cell in flax_peer.cell_types(case)]
    times = timing.race_at_their_best(
        {
            "ours": [jax_runner(ours, params, xs, gradient=gradient)],
            "Flax": [jax_runner(peer, variables, xs, gradient=gradient) for peer in peers],
        }
    )
    return times["Flax"] / times["ours"]


def step() -> None:
    """`jax_rnn.step` inside `unroll` against Flax's cell in a scan."""
    batches = (1, 4, 16, 64)
    title = "100 steps of `step` in `unroll`: speed-up over Flax, inference / gradient:"
    timing.print_header(title, "Cell, input, units", *(f"Batch {batch}" for batch in batches))
    for cell, *sizes in (("GRU", 8, 32), ("Elman", 64, 64), ("LSTM", 64, 128), ("GRU", 256, 256)):
        cases = [Case("step", cell, batch, 100, *sizes) for batch in batches]  # type: ignore[arg-type]
        leads = [[_step_lead(case, gradient=g) for g in (False, True)] for case in cases]
        timing.print_row([f"{cell} {sizes}", *(f"{a:.1f}x / {b:.1f}x" for a, b in leads)])


def main() -> None:
    parts = {"options": options, "step": step}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    print(timing.processor())
    for name in [only] if only else parts:
        parts[name]()


if __name__ == "__main__":
    main()
