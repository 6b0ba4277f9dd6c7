"""Files in format version 1 must load, and give the same outputs, in every later release."""

from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from rnn_cases import assert_close

import jax_rnn
import jax_rnn.linen
import jax_rnn.nnx

STORED = Path(__file__).resolve().parent / "v1"
OPTIONS = {"num_layers": 2, "bidirectional": True, "proj_size": 2, "peephole": True}


@pytest.fixture(scope="module")
def arrays():
    with np.load(STORED / "flat.npz") as file:
        return dict(file)


def linen_module(form):
    return jax_rnn.linen.LSTM(3, flat=form == "flat", **OPTIONS)


def nnx_module(form):
    return nnx.eval_shape(
        lambda: jax_rnn.nnx.LSTM(2, 3, flat=form == "flat", rngs=nnx.Rngs(0), **OPTIONS)
    )


@pytest.fixture(scope="module")
def checkpoint(arrays):
    """The stored checkpoint, restored into the trees that today's modules have."""
    target = {}
    for form in ("tree", "flat"):
        init = linen_module(form).init
        target[f"linen_{form}"] = jax.eval_shape(init, jax.random.key(0), arrays["inputs"])
        target[f"nnx_{form}"] = nnx.state(nnx_module(form))
    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), target)
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(STORED / "checkpoint", zeros)


def test_flat_vector(arrays):
    spec, lengths = jax_rnn.LSTMSpec(2, 3, **OPTIONS), arrays["seq_lengths"]
    _, outputs = jax.jit(jax_rnn.rnn)(spec, arrays["flat"], arrays["inputs"], seq_lengths=lengths)
    assert_close(outputs, arrays["outputs"])


@pytest.mark.parametrize("form", ["tree", "flat"])
def test_linen_checkpoint(arrays, checkpoint, form):
    apply, variables = jax.jit(linen_module(form).apply), checkpoint[f"linen_{form}"]
    outputs = apply(variables, arrays["inputs"], seq_lengths=arrays["seq_lengths"])
    assert_close(outputs, arrays["outputs"])


@pytest.mark.parametrize("form", ["tree", "flat"])
def test_nnx_checkpoint(arrays, checkpoint, form):
    module = nnx.merge(nnx.graphdef(nnx_module(form)), checkpoint[f"nnx_{form}"])
    run = nnx.jit(lambda module: module(arrays["inputs"], seq_lengths=arrays["seq_lengths"]))
    assert_close(run(module), arrays["outputs"])
