"""`optim.as_tree`: a transform on a flat vector must do what it does on the tree."""

import functools
import importlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import rnn_cases

import jax_rnn
from jax_rnn import GRUSpec, LSTMSpec
from jax_rnn.optim import as_tree

SPEC = GRUSpec(5, 4)
to_flat = jax.jit(jax_rnn.to_flat)


def matrices(params):
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)


SHAPE_SENSITIVE = {
    "lamb": optax.lamb(0.1),
    "adafactor": optax.adafactor(0.1, min_dim_size_to_factor=2),
    "muon": optax.contrib.muon(0.1),
    "masked_decay": optax.adamw(0.1, weight_decay=0.5, mask=matrices),
}


@functools.partial(jax.jit, static_argnums=0)
def descend(transform, params, targets):
    """Three steps on a loss that treats every element alike, whatever the tree."""

    def step(state, _):
        params, opt_state = state
        grads = jax.tree.map(lambda p, t: (p - t) ** 3, params, targets)
        updates, opt_state = transform.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), None

    return jax.lax.scan(step, (params, transform.init(params)), length=3)[0][0]


def two_draws(spec):
    return [rnn_cases.draw(spec, seed=seed).params for seed in (0, 1)]


@pytest.mark.parametrize("name", SHAPE_SENSITIVE)
def test_equals_the_tree_inside_a_model_of_unstated_input_size(name):
    transform, head = SHAPE_SENSITIVE[name], np.arange(6, dtype=np.float32).reshape(2, 3)
    trees = [{"head": k * head, "rnn": {"flat": p}} for k, p in enumerate(two_draws(SPEC), 1)]

    def flatten(model):
        return {**model, "rnn": {"flat": to_flat(SPEC, model["rnn"]["flat"])}}

    want, flats = flatten(descend(transform, *trees)), list(map(flatten, trees))
    wrapped = as_tree(transform, functools.partial(GRUSpec, hidden_size=4))
    rnn_cases.assert_close(descend(wrapped, *flats), want)
    unwrapped = descend(transform, *flats)
    assert abs(np.subtract(unwrapped["rnn"]["flat"], want["rnn"]["flat"])).max() > 1e-3


def test_several_vectors_are_found_by_path():
    other = LSTMSpec(3, 4, 2, bidirectional=True, proj_size=2, peephole=True, bias=False)
    trees = [
        {"encoder": [a], "decoder": {"rnn": b}}
        for a, b in zip(two_draws(other), two_draws(SPEC), strict=True)
    ]

    def flatten(model):
        return {
            "encoder": [to_flat(other, model["encoder"][0])],
            "decoder": {"rnn": to_flat(SPEC, model["decoder"]["rnn"])},
        }

    transform = optax.fromage(0.1)
    layers = {"encoder/0": lambda n: LSTMSpec(**{**vars(other), "input_size": n}), "rnn": SPEC}
    got = descend(as_tree(transform, layers), *map(flatten, trees))
    rnn_cases.assert_close(got, flatten(descend(transform, *trees)))


def test_a_bare_vector_needs_no_params_in_update():
    grads = rnn_cases.draw(SPEC).params
    transform = optax.clip_by_block_rms(0.01)
    wrapped, flat = as_tree(transform, SPEC), to_flat(SPEC, grads)
    got, _ = jax.jit(wrapped.update)(flat, wrapped.init(flat))
    want, _ = jax.jit(transform.update)(grads, transform.init(grads))
    rnn_cases.assert_close(got, to_flat(SPEC, want))


def test_a_line_search_gets_its_extra_arguments():
    transform = optax.chain(optax.sgd(4.0), optax.scale_by_backtracking_linesearch(20))

    def loss(flat, *, scale):
        return scale * jnp.sum(flat**2)

    @functools.partial(jax.jit, static_argnums=0)
    def search(transform, flat):
        value, grad = jax.value_and_grad(loss)(flat, scale=1.0)
        extra = {"value": value, "grad": grad, "value_fn": loss, "scale": 1.0}
        return flat + transform.update(grad, transform.init(flat), flat, **extra)[0]

    flat = to_flat(SPEC, rnn_cases.draw(SPEC).params)
    got = search(as_tree(transform, SPEC), flat)
    rnn_cases.assert_close(got, search(transform, flat))
    assert np.linalg.norm(got) < np.linalg.norm(flat)


VECTOR = np.zeros(jax_rnn.params_size(SPEC), np.float32)
OPEN = functools.partial(GRUSpec, hidden_size=4)


