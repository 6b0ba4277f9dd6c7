"""The default in a process that also has an accelerator, where each platform gets a branch."""

import jax
import pytest
import rnn_cases

from jax_rnn import GRUSpec, LSTMSpec
from jax_rnn._backends import choice, cudnn


@pytest.mark.parametrize("other", ["cuda", "tpu"])
def test_the_cpu_keeps_its_kernel(monkeypatch, other):
    backends = {**choice.backend.backends(), other: None}
    monkeypatch.setattr(choice.backend, "backends", lambda: backends)
    monkeypatch.setattr(cudnn.KERNEL, "unavailable", lambda: None)
    case = rnn_cases.draw(LSTMSpec(3, 4, 2), steps=("seq_lengths",))
    gradient = jax.jit(jax.grad(rnn_cases.loss(case, None), (0, 1, 2)))
    arguments = case.params, case.inputs, case.carry
    with jax.default_device(jax.devices("cpu")[0]):
        assert "jax_rnn_cpu_backward" in gradient.lower(*arguments).as_text()
        expected = rnn_cases.expected(case).gradients
        rnn_cases.assert_close(gradient(*arguments), expected, rnn_cases.TOLERANCES["float32"][1])


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_lowering_for_a_platform_without_a_kernel_gives_the_scan(platform):
    case = rnn_cases.draw(GRUSpec(3, 4), steps=("resets",))
    traced = jax.jit(jax.grad(rnn_cases.loss(case, None))).trace(
        case.params, case.inputs, case.carry
    )
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "stablehlo.while" in text and "custom_call @jax_rnn" not in text
