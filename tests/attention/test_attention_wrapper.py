"""The attention wrapper and its state."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import attending_cell, decoder, force, normal, random_params, with_padding
from rnn_cases import TOLERANCES, assert_close

from jax_rnn import attention
from jax_rnn.attention import AttentionWrapper, Bahdanau, Luong, Monotonic

LARGE = {"bahdanau": Bahdanau(128, 256, 128, normalize=True), "luong": Luong(128, 256, scale=True)}
SMALL = AttentionWrapper(Luong(3, 4), attention_layer_size=2, history_length=2)


def numpy_decoder(spec, params, values, memory_lengths, inputs, lengths):
    """Teacher forcing in float64, for normalized Bahdanau or scaled Luong and no layer."""
    ((p, _), (lstm,)), values, inputs = jax.tree.map(np.float64, (params, values, inputs))
    real = np.arange(values.shape[1]) < memory_lengths[:, None]
    keys = values @ p.memory_kernel
    c, h = np.zeros((2, len(values), spec.query_size))
    context, outputs = np.zeros_like(values[:, 0]), []
    for x in inputs.swapaxes(0, 1):
        z = np.hstack([x, context]) @ lstm.w_ih.T + h @ lstm.w_hh.T + lstm.b_ih + lstm.b_hh
        i, f, _, o = np.split(1 / (1 + np.exp(-z)), 4, 1)
        c = f * c + i * np.tanh(np.split(z, 4, 1)[2])
        h = o * np.tanh(c)
        if isinstance(spec, Luong):
            scores = (keys * h[:, None]).sum(-1)
        else:
            scores = np.tanh(keys + (h @ p.query_kernel + p.bias)[:, None]) @ p.v
            scores /= np.linalg.norm(p.v)
        weights = np.exp(p.gain * scores) * real
        context = (weights[..., None] * values).sum(1) / np.maximum(weights.sum(1), 1e-300)[:, None]
        outputs.append(context)
    return with_padding(np.stack(outputs, 1), lengths, 0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("mechanism", LARGE.values(), ids=LARGE)
def test_teacher_forcing_in_every_type(mechanism, dtype):
    specs, params = decoder(AttentionWrapper(mechanism, history_length=3), 128, 128, dtype)
    values, inputs = normal(64, 8, 256, dtype=dtype), normal(64, 5, 128, dtype=dtype)
    memory_lengths, lengths = np.arange(64) % 9, np.arange(64) % 6
    padded = with_padding(values, memory_lengths), memory_lengths, with_padding(inputs, lengths)

    def loss(params):
        result = force(specs, params, *padded, lengths)
        return jnp.square(result.outputs.astype(jnp.float32)).mean(), result

    with jax.enable_x64(dtype == "float64"), jax.default_matmul_precision("highest"):
        gradients, (outputs, _, state) = jax.jit(jax.grad(loss, has_aux=True))(params)
    floats = (outputs, gradients, state._replace(time=None, coverage=None))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(floats)} == {dtype}
    expected = numpy_decoder(mechanism, params, values, memory_lengths, inputs, lengths)
    assert_close(outputs, expected, TOLERANCES[dtype][0])
    assert state.time.tolist() == lengths.tolist()
    for gradient in jax.tree.leaves(gradients):
        assert 0 < abs(np.asarray(gradient).astype(np.float64)).max() < np.inf


def test_export_with_symbolic_batch_and_lengths():
    mechanisms = (*LARGE.values(), Luong(128, 256, alignment=Monotonic(noise=1.0)))
    specs, params = decoder(AttentionWrapper(mechanisms, history_length=2), 128, 128)

    def run(*arguments):
        return force(specs, *arguments, key=jax.random.key(0))

    def arguments(batch, positions, steps):
        rows = np.arange(batch, dtype=np.int32)
        values, inputs = normal(batch, positions, 256), normal(batch, steps, 128)
        return params, values, rows % (positions + 1), inputs, steps - rows % (steps + 1)

    symbolic = jax.export.symbolic_args_specs(
        arguments(1, 1, 1), (None, "b, s, _", "b", "b, t, _", "b")
    )
    exported = jax.export.export(jax.jit(run))(*symbolic)
    for sizes in [(64, 7, 4), (3, 2, 9)]:
        assert_close(exported.call(*arguments(*sizes)), run(*arguments(*sizes)))


def test_history_and_coverage_record_each_rows_own_steps():
    specs, params = decoder(AttentionWrapper(Luong(3, 4), history_length=3), 2, 3)
    arguments = specs, params, normal(3, 5, 4), np.array([5, 2, 4]), normal(3, 4, 2)
    states = [jax.device_get(force(*arguments, np.full(3, n)).state) for n in range(5)]
    steps = np.stack([state.alignments for state in states[1:]], 1)
    lengths = np.array([4, 0, 2])
    state, taken = force(*arguments, lengths).state, with_padding(steps, lengths, 0)
    assert_close((state.alignment_history, state.coverage), (taken[:, :3], taken.sum(1)))


def test_noise_differs_between_rows_steps_and_mechanisms():
    mechanism = Luong(3, 4, alignment=Monotonic(noise=1.0))
    specs, params = decoder(AttentionWrapper([mechanism] * 2, history_length=3), 2, 3)
    params, ones = jax.tree.map(np.zeros_like, params), np.ones(2, int)
    result = force(
        specs, params, normal(2, 1, 4), ones, normal(2, 3, 2), 3 * ones, jax.random.key(0)
    )
    # With one position, each step's alignment is the last one times that step's probability.
    history = np.array(result.state.alignment_history)[..., 0]
    probabilities = np.exp(np.diff(np.log(history), prepend=0))
    assert len(np.unique(probabilities.round(4))) == probabilities.size == 12


def test_activation_and_cell_input_functions():
    spec = AttentionWrapper(
        Luong(4, 4), attention_layer_size=4, activation_fn=jnp.tanh, cell_input_fn=jnp.subtract
    )
    params, values, x = random_params(attention.init, spec), normal(2, 1, 4), normal(2, 4)
    previous = normal(2, 4, seed=1)

    @jax.jit
    def run():
        memory = attention.prepare(spec, params, values)
        state = attention.zero_state(spec, memory, ()).clone(attention=previous)
        return attention.wrap(spec, params, memory, lambda state, x: (state, x))(state, x)[1]

    assert_close(run(), np.tanh(np.hstack([x - previous, values[:, 0]]) @ params.attention_kernel))


def small_cell(values):
    return attending_cell(*decoder(SMALL, 2, 3), values, None)


@functools.cache
def small_state():
    return jax.jit(lambda values: small_cell(values)[1])(normal(2, 5, 4))


def test_clone_replaces_only_the_named_fields():
    state, new = small_state(), np.full((2, 2), 0.5)
    clone = state.clone(attention=new)
    assert (clone.attention.dtype, clone.attention.tolist()) == (np.float32, new.tolist())
    assert clone.cell_state is state.cell_state
    assert jax.tree.structure(clone) == jax.tree.structure(state)


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"attention_state": 0}, "no field `attention_state`"),
        ({"attention": normal(3, 2)}, r"`attention` has shape \(3, 2\), but must keep \(2, 2\)"),
        ({"time": 0}, r"`time` has shape \(\)"),
        ({"time": normal(2)}, "`time` has type float32, but must keep int32"),
        ({"time": "late"}, "`time` must be an array"),
        ({"alignments": None}, "`alignments` has the structure"),
        ({"cell_state": ((normal(2, 3), normal(2, 3)),)}, "`cell_state` has the structure"),
    ],
)
def test_clone_names_a_mismatch(fields, message):
    with pytest.raises(ValueError, match=message):
        small_state().clone(**fields)


def test_clone_names_the_leaf():
    (carry,) = small_state().cell_state
    with pytest.raises(ValueError, match=r"`cell_state\[0\]\.h` has type float16"):
        small_state().clone(cell_state=(carry._replace(h=normal(2, 3, dtype="float16")),))


def test_clone_under_jit_in_a_scan_with_a_symbolic_batch():
    @jax.jit
    def count(values):
        def body(state, _):
            return state.clone(time=state.time + 2), None

        return jax.lax.scan(body, small_cell(values)[1], length=3)[0].time

    batch, other = jax.export.symbolic_shape("b, c")
    values = jax.ShapeDtypeStruct((batch, 5, 4), np.float32)
    assert jax.export.export(count)(values).call(normal(3, 5, 4)).tolist() == [6, 6, 6]
    for size in (other, 2):
        with pytest.raises(
            ValueError, match=rf"`time` has shape \({size},\), but must keep \(b,\)"
        ):
            jax.eval_shape(
                lambda values, time: small_cell(values)[1].clone(time=time),
                values,
                jax.ShapeDtypeStruct((size,), np.int32),
            )


@pytest.mark.parametrize(
    "mechanisms, options, message",
    [
        ([], {}, "at least one mechanism"),
        ([Luong(3, 4), Luong(2, 4)], {}, r"`query_size`.*\[2, 3\]"),
        ([Luong(3, 4)], {"attention_layer_size": (2, 2)}, "2 entries, but there are 1"),
        (Luong(3, 4), {"history_length": -1}, "`history_length`"),
        (Luong(3, 4), {"activation_fn": jnp.tanh}, "no attention layer"),
    ],
)
def test_wrong_wrappers_are_named(mechanisms, options, message):
    with pytest.raises(ValueError, match=message):
        AttentionWrapper(mechanisms, **options)


def test_wrong_states_and_inputs_are_named():
    params = random_params(attention.init, SMALL)
    memory = attention.Memory(normal(2, 5, 3), normal(2, 5, 4), np.ones((2, 5), bool))
    cell, state = attention.wrap(SMALL, params, memory, lambda s, x: (s, x)), small_state()
    with pytest.raises(TypeError, match=r"`state` must be an AttentionWrapperState.*zero_state"):
        cell(state.cell_state, normal(2, 1))
    with pytest.raises(ValueError, match=r"`x` has shape \(3, 1\)"):
        cell(state, normal(3, 1))
    with pytest.raises(ValueError, match=r"cell's output` has shape \(2, 4\).*`query_size`"):
        cell(state, normal(2, 2))
    with pytest.raises(ValueError, match=r"`state` has attention and alignments of shapes"):
        cell(state._replace(alignments=normal(2, 6)), normal(2, 1))
    with pytest.raises(ValueError, match="`cell_state` has 3 rows, but the memory has 2"):
        attention.zero_state(SMALL, memory, normal(3, 3))
    with pytest.raises(ValueError, match=r"`cell_state` has leaves of shapes \[\(2, 3\), \(\)\]"):
        attention.zero_state(SMALL, memory, (normal(2, 3), 0))
    with pytest.raises(
        ValueError, match="`memory` must be a tuple with an entry for each of the 3"
    ):
        attention.zero_state(AttentionWrapper([Luong(3, 4)] * 3), memory, ())
