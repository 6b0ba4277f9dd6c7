"""Trains a small LSTM with whichever jax_rnn is installed, and prints a report as JSON."""

import json
import warnings

import jax
import numpy as np

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import jax_rnn

    spec = jax_rnn.LSTMSpec(1, 16)
    params = jax_rnn.init(jax.random.key(0), spec)
    inputs = np.random.default_rng(0).uniform(-0.5, 0.5, (32, 10, 1)).astype(np.float32)

    def loss(params):
        """The first unit has to recall the input before, which takes the recurrence."""
        _, outputs = jax_rnn.rnn(spec, params, inputs)
        return ((outputs[:, 1:, :1] - inputs[:, :-1]) ** 2).mean()

    @jax.jit
    def update(params):
        value, gradients = jax.value_and_grad(loss)(params)
        return jax.tree.map(lambda p, g: p - 2 * g, params, gradients), value

    losses = []
    for _ in range(500):
        params, value = update(params)
        losses.append(float(value))

    report = {
        "file": jax_rnn.__file__,
        "explanation": str(jax_rnn.explain(spec, params, inputs)),
        "calls_the_kernel": "custom_call @jax_rnn" in update.lower(params).as_text(),
        "losses": losses,
    }

print(json.dumps(report | {"warnings": [str(warning.message) for warning in caught]}))
