"""`jax_rnn.research` against plain NumPy, under the layers' contract."""

import functools
import itertools

import chex
import jax
import numpy as np
import pytest
import research_reference
import rnn_cases
from rnn_cases import assert_close

import jax_rnn
from jax_rnn import ElmanSpec, GRUSpec, LSTMSpec, research

ALL_STEPS = ["seq_lengths", "mask", "resets"]
KEY = jax.random.key(0)


def draw_norms(spec, dtype=np.float32):
    rng = np.random.default_rng(2)
    shapes = jax.eval_shape(research.init_layer_norm, spec)
    return jax.tree.map(lambda leaf: rng.uniform(0.3, 1, leaf.shape).astype(dtype), shapes)


def run(case, **options):
    @jax.jit
    def call(case):
        return research.rnn(
            case.spec, case.params, case.inputs, case.carry, **case.steps, **options
        )

    return jax.device_get(call(case))


@pytest.mark.parametrize(
    "spec, normalized, zoneout",
    [
        (LSTMSpec(3, 5, 2, bidirectional=True), True, (0.5, 0.1)),
        (LSTMSpec(3, 5, proj_size=3, peephole=True, forget_bias=1, cell_clip=0.9, proj_clip=0.3),
         True, (0, 0)),
        (LSTMSpec(3, 5, reverse=True, bias=False), True, (0, 0)),
        (LSTMSpec(3, 2), False, (0, 0.3)),
        (GRUSpec(3, 5, bidirectional=True), True, (0, 0)),
        (GRUSpec(3, 5, reset_after=False, bias=False), True, (0.2, 0.2)),
        (GRUSpec(3, 2, 2, reverse=True), False, (0, 0)),
        (ElmanSpec(3, 2), False, (0.4, 0.4)),
    ],
)  # fmt: skip
def test_values_and_every_carry_match_numpy(spec, normalized, zoneout):
    case = rnn_cases.draw(spec, batch=5, time=6, steps=ALL_STEPS)
    norms = draw_norms(spec) if normalized else None
    rates = zoneout if isinstance(spec, LSTMSpec) else zoneout[0]
    got = run(case.with_padding(np.nan), layer_norm=norms, zoneout=rates, return_carries=True)
    assert_close(got, research_reference.rnn(case, norms, zoneout))


@pytest.mark.parametrize("spec", [LSTMSpec(2, 4, reverse=True), GRUSpec(2, 4)])
def test_gradients_match_differences_of_numpy_despite_nan_in_the_padding(spec):
    case = rnn_cases.draw(spec, batch=4, steps=ALL_STEPS, dtype="float64")
    point = (case.params, case.inputs, case.carry, draw_norms(spec, np.float64))
    rng = np.random.default_rng(3)

    def random_like(tree):
        return jax.tree.map(lambda leaf: rng.standard_normal(leaf.shape), tree)

    def dot(tree, other):
        return sum(map(np.vdot, jax.tree.leaves(tree), jax.tree.leaves(other)))

    def reference(params, inputs, carry, norms):
        moved = case.replace(params=params, inputs=inputs, carry=carry)
        return research_reference.rnn(moved, norms, (0.2, 0.2))

    weights = random_like(reference(*point))

    def loss(params, inputs, carry, norms):
        options = {"zoneout": 0.2, "return_carries": True, "checkpoint_every": 5, **case.steps}
        result = research.rnn(spec, params, inputs, carry, layer_norm=norms, **options)
        return rnn_cases.inner(jax.tree.leaves(result), jax.tree.leaves(weights))

    with jax.enable_x64(True):
        poisoned = (case.params, case.with_padding(np.nan).inputs, *point[2:])
        gradients = jax.device_get(jax.jit(jax.grad(loss, (0, 1, 2, 3)))(*poisoned))
    assert not gradients[1][~case.real_steps()].any()
    for index, gradient in enumerate(gradients):
        direction = random_like(gradient)

        def moved_by(size, index=index, direction=direction):
            moved = jax.tree.map(lambda a, d: a + size * d, point[index], direction)
            return dot(reference(*point[:index], moved, *point[index + 1 :]), weights)

        slope = (moved_by(1e-6) - moved_by(-1e-6)) / 2e-6
        assert dot(gradient, direction) == pytest.approx(slope, rel=1e-6)


