"""What reaches cuDNN, and what the handlers do when cuDNN objects."""

import concurrent.futures
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rnn_cases as cases
from cudnn.stand_in import counting, fault, read

import jax_rnn
from jax_rnn import ElmanSpec, GRUSpec, LSTMSpec
from jax_rnn._backends.cudnn import algorithms, calls
from jax_rnn._backends.cudnn.calls import Algorithm, Buffers, Job
from jax_rnn._backends.cudnn.runtime import Gpu

CALLS = ("inference_calls", "training_calls", "backward_data_calls", "backward_weights_calls")
STACK = LSTMSpec(3, 4, 3, bidirectional=True)
# An error in a computation that has run before may surface as either.
RUNTIME_ERRORS = (jax.errors.JaxRuntimeError, ValueError)


def finished(function, *arguments, **options):
    return jax.block_until_ready(function(*arguments, **options))


@pytest.mark.parametrize("steps, syncs", [((), 0), (("seq_lengths",), 1)])
def test_a_stack_is_one_call_a_pass_and_waits_only_for_lengths(steps, syncs):
    case = cases.draw(STACK, steps=steps)
    with counting(*CALLS, "syncs") as counts:
        finished(cases.infer, case, "cudnn")
    assert list(counts.values()) == [1, 0, 0, 0, syncs]
    with counting(*CALLS, "syncs") as counts:
        finished(cases.train, case, "cudnn")
    assert list(counts.values()) == [0, 1, 1, 1, 2 * syncs]


def test_repeated_calls_reuse_the_handle_and_the_layout_check_and_leak_nothing():
    case = cases.draw(STACK)
    finished(cases.train, case, "cudnn")
    with counting(
        "handles", "layout_queries", "descriptors_made", "descriptors_destroyed"
    ) as counts:
        finished(cases.train, case, "cudnn")
    assert counts["handles"] == counts["layout_queries"] == 0
    assert counts["descriptors_made"] == counts["descriptors_destroyed"] > 0


def test_threads_never_share_a_handle():
    case = cases.draw(LSTMSpec(8, 24), 8, 60, ("seq_lengths",))
    expected = finished(cases.train, case, "cudnn")
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for outcome in pool.map(lambda _: finished(cases.train, case, "cudnn"), range(12)):
            jax.tree.map(np.testing.assert_array_equal, outcome, expected)


def test_an_unwanted_weight_gradient_is_not_computed():
    case = cases.draw(GRUSpec(3, 4))
    gradient = jax.jit(jax.grad(cases.loss(case, "cudnn"), 1))
    with counting(*CALLS) as counts:
        d_inputs = finished(gradient, case.params, case.inputs, case.carry)
    assert list(counts.values()) == [0, 1, 1, 0]
    cases.assert_gradients_close(d_inputs, cases.expected(case).gradients[1])


@pytest.mark.parametrize(
    "options, copied", [({}, False), ({"bias": False}, True), ({"forget_bias": 1.0}, True)]
)
def test_the_flat_vector_is_copied_only_to_add_biases(options, copied):
    case = cases.draw(LSTMSpec(3, 4, 2, **options))
    flat = jax.jit(jax_rnn.to_flat)(case.spec, case.params)
    values = finished(cases.infer, case.replace(params=flat), "cudnn")
    assert (read("last_weights") != flat.unsafe_buffer_pointer()) == copied
    cases.assert_close(values, cases.expected(case).values)


@pytest.mark.parametrize(
    "precision, dtype, math",
    [
        (None, "float32", 0),
        ("tensorfloat32", "float32", 0),
        ("highest", "float32", 3),
        ("BF16_BF16_F32_X6", "float32", 3),
        ("highest", "float16", 1),
    ],
)
def test_tf32_follows_the_precision_where_the_call_is_traced(precision, dtype, math):
    case = cases.draw(ElmanSpec(3, 4), dtype=dtype)

    @jax.jit
    def run(inputs):
        with jax.default_matmul_precision(precision):
            return jax_rnn.rnn(case.spec, case.params, inputs, implementation="cudnn")

    finished(run, case.inputs)
    assert read("last_math") == math


