"""The decoders and attention on split rows. test_sharding.py runs this with four devices."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import normal, random_params
from decoding_cases import EVERY_DECODER
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from rnn_cases import assert_close

from jax_rnn import attention, decoding

TOKENS = np.int32(np.arange(12).reshape(4, 3) % 4)
every_decoder = pytest.mark.parametrize("decoder", EVERY_DECODER.values(), ids=EVERY_DECODER)


def explicit_mesh(shape=(4,), names=("data",)):
    return jax.make_mesh(shape, names, axis_types=(AxisType.Explicit,) * len(shape))


def place(tree, mesh, *axes):
    return jax.device_put(tree, jax.NamedSharding(mesh, P(*axes)))


def step(h, tokens):
    h = jnp.tanh(h @ normal(4, 4) + jax.nn.one_hot(tokens, 4))
    return h, 3 * h


def assert_same(actual, desired):
    finite = lambda tree: jax.tree.map(lambda a: np.maximum(a, -1e3), jax.device_get(tree))  # noqa: E731
    assert_close(finite(actual), finite(desired))


@every_decoder
def test_a_split_state_stays_split(decoder):
    mesh, run = explicit_mesh(), lambda h: decoder(step, h, TOKENS)
    expected = jax.jit(run)(normal(4, 4))
    with jax.set_mesh(mesh):
        state = place(normal(4, 4), mesh, "data")
        compiled = jax.jit(run).lower(state).compile()
        result = compiled(state)
    text = compiled.as_text()
    moved = re.findall(r"(%\S+) = .* (?:all-gather|all-to-all|collective-permute)\(", text)
    ranked = re.findall(r'(%[^\s()]+)\), custom_call_target="TopK"', text)  # XLA gathers these.
    assert set(moved) <= set(ranked)
    assert_same(result, expected)
    assert result.state.sharding.spec[0] == result.lengths.sharding.spec[0] == "data"


@every_decoder
@pytest.mark.parametrize("layout", ["tokens", "features", "both", "no_mesh_set"])
def test_other_layouts(decoder, layout):
    mesh = explicit_mesh((2, 2), ("data", "model"))
    of_state, of_tokens = {
        "tokens": ((), ("data",)),
        "features": (("data", "model"), ()),
        "both": ((("data", "model"),), (("data", "model"),)),
        "no_mesh_set": (("data",), ()),
    }[layout]
    arguments = place(normal(4, 4), mesh, *of_state), place(TOKENS, mesh, *of_tokens)
    run = lambda h, tokens: decoder(lambda h, t: (h + t[:, None], h), h, tokens)  # noqa: E731
    with contextlib.nullcontext() if layout == "no_mesh_set" else jax.set_mesh(mesh):
        result = jax.eval_shape(run, *arguments)
    assert result.state.sharding.spec[0] == (of_state or of_tokens)[0]


def test_an_eager_call_with_no_mesh_set():
    state = place(normal(4, 4), explicit_mesh(), "data")
    for name in ("greedy", "scheduled_sample", "beam_search"):
        decoder = EVERY_DECODER[name]
        assert_same(decoder(step, state, TOKENS), decoder(step, normal(4, 4), TOKENS))


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Manual])
def test_ctc_and_the_loss(kind):
    def run(logits, lengths):
        return (
            decoding.ctc_greedy(logits, seq_lengths=lengths),
            decoding.ctc_beam_search(logits, beam_size=3, seq_lengths=lengths),
            decoding.sequence_loss(
                logits, logits.argmin(-1), seq_lengths=lengths, average_across_batch=False
            ),
        )

    mesh, arguments = explicit_mesh(), (normal(4, 5, 3), np.int32([5, 2, 0, 4]))
    expected = jax.jit(run)(*arguments)
    if kind == AxisType.Manual:
        run = jax.shard_map(run, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    with jax.set_mesh(mesh):
        assert_same(jax.jit(run)(*place(arguments, mesh, "data")), expected)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Manual])
def test_transducers(kind):
    def run(logits, lengths):
        labels, start = 1 + logits[:, 0, 1:, 1:].argmin(-1), np.zeros((len(logits), 4), np.float32)

        def loss(logits):
            return decoding.transducer_loss(logits, labels, seq_lengths=lengths).sum()

        encoded, options = logits[:, :, 0], {"max_tokens": 6, "seq_lengths": lengths}
        return jax.grad(loss)(logits), decoding.transducer_greedy(
            encoded, step, jnp.add, start, **options
        )

    mesh, arguments = explicit_mesh(), (normal(4, 5, 3, 4), np.int32([5, 2, 1, 4]))
    expected = jax.jit(run)(*arguments)
    if kind == AxisType.Manual:
        run = jax.shard_map(run, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    with jax.set_mesh(mesh):
        assert_same(jax.jit(run)(*place(arguments, mesh, "data")), expected)


def test_attention_under_beam_search_and_its_gradients():
    noisy = attention.Luong(3, 2, alignment=attention.Monotonic(noise=1.0))
    spec = attention.AttentionWrapper(
        [attention.LocationSensitive(3, 2, 5, filters=2, kernel_size=3), noisy], history_length=2
    )

    def run(params, values):
        def model(params):
            memory = attention.prepare(spec, params, values, seq_lengths=[5, 2, 3, 4])
            inner = lambda state, x: (state, x[:, 1:4] + x[:, 4:7])  # noqa: E731
            cell = attention.wrap(spec, params, memory, inner, key=jax.random.key(0))
            state = attention.zero_state(spec, memory, ())
            return lambda state, tokens: cell(state, jax.nn.one_hot(tokens, 4)), state

        def loss(params):
            return decoding.teacher_force(*model(params), TOKENS).outputs.sum()

        options = {"max_steps": 3, "beam_size": 2, "score_fn": decoding.penalized_score(0.5, 0.1)}
        beams = decoding.beam_search(*model(params), TOKENS[:, 0], end_token=0, **options)
        tokens = decoding.gather_tree(*beams.trace[:2], [3, 2, 3, 1], 0)
        return beams, tokens, jax.grad(loss)(params)

    mesh, params = explicit_mesh(), random_params(attention.init, spec)
    expected = jax.jit(run)(params, normal(4, 5, 2))
    with jax.set_mesh(mesh):
        arguments = place(params, mesh), place(normal(4, 5, 2), mesh, "data")
        assert_same(jax.jit(run)(*arguments), expected)
