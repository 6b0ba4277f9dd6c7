"""Integers in the generated kernel are XLA's, bit for bit, and cells that have them run on it."""

import functools
from pathlib import Path

import integer_cases
import jax
import numpy as np
import pytest
from cuda_kernel import simulation
from cuda_kernel.cells import unrolled
from rnn_cases import assert_gradients_close

import jax_rnn

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).parents[2])
    from benchmarks import published_cells as published


def elementwise_and_reductions(*operands):
    results = integer_cases.every_operation(*operands)
    del results["running"], results["added at"]
    for axis in (1, 2):
        del results[f"along {axis}"][2:4]  # `argmax` and `argmin`.
    return jax.tree.leaves(results)


@pytest.mark.parametrize("dtype", integer_cases.TYPES)
def test_each_operation_on_each_pair_of_edges(dtype):
    operands = integer_cases.operands(dtype)
    expected = jax.jit(elementwise_and_reductions)(*operands)
    for third in (slice(n, None, 3) for n in range(3)):  # Registers would not hold them all.

        def step(_, carry, x, third=third):
            return (carry[0], elementwise_and_reductions(*carry[0])[third]), None

        carry = operands, list(map(np.zeros_like, expected[third]))
        with simulation.over("cluster"):
            (_, got), _ = unrolled(step, "cuda", length=1)(None, carry, None)
        for own, want in zip(got, expected[third], strict=True):
            np.testing.assert_array_equal(own, want, strict=True)


@pytest.mark.parametrize(
    "name",
    [
        "adaptive_spikes",
        "refractory_spikes",
        "clockwork",
        "key_in_carry",
        "ode_rnn",
        "complex_diagonal",
    ],
)
def test_spikes_counters_keys_and_inner_loops(name):
    case = getattr(published, name)(3, 5, 16)

    def gradient(implementation):
        def loss(params):
            cell = functools.partial(case.step, params)
            outputs = jax_rnn.unroll(cell, case.carry, case.inputs, implementation=implementation)[
                1
            ]
            return sum((leaf**2).sum() for leaf in jax.tree.leaves(outputs))

        return jax.jit(jax.value_and_grad(loss)).lower(case.params)

    with simulation.over("mail"):
        lowered = gradient("cuda")
    assert "jax_rnn_cuda_backward" in lowered.as_text()
    assert_gradients_close(*(each.compile()(case.params) for each in (lowered, gradient("xla"))))