SMALL_H, STATIC, STANDARD = "PERSIST_STATIC_SMALL_H", "PERSIST_STATIC", "STANDARD"


@pytest.mark.parametrize(
    "spec, dtype, batch, lengths, algorithms",
    [
        (LSTMSpec(3, 128, 2), "float32", 5, False, SMALL_H),
        (LSTMSpec(3, 128, 2), "float32", 5, True, STANDARD),
        (LSTMSpec(3, 128, proj_size=8), "float32", 5, False, STANDARD),
        (GRUSpec(3, 192), "bfloat16", 5, False, f"{SMALL_H} ({STANDARD} for gradients)"),
        (GRUSpec(3, 193), "float32", 5, False, STANDARD),
        (ElmanSpec(3, 256), "float32", 5, False, SMALL_H),
        (LSTMSpec(128, 768), "float16", 16, False, STATIC),
        (LSTMSpec(128, 768), "float16", 15, False, STANDARD),
        (LSTMSpec(128, 768), "float32", 16, False, STANDARD),
        (LSTMSpec(128, 768, 2), "float16", 16, False, STANDARD),
        (GRUSpec(128, 768), "float16", 16, False, STANDARD),
        (ElmanSpec(128, 896), "float16", 96, False, STANDARD),
    ],
)
def test_explain_names_the_algorithm(spec, dtype, batch, lengths, algorithms):
    flat, inputs = (
        np.zeros(jax_rnn.params_size(spec), jnp.dtype(dtype)),
        (batch, 4, spec.input_size),
    )
    line = jax_rnn.explain(
        spec,
        flat,
        np.zeros(inputs, flat.dtype),
        seq_lengths=np.ones(batch, int) if lengths else None,
        implementation="cudnn",
    )
    assert line.startswith(f"cudnn: cuDNN 92900, {algorithms}, {dtype}")


@pytest.mark.parametrize("gpu", [Gpu((7, 5), 132), Gpu((8, 6), 132), Gpu((8, 0), 56)])
def test_the_static_algorithm_needs_every_gpu_to_suit_it(gpu):
    gpus = [Gpu((9, 0), 132), gpu]
    assert not algorithms.candidates(LSTMSpec(128, 768), np.dtype("float16"), False, gpus)


@pytest.mark.parametrize(
    "hidden, steps, packed", [(200, (), True), (200, ("seq_lengths",), False), (4, (), False)]
)
def test_rows_are_called_packed_exactly_when_padded_mode_is_off(hidden, steps, packed):
    cases.assert_matches_reference(cases.draw(GRUSpec(3, hidden), steps=steps), "cudnn")
    assert read("last_packed") == packed


def test_the_static_algorithm_computes_the_same():
    case = cases.draw(ElmanSpec(128, 512), 8, 2, dtype="float16")
    cases.assert_matches_reference(case, "cudnn")
    assert read("last_algorithm") == Algorithm.PERSIST_STATIC


# The handlers remember what cuDNN did with a shape, so each fault has its own batch size.
@pytest.mark.parametrize(
    "name, batch, to_standard, repeated_forward, reason",
    [
        ("refuse_persistent_query", 11, 1, 0, "TempSpaceSizes: .*NOT_SUPPORTED.*persistent_query"),
        ("refuse_persistent_forward", 12, 1, 0, "Forward: .*NOT_SUPPORTED.*persistent_forward"),
        ("refuse_persistent_backward", 13, 0, 1, "BackwardData_v8: .*persistent_backward"),
        ("large_persistent_reserve", 14, 1, 0, r"a reserve of 10\d{5} bytes, and ours has \d+"),
        ("large_reserve", 15, 1, 1, r"a reserve of 10\d{5} bytes, and ours has \d+"),
    ],
)
def test_fallbacks_give_the_same_numbers_and_say_why(
    kernel, name, batch, to_standard, repeated_forward, reason
):
    case = cases.draw(LSTMSpec(2, 3, 2), batch)
    for _ in range(2):
        with fault(name), counting("to_standard", "repeated_forward") as counts:
            outcome = finished(cases.train, case, "cudnn")
        assert counts == {"to_standard": to_standard, "repeated_forward": repeated_forward}
        assert re.search(reason, kernel.runtime.last_fallback())
        cases.assert_outcome(outcome, cases.expected(case))


