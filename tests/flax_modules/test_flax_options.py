"""`Stack`, and the stacks' research options, learned carry and partitioning metadata."""

import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import rnn_cases
from flax import linen as nn
from flax import nnx
from rnn_cases import assert_close

import jax_rnn
import jax_rnn.linen
import jax_rnn.nnx
from jax_rnn import GRUSpec, LSTMSpec, convert, research
from jax_rnn.optim import as_tree

both = pytest.mark.parametrize("framework", ["linen", "nnx"])
KEY, X = jax.random.key(0), np.random.default_rng(0).standard_normal((2, 4, 3), np.float32)
RESETS = np.array([[0, 0, 1, 0], [0, 1, 0, 0]], bool)
PLAIN = dict.fromkeys(("kernel_init", "recurrent_kernel_init"), nn.initializers.ones)


def bound(framework, name, spec, params, **options):
    if framework == "nnx":
        return getattr(jax_rnn.nnx, name).from_params(spec, params, rngs=nnx.Rngs(0), **options)
    module, variables = getattr(jax_rnn.linen, name).from_params(spec, params, **options)
    return module.bind(variables, rngs={"dropout": KEY})


def exported(module, method):
    return getattr(module, method)(*[module.variables] if isinstance(module, nn.Module) else [])


def stored(module):
    if isinstance(module, nn.Module):
        return module.variables["params"]
    return nnx.to_pure_dict(nnx.state(module))


def varied(tree):
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda a: rng.normal(1, 0.3, a.shape).astype(np.float32), tree)


def init_fn(key, input_size, hidden_size, dtype):
    kernel = jax.random.normal(key, (input_size, hidden_size), dtype)
    return {"layer": (kernel, jnp.ones(hidden_size, dtype)), "7": jnp.full((), 0.5, dtype)}


def step_fn(params, carry, x):
    h = jnp.tanh(x @ params["layer"][0] + params["layer"][1] * carry["h"] * params["7"])
    return {"h": h, "count": carry["count"] + 1}, h


def carry_fn(batch_shape, hidden_size, dtype):
    return {"h": jnp.ones((*batch_shape, hidden_size), dtype), "count": jnp.zeros(batch_shape, int)}


def custom(**options):
    return jax_rnn.CustomSpec(3, 2, init_fn=init_fn, step_fn=step_fn, carry_fn=carry_fn, **options)


@both
def test_a_stack_of_any_spec_equals_rnn(framework):
    spec = custom(num_layers=2, reverse=True, residual=True)

    @jax.jit
    def run():
        params = jax_rnn.init(KEY, spec)
        module = bound(framework, "Stack", spec, params, return_carry=True)
        got = module(X, resets=RESETS), exported(module, "to_params")[1]
        return got, (jax_rnn.rnn(spec, params, X, resets=RESETS), params), stored(module)

    got, want, tree = run()
    chex.assert_trees_all_close(got, want, atol=1e-6)
    shapes = {"item_7": (), "layer": {"item_0": (3, 2), "item_1": (2,)}}
    assert (list(tree), jax.tree.map(np.shape, tree["cell_0"])) == (["cell_0", "cell_1"], shapes)


def test_a_stack_draws_what_the_module_of_its_cell_draws():
    quick = {"recurrent_kernel_init": nn.initializers.normal()}

    @jax.jit
    def run():
        stack = jax_rnn.linen.Stack(GRUSpec(3, 2, 2), **quick)
        gru = jax_rnn.linen.GRU(2, 2, **quick)
        return [module.to_params(module.init(KEY, X))[1] for module in (stack, gru)]

    chex.assert_trees_all_equal(*run())
    with pytest.raises(ValueError, match="3 features, but the spec has input_size=4"):
        jax.eval_shape(jax_rnn.linen.Stack(GRUSpec(4, 2)).init, KEY, X)


@both
def test_research_options_and_their_round_trip(framework):
    spec = LSTMSpec(3, 3, residual=True)
    params, norms = rnn_cases.draw(spec).params, varied(research.init_layer_norm(spec))
    options = {"layer_norm": norms, "zoneout": (0.1, 0.3)}
    noise = {"input_dropout": 0.2, "recurrent_dropout": 0.4}
    module = bound(framework, "LSTM", spec, params, **options, **noise)
    chex.assert_trees_all_equal(exported(module, "to_research")[2], options | noise)
    with pytest.raises(ValueError, match=r"`layer_norm` and `zoneout`.*to_research"):
        exported(module, "to_params")
    for source in (module, stored(module) if framework == "linen" else nnx.state(module)):
        with pytest.raises(ValueError, match="layer-normalized"):
            convert.from_flax(source)
    with pytest.raises(ValueError, match="`input_dropout` holds one mask"):
        module.step(None, X[:, 0], deterministic=False)

    @jax.jit
    def run():
        module, twin = (bound(framework, "LSTM", spec, params, **options, **noise) for _ in "ab")
        key = twin.make_rng("dropout") if framework == "linen" else twin.rngs()
        want = research.rnn(spec, params, X, **options, **noise, dropout_key=key)[1]
        got = module(X, deterministic=False), module.step(None, X[:, 0], deterministic=True)[1]
        return got, (want, research.step(spec, params, None, X[:, 0], **options)[1])

    assert_close(*run())


