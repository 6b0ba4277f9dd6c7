"""When the generated kernel is used, and what happens when it cannot be."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rnn_cases
from cuda_kernel import simulation
from cuda_kernel.cells import arrays_of_gated, gated, normal, unrolled, with_gradients
from cudnn import stand_in

import jax_rnn
from jax_rnn._backends import cpu, cuda, cudnn
from jax_rnn._backends.cuda import nvrtc, planner, runtime
from jax_rnn._backends.cuda.layout import Link
from jax_rnn._backends.cuda.nvrtc import CompileError
from jax_rnn._compiler.compiled_loop import Compiler
from jax_rnn._transforms.kernel import warn_once


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """The CPU tries the backends that a GPU would."""
    monkeypatch.delenv("JAX_RNN_PREFER", raising=False)
    monkeypatch.setattr(cuda, "HAS_PASSED_ON_A_GPU", False)
    monkeypatch.setattr(cudnn, "KERNEL", stand_in.shared_kernel())
    for backend, platforms in ((cpu, ()), (cuda, ("cpu",)), (cudnn, ("cpu",))):
        monkeypatch.setattr(backend, "DEFAULT_ON", platforms)
    warn_once.cache_clear()


@pytest.fixture
def preferred(as_on_a_gpu, monkeypatch):
    monkeypatch.setenv("JAX_RNN_PREFER", "cuda")


def backends_of(spec, **options):
    """Whose custom calls a gradient has, once `explain` has said the same."""
    params, inputs = jax.eval_shape(lambda: jax_rnn.init(jax.random.key(0), spec)), normal(2, 4, 3)
    params = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), params)
    gradient = jax.grad(lambda p: jax_rnn.rnn(spec, p, inputs, **options)[1].sum())
    names = [call.split("_")[2] for call in rnn_cases.kernel_calls(jax.jit(gradient).lower(params))]
    assert jax_rnn.explain(spec, params, inputs, **options).startswith([*names, "hoisted"][0])
    return names


def explained(*arrays, **options):
    return jax_rnn.explain_unroll(functools.partial(gated, arrays[0]), *arrays[1:], **options)


RESETS = {"resets": np.eye(2, 4, dtype=bool)}


def test_it_is_opt_in_until_a_gpu_has_passed(as_on_a_gpu):
    assert backends_of(jax_rnn.GRUSpec(3, 8)) == ["cudnn"] * 2
    assert backends_of(jax_rnn.GRUSpec(3, 8), **RESETS) == []


def test_after_that_it_is_the_default_but_for_what_cudnn_does_faster(as_on_a_gpu, monkeypatch):
    monkeypatch.setattr(cuda, "HAS_PASSED_ON_A_GPU", True)
    monkeypatch.setattr(cuda, "AHEAD_OF_CUDNN_UP_TO", 8)
    assert backends_of(jax_rnn.GRUSpec(3, 8)) == ["cuda"] * 2
    assert backends_of(jax_rnn.GRUSpec(3, 9)) == ["cudnn"] * 2
    assert backends_of(jax_rnn.GRUSpec(3, 9), **RESETS) == ["cuda"] * 2


def test_one_setting_opts_a_program_in(preferred, monkeypatch):
    monkeypatch.setattr(cuda, "AHEAD_OF_CUDNN_UP_TO", 4)
    assert backends_of(jax_rnn.GRUSpec(3, 8, 2, bidirectional=True)) == ["cuda"] * 4
    monkeypatch.setenv("JAX_RNN_PREFER", "fast")
    with pytest.raises(ValueError, match="JAX_RNN_PREFER must be"):
        backends_of(jax_rnn.GRUSpec(3, 8))


def test_what_does_not_fit_goes_to_cudnn_or_the_hoisted_scan(preferred):
    spec = jax_rnn.LSTMSpec(3, 400, bidirectional=True)
    with (
        simulation.settings(multiprocessors=4),
        simulation.installed(None, simulation.new_emitter()),
    ):
        assert backends_of(spec) == ["cudnn"] * 2
        assert backends_of(spec, **RESETS) == []
        with pytest.raises(ValueError, match=r"2\.4 MiB of weights.* do not fit"):
            backends_of(spec, implementation="cuda")


def test_a_gradient_that_does_not_fit_is_handed_on_or_refused(preferred):
    def step(w, carry, x):
        for _ in range(10):
            carry = jnp.sin(carry * w + x)
        return carry, carry

    arrays = normal(4), normal(2, 4), normal(2, 3, 4)
    with mock.patch.object(planner.constants, "MOST_ELEMENTS", 50):
        assert rnn_cases.kernel_calls(jax.jit(unrolled(step, None)).lower(*arrays))
        assert not rnn_cases.kernel_calls(with_gradients(unrolled(step, None)).lower(*arrays))
        with pytest.raises(ValueError, match="in its gradient, the step is so long"):
            with_gradients(unrolled(step, "cuda")).lower(*arrays)


def test_an_export_is_handed_on(preferred):
    exported = jax.export.export(jax.jit(unrolled(gated, None)))(*arrays_of_gated())
    assert "jax_rnn_cuda" not in exported.mlir_module()


def test_an_old_card_is_a_reason(preferred):
    with (
        simulation.settings(major=7, minor=5),
        simulation.installed(None, simulation.new_emitter()),
    ):
        assert explained(*arrays_of_gated()).startswith("hoisted")
        with pytest.raises(ValueError, match=r"compute capability 7\.5"):
            explained(*arrays_of_gated(), implementation="cuda")


def test_without_a_card_or_a_compiler_the_error_says_what_to_do(monkeypatch):
    monkeypatch.setattr(cuda, "EMITTER", Compiler(cuda.Persistent, cuda.Persistent.unavailable))
    monkeypatch.setitem(vars(cuda.Persistent.runtime), "devices", [])
    monkeypatch.delenv("JAX_RNN_CUDA_DEVICE", raising=False)
    run = functools.partial(explained, *arrays_of_gated(), implementation="cuda")
    with pytest.raises(ValueError, match="no NVIDIA GPU, and JAX_RNN_CUDA_DEVICE"):
        run()
    monkeypatch.setenv("JAX_RNN_CUDA_DEVICE", "h1000")
    with pytest.raises(ValueError, match="must be one of a100"):
        run()
    monkeypatch.setenv("JAX_RNN_CUDA_DEVICE", "h100")
    monkeypatch.setattr(nvrtc, "_WHEEL_FOLDERS", {99: "absent"})
    monkeypatch.setattr(nvrtc, "find", nvrtc.find.__wrapped__)
    with pytest.raises(ValueError, match=r"NVRTC 99 does not load.*pip install"):
        run()


def test_a_plan_that_the_card_cannot_run_is_a_reason():
    with planner.forced(team=17, link=Link.CLUSTER), pytest.raises(ValueError, match="was forced"):
        explained(*arrays_of_gated(), implementation="cuda")


def test_a_slice_of_a_card_gets_the_clusters_that_it_has_room_for():
    arrays = arrays_of_gated(250, rows=1, steps=2)
    with jax.default_matmul_precision(None), simulation.settings(largest_cluster=4):
        line = explained(*arrays, implementation="cuda")
    assert int(line.split(", ")[1].split()[0]) <= 4 and "in a cluster" in line


class Spilling(simulation.HostRuntime):
    """Its kernels spill wherever `spills(text)` says so."""

    def __init__(self, spills):
        super().__init__()
        self.spills, self.texts = spills, []

    def compile(self, kernel):
        self.texts.append(kernel.text)
        return super().compile(kernel)._replace(spilled_bytes=8 * self.spills(self.texts))


def test_a_kernel_that_spills_is_planned_again_with_more_room():
    spilling = Spilling(lambda texts: len(texts) == 1)
    with simulation.installed("alone", simulation.new_emitter(spilling)):
        assert explained(*arrays_of_gated(150), implementation="cuda").startswith("cuda")
    assert len(set(spilling.texts)) == 2


@pytest.mark.parametrize("spills, calls", [(lambda _: True, 0), (lambda texts: len(texts) > 1, 1)])
def test_a_sweep_that_always_spills_is_handed_on(preferred, spills, calls):
    arrays = arrays_of_gated()
    with simulation.installed("alone", simulation.new_emitter(Spilling(spills))):
        with pytest.warns(RuntimeWarning, match="do not fit in the registers"):
            lowered = with_gradients(unrolled(gated, None)).lower(*arrays)
        assert len(rnn_cases.kernel_calls(lowered)) == calls
        assert "registers" in explained(*arrays)
    expected = with_gradients(unrolled(gated, "xla"))(*arrays)
    rnn_cases.assert_gradients_close(lowered.compile()(*arrays), expected)


def test_a_compiler_that_fails_is_a_reason():
    with (
        mock.patch.object(simulation.HostRuntime, "compile", side_effect=CompileError("no luck")),
        pytest.raises(ValueError, match="no luck"),
    ):
        unrolled(gated, "cuda")(*arrays_of_gated(13))


def test_a_link_that_fails_its_self_check_is_left_out(preferred):
    broken = simulation.HostRuntime(lambda text: text.replace("), kBytesSent)", "), 16)"))
    arrays = arrays_of_gated()
    with simulation.installed(None, simulation.new_emitter(broken, self_check=True)):
        with planner.forced(team=2), pytest.warns(RuntimeWarning, match="cluster link.* failed"):
            assert "through global memory" in explained(*arrays)
        with simulation.over("cluster"):
            assert explained(*arrays).startswith("hoisted")
            with pytest.raises(ValueError, match="failed its self-check"):
                unrolled(gated, "cuda")(*arrays)


def test_two_models_of_gpu_are_a_reason():
    two = simulation.HostRuntime()
    two.devices = [mock.Mock(device_kind=kind, local_hardware_id=0) for kind in ("A", "B")]
    with pytest.raises(runtime.library.Unavailable, match="both A and B"):
        two.card()


@pytest.mark.parametrize("words, is_cut", [(None, False), (20_000, True)])
def test_only_work_far_wider_than_the_gates_is_cut_into_chunks(words, is_cut):
    def step(w, h, x):
        h, _ = gated(w[0], h, x @ w[1])
        return h, h if words is None else jax.nn.logsumexp(h @ w[2], -1)

    shapes = ((64, 128), (4, 128), (64, words or 1)), (256, 64), (256, 4096, 4)
    types = jax.tree.map(
        lambda shape: jax.ShapeDtypeStruct(shape, jnp.float32),
        shapes,
        is_leaf=lambda s: type(s[0]) is int,
    )
    text = jax.jit(unrolled(step, "cuda")).lower(*types).as_text()
    assert ("stablehlo.while" in text) == is_cut and "jax_rnn_cuda_infer" in text
