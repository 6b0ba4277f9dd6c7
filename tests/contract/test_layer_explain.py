"""`explain` says what runs, and why nothing faster does."""

import inspect

import jax
import pytest
import rnn_cases as cases

import jax_rnn
from jax_rnn import GRUSpec, LSTMSpec


def explain(case, **options):
    line = jax_rnn.explain(case.spec, case.params, case.inputs, case.carry, **case.steps, **options)
    assert "\n" not in line
    return line


def test_it_takes_the_arguments_of_rnn():
    ours, theirs = (inspect.signature(f).parameters for f in (jax_rnn.explain, jax_rnn.rnn))
    assert list(ours.values()) == [*theirs.values(), ours["verbose"]]


def test_a_named_implementation_is_named(implementation):
    line = explain(cases.draw(GRUSpec(3, 5)), implementation=implementation)
    assert line.startswith(implementation)


@cases.on("cpu")
@pytest.mark.parametrize(
    "spec, dtype, start, reason",
    [
        (LSTMSpec(3, 5, peephole=True, cell_clip=1.0), "float32", "cpu", ""),
        (GRUSpec(3, 5), "bfloat16", "cpu", ""),
        (GRUSpec(3, 5), "float64", "hoisted", "float64"),
        (LSTMSpec(3, 9, proj_size=2), "float32", "cpu", "proj_size"),
        (GRUSpec(3, 9, reset_after=False), "float32", "cpu", "reset_after"),
        (GRUSpec(3, 9, gate_fn=jax.nn.hard_sigmoid), "float32", "cpu", "gate_fn"),
        (LSTMSpec(3, 5, activation_fn=jax.nn.relu), "float32", "cpu", "activation_fn"),
    ],
)
def test_it_describes_the_default_truly(implementation, spec, dtype, start, reason):
    case = cases.draw(spec, steps=cases.STEP_ARGUMENTS, dtype=dtype)
    with jax.enable_x64(dtype == "float64"):
        line = explain(case)
        assert line.startswith(start) and reason in line
        assert bool(cases.kernel_calls(cases.infer.lower(case, None))) == (start == "cpu")
        assert ("compiled" in line) == bool(reason and start == "cpu")
        if start == "hoisted":
            with pytest.raises(ValueError, match=reason):
                explain(case, implementation=implementation)


@cases.on("cpu")
def test_it_works_while_tracing(implementation):
    lines, case = [], cases.draw(GRUSpec(3, 5), steps=["seq_lengths"])
    jax.eval_shape(lambda case: lines.append(explain(case)), case)
    assert lines == [explain(case)]