@both
@pytest.mark.parametrize("name, flat", [("GRU", False), ("GRU", True), ("Stack", False)])
def test_what_a_spec_and_its_parameters_cannot_hold_is_refused(framework, name, flat):
    spec = GRUSpec(3, 2)
    params, start = rnn_cases.draw(spec).params, varied(jax_rnn.zero_carry(spec))
    zoned = bound(framework, name, spec, params, flat=flat, zoneout=0.1)
    learned = bound(framework, name, spec, params, flat=flat, reset_carry=start)
    for module, option in ((zoned, "zoneout"), (learned, "learn_initial_carry")):
        with pytest.raises(ValueError, match=f"`{option}`.*to_research"):
            exported(module, "to_params")
    for source in (zoned, learned, stored(learned), {"rnn": stored(learned)}):
        with pytest.raises(ValueError, match="to_research"):
            convert.from_flax(source)


@both
def test_options_that_change_no_evaluation_do_not_hinder_an_export(framework):
    case = rnn_cases.draw(LSTMSpec(3, 2))
    module = bound(framework, "LSTM", case.spec, case.params, zoneout=(0, 0), input_dropout=0.5)
    chex.assert_trees_all_equal(exported(module, "to_params")[1], case.params)


@both
def test_options_store_nothing_when_off_and_integers_are_promoted(framework):
    case, counts = rnn_cases.draw(GRUSpec(3, 2)), np.arange(24).reshape(2, 4, 3) % 3
    module = bound(framework, "GRU", case.spec, case.params)
    assert list(stored(module)) == ["cells"]
    for features in (counts, counts > 0):
        assert_close(module(features), module(features.astype(np.float32)))


def test_cells_promote_integers_inside_the_rnn_of_flax():
    layer, counts = nn.RNN(jax_rnn.linen.GRUCell(2, **PLAIN)), np.arange(6).reshape(1, 2, 3)
    run = jax.jit(lambda x: layer.init_with_output(KEY, x))
    assert_close(run(counts), run(counts.astype(np.float32)))


@both
def test_a_learned_carry_is_the_start_and_what_a_reset_restores(framework):
    spec = LSTMSpec(3, 2)
    params, other = rnn_cases.draw(spec).params, rnn_cases.draw(spec, 2).carry

    def ours(start):
        module = bound(framework, "LSTM", spec, params, reset_carry=start)
        first = module.initialize_carry(*[None] * (framework == "linen"), (2, 3))
        outputs = module(X, resets=RESETS), module(X, resets=RESETS, reset_carry=other)
        return sum(map(jnp.sum, outputs)), (outputs, first)

    def by_hand(start):
        rows = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), start)
        outputs = tuple(
            jax_rnn.rnn(spec, params, X, rows, resets=RESETS, reset_carry=fresh)[1]
            for fresh in (start, other)
        )
        return sum(map(jnp.sum, outputs)), (outputs, rows)

    start = varied(jax_rnn.zero_carry(spec))
    assert_close(*jax.jit(lambda: [jax.grad(f, has_aux=True)(start) for f in (ours, by_hand)])())


def test_a_learned_carry_starts_as_that_of_the_spec():
    module = jax_rnn.linen.Stack(custom(), learn_initial_carry=True)
    variables = jax.jit(module.init)(KEY, X)
    twin = jax_rnn.nnx.Stack(custom(), learn_initial_carry=True, rngs=nnx.Rngs(0))
    for tree in (variables["params"], stored(twin)):
        assert jax.tree.map(np.ndarray.tolist, jax.device_get(tree["initial_carry"])) == {
            "cell_0": {"h": [1, 1]}
        }
    with pytest.raises(ValueError, match="unbound"):
        module.initialize_carry(None, (2, 3))
    with pytest.raises(ValueError, match="stores 'initial_carry'"):
        module.apply({"params": {"cell_0": variables["params"]["cell_0"]}}, X)


