"""What is compiled, what runs as the scan, and what `explain_unroll` says of it."""

import functools
import re

import cell_fuzz
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from rnn_cases import TOLERANCES, assert_close

import jax_rnn
from jax_rnn import convert, decoding
from jax_rnn._compiler import compiled_loop

RNG = np.random.default_rng(0)
W, H, X = (np.float32(RNG.normal(0, 0.5, shape)) for shape in [(4, 4), (4, 4), (4, 4, 4)])
EMITTERS = pytest.mark.parametrize("emitter", ["cpu", "hoisted"])
GRADIENT = TOLERANCES["float32"][1]


def with_operation(operation):
    def cell(w, h, x):
        h = jnp.tanh(operation(h @ w + x))
        return h, h

    return cell


def gradients(cell, implementation, inputs=X, **options):
    def loss(w, h, x):
        step = functools.partial(cell, w)
        results = jax_rnn.unroll(step, h, x, implementation=implementation, **options)
        return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(results))

    return jax.jit(jax.value_and_grad(loss, (0, 1, 2)))(W, H, inputs)


def explain(cell, implementation=None, inputs=X):
    step = functools.partial(cell, W)
    return jax_rnn.explain_unroll(step, H, inputs, implementation=implementation)


def assert_compiled(cell, emitter, **options):
    line = explain(cell, emitter)
    assert line.startswith(emitter) and "the scan's" not in line
    assert_close(gradients(cell, emitter, **options), gradients(cell, "xla", **options), GRADIENT)


ACTIVATIONS = """celu elu gelu glu hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid
    log_softmax mish relu relu6 selu sigmoid silu soft_sign softmax softplus sparse_plus
    sparse_sigmoid squareplus standardize tanh"""


