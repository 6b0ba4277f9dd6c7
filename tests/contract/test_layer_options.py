"""Every option of every spec, in every implementation, against the reference."""

import jax
import numpy as np
import pytest
import rnn_cases as cases

from jax_rnn import ElmanSpec, GRUSpec, LSTMSpec

CUSTOM = {"gate_fn": jax.nn.hard_sigmoid, "activation_fn": jax.nn.soft_sign}
OPTIONS = {
    "lstm": LSTMSpec(3, 5),
    "lstm-reverse-forget_bias": LSTMSpec(3, 5, reverse=True, forget_bias=1.5),
    "lstm-no_bias-forget_bias": LSTMSpec(3, 5, bias=False, forget_bias=-0.5),
    "lstm-stack-bidirectional": LSTMSpec(3, 5, 2, bidirectional=True),
    "lstm-cell_clip": LSTMSpec(3, 5, cell_clip=0.4),
    "lstm-peephole-cell_clip": LSTMSpec(3, 5, peephole=True, cell_clip=0.4),
    "lstm-projection-stack": LSTMSpec(3, 5, 2, proj_size=2),
    "lstm-proj_clip": LSTMSpec(3, 5, proj_size=3, proj_clip=0.1),
    "lstm-functions": LSTMSpec(3, 5, peephole=True, **CUSTOM),
    "gru": GRUSpec(3, 5),
    "gru-no_bias-bidirectional": GRUSpec(3, 5, bias=False, bidirectional=True),
    "gru-stack-reverse": GRUSpec(3, 5, 3, reverse=True),
    "gru-reset_before": GRUSpec(3, 5, reset_after=False),
    "gru-functions": GRUSpec(3, 5, **CUSTOM),
    "elman": ElmanSpec(3, 5),
    "elman-relu-stack-bidirectional": ElmanSpec(3, 5, 2, nonlinearity="relu", bidirectional=True),
}


@pytest.mark.parametrize("name", OPTIONS)
def test_option_matches_reference_or_is_refused(implementation, name):
    case = cases.draw(OPTIONS[name], steps=["seq_lengths"]).with_padding(np.nan)
    cases.assert_served_as_documented(case, implementation)


@cases.on(None)
@pytest.mark.parametrize(
    "spec",
    [
        LSTMSpec(3, 5, bidirectional=True, proj_size=2, peephole=True, proj_clip=0.2, **CUSTOM),
        GRUSpec(3, 5, bidirectional=True, reset_after=False),
    ],
    ids=["lstm", "gru"],
)
def test_default_serves_what_no_kernel_does(implementation, spec):
    case = cases.draw(spec, steps=cases.STEP_ARGUMENTS).with_padding(np.nan)
    cases.assert_outcome(cases.train(case, implementation), cases.expected(case))


@pytest.mark.parametrize("kind", cases.SPECS)
def test_full_length_from_the_default_carry(implementation, kind):
    case = cases.draw(cases.SPECS[kind](3, 5)).replace(carry=None)
    cases.assert_matches_reference(case, implementation)


@pytest.mark.parametrize("wanted", range(3), ids=["params", "inputs", "carry"])
@cases.on("cpu", "cudnn", "hoisted")
def test_one_gradient_alone(implementation, wanted):
    """A kernel may skip the products that nobody asks for, but not a lower layer's."""
    case = cases.draw(GRUSpec(3, 5, 2), steps=["seq_lengths"])
    gradient = jax.jit(jax.grad(cases.loss(case, implementation), wanted))
    got = gradient(case.params, case.inputs, case.carry)
    cases.assert_gradients_close(got, cases.expected(case).gradients[wanted])


@pytest.mark.parametrize("part", ["c", "h", "outputs"])
@cases.on("cpu", "cudnn", "hoisted")
def test_loss_on_one_result_alone(implementation, part):
    """The other results' cotangents reach the backward pass as symbolic zeros."""
    case = cases.draw(LSTMSpec(3, 5, 2), steps=["seq_lengths"])

    def pick(result):
        return result[1][:, 1:3, ::2] if part == "outputs" else getattr(result[0][1], part)

    def loss(*args):
        return (pick(cases.layer(case, implementation)(*args)) * pick(case.cotangent)).sum()

    cotangent = jax.tree.map(np.zeros_like, case.cotangent)
    pick(cotangent)[...] = pick(case.cotangent)
    got = jax.jit(jax.grad(loss, (0, 1, 2)))(case.params, case.inputs, case.carry)
    cases.assert_gradients_close(got, cases.expected(case.replace(cotangent=cotangent)).gradients)


@pytest.mark.parametrize("name", ["lstm", "gru", "elman"])
@pytest.mark.parametrize("scale", [1e2, 1e30])
def test_saturated_gates_stay_finite(implementation, name, scale):
    case = cases.draw(OPTIONS[name], steps=["seq_lengths"])
    # One large feature, so that no sum cancels and float32 can match the reference.
    case = case.replace(inputs=case.inputs * np.float32([scale, 1, 1]))
    got = cases.train(case, implementation)
    cases.assert_close(got.values, cases.expected(case).values)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(got.gradients))


def test_small_values_keep_their_relative_accuracy(implementation):
    """A tanh built as 2 * sigmoid(2x) - 1 is right to 1e-7 and still loses these entirely."""
    case = cases.draw(ElmanSpec(3, 5, bias=False)).replace(carry=None)
    case = case.replace(inputs=case.inputs * np.float32(1e-9))
    _, outputs = cases.infer(case, implementation)
    cases.assert_close(np.asarray(outputs) * 1e9, cases.run_reference(case).outputs * 1e9)


@pytest.mark.parametrize("name", OPTIONS)
def test_reference_gradients_match_finite_differences(name):
    """The other tests' gradients come from the reference, so this carries over to them."""
    case = cases.draw(OPTIONS[name], 4, 5, cases.STEP_ARGUMENTS, dtype="float64")
    arguments = jax.tree.leaves((case.params, case.inputs, case.carry))
    gradients = jax.tree.leaves(cases.expected(case).gradients)
    rng = np.random.default_rng(1)

    def loss():
        values = jax.tree.leaves(cases.run_reference(case)[:2])
        return sum(map(np.vdot, values, jax.tree.leaves(case.cotangent)))

    for argument, gradient in zip(arguments, gradients, strict=True):
        direction = rng.standard_normal(argument.shape)
        argument += 1e-6 * direction
        above = loss()
        argument -= 2e-6 * direction
        below = loss()
        argument += 1e-6 * direction
        assert (above - below) / 2e-6 == pytest.approx(np.vdot(gradient, direction), 1e-6, 1e-7)
