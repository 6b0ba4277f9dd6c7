"""The Linen and NNX modules against the reference, and against Flax's own layers."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rnn_cases
from flax import linen as nn
from flax import nnx
from rnn_cases import assert_close

import jax_rnn
import jax_rnn.linen
import jax_rnn.nnx
from jax_rnn import ElmanSpec, GRUSpec, LSTMSpec

both = pytest.mark.parametrize("framework", ["linen", "nnx"])
# An orthogonal draw compiles a QR decomposition, which only the initializers' test needs.
QUICK_INIT = {"recurrent_kernel_init": nn.initializers.normal(0.5)}


def bound(framework, spec, params, rngs=0, **options):
    """A callable module of either framework that holds the given weights."""
    name = type(spec).__name__.removesuffix("Spec")
    if framework == "nnx":
        return getattr(jax_rnn.nnx, name).from_params(spec, params, rngs=nnx.Rngs(rngs), **options)
    module, variables = getattr(jax_rnn.linen, name).from_params(spec, params, **options)
    return module.bind(variables, rngs={"dropout": jax.random.key(rngs)})


def traced(function):
    """Runs `function` as one compiled program, which is far quicker than op by op."""
    return jax.jit(function)()


@both
@pytest.mark.parametrize(
    "spec, flat",
    [
        (LSTMSpec(3, 4, 2, bidirectional=True, proj_size=2, peephole=True, cell_clip=0.8), True),
        (GRUSpec(3, 2, reverse=True, reset_after=False, gate_fn=jax.nn.hard_sigmoid), False),
        (ElmanSpec(2, 2, 11, bias=False, nonlinearity="relu"), False),  # "10" sorts before "2"
    ],
)
def test_stacks_match_the_reference(framework, spec, flat):
    case = rnn_cases.draw(spec, steps=["seq_lengths", "mask", "resets"])

    def run():
        module = bound(framework, spec, case.params, flat=flat, return_carry=True)
        exported = module.to_params(*[module.variables] if framework == "linen" else [])
        inputs = case.with_padding(np.nan).inputs
        return module(inputs, initial_carry=case.carry, **case.steps), exported

    result, exported = traced(run)
    assert_close(result, rnn_cases.expected(case).values)
    assert exported[0] == spec
    chex.assert_trees_all_equal(exported[1], case.params)


def flax_lstm_variables(cell):
    """The same weights for `nn.RNN(nn.LSTMCell(...))`."""
    blocks = (np.split(block, 4) for block in (cell.w_ih, cell.w_hh, cell.b_ih + cell.b_hh))
    params = {}
    for gate, w_ih, w_hh, bias in zip("ifgo", *blocks, strict=True):
        params[f"i{gate}"] = {"kernel": w_ih.T}
        params[f"h{gate}"] = {"kernel": w_hh.T, "bias": bias}
    return {"params": {"cell": params}}


@both
@pytest.mark.parametrize(
    "flags",
    [
        {"reverse": True},
        {"reverse": True, "time_major": True},
        {"reverse": True, "keep_order": True},
    ],
)
def test_call_flags_mean_what_they_do_in_flax(framework, flags):
    case = rnn_cases.draw(LSTMSpec(3, 2), time=4).with_steps(seq_lengths=[4, 1, 3])
    inputs, real = case.inputs, case.real_steps()
    if flags.get("time_major"):
        inputs, real = inputs.swapaxes(0, 1), real.T
    options = {"return_carry": True, **case.steps, **flags}

    def run():
        flax_layer = nn.RNN(nn.LSTMCell(2)).bind(flax_lstm_variables(case.params[0]))
        carry, outputs = flax_layer(inputs, **options)
        ours = bound(framework, case.spec, case.params)(inputs, **options)
        return ours, (carry, outputs * real[..., None])  # Flax leaves values in the padding.

    assert_close(*traced(run))


@both
def test_reverse_with_holes_and_an_empty_row(framework):
    spec, params = rnn_cases.sum_cell(reverse=True)
    inputs = np.tile(np.float32([1, 2, 4, 8]), (2, 1))[..., None]
    mask, start = np.array([[1, 0, 1, 1], [0, 0, 0, 0]]), (np.float32([[0], [7]]),)

    def run():
        module = bound(framework, spec, params, keep_order=False, return_carry=True)
        flipped = module(inputs, mask=mask, initial_carry=start)
        return flipped, module(inputs[0], return_carry=False), module(inputs[0], reverse=False)[1]

    ((final,), outputs), unmasked, forward = jax.device_get(traced(run))
    assert outputs[..., 0].tolist() == [[8, 0, 12, 13], [0, 0, 0, 0]]
    assert final[:, 0].tolist() == [13, 7]
    assert unmasked[:, 0].tolist() == [8, 12, 14, 15]
    assert forward[:, 0].tolist() == [1, 3, 7, 15]


@both
@pytest.mark.parametrize(
    "dtype, param_dtype, input_dtype",
    [
        (None, "float32", "bfloat16"),
        ("bfloat16", "float32", "float32"),
        ("bfloat16", "bfloat16", "float32"),
        (None, "float16", "float16"),
    ],
)
def test_types_are_those_of_flax_but_for_a_float32_carry(
    framework, dtype, param_dtype, input_dtype
):
    types = {"dtype": dtype, "param_dtype": param_dtype}

    def run(inputs):
        key = jax.random.key(0)
        theirs = nn.RNN(nn.GRUCell(2, **types, **QUICK_INIT), return_carry=True)
        if framework == "nnx":
            module = jax_rnn.nnx.GRU(3, 2, return_carry=True, rngs=nnx.Rngs(0), **types)
            ours = module(inputs), nnx.state(module)
        else:
            ours = jax_rnn.linen.GRU(2, return_carry=True, **types).init_with_output(key, inputs)
        return ours, theirs.init_with_output(key, inputs)[0]

    (result, params), want = jax.eval_shape(run, jax.ShapeDtypeStruct((2, 4, 3), input_dtype))
    assert result == ((jax.ShapeDtypeStruct(want[0].shape, "float32"),), want[1])
    assert {leaf.dtype.name for leaf in jax.tree.leaves(params)} == {param_dtype}


@both
def test_dtype_rounds_the_inputs_and_the_weights(framework):
    spec, params = rnn_cases.sum_cell(input_weights=[1 + 2**-10])
    inputs = np.full((1, 1), 1 + 2**-10, np.float32)
    assert traced(lambda: bound(framework, spec, params, dtype=jnp.bfloat16)(inputs)).item() == 1


@both
def test_initializers_and_flat_draw_the_same_weights(framework):
    def draw(flat):
        options = {"flat": flat, "bias_init": nn.initializers.ones}
        if framework == "nnx":
            module = jax_rnn.nnx.GRU(200, 6, rngs=nnx.Rngs(1), **options)
            return nnx.as_pure(nnx.state(module)), module.to_params()[1]
        module = jax_rnn.linen.GRU(6, **options)
        variables = module.init(jax.random.key(1), jnp.zeros((1, 200)))
        return variables["params"], module.to_params(variables)[1]

    (_, tree), (stored, flat) = jax.device_get(traced(lambda: (draw(False), draw(True))))
    chex.assert_trees_all_equal(tree, flat)
    assert [leaf.shape for leaf in jax.tree.leaves(stored)] == [(18 * (200 + 6 + 2),)]
    assert tree[0].w_ih.std() == pytest.approx(200**-0.5, rel=0.05)
    for gate in np.split(tree[0].w_hh, 3):
        assert_close(gate @ gate.T, np.eye(6))
    assert (tree[0].b_ih == 1).all()


@both
@pytest.mark.parametrize(
    "name, spec", [("LSTM", LSTMSpec(3, 2)), ("GRU", GRUSpec(3, 2)), ("Elman", ElmanSpec(3, 2))]
)
def test_cells_fit_the_rnn_of_flax(framework, name, spec):
    case = rnn_cases.draw(spec).with_steps(seq_lengths=[5, 2, 4])
    start = tuple(case.carry[0]) if name == "LSTM" else case.carry[0]  # a plain (c, h)

    def run():
        options = {"return_carry": True, **case.steps}
        if framework == "nnx":
            cell = getattr(jax_rnn.nnx, f"{name}Cell")(3, 2, rngs=nnx.Rngs(0), **QUICK_INIT)
            nnx.update(cell, nnx.state(bound(framework, spec, case.params)))
            layer = nnx.RNN(cell)
        else:
            params = bound(framework, spec, case.params).variables["params"]
            cell = getattr(jax_rnn.linen, f"{name}Cell")(2)
            layer = nn.RNN(cell).bind({"params": {"cell": params}})
        return layer(case.inputs, initial_carry=start, **options), layer(case.inputs, **options)

    for (carry, outputs), given in zip(traced(run), (case.carry, None), strict=True):
        want = rnn_cases.expected(case.replace(carry=given)).values
        assert_close((carry, np.asarray(outputs) * case.real_steps()[..., None]), want)


def test_cells_initialize_inside_bidirectional():
    def run(inputs):
        linen = nn.Bidirectional(*(nn.RNN(jax_rnn.linen.LSTMCell(2, flat=True)) for _ in range(2)))
        cells = [jax_rnn.nnx.GRUCell(3, 5, flat=True, rngs=nnx.Rngs(0)) for _ in range(2)]
        outputs, variables = linen.init_with_output(jax.random.key(0), inputs)
        return outputs, variables, nnx.Bidirectional(*map(nnx.RNN, cells))(inputs)

    shapes = jax.tree.leaves(jax.eval_shape(run, np.zeros((1, 4, 3), np.float32)))
    assert [leaf.shape for leaf in shapes] == [(1, 4, 4), (56,), (56,), (1, 4, 10)]


@both
def test_step_continues_a_sequence(framework):
    case = rnn_cases.draw(LSTMSpec(3, 2, 2), time=2)
    case = case.with_steps(mask=[[1, 1], [1, 0], [1, 1]], resets=[[0, 1], [0, 0], [0, 0]])

    def run():
        module = bound(framework, case.spec, case.params)
        carry, _ = module(case.inputs[:, :1], initial_carry=case.carry, return_carry=True)
        mask, reset = case.steps["mask"][:, 1], case.steps["resets"][:, 1]
        return module.step(carry, case.inputs[:, 1], mask=mask, reset=reset)

    carry, outputs = rnn_cases.expected(case).values
    assert_close(traced(run), (carry, outputs[:, 1]))


def test_carry_init_draws_the_default_carry():
    normal, key = nn.initializers.normal(1.0), jax.random.key(3)
    module = jax_rnn.linen.LSTM(2, carry_init=normal, time_major=True, **QUICK_INIT)

    def run():
        options = {"init_key": key, "return_carry": True, "seq_lengths": np.zeros(4, int)}
        (carry, _), _ = module.init_with_output(key, jnp.zeros((1, 4, 3)), **options)
        cell = jax_rnn.nnx.LSTMCell(3, 2, rngs=nnx.Rngs(0), **QUICK_INIT)
        drawn = cell.initialize_carry((4, 3), key, normal)
        return carry, module.initialize_carry(key, (4, 3)), drawn

    carry, want, from_nnx = traced(run)
    chex.assert_trees_all_equal(carry, want, (from_nnx,))
    assert len(np.unique(jax.device_get(carry))) == 2 * 4 * 2


@both
def test_dropout_draws_on_its_stream(framework):
    case = rnn_cases.draw(ElmanSpec(3, 8, 2, dropout=0.5))

    def run():
        build = functools.partial(bound, framework, case.spec, case.params, deterministic=False)
        module = build()
        first, second = module(case.inputs), module(case.inputs)
        return first, second, build()(case.inputs), module(case.inputs, deterministic=True)

    first, second, same_seed, evaluated = traced(run)
    np.testing.assert_array_equal(first, same_seed)
    assert not np.allclose(first, second)
    assert_close(evaluated, rnn_cases.expected(case.replace(carry=None)).values[1])
    assert not np.allclose(first, evaluated)


def test_nnx_dropout_follows_eval_view_and_a_given_key():
    case, key = rnn_cases.draw(ElmanSpec(3, 8, 2, dropout=0.5)), jax.random.key(5)

    def run():
        module = bound("nnx", case.spec, case.params)
        keyed = module(case.inputs, rngs=key)
        viewed = nnx.view(module, deterministic=True)(case.inputs)
        module.eval()
        want = jax_rnn.rnn(case.spec, case.params, case.inputs, dropout_key=key)[1]
        return (keyed, viewed, module(case.inputs)), want

    got, keyed = traced(run)
    plain = rnn_cases.expected(case.replace(carry=None)).values[1]
    assert_close(got, (keyed, plain, plain))


def test_a_linen_stack_shares_its_weights_between_calls():
    class Twice(nn.Module):
        @nn.compact
        def __call__(self, inputs):
            layer = jax_rnn.linen.GRU(3, flat=True, name="rnn")
            return layer.step(layer(layer(inputs), return_carry=True)[0], inputs[0])

    variables = jax.eval_shape(Twice().init, jax.random.key(0), np.zeros((4, 3), np.float32))
    assert jax.tree.map(np.shape, variables) == {"params": {"rnn": {"flat": (72,)}}}


def test_wrong_arguments_are_refused():
    inputs, rngs = np.zeros((2, 4, 3), np.float32), nnx.Rngs(0)
    params = rnn_cases.draw(GRUSpec(3, 2)).params

    def init(module, inputs=inputs):
        return jax.eval_shape(module.init, jax.random.key(0), inputs)

    with pytest.raises(ValueError, match="`deterministic` is needed"):
        init(jax_rnn.linen.GRU(2, 2, dropout=0.1))
    with pytest.raises(ValueError, match="`inputs` is a scalar"):
        init(jax_rnn.linen.GRU(2), 1.0)
    with pytest.raises(TypeError, match="`param_dtype`"):
        init(jax_rnn.linen.GRU(2, param_dtype=int))
    with pytest.raises(TypeError, match=r"`inputs` has type complex64"):
        init(jax_rnn.linen.GRU(2, dtype=jnp.float32), inputs.astype(np.complex64))
    with pytest.raises(ValueError, match=r"length 5.*length 42"):
        jax_rnn.linen.GRU(2, flat=True).apply({"params": {"flat": np.zeros(5, "f4")}}, inputs)
    with pytest.raises(ValueError, match="stores 'flat'"):
        jax_rnn.linen.GRU(2, flat=True).to_params({"params": {"cells": {}}})
    with pytest.raises(TypeError, match="must be of type LSTMSpec, got GRUSpec"):
        jax_rnn.linen.LSTM.from_params(GRUSpec(3, 2), params)
    with pytest.raises(TypeError, match=r"`num_layers`.*jax_rnn\.nnx\.GRU\."):
        jax_rnn.nnx.GRUCell(3, 2, num_layers=2, rngs=rngs)
    with pytest.raises(TypeError, match="`rngs`"):
        jax_rnn.nnx.GRU(3, 2, rngs=0)
    with pytest.raises(ValueError, match="`num_layers` must be rank 0"):
        jax_rnn.nnx.LSTM(3, 2, [1, 2], rngs=rngs)
