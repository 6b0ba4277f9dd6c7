"""A named tuple that stands for a carry is read by its names, or refused."""

from collections import namedtuple

import chex
import jax
import numpy as np
import pytest
import rnn_cases

import jax_rnn
from jax_rnn import LSTMCarry, cells, research

CASE, RESETS = rnn_cases.draw(jax_rnn.LSTMSpec(3, 4), time=2), np.eye(3, 2, dtype=bool)
SPEC, PARAMS, X, ((C, H),) = CASE.spec, CASE.params, CASE.inputs, CASE.carry
CALLS = {
    "rnn": lambda state: jax_rnn.rnn(SPEC, PARAMS, X, (state,)),
    "resets": lambda state: jax_rnn.rnn(SPEC, PARAMS, X, resets=RESETS, reset_carry=(state,)),
    "step": lambda state: jax_rnn.step(SPEC, PARAMS, (state,), X[:, 0]),
    "research": lambda state: research.rnn(SPEC, PARAMS, X, (state,), zoneout=0.5),
    "cells": lambda state: cells.lstm_step(SPEC, PARAMS[0], state, X[:, 0]),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_an_lstm_state_is_read_by_name(call):
    want = call(LSTMCarry(c=C, h=H))
    for fields in ("hidden cell", "h c", "hidden_state cell_state"):
        chex.assert_trees_all_equal(call(namedtuple("State", fields)(H, C)), want)
    for state in ((C, H), [C, H], namedtuple("State", "c h")(C, H)):
        chex.assert_trees_all_equal(call(state), want)
    for fields in ("first second", "h hidden"):
        with pytest.raises(TypeError, match=r"has the fields.*LSTMCarry"):
            call(namedtuple("State", fields)(H, C))


@pytest.mark.parametrize("spec", [jax_rnn.LRUSpec(3, 4), jax_rnn.SLSTMSpec(3, 4)])
def test_other_cells_never_read_a_named_tuple_by_order(spec):
    params = jax_rnn.init(jax.random.key(0), spec)
    (own,), _ = jax_rnn.rnn(spec, params, X)
    turned = namedtuple("State", own._fields[::-1])(*own[::-1])

    def reset_to(state):
        return jax_rnn.rnn(spec, params, X, resets=RESETS, reset_carry=(state,))

    chex.assert_trees_all_equal(reset_to(turned), reset_to(own))
    with pytest.raises(TypeError, match="has the fields"):
        reset_to(namedtuple("State", list("wxyz")[: len(own)])(*own))
    with pytest.raises(TypeError, match="has the structure"):
        jax_rnn.rnn(spec, params, X, (turned,))
