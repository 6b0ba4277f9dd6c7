# mypy: warn-unused-ignores
"""Mistakes that a type checker must catch. `make lint` fails on any that mypy lets pass."""

import jax

import jax_rnn
from jax_rnn import cells, research


def mistakes(spec: jax_rnn.LSTMSpec, key: jax.Array, x: jax.Array) -> None:
    params = jax_rnn.init(key, spec)
    carry, outputs = jax_rnn.rnn(spec, params, x, seq_lengths=[1, 2], implementation="cpu")

    jax_rnn.init(spec, key)  # type: ignore[arg-type]
    jax_rnn.rnn(params, spec, x)  # type: ignore[arg-type]
    jax_rnn.rnn(spec, x, params)  # type: ignore[arg-type]
    jax_rnn.rnn(spec, params, carry, x)  # type: ignore[arg-type]
    jax_rnn.step(spec, params, x, carry)  # type: ignore[arg-type]
    jax_rnn.step(spec, params, outputs, x)  # type: ignore[arg-type]
    jax_rnn.from_flat(spec, params)  # type: ignore[arg-type]
    jax_rnn.unroll(x, carry, x)  # type: ignore[arg-type]
    jax_rnn.linear_scan(x, x, implementation="parallel")  # type: ignore[arg-type]
    cells.gru_step(spec, params[0], x, x)  # type: ignore[arg-type]

    jax_rnn.LSTMSpec(3, "8")  # type: ignore[arg-type]
    jax_rnn.GRUSpec(3, 8, proj_size=2)  # type: ignore[call-arg]
    jax_rnn.ElmanSpec(3, 8, nonlinearity="gelu")  # type: ignore[arg-type]
    jax_rnn.CustomSpec(3, 8, init_fn=lambda *_: (), step_fn=jax.nn.relu)  # type: ignore[arg-type]
    jax_rnn.rnn(spec, params, x, implementation="gpu")  # type: ignore[arg-type]
    jax_rnn.rnn(spec, params, x, dropout_key=0)  # type: ignore[arg-type]
    jax_rnn.rnn(spec, params, x, lengths=[1, 2])  # type: ignore[call-arg]
    research.rnn(spec, params, x, layer_norm=True)  # type: ignore[arg-type]
    jax_rnn.rnn(spec, params, x).mean()  # type: ignore[attr-defined]
