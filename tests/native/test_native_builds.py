"""The hand-written cells in the sanitized and NEON builds, held to the reference."""

import subprocess

import jax
import numpy as np
import pytest
import rnn_cases
import rounding

from jax_rnn import ElmanSpec, GRUSpec, LSTMSpec, pack
from jax_rnn._backends import cpu
from jax_rnn._engine.time import restarts
from jax_rnn._spec import runs_backward

SPLITS = 6  # In harness.cc.
ALL = rnn_cases.STEP_ARGUMENTS
CASES = [
    (LSTMSpec(1, 1), 1, 1, ()),
    (LSTMSpec(16, 32, bias=False), 2, 2, ()),
    (LSTMSpec(5, 37, bidirectional=True, peephole=True, cell_clip=0.6, forget_bias=1), 7, 9, ALL),
    (LSTMSpec(67, 83, reverse=True), 13, 3, ("seq_lengths",)),
    (LSTMSpec(35, 67), 13, 17, ("seq_lengths",)),
    (GRUSpec(19, 21), 3, 1, ("resets",)),
    (GRUSpec(2, 3), 7, 2, ()),
    (LSTMSpec(37, 70), 77, 1, ("mask",)),
    (LSTMSpec(21, 37), 96, 1, ()),
    (GRUSpec(701, 83), 6, 17, ()),
    (GRUSpec(3, 17, bidirectional=True), 133, 4, ALL),
    (GRUSpec(7, 9), 2, 300, ("mask",)),
    (GRUSpec(2, 3, bidirectional=True), 128, 90, ("mask",)),
    (ElmanSpec(1030, 20), 8, 3, ()),
    (ElmanSpec(1030, 20), 8, 17, ()),
    (ElmanSpec(33, 141), 9, 5, ALL),
    (ElmanSpec(2, 15, nonlinearity="relu", reverse=True), 5, 6, ("resets",)),
]
NARROW_CASES = [
    (LSTMSpec(1, 1), 1, 1, ()),
    (LSTMSpec(5, 37, bidirectional=True, peephole=True, cell_clip=0.6, forget_bias=1), 7, 5, ALL),
    (GRUSpec(67, 83, reverse=True), 13, 3, ("seq_lengths",)),
    (GRUSpec(3, 16, bias=False), 6, 2, ()),
    (ElmanSpec(2071, 20), 2, 2, ()),
]


