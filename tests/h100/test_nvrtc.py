"""Both major versions of NVRTC compile the zoo for each kind of card, with no spills."""

import concurrent.futures
import functools
import os
from pathlib import Path

import jax
import numpy as np
import pytest

import jax_rnn
from jax_rnn._backends import cuda
from jax_rnn._backends.cuda import cards, kernel, nvrtc
from jax_rnn._backends.cuda.launch import launch
from jax_rnn._backends.cuda.nvrtc import CompileError, Nvrtc
from jax_rnn._backends.cuda.source import Source
from jax_rnn._backends.library import Unavailable

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).parents[2])
    from benchmarks import cell_zoo
    from benchmarks.contestant import by_unroll, gradient_of

# A card of each capability, with the rows, the units and the precision that it is given.
CARDS = {
    "a100": (1024, 128, None),
    "l40": (7, 100, "highest"),
    "h100": (64, 128, None),
    "rtx5090": (300, 320, None),
}


@pytest.fixture
def launched(monkeypatch, major, card):
    """The layouts of the kernels that are lowered to, with what the compiler made of each."""
    monkeypatch.setenv("JAX_RNN_CUDA_DEVICE", card)
    monkeypatch.setattr(nvrtc, "find", functools.partial(Nvrtc, major))
    assert nvrtc.find().version.startswith(f"{major}.")
    runtime, found = cuda.Persistent.runtime, []

    def noting_launch(built, *arguments):
        found.append((built.layout, runtime.compile(runtime.source(built.layout))))
        return launch(built, *arguments)

    monkeypatch.setattr(kernel, "launch", noting_launch)
    jax.clear_caches()
    return found


def of_zoo(make, rows, units, precision):
    cell = make(rows, 64, units)
    arrays = cell.params, np.zeros((8, rows, 64), np.float32), np.zeros((8, rows), bool)
    with jax.default_matmul_precision(precision):
        return jax.jit(gradient_of(functools.partial(by_unroll, cell, "cuda"))).trace(*arrays)


def of_spec(spec, dtype):
    def layer(flat, x, lengths):
        return jax_rnn.rnn(spec, flat, x, seq_lengths=lengths, implementation="cuda")[1]

    shapes = ((jax_rnn.params_size(spec),), dtype), ((64, 8, 64), dtype), ((64,), "int32")
    return jax.jit(gradient_of(layer)).trace(*(jax.ShapeDtypeStruct(*each) for each in shapes))


def assert_both_sweeps_fit(launched, card, gradients):
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda traced: traced.lower(lowering_platforms=("cuda",)), gradients))
    assert len(launched) == 2 * len(gradients)
    for layout, binary in launched:
        assert binary.image.startswith(b"\x7fELF") and binary.spilled_bytes == 0
        assert layout.shared_bytes <= cards.KNOWN[card].shared_bytes


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("major", [12, 13])
def test_the_zoo(launched, card):
    assert_both_sweeps_fit(launched, card, [of_zoo(make, *CARDS[card]) for make in cell_zoo.CELLS])


@pytest.mark.parametrize(
    "major, card, spec, dtype",
    [
        (12, "a100", jax_rnn.LSTMSpec(64, 1024), "float32"),
        (13, "h100", jax_rnn.LSTMSpec(64, 1024), "float32"),
        (13, "l40", jax_rnn.GRUSpec(64, 1024), "float16"),
        (12, "h100", jax_rnn.GRUSpec(64, 512), "bfloat16"),
    ],
)
def test_wide_layers(launched, card, spec, dtype):
    assert_both_sweeps_fit(launched, card, [of_spec(spec, dtype)])


def test_a_spill_is_seen_and_a_failure_is_explained():
    crowded = """extern "C" __global__ void __launch_bounds__(1024, 1) loop(volatile float* a) {
      float v[200];
      _Pragma("unroll") for (int i = 0; i < 200; ++i) v[i] = a[i];
      _Pragma("unroll") for (int i = 0; i < 200; ++i) a[i] = v[199 - i];
    }"""
    headers = (("unused.h", ""),)
    assert nvrtc.find().compile(Source(crowded, headers), (9, 0)).spilled_bytes > 0
    with pytest.raises(CompileError, match="nonsense"):
        nvrtc.find().compile(Source("nonsense;", headers), (9, 0))


def test_a_newer_card_gets_the_cubin_of_its_family_or_a_reason():
    assert Nvrtc(12).architecture((12, 7)) == 121
    with pytest.raises(Unavailable, match=r"does not know compute capability 30\.0"):
        Nvrtc(12).architecture((30, 0))
