"""The shipped kernel, with no stand-in, on a machine that need not have a GPU."""

import ctypes
import shutil

import jax
import pytest
import rnn_cases as cases
from cudnn import stand_in

import jax_rnn
from jax_rnn._backends import choice, cudnn, library
from jax_rnn._backends.cudnn.runtime import BACKWARD, FORWARD, INFER, Runtime


@pytest.fixture(autouse=True)
def kernel(kernel, monkeypatch):
    runtime = Runtime()
    runtime.devices = []
    monkeypatch.setattr(cudnn, "KERNEL", cudnn.CudnnKernel(runtime))
    return cudnn.KERNEL


def calls(function, case, platform="cuda"):
    traced = jax.jit(function).trace(case.params, case.inputs, case.carry)
    return cases.kernel_calls(traced.lower(lowering_platforms=(platform,)))


@pytest.mark.parametrize("steps", [(), ("seq_lengths",)])
@pytest.mark.parametrize(
    "kind, dtype", [("lstm", "float32"), ("gru", "bfloat16"), ("elman", "float16")]
)
def test_lowering_for_cuda_holds_one_custom_call_a_pass(kind, dtype, steps):
    case = cases.draw(cases.SPECS[kind](3, 4, 3, bidirectional=True), steps=steps, dtype=dtype)
    assert calls(cases.layer(case, "cudnn"), case) == [INFER]
    assert calls(jax.grad(cases.loss(case, "cudnn")), case) == [FORWARD, BACKWARD]


def test_the_default_is_cudnn_on_cuda_and_only_there(monkeypatch):
    backends = {**choice.backend.backends(), "cuda": None}
    monkeypatch.setattr(choice.backend, "backends", lambda: backends)
    case = cases.draw(jax_rnn.LSTMSpec(3, 4, 2))
    gradient = jax.grad(cases.loss(case, None))
    assert calls(gradient, case) == [FORWARD, BACKWARD]
    assert not [name for name in calls(gradient, case, "cpu") if "cudnn" in name]


def test_running_it_on_the_cpu_raises():
    case = cases.draw(jax_rnn.GRUSpec(3, 4))
    with pytest.raises(ValueError, match="platform cuda, not cpu"):
        jax_rnn.rnn(case.spec, case.params, case.inputs, implementation="cudnn")


def test_a_missing_or_old_library_is_named_and_can_be_tried_again(kernel, tmp_path):
    runtime, host = kernel.runtime, stand_in.host()._name
    runtime.devices = jax.devices("cpu")
    runtime.handlers = ctypes.CDLL(shutil.copy(library.load("cudnn")._name, tmp_path))
    missing, other = str(tmp_path / "absent.so"), runtime.handlers._name
    for runtime.libraries, text in [
        ((missing, host), f"cannot load {missing}"),
        ((host, missing), f"cannot load {missing}"),
        ((other, host), f"{other} lacks cudnnGetVersion"),
    ]:
        assert text in kernel.unavailable()
    runtime.libraries = (host, host)
    assert kernel.unavailable() is None
    assert runtime.version == 92900