def test_init_layer_norm_starts_as_plain_standardization():
    (norm,) = jax.device_get(jax.jit(research.init_layer_norm)(LSTMSpec(3, 1)))
    assert [leaf.tolist() for leaf in norm] == [[1] * 4, [1] * 4, [1], [0]]


def test_time_major_with_two_batch_axes_flat_params_and_chunks():
    case = rnn_cases.draw(GRUSpec(3, 4), batch=6, steps=["mask", "resets"])
    norms = draw_norms(case.spec)

    def lay_out(array):
        return np.moveaxis(array.reshape(2, 3, *array.shape[1:]), 2, 0)

    moved = case.replace(
        params=jax.jit(jax_rnn.to_flat)(case.spec, case.params),
        inputs=lay_out(case.inputs),
        carry=(case.carry[0].reshape(2, 3, 4),),
        steps=jax.tree.map(lay_out, case.steps),
    )
    options = {"time_major": True, "return_carries": True, "checkpoint_every": 2}
    ((final,),), *timed = research_reference.rnn(case, norms)
    want = final.reshape(2, 3, 4), jax.tree.map(lay_out, timed)
    assert_close(run(moved, layer_norm=norms, **options), want)


@pytest.mark.parametrize("batch, time", [(2, 0), (0, 3)])
def test_no_steps_or_no_rows(batch, time):
    case = rnn_cases.draw(LSTMSpec(3, 2), batch, time, ["mask"])
    options = {"layer_norm": draw_norms(case.spec), "zoneout": 0.1, "dropout_key": KEY}
    carry, outputs, carries = run(case, return_carries=True, **options)
    chex.assert_trees_all_equal(carry, case.carry)
    assert outputs.shape == carries[0].c.shape == (batch, time, 2)


def test_half_types_keep_a_float32_state():
    spec, params = rnn_cases.sum_cell()
    params = jax.tree.map(lambda w: w.astype(jax.numpy.bfloat16), params)
    inputs = np.full((1000, 1), 0.01, jax.numpy.bfloat16)
    call = jax.jit(functools.partial(research.rnn, spec, params, inputs, return_carries=True))
    (final,), outputs, (carries,) = call()
    assert (final.dtype, outputs.dtype, carries.dtype) == ("float32", "bfloat16", "float32")
    assert final.item() == pytest.approx(10, rel=2e-3)  # Adding in bfloat16 stalls at 4.
    (final,), _, (carries,) = jax.eval_shape(call, (np.zeros(1, np.float16),))
    assert final.dtype == carries.dtype == "float16"


def test_steps_add_up_to_a_sequence():
    case = rnn_cases.draw(LSTMSpec(3, 4, 2), time=2)
    case = case.with_steps(mask=[[1, 1], [1, 0], [1, 1]], resets=[[0, 1], [0, 0], [0, 0]])
    norms, carry = draw_norms(case.spec), case.carry
    step = jax.jit(functools.partial(research.step, case.spec, case.params, zoneout=0.2))
    for t in range(2):
        flags = {"mask": case.steps["mask"][:, t], "reset": case.steps["resets"][:, t]}
        carry, y = step(carry, case.inputs[:, t], layer_norm=norms, **flags)
    final, outputs, _ = research_reference.rnn(case, norms, (0.2, 0.2))
    assert_close((carry, y), (final, outputs[:, 1]))


def test_zoneout_keeps_or_updates_each_unit_at_its_rate():
    case = rnn_cases.draw(LSTMSpec(3, 16), batch=8, time=30)
    _, outputs, (carries,) = run(case, zoneout=(0.6, 0.2), dropout_key=KEY, return_carries=True)
    np.testing.assert_array_equal(outputs, carries.h)
    after = np.stack(carries, axis=2)  # [batch, time, 2, units]
    before = np.concatenate([np.stack(case.carry[0], axis=1)[:, None], after[:, :-1]], axis=1)
    advance = functools.partial(research_reference.cell_step, case.spec, case.params[0], None)
    updated = np.array([list(map(advance, *row)) for row in zip(before, case.inputs, strict=True)])
    held = after == before
    assert_close(after, np.where(held, before, updated))
    np.testing.assert_allclose(held.mean((0, 1, 3)), [0.6, 0.2], atol=0.03)
    assert held.all(axis=2).mean() == pytest.approx(0.6 * 0.2, abs=0.03)
    for axis in (0, 1, 3):  # No mask is shared between rows, steps or units.
        assert np.diff(held, axis=axis).mean() > 0.3


