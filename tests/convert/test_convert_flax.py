"""Flax's cells, live and from checkpoints, against Flax's own outputs."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from convert_checks import assert_same, built, case_for, first_h, randomized, run, variables_of
from flax import nnx, serialization, traverse_util
from flax.training.train_state import TrainState
from rnn_cases import assert_close

from jax_rnn.convert import from_flax

pytestmark = pytest.mark.filterwarnings("error::UserWarning:test_convert_flax")
X = np.random.default_rng(0).standard_normal((2, 5, 3), np.float32)
FUNCTIONS = {"gate_fn": jax.nn.hard_sigmoid, "activation_fn": jax.nn.relu}
CELLS = [
    ("LSTMCell", {}),
    ("OptimizedLSTMCell", FUNCTIONS),
    ("GRUCell", {}),
    ("SimpleCell", {"activation_fn": jax.nn.relu}),
]


def nnx_rnn(rngs, width=3, **options):
    return nnx.RNN(nnx.GRUCell(width, 2, rngs=rngs), rngs=False, **options)


def assert_steps_alike(cell, converted):
    spec, params = converted
    inputs, (carry,) = case_for(spec)
    final, outputs = run(spec, params, inputs[:, :1], (carry,))
    assert_close((final, outputs[:, 0]), jax.jit(lambda *args: cell(*args))(carry, inputs[:, 0]))


@pytest.mark.parametrize("name, options", CELLS)
def test_linen_cells(name, options):
    rnn = nn.RNN(getattr(nn, name)(4, **options))
    variables = variables_of(rnn, X)
    converted = from_flax(rnn.bind(variables))
    assert_steps_alike(
        lambda *a: rnn.cell.apply({"params": variables["params"]["cell"]}, *a), converted
    )
    given = {"nonlinearity": "relu"} if name == "SimpleCell" else options
    assert_same(from_flax(variables, **given), converted)


@pytest.mark.parametrize("name, options", CELLS)
def test_nnx_cells(name, options):
    cell = built(lambda rngs: getattr(nnx, name)(3, 4, rngs=rngs, **options))
    converted = from_flax(cell)
    assert_steps_alike(cell, converted)
    given = {"nonlinearity": "relu"} if name == "SimpleCell" else options
    for state in (nnx.state(cell), nnx.to_pure_dict(nnx.state(cell))):
        assert_same(from_flax(state, **given), converted)


def test_linens_gru_has_a_recurrent_candidate_bias():
    variables = jax.tree.map(np.zeros_like, variables_of(nn.GRUCell(1), X[0, 0, :1], X[0, 0, :1]))
    variables["params"]["hn"]["bias"] += 1
    assert first_h(from_flax(variables)) == pytest.approx(0.23106, abs=1e-5)


class Declared(nn.Module):
    def setup(self):
        self.both = nn.Bidirectional(*(nn.RNN(nn.LSTMCell(2, **FUNCTIONS)) for _ in "fb"))

    def __call__(self, x):
        return self.both(x)


class Compact(nn.Module):
    @nn.compact
    def __call__(self, x):
        boxed = nn.with_partitioning(nn.initializers.zeros, (None, None))
        return nn.Bidirectional(*(nn.RNN(nn.GRUCell(2, kernel_init=boxed)) for _ in "fb"))(x)


def test_linen_bidirectional():
    variables = variables_of(Declared(), X)
    converted = from_flax(Declared().bind(variables))
    assert_close(run(*converted, X)[1], jax.jit(Declared().apply)(variables, X))
    assert_same(from_flax(variables, **FUNCTIONS), converted)


def test_a_compact_module_does_not_record_how_its_cells_connect():
    variables = variables_of(Compact(), X)
    with pytest.raises(ValueError, match=r"2 RNNs(?s:.*)GRUCell_0(?s:.*)GRUCell_1"):
        from_flax(variables)
    converted = from_flax(variables, prefix=["GRUCell_0", "GRUCell_1"], bidirectional=True)
    assert_close(run(*converted, X)[1], jax.jit(Compact().apply)(variables, X))


def test_a_sequential_of_bidirectional_layers_is_one_stack():
    model = built(
        lambda rngs: nnx.Sequential(
            *(nnx.Bidirectional(nnx_rnn(rngs, n), nnx_rnn(rngs, n), rngs=False) for n in (3, 4))
        )
    )
    expected = nnx.jit(lambda model: model(X, rngs=nnx.Rngs(0)))(model)
    assert_close(run(*from_flax(model), X)[1], expected)


def test_reverse():
    rnn = nn.RNN(nn.GRUCell(2), reverse=True)
    variables = variables_of(rnn, X)
    with pytest.warns(UserWarning, match="without keep_order"):
        converted = from_flax(rnn.bind(variables))
    assert_close(run(*converted, X)[1][:, ::-1], jax.jit(rnn.apply)(variables, X))
    assert from_flax(built(lambda r: nnx_rnn(r, reverse=True, keep_order=True)))[0].reverse


def test_gradients_reach_the_flax_tree():
    rnn = nn.RNN(nn.GRUCell(2))
    variables = variables_of(rnn, X)
    ours = jax.jit(jax.grad(lambda v: jnp.sum(run(*from_flax(v), X)[1] ** 2)))
    theirs = jax.jit(jax.grad(lambda v: jnp.sum(rnn.apply(v, X) ** 2)))
    assert_close(ours(variables), theirs(variables))


def test_checkpoints(tmp_path):
    variables = variables_of(nn.RNN(nn.LSTMCell(2)), X)
    expected = from_flax(variables)
    state = jax.jit(lambda p: TrainState.create(apply_fn=None, params=p, tx=optax.adam(0.1)))(
        variables
    )
    (tmp_path / "state.msgpack").write_bytes(serialization.to_bytes(state))
    np.savez(tmp_path / "flat.npz", **traverse_util.flatten_dict(variables, sep="."))
    with ocp.CheckpointManager(tmp_path / "run") as manager:
        for step, saved in [(9, randomized(state, seed=1)), (10, state)]:
            manager.save(step, args=ocp.args.StandardSave(saved))
    for name in ("state.msgpack", "flat.npz", "run", "run/10", "run/10/default"):
        assert_same(from_flax(tmp_path / name), expected)
    assert_same(from_flax(state), expected)

    (tmp_path / "state.msgpack").write_bytes(serialization.to_bytes(state)[:-9])
    (tmp_path / "run/10/default/manifest.ocdbt").write_bytes(b"")
    for name in ("state.msgpack", "run"):
        with pytest.raises(ValueError, match=f"{name}.*truncated"):
            from_flax(tmp_path / name)


def test_an_nnx_checkpoint_with_its_random_keys(tmp_path):
    rnn = nnx.RNN(built(lambda rngs: nnx.OptimizedLSTMCell(3, 2, rngs=rngs)))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", nnx.state(rnn))
    assert_same(from_flax(tmp_path / "state"), from_flax(rnn))


def test_each_missing_array_is_named():
    flat = traverse_util.flatten_dict(variables_of(nn.RNN(nn.GRUCell(2)), X), sep="/")
    for missing in flat:
        with pytest.raises(ValueError, match=f"'{missing}' is missing"):
            from_flax({key: value for key, value in flat.items() if key != missing})


def test_what_does_not_convert():
    summed = built(
        lambda r: nnx.Bidirectional(nnx_rnn(r), nnx_rnn(r), merge_fn=jnp.add, rngs=False)
    )
    for source, message in [
        (variables_of(nn.RNN(nn.MGUCell(2)), X), "MGUCell"),
        (variables_of(nn.RNN(nn.SimpleCell(2)), X), "`nonlinearity`"),
        (built(lambda rngs: nnx.SimpleCell(3, 2, residual=True, rngs=rngs)), "residual"),
        (summed, "merge_fn"),
        ({"forward_rnn": nnx.state(summed.forward_rnn)}, "'backward_rnn/cell' is missing"),
    ]:
        with pytest.raises(ValueError, match=message):
            from_flax(source)
    with pytest.raises(TypeError, match="unbound"):
        from_flax(nn.GRUCell(2))
