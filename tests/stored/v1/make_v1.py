"""Wrote the files beside it, which are format version 1 and must never be written again.

Run it as `python make_v1.py EMPTY_DIRECTORY`, with `tests` on the path, to see how they were made.
"""

import sys
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import rnn_cases
from flax import nnx

import jax_rnn
import jax_rnn.linen
import jax_rnn.nnx

# Every kind of parameter, in more than one layer and direction.
SPEC = jax_rnn.LSTMSpec(2, 3, 2, bidirectional=True, proj_size=2, peephole=True)


def main(directory):
    case = rnn_cases.draw(SPEC, batch=3, time=4, steps=["seq_lengths"], seed=1)
    modules = {}
    for name, flat in [("tree", False), ("flat", True)]:
        module = jax_rnn.nnx.LSTM.from_params(SPEC, case.params, flat=flat, rngs=nnx.Rngs(0))
        modules[f"nnx_{name}"] = nnx.state(module)
        modules[f"linen_{name}"] = jax_rnn.linen.LSTM.from_params(SPEC, case.params, flat=flat)[1]
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(directory / "checkpoint", modules)
    (directory / "checkpoint" / "commit_success.txt").write_text("")  # It holds a local path.

    # The outputs are those of the float64 NumPy reference, not of the library.
    outputs = rnn_cases.run_reference(case.replace(carry=None)).outputs
    with open(directory / "flat.npz", "xb") as file:
        flat = jax_rnn.to_flat(SPEC, case.params)
        np.savez(file, flat=flat, inputs=case.inputs, outputs=outputs, **case.steps)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