@pytest.mark.parametrize(
    "spec, normalized",
    [
        (LSTMSpec(2, 3), False),
        (GRUSpec(2, 3), False),
        (GRUSpec(2, 3), True),
        (ElmanSpec(2, 3), False),
    ],
)
def test_variational_dropout_holds_one_mask_a_row(spec, normalized):
    """Of all possible masks on `x` and `h`, one must explain every step of a row."""
    case, norms = rnn_cases.draw(spec, batch=10, time=4), draw_norms(spec) if normalized else None
    rates = {"input_dropout": 0.2, "recurrent_dropout": 0.4}
    _, outputs = run(case, layer_norm=norms, dropout_key=KEY, **rates)

    def explains(b, kept):
        state = [part[b] for part in research_reference.as_state(case.carry[0])]
        for x, y in zip(case.inputs[b], outputs[b], strict=True):
            state = research_reference.cell_step(
                spec, case.params[0], norms and norms[0], state, x * kept[:2] / 0.8, kept[2:] / 0.6
            )
            if not np.allclose(state[-1], y, atol=1e-5):
                return False
        return True

    candidates = np.array(list(itertools.product([0, 1], repeat=5)))
    found = [[kept for kept in candidates if explains(b, kept)] for b in range(10)]
    assert [len(masks) for masks in found] == [1] * 10
    kept = np.concatenate(found)
    assert len(np.unique(kept[:, :2], axis=0)) > 1 and len(np.unique(kept[:, 2:], axis=0)) > 1
    assert kept[:, :2].mean() > kept[:, 2:].mean()


@pytest.mark.parametrize("scanned", [False, True])
def test_the_specs_dropout_is_that_of_rnn(scanned):
    case = rnn_cases.draw(ElmanSpec(3, 4, 3, dropout=0.5), steps=["seq_lengths"])
    want = rnn_cases.infer(case, "xla", dropout_key=KEY)
    assert_close(run(case, dropout_key=KEY, return_carries=scanned)[:2], want)


def test_without_a_key_nothing_is_dropped():
    case = rnn_cases.draw(GRUSpec(3, 2, 2, dropout=0.5), steps=ALL_STEPS)
    got = run(case, input_dropout=0.5, recurrent_dropout=0.5)
    assert_close(got, rnn_cases.expected(case).values)


@pytest.mark.parametrize("time_major", [False, True])
def test_variational_dropout_alone(time_major):
    drop = jax.jit(research.variational_dropout, static_argnames=["rate", "time_major"])
    dropped = np.asarray(drop(KEY, np.ones((30, 30, 50), np.float16), 0.75, time_major=time_major))
    assert dropped.dtype == np.float16
    assert np.unique(dropped).tolist() == [0, 4]
    assert (dropped == 0).mean() == pytest.approx(0.75, abs=0.04)
    varies = [np.diff(dropped, axis=axis).any() for axis in range(3)]
    assert varies == [not time_major, time_major, True]


def test_drop_connect_changes_only_the_recurrent_matrices():
    spec = GRUSpec(3, 20, bidirectional=True)
    params = rnn_cases.draw(spec).params

    @jax.jit
    def call():
        flat = research.drop_connect(KEY, spec, jax_rnn.to_flat(spec, params), 0.25)
        trees = (research.drop_connect(KEY, spec, params, rate) for rate in (0.25, 0, 1))
        return jax_rnn.from_flat(spec, flat), *trees

    from_flat, dropped, unchanged, all_dropped = jax.device_get(call())
    chex.assert_trees_all_equal((from_flat, unchanged), (dropped, params))
    assert not all_dropped[0].w_hh.any()
    kept = [cell.w_hh != 0 for cell in dropped]
    assert np.mean(kept) == pytest.approx(0.75, abs=0.03)
    assert not np.array_equal(*kept)
    want = [cell._replace(w_hh=cell.w_hh * k / 0.75) for cell, k in zip(params, kept, strict=True)]
    assert_close(dropped, want)


