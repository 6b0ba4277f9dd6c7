"""Both major versions of NVRTC compile the zoo for each kind of card, with no spills."""

import concurrent.futures
import functools
import os
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import jax_rnn
from jax_rnn._backends import cuda
from jax_rnn._backends.cuda import cards, nvrtc
from jax_rnn._backends.cuda.nvrtc import Binary, CompileError, Nvrtc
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


@functools.cache
def first_choices(card, function, *types):
    """The kernels that the planner tries first for a gradient, and their layouts."""
    runtime, layouts = cuda.Persistent.runtime, []
    with (
        mock.patch.dict(os.environ, JAX_RNN_CUDA_DEVICE=card),
        mock.patch.object(runtime, "source", layouts.append),
        mock.patch.object(runtime, "compile", return_value=Binary(b"", 0)),
    ):
        function(*types).lower(lowering_platforms=("cuda",))
    assert len(layouts) == 2
    return [(runtime.source(layout), layout) for layout in layouts]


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


def assert_compile(major, card, kernels):
    compiler, card = Nvrtc(major), cards.KNOWN[card]
    assert compiler.version.startswith(f"{major}.")
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        compile_for_card = functools.partial(compiler.compile, capability=card.capability)
        binaries = list(pool.map(compile_for_card, (source for source, _ in kernels)))
    assert all(binary.image.startswith(b"\x7fELF") for binary in binaries)
    assert [binary.spilled_bytes for binary in binaries] == [0] * len(kernels)
    assert all(layout.shared_bytes <= card.shared_bytes for _, layout in kernels)


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("major", [12, 13])
def test_the_zoo(major, card):
    kernels = [first_choices(card, of_zoo, make, *CARDS[card]) for make in cell_zoo.CELLS]
    assert_compile(major, card, [kernel for pair in kernels for kernel in pair])


@pytest.mark.parametrize(
    "major, card, spec, dtype",
    [
        (12, "a100", jax_rnn.LSTMSpec(64, 1024), "float32"),
        (13, "h100", jax_rnn.LSTMSpec(64, 1024), "float32"),
        (13, "l40", jax_rnn.GRUSpec(64, 1024), "float16"),
        (12, "h100", jax_rnn.GRUSpec(64, 512), "bfloat16"),
    ],
)
def test_wide_layers(major, card, spec, dtype):
    assert_compile(major, card, first_choices(card, of_spec, spec, dtype))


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
