"""A `CustomSpec` goes wherever a spec goes."""

import functools

import any_cell
import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from rnn_cases import assert_close, stack

import jax_rnn
from jax_rnn import CustomSpec, convert, optim, research

KEY = jax.random.key(0)
X = np.float32(np.random.default_rng(0).standard_normal((4, 6, 3)))


def init_fn(key, input_size, hidden_size, dtype):
    shapes = [(input_size, hidden_size), (hidden_size, hidden_size), (hidden_size, 2)]
    w, u, out = (
        0.5 * jax.random.normal(jax.random.fold_in(key, n), shape, dtype)
        for n, shape in enumerate(shapes)
    )
    return {"w": w, "inner": [u, out]}


def carry_fn(batch_shape, hidden_size, dtype):
    return {
        "h": jnp.full((*batch_shape, hidden_size), 0.5, dtype),
        "mean": jnp.ones(batch_shape, dtype),
    }


def step_fn(params, carry, x, xp=jnp):
    """Its output is two wide whatever `hidden_size` is, and one leaf has no feature axis."""
    u, out = params["inner"]
    h = xp.tanh(x @ params["w"] + carry["h"] @ u) * carry["mean"][..., None]
    return {"h": h, "mean": 0.9 * carry["mean"] + 0.1 * h.mean(-1)}, h @ out


def make(*sizes, **options):
    functions = {"init_fn": init_fn, "step_fn": step_fn, "carry_fn": carry_fn}
    return CustomSpec(*sizes or (3, 5), **functions | options)


@functools.cache
def params_of(spec):
    return any_cell.normal_like(jax.eval_shape(jax_rnn.init, KEY, spec), 1, 0.5)


def by_hand(spec, params, inputs, carry=None, **steps):
    start = jax.device_get(jax_rnn.zero_carry(spec, len(inputs)))
    step = functools.partial(step_fn, xp=np)
    return any_cell.run(spec, step, params, inputs, carry or start, start, **steps)


@pytest.mark.parametrize(
    "spec, options",
    [
        (make(), {}),
        (make(), {"implementation": "xla"}),
        (make(3, 5, 2, bidirectional=True, residual=True), {}),
        (make(3, 40, 2, reverse=True), {"checkpoint_every": 4}),
    ],
    ids=["one", "scan", "bidirectional", "chunks"],
)
def test_values_and_gradients_match_numpy(spec, options):
    steps = any_cell.draw_steps()
    carry = any_cell.normal_like(jax_rnn.zero_carry(spec, 4), 2)
    inputs = np.where(steps["mask"][..., None], X, np.nan)
    any_cell.assert_matches(
        functools.partial(jax_rnn.rnn, spec, **steps, **options),
        functools.partial(by_hand, spec, **steps),
        *(params_of(spec), inputs, carry),
    )


def test_steps_start_from_carry_fn_and_add_up_to_the_sequence():
    spec, resets = make(3, 5, 2), any_cell.draw_steps()["resets"]
    params = params_of(spec)
    advance, carry, outputs = jax.jit(jax_rnn.step), None, []
    for time in range(6):
        carry, y = advance(spec, params, carry, X[:, time], reset=resets[:, time])
        outputs.append(y)
    assert_close((carry, np.stack(outputs, 1)), by_hand(spec, params, X, resets=resets))


@pytest.mark.parametrize("batch_shape", [(), (2, 2)], ids=str)
def test_step_fn_sees_one_batch_axis(batch_shape):
    ranks, rows = set(), int(np.prod(batch_shape))

    def noting(params, carry, x):
        ranks.add((x.ndim, carry["h"].ndim, carry["mean"].ndim))
        return step_fn(params, carry, x)

    spec = make(step_fn=noting)
    inputs = X[:rows].swapaxes(0, 1).reshape(6, *batch_shape, 3)
    (carry,), outputs = jax_rnn.rnn(spec, params_of(make()), inputs, time_major=True)
    assert ranks == {(2, 2, 1)} and carry["mean"].shape == batch_shape
    expected = by_hand(spec, params_of(make()), X[:rows])[1]
    assert_close(outputs.reshape(6, rows, 2).swapaxes(0, 1), expected)


