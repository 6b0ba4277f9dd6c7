"""Haiku's cores and Equinox's cells, against their own outputs."""

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from convert_checks import assert_same, case_for, despite, randomized, run
from flax import serialization
from rnn_cases import assert_close

from jax_rnn import ElmanSpec, GRUSpec, LSTMSpec
from jax_rnn.convert import from_equinox, from_haiku, load_all

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
KEY = jax.random.key(0)


def haiku_model(make_core, spec):
    """Random parameters, and what Haiku computes with them on `case_for(spec)`."""
    inputs, carry = case_for(spec)
    states = [hk.LSTMState(s.h, s.c) if isinstance(s, tuple) else s for s in carry]

    @hk.without_apply_rng
    @hk.transform
    def model():
        state = tuple(states) if len(states) > 1 else states[0]
        outputs, _ = hk.dynamic_unroll(make_core(), inputs, state, time_major=False)
        return outputs, hk.Linear(4, name="head")(outputs)

    params = randomized(jax.eval_shape(model.init, KEY))
    return params, jax.jit(model.apply)(params)[0]


def outputs_of(converted):
    return run(*converted, *case_for(converted[0]))[1]


@pytest.mark.parametrize(
    "core, spec",
    [(hk.LSTM, LSTMSpec(3, 4)), (hk.GRU, GRUSpec(3, 4)), (hk.VanillaRNN, ElmanSpec(3, 4))],
)
def test_haiku_cores(core, spec, tmp_path):
    params, expected = haiku_model(lambda: core(4), spec)
    converted = from_haiku(params)
    assert_close(outputs_of(converted), expected)
    (tmp_path / "params").write_bytes(serialization.msgpack_serialize(params))
    assert_same(from_haiku(tmp_path / "params"), converted)
    for module, arrays in params.items():
        if module != "head" and not module.endswith("linear_1"):
            for missing in arrays:
                rest = {key: value for key, value in arrays.items() if key != missing}
                with pytest.raises(ValueError, match=f"'{module}/{missing}' is missing"):
                    from_haiku({**params, module: rest})


def test_a_deep_rnn_is_stacked_by_name():
    params, expected = haiku_model(lambda: hk.DeepRNN([hk.LSTM(4), hk.LSTM(4)]), LSTMSpec(3, 4, 2))
    with pytest.raises(ValueError, match=r"2 RNNs(?s:.*)prefix='lstm_1'"):
        from_haiku(params)
    assert_close(outputs_of(from_haiku(params, prefix=["lstm", "lstm_1"])), expected)


def test_a_renamed_lstm_has_to_be_chosen():
    params, expected = haiku_model(lambda: hk.LSTM(4, name="core"), LSTMSpec(3, 4))
    with pytest.raises(ValueError, match="choose it:\n  prefix='core': LSTM"):
        from_haiku(params)
    assert_close(outputs_of(from_haiku(params, prefix="core")), expected)


class Classifier(eqx.Module):
    embed: eqx.nn.Linear
    cells: list
    head: eqx.nn.Linear
    rate: float = 0.5


def classifier(*cells):
    return Classifier(eqx.nn.Linear(2, 3, key=KEY), list(cells), eqx.nn.Linear(4, 2, key=KEY))


@pytest.mark.parametrize("use_bias", [True, False])
@pytest.mark.parametrize("kind", [eqx.nn.LSTMCell, eqx.nn.GRUCell])
def test_equinox_cells(kind, use_bias, tmp_path):
    cell = kind(3, 4, use_bias, key=KEY)
    spec, params = from_equinox(cell)
    inputs, (carry,) = case_for(spec)
    flip = (lambda state: state[::-1]) if kind is eqx.nn.LSTMCell else (lambda state: state)
    (final,), _ = run(spec, params, inputs[:, :1], (carry,))
    assert_close(flip(final), jax.vmap(cell)(inputs[:, 0], flip(carry)))

    eqx.tree_serialise_leaves(tmp_path / "model", classifier(cell))
    whole = (tmp_path / "model.eqx").read_bytes()
    (tmp_path / "with_header").write_bytes(b'{"width": 4}\n' + whole)
    for source in (classifier(cell), tmp_path / "model", tmp_path / "with_header"):
        assert_same(from_equinox(source), (spec, params))
        assert_same(*load_all(source).values(), (spec, params))
    (tmp_path / "model.eqx").write_bytes(whole[:-3])
    with pytest.raises(ValueError, match=r"model\.eqx.*truncated"):
        from_equinox(tmp_path / "model.eqx")


def test_shapes_that_could_be_either_of_two_cells_are_not_guessed_at(tmp_path):
    layers = eqx.nn.LSTMCell(3, 4, use_bias=False, key=KEY), eqx.nn.Linear(4, 16, key=KEY)
    eqx.tree_serialise_leaves(tmp_path / "model.eqx", layers)
    with pytest.raises(ValueError, match=r"prefix='leaf_0'(?s:.*)prefix='leaf_1'"):
        from_equinox(tmp_path / "model.eqx")


def test_several_equinox_cells_in_bfloat16(tmp_path):
    model = classifier(*(eqx.nn.GRUCell(n, 4, dtype=jnp.bfloat16, key=KEY) for n in (3, 4)))
    eqx.tree_serialise_leaves(path := tmp_path / "model.eqx", model)
    with pytest.raises(ValueError, match=r"prefix='leaf_2'(?s:.*)prefix='leaf_6'"):
        from_equinox(path)
    converted = from_equinox(path, prefix=["leaf_2", "leaf_6"])
    assert_same(converted, from_equinox(model, prefix=["cells.0", "cells.1"]))
    np.testing.assert_array_equal(converted[1][1].w_hh, model.cells[1].weight_hh, strict=True)


class Doubled(eqx.nn.GRUCell):
    def __call__(self, x, h):
        return super().__call__(2 * x, h)


class Renamed(eqx.nn.GRUCell):
    pass


class Lookalike(eqx.Module):
    weight_ih: jax.Array
    weight_hh: jax.Array

    def __call__(self, x, h):
        return self.weight_ih @ x + self.weight_hh @ h


def test_equinox_cells_that_may_have_other_equations_are_warned_of():
    cell = eqx.nn.GRUCell(3, 4, key=KEY)
    assert_same(from_equinox(Renamed(3, 4, key=KEY)), from_equinox(cell))
    for source, message in [
        (classifier(Doubled(3, 4, key=KEY)), "'cells/0' is a Doubled with a `__call__`"),
        (Lookalike(cell.weight_ih, cell.weight_hh), "Lookalike with a `__call__`"),
    ]:
        with pytest.warns(UserWarning, match=message):
            from_equinox(source)
    despite("inside a WeightNorm", from_equinox, eqx.nn.WeightNorm(cell, "weight_hh"))
