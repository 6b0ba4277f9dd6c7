"""Greedy decoding, sampling, teacher forcing and the loss, and what all decoders share."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import normal, with_padding
from decoding_cases import (
    END,
    best_beam,
    prefix_number,
    sample,
    scripted_decoder,
    table_decoder,
    table_model,
)
from flax import nnx
from rnn_cases import assert_close

from jax_rnn import decoding


def decode(decoder, model, **options):
    run = functools.partial(decoder, model[0], **{"end_token": END, "max_steps": 4, **options})
    return jax.jit(run)(*model[1:])


GREEDY = {
    "greedy": decoding.greedy,
    "cold": functools.partial(sample, temperature=0),
    "nearly_cold": functools.partial(sample, temperature=1e-37),
    "top_1": functools.partial(sample, top_k=1),
    "narrow_top_p": functools.partial(sample, top_p=1e-6),
    "one_beam": best_beam,
}
every_decoder = pytest.mark.parametrize("decoder", [decoding.greedy, sample, best_beam])


@pytest.mark.parametrize("decoder", GREEDY.values(), ids=GREEDY)
def test_greedy_decoding_equals_a_python_loop(decoder):
    table = table_model(0, 20, 3, 4)
    result = jax.device_get(decode(decoder, table_decoder(table)))
    assert 0 < result.finished.sum() < 20
    for row, own in enumerate(table):
        tokens, total = [], 0
        while len(tokens) < 4 and END not in tokens:
            prefix = prefix_number(tokens, 3)
            tokens, total = [*tokens, own[prefix].argmax()], total + own[prefix].max()
        assert result.tokens[row].tolist() == tokens + [END] * (4 - len(tokens))
        assert (result.lengths[row], result.finished[row]) == (len(tokens), END in tokens)
        assert result.log_probs[row] == pytest.approx(total, abs=1e-5)
        assert result.state["prefix"][row] == prefix


@pytest.mark.parametrize(
    "options, weights",
    [
        ({}, [0, 0.15, 0.5, 0.05, 0.3]),
        ({"temperature": 0.5}, [0, 0.15**2, 0.5**2, 0.05**2, 0.3**2]),
        ({"top_k": 2}, [0, 0, 0.5, 0, 0.3]),
        ({"top_k": 99, "top_p": 1.0}, [0, 0.15, 0.5, 0.05, 0.3]),
        ({"top_p": 0.85}, [0, 0.15, 0.5, 0, 0.3]),
        ({"top_k": 3, "top_p": 0.82}, [0, 0, 0.5, 0, 0.3]),
        ({"temperature": 0.5, "top_p": 0.6}, [0, 0, 1, 0, 0]),
    ],
)
def test_samples_have_the_right_distribution(options, weights):
    model = np.array([0, 0.15, 0.5, 0.05, 0.3])
    result = decode(sample, scripted_decoder(model, batch=10000), max_steps=2, **options)
    tokens, expected = np.asarray(result.tokens), np.array(weights) / sum(weights)
    pairs = np.bincount(tokens @ [5, 1], minlength=25).reshape(5, 5) / len(tokens)
    assert_close(pairs, np.outer(expected, expected), 0.02)
    assert expected[tokens].all()
    assert_close(result.log_probs, np.log(model[tokens]).sum(1))


def test_one_key_gives_one_sample_with_traced_settings():
    step, *arguments = scripted_decoder([0, 0.5, 0.5], batch=8)
    run = jax.jit(functools.partial(sample, step, *arguments, max_steps=4))
    settings = {"end_token": END, "temperature": 1.0, "top_p": 0.9}
    first, again, other = (run(seed=seed, **settings).tokens.tolist() for seed in (0, 0, 1))
    assert first == again != other


@every_decoder
def test_decoders_stop_early_and_take_any_state(decoder):
    calls = []

    def step(state, tokens):
        jax.debug.callback(lambda: calls.append(1))
        state["keys"] = jax.vmap(jax.random.fold_in)(state["keys"], tokens)
        state["half"] = state["half"] + np.float32(1)
        ends = (state["half"] == 3)[:, None]
        return state, jnp.where(ends == (jnp.arange(2) == END), 0, -jnp.inf).astype(jnp.bfloat16)

    keys = jax.random.split(jax.random.key(0))
    state = {"keys": keys, "half": np.float16([0, 1]), "flags": [np.ones((2, 0), bool), None]}
    result = decode(decoder, (step, state, np.ones(2, np.uint8)), max_steps=50)
    assert result.lengths.tolist() == [3, 2]
    jax.effects_barrier()
    assert len(calls) == 3
    assert (result.state["half"].dtype, result.log_probs.dtype) == (np.float16, np.float32)
    assert result.state["half"].tolist() == [3, 3]


@every_decoder
def test_without_an_end_token_every_row_runs_to_the_limit(decoder):
    result = decode(decoder, scripted_decoder([1, 0], [0, 1], [1, 0]), end_token=None)
    assert [leaf.tolist() for leaf in result] == [[[0, 1, 0, 0]], [4], [0], [False], [4]]


@every_decoder
def test_an_empty_batch(decoder):
    assert decode(decoder, scripted_decoder([0.5, 0.5], batch=0)).tokens.shape == (0, 4)


@every_decoder
@pytest.mark.parametrize(
    "changes, error, message",
    [
        (
            {"state": {"h": np.zeros(2), "t": 0}},
            ValueError,
            r"`state\['t'\]` has shape \(\).*batch",
        ),
        ({"state": np.zeros((3, 2))}, ValueError, r"`state` has shape \(3, 2\).*of size 2"),
        ({"end_token": 5}, ValueError, r"`end_token` is 5, outside the vocabulary.*0\.\.4"),
        ({"end_token": -1}, ValueError, "`end_token` is -1, outside the vocabulary"),
        ({"end_token": [1, 2]}, ValueError, "`end_token`.*must be a scalar"),
        ({"start": 0}, ValueError, r"`start_tokens` has shape \(\), but must be \[batch\]"),
        ({"start": np.zeros(2)}, TypeError, "`start_tokens` must be of an integer type"),
        ({"max_steps": 0}, ValueError, "`max_steps` must be at least 1"),
        ({"step": lambda s, t: (normal(2, 5), s)}, TypeError, r"must return \(state, output\)"),
        ({"step": lambda s, t: (s, normal(2, 1, 5))}, ValueError, r"logits of shape \[2, vocab"),
        ({"step": lambda s, t: ([t[:1]], normal(2, 5))}, ValueError, r"turned `state\[0\]` from"),
    ],
)
def test_mistakes_are_named(decoder, changes, error, message):
    model = {"step": lambda s, t: (s, normal(2, 5)), "state": [np.zeros(2)], "start": [0, 0]}
    options = {**model, "end_token": END, "max_steps": 3, **changes}
    arguments = [options.pop(name) for name in model]
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: decoder(*arguments, **options))


@pytest.mark.parametrize(
    "name, value", [("temperature", -1), ("top_k", 0), ("top_p", 0), ("top_p", 2)]
)
def test_wrong_sampling_settings_are_named(name, value):
    with pytest.raises(ValueError, match=f"`{name}` must be"):
        decode(sample, scripted_decoder([0.5, 0.5]), **{name: value})


def running_sum(total, x):
    return total + x, total + x


@pytest.mark.parametrize(
    "impute, outputs, finals",
    [
        (True, [[1, 2, 3, 0], [1, 0, 0, 0], [0, 0, 0, 0]], [3, 1, 0]),
        (False, [[1, 2, 3, 0]] * 3, [3, 3, 3]),
    ],
)
def test_teacher_forcing(impute, outputs, finals):
    options = {"seq_lengths": [3, 1, 0], "impute_finished": impute}
    run = jax.jit(functools.partial(decoding.teacher_force, running_sum, **options))
    result = run(np.zeros(3, int), np.ones((3, 4), int))
    assert [leaf.tolist() for leaf in result] == [outputs, [3, 1, 0], finals]


def test_teacher_forcing_names_its_mistakes():
    with pytest.raises(ValueError, match=r"`state` has shape \(\)"):
        decoding.teacher_force(running_sum, 0, np.ones((3, 4)))
    with pytest.raises(ValueError, match=r"`inputs` has leaves of shapes \[\(3,\)\]"):
        decoding.teacher_force(running_sum, np.zeros(3), np.ones(3))
    with pytest.raises(ValueError, match=r"`seq_lengths` must lie in 0\.\.4"):
        decoding.teacher_force(running_sum, np.zeros(3), np.ones((3, 4)), seq_lengths=[5, 1, 1])


def test_a_key_gives_each_step_its_own_whatever_is_checkpointed():
    def step(h, x, key):
        h = jnp.tanh(h * x + jax.random.normal(key, h.shape))
        return h, h

    def by_hand(inputs):
        h, outputs = np.ones(2), []
        for t in range(5):
            h, _ = step(h, inputs[:, t], jax.random.fold_in(key, t))
            outputs.append(h)
        return jnp.stack(outputs, 1) * (np.arange(5) < np.array([[5], [3]]))

    def forced(inputs, **options):
        return decoding.teacher_force(step, np.ones(2), inputs, key=key, **options).outputs

    def scheduled(inputs, **options):
        options |= {"probability": 0, "sample_fn": lambda _, y: y, "step_key": key}
        return decoding.scheduled_sample(jax.random.key(1), step, np.ones(2), inputs, **options)[0]

    def run(function):
        return jax.jit(lambda x: (function(x), jax.jacrev(function)(x)))(normal(2, 5))

    key = jax.random.key(7)
    expected = run(by_hand)
    for function, size in [(forced, None), (forced, 2), (scheduled, 2)]:
        options = {"seq_lengths": [5, 3], "checkpoint_every": size}
        assert_close(run(functools.partial(function, **options)), expected)


@pytest.mark.parametrize("scheduled", [False, True])
def test_checkpoints_keep_less_for_the_gradient(scheduled):
    def kept(size):
        def run(weights):
            step = lambda h, x: (jnp.tanh(jnp.tanh(h @ weights + x) @ weights.T),) * 2  # noqa: E731
            arguments = step, normal(2, 1), normal(2, 64, 1)
            if not scheduled:
                return decoding.teacher_force(*arguments, checkpoint_every=size).outputs
            options = {"probability": 0.5, "sample_fn": lambda _, y: y, "checkpoint_every": size}
            return decoding.scheduled_sample(jax.random.key(0), *arguments, **options).outputs

        residuals = jax.eval_shape(lambda weights: jax.vjp(run, weights)[1], normal(1, 100))
        return sum(leaf.size for leaf in jax.tree.leaves(residuals))

    assert kept(8) < kept(None) / 8


def test_dropout_from_flax_draws_a_mask_a_step():
    dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    def step(state, x, key):
        return state, dropout(x, rngs=nnx.Rngs(dropout=key))

    outputs = decoding.teacher_force(step, (), np.ones((2, 6, 32)), key=jax.random.key(0)).outputs
    assert len(np.unique(np.asarray(outputs).reshape(12, 32), axis=0)) == 12


def test_a_seed_gives_the_released_samples_with_or_without_a_step_key():
    def step(state, tokens, key=None):
        return state, jnp.zeros((2, 9))

    key, given = jax.random.key(0), np.zeros((2, 6), np.int32)
    drawn = decoding.sample(key, step, (), [0, 0], end_token=8, max_steps=6, top_p=0.99)
    assert drawn.tokens.tolist() == [[8, 8, 8, 8, 8, 8], [5, 0, 2, 5, 6, 1]]
    for step_key in (None, jax.random.key(1)):
        options = {"probability": 0.7, "seq_lengths": [6, 4], "step_key": step_key}
        result = decoding.scheduled_sample(key, step, (), given, **options)
        assert result.inputs.tolist() == [[0, 6, 7, 5, 4, 0], [0, 0, 0, 8, 0, 0]]


def test_a_sample_must_fit_the_type_of_the_inputs():
    def run(vocabulary):
        step = lambda state, _: (state, jnp.zeros((1, vocabulary)))  # noqa: E731
        given = np.zeros((1, 2), np.uint8)
        return decoding.scheduled_sample(jax.random.key(0), step, (), given, probability=1)

    assert jax.eval_shape(lambda: run(256)).inputs.dtype == np.uint8
    with pytest.raises(ValueError, match=r"`inputs` has type uint8.*257 tokens"):
        jax.eval_shape(lambda: run(257))


def test_scheduled_sampling_feeds_the_previous_output_at_the_given_rate():
    def step(state, tokens):
        """Predicts one of the two tokens after its input."""
        ahead = jnp.arange(16) - tokens[:, None]
        return state, jnp.where((ahead == 1) | (ahead == 2), 0, -jnp.inf)

    given, lengths = np.zeros((2000, 6), np.int32), np.arange(2000) % 7
    run = jax.jit(functools.partial(decoding.scheduled_sample, jax.random.key(0), step, (), given))
    real = np.arange(6) < lengths[:, None]
    for probability in (0.0, 0.3, 1.0):
        result = jax.device_get(run(probability=probability, seq_lengths=lengths))
        assert not (result.sampled[:, 0].any() or result.sampled[~real].any())
        assert result.sampled[:, 1:][real[:, 1:]].mean() == pytest.approx(probability, abs=0.03)
        assert not result.inputs[~result.sampled].any()
        assert np.isin(np.diff(result.inputs)[result.sampled[:, 1:]], [1, 2]).all()
    strides = np.diff(result.inputs[lengths == 6])
    assert (strides[:, 1:] == strides[:, :-1]).mean() == pytest.approx(0.5, abs=0.06)


def test_scheduled_sampling_of_continuous_outputs_is_differentiable():
    def last(scale, **options):
        def step(state, x):
            return state, scale * x

        inputs, key = np.ones((1, 3, 2), np.float32), jax.random.key(0)
        return decoding.scheduled_sample(key, step, (), inputs, **options).outputs[0, -1, 0]

    own = functools.partial(last, probability=1, sample_fn=lambda _, y: y)
    assert jax.jit(jax.value_and_grad(own))(2.0) == (8, 12)
    with pytest.raises(ValueError, match=r"A sample has shape \(1,\).*`sample_fn`"):
        jax.eval_shape(functools.partial(last, probability=1), 2.0)
    with pytest.raises(ValueError, match=r"`probability` must be in \[0, 1\]"):
        last(2.0, probability=1.5)


def test_the_loss_ignores_padding_and_smooths_labels():
    logits, targets, lengths = normal(3, 4, 5), np.arange(12).reshape(3, 4) % 5, np.array([4, 1, 0])
    real = np.arange(4) < lengths[:, None]
    probabilities = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    wanted = 0.8 * np.eye(5)[targets] + 0.2 / 5
    expected = -(wanted * np.log(probabilities)).sum(-1)[real].mean()
    gradient = (probabilities - wanted) * real[..., None] / real.sum()
    run = jax.jit(jax.value_and_grad(decoding.sequence_loss))
    padded = with_padding(logits, lengths), with_padding(targets, lengths, -100)
    for padding in ({"seq_lengths": lengths}, {"weights": real}):
        assert_close(run(*padded, **padding, label_smoothing=0.2), (expected, gradient))
    assert_close(run(*padded, weights=0 * real, label_smoothing=0.2), (0, 0 * gradient))


def test_the_loss_with_banned_tokens_half_types_and_wrong_targets():
    logits = np.float16([[[0, 0, -np.inf]]])
    run = jax.jit(jax.value_and_grad(decoding.sequence_loss))
    loss, gradient = run(logits, np.array([[1]]))
    assert loss.dtype == np.float32
    assert_close((loss, gradient), (np.log(2), np.array([[[0.5, -0.5, 0]]])))
    for wrong in (-1, 3):
        assert np.isnan(run(logits, np.array([[wrong]]))[0])
        with pytest.raises(ValueError, match=r"`targets` must lie in 0\.\.2"):
            decoding.sequence_loss(logits, [[wrong]])
    with pytest.raises(ValueError, match=r"`weights` \(2,\)"):
        decoding.sequence_loss(logits, [[1]], np.ones(2))
    with pytest.raises(ValueError, match="`divide_by`"):
        decoding.sequence_loss(logits, [[1]], divide_by="sum")
