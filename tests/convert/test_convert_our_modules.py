"""`from_flax` on the modules of this library, and on their checkpoints."""

from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest
from convert_checks import assert_same, run, variables_of
from flax import nnx
from rnn_cases import assert_close, draw

import jax_rnn.linen
import jax_rnn.nnx
from jax_rnn import ElmanSpec, GRUSpec, LSTMSpec, to_flat
from jax_rnn.convert import from_flax, load_all

pytestmark = pytest.mark.filterwarnings("error::UserWarning:test_convert_our_modules")
STORED = Path(__file__).resolve().parents[1] / "stored" / "v1"
SIZES = {"input_size": 2, "hidden_size": 3, "num_layers": 2, "proj_size": 2}
OPTIONS = {**SIZES, "bidirectional": True, "peephole": True}


def tree_of(spec, stem="cell_"):
    return {f"{stem}{n}": cell._asdict() for n, cell in enumerate(draw(spec).params)}


def test_the_stored_checkpoint():
    with pytest.warns(UserWarning, match=r"_flat.*Pass the `input_size`"):
        trees = load_all(STORED / "checkpoint")
    assert sorted(trees) == ["linen_tree/params", "nnx_tree"]
    everything = load_all(STORED / "checkpoint", **OPTIONS)
    assert len(everything) == 4
    with np.load(STORED / "flat.npz") as file:
        for spec, params in (*trees.values(), *everything.values()):
            assert spec == LSTMSpec(**OPTIONS)
            np.testing.assert_array_equal(to_flat(spec, params), file["flat"])


@pytest.mark.parametrize("stem", ["cell_", "cells/"])
@pytest.mark.parametrize(
    "spec",
    [
        GRUSpec(3, 4, bidirectional=True),
        GRUSpec(3, 4, 2, bias=False),
        LSTMSpec(4, 4, 11),
        LSTMSpec(8, 4, 2, bidirectional=True),
    ],
)
def test_layers_and_directions_are_told_from_the_shapes(spec, stem):
    assert_same(from_flax({"rnn": tree_of(spec, stem)}), (spec, draw(spec).params))


@pytest.mark.parametrize("spec", [GRUSpec(4, 4, 2), GRUSpec(4, 4, bidirectional=True)])
def test_two_cells_that_fit_both_ways_are_not_guessed_at(spec):
    with pytest.raises(ValueError, match="does not say what `bidirectional` is"):
        from_flax(tree_of(spec))
    assert from_flax(tree_of(spec), bidirectional=spec.bidirectional)[0] == spec


def test_trees_that_do_not_convert():
    tree = tree_of(GRUSpec(3, 4, 3))
    for source, message in [
        (tree_of(ElmanSpec(3, 4)), "`nonlinearity`"),
        ({**tree, "cell_1": None}, "Cell 1 of '' is missing"),
        ({**tree, "cell_1": {**tree["cell_1"], "b_hh": None}}, "'cell_1/b_hh' is missing"),
        ({**tree, "cell_1": {**tree["cell_1"], "decay": np.ones(4)}}, "also has.*cell_1/decay"),
    ]:
        with pytest.raises(ValueError, match=message):
            from_flax(source)


@pytest.mark.parametrize("flat", [False, True])
def test_live_modules_give_every_option(flat):
    spec = GRUSpec(4, 4, 2, reset_after=False, reverse=True, gate_fn=jax.nn.hard_sigmoid)
    params = draw(spec).params
    module, variables = jax_rnn.linen.GRU.from_params(spec, params, flat=flat)
    assert_same(from_flax(module.bind(variables)), (spec, params))
    module = jax_rnn.nnx.GRU.from_params(spec, params, flat=flat, rngs=nnx.Rngs(0))
    assert_same(from_flax(nnx.Sequential(module)), (spec, params))


def test_our_cells_in_flaxs_wrappers():
    x = np.random.default_rng(0).standard_normal((2, 5, 3), np.float32)
    module = nn.Bidirectional(*(nn.RNN(jax_rnn.linen.ElmanCell(2)) for _ in "fb"))
    variables = variables_of(module, x)
    converted = from_flax(module.bind(variables))
    assert_close(run(*converted, x)[1], jax.jit(module.apply)(variables, x))
    assert_same(from_flax(variables, nonlinearity="tanh"), converted)
