"""The places where keeping the contract takes work around cuDNN."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rnn_cases as cases

import jax_rnn
from jax_rnn import ElmanSpec, GRUSpec, LSTMSpec


@pytest.mark.parametrize(
    "spec, steps",
    [
        (GRUSpec(3, 4, 2, reverse=True), ()),
        (GRUSpec(3, 4, 2, reverse=True), ("seq_lengths",)),
        (LSTMSpec(3, 4, 2, reverse=True), ("seq_lengths", "mask")),
        (LSTMSpec(3, 4, 2, bidirectional=True, proj_size=2), ("mask",)),
        (LSTMSpec(3, 4, 2, bidirectional=True, bias=False, forget_bias=1.5), ("seq_lengths",)),
    ],
)
def test_rearranged_rows_match_the_reference(spec, steps):
    for seed in range(3):
        case = cases.draw(spec, 5, 6, steps, seed=seed).with_padding(np.nan)
        desired = cases.expected(case)
        case.cotangent[1][~case.real_steps()] = np.nan
        cases.assert_outcome(cases.train(case, "cudnn"), desired)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_an_empty_row_keeps_its_float32_carry_under_a_half_type(dtype):
    case = cases.draw(GRUSpec(3, 4), 2, 3, dtype=dtype).with_steps(seq_lengths=[3, 0])
    wide = cases.draw(case.spec, 2, 3)
    case = case.replace(carry=wide.carry, cotangent=(wide.cotangent[0], case.cotangent[1]))
    (carry, _), (_, _, d_carry) = cases.train(case, "cudnn")
    np.testing.assert_array_equal(carry[0][1], case.carry[0][1])
    np.testing.assert_array_equal(d_carry[0][1], case.cotangent[0][0][1])


def test_nan_in_an_empty_rows_carry_reaches_no_gradient():
    case = cases.draw(LSTMSpec(3, 4), 2, 3).with_steps(seq_lengths=[2, 0])
    desired = cases.expected(case).gradients
    for leaf in jax.tree.leaves(case.carry):
        leaf[1] = np.nan
    cases.assert_gradients_close(cases.train(case, "cudnn").gradients, desired)


def test_both_directions_and_gradients_past_65535_steps():
    spec, params = cases.sum_cell((1.0, 1.0), bidirectional=True)
    lengths = np.array([65_540, 3])

    def ends(inputs):
        carry, outputs = jax_rnn.rnn(
            spec, params, inputs, seq_lengths=lengths, implementation="cudnn"
        )
        return sum(carry).sum(), outputs

    gradient, outputs = jax.jit(jax.grad(ends, has_aux=True))(jnp.ones((2, 65_540, 1)))
    counts = np.arange(1, 65_541)
    np.testing.assert_array_equal(outputs[0], np.stack([counts, counts[::-1]], axis=1))
    np.testing.assert_array_equal(outputs[1, :4], [[1, 3], [2, 2], [3, 1], [0, 0]])
    np.testing.assert_array_equal(gradient[..., 0], 2 * (counts <= lengths[:, None]))


def test_queued_calls_with_different_lengths_equal_their_blocking_runs():
    batches = [cases.draw(LSTMSpec(3, 4), 5, 9, ("seq_lengths",), seed=seed) for seed in range(24)]
    queued = [cases.train(case, "cudnn") for case in batches]
    for case, outcome in zip(batches, queued, strict=True):
        alone = jax.block_until_ready(cases.train(case, "cudnn"))
        jax.tree.map(np.testing.assert_array_equal, outcome, alone)
    cases.assert_outcome(queued[-1], cases.expected(batches[-1]))


def test_a_loss_on_a_slice_of_the_outputs_equals_the_scans():
    case = cases.draw(GRUSpec(3, 5))

    def gradients(implementation):
        def loss(*arguments):
            return jnp.square(cases.layer(case, implementation)(*arguments)[1][:, 1:4:2, 2:]).sum()

        return jax.jit(jax.grad(loss, (0, 1, 2)))(case.params, case.inputs, case.carry)

    with jax.default_matmul_precision("highest"):
        cases.assert_gradients_close(gradients("cudnn"), gradients("xla"))


@pytest.mark.parametrize(
    "spec, options, reason",
    [
        (LSTMSpec(3, 4, peephole=True), {}, "no `peephole`"),
        (LSTMSpec(3, 4, proj_size=2, proj_clip=1.0), {}, "no `proj_clip`"),
        (LSTMSpec(3, 4, cell_clip=0.4), {}, "not `cell_clip`"),
        (LSTMSpec(3, 4, proj_size=4), {}, "`proj_size` below"),
        (LSTMSpec(3, 4, proj_size=5), {}, "`proj_size` below"),
        (LSTMSpec(3, 4, gate_fn=jax.nn.hard_sigmoid), {}, "no `gate_fn`"),
        (GRUSpec(3, 4, activation_fn=jax.nn.relu), {}, "no `activation_fn`"),
        (GRUSpec(3, 4, reset_after=False), {}, "reset_after=True"),
        (ElmanSpec(3, 4), {"resets": np.zeros((3, 5), bool)}, "no `resets`"),
    ],
)
def test_what_cudnn_cannot_express_is_handed_on(kernel, monkeypatch, spec, options, reason):
    case = cases.draw(spec)
    with pytest.raises(ValueError, match=reason):
        jax_rnn.rnn(spec, case.params, case.inputs, **options, implementation="cudnn")
    monkeypatch.setattr("jax_rnn._backends.cpu.KERNEL", kernel)
    monkeypatch.setattr("jax_rnn._backends.cpu.EMITTER", None)
    line = jax_rnn.explain(spec, case.params, case.inputs, **options)
    assert line.startswith("hoisted") and reason in line


@dataclasses.dataclass(frozen=True)
class WideSpec(GRUSpec):
    """It has all the fields of a GRU."""


@dataclasses.dataclass(frozen=True)
class BareSpec:
    """It has none."""


@pytest.mark.parametrize("spec", [WideSpec(3, 4), BareSpec()], ids=["subclass", "unrelated"])
def test_any_other_type_of_spec_is_refused_by_name(kernel, spec):
    reason = kernel.refusal(types.SimpleNamespace(spec=spec))
    assert reason == f"cuDNN has no cell for `{type(spec).__name__}`"
