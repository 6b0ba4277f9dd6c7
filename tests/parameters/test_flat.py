"""Flat and canonical parameters: layout, sizes, refusals, and the layers on a vector."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rnn_cases

import jax_rnn
from jax_rnn import ElmanSpec, GRUSpec, LSTMSpec

SPECS = [
    LSTMSpec(5, 7, 2, bidirectional=True),
    LSTMSpec(3, 5, 2, bidirectional=True, proj_size=2, peephole=True),
    LSTMSpec(3, 2, bias=False, peephole=True),
    GRUSpec(2, 3, 3, reverse=True),
    ElmanSpec(1, 1, bias=False),
]
to_flat, from_flat = jax.jit(jax_rnn.to_flat), jax.jit(jax_rnn.from_flat)


def positions(spec):
    """A vector whose values are their own offsets."""
    return np.arange(jax_rnn.params_size(spec), dtype=np.float32)


def test_offsets_are_those_that_cudnn_reports():
    cells = from_flat(SPECS[0], positions(SPECS[0]))
    assert jax_rnn.params_size(SPECS[0]) == 2072
    assert [np.asarray(cell.w_ih)[0, 0] for cell in cells] == [0, 336, 672, 1260]
    assert np.asarray(cells[0].b_ih)[0] == 1848


@pytest.mark.parametrize("spec", SPECS)
def test_matrices_then_biases_then_peepholes(spec):
    params = rnn_cases.draw(spec).params
    blocks = [block for cell in params for block in (cell.w_ih, cell.w_hh, cell.w_hr)]
    blocks += [block for cell in params for block in (cell.b_ih, cell.b_hh)]
    blocks += [cell.peephole for cell in params]
    want = np.concatenate([block.ravel() for block in blocks if block is not None])
    assert jax_rnn.params_size(spec) == want.size
    np.testing.assert_array_equal(to_flat(spec, params), want, strict=True)
    chex.assert_trees_all_equal(from_flat(spec, want), params)


@pytest.mark.parametrize("spec", SPECS)
def test_canonical_form_is_one_block_a_gate(spec):
    flat, gates = positions(spec), rnn_cases.GATES[type(spec)]
    weights, biases = [], []
    for cell in jax.device_get(from_flat(spec, flat)):
        weights += [*np.split(cell.w_ih, gates), *np.split(cell.w_hh, gates)]
        weights += [block for block in (cell.w_hr, cell.peephole) if block is not None]
        if spec.bias:
            biases += [*np.split(cell.b_ih, gates), *np.split(cell.b_hh, gates)]
    chex.assert_trees_all_equal(jax.jit(jax_rnn.to_canonical)(spec, flat), (weights, biases))
    np.testing.assert_array_equal(jax.jit(jax_rnn.from_canonical)(spec, weights, biases), flat)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_round_trip_keeps_every_bit(dtype):
    spec = ElmanSpec(2, 1)
    flat = np.array([-0.0, np.inf, np.nan, 1 / 3, -7], jnp.dtype(dtype))

    @jax.jit
    def round_trip(flat):
        again = jax_rnn.to_flat(spec, jax_rnn.from_flat(spec, flat))
        return jax_rnn.from_canonical(spec, *jax_rnn.to_canonical(spec, again))

    with jax.enable_x64(True):
        assert np.asarray(round_trip(flat)).tobytes() == flat.tobytes()


@pytest.mark.parametrize("name", ["num_layers", "hidden_size", "input_size"])
@pytest.mark.parametrize("shape", [(1, 2), (2,), (1,)])
@pytest.mark.parametrize("form", [np.asarray, np.ndarray.tolist, jax.device_put])
def test_sizes_must_be_scalars(name, shape, form):
    sizes = {"input_size": 2, "hidden_size": 2, name: form(np.ones(shape, np.int32))}
    with pytest.raises(ValueError, match=f"`{name}` must be rank 0"):
        jax_rnn.params_size(LSTMSpec(**sizes))


def test_concrete_scalars_become_ints_and_tracers_are_refused():
    size = jax_rnn.params_size(LSTMSpec(np.int64(5), jnp.asarray(7), np.array(2)))
    assert type(size) is int
    assert size == 28 * (5 + 7 + 2) + 28 * (7 + 7 + 2)
    with pytest.raises(TypeError, match="`hidden_size` is a tracer"):
        jax.eval_shape(lambda n: jax_rnn.params_size(LSTMSpec(2, n)), 3)


def test_params_size_takes_symbolic_sizes():
    make = functools.partial(LSTMSpec, bidirectional=True, proj_size=2, peephole=True)
    sizes = jax.export.symbolic_shape("inputs, units, layers")

    @jax.jit
    def as_value_and_shape(x):
        one_layer = make(*x.shape[:2])
        return jnp.array(jax_rnn.params_size(make(*x.shape))), jnp.zeros(
            jax_rnn.params_size(one_layer)
        )

    def count(spec):
        return sum(map(np.size, jax.tree.leaves(rnn_cases.draw(spec).params)))

    exported = jax.export.export(as_value_and_shape)(jax.ShapeDtypeStruct(sizes, jnp.float32))
    value, zeros = exported.call(np.zeros((3, 5, 4), np.float32))
    assert (value, zeros.size) == (count(make(3, 5, 4)), count(make(3, 5)))
    with pytest.raises(ValueError, match=r"`spec\.input_size` is the symbolic size"):
        jax_rnn.from_flat(make(*sizes), np.zeros(3, np.float32))


@pytest.mark.parametrize(
    "call",
    [
        jax_rnn.from_flat,
        jax_rnn.to_canonical,
        lambda spec, flat: jax_rnn.rnn(spec, flat, np.zeros((1, 2, 2), np.float32)),
        lambda spec, flat: jax_rnn.step(
            spec, flat, (np.zeros(3, np.float32),), np.zeros(2, np.float32)
        ),
    ],
)
def test_a_wrong_vector_is_refused(call):
    spec = GRUSpec(2, 3)
    for length in (0, 62, 64):
        with pytest.raises(ValueError, match=f"length {length}.*length 63"):
            call(spec, np.zeros(length, np.float32))
    with pytest.raises(ValueError, match=r"shape \(1, 63\).*length 63"):
        call(spec, np.zeros((1, 63), np.float32))
    with pytest.raises(TypeError, match="int32"):
        call(spec, np.zeros(63, np.int32))


def test_wrong_canonical_blocks_are_refused():
    spec = ElmanSpec(2, 3)
    w_ih, w_hh, bias = (np.zeros(shape, np.float32) for shape in [(3, 2), (3, 3), 3])
    with pytest.raises(ValueError, match="`biases` has 1 entries, but the spec needs 2"):
        jax_rnn.from_canonical(spec, [w_ih, w_hh], [bias])
    with pytest.raises(ValueError, match=r"`weights\[0\]` has shape \(2, 3\).*\(3, 2\)"):
        jax_rnn.from_canonical(spec, [w_ih.T, w_hh], [bias, bias])
    with pytest.raises(TypeError, match="`weights` must be a list"):
        jax_rnn.from_canonical(spec, None, [bias, bias])


@pytest.mark.parametrize("spec", SPECS[1:4:2])
def test_rnn_takes_the_vector_and_its_gradient_is_flat(spec):
    case = rnn_cases.draw(spec, steps=["seq_lengths", "resets"])
    values, (d_params, *others) = rnn_cases.expected(case)
    d_flat = to_flat(spec, tuple(jax_rnn.CellParams(*cell) for cell in d_params))
    outcome = rnn_cases.train(case.replace(params=to_flat(spec, case.params)), None)
    rnn_cases.assert_outcome(outcome, (values, (d_flat, *others)))


def test_step_takes_the_vector():
    case = rnn_cases.draw(LSTMSpec(2, 3, 2), time=1)
    carry, outputs = rnn_cases.expected(case).values
    flat = to_flat(case.spec, case.params)
    got = jax.jit(jax_rnn.step)(case.spec, flat, case.carry, case.inputs[:, 0])
    rnn_cases.assert_close(got, (carry, outputs[:, 0]))