def test_init_folds_in_the_cells_number_and_follows_the_traced_width():
    spec = make(3, 5, 2, bidirectional=True)
    assert spec.output_size == 4
    expected = [
        init_fn(jax.random.fold_in(KEY, n), size, 5, jnp.float32)
        for n, size in enumerate([3, 3, 4, 4])
    ]
    chex.assert_trees_all_equal(jax_rnn.init(KEY, spec), tuple(expected))
    with pytest.raises(ValueError, match=r"bias_init.*CustomSpec"):
        jax_rnn.init(KEY, spec, bias_init=jax.nn.initializers.ones)


def test_the_flat_vector_runs_cell_by_cell_in_leaf_order():
    spec = make(3, 5, 2)
    params = params_of(spec)
    flat = jax_rnn.to_flat(spec, params)
    leaves = [leaf.ravel() for cell in params for leaf in (*cell["inner"], cell["w"])]
    assert flat.tolist() == np.concatenate(leaves).tolist()
    assert jax_rnn.params_size(spec) == flat.size
    chex.assert_trees_all_equal(jax_rnn.from_flat(spec, flat), params)
    assert_close(jax_rnn.rnn(spec, flat, X), by_hand(spec, params, X))

    def updates(transform, tree):
        return jax.jit(lambda tree: transform.update(tree, transform.init(tree), tree)[0])(tree)

    lamb = optax.lamb(0.1)
    assert_close(
        updates(optim.as_tree(lamb, spec), flat), jax_rnn.to_flat(spec, updates(lamb, params))
    )


def test_an_ensemble_under_vmap_and_export():
    spec = make()
    members = [params_of(spec), any_cell.normal_like(params_of(spec), 5, 0.5)]
    run = jax.jit(jax.vmap(lambda params: jax_rnn.rnn(spec, params, X)))
    expected = stack([by_hand(spec, params, X) for params in members])
    assert_close(run(stack(members)), expected)
    stored = jax.export.export(run)(stack(members)).serialize()
    assert_close(jax.export.deserialize(stored).call(stack(members)), expected)


def test_half_types_keep_a_float32_state():
    spec = make()
    params, inputs = jax.tree.map(jnp.bfloat16, (params_of(spec), X))
    (carry,), outputs = jax_rnn.rnn(spec, params, inputs)
    assert (outputs.dtype, carry["h"].dtype) == (jnp.bfloat16, jnp.float32)
    assert_close(carry, by_hand(spec, *jax.tree.map(np.float64, (params, inputs)))[0])


def test_every_steps_carry_is_returned():
    spec = make()
    _, _, (carries,) = research.rnn(spec, params_of(spec), X, return_carries=True)
    after_three = jax.tree.map(lambda leaf: leaf[:, 2], carries)
    assert_close(after_three, by_hand(spec, params_of(spec), X[:, :3])[0])


def noisy_counter(**options):
    """It outputs `scale` times its count of steps, and a draw from its key."""

    def start(batch_shape, hidden_size, dtype):
        return jnp.zeros(batch_shape, jnp.int32), jax.random.split(KEY, batch_shape)

    def step(params, carry, x):
        count, keys = carry[0] + params["stride"], jax.vmap(jax.random.split)(carry[1])
        noise = jax.vmap(jax.random.normal)(keys[:, 1])
        return (count, keys[:, 0]), jnp.stack([params["scale"] * count, noise], -1)

    def draw(key, input_size, hidden_size, dtype):
        return {"stride": jnp.int32(2), "scale": jnp.ones((), dtype)}

    return CustomSpec(3, 1, init_fn=draw, step_fn=step, carry_fn=start, **options)


