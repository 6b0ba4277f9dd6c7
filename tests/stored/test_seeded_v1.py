"""Specs that the first release pickled still open, and seeds give the numbers that they gave."""

import dataclasses
import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest
from rnn_cases import assert_close

import jax_rnn

STORED = Path(__file__).resolve().parent / "v1"
MAKER = runpy.run_path(str(STORED / "make_seeded.py"))


def test_pickled_specs_and_containers_open():
    specs, carry, params = pickle.loads((STORED / "specs.pickle").read_bytes())
    assert specs == MAKER["SPECS"]
    assert set(specs.values()) == set(MAKER["SPECS"].values())
    assert dataclasses.replace(specs["gru"], residual=True).num_layers == 3
    assert (type(carry), type(params)) == (jax_rnn.LSTMCarry, jax_rnn.CellParams)


@pytest.mark.parametrize("name", MAKER["SPECS"])
def test_a_seed_gives_the_same_parameters_and_noise(name):
    got = MAKER["seeded"](name)
    with np.load(STORED / "seeded.npz") as file:
        assert_close(got, {kind: file[f"{name}_{kind}"] for kind in got})
