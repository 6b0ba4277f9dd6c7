"""Location-sensitive attention against its equations, alone, in a wrapper and under beam search."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import attending_cell, decoder, force, normal, random_params, with_padding
from rnn_cases import assert_close

from jax_rnn import attention, decoding

SPEC = attention.LocationSensitive(3, 4, 5, filters=2, kernel_size=3)


def by_the_equations(params, values, queries, previous, coverage):
    """One unpadded memory, and its queries in turn."""
    size, positions, steps = len(params.location_filters), len(values), []
    for query in queries:
        location = np.zeros((positions, params.location_filters.shape[2]))
        for position, tap in np.ndindex(positions, size):
            if 0 <= (source := position + tap - (size - 1) // 2) < positions:
                location[position] += [
                    previous[source],
                    coverage[source],
                ] @ params.location_filters[tap]
        terms = values @ params.memory_kernel + query @ params.query_kernel + params.bias
        weights = np.exp(np.tanh(terms + location @ params.location_kernel) @ params.v)
        previous = weights / weights.sum()
        coverage = coverage + previous
        steps.append(previous)
    return np.array(steps)


@pytest.mark.parametrize("kernel_size", [3, 4, 31])
def test_it_follows_its_equations_and_ignores_the_past_of_padding(kernel_size):
    spec = attention.LocationSensitive(3, 4, 5, filters=2, kernel_size=kernel_size)
    params = jax.tree.map(lambda leaf: 2 * leaf, random_params(attention.init, spec))
    values, queries, lengths = normal(2, 7, 4), normal(2, 4, 3), [7, 4]
    past = [with_padding(abs(normal(2, 7, seed=seed)), lengths) for seed in (0, 1)]

    @jax.jit
    def run(params, previous, coverage):
        memory = attention.prepare(spec, params, values, seq_lengths=lengths)
        return attention.attend(spec, params, memory, queries, previous, coverage=coverage)

    alignments, context = jax.device_get(run(params, *past))
    for row, length in enumerate(lengths):
        real = values[row, :length]
        expected = by_the_equations(params, real, queries[row], *(a[row, :length] for a in past))
        assert_close((alignments[row, :, :length], context[row]), (expected, expected @ real))


@pytest.mark.parametrize("alignment", ["softmax", attention.Monotonic()])
def test_the_wrapper_passes_both_and_every_parameter_learns(alignment):
    spec = attention.LocationSensitive(3, 4, 5, filters=2, kernel_size=3, alignment=alignment)
    wrapper = attention.AttentionWrapper(spec, output_attention=False, history_length=4)
    (specs, params), values = decoder(wrapper, 2, 3), normal(2, 6, 4)

    def loss(params):
        result = force(specs, params, values, None, normal(2, 4, 2), None)
        weights = params[0].mechanisms
        memory = attention.prepare(spec, weights, values)
        at_once = attention.attend(spec, weights, memory, result.outputs)[0]
        return jnp.sum(result.state.attention**2), (result.state.alignment_history, at_once)

    gradients, histories = jax.jit(jax.grad(loss, has_aux=True))(params)
    assert_close(*histories)
    assert all(np.any(leaf) for leaf in jax.tree.leaves(gradients))


def test_each_beam_convolves_its_own_past():
    specs, params = decoder(attention.AttentionWrapper(SPEC, history_length=5), 2, 3)

    @jax.jit
    def run(values):
        cell, state = attending_cell(specs, params, values, np.array([6, 4]))

        def step(state, tokens):
            state, y = cell(state, 3 * jnp.asarray(normal(4, 2))[tokens])
            return state, 2 * y @ normal(4, 4) + state.cell_state[0].h @ normal(3, 4)

        start = jnp.array([1, 2])
        result = decoding.beam_search(step, state, start, max_steps=5, beam_size=3)
        fed = jnp.insert(result.tokens.reshape(6, 5)[:, :-1], 0, start.repeat(3), 1)
        state = jax.tree.map(lambda leaf: leaf.repeat(3, 0), state)
        return result, decoding.teacher_force(step, state, fed)

    result, replay = jax.device_get(run(normal(2, 6, 4)))
    assert (result.trace.parents[1:] != np.arange(3)).any()
    assert_close(jax.tree.map(lambda a: a.reshape(6, *a.shape[2:]), result.state), replay.state)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_it_keeps_its_type_under_strict_promotion(dtype):
    specs, params = decoder(attention.AttentionWrapper(SPEC, attention_layer_size=2), 2, 3, dtype)

    def run(params, values, x):
        memory = attention.prepare(specs[0], params, values, seq_lengths=[6, 2])
        cell = attention.wrap(specs[0], params, memory, lambda state, x: (state, x[:, :3]))
        return cell(attention.zero_state(specs[0], memory, ()), x)[1]

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        y = jax.eval_shape(run, params[0], normal(2, 6, 4, dtype=dtype), normal(2, 2, dtype=dtype))
    assert y.dtype == dtype


def test_export_with_any_sizes():
    params = random_params(attention.init, SPEC)

    @jax.jit
    def run(values, queries):
        return attention.attend(SPEC, params, attention.prepare(SPEC, params, values), queries)

    arguments = normal(2, 6, 4), normal(2, 3, 3)
    exported = jax.export.export(run)(
        *jax.export.symbolic_args_specs(arguments, ("b,s,_", "b,t,_"))
    )
    assert_close(exported.call(*arguments), run(*arguments))


def test_mistakes_are_named():
    params = random_params(attention.init, SPEC)
    memory = attention.prepare(SPEC, params, normal(2, 6, 4))
    attend = functools.partial(attention.attend, SPEC, memory=memory, query=normal(2, 3))
    with pytest.raises(ValueError, match=r"`coverage` has shape \(2, 5\).*\(2, 6\)"):
        attend(params, coverage=normal(2, 5))
    with pytest.raises(TypeError, match="`params` must be the LocationSensitiveParams"):
        attend(attention.AttentionParams(*params[:3]))
    with pytest.raises(ValueError, match="`kernel_size` must be at least 1"):
        attention.LocationSensitive(3, 4, 5, kernel_size=0)
