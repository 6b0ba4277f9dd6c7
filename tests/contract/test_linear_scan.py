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


def runs(*pairs):
    return np.concatenate([np.full(count, value, np.float32) for value, count in pairs])


# The decays and the inputs. Products of the decays leave the range of floats, and `h` does not.
OUT_OF_RANGE = {
    "quiet_start": (runs((1.1, 2000)), runs((0, 1995), (1, 5))),
    "decays_bring_it_back": (runs((2, 200), (0.5, 200)), runs((2.0**-100, 1), (0, 399))),
    "growth_brings_it_back": (runs((0.5, 200), (2, 200)), runs((2.0**100, 1), (0, 399))),
    "a_zero_ends_it": (runs((-1e30, 37), (0, 1), (0.5, 26)), runs((0, 37), (1, 27))),
}


@pytest.mark.parametrize("phase, reverse", [(1, False), (1j, True)], ids=["real", "complex"])
@pytest.mark.parametrize("case", OUT_OF_RANGE)
def test_products_of_decays_may_leave_the_range_of_floats(case, phase, reverse):
    a, b = (x[:: -1 if reverse else 1, None] for x in OUT_OF_RANGE[case])
    expected = linear_scan(a * phase, b, reverse=reverse, implementation="xla")
    results = linear_scan(a * phase, b, reverse=reverse, implementation="associative")
    for got, want in zip(results, expected, strict=True):
        assert np.isfinite(want).all()
        np.testing.assert_allclose(got, want, rtol=1e-5)


@pytest.mark.parametrize("phase, reverse", [(1, True), (1j, False)], ids=["real", "complex"])
def test_derivatives_are_finite_where_the_loops_are(phase, reverse):
    """Only the middle is excited and read. Before it `h` is zero, and after it the cotangent is."""
    a = runs((1e10, 20), (0, 1), (0.9, 10), (0, 1), (1e10, 20))[:, None] * phase
    middle, steps = runs((0, 21), (1, 10), (0, 21))[:, None], np.arange(52)
    options = {"mask": steps % 7 != 2, "resets": steps == 26, "reverse": reverse}

    @functools.partial(jax.jit, static_argnums=0)
    def derivatives(implementation):
        def loss(a, b):
            h = linear_scan(a, b, **options, implementation=implementation)[1]
            return (middle * h).real.sum()

        return jax.grad(loss, (0, 1))(a, middle), jax.jvp(loss, (a, middle), (a, middle))

    for got, want in zip(*(jax.tree.leaves(derivatives(way)) for way in ("associative", "xla")),
                         strict=True):  # fmt: skip
        assert np.isfinite(want).all()
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_constant_decay_that_grows_leaves_zeros_alone(dtype):
    with jax.enable_x64(dtype == "float64"):
        run = jax.jit(lambda b: linear_scan(1024.0, b, implementation="associative")[1])
        outputs = run(runs((0, 598), (1, 2))[:, None].astype(dtype))
    assert outputs.ravel().tolist() == [0] * 598 + [1, 1025]


def test_second_derivatives_match_the_loops():
    def hessian(implementation):
        def loss(a):
            return (linear_scan(a, jnp.cos(a), 1, implementation=implementation)[1] ** 2).sum()

        return jax.jit(jax.hessian(loss))(np.float32([[3], [0.2], [0], [-5], [0.7]]))

    assert_close(hessian("associative"), hessian("xla"))
