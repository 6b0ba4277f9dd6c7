"""`linear_scan` keeps the layers' contract, as a loop and in parallel over time."""

import functools
import types

import any_cell
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from rnn_cases import assert_close

from jax_rnn import linear_scan

BOTH = pytest.mark.parametrize("implementation", [None, "associative"])


def by_hand(a, b, carry, reverse=False, **steps):
    """The last axis of every array holds a real part, and an imaginary one if there are two."""

    def step(_, h, x):
        a, b = np.split(x, 2)
        h = split(join(a.reshape(h.shape)) * join(h) + join(b.reshape(h.shape)), np)
        return h, h.ravel()

    spec = types.SimpleNamespace(num_layers=1, bidirectional=False, reverse=reverse, residual=False)
    inputs = np.stack([np.broadcast_to(a, b.shape), b], 2).reshape(*b.shape[:2], -1)
    (final,), outputs = any_cell.run(spec, step, [None], inputs, [carry], [0 * carry], **steps)
    return final, outputs.reshape(b.shape)


def join(parts):
    return parts[..., 0] + 1j * parts[..., 1] if parts.shape[-1] == 2 else parts[..., 0]


def split(z, xp=jnp):
    return xp.stack([z.real, z.imag] if xp.iscomplexobj(z) else [z], -1)


@pytest.mark.parametrize("implementation", [None, "cpu", "associative"])
@pytest.mark.parametrize(
    "a_shape, parts, reverse, names",
    [
        ((4, 6, 3), 1, False, ["seq_lengths", "mask", "resets"]),
        ((4, 6, 1), 2, True, ["seq_lengths", "mask", "resets"]),
        ((3,), 2, False, ["resets"]),
        ((4, 1, 3), 1, True, []),
    ],
    ids=["real", "complex", "steady", "each_row"],
)
def test_values_and_gradients_match_numpy(implementation, a_shape, parts, reverse, names):
    shapes = [np.empty((*shape, parts)) for shape in (a_shape, (4, 6, 3), (4, 3))]
    a, b, carry = any_cell.normal_like(shapes, 0, 0.7)
    options = {"reverse": reverse, **any_cell.draw_steps(names=names)}
    if "mask" in names:
        a, b = (np.where(options["mask"][..., None, None], x, np.nan) for x in (a, b))

    def run(*arrays):
        results = linear_scan(*map(join, arrays), **options, implementation=implementation)
        return tuple(map(split, results))

    any_cell.assert_matches(run, functools.partial(by_hand, **options), a, b, carry)


@BOTH
def test_a_nan_crosses_no_reset(implementation):
    def loss(a, b):
        outputs = linear_scan(a, b, resets=[0, 0, 1, 0, 0, 1, 0], implementation=implementation)[1]
        return outputs[2:5].sum(), outputs[2:5, 0]

    a = np.float32([np.nan, np.nan, 2, 2, 2, np.nan, np.nan])[:, None]
    (d_a, d_b), outputs = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(a, a / 2)
    assert outputs.tolist() == [1, 3, 7]
    assert (d_a[2:5, 0].tolist(), d_b[2:5, 0].tolist()) == ([0, 3, 3], [7, 3, 1])


@BOTH
def test_time_major_with_two_batch_axes_under_strict_promotion(implementation):
    a, b = any_cell.normal_like([np.empty((6, 1, 2, 1)), np.empty((6, 2, 2, 3))], 0)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        final, outputs = linear_scan(a, b, 1, time_major=True, implementation=implementation)
    expected = [1]
    for time in range(6):
        expected.append(a[time] * expected[-1] + b[time])
    assert_close((final, outputs), (expected[-1], np.stack(expected[1:])))


@BOTH
@pytest.mark.parametrize("shape", [(2, 0, 3), (0, 4, 3)], ids=["no_steps", "no_rows"])
def test_nothing_to_run(implementation, shape):
    flags, start = np.ones(shape[:2], bool), np.full(shape[::2], 7, np.float32)
    options = {"mask": flags, "resets": flags, "implementation": implementation}
    final, outputs = linear_scan(0.5, np.ones(shape), start, **options)
    assert final.tolist() == start.tolist() and outputs.shape == shape


@BOTH
def test_20000_steps_in_bfloat16_are_summed_in_float32(implementation):
    ones = jnp.ones((20_000, 1), jnp.bfloat16)
    final, outputs = linear_scan(1.0, ones, implementation=implementation)
    assert final.tolist() == [20_000] and outputs.dtype == jnp.bfloat16


@pytest.mark.parametrize(
    "a, b, carry, expected",
    [
        (0.5, np.int32, None, ["float32", "float32"]),
        (0.5j, np.float32, np.float32(0), ["complex64", "complex64"]),
        (np.float32(1), np.float16, np.float16(0), ["float16", "float32"]),
        (1, np.float32, 1j, ["complex64", "complex64"]),
    ],
)
def test_types_of_the_carry_and_the_outputs(a, b, carry, expected):
    results = jax.eval_shape(lambda: linear_scan(a, np.ones((2, 3), b), carry))
    assert [result.dtype.name for result in results] == expected


def test_the_default_has_no_loop_on_an_accelerator():
    traced = jax.jit(linear_scan).trace(0.5, np.ones((2, 9, 3), np.float32))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "while" not in text and "custom_call" not in text


def test_export_takes_symbolic_sizes():
    b = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, steps, 1"), np.float32)
    exported = jax.export.export(jax.jit(lambda b: linear_scan(0.5, b)[1]))(b)
    assert exported.call(np.ones((1, 3, 1), np.float32)).ravel().tolist() == [1, 1.5, 1.75]


def test_shapes_that_do_not_broadcast_are_refused():
    with pytest.raises(ValueError, match=r"`a` has shape \(2, 4\).*\(2, 4, 3\)"):
        linear_scan(np.ones((2, 4)), np.ones((2, 4, 3)))
    with pytest.raises(ValueError, match=r"`carry` has shape \(4, 3\).*\(2, 3\)"):
        linear_scan(0.5, np.ones((2, 4, 3)), np.ones((4, 3)))


@pytest.mark.parametrize("implementation", ["xla", "associative"])
@pytest.mark.parametrize("steps, lengths", [(1, [0]), (3, [3, 0])], ids=["one_step", "empty_row"])
def test_a_steady_decay_may_be_nan_where_no_step_is_real(implementation, steps, lengths):
    def loss(a, start):
        b, options = np.ones((len(a), steps, 1)), {"implementation": implementation}
        return linear_scan(a, b, start, seq_lengths=lengths, **options)[0][-1, 0]

    a = np.where(lengths, 0.5, np.nan)[:, None, None]
    d_a, d_start = jax.jit(jax.grad(loss, (0, 1)))(a, np.ones((len(a), 1)))
    assert not d_a.any() and d_start[-1, 0] == 1
