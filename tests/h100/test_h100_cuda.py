"""What XLA's GPU compiler makes of the generated kernel, for one H100 and for four."""

import re

import jax
import numpy as np
import pytest
from h100.compiler import compile_for_h100
from h100.test_h100_layers import (
    KINDS,
    ROWS,
    STEPS,
    arguments,
    assert_rows_stay_on_their_devices,
    four,
    loss,
)

import jax_rnn
from jax_rnn import GRUSpec, LSTMSpec

STACK = LSTMSpec(80, 128, 2, bidirectional=True)


def sweeps(program):
    assert program.loops == []
    return [name.removeprefix("jax_rnn_cuda_") for name in program.kernel_calls]


@pytest.mark.parametrize(
    "spec, dtype, link",
    [
        (STACK, "float32", ""),
        (GRUSpec(64, 1024), "bfloat16", "_with_mail"),
        (jax_rnn.MinGRUSpec(64, 256), "float32", ""),
    ],
)
def test_a_gradient_has_two_calls_a_layer_and_no_loop(spec, dtype, link, monkeypatch):
    monkeypatch.setenv("JAX_RNN_PREFER", "cuda")
    program = compile_for_h100(jax.grad(loss(spec)), *arguments(spec, dtype, ("resets", "mask")))
    assert sweeps(program) == sorted([f"backward{link}", f"forward{link}"] * spec.num_layers)


@KINDS
def test_four_devices_each_run_their_own_rows(kind):
    placed = arguments(STACK, steps=("resets",), mesh=four(kind))
    program = compile_for_h100(jax.grad(loss(STACK, implementation="cuda")), *placed)
    assert sweeps(program) == ["backward"] * 2 + ["forward"] * 2
    assert re.search(rf"f32\[2,{ROWS // 4},{STEPS},128\].*jax_rnn_cuda_forward", program.hlo)
    assert_rows_stay_on_their_devices(program)


def test_an_ensemble_is_one_launch():
    spec = GRUSpec(16, 64)
    flat, inputs, steps = arguments(spec)
    members = jax.vmap(jax.grad(loss(spec, implementation="cuda")), (0, None, None))
    program = compile_for_h100(members, np.zeros((5, *flat.shape), "f"), inputs, steps)
    assert sweeps(program) == ["backward", "forward"]


@pytest.mark.parametrize("time_major", [False, True])
def test_a_linear_scan_reads_its_arrays_where_they_lie(time_major, monkeypatch):
    monkeypatch.setenv("JAX_RNN_PREFER", "cuda")
    a = np.zeros((ROWS, STEPS, 96), np.float32)
    program = compile_for_h100(lambda *ab: jax_rnn.linear_scan(*ab, time_major=time_major), a, a)
    assert sweeps(program) == ["infer"]
    assert not re.search(r"\[[\d,]*(64,50|50,64),96\]\S* (transpose|copy|fusion)\(", program.hlo)
