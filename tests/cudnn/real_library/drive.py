"""Runs the shipped handlers against the real libcudnn with no GPU, and prints a JSON report.

The handle is a fake, so this runs in a process of its own. No numbers are computed.
"""

import ctypes
import json
import random
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from cudnn import stand_in
from cudnn.real_library import wheels

import jax_rnn
from jax_rnn._backends.cudnn import algorithms, calls
from jax_rnn._backends.cudnn.calls import Algorithm, Buffers, Job

CONFIGURATIONS = 160


def draw_job(rng):
    dtype = jnp.dtype(rng.choice(["float16", "bfloat16", "float32", "float64"]))
    hidden = rng.choice([1, 2, 7, 33, 64, 128, 131])
    sizes = (rng.choice([1, 5, 64]), hidden, rng.choice([1, 2, 3, 5] if hidden > 7 else [1, 2, 40]))
    both = rng.random() < 0.5
    spec = rng.choice(
        [
            jax_rnn.LSTMSpec(*sizes, bidirectional=both),
            jax_rnn.LSTMSpec(*sizes, bidirectional=both, proj_size=hidden // 2 or None),
            jax_rnn.GRUSpec(*sizes, bidirectional=both),
            jax_rnn.ElmanSpec(
                *sizes, bidirectional=both, nonlinearity=rng.choice(["tanh", "relu"])
            ),
        ]
    )
    steps, batch = rng.randint(1, 12), rng.choice([1, 1, 3, 8])
    lengths = [rng.randint(1, steps) for _ in range(batch)] if rng.random() < 0.4 else None
    candidates = algorithms.candidates(spec, dtype, lengths is not None, [])
    winners = [a for a in candidates if algorithms.wins(a, spec, batch, training=True)]
    job = Job(spec, rng.choice([Algorithm.STANDARD, *winners, *winners]), rng.random() < 0.5)
    return job, buffers_for(spec, dtype, steps, batch, lengths)


def buffers_for(spec, dtype, steps, batch, lengths=None):
    widths = (spec.carry_size, spec.hidden_size)[: 1 + isinstance(spec, jax_rnn.LSTMSpec)]
    return Buffers(
        np.zeros((steps, batch, spec.input_size), dtype),
        np.zeros(jax_rnn.params_size(spec), dtype),
        tuple(np.zeros((spec.num_cells, batch, width), dtype) for width in widths),
        None if lengths is None else np.array(lengths, np.int32),
    )


def all_passes(job, buffers):
    y, states, _ = calls.forward(job, buffers, training=False)
    reserve = calls.forward(job, buffers, training=True)[2]
    return calls.backward(job, buffers, y, reserve, y, states, for_weights=True)


def main():
    jax.config.update("jax_enable_x64", True)
    ctypes.CDLL(str(wheels.library()))  # As JAX's plugin does, after which its bare name finds it.
    flags = (*wheels.include_flags(), "-Wl,--no-as-needed", str(wheels.library()), "-ldl")
    adapter = stand_in.compile_library(
        "no-device", [Path(__file__).with_name("no_device.cc")], *flags
    )
    runtime = stand_in.HostRuntime()
    runtime.libraries = (str(adapter), stand_in.host()._name)
    last_reserve = ctypes.c_size_t.in_dll(ctypes.CDLL(str(adapter)), "last_reserve_bytes")
    report = {"version": runtime.version}

    def attempt(job, buffers):
        before, error = runtime.fallbacks(), None
        try:
            jax.block_until_ready(jax.jit(all_passes, static_argnums=0)(job, buffers))
        except jax.errors.JaxRuntimeError as failure:
            error = str(failure)
        steps, batch, _ = buffers.x.shape
        return {
            "job": f"{job} {buffers.x.dtype} {buffers.x.shape}",
            "error": error,
            "fallbacks": [int(count) for count in np.subtract(runtime.fallbacks(), before)],
            "reason": runtime.last_fallback(),
            "ragged": buffers.lengths is not None,
            "spare_bytes_per_row": calls.reserve_bytes_per_row(job.spec, buffers.x.dtype, steps)
            - last_reserve.value / batch,
            "cells": job.spec.num_cells,
        }

    rng = random.Random(0)
    report["sweep"] = [attempt(*draw_job(rng)) for _ in range(CONFIGURATIONS)]
    small, large = jax_rnn.GRUSpec(3, 4), jax_rnn.GRUSpec(3, 512)
    job, buffers = Job(small, Algorithm.STANDARD, False), buffers_for(small, "float32", 5, 2)
    report["short weights"] = attempt(job, buffers._replace(weights=buffers.weights[1:]))
    report["long row"] = attempt(job, buffers._replace(lengths=np.array([6, 1], np.int32)))
    report["most steps"] = attempt(job, buffers_for(small, "float32", 65_535, 1))
    report["too many steps"] = attempt(job, buffers_for(small, "float32", 65_536, 1))
    report["too large to persist"] = attempt(
        Job(large, Algorithm.PERSIST_STATIC_SMALL_H, False), buffers_for(large, "float32", 5, 2)
    )
    print(json.dumps(report))


if __name__ == "__main__":
    main()
