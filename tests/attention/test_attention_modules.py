"""The NNX and Linen attention modules against the functions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import force, normal
from flax import linen as nn
from flax import nnx
from rnn_cases import assert_close

import jax_rnn
import jax_rnn.linen
import jax_rnn.nnx
from jax_rnn import attention, decoding

VALUES, LENGTHS, INPUTS, QUERY = normal(2, 5, 4), np.array([5, 2]), normal(2, 3, 2), normal(2, 3)
NOISY = attention.Monotonic(noise=1.0)
MECHANISMS = (
    attention.Bahdanau(3, 4, 6, normalize=True),
    attention.Luong(3, 4, scale=True, alignment=NOISY),
)
OPTIONS = {"attention_layer_size": (2, None), "history_length": 3}
WRAPPER, LSTM = attention.AttentionWrapper(MECHANISMS, **OPTIONS), jax_rnn.LSTMSpec(8, 3)
BAHDANAU_FIELDS = {"memory_kernel", "query_kernel", "v", "bias", "gain"}


def mechanisms(package, **options):
    return [
        package.BahdanauAttention(3, 4, 6, normalize=True, **options),
        package.LuongAttention(3, 4, scale=True, alignment=NOISY, score_bias_init=-1, **options),
    ]


def with_functions(weights, lstm_params, key):
    result = force((WRAPPER, LSTM), (weights, lstm_params), VALUES, LENGTHS, INPUTS, None, key)
    return result.state, result.outputs


def test_nnx_wrapper_equals_the_functions_and_every_parameter_learns():
    @jax.jit
    def run(key):
        rngs = nnx.Rngs(0)
        cell = jax_rnn.nnx.LSTMCell(8, 3, rngs=rngs)
        model = jax_rnn.nnx.AttentionWrapper(
            cell, mechanisms(jax_rnn.nnx, rngs=rngs), **OPTIONS, rngs=rngs
        )

        def loss(model):
            memory = model.prepare(VALUES, seq_lengths=LENGTHS)
            state = model.zero_state(memory, model.cell.initialize_carry((2, 8)))
            step = functools.partial(model, memory=memory, key=key)
            outputs, _, state = decoding.teacher_force(step, state, INPUTS)
            return jnp.square(outputs).sum(), (state, outputs)

        gradients, result = nnx.grad(loss, has_aux=True)(model)
        spec, weights = model.to_params()
        assert spec == WRAPPER
        return (
            nnx.to_pure_dict(gradients),
            result,
            with_functions(weights, cell.to_params()[1], key),
        )

    gradients, result, expected = run(jax.random.key(1))
    assert_close(result, expected)
    assert set(gradients) == {"cell", "mechanisms", "attention_kernel_0"}
    assert set(gradients["mechanisms"][0]) == BAHDANAU_FIELDS
    assert set(gradients["mechanisms"][1]) == {"memory_kernel", "gain", "score_bias"}
    assert all(np.any(leaf) for leaf in jax.tree.leaves(gradients))


def test_linen_wrapper_equals_the_functions_under_nn_scan_and_in_a_decoder():
    model = jax_rnn.linen.AttentionWrapper(
        jax_rnn.linen.LSTMCell(3), mechanisms(jax_rnn.linen), **OPTIONS
    )
    carry = jax_rnn.zero_carry(LSTM, 2)[0]

    def scanned(model, key):
        memory = model.prepare(VALUES, seq_lengths=LENGTHS)
        scan = nn.scan(
            lambda model, state, x: model(state, x, memory, key=key),
            variable_broadcast="params",
            split_rngs={"params": False},
            in_axes=1,
            out_axes=1,
        )
        return scan(model, model.zero_state(memory, carry), INPUTS)

    @jax.jit
    def run(key):
        result, variables = model.init_with_output(jax.random.key(0), key, method=scanned)
        memory = model.apply(variables, VALUES, seq_lengths=LENGTHS, method="prepare")
        step = functools.partial(model.apply, variables, memory=memory, key=key)
        outputs, _, state = decoding.teacher_force(step, model.zero_state(memory, carry), INPUTS)
        spec, weights = model.bind(variables).to_params()
        assert spec == WRAPPER
        lstm_params = model.cell.to_params(variables["params"]["cell"])[1]
        return variables, result, (state, outputs), with_functions(weights, lstm_params, key)

    variables, *results, expected = run(jax.random.key(1))
    assert_close(results, [expected, expected])
    params = variables["params"]
    assert set(params) == {"cell", "mechanisms_0", "mechanisms_1", "attention_kernel_0"}
    assert set(params["mechanisms_0"]) == BAHDANAU_FIELDS
    assert params["mechanisms_1"]["score_bias"] == -1


def attend_once(module):
    return module(module.prepare(VALUES, seq_lengths=LENGTHS), QUERY), module.to_params()


def step_once(module):
    memory = module.prepare(VALUES)
    state, y = module(module.zero_state(memory, ()), INPUTS[:, 0, :1], memory)
    return (state.alignments, y), module.to_params()


def call(package, build, method):
    """Builds a module of either package, and returns `method(module)`."""
    if package is jax_rnn.nnx:
        return method(build(rngs=nnx.Rngs(0)))
    return build().init_with_output(jax.random.key(0), method=method)[0]


both_packages = pytest.mark.parametrize(
    "package", [jax_rnn.nnx, jax_rnn.linen], ids=["nnx", "linen"]
)


@both_packages
def test_a_mechanism_equals_the_functions(package):
    @jax.jit
    def run():
        result, (spec, params) = call(package, lambda **o: mechanisms(package, **o)[0], attend_once)
        assert spec == MECHANISMS[0]
        memory = attention.prepare(spec, params, VALUES, seq_lengths=LENGTHS)
        return result, attention.attend(spec, params, memory, QUERY)

    assert_close(*run())


@both_packages
@pytest.mark.parametrize(
    "types, computed, stored",
    [
        ({"dtype": jnp.bfloat16}, "bfloat16", "float32"),
        ({"param_dtype": jnp.float16}, "float32", "float16"),
    ],
)
def test_types(package, types, computed, stored):
    def mechanism(**options):
        return package.LuongAttention(3, 4, **types, **options)

    def wrapper(**options):
        own = {"param_dtype": jnp.dtype(stored), "attention_layer_size": 2, **options}
        return package.AttentionWrapper(lambda s, x: (s, x), mechanism(**options), **own)

    for build, method in [(mechanism, attend_once), (wrapper, step_once)]:
        result, params = jax.eval_shape(functools.partial(call, package, build, method))
        assert {leaf.dtype.name for leaf in jax.tree.leaves(result)} == {computed}
        assert {leaf.dtype.name for leaf in jax.tree.leaves(params)} == {stored}


@both_packages
def test_a_spec_in_place_of_a_module_is_named(package):
    build = functools.partial(package.AttentionWrapper, lambda s, x: (s, x), MECHANISMS[0])
    with pytest.raises(
        TypeError, match=r"`mechanisms` must be a BahdanauAttention.*got Bahdanau\."
    ):
        call(package, build, step_once)


@both_packages
def test_a_location_sensitive_module_equals_the_functions(package):
    build = functools.partial(package.LocationSensitiveAttention, 3, 4, 6, filters=2, kernel_size=3)
    past = {"previous": abs(normal(2, 5)), "coverage": abs(normal(2, 5, seed=1))}

    def attend(module):
        return module(module.prepare(VALUES), QUERY, **past), module.to_params()

    @jax.jit
    def run():
        result, (spec, params) = call(package, build, attend)
        assert spec == attention.LocationSensitive(3, 4, 6, filters=2, kernel_size=3)
        memory = attention.prepare(spec, params, VALUES)
        return result, attention.attend(spec, params, memory, QUERY, **past)

    assert_close(*run())
