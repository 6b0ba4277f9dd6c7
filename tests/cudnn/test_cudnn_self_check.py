"""Nothing runs on cuDNN until it has matched the reference on the device."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rnn_cases as cases
from cudnn import stand_in
from cudnn.stand_in import counting, fault, read

import jax_rnn
from jax_rnn import ElmanSpec, GRUSpec, LSTMSpec
from jax_rnn._backends import cpu, cudnn
from jax_rnn._backends.cudnn import check, reference
from jax_rnn._backends.cudnn.calls import Algorithm, Job
from jax_rnn._backends.cudnn.check import Verdict
from jax_rnn._backends.cudnn.kernel import _warn_once
from jax_rnn._backends.cudnn.runtime import Gpu
from jax_rnn._transforms.kernel import Operands, Results, warn_once

RELU, LSTM = ElmanSpec(3, 4, nonlinearity="relu"), LSTMSpec(3, 4)


@pytest.fixture(autouse=True)
def kernel(kernel, monkeypatch):
    """A kernel that has checked nothing yet, and is the default one, as on a GPU."""
    fresh = stand_in.new_kernel(self_check=True)
    monkeypatch.setattr(cudnn, "KERNEL", fresh)
    monkeypatch.setattr(cpu, "KERNEL", fresh)
    warn_once.cache_clear()
    _warn_once.cache_clear()
    return fresh


def train(case, implementation=None):
    """`cases.train`, lowered afresh."""
    run = jax.jit(functools.partial(cases.train.__wrapped__, implementation=implementation))
    return jax.block_until_ready(run(case))


@pytest.mark.parametrize(
    "spec, dtype, algorithm",
    [
        (RELU, "bfloat16", Algorithm.STANDARD),
        (RELU, "float16", Algorithm.PERSIST_STATIC),
        (LSTM, "bfloat16", Algorithm.PERSIST_STATIC_SMALL_H),
        (LSTM, "float16", Algorithm.STANDARD),
        (ElmanSpec(3, 4, bidirectional=True), "float64", Algorithm.STANDARD),
        (LSTMSpec(3, 4, proj_size=2), "bfloat16", Algorithm.STANDARD),
    ],
)
def test_a_right_library_passes(kernel, spec, dtype, algorithm):
    with counting("backward_weights_calls") as counts:
        assert kernel.self_check.verdict(Job(spec, algorithm, False), jnp.dtype(dtype)) == Verdict()
    assert counts["backward_weights_calls"] > 0
    assert read("last_algorithm") == algorithm


def test_the_default_runs_cudnn_after_one_check():
    case = cases.draw(GRUSpec(3, 4))
    with counting("training_calls") as counts:
        cases.assert_outcome(train(case), cases.expected(case))
    assert counts["training_calls"] > 1
    with counting("training_calls") as counts:
        train(cases.draw(GRUSpec(2, 7, 3, reverse=True, bias=False), 2, 9, ("seq_lengths",)))
    assert counts["training_calls"] == 1


@pytest.mark.parametrize(
    "name, spec, dtype, text",
    [
        ("swap_gates", GRUSpec(3, 4), "float32", "STANDARD.*differs by"),
        ("fail_forward", GRUSpec(3, 4), "float32", "CUDNN_STATUS_EXECUTION_FAILED"),
        ("swap_gates", LSTM, "bfloat16", "differs by"),
        ("halve_weight_gradients", LSTM, "bfloat16", r"gradients.weights.*differs by 0.5"),
    ],
)
def test_a_wrong_library_is_never_used(name, spec, dtype, text):
    case = cases.draw(spec, dtype=dtype)
    with fault(name):
        with pytest.warns(RuntimeWarning, match=text):
            outcome = train(case)
        with pytest.raises(ValueError, match=text):
            train(case, "cudnn")
    cases.assert_outcome(outcome, cases.expected(case), dtype)
    line = jax_rnn.explain(spec, case.params, case.inputs)
    assert line.startswith("hoisted") and "failed its self-check" in line


def test_a_wrong_persistent_algorithm_leaves_the_standard_one_in_use():
    case = cases.draw(GRUSpec(3, 4))
    with fault("wrong_persistent"):
        with pytest.warns(RuntimeWarning, match="does without.*SMALL_H.*differs by"):
            line = jax_rnn.explain(case.spec, case.params, case.inputs)
        for implementation in (None, "cudnn"):
            with counting("backward_weights_calls") as counts:
                cases.assert_outcome(train(case, implementation), cases.expected(case))
            assert counts["backward_weights_calls"] == 1
            assert read("last_algorithm") == Algorithm.STANDARD
    assert line.startswith("cudnn: cuDNN 92900, STANDARD") and "SMALL_H) failed" in line


def test_a_lack_of_memory_is_raised_and_not_remembered():
    """A fall back to the scan would let a later backward pass read a reserve of zeros."""
    case = cases.draw(GRUSpec(3, 4))
    gradient = jax.jit(jax.grad(cases.loss(case, None), (0, 1, 2)))
    arguments = case.params, case.inputs, case.carry
    with fault("no_memory"), pytest.raises(check._RUNTIME_ERRORS, match="out of device memory"):
        gradient(*arguments)
    cases.assert_gradients_close(gradient(*arguments), cases.expected(case).gradients)
    line = jax_rnn.explain(case.spec, *arguments)
    assert line.startswith("cudnn: cuDNN 92900, PERSIST_STATIC_SMALL_H")


def test_an_error_that_comes_once_is_no_fault(kernel):
    with fault("fail_forward_once"):
        verdict = kernel.self_check.verdict(Job(RELU, Algorithm.STANDARD, False), np.dtype("f4"))
        assert read("fail_forward_once") == 0
    assert verdict == Verdict()


def test_a_relu_that_loses_nan_runs_only_when_cudnn_is_named():
    case = cases.draw(RELU)
    spoiled = case.replace(inputs=np.full_like(case.inputs, np.nan))
    with fault("lose_nan"):
        with pytest.warns(RuntimeWarning, match="slower impl.*loses a NaN"):
            assert np.isnan(train(spoiled).values[1]).all()
        with pytest.warns(RuntimeWarning, match="loses a NaN.*Only implementation"):
            jax_rnn.explain(RELU, case.params, case.inputs, implementation="cudnn")
        with counting("backward_weights_calls") as counts:
            cases.assert_outcome(train(case, "cudnn"), cases.expected(case))
    assert counts["backward_weights_calls"] == 1


def test_the_check_compiles_only_cudnns_calls(kernel, caplog):
    """A scan's gradient would add seconds to the first call on a GPU."""
    job = Job(GRUSpec(3, 4, bidirectional=True), Algorithm.STANDARD, True)
    jax.config.update("jax_log_compiles", True)  # For all threads.
    try:
        assert kernel.self_check.verdict(job, np.dtype("f4")) == Verdict()
    finally:
        jax.config.update("jax_log_compiles", False)
    assert re.findall(r"Compiling (?:jit\()?(\w+)", caplog.text) == ["_with_cudnn"] * 2