def test_linen_partitioning_names_follow_the_stored_axes():
    boxed = nn.with_partitioning(nn.initializers.ones, ("in", "out"))
    options = {"kernel_init": boxed, "bias_init": nn.with_partitioning(nn.zeros, ("out",))}
    module = jax_rnn.linen.GRU(2, **options)
    variables = jax.eval_shape(module.init, KEY, X)
    want = {"w_ih": jax.P("out", "in"), "w_hh": jax.P(), "b_ih": jax.P("out"), "b_hh": jax.P("out")}
    assert nn.get_partition_spec(variables)["params"]["cells"]["0"] == want
    assert jax.eval_shape(module.apply, variables, X).shape == (2, 4, 2)
    stack = jax_rnn.linen.Stack(custom(), partitioning={"layer/item_0": (None, "out")})
    specs = nn.get_partition_spec(jax.eval_shape(stack.init, KEY, X))
    assert specs["params"]["cell_0"]["layer"]["item_0"] == jax.P(None, "out")
    with pytest.raises(ValueError, match="flat=True"):
        jax.eval_shape(jax_rnn.linen.GRU(2, flat=True, **options).init, KEY, X)
    with pytest.raises(ValueError, match=r"gives 'w'.*layer/item_0"):
        jax.eval_shape(jax_rnn.linen.Stack(custom(), partitioning={"w": ("a",)}).init, KEY, X)


def test_nnx_partitioning_names_follow_the_stored_axes():
    mesh = jax.make_mesh((1, 1), ("in", "out"), (jax.sharding.AxisType.Auto,) * 2)
    with jax.set_mesh(mesh):
        module = jax_rnn.nnx.GRU(
            3,
            2,
            kernel_init=nnx.with_partitioning(nn.initializers.ones, ("in", "out")),
            recurrent_kernel_init=nn.initializers.ones,
            bias_metadata={"note": "kept"},
            rngs=nnx.Rngs(0),
        )
        stack = jax_rnn.nnx.Stack(
            custom(), partitioning={"layer/item_1": ("out",)}, rngs=nnx.Rngs(0)
        )
        assert jax.eval_shape(lambda: module(X)).shape == (2, 4, 2)
    assert module.cells["0"]["w_ih"][...].sharding.spec == jax.P("out", "in")
    assert module.cells["0"]["b_hh"].note == "kept"
    assert stack.cell_0["layer"]["item_1"][...].sharding.spec == jax.P("out")


@both
def test_a_live_stack_converts(framework):
    case = rnn_cases.draw(GRUSpec(3, 3, 2, reverse=True, residual=True))
    spec, params = convert.from_flax(bound(framework, "Stack", case.spec, case.params))
    assert spec == case.spec
    chex.assert_trees_all_equal(params, case.params)


def test_a_flat_residual_layer_finds_its_input_size():
    module = jax_rnn.linen.GRU(3, residual=True, flat=True)
    variables = jax.eval_shape(module.init, KEY, X)
    assert jax.eval_shape(module.to_params, variables)[0] == GRUSpec(3, 3, residual=True)
    state = jax.eval_shape(as_tree(optax.trace(0.9), module).init, variables)
    assert state.trace["params"]["flat"][0].w_ih.shape == (9, 3)


@pytest.mark.parametrize(
    "name", ["LSTM", "GRU", "Elman", "LSTMCell", "GRUCell", "ElmanCell", "Stack"]
)
def test_nnx_modules_name_the_options_of_their_linen_twins(name):
    ours, twin = (
        inspect.signature(getattr(package, name).__init__).parameters
        for package in (jax_rnn.nnx, jax_rnn.linen)
    )
    for option in set(twin) - {"features", "carry_init", "deterministic", "parent", "name"}:
        assert ours[option].default == twin[option].default, option


@both
def test_attention_modules_take_partitioning_names(framework):
    package, is_nnx = getattr(jax_rnn, framework), framework == "nnx"
    boxed = (nnx if is_nnx else nn).with_partitioning(nn.initializers.ones, ("in", "out"))
    options = {"kernel_init": boxed} | ({"rngs": nnx.Rngs(0)} if is_nnx else {})
    with jax.set_mesh(jax.make_mesh((1, 1), ("in", "out"), (jax.sharding.AxisType.Auto,) * 2)):
        inner = package.LocationSensitiveAttention(2, 3, 4, filters=2, kernel_size=3, **options)
        module = package.AttentionWrapper(
            lambda h, x: (h, h), inner, attention_layer_size=2, **options
        )
        if is_nnx:
            specs = jax.tree.map(lambda a: a.sharding, nnx.to_pure_dict(nnx.state(module)))
            del specs["mechanisms"]["bias"]
            specs = jax.tree.map(lambda sharding: sharding.spec, specs)
        else:
            variables = jax.eval_shape(lambda: module.init(KEY, X, method="prepare"))
            jax.eval_shape(lambda v: module.apply(v, X, method="prepare"), variables)
            specs = nn.get_partition_spec(variables)["params"]
            assert specs["mechanisms"].pop("bias") == jax.P()
    matrices = dict.fromkeys(
        ("memory_kernel", "query_kernel", "location_kernel"), jax.P("in", "out")
    )
    others = {"v": jax.P("out"), "location_filters": jax.P(None, None, "out")}
    assert specs == {"attention_kernel_0": jax.P("in", "out"), "mechanisms": matrices | others}
