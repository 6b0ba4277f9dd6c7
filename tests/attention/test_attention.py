"""Mechanisms and alignments, beyond the values that test_golden.py holds them to."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import normal, random_params, with_padding
from rnn_cases import assert_close

from jax_rnn import attention
from jax_rnn.attention import Bahdanau, LocationSensitive, Luong, Monotonic

SPECS = {
    "bahdanau": Bahdanau(3, 4, 5, normalize=True),
    "luong": Luong(3, 4, scale=True),
    "hardmax": Luong(3, 4, alignment="hardmax"),
    "monotonic": Bahdanau(3, 4, 5, alignment=Monotonic()),
    "hard": Luong(3, 4, alignment=Monotonic(hard=True)),
    "location": LocationSensitive(3, 4, 5, filters=2, kernel_size=3),
}
every_spec = pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)


@jax.jit
def run(spec, params, values, query, previous=None, key=None, coverage=None, **padding):
    memory = attention.prepare(spec, params, values, **padding)
    return attention.attend(spec, params, memory, query, previous, coverage=coverage, key=key)


@jax.jit
def with_gradients(spec, params, values, query, **padding):
    outputs, pullback = jax.vjp(lambda *args: run(spec, *args, **padding), params, values, query)
    return outputs, pullback(jax.tree.map(jnp.cos, outputs))


def zero_params(spec, dtype="float32"):
    return jax.tree.map(np.zeros_like, random_params(attention.init, spec, dtype))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("spec", [Luong(1, 1), Bahdanau(1, 1, 2, normalize=True)])
def test_equal_scores_share_the_real_positions_and_an_empty_row_gives_zeros(spec, dtype):
    values = np.array([[[1], [3], [100]]] * 2, jnp.dtype(dtype))
    mask = np.array([[1, 1, 0], [0, 0, 0]])
    (alignments, context), gradients = with_gradients(
        spec, zero_params(spec, dtype), values, values[:, 0], mask=mask
    )
    assert alignments.dtype == context.dtype == dtype
    assert alignments.tolist() == [[0.5, 0.5, 0], [0, 0, 0]]
    assert context.tolist() == [[2], [0]]
    assert all(np.isfinite(np.float32(leaf)).all() for leaf in jax.tree.leaves(gradients))


@every_spec
def test_padding_reaches_nothing(spec):
    params, lengths = random_params(attention.init, spec), np.array([6, 2, 0])
    values, query = normal(3, 6, 4), normal(3, 2, 3)
    clean = with_gradients(spec, params, values, query, seq_lengths=lengths)
    for filler in (np.nan, np.inf):
        padded = with_padding(values, lengths, filler)
        assert_close(with_gradients(spec, params, padded, query, seq_lengths=lengths), clean, 0)
    (alignments, context), (_, d_values, _) = jax.device_get(clean)
    assert not (alignments[1, :, 2:].any() or alignments[2].any() or context[2].any())
    assert not (d_values[1, 2:].any() or d_values[2].any())


@every_spec
def test_beams_and_sequences_of_queries_equal_single_queries(spec):
    params, values = random_params(attention.init, spec), normal(2, 6, 4)
    mask, queries = np.array([[0, 1, 1, 0, 1, 1], [1, 1, 1, 1, 0, 0]]), normal(6, 4, 3)
    together = jax.device_get(run(spec, params, values, queries, mask=mask))
    previous = np.eye(6, dtype=np.float32)[[0] * 6] * isinstance(spec.alignment, Monotonic)
    coverage = np.zeros_like(previous)
    for t in range(4):
        tiled = {"values": values.repeat(3, 0), "mask": mask.repeat(3, 0), "coverage": coverage}
        previous, context = run(spec, params, query=queries[:, t], previous=previous, **tiled)
        coverage = coverage + np.asarray(previous)
        assert_close((previous, context), [array[:, t] for array in together])


@every_spec
@pytest.mark.parametrize("batch, steps, positions", [(0, 2, 3), (2, 0, 3), (2, 2, 0)])
def test_empty_axes(spec, batch, steps, positions):
    params = random_params(attention.init, spec)
    alignments, context = run(spec, params, normal(batch, positions, 4), normal(batch, steps, 3))
    assert alignments.shape == (batch, steps, positions)
    assert_close(context, np.zeros((batch, steps, 4)))


@every_spec
def test_nan_in_a_real_position_stays_in_its_row(spec):
    values = normal(2, 3, 4)
    values[0, 0, 0] = np.nan
    _, context = run(spec, random_params(attention.init, spec), values, normal(2, 3))
    assert np.isnan(context).any(-1).tolist() == [True, False]


def test_scores_too_large_for_float16():
    params = attention.AttentionParams(np.eye(1, dtype=np.float16))
    values, query = np.float16([[[300], [400]]]), np.float16([[500]])
    assert_close(run(Luong(1, 1), params, values, query), (np.array([[0, 1]]), np.array([[400]])))


def test_monotonic_attention_loses_no_probability_far_into_the_memory():
    spec, previous = Luong(1, 1, alignment=Monotonic()), np.eye(60, dtype=np.float32)[[50]]
    alignments, _ = run(spec, zero_params(spec), normal(1, 60, 1), normal(1, 1), previous)
    assert_close(alignments, np.array([[0] * 50 + [0.5**n for n in range(1, 11)]]), 1e-7)


def test_monotonic_noise_needs_a_key_and_has_the_given_spread():
    spec = Luong(1, 1, alignment=Monotonic(noise=2.0))
    arguments = spec, zero_params(spec), normal(4000, 1, 1), normal(4000, 1)
    assert (np.asarray(run(*arguments)[0]) == 0.5).all()
    first, again, other = (np.asarray(run(*arguments, key=jax.random.key(n))[0]) for n in (0, 0, 1))
    assert (first == again).all() and (first != other).any()
    assert np.log(first / (1 - first)).std() == pytest.approx(2, abs=0.1)


def test_first_parameters():
    spec = Bahdanau(3, 4, 16, normalize=True, alignment=Monotonic())
    params = jax.jit(lambda key: attention.init(key, spec, dtype=jnp.bfloat16, score_bias_init=-4))(
        jax.random.key(0)
    )
    assert [leaf.shape for leaf in params] == [(4, 16), (3, 16), (16,), (16,), (), ()]
    assert {leaf.dtype.name for leaf in params} == {"bfloat16"}
    assert (params.bias.tolist(), params.gain, params.score_bias) == ([0] * 16, 0.25, -4)
    assert params.memory_kernel[:3].tolist() != params.query_kernel.tolist()


@pytest.mark.parametrize(
    "make, error, message",
    [
        (lambda: Luong(0, 4), ValueError, "`query_size` must be at least 1"),
        (lambda: Bahdanau(3, 4, 2.5), TypeError, "`num_units` must be an int"),
        (lambda: Luong(3, 4, alignment="monotonic"), ValueError, r"`alignment`.*Monotonic\(\)"),
        (lambda: Monotonic(noise=-1), ValueError, "`noise` must be at least 0"),
        (lambda: attention.init(0, Luong(3, 4)), TypeError, "`key`"),
        (lambda: attention.monotonic_alignments([0.5], [1, 0]), ValueError, "`previous`"),
    ],
)
def test_wrong_settings_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"values": normal(2, 6, 5)}, ValueError, r"`values` has shape \(2, 6, 5\).*positions, 4"),
        ({"values": np.ones((2, 6, 4), int)}, TypeError, "`values` has type int"),
        ({"query": normal(2, 4)}, ValueError, r"`query` has shape \(2, 4\).*\[rows, 3\]"),
        ({"query": normal(3, 3)}, ValueError, "`query` has 3 rows, but the memory has 2"),
        ({"previous": normal(2, 5)}, ValueError, r"`previous` has shape \(2, 5\).*\(2, 6\)"),
        ({"mask": np.ones(6)}, ValueError, r"`mask` has shape \(6,\)"),
        (
            {"spec": Luong(3, 4)},
            ValueError,
            r"`params.gain` has shape \(\), but the spec needs None",
        ),
        ({"params": {}}, TypeError, "`params` must be the AttentionParams"),
    ],
)
def test_wrong_arrays_are_named(changes, error, message):
    spec = SPECS["luong"]
    arguments = {"params": zero_params(spec), "values": normal(2, 6, 4), "query": normal(2, 3)}
    with pytest.raises(error, match=message):
        run(**{"spec": spec, **arguments, **changes})


def test_known_lengths_and_raw_values_are_refused():
    spec = SPECS["luong"]
    with pytest.raises(ValueError, match=r"`seq_lengths` must lie in 0\.\.6"):
        attention.prepare(spec, zero_params(spec), normal(2, 6, 4), seq_lengths=[7, 1])
    with pytest.raises(TypeError, match=r"`memory` must be a Memory.*prepare"):
        attention.attend(spec, zero_params(spec), normal(2, 6, 4), normal(2, 3))


@pytest.mark.parametrize("dropped", [-np.inf, -1e9])
def test_an_additive_mask_is_refused(dropped):
    spec, mask = SPECS["luong"], np.float32([[0, 0, dropped]])
    with pytest.raises(ValueError, match=r"`mask`.*additive"):
        attention.prepare(spec, zero_params(spec), normal(1, 3, 4), mask=mask)