@pytest.mark.parametrize("steps", [(), ("seq_lengths", "mask")], ids=["full", "ragged"])
@pytest.mark.parametrize(
    "spec",
    [
        LSTMSpec(3, 5, 2, bidirectional=True),
        LSTMSpec(3, 5, 3, proj_size=2),
        GRUSpec(3, 5, 2, bidirectional=True),
        ElmanSpec(3, 5, 2),
        ElmanSpec(3, 5, bidirectional=True, nonlinearity="relu"),
    ],
)
def test_its_reference_agrees_with_the_contracts(spec, steps):
    def flatten(params):
        parts = [cell[k] for kinds in ((0, 1, 4), (2, 3)) for cell in params for k in kinds]
        return np.concatenate([part.ravel() for part in parts if part is not None])

    case = cases.draw(spec, 4, 6, steps, dtype="float64")
    operands = Operands(flatten(case.params), case.inputs, case.carry, case.real_steps(), None)
    values, (d_params, *others) = cases.expected(case)
    got = reference.run(spec, operands, Results(*case.cotangent))
    cases.assert_outcome(got, (values, (flatten(d_params), *others)), "float64")


def test_an_algorithm_that_the_check_could_not_run_is_not_used():
    case = cases.draw(ElmanSpec(3, 4))  # The handlers remember the refusal, so no other test may.
    with fault("refuse_persistent_forward"):
        line = jax_rnn.explain(case.spec, case.params, case.inputs)
    assert re.search(", STANDARD, .*SMALL_H was declined: .*refuse_persistent_forward", line)
    cases.assert_outcome(train(case), cases.expected(case))
    assert read("last_algorithm") == Algorithm.STANDARD


def test_the_check_runs_under_strict_global_settings():
    strict = {
        "jax_debug_nans": True,
        "jax_numpy_rank_promotion": "raise",
        "jax_numpy_dtype_promotion": "strict",
        "jax_transfer_guard": "disallow",
    }
    before = {name: jax.config.values[name] for name in strict}
    try:
        for name, value in strict.items():
            jax.config.update(name, value)
        verdict = cudnn.KERNEL.self_check.verdict(
            Job(RELU, Algorithm.STANDARD, False), np.dtype("f2")
        )
    finally:
        for name, value in before.items():
            jax.config.update(name, value)
    assert verdict == Verdict()


@pytest.mark.parametrize(
    "name, value, text",
    [("version", 91200, "needs cuDNN 9.13"), ("gpus", [Gpu((7, 5), 40)], "capability 8.0")],
)
def test_bfloat16_needs_a_new_enough_library_and_gpu(kernel, name, value, text):
    setattr(kernel.runtime, name, value)
    case = cases.draw(RELU, dtype="bfloat16")
    assert text in jax_rnn.explain(RELU, case.params, case.inputs)


def test_a_single_step_goes_to_the_scan_by_default():
    case = cases.draw(RELU, time=1)
    assert "single step" in jax_rnn.explain(RELU, case.params, case.inputs)


def test_arrays_past_32_bit_sizes_are_refused():
    spec = LSTMSpec(1, 1024)
    arguments = [(jax_rnn.params_size(spec),), (1024, 512, 1)]
    run = jax.jit(functools.partial(jax_rnn.rnn, spec, implementation="cudnn"))
    with pytest.raises(ValueError, match="2147483648 elements"):
        run.lower(*(jax.ShapeDtypeStruct(shape, "float32") for shape in arguments))