@EMITTERS
def test_all_activations_of_jax_nn_compile(emitter):
    def together(x):
        terms = [getattr(nn, name)(x) for name in ACTIVATIONS.split()]
        return (
            sum(jnp.tile(t, (1, 4 // t.shape[1])) for t in terms) / 16 + nn.logsumexp(x, 1)[:, None]
        )

    assert_compiled(with_operation(together), emitter)


@EMITTERS
@pytest.mark.parametrize("batch", ["rows", "mapped"])
def test_indexing_with_known_indices_compiles(emitter, batch):
    def indexed(x):
        x = x.at[..., :2].set(x[..., 1::2] * x[..., -1, None]).at[..., 3].add(1.0)
        part = lax.dynamic_slice_in_dim(x, 1, 2, x.ndim - 1)
        return lax.dynamic_update_slice_in_dim(x, -part, 2, x.ndim - 1).at[..., ::3].add(part)

    assert_compiled(with_operation(indexed if batch == "rows" else jax.vmap(indexed)), emitter)


@EMITTERS
def test_custom_gradients_compile_and_keep_their_meaning(emitter):
    def operation(x):
        return cell_fuzz.clip_gradient(x) + cell_fuzz.steep(x) * lax.stop_gradient(x)

    assert_compiled(with_operation(operation), emitter)


@EMITTERS
def test_a_rule_on_a_weights_gradient_acts_at_each_step(emitter):
    def cell(w, h, x):
        return with_operation(jnp.sin)(cell_fuzz.clip_gradient(w), h, x)

    got = gradients(cell, emitter)
    assert np.abs(got[1][0]).max() > 0.11  # Clipping the sum would leave 0.1.
    assert_close(got, gradients(cell, "xla"), GRADIENT)
    assert "gradients are the scan's" in explain(cell, emitter)


@EMITTERS
def test_jax_rnn_step_compiles_inside_a_cell(emitter):
    spec = jax_rnn.GRUSpec(4, 4)
    params = jax_rnn.init(jax.random.key(0), spec)

    def cell(w, h, x):
        (h,), y = jax_rnn.step(spec, params, (h,), x @ w)
        return h, y

    assert_compiled(cell, emitter, resets=X[..., 0] > 0.3)


@pytest.mark.parametrize(
    "operation, cause",
    [
        (lambda x: x - x.mean(0), "`reduce_sum` at .* mixes the rows"),
        (lambda x: x.T, "mixes the rows"),
        (lambda x: x.at[1:].set(x[:3]), "mixes the rows"),
        (lambda x: x.at[0].add(1.0), "mixes the rows"),
        (lambda x: jnp.sort(x, 0), r"`sort` at .*test_what_compiles.py:\d+.* mixes the rows"),
        (lambda x: x[x.argmax(1)], "`gather` at .* mixes the rows"),
        (lambda x: lax.fori_loop(0, 2000, lambda _, y: jnp.sin(y), x), "`scan`"),
        (lambda x: functools.reduce(lambda y, _: lax.sin(y), range(4100), x), "4096 operations"),
    ],
)
def test_what_cannot_be_compiled_is_named_and_runs_as_the_scan(operation, cause):
    cell = with_operation(operation)
    assert explain(cell).startswith("xla: the scan, because")
    for emitter in ("cpu", "hoisted"):
        with pytest.raises(ValueError, match=f'"{emitter}" cannot run this call: .*{cause}'):
            jax_rnn.unroll(functools.partial(cell, W), H, X, implementation=emitter)
    if "4096" not in cause:
        jax.tree.map(np.testing.assert_array_equal, gradients(cell, None), gradients(cell, "xla"))


def test_effects_run_once_a_step_and_in_order():
    seen = []

    def cell(total, x):
        jax.debug.callback(lambda value: seen.append(float(value[0])), total, ordered=True)
        return total + x, total

    jax_rnn.unroll(cell, jnp.zeros(1), jnp.array([[1.0, 2.0, 3.0]]))
    jax.effects_barrier()
    assert seen == [0, 1, 3]


@EMITTERS
def test_an_eager_call_sees_weights_that_have_changed(emitter):
    weights = {"w": W}

    def cell(h, x):
        return with_operation(jnp.sin)(weights["w"], h, x)

    for weights["w"] in (W, 2 * W):
        got, want = (jax_rnn.unroll(cell, H, X, implementation=n) for n in (emitter, "xla"))
        assert_close(got, want)


@EMITTERS
def test_work_outside_the_loop_is_done_in_chunks_past_its_memory(emitter, monkeypatch):
    def cell(w, h, x):
        h = jnp.tanh(h @ w + jnp.sort(x))
        return h, jnp.sort(jnp.tile(h, 50) * jnp.arange(200))[:, 120] / 100

    def most_floats():
        step, x = functools.partial(cell, W), jnp.zeros((4, 300, 4))
        run = jax.jit(lambda x: jax_rnn.unroll(step, H, x, implementation=emitter))
        return run.lower(x).compile().memory_analysis().temp_size_in_bytes // 4

    assert most_floats() >= 4 * 300 * 200
    monkeypatch.setattr(compiled_loop, "_SPARE_BYTES", 20_000)
    jax.clear_caches()
    assert most_floats() < 4 * 30 * 200
    inputs = np.tile(X, (1, 3, 1))[:, :11]
    options = {"inputs": inputs, "seq_lengths": [11, 3, 0, 7], "reverse": True}
    assert_close(gradients(cell, emitter, **options), gradients(cell, "xla", **options), GRADIENT)


@EMITTERS
def test_mixed_precision_compiles(emitter):
    def cell(w, h, x):
        narrow = jnp.tanh((h + x).astype(jnp.bfloat16) @ w.astype(jnp.bfloat16))
        return h / 2 + narrow, narrow.astype(jnp.float32)

    assert explain(cell, emitter).startswith(emitter)
    assert_close(gradients(cell, emitter), gradients(cell, "xla"), TOLERANCES["bfloat16"][1])


def test_a_bfloat16_carry_is_rounded_at_each_step():
    def count(total, x):
        return total + x, total

    ones = jnp.ones((1, 300), jnp.bfloat16)
    final, totals = jax_rnn.unroll(count, ones[:, 0], ones, implementation="cpu")
    assert final.dtype == totals.dtype == jnp.bfloat16 and final.item() == 256  # 257 has 9 bits.


def test_cells_that_xla_fuses_better_run_as_the_scan():
    def average(h, x):
        return 0.9 * h + x, h

    def fast_weights(state, x):
        return 0.9 * state + x[:, :, None] * x[:, None, :], jnp.einsum("bi,bij->bj", x, state)

    few, many = jnp.zeros((2, 9, 64)), jnp.zeros((256, 9, 64))
    assert "one kernel" in jax_rnn.explain_unroll(average, few[:, 0], few)
    assert jax_rnn.explain_unroll(average, many[:, 0], many).startswith("cpu")
    assert "broadcast" in jax_rnn.explain_unroll(fast_weights, jnp.zeros((256, 64, 64)), many)


@pytest.mark.parametrize(
    "rows, steps, units, start",
    [
        (64, 9, 2, "xla: the scan, because the cell is too narrow"),
        (1, 2, 64, "xla"),
        (1, 9, 64, "cpu"),
    ],
)
def test_a_cell_that_would_be_slower_compiled_runs_as_the_scan(rows, steps, units, start):
    cell = functools.partial(with_operation(jnp.sin), np.eye(units, dtype=np.float32))
    arrays = jnp.zeros((rows, units)), jnp.zeros((rows, steps, units))
    assert jax_rnn.explain_unroll(cell, *arrays).startswith(start)
    assert jax_rnn.explain_unroll(cell, *arrays, implementation="cpu").startswith("cpu")


def test_attention_to_a_long_memory_runs_as_the_scan():
    def line(positions):
        memory, w = jnp.zeros((2, positions, 128)), jnp.zeros((128, 128))

        def cell(h, x):
            scores = nn.softmax(jnp.einsum("bph,bh->bp", memory, h @ w))
            return jnp.tanh(x + scores @ jnp.zeros((positions, 128))), h

        return jax_rnn.explain_unroll(cell, jnp.zeros((2, 128)), jnp.zeros((2, 9, 128)))

    assert line(8).startswith("cpu") and "memory of its own" in line(200)


def kernels_in(function, *arguments):
    with jax.default_device(jax.devices("cpu")[0]):
        text = jax.jit(function).lower(*arguments).as_text()
    return set(re.findall(r"jax_rnn_cpu_(\w+)", text))


@pytest.mark.parametrize("gates", [3, 4], ids=["gru", "lstm"])
def test_an_old_keras_model_runs_compiled(gates):
    weights = [
        np.ones(shape, np.float32) for shape in ((5, 16 * gates), (16, 16 * gates), 16 * gates)
    ]
    spec, params = convert.from_keras(weights, gate_fn=convert.keras2_hard_sigmoid)
    assert kernels_in(jax_rnn.rnn, spec, params, np.ones((2, 6, 5), "f")) == {"program_infer"}


def test_teacher_forcing_is_compiled_in_both_passes():
    def loss(w):
        def step(h, tokens):
            h = jnp.tanh(w[tokens] + h @ w)
            return h, nn.log_softmax(h @ w.T)

        tokens = np.ones((4, 6), np.int32)
        return decoding.teacher_force(step, jnp.zeros((4, 16)), tokens).outputs.sum()

    assert kernels_in(jax.grad(loss), jnp.eye(16)) == {"program_forward", "program_backward"}


@EMITTERS
def test_a_rule_that_refuses_matters_only_where_the_scan_would_ask_it(emitter):
    frozen = jax.custom_jvp(jnp.tanh)

    @frozen.defjvp
    def refuse(primals, tangents):
        raise TypeError("frozen")

    def arguments(w):
        def cell(carry, x):
            features = frozen(carry[0] + x)
            h = jnp.tanh(carry[1] @ w + features)
            return (features, h), h

        return cell, (jnp.zeros((4, 16)),) * 2, jnp.ones((4, 5, 16))

    def gradient(implementation):
        run = functools.partial(jax_rnn.unroll, implementation=implementation)
        return jax.grad(lambda w: run(*arguments(w))[1].sum())(jnp.eye(16))

    assert_close(gradient(emitter), gradient("xla"))
    line = jax_rnn.explain_unroll(*arguments(jnp.eye(16)), implementation=emitter)
    assert "gradients are the scan's" in line and "frozen" in line