@pytest.mark.parametrize("checkpoint_every", [None, 2])
def test_integers_are_reset_and_keys_go_on(checkpoint_every):
    spec, resets = noisy_counter(), np.bool_([[0, 0, 1, 0, 0]] * 2)
    (params,) = jax_rnn.init(KEY, spec)

    def loss(scale):
        options = {"resets": resets, "seq_lengths": [5, 4], "checkpoint_every": checkpoint_every}
        carry, outputs = jax_rnn.rnn(spec, (params | {"scale": scale},), X[:2, :5], **options)
        return outputs[..., 0].sum(), (carry, outputs)

    gradient, (((count, _),), outputs) = jax.jit(jax.grad(loss, has_aux=True))(1.0)
    assert outputs[..., 0].tolist() == [[2, 4, 2, 4, 6], [2, 4, 2, 4, 0]]
    assert count.dtype == jnp.int32 and count.tolist() == [6, 4] and gradient == 30
    assert len(np.unique(outputs[..., 1])) == 10
    with pytest.raises(TypeError, match=r"params\[0\]\['stride'\].*int32"):
        jax_rnn.to_flat(spec, (params,))


def test_a_cell_needs_no_parameters_and_no_carry():
    spec = make(init_fn=lambda *_: (), step_fn=lambda _, c, x: (c, 2 * x), carry_fn=lambda *_: ())
    steps = any_cell.draw_steps(names=["mask", "resets"])
    carry, outputs = jax_rnn.rnn(spec, jax_rnn.init(KEY, spec), X, **steps)
    assert carry == ((),) and jax_rnn.params_size(spec) == 0
    assert_close(outputs, 2 * X * steps["mask"][..., None])


def test_specs_compare_their_functions_by_identity():
    assert make() == make() and hash(make()) == hash(make())
    assert make(step_fn=functools.partial(step_fn)) != make(step_fn=functools.partial(step_fn))


@pytest.mark.parametrize(
    "functions, error, message",
    [
        ({"step_fn": lambda p, c, x: c}, TypeError, r"step_fn.*\(carry, y\)"),
        ({"step_fn": lambda p, c, x: (x, c)}, TypeError, r"step_fn.*structure.*order"),
        ({"step_fn": lambda p, c, x: (c | {"h": x}, x)}, ValueError, r"step_fn.*carry\['h'\]"),
        ({"step_fn": lambda p, c, x: (c, x.sum(0))}, ValueError, r"step_fn.*`y`.*rows"),
        ({"step_fn": lambda p, c, x: (c, x.sum())}, ValueError, r"step_fn.*`y`.*rows"),
        ({"step_fn": lambda p, c, x: (c, (x, x))}, ValueError, r"step_fn.*tuple.*unroll"),
        ({"step_fn": lambda p, c, x: (c, x > 0)}, ValueError, r"step_fn.*float.*bool"),
        ({"carry_fn": lambda *_: {"h": jnp.zeros(5)}}, ValueError, r"carry_fn.*\['h'\].*batch"),
        ({"init_fn": lambda *_: {"w": "ones"}}, TypeError, r"init_fn.*\['w'\]"),
        ({"step_fn": None}, TypeError, "step_fn"),
    ],
)
def test_a_broken_protocol_is_named(functions, error, message):
    with pytest.raises(error, match=message):
        spec = make(**functions)
        jax.eval_shape(lambda: jax_rnn.rnn(spec, jax_rnn.init(KEY, spec), X))


def test_wrong_parameters_and_carries_name_the_leaf():
    spec = make()
    with pytest.raises(ValueError, match=r"params\[0\]\['w'\].*\(4, 5\).*\(3, 5\)"):
        jax_rnn.rnn(spec, params_of(make(4, 5)), X)
    with pytest.raises(TypeError, match=r"params\[0\].*structure"):
        jax_rnn.rnn(spec, ({"w": X},), X)
    with pytest.raises(ValueError, match=r"carry\[0\]\['h'\].*zero_carry"):
        jax_rnn.rnn(spec, params_of(spec), X, jax_rnn.zero_carry(spec, 2))


@pytest.mark.parametrize("export", [convert.to_torch, convert.to_flax, jax_rnn.to_canonical])
def test_exporters_refuse_it_by_name(export):
    with pytest.raises((TypeError, ValueError), match="CustomSpec"):
        export(make(), params_of(make()))
