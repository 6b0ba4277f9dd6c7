"""Direct calls of the CPU handlers: a wrong buffer is an error, never a stray read or write."""

import jax
import numpy as np
import pytest
import rnn_cases

import jax_rnn
from jax_rnn._backends import cpu

SPEC = jax_rnn.LSTMSpec(3, 5, bidirectional=True, peephole=True)
TARGETS = ("jax_rnn_cpu_infer", "jax_rnn_cpu_forward", "jax_rnn_cpu_backward")


@pytest.fixture(scope="module")
def calls():
    """For each target, the argument types, result types and attributes of a real call."""
    case, found = rnn_cases.draw(SPEC, 2, 4, ("mask", "resets")), {}
    ffi_call = jax.ffi.ffi_call

    def recording(target, results):
        def call(*arguments, **attributes):
            types = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in arguments]
            found[target] = (types, list(results), attributes)
            return ffi_call(target, results)(*arguments, **attributes)

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax.ffi, "ffi_call", recording)
        packed = case.replace(params=jax_rnn.pack(SPEC, case.params, dtype="int8"))
        rnn_cases.infer.lower(packed, "cpu")
        found["packed"] = found.pop(TARGETS[0])
        for run in (rnn_cases.infer, rnn_cases.train):
            jax.jit(lambda case, run=run: run(case, "cpu")).lower(case)
    return found


def launch(target, arguments, results, attributes):
    values = [np.zeros(a.shape, a.dtype) for a in arguments]
    call = jax.ffi.ffi_call(target, results)
    return jax.block_until_ready(jax.jit(lambda *a: call(*a, **attributes))(*values))


def assert_refused(message, *call):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"CPU kernel: .*{message}"):
        launch(*call)


@pytest.mark.parametrize("target", TARGETS)
def test_the_recorded_call_runs(calls, target):
    assert not np.any(launch(target, *calls[target])[0])


@pytest.mark.parametrize("target", TARGETS[1:])
def test_every_buffer_has_its_shape_checked(calls, target):
    arguments, results, attributes = calls[target]
    for index, buffer in enumerate(arguments + results):
        changed = arguments + results
        shape = (*buffer.shape[:-1], buffer.shape[-1] - 1)
        changed[index] = jax.ShapeDtypeStruct(shape, buffer.dtype)
        split = len(arguments)
        assert_refused("has shape", target, changed[:split], changed[split:], attributes)


@pytest.mark.parametrize(
    "shape, dtype, message",
    [
        ((1, 2, 4, 3), np.float16, "inputs has the wrong element type"),
        ((2, 4, 3), np.float32, r"inputs has shape \[2, 4, 3\], but needs rank 4"),
        ((1, 0, 4, 3), np.float32, "inputs is empty"),
    ],
)
def test_wrong_inputs_are_named(calls, shape, dtype, message):
    arguments, results, attributes = calls[TARGETS[0]]
    wrong = [jax.ShapeDtypeStruct(shape, dtype), *arguments[1:]]
    assert_refused(message, TARGETS[0], wrong, results, attributes)


def test_buffers_are_counted(calls):
    arguments, results, attributes = calls[TARGETS[0]]
    assert_refused("h is missing", TARGETS[0], arguments[:-1], results, attributes)
    assert_refused("too many", TARGETS[0], arguments, results + results[:1], attributes)


def test_the_backward_pass_of_several_steps_needs_the_outputs(calls):
    arguments, results, attributes = calls[TARGETS[2]]
    bit = 1 << (3 + 9 * SPEC.num_directions)
    index = (int(attributes["arguments"]) & (bit - 1)).bit_count()
    without = arguments[:index] + arguments[index + 1 :]
    attributes = {**attributes, "arguments": attributes["arguments"] - bit}
    assert_refused("outputs is missing", TARGETS[2], without, results, attributes)


@pytest.mark.parametrize(
    "name, value, message",
    [
        ("cell", 4, "cell"),
        ("cell", 1, "w_ih"),
        ("directions", 3, "directions"),
        ("results", 0, "missing"),
        ("format", 3, "format"),
        ("format", 2, "needs packed weights"),
        ("packed_units", 5, "needs rank 2"),
    ],
)
def test_attributes_are_checked(calls, name, value, message):
    arguments, results, attributes = calls[TARGETS[0]]
    assert_refused(message, TARGETS[0], arguments, results, {**attributes, name: np.int64(value)})


def test_packed_buffers_are_checked(calls):
    arguments, results, attributes = calls["packed"]
    assert not np.any(launch(TARGETS[0], arguments, results, attributes)[0])
    for index, buffer in enumerate(arguments):
        changed = list(arguments)
        changed[index] = buffer.update(shape=(*buffer.shape[:-1], buffer.shape[-1] + 4))
        assert_refused("has shape|fits no cell", TARGETS[0], changed, results, attributes)
    for name, value in (("format", 1), ("packed_units", 4), ("packed_units", 2**30)):
        assert_refused(
            "matrices", TARGETS[0], arguments, results, {**attributes, name: np.int64(value)}
        )
    assert_refused("fits no cell", TARGETS[0], arguments, results, {**attributes, "balanced": True})
    assert_refused("only for inference", TARGETS[1], arguments, results, attributes)


@pytest.mark.parametrize("isa", cpu.instruction_sets())
def test_activations_are_accurate_to_a_few_last_places(isa):
    magnitudes = np.concatenate([np.geomspace(1e-30, 80, 4000), np.linspace(0, 12, 4000)])
    x = np.float32([*magnitudes, *-magnitudes, 1e30, -1e30, np.nan]).reshape(-1, 1, 1)
    zero, one = np.zeros((1, 1), np.float32), np.ones((1, 1), np.float32)
    elman = jax_rnn.ElmanSpec(1, 1, bias=False), (jax_rnn.CellParams(one, zero),)
    # With n = 0 and h = 1, a GRU outputs its update gate.
    weights = jax_rnn.CellParams(np.float32([[0], [1], [0]]), np.zeros((3, 1), np.float32))
    gru = jax_rnn.GRUSpec(1, 1, bias=False), (weights,)
    with cpu.forced(isa):
        tanh = np.asarray(jax_rnn.rnn(*elman, x, implementation="cpu")[1])
        ones = (np.ones((len(x), 1), np.float32),)
        sigmoid = np.asarray(jax_rnn.rnn(*gru, x, ones, implementation="cpu")[1])
    exact = x.astype(np.float64)
    np.testing.assert_allclose(tanh, np.tanh(exact), rtol=4e-7)
    with np.errstate(over="ignore"):
        # Rounding x / ln(2) costs a relative error that grows with |x|, where the result is tiny.
        np.testing.assert_allclose(sigmoid, 1 / (1 + np.exp(-exact)), rtol=4e-7, atol=1e-9)
