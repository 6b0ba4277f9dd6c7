"""Beam search against exhaustive search, a plain Python search and cases worked out by hand."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import attending_cell, decoder, normal
from decoding_cases import END, prefix_number, scripted_decoder, table_decoder, table_model
from rnn_cases import assert_close

from jax_rnn import attention, decoding


def search(model, **options):
    run = functools.partial(decoding.beam_search, model[0], **{"end_token": END, **options})
    return jax.device_get(jax.jit(run)(*model[1:]))


def hypotheses(result, row=0):
    rows = zip(result.tokens[row].tolist(), result.lengths[row], strict=True)
    return [tuple(tokens[:length]) for tokens, length in rows]


def spelled(result):
    return ["".join("Eab"[token] for token in tokens) for tokens in hypotheses(result)]


def log_prob(table, tokens):
    return sum(table[prefix_number(tokens[:t], table.shape[1]), v] for t, v in enumerate(tokens))


def ranked(table, candidates, alpha):
    return sorted(candidates, key=lambda t: -log_prob(table, t) / ((5 + len(t)) / 6) ** alpha)


def assert_holds(result, row, table, expected, alpha):
    assert hypotheses(result, row) == expected
    log_probs = np.array([log_prob(table, tokens) for tokens in expected])
    assert_close(result.log_probs[row], log_probs)
    assert_close(result.scores[row], log_probs / ((5 + result.lengths[row]) / 6) ** alpha)
    assert result.finished[row].tolist() == [tokens[-1] == END for tokens in expected]
    prefixes = [prefix_number(tokens[:-1], table.shape[1]) for tokens in expected]
    assert result.state["prefix"][row].tolist() == prefixes
    assert (result.state["row"][row] == row).all()


@pytest.mark.parametrize("vocabulary, steps, alpha", [(2, 6, 0.0), (3, 4, 1.0), (4, 3, 0.6)])
def test_a_wide_beam_is_exhaustive_search(vocabulary, steps, alpha):
    table = table_model(0, 3, vocabulary, steps)
    everything = [
        tokens
        for length in range(1, steps + 1)
        for tokens in itertools.product(range(vocabulary), repeat=length)
        if END not in tokens[:-1] and (tokens[-1] == END or length == steps)
    ]
    options = {"max_steps": steps, "beam_size": len(everything), "length_penalty": alpha}
    result = search(table_decoder(table), **options)
    for row in range(3):
        assert_holds(result, row, table[row], ranked(table[row], everything, alpha), alpha)


def python_search(table, steps, beams, alpha):
    """The last beam, and every finished hypothesis that was ever in the beam."""
    beam, finished = [()], set()
    for _ in range(steps):
        live = [tokens for tokens in beam if END not in tokens]
        longer = [(*tokens, v) for tokens in live for v in range(table.shape[1])]
        beam = ranked(table, [t for t in beam if END in t] + longer, alpha)[:beams]
        finished |= {tokens for tokens in beam if END in tokens}
    return beam, finished


@pytest.mark.parametrize("keep_finished", [True, False])
@pytest.mark.parametrize("beams, alpha", [(2, 0.0), (3, 1.0)])
def test_a_narrow_beam_equals_a_plain_search(beams, alpha, keep_finished):
    table, rescued = table_model(1, 200, 4, 6, spread=0.7), 0
    options = {"beam_size": beams, "length_penalty": alpha, "keep_finished": keep_finished}
    result = search(table_decoder(table), max_steps=6, **options)
    for row, own in enumerate(table):
        beam, finished = python_search(own, 6, beams, alpha)
        best = ranked(own, finished | set(beam), alpha)[:beams]
        rescued += best != beam
        assert_holds(result, row, own, best if keep_finished else beam, alpha)
    assert rescued > 3


def test_a_length_penalty_does_not_rescore_what_has_ended():
    model = scripted_decoder([0.55, 0.45], [0, 1], [0, 1], [1, 0])
    plain, penalized = (search(model, max_steps=4, beam_size=2, length_penalty=a) for a in (0, 1))
    assert (spelled(plain), spelled(penalized)) == (["E", "aaaE"], ["aaaE", "E"])
    assert plain.scores[0, 0] == pytest.approx(-0.5978, abs=1e-4)
    assert penalized.scores[0] == pytest.approx([-0.5323, -0.5978], abs=1e-4)


def test_a_beam_wider_than_the_hypotheses_holds_no_duplicates():
    result = search(scripted_decoder([0.6, 0.4]), max_steps=3, beam_size=5)
    assert spelled(result) == ["E", "aE", "aaE", "aaa", ""]
    assert np.exp(result.scores[0]) == pytest.approx([0.6, 0.24, 0.096, 0.064, 0])
    assert result.scores[0, 4] == result.log_probs[0, 4] == -np.inf
    assert result.finished[0].tolist() == [True, True, True, False, False]
    assert (result.tokens[0, 4] == END).all()


def test_the_state_follows_its_hypothesis():
    def step(state, tokens):
        time, first = state[0], jnp.where(state[0] == 1, tokens, state[1])
        second = jnp.array([[0, 0, 0], [0, 0.55, 0.45], [0, 0.9, 0.1]])[tokens]
        steps = jnp.array([0, 0.6, 0.4]), second, jax.nn.one_hot(3 - first, 3)
        return (time + 1, first), jnp.log(jnp.select([time[:, None] == t for t in range(3)], steps))

    zeros = np.zeros(1, np.int32)
    result = search((step, (zeros, zeros), zeros), max_steps=3, beam_size=2)
    assert spelled(result) == ["baa", "aab"]
    assert np.exp(result.scores[0]) == pytest.approx([0.36, 0.33])


def test_the_search_stops_early_and_keeps_its_trace():
    result = search(scripted_decoder([0, 0.7, 0.3], [1, 0, 0]), max_steps=10**4, beam_size=3)
    assert result.trace.num_steps == 2
    assert result.trace.ids[:2, 0, :2].tolist() == [[1, 2], [END, END]]
    assert result.trace.parents[:3, 0, :2].tolist() == [[0, 0], [0, 1], [0, 1]]
    assert np.exp(result.trace.scores[1:3, 0]).ravel() == pytest.approx([0.7, 0.3, 0, 0, 0, 0])


def test_a_score_function_sees_the_state_and_can_forbid_early_ends():
    def at_least_three(candidates, time):
        assert time.shape == (1, 2) and candidates.lengths.shape == (1, 2, 2)
        return jnp.where(
            candidates.finished & (time[..., None] < 3), -jnp.inf, candidates.log_probs
        )

    result = search(scripted_decoder([0.6, 0.4]), max_steps=9, beam_size=2, score_fn=at_least_three)
    assert spelled(result) == ["aaE", "aaaE"]


def test_a_dead_end_is_dropped_and_nan_is_shown():
    result = search(scripted_decoder([0.2, 0.8], [0, 0]), max_steps=3, beam_size=2)
    assert spelled(result) == ["E", ""]
    result = search(scripted_decoder([0.2, 0.8], [np.nan, 1]), max_steps=3, beam_size=2)
    assert np.isnan(result.scores[0, 0])


def attending_model(values):
    wrapper = attention.AttentionWrapper(attention.Bahdanau(3, 11, 13), history_length=6)
    cell, state = attending_cell(*decoder(wrapper, 2, 3), values, np.array([7, 4]))

    def step(state, tokens):
        state, y = cell(state, 3 * jnp.asarray(normal(5, 2))[tokens])
        return state, 3 * state.cell_state[0].h @ normal(3, 5) + y @ normal(11, 5) / 9

    return step, state, jnp.array([1, 2])


def test_alignments_follow_their_hypothesis_and_set_its_coverage_penalty():
    @jax.jit
    def run(values):
        step, state, start = attending_model(values)
        options = {"max_steps": 6, "beam_size": 4, "score_fn": decoding.penalized_score(2.0, 0.05)}
        result = decoding.beam_search(step, state, start, end_token=END, **options)
        fed = jnp.insert(result.tokens.reshape(8, 6)[:, :-1], 0, start.repeat(4), 1)
        state = jax.tree.map(lambda leaf: leaf.repeat(4, 0), state)
        return result, decoding.teacher_force(step, state, fed, seq_lengths=result.lengths.ravel())

    result, replay = jax.device_get(run(normal(2, 7, 11)))
    assert len(set(result.lengths[result.finished])) > 1
    assert_close(jax.tree.map(lambda a: a.reshape(8, *a.shape[2:]), result.state), replay.state)
    covered = replay.state.alignment_history.sum(1).reshape(2, 4, 7)
    covered[1, :, 4:] = 1
    penalty = 0.05 * np.log(np.minimum(covered, 1)).sum(-1) * result.finished
    assert_close(result.scores, result.log_probs / ((5 + result.lengths) / 6) ** 2 + penalty)


@pytest.mark.parametrize(
    "decode", [decoding.greedy, functools.partial(decoding.beam_search, beam_size=2)]
)
def test_an_attending_search_under_shard_map(decode):
    def run(values):
        def stateless(state, tokens):
            return state, values[0, tokens]

        models = attending_model(values), (stateless, (), jnp.array([1, 2]))
        return [decode(*model, end_token=END, max_steps=6).tokens for model in models]

    mesh, rows = jax.sharding.Mesh(jax.devices()[:1], "rows"), jax.sharding.PartitionSpec("rows")
    mapped = jax.shard_map(run, mesh=mesh, in_specs=rows, out_specs=rows)
    assert_close(*jax.jit(lambda values: (mapped(values), run(values)))(normal(2, 7, 11)))


def moved_in_the_loop(function, *arguments):
    """The shapes that are gathered or selected at each step."""

    def shapes(jaxpr, inside):
        for equation in jaxpr.eqns:
            if inside and equation.primitive.name in ("gather", "select_n"):
                yield equation.outvars[0].aval.shape
            for inner in (value for value in equation.params.values() if hasattr(value, "eqns")):
                yield from shapes(inner, inside or equation.primitive.name == "while")

    return set(shapes(jax.make_jaxpr(function)(*arguments).jaxpr, False))


def test_the_memory_is_not_regathered_whether_closed_over_or_in_the_state():
    def run(values, carried):
        step, state, start = attending_model(values)

        def passing_step(state, tokens):
            inner, logits = step(state[0], tokens)
            return (inner, state[1]), logits + state[1].sum()

        options = {"end_token": END, "max_steps": 6, "beam_size": 4}
        return decoding.beam_search(passing_step, (state, carried), start, **options)

    moved = moved_in_the_loop(run, normal(2, 7, 11), normal(2, 17))
    assert (8, 6, 7) in moved  # The alignment history does move.
    assert not [shape for shape in moved if shape[-2:] in ((7, 11), (7, 13)) or 17 in shape]


def test_vmap_export_and_traced_settings():
    table = table_model(2, 3, 3, 4)
    step, state, start = table_decoder(table)
    expected = search((step, state, start), max_steps=4, beam_size=2, length_penalty=0.5)

    @jax.jit
    def run(state, start, end, alpha):
        options = {"end_token": end, "max_steps": 4, "beam_size": 2, "length_penalty": alpha}
        return decoding.beam_search(step, state, start, **options)[:6]

    arguments = state, start, np.int32(END), np.float32(0.5)
    symbolic = jax.export.symbolic_args_specs(arguments, ("b", "b", "", ""))
    assert_close(jax.export.export(run)(*symbolic).call(*arguments), expected[:6])
    rows = jax.tree.map(lambda leaf: leaf[:, None], (state, start))
    mapped = jax.vmap(run, (0, 0, None, None))(*rows, *arguments[2:])
    assert_close(jax.tree.map(lambda leaf: np.asarray(leaf)[:, 0], mapped), expected[:6])


@pytest.mark.parametrize(
    "options, message",
    [
        ({"beam_size": 0}, "`beam_size` must be at least 1"),
        ({"length_penalty": np.nan}, "`length_penalty` must be finite"),
        ({"length_penalty": 1.0, "score_fn": decoding.penalized_score()}, "both given"),
        ({"score_fn": lambda c, _: c.log_probs[..., 0]}, r"`score_fn`.*\(1, 2, 2\).*\(1, 2\)"),
        ({"score_fn": decoding.penalized_score(0, 0.2)}, "found none.*`coverage_fn`"),
    ],
)
def test_wrong_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        search(scripted_decoder([0.6, 0.4]), **{"max_steps": 3, "beam_size": 2, **options})


def test_gather_tree_names_wrong_parents():
    ids = np.ones((2, 1, 2), np.int32)
    with pytest.raises(ValueError, match=r"`parent_ids` must lie in 0\.\.1, but holds \[2"):
        decoding.gather_tree(ids, 2 * ids, [2], END)
    with pytest.raises(ValueError, match=r"`parent_ids` has shape \(1, 1, 2\)"):
        decoding.gather_tree(ids, ids[:1], [2], END)