def packed_arrays(cell):
    """The matrices as words, the biases and peepholes, and the scales with any balances."""
    words = np.asarray(cell.matrices).view(np.float32)
    matrices = np.split(words, [words.size * cell.layout.matrix_sizes()[0] // cell.matrices.size])
    vectors = np.asarray([] if cell.vectors is None else cell.vectors, np.float32)
    parts, shapes = (
        np.split(vectors, np.cumsum(cell.layout.vector_sizes())),
        dict(cell.layout.shapes),
    )
    own = [parts.pop(0) if name in shapes else None for name in ("b_ih", "b_hh", "peephole")]
    return matrices + own, np.concatenate(parts)


def encode(case, dtype="float32", is_packed=False):
    spec, real = case.spec, case.real_steps()
    cells = pack(spec, case.params, dtype=dtype) if is_packed else case.params
    sizes = [
        cpu.kernel._cell(spec),
        *case.inputs.shape,
        spec.hidden_size,
        spec.num_directions,
        spec.reverse,
        ["float32", "bfloat16", "int8"].index(dtype),
        is_packed,
        is_packed and cells[0].layout.is_balanced,
    ]
    options = [getattr(spec, "forget_bias", 0), getattr(spec, "cell_clip", None) or np.inf]
    fresh = None
    if "resets" in case.steps:
        ways = [runs_backward(spec, way) for way in range(spec.num_directions)]
        fresh = np.stack([restarts(case.steps["resets"], real, reverse=b) for b in ways], -1)
    arrays = [np.int64(sizes), np.float32(options), case.with_padding(np.nan).inputs]
    arrays += [None if real.all() else real, fresh, case.cotangent[1]]
    for cell, carry, d_carry in zip(cells, case.carry, case.cotangent[0], strict=True):
        plain = None if is_packed else [cell.w_ih, cell.w_hh, cell.b_ih, cell.b_hh, cell.peephole]
        weights, scales = (plain, None) if plain else packed_arrays(cell)
        arrays += [*weights, *cpu.kernel._state_arrays([carry, d_carry]), scales]
    arrays = [np.empty(0) if array is None else array for array in arrays]
    return b"".join(np.int64(array.size).tobytes() + array.tobytes() for array in arrays)


def run_each_way(build, *arguments):
    """The results of each instruction set and split, as one row of floats."""
    command, sets = build.command("harness"), build.sets
    done = subprocess.run(command, input=encode(*arguments), capture_output=True, timeout=300)
    assert (done.returncode, tuple(done.stderr.decode().split())) == (0, sets), done.stderr.decode()
    return np.frombuffer(done.stdout, np.float32).reshape(len(sets) * SPLITS, -1)


def cut_like(floats, like):
    leaves, tree = jax.tree.flatten(like)
    parts = np.split(floats, np.cumsum([leaf.size for leaf in leaves])[:-1])
    return tree.unflatten(p.reshape(leaf.shape) for p, leaf in zip(parts, leaves, strict=True))


def decode(floats, expected, directions):
    """Cuts one run's results like `expected`, adding up the directions' input gradients."""
    d_params, d_inputs, d_carry = expected.gradients
    like = expected.values, d_params, [d_inputs] * directions, d_carry
    values, d_params, shares, d_carry = cut_like(floats, like)
    return values, (d_params, sum(shares), d_carry)


@pytest.mark.parametrize("spec, batch, time, steps", CASES)
def test_every_instruction_set_and_split_matches_the_reference(build, spec, batch, time, steps):
    case = rnn_cases.draw(spec, batch, time, steps)
    expected = rnn_cases.expected(case)
    for run in run_each_way(build, case):
        results = decode(run, expected, spec.num_directions)
        for got, want, tolerance in zip(
            results, expected, rnn_cases.TOLERANCES["float32"], strict=True
        ):
            rnn_cases.assert_close(got, want, tolerance)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("spec, batch, time, steps", NARROW_CASES)
def test_packed_weights(build, spec, batch, time, steps, dtype):
    case = rnn_cases.draw(spec, batch, time, steps)
    for run in np.unique(run_each_way(build, case, dtype, True), axis=0):
        values = cut_like(run, case.cotangent)
        rnn_cases.assert_close(values, rounding.run_reference(case, dtype, follow=values[1])[:2])


def test_balanced_int8(build):
    case = rnn_cases.draw(LSTMSpec(21, 37, bidirectional=True), 5, 1)
    of_x, of_h = (np.geomspace(1e-3, 1e3, size, dtype="f") for size in (21, 37))
    case = case.replace(
        params=[
            cell._replace(w_ih=cell.w_ih / of_x, w_hh=cell.w_hh / of_h) for cell in case.params
        ],
        inputs=case.inputs * of_x,
        carry=tuple(state._replace(h=state.h * of_h) for state in case.carry),
    )
    weights = pack(case.spec, case.params, dtype="int8")
    expected = rnn_cases.infer(case.replace(params=weights), "xla")
    for run in np.unique(run_each_way(build, case, "int8", True), axis=0):
        rnn_cases.assert_close(cut_like(run, case.cotangent), expected)


@pytest.mark.parametrize("spec, batch, time, steps", NARROW_CASES)
def test_training_in_bfloat16(build, spec, batch, time, steps):
    case = rnn_cases.draw(spec, batch, time, steps)
    like = rnn_cases.expected(case)
    for run in np.unique(run_each_way(build, case, "bfloat16"), axis=0):
        values, gradients = decode(run, like, spec.num_directions)
        expected = rnn_cases.expected(case, rounding.run_reference(case, "bfloat16", values[1]))
        rnn_cases.assert_close(values, expected.values)
        rnn_cases.assert_close(gradients, expected.gradients, rounding.GRADIENT_TOLERANCE)


def test_extreme_int8_products_are_exact(build):
    matrix, vectors = rounding.extreme_factors()
    spec = ElmanSpec(matrix.shape[1], len(matrix), bias=False, nonlinearity="relu")
    case = rnn_cases.draw(spec, len(vectors), 1)
    params = (case.params[0]._replace(w_ih=matrix, w_hh=0 * case.params[0].w_hh),)
    case = case.replace(params=params, inputs=vectors[:, None])
    for run in run_each_way(build, case, "int8", True):
        outputs = cut_like(run, case.cotangent)[1][:, 0]
        np.testing.assert_array_equal(outputs, np.maximum(vectors @ matrix.T, 0))
