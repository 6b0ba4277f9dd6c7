"""Specs, `init` and `zero_carry`."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
import rnn_cases as cases

import jax_rnn
from jax_rnn import ElmanSpec, GRUSpec, LSTMSpec

SPECS = [
    LSTMSpec(3, 5, 2, bidirectional=True, proj_size=2, peephole=True),
    GRUSpec(3, 5, 2, bias=False),
    ElmanSpec(3, 5, reverse=True),
]


def layout(tree):
    return jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype.name), tree)


def init(seed, spec, **options):
    return jax.device_get(
        jax.jit(functools.partial(jax_rnn.init, **options))(jax.random.key(seed), spec)
    )


@pytest.mark.parametrize("spec", SPECS, ids=cases.SPECS)
def test_a_spec_is_frozen_hashable_and_static(spec):
    with pytest.raises(dataclasses.FrozenInstanceError):
        spec.hidden_size = 6
    assert len({spec, dataclasses.replace(spec), dataclasses.replace(spec, hidden_size=6)}) == 2
    assert not jax.tree.leaves(spec)
    assert jax.eval_shape(lambda spec: np.zeros(spec.hidden_size), spec).shape == (5,)


def test_specs_of_different_cells_differ():
    assert len({kind(3, 5) for kind in cases.SPECS.values()}) == 3


def test_defaults():
    shared = {"num_layers": 1, "bidirectional": False, "reverse": False, "dropout": 0}
    shared |= {"residual": False, "bias": True}
    functions = {"gate_fn": None, "activation_fn": None}
    clips = {"cell_clip": None, "proj_clip": None}
    own = {
        LSTMSpec: {"proj_size": None, "peephole": False, "forget_bias": 0, **clips, **functions},
        GRUSpec: {"reset_after": True, **functions},
        ElmanSpec: {"nonlinearity": "tanh"},
    }
    for kind, fields in own.items():
        assert dataclasses.asdict(kind(3, 5)) == {
            "input_size": 3,
            "hidden_size": 5,
            **shared,
            **fields,
        }


def test_field_order():
    assert jax_rnn.CellParams._fields == ("w_ih", "w_hh", "b_ih", "b_hh", "w_hr", "peephole")
    assert jax_rnn.LSTMCarry._fields == ("c", "h")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("spec", SPECS, ids=cases.SPECS)
def test_shapes_and_types(spec, dtype):
    case = cases.draw(spec, batch=4, dtype=dtype)
    params = jax.eval_shape(functools.partial(jax_rnn.init, dtype=dtype), jax.random.key(0), spec)
    assert layout(params) == layout(case.params)
    assert layout(jax.eval_shape(lambda: jax_rnn.zero_carry(spec, 4, dtype))) == layout(case.carry)


def test_default_initializers_are_flaxs_gate_by_gate():
    (cell,) = init(0, GRUSpec(400, 20))
    for w_ih, w_hh in zip(np.split(cell.w_ih, 3), np.split(cell.w_hh, 3), strict=True):
        assert w_ih.std() == pytest.approx(400**-0.5, rel=0.05)  # LeCun, by the fan-in
        np.testing.assert_allclose(w_hh @ w_hh.T, np.eye(20), atol=1e-5)
    assert not cell.b_ih.any() and not cell.b_hh.any()


def test_each_initializer_fills_its_own_parameters():
    def counting_from(start):
        def initializer(key, shape, dtype):
            assert dtype == np.float32  # though the parameters are float16
            return (start + np.arange(np.prod(shape))).reshape(shape).astype(dtype)

        return initializer

    (cell,) = init(
        0,
        LSTMSpec(3, 5, proj_size=2, peephole=True, forget_bias=1.0),
        dtype=np.float16,
        kernel_init=counting_from(100),
        recurrent_kernel_init=counting_from(200),
        bias_init=jax.nn.initializers.constant(7),
    )
    np.testing.assert_array_equal(cell.w_ih, np.tile(np.arange(100, 115).reshape(3, 5).T, (4, 1)))
    np.testing.assert_array_equal(cell.w_hh, np.tile(np.arange(200, 210).reshape(2, 5).T, (4, 1)))
    np.testing.assert_array_equal(cell.w_hr, np.arange(100, 110).reshape(5, 2).T)
    np.testing.assert_array_equal(cell.b_ih, 7)
    assert not cell.b_hh.any() and not cell.peephole.any()


def test_every_gate_and_cell_has_its_own_key():
    uniform = jax.nn.initializers.uniform()
    options = {"kernel_init": uniform, "recurrent_kernel_init": uniform, "bias_init": uniform}
    run = jax.jit(functools.partial(jax_rnn.init, spec=GRUSpec(2, 2, 2), **options))
    first, again, other = (
        np.concatenate([np.ravel(w) for cell in run(jax.random.key(seed)) for w in cell[:3]])
        for seed in (0, 0, 1)
    )
    np.testing.assert_array_equal(first, again)
    assert len({*first, *other}) == 2 * len(first)


def test_half_parameters_are_the_float32_ones_rounded():
    single, half = (init(0, ElmanSpec(3, 5), dtype=t)[0] for t in (np.float32, np.float16))
    np.testing.assert_array_equal(half.w_hh, single.w_hh.astype(np.float16))


@pytest.mark.parametrize(
    "options, shape, dtype",
    [
        ({}, (5,), "float32"),
        ({"batch_shape": 4}, (4, 5), "float32"),
        ({"batch_shape": np.array(4)}, (4, 5), "float32"),
        ({"batch_shape": (2, 0), "dtype": np.float16}, (2, 0, 5), "float16"),
        ({"like": np.ones((2, 4, 3), np.float32)}, (2, 4, 5), "float32"),
        ({"like": np.full((4, 3), np.nan, np.float16)}, (4, 5), "float32"),
    ],
)
def test_zero_carry(options, shape, dtype):
    (h,) = jax_rnn.zero_carry(GRUSpec(3, 5), **options)
    assert (h.shape, h.dtype.name) == (shape, dtype) and not np.asarray(h).any()


def test_a_zero_carry_can_be_donated():
    """One buffer in two leaves could not be donated twice."""
    carry = jax_rnn.zero_carry(LSTMSpec(3, 5, 2), 4)
    assert len({leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(carry)}) == 4
