"""The passes of a few cells, as text, so that a change in what they do shows in review.

After a change that is meant, run this file to write them again.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import sigmoid

import jax_rnn

FOLDER = Path(__file__).parent
H, X = np.zeros((2, 16), "f"), np.zeros((2, 5, 8), "f")


def weights(*shapes):
    return [np.ones(shape, "f") for shape in shapes]


def joint_product():
    (w,) = weights((24, 16))
    return lambda h, x: (sigmoid(jnp.concatenate([x, h], -1) @ w),) * 2


def gates_apart():
    w_z, w_n, u_z, u_n = weights((8, 16), (8, 16), (16, 16), (16, 16))

    def cell(h, x):
        z = sigmoid(x @ w_z + h @ u_z)
        return (h + z * (x @ w_n + h @ u_n - h),) * 2

    return cell


def gates_together():
    w, u, readout = weights((8, 32), (16, 32), (16, 4))

    def cell(h, x):
        from_x, from_h = x @ w, h @ u
        h = from_x[:, 16:] + sigmoid(from_x[:, :16] + from_h[:, :16]) * from_h[:, 16:]
        return h, h @ readout

    return cell


CASES = [(joint_product, "cpu"), (gates_apart, "hoisted"), (gates_together, "cpu")]


def listing(make, emitter):
    """Without the first line, which names the processor's instructions."""
    text = jax_rnn.explain_unroll(make(), H, X, implementation=emitter, verbose=True)
    return text.partition("\n\n")[2] + "\n"


@pytest.mark.parametrize("make, emitter", CASES)
def test_the_passes_are_as_recorded(make, emitter):
    assert listing(make, emitter) == (FOLDER / f"{make.__name__}.txt").read_text()


def test_a_stack_lists_its_passes_too():
    spec = jax_rnn.MinGRUSpec(8, 16)
    params = jax_rnn.init(jax.random.key(0), spec)
    line, text = (jax_rnn.explain(spec, params, X, verbose=v) for v in (False, True))
    assert "\n" not in line and text.startswith(f"{line}\n\n# forward pass\n")


if __name__ == "__main__":
    for make, emitter in CASES:
        (FOLDER / f"{make.__name__}.txt").write_text(listing(make, emitter))