def test_drop_connect_and_input_dropout_keep_the_fused_kernel():
    case = rnn_cases.draw(LSTMSpec(3, 4, 2))

    def loss(params):
        params = research.drop_connect(KEY, case.spec, params, 0.5)
        options = {"input_dropout": 0.3, "dropout_key": KEY, "implementation": "cpu"}
        return research.rnn(case.spec, params, case.inputs, **options)[1].sum()

    lowered = jax.jit(jax.grad(loss)).trace(case.params).lower(lowering_platforms=("cpu",))
    assert any("backward" in name for name in rnn_cases.kernel_calls(lowered))
    assert "dot_general" not in lowered.as_text()


GRU_NORMS = draw_norms(GRUSpec(3, 2))


@pytest.mark.parametrize(
    "spec, options, error, message",
    [
        (GRUSpec(3, 2), {"zoneout": (0.1, 0.2)}, ValueError, "`zoneout` must be rank 0"),
        (LSTMSpec(3, 2), {"zoneout": (0.1, 1.2)}, ValueError, "`zoneout` must be a probability"),
        (GRUSpec(3, 2), {"input_dropout": -0.1}, ValueError, "`input_dropout`"),
        (GRUSpec(3, 2), {"recurrent_dropout": "0.1"}, TypeError, "`recurrent_dropout`"),
        (GRUSpec(3, 2), {"epsilon": 0}, ValueError, "`epsilon`"),
        (GRUSpec(3, 2), {"dropout_key": 0}, TypeError, "`dropout_key`"),
        (GRUSpec(3, 2), {"layer_norm": True}, TypeError, "init_layer_norm"),
        (GRUSpec(3, 2, 2), {"layer_norm": GRU_NORMS}, ValueError, "1 entries.*2 cells"),
        (LSTMSpec(3, 2), {"layer_norm": GRU_NORMS}, ValueError, r"scale_ih` has shape \(6,\)"),
        (ElmanSpec(3, 2), {"layer_norm": GRU_NORMS}, TypeError, "LSTMSpec or a GRUSpec"),
        (GRUSpec(3, 2), {"zoneout": 0.1, "implementation": "cudnn"}, ValueError, "no `zoneout`"),
        (GRUSpec(3, 2), {"zoneout": 0.1, "seq_lengths": [9, 0, 0]}, ValueError, "`seq_lengths`"),
    ],
)
def test_wrong_arguments_are_refused(spec, options, error, message):
    case = rnn_cases.draw(spec)
    with pytest.raises(error, match=message):
        research.rnn(spec, case.params, case.inputs, **options)


def test_wrong_arguments_of_the_other_functions_are_refused():
    case = rnn_cases.draw(GRUSpec(3, 2))
    with pytest.raises(ValueError, match="forward only"):
        research.step(GRUSpec(3, 2, reverse=True), case.params, None, case.inputs[:, 0])
    with pytest.raises(ValueError, match=r"`x` has shape \(3, 5\)"):
        research.step(case.spec, case.params, None, case.inputs[..., 0])
    with pytest.raises(ValueError, match=r"`inputs` has shape \(3,\)"):
        research.variational_dropout(KEY, case.inputs[0, 0], 0.5)
    with pytest.raises(ValueError, match="`rate`"):
        research.drop_connect(KEY, case.spec, case.params, 50)


def test_vmap_and_export_with_symbolic_sizes():
    case = rnn_cases.draw(GRUSpec(3, 4), steps=["seq_lengths"])
    norms = draw_norms(case.spec)

    def one_row(inputs, carry, length):
        options = {"layer_norm": norms, "seq_lengths": length, "return_carries": True}
        return research.rnn(case.spec, case.params, inputs, carry, **options)

    arguments = (case.inputs, case.carry, case.steps["seq_lengths"])
    shapes = jax.export.symbolic_args_specs(arguments, ("b, t, _", "b, _", "b"))
    exported = jax.export.export(jax.jit(jax.vmap(one_row)))(*shapes)
    assert_close(exported.call(*arguments), research_reference.rnn(case, norms))
