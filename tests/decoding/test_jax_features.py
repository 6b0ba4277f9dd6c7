"""What every decoder owes to JAX's settings, to eager callers and to `jax.export`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import normal
from decoding_cases import EVERY_DECODER
from rnn_cases import assert_close

from jax_rnn import attention, decoding

TOKENS = np.int32([[1, 2, 0], [3, 1, 2]])
every_decoder = pytest.mark.parametrize("decoder", EVERY_DECODER.values(), ids=EVERY_DECODER)


@pytest.fixture(scope="module")
def compilations():
    """A list that grows by one entry for each program that is compiled."""
    events = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, _, **details: events.append(event) if "backend_compile" in event else None
    )
    return events


@every_decoder
def test_an_eager_call_compiles_once_and_sees_new_weights(decoder, compilations):
    model = {"weights": jnp.asarray(normal(4, 4))}

    def step(h, tokens):
        h = jnp.tanh(h @ model["weights"] + model["weights"][tokens])
        return h, 3 * h

    compilations.clear()
    before = decoder(step, normal(2, 4), TOKENS)
    assert compilations
    model["weights"] = jnp.asarray(normal(4, 4, seed=1))
    compilations.clear()
    after = decoder(step, normal(2, 4), TOKENS)
    assert not compilations
    assert not np.allclose(before.state, after.state)
    assert_close(after.state, jax.jit(lambda h: decoder(step, h, TOKENS))(normal(2, 4)).state)


def test_new_settings_and_ctc_need_no_new_program(compilations):
    def run(value):
        arguments = lambda state, _: (state, state), normal(2, 4), TOKENS[:, 0]
        decoding.sample(jax.random.key(0), *arguments, max_steps=3, temperature=value, top_p=value)
        decoding.ctc_greedy(value * normal(2, 3, 4))
        decoding.ctc_beam_search(value * normal(2, 3, 4), beam_size=2)

    run(0.5)
    compilations.clear()
    run(0.7)
    assert not compilations


@every_decoder
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_strict_promotion(decoder, dtype):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        run = lambda state: decoder(lambda s, _: (s, s), state, TOKENS)  # noqa: E731
        assert jax.eval_shape(run, normal(2, 4, dtype=dtype)).state.dtype == dtype


def test_scores_and_the_loss_under_strict_promotion():
    def run(logits, number):
        score_fn = decoding.penalized_score(number, number, delayed=True, coverage_fn=abs)
        options = {"end_token": 0, "max_steps": 3, "beam_size": 2, "score_fn": score_fn}
        result = decoding.beam_search(lambda s, _: (s, s), logits[:, 0], TOKENS[:, 0], **options)
        loss = decoding.sequence_loss(logits, TOKENS, seq_lengths=[3, 1], label_smoothing=number)
        return result.scores, loss, decoding.gather_tree(*result.trace[:2], [3, 3], 0)

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        results = jax.eval_shape(run, normal(2, 3, 4, dtype="float16"), np.float16(0.5))
    assert [result.dtype for result in results] == [np.float32, np.float32, np.int32]


@every_decoder
def test_an_integer_state_is_never_narrowed(decoder):
    def run(start, given):
        def step(total, tokens):
            return (total + 100).astype(given), jnp.zeros((len(tokens), 4))

        return jax.eval_shape(lambda: decoder(step, np.zeros(2, start), TOKENS))

    for start, given in [("int8", "int32"), ("uint32", "int32"), ("int32", "uint32")]:
        with pytest.raises(ValueError, match=f"`step` turned `state` from {start}.*into {given}"):
            run(start, given)
    assert run("int32", "uint8").state.dtype == np.int32


@pytest.mark.parametrize(
    "kind",
    [
        kind
        for package in (attention, decoding)
        for kind in map(vars(package).get, package.__all__)
        if hasattr(kind, "_fields")
    ],
    ids=lambda kind: kind.__name__,
)
def test_named_tuples_survive_a_serialized_export(kind):
    value = kind._make(np.float32(range(len(kind._fields))))
    stored = jax.export.export(jax.jit(lambda value: value))(value).serialize()
    again = jax.export.deserialize(stored)
    assert again.out_tree == jax.tree.structure(value)