@pytest.mark.parametrize(
    "layers, params, message",
    [
        (SPEC, VECTOR[1:], "length 131.*length 132"),
        (OPEN, VECTOR[1:], "length 131, which fits no input size"),
        (OPEN, VECTOR[:72], "length 72, which fits no input size"),
        (OPEN, {"w": VECTOR.reshape(2, -1)}, r"'w'.* has shape \(2, 66\)"),
        (SPEC, {"a": VECTOR, "b": VECTOR}, r"matches 0 leaves.*\['a', 'b'\]"),
        (SPEC, {"a": {"flat": VECTOR}, "b": {"flat": VECTOR}}, "matches 2 leaves"),
        ({"enc": SPEC}, {"encoder": VECTOR}, "'enc'.*matches 0 leaves"),
        ({"a": SPEC, "a/b": SPEC}, {"a": {"b": VECTOR}}, "two paths"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused(layers, params, message):
    with pytest.raises(ValueError, match=message):
        as_tree(optax.sgd(0.1), layers).init(params)


def test_wrong_arguments_are_refused():
    with pytest.raises(TypeError, match="`transform`"):
        as_tree(optax.adam, SPEC)
    for layers in (None, {"rnn": 4}, {}):
        with pytest.raises(TypeError, match="`layers`"):
            as_tree(optax.sgd(0.1), layers)


@pytest.mark.parametrize("module, extra", [("optim", "optax"), ("nnx", "flax"), ("linen", "flax")])
def test_a_missing_package_names_its_extra(monkeypatch, module, extra):
    monkeypatch.setitem(sys.modules, extra, None)
    monkeypatch.delitem(sys.modules, f"jax_rnn.{module}", raising=False)
    with pytest.raises(ModuleNotFoundError, match=rf"jax_rnn\[{extra}\]"):
        importlib.import_module(f"jax_rnn.{module}")


def cubic_gradient(params):
    return jax.tree.map(lambda leaf: (leaf - 0.3) ** 3, params)


def test_multi_steps_and_a_custom_spec():
    def init_fn(key, input_size, hidden_size, dtype):
        return {"w": jax.random.normal(key, (input_size, hidden_size)), "b": jnp.ones(hidden_size)}

    spec = jax_rnn.CustomSpec(2, 3, 2, init_fn=init_fn, step_fn=lambda p, h, x: (h, x @ p["w"]))
    trees = [jax_rnn.init(jax.random.key(seed), spec) for seed in (0, 1)]
    transform = optax.MultiSteps(optax.lamb(0.1), 2)
    got = descend(as_tree(transform, spec), *(to_flat(spec, tree) for tree in trees))
    rnn_cases.assert_close(got, to_flat(spec, descend(transform, *trees)))
    assert not np.allclose(got, to_flat(spec, trees[0]))


def three_steps(advance, params, state):
    run = jax.jit(lambda start: jax.lax.fori_loop(0, 3, lambda _, now: advance(*now), start))
    return run((params, state))


def test_lookahead():
    def train(transform, params):
        def advance(both, state):
            updates, state = transform.update(cubic_gradient(both.fast), state, both)
            return optax.apply_updates(both, updates), state

        both = optax.LookaheadParams.init_synced(params)
        return three_steps(advance, both, transform.init(both))[0]

    transform, tree = optax.lookahead(optax.lamb(0.1), 2, 0.5), rnn_cases.draw(SPEC).params
    got = train(as_tree(transform, SPEC), to_flat(SPEC, tree))
    rnn_cases.assert_close(list(got), [to_flat(SPEC, each) for each in train(transform, tree)])


def test_the_usual_lbfgs_loop():
    def loss(params):
        return sum(jnp.sum((leaf - 0.3) ** 4) for leaf in jax.tree.leaves(params))

    def train(transform, params):
        def advance(params, state):
            value, grad = optax.value_and_grad_from_state(loss)(params, state=state)
            extra = {"value": value, "grad": grad, "value_fn": loss}
            updates, state = transform.update(grad, state, params, **extra)
            return optax.apply_updates(params, updates), state

        return three_steps(advance, params, transform.init(params))[0]

    spec = jax_rnn.ElmanSpec(2, 3, bias=False)
    tree = rnn_cases.draw(spec).params
    got = train(as_tree(optax.lbfgs(), spec), to_flat(spec, tree))
    rnn_cases.assert_close(got, to_flat(spec, train(optax.lbfgs(), tree)))


def test_schedule_free_goes_around_as_tree():
    def train(base, params):
        transform = optax.contrib.schedule_free(base, 0.1)

        def advance(params, state):
            updates, state = transform.update(cubic_gradient(params), state, params)
            return optax.apply_updates(params, updates), state

        params, state = three_steps(advance, params, transform.init(params))
        return optax.contrib.schedule_free_eval_params(state, params)

    base, tree = optax.lamb(0.1, b1=0.0), rnn_cases.draw(SPEC).params
    got = train(as_tree(base, SPEC), to_flat(SPEC, tree))
    rnn_cases.assert_close(got, to_flat(SPEC, train(base, tree)))
