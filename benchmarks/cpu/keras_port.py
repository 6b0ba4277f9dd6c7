"""What a Keras model gains from `jax_rnn.keras`: a step of `fit` on padded text. Needs Keras."""

import os

os.environ["KERAS_BACKEND"] = "jax"  # Keras reads it when it is imported.

import argparse
import warnings
from typing import Any

import keras
import numpy as np

import jax_rnn.keras
from benchmarks import timing

KINDS = ("LSTM", "GRU", "SimpleRNN")
SIZES = ((32, 100, 128), (16, 200, 64), (64, 50, 256))  # rows, steps, units
VOCABULARY, FEATURES, BATCHES = 1000, 64, 8


def classifier(layer: Any, units: int, dropout: float) -> Any:
    """An embedding, two masked recurrent layers and a logit, from one seed."""
    keras.utils.set_random_seed(0)
    rates = {"dropout": dropout, "recurrent_dropout": dropout}
    tokens = keras.Input((None,), dtype="int32")
    mask = keras.ops.not_equal(tokens, 0)  # Not every version of Keras hands one on.
    x = keras.layers.Embedding(VOCABULARY, FEATURES)(tokens)
    x = layer(units, return_sequences=True, **rates)(x, mask=mask)
    model = keras.Model(tokens, keras.layers.Dense(1)(layer(units, **rates)(x, mask=mask)))
    model.compile("adam", keras.losses.BinaryCrossentropy(from_logits=True))
    return model


def contestants(
    kind: str, size: tuple[int, int, int], dropout: float, shortest: float
) -> dict[str, timing.Run]:
    """An epoch of `fit` with each library's layers, once their losses have agreed."""
    rows, steps, units = size
    rng = np.random.default_rng(0)
    lengths = rng.integers(round(shortest * steps), steps + 1, (BATCHES * rows, 1))
    tokens = rng.integers(1, VOCABULARY, (len(lengths), steps), np.int32)
    tokens = np.where(np.arange(steps) < lengths, tokens, 0)
    labels = np.float32(tokens[:, :1] % 2)

    def epoch(layers: Any) -> timing.Run:
        model = classifier(getattr(layers, kind), units, dropout)
        return lambda: model.fit(tokens, labels, rows, verbose=0, shuffle=False).history["loss"]

    runs = {"Keras": epoch(keras.layers), "ours": epoch(jax_rnn.keras)}
    np.testing.assert_allclose(runs["ours"](), runs["Keras"](), rtol=1e-3)
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help=f"of {', '.join(KINDS)}; LSTM and GRU by default")
    parser.add_argument("--size", nargs=3, type=int, metavar=("ROWS", "STEPS", "UNITS"))
    parser.add_argument("--dropout", type=float, default=0.0, help="of both kinds")
    parser.add_argument("--shortest", type=float, default=0.5, help="row, as a share of the steps")
    options = parser.parse_args()
    if unknown := set(options.kinds) - set(KINDS):
        parser.error(f"no such layer: {', '.join(sorted(unknown))}")
    warnings.filterwarnings("ignore", ".*does not support masking")
    print(timing.processor())
    title = f"A step of `fit`, two masked layers, Keras {keras.__version__}:"
    timing.print_header(
        title, "Layer", "Rows, steps, units", "Keras, ms", "jax_rnn, ms", "Speed-up"
    )
    for kind in options.kinds or KINDS[:2]:
        for size in [tuple(options.size)] if options.size else SIZES:
            times = timing.race(
                contestants(kind, size, options.dropout, options.shortest), rounds=2
            )
            theirs, ours = times["Keras"] / BATCHES, times["ours"] / BATCHES
            timing.print_row([f"`{kind}`", str(size)[1:-1], theirs, ours, f"{theirs / ours:.1f}x"])


if __name__ == "__main__":
    main()