def test_a_reserve_is_read_by_the_algorithm_that_wrote_it():
    case = cases.draw(GRUSpec(2, 3), 16)
    with fault("refuse_persistent_forward"):
        values, pull_back = jax.vjp(
            cases.layer(case, "cudnn"), case.params, case.inputs, case.carry
        )
        jax.block_until_ready(values)
    cases.assert_gradients_close(pull_back(case.cotangent), cases.expected(case).gradients)


@pytest.mark.parametrize(
    "name, hidden, text",
    [
        ("fail_forward", 4, r"cudnnRNNForward: CUDNN_STATUS_EXECUTION_FAILED \(failed: .*fail_for"),
        ("fail_driver", 4, r"cuStreamSynchronize: invalid resource handle \(code 400\)"),
        ("no_memory", 4, r"out of device memory for \d+ bytes"),
        # A layout is checked once, so these need networks of their own.
        ("pad_weights", 21, r"unknown weight layout: it takes 2185 bytes, and ours takes 2184"),
        ("move_biases", 22, r"unknown weight layout: bias 0 of cell 0 is at another offset"),
    ],
)
def test_errors_reach_python_with_their_text(name, hidden, text):
    case = cases.draw(ElmanSpec(3, hidden), steps=("seq_lengths",))
    with fault(name), pytest.raises(RUNTIME_ERRORS, match=text):
        finished(cases.infer, case, "cudnn")
    cases.assert_close(cases.infer(case, "cudnn"), cases.expected(case).values)


JOB = Job(GRUSpec(2, 3), Algorithm.STANDARD, False)
BUFFERS = Buffers(
    np.ones((4, 5, 2), "f4"), np.ones(63, "f4"), (np.ones((1, 5, 3), "f4"),), np.ones(5, "i4")
)


@pytest.mark.parametrize(
    "change, text",
    [
        ({"x": np.ones((4, 5, 2), "i4")}, "x is not float16"),
        ({"weights": np.ones(63, "f2")}, "w has the wrong type or shape"),
        ({"weights": np.ones(62, "f4")}, "it takes 252 bytes, and ours takes 248"),
        ({"states": (np.ones((1, 4, 3), "f4"),)}, "h has the wrong type or shape"),
        ({"states": (), "lengths": None}, "h is missing"),
        ({"lengths": np.ones(4, "i4")}, "lengths has the wrong type or shape"),
        ({"lengths": np.zeros(5, "i4")}, "cudnnRNNForward: CUDNN_STATUS_BAD_PARAM"),
        ({"x": np.ones((65_536, 5, 2), "f4")}, "CUDNN_STATUS_NOT_SUPPORTED"),
    ],
)
def test_the_handlers_check_their_buffers(change, text):
    with pytest.raises(RUNTIME_ERRORS, match=text):
        finished(calls.forward, JOB, BUFFERS._replace(**change), training=False)


def test_the_stand_in_spoils_the_reserve_and_the_handler_insists_on_an_alias(monkeypatch):
    y, states, reserve = calls.forward(JOB, BUFFERS, training=True)
    ffi_call, reserves = jax.ffi.ffi_call, []

    def backward(reserve):
        return finished(calls.backward, JOB, BUFFERS, y, reserve, y, states, for_weights=True)

    def keep_reserve(*arguments, **options):
        def call(*operands, **attributes):
            results = ffi_call(*arguments, **options)(*operands, **attributes)
            reserves.append(results[0])
            return results

        return call

    monkeypatch.setattr(jax.ffi, "ffi_call", keep_reserve)
    jax.tree.map(np.testing.assert_array_equal, backward(reserve), backward(reserve))
    with pytest.raises(RUNTIME_ERRORS, match="reserve_is_from_the_previous_stage"):
        backward(reserves[0])
    monkeypatch.setattr(jax.ffi, "ffi_call", lambda *arguments, **_: ffi_call(*arguments))
    with pytest.raises(RUNTIME_ERRORS, match="must be aliased"):
        backward(reserve)
