"""`linen.RNN` and `nnx.RNN` against Flax's own, and against a loop written by hand."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from rnn_cases import assert_close

import jax_rnn.linen
import jax_rnn.nnx

KEY, X = jax.random.key(0), np.random.default_rng(0).standard_normal((3, 4, 2), np.float32)
LENGTHS = np.array([4, 1, 3])
REAL = (np.arange(4) < LENGTHS[:, None])[..., None]
MASK = np.array([[1, 0, 1, 1], [1, 1, 1, 0], [0, 0, 0, 0]], bool)
RESETS = np.array([[0, 0, 1, 0], [0, 1, 0, 0], [0, 0, 0, 0]], bool)
NORMAL = nn.initializers.normal(0.5)
QUICK = {"kernel_init": NORMAL, "recurrent_kernel_init": NORMAL, "bias_init": NORMAL}
RNNS = {"linen": (jax_rnn.linen.RNN, nn.RNN), "nnx": (jax_rnn.nnx.RNN, nnx.RNN)}


class Halved(nn.GRUCell):
    def __call__(self, carry, inputs):
        return super().__call__(carry, inputs / 2)


class HalvedNNX(nnx.GRUCell):
    def __call__(self, carry, inputs):
        return super().__call__(carry, inputs / 2)


def with_gradient(run, params):
    def loss(params):
        carry, outputs = run(params)
        result = carry, outputs * REAL  # Flax leaves values in the padding.
        return sum(jnp.sum(jnp.sin(leaf)) for leaf in jax.tree.leaves(result)), result

    return params, jax.grad(loss, has_aux=True)(params)


def uses_rnn(monkeypatch):
    """A list that grows whenever a cell is run as one of our stacks."""
    calls, rnn = [], jax_rnn.rnn
    monkeypatch.setattr(
        "jax_rnn._flax.any_cell.rnn", lambda *a, **k: calls.append(a[0]) or rnn(*a, **k)
    )
    return calls


@pytest.mark.parametrize(
    "kind, options, flags, is_fused",
    [
        (nn.GRUCell, {"carry_init": NORMAL}, {"reverse": True}, True),
        (nn.OptimizedLSTMCell, {}, {"reverse": True, "keep_order": True}, True),
        (jax_rnn.linen.LSTMCell, {"flat": True}, {}, True),
        (nn.GRUCell, {"activation_fn": jnp.sin}, {}, False),
        (Halved, {}, {"reverse": True}, False),
    ],
)
def test_linen_equals_flax(monkeypatch, kind, options, flags, is_fused):
    def run(rnn):
        layer = rnn(kind(3, **QUICK, **options), return_carry=True, **flags)
        return with_gradient(lambda v: layer.apply(v, X, seq_lengths=LENGTHS), layer.init(KEY, X))

    calls = uses_rnn(monkeypatch)
    ours, theirs = jax.jit(lambda: [run(rnn) for rnn in RNNS["linen"]])()
    chex.assert_trees_all_equal(ours[0], theirs[0])
    chex.assert_trees_all_close(ours, theirs, atol=1e-5)
    assert bool(calls) == is_fused


@pytest.mark.parametrize(
    "kind, is_fused",
    [(nnx.GRUCell, True), (nnx.LSTMCell, True), (nnx.OptimizedLSTMCell, True), (HalvedNNX, False)],
)
def test_nnx_equals_flax(monkeypatch, kind, is_fused):
    def run(rnn):
        layer = rnn(kind(2, 3, **QUICK, rngs=nnx.Rngs(0)), return_carry=True, reverse=True)
        graph, params, rest = nnx.split(layer, nnx.Param, ...)

        def apply(params):
            return nnx.merge(graph, params, rest, copy=True)(X, seq_lengths=LENGTHS)

        result = with_gradient(apply, params)
        layer(X)
        return result, nnx.state(layer, nnx.RngCount)

    calls = uses_rnn(monkeypatch)
    chex.assert_trees_all_close(*jax.jit(lambda: [run(rnn) for rnn in RNNS["nnx"]])(), atol=1e-5)
    assert bool(calls) == is_fused


def test_what_changes_a_stock_cell_is_honoured():
    def doubling(method, args, kwargs, context):
        result = method(*args, **kwargs)
        is_dense = isinstance(context.module, nn.Dense) and context.method_name == "__call__"
        return 2 * result if is_dense else result

    def run(linen_rnn, nnx_rnn):
        layer = linen_rnn(nn.GRUCell(3, **QUICK))
        variables = layer.init(KEY, X)
        with nn.intercept_methods(doubling):
            intercepted = layer.apply(variables, X)
        cell = nnx.GRUCell(2, 3, **QUICK, rngs=nnx.Rngs(0))
        cell.dense_i = nnx.Sequential(cell.dense_i, jnp.sin)
        return intercepted, nnx_rnn(cell)(X)

    assert_close(*jax.jit(lambda: list(map(run, RNNS["linen"], RNNS["nnx"])))())


def by_hand(cell, carry, fresh, reverse):
    """Row by row and step by step. In reverse, a sequence starts at the step before a reset."""
    finals, outputs = [], np.zeros((3, 4, 3), np.float32)
    for row in range(3):
        state, times = carry[row], np.flatnonzero(MASK[row])[:: -1 if reverse else 1]
        sequence = np.cumsum(RESETS[row])
        last = sequence[times[0]] if reverse and len(times) else 0
        for t in times:
            state, last = (state if sequence[t] == last else fresh[row]), sequence[t]
            state, outputs[row, t] = cell(state, X[row, t])
        finals.append(state)
    return np.stack(finals), outputs


@pytest.mark.parametrize(
    "kind, options, reverse",
    [
        (nn.GRUCell, {}, False),
        (Halved, {"checkpoint_every": 3}, True),
        (nn.GRUCell, {"variable_carry": "counts"}, True),  # in Flax's scan
    ],
)
def test_masks_and_resets_on_each_route(kind, options, reverse):
    cell = kind(3, carry_init=NORMAL, **QUICK)
    layer = jax_rnn.linen.RNN(cell, reverse=reverse, keep_order=True, time_major=True, **options)
    inputs = np.where(MASK[..., None], X, np.nan).swapaxes(0, 1)
    key, start = jax.random.key(1), np.full((3, 3), 0.3, np.float32)

    @jax.jit
    def run():
        variables = layer.init(KEY, inputs)
        marks = {"mask": MASK.T, "resets": RESETS.T, "return_carry": True, "init_key": key}
        calls = {}, {"initial_carry": start}, {"initial_carry": start, "reset_carry": 0.3}
        drawn = [cell.initialize_carry(each, (3, 2)) for each in (key, jax.random.key(0))]
        return variables, drawn, [layer.apply(variables, inputs, **marks, **c) for c in calls]

    variables, (drawn, default), results = jax.device_get(run())
    step = jax.jit(lambda h, x: cell.apply({"params": variables["params"]["cell"]}, h, x))
    carries = (drawn, drawn), (start, default), (start, start)
    for (final, outputs), pair in zip(results, carries, strict=True):
        assert_close((final, outputs.swapaxes(0, 1)), by_hand(step, *pair, reverse))


def test_an_nnx_reset_advances_no_stream():
    class FromOnes(nnx.GRUCell):
        def initialize_carry(self, input_shape, rngs=None):
            return 1 + super().initialize_carry(input_shape, rngs)

    @jax.jit
    def run():
        layer = jax_rnn.nnx.RNN(FromOnes(2, 3, **QUICK, rngs=nnx.Rngs(0)))
        outputs = layer(X, initial_carry=jnp.zeros((3, 3)), resets=np.ones((3, 4), bool))
        return outputs, layer.cell(jnp.ones((3, 4, 3)), X)[1], layer.rngs.count[...]

    got, want, count = run()
    assert_close(got, want)
    assert count == 0


class Noisy(nn.RNNCellBase):
    num_feature_axes = 1

    @nn.compact
    def __call__(self, carry, x):
        h = nn.Dropout(0.5, deterministic=False)(carry + nn.Dense(8, kernel_init=NORMAL)(x))
        self.sow("seen", "h", h)
        return h, h

    def initialize_carry(self, rng, input_shape):
        return jnp.ones((*input_shape[:-1], 8))


@pytest.mark.parametrize("is_split", [True, False])
def test_linen_streams_and_collections_work_as_in_flax(is_split):
    options = {"split_rngs": {"params": False, "dropout": is_split}, "reverse": True}
    options |= {"variable_axes": {"seen": 0}} if is_split else {}

    def run(rnn, **more):
        layer, rngs = rnn(Noisy(), **options, **more), {"params": KEY, "dropout": KEY}
        params = {"params": layer.init(rngs, X)["params"]}
        return layer.apply(params, X, rngs=rngs, mutable="seen")

    chex.assert_trees_all_close(*jax.jit(lambda: list(map(run, RNNS["linen"])))(), atol=1e-6)
    with pytest.raises(ValueError, match="only Flax's scan serves"):
        jax.eval_shape(lambda: run(jax_rnn.linen.RNN, implementation="cpu"))
    with pytest.warns(UserWarning, match="`checkpoint_every` does nothing"):
        jax.eval_shape(lambda: run(jax_rnn.linen.RNN, checkpoint_every=2))


def test_a_cell_that_borrows_the_params_stream_draws_what_it_does_in_flax():
    class Twice(nn.Module):
        rnn: type

        @nn.compact
        def __call__(self):
            layer = self.rnn(Noisy(), name="rnn")
            return layer(X), layer(X), jax.random.normal(self.make_rng("dropout"))

    def run(rnn):
        return Twice(rnn).apply(Twice(rnn).init(KEY), rngs=KEY)

    assert_close(*jax.jit(lambda: list(map(run, RNNS["linen"])))())


@pytest.mark.parametrize("kind, mutable", [(nn.GRUCell, True), (Halved, "intermediates")])
def test_unused_streams_and_collections_do_not_cost_the_fast_route(kind, mutable):
    streams = {"params": False, "dropout": True}
    layer = jax_rnn.linen.RNN(kind(3), split_rngs=streams, implementation="cpu")
    call = jax.jit(lambda v: layer.apply(v, X, rngs={"dropout": KEY}, mutable=mutable))
    assert "jax_rnn_cpu" in call.lower(jax.eval_shape(layer.init, KEY, X)).as_text()


class NoisyNNX(nnx.RNNCellBase):
    num_feature_axes = 1

    def __init__(self):
        self.dropout, self.total = nnx.Dropout(0.5, rngs=nnx.Rngs(1)), nnx.Variable(jnp.zeros(()))

    def __call__(self, carry, x):
        self.total[...] += x.sum()
        return (self.dropout(carry + x),) * 2

    def initialize_carry(self, input_shape, rngs=None):
        return jnp.ones(input_shape)


@pytest.mark.parametrize("options", [{}, {"broadcast_rngs": "dropout"}])
def test_nnx_streams_and_state_work_as_in_flax(options):
    def run(rnn):
        layer = rnn(NoisyNNX(), **options)
        return layer(X), layer(X, reverse=True), layer.cell.total[...]

    assert_close(*jax.jit(lambda: list(map(run, RNNS["nnx"])))())


def test_a_cell_may_have_arrays_without_batch_axes():
    class Counting(nn.RNNCellBase):
        num_feature_axes = 1

        def __call__(self, carry, x):
            return (carry[0] + x, carry[1] + 1), (carry[0] + x, carry[1])

        def initialize_carry(self, rng, input_shape):
            return jnp.zeros(input_shape), jnp.int32(0)

    layer = jax_rnn.linen.RNN(Counting(), return_carry=True)
    (_, count), (sums, counts) = jax.jit(layer.apply)({}, X, seq_lengths=LENGTHS)
    assert_close(sums, X.cumsum(1) * REAL)
    assert (count, counts.tolist()) == (4, [0, 1, 2, 3])


def test_ppo_reaches_the_same_parameters_after_the_port():
    class ScannedRNN(nn.Module):
        @nn.compact
        def __call__(self, carry, inputs, dones):
            def step(cell, carry, step):
                return cell(jnp.where(step[1][:, None], 0, carry), step[0])

            scan = nn.scan(step, variable_broadcast="params", split_rngs={"params": False})
            return scan(nn.GRUCell(3, **QUICK), carry, (inputs, dones))[1]

    class PortedRNN(nn.Module):
        @nn.compact
        def __call__(self, carry, inputs, dones):
            layer = jax_rnn.linen.RNN(nn.GRUCell(3, **QUICK), time_major=True)
            return layer(inputs, initial_carry=carry, resets=dones)

    batch = np.full((3, 3), 0.2, np.float32), X.swapaxes(0, 1), RESETS.T
    advantages, optimizer = np.sign(X[..., 0].T), optax.adam(0.02)

    def train(model, key):
        def log_prob(params):
            return jax.nn.log_softmax(model.apply(params, *batch))[..., 0]

        def loss(params):
            ratio = jnp.exp(log_prob(params) - old)
            return -jnp.minimum(ratio * advantages, ratio.clip(0.8, 1.2) * advantages).mean()

        def epoch(state, _):
            updates, opt_state = optimizer.update(jax.grad(loss)(state[0]), state[1])
            return (optax.apply_updates(state[0], updates), opt_state), None

        first = model.init(key, *batch)
        old = log_prob(first)
        return first, jax.lax.scan(epoch, (first, optimizer.init(first)), length=8)[0][0]

    seeds = jax.jit(jax.vmap(train, (None, 0)), static_argnums=0)
    before, after = (seeds(kind(), jax.random.split(KEY)) for kind in (ScannedRNN, PortedRNN))
    chex.assert_trees_all_close(before, after, atol=1e-5)
    assert optax.tree.norm(optax.tree.sub(*after)) > 0.5
