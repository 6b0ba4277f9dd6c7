"""Wrote `specs.pickle` and `seeded.npz` with release 0.1.0. They must never be written again.

Run it as `python make_seeded.py EMPTY_DIRECTORY` to see how they were made.
"""

import functools
import pickle
import sys
from pathlib import Path

import jax
import numpy as np

import jax_rnn
from jax_rnn import ElmanSpec, GRUSpec, LSTMSpec, research

SPECS = {
    "lstm": LSTMSpec(2, 3, 2, bidirectional=True, dropout=0.4, proj_size=2, peephole=True),
    "gru": GRUSpec(2, 3, 3, reverse=True, dropout=0.4, bias=False),
    "elman": ElmanSpec(2, 3, nonlinearity="relu"),
}


@functools.partial(jax.jit, static_argnums=0)
def seeded(name):
    """What one seed gives for the parameters and for each kind of noise."""
    spec, key = SPECS[name], jax.random.key(7)
    params, x = jax_rnn.init(key, spec), jax.random.normal(key, (2, 4, 2))
    noise = {"zoneout": 0.3, "input_dropout": 0.3, "recurrent_dropout": 0.3}
    return {
        "init": jax_rnn.to_flat(spec, params),
        "dropout": jax_rnn.rnn(spec, params, x, dropout_key=key, time_major=name == "gru")[1],
        "research": research.rnn(spec, params, x, dropout_key=key, **noise)[1],
        "drop_connect": research.drop_connect(key, spec, params, 0.5)[-1].w_hh,
        "variational_dropout": research.variational_dropout(key, x, 0.5),
    }


def main(directory):
    carry = jax_rnn.LSTMCarry(1.0, 2.0)
    with open(directory / "specs.pickle", "xb") as file:
        pickle.dump((SPECS, carry, jax_rnn.CellParams(1.0, 2.0)), file)
    arrays = {f"{name}_{kind}": a for name in SPECS for kind, a in seeded(name).items()}
    with open(directory / "seeded.npz", "xb") as file:
        np.savez(file, **arrays)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
