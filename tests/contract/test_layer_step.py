"""`step`: one time step, as a scan body."""

import functools

import jax
import numpy as np
import pytest
import rnn_cases as cases

import jax_rnn
from jax_rnn import GRUSpec, LSTMSpec


def scan_steps(case, implementation):
    def run(params, inputs, carry):
        step = functools.partial(jax_rnn.step, case.spec, params, implementation=implementation)
        flags = {name.removesuffix("s"): value.T for name, value in case.steps.items()}
        carry, outputs = jax.lax.scan(
            lambda carry, xs: step(carry, xs[0], **xs[1]), carry, (inputs.swapaxes(0, 1), flags)
        )
        return carry, outputs.swapaxes(0, 1)

    values, pullback = jax.vjp(run, case.params, case.inputs, case.carry)
    return values, pullback(case.cotangent)


@pytest.mark.parametrize("kind", cases.SPECS)
def test_scanning_step_matches_reference(implementation, kind):
    case = cases.draw(cases.SPECS[kind](3, 5, 2))
    cases.assert_outcome(
        jax.jit(scan_steps, static_argnums=1)(case, implementation), cases.expected(case)
    )


@cases.on("xla", "cpu", "hoisted", None)
def test_scanning_step_with_masks_and_resets(implementation):
    case = cases.draw(LSTMSpec(3, 5, 2, peephole=True), 6, 7, ["mask", "resets"])
    # A lone step has no later step to move a skipped reset to.
    mask, resets = case.steps.values()
    case = case.with_steps(mask=mask, resets=resets & mask).with_padding(np.nan)
    cases.assert_outcome(
        jax.jit(scan_steps, static_argnums=1)(case, implementation), cases.expected(case)
    )


@cases.on("xla", "cpu", "hoisted", None)
def test_four_steps_by_hand(implementation):
    step = functools.partial(jax_rnn.step, *cases.sum_cell(), implementation=implementation)
    carry, outputs = (np.float32([10]),), []
    for x, reset in zip([1, 2, 3, 4], [False, False, True, False], strict=True):
        carry, y = step(carry, np.float32([x]), reset=reset)
        outputs.append(y.item())
    assert outputs == [11, 13, 3, 7]


@cases.on("xla", "cpu", "hoisted", None)
def test_a_skipped_step_passes_the_carry_through_even_with_a_reset(implementation):
    step = functools.partial(jax_rnn.step, *cases.sum_cell(), implementation=implementation)
    (h,), y = step((np.float32([10]),), np.float32([np.nan]), mask=False, reset=True)
    assert (h.item(), y.item()) == (10, 0)


@pytest.mark.parametrize("batch_shape", [(), (2, 3), (0,)], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_partial_step_is_a_scan_body(implementation, batch_shape, dtype):
    spec = LSTMSpec(3, 5, 2)
    params = cases.draw(spec, dtype=dtype).params
    body = functools.partial(jax_rnn.step, spec, params, implementation=implementation)
    _, outputs = jax.eval_shape(
        lambda xs: jax.lax.scan(body, jax_rnn.zero_carry(spec, batch_shape), xs),
        jax.ShapeDtypeStruct((7, *batch_shape, 3), dtype),
    )
    assert (outputs.shape, outputs.dtype.name) == ((7, *batch_shape, 5), dtype)


@cases.on(None)
def test_step_takes_flat_parameters_under_vmap(implementation):
    case = cases.draw(GRUSpec(3, 5), time=1)
    flat = np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(case.params)])
    step = jax.vmap(functools.partial(jax_rnn.step, case.spec, flat))
    carry, outputs = cases.expected(case).values
    cases.assert_close(jax.jit(step)(case.carry, case.inputs[:, 0]), (carry, outputs[:, 0]))


@cases.on(None)
@pytest.mark.parametrize("shared", [True, False], ids=["shared_weights", "ensemble"])
def test_gradients_of_a_step_under_vmap(implementation, shared):
    """A single step's weight gradients take a path of their own."""
    members = [cases.draw(GRUSpec(3, 5), 4, 1, ["mask", "resets"], seed=seed) for seed in range(3)]
    members = [m.replace(params=members[0].params) if shared else m for m in members]
    members = [member.with_padding(np.nan) for member in members]
    stacked = cases.stack(members).replace(**({"params": members[0].params} if shared else {}))
    axes = cases.Case(stacked.spec, None if shared else 0, 0, 0, 0, 0)
    got = jax.jit(jax.vmap(lambda case: scan_steps(case, implementation), (axes,)))(stacked)
    cases.assert_outcome(got, cases.stack([cases.expected(member) for member in members]))


@pytest.mark.parametrize("option", ["bidirectional", "reverse"])
def test_step_refuses_a_spec_that_reads_the_future(option):
    case = cases.draw(GRUSpec(3, 5, **{option: True}))
    with pytest.raises(ValueError, match=option):
        jax_rnn.step(case.spec, case.params, case.carry, case.inputs[:, 0])


@cases.on("xla")
@pytest.mark.parametrize(
    "spec",
    [LSTMSpec(3, 27, proj_size=24), GRUSpec(3, 24, 2), GRUSpec(3, 24, reset_after=False)],
    ids=["projected", "stack", "reset_before"],
)
def test_scanning_step_with_many_more_units_than_rows(implementation, spec):
    case = cases.draw(spec, 3, 4, ["mask"]).with_padding(np.nan)
    cases.assert_outcome(
        jax.jit(scan_steps, static_argnums=1)(case, implementation), cases.expected(case)
    )
    twice = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), case)
    mapped = jax.jit(jax.vmap(lambda one: scan_steps(one, implementation)))(twice)
    cases.assert_outcome(jax.tree.map(lambda leaf: leaf[1], mapped), cases.expected(case))
