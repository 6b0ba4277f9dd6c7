"""`matrix_scan` on each kind of recurrence, layout and type, and on what it refuses."""

import functools

import jax
import jax.numpy as jnp
import matrix_cases
import numpy as np
import pytest
from matrix_cases import by_hand, cotangent_for, draw, draw_steps, scan, with_gradients
from rnn_cases import assert_close, assert_gradients_close

from jax_rnn import matrix_scan
from jax_rnn._backends import cpu
from jax_rnn._backends.matrix import chunked


def padded_case(rows, steps, *sizes, **kind):
    flags = draw_steps(rows, steps)
    return matrix_cases.with_nan_in_padding(draw(rows, steps, *sizes, **kind), flags), flags


@pytest.mark.parametrize("beta", [False, True], ids=["linear", "delta"])
@pytest.mark.parametrize("decay", [None, "head", "key"])
@pytest.mark.parametrize("reverse", [False, True], ids=["forward", "reverse"])
def test_the_kernel_matches_numpy(beta, decay, reverse):
    arrays, steps = padded_case(3, 45, 2, 17, 19, beta=beta, decay=decay)
    matrix_cases.assert_matches_by_hand("cpu", arrays, **steps, reverse=reverse)


@pytest.mark.parametrize(
    "rows, steps, heads, key_heads, keys, values",
    [(1, 1, 1, 1, 1, 1), (1, 70, 1, 1, 5, 130), (3, 33, 6, 2, 130, 48), (9, 4, 8, 1, 16, 3)],
)
def test_each_instruction_set_and_split_agrees(rows, steps, heads, key_heads, keys, values):
    arrays = draw(rows, steps, heads, keys, values, key_heads=key_heads, decay="key")
    matrix_cases.assert_matches_by_hand("cpu", arrays)
    run = functools.partial(with_gradients(scan("cpu")), arrays, cotangent_for(arrays))
    expected = run()
    for isa in cpu.instruction_sets():
        with cpu.forced(isa, threads=1):
            alone = run()
        with cpu.forced(isa, threads=3):
            jax.tree.map(np.testing.assert_array_equal, run(), alone)
        assert_gradients_close(alone, expected)


@pytest.mark.parametrize(
    "steps, decay, beta, reverse, sizes",
    [
        (37, "key", True, True, chunked._SIZES_ON_A_CPU),
        (3, None, False, False, chunked._SIZES_ON_A_CPU),
        (300, "head", True, True, chunked._SIZES_ELSEWHERE),
        (100, "key", False, False, chunked._SIZES_ELSEWHERE),
    ],
)
def test_chunks_of_each_platforms_size(steps, decay, beta, reverse, sizes, monkeypatch):
    monkeypatch.setattr(chunked, "_SIZES_ON_A_CPU", sizes)
    arrays, flags = padded_case(3, steps, beta=beta, decay=decay)
    got, expected = (
        with_gradients(scan(name, **flags, reverse=reverse))(arrays, cotangent_for(arrays))
        for name in ("chunked", "cpu")
    )
    assert_close(got[0], by_hand(arrays, **flags, reverse=reverse))
    assert_gradients_close(got[1], expected[1])


@pytest.mark.parametrize("batch_shape", [(), (6,), (2, 3)])
def test_time_major_with_any_batch_axes(batch_shape):
    rows = int(np.prod(batch_shape))
    arrays, steps = padded_case(rows, 7, 2, 2)  # As many keys as heads must confuse nothing.

    def laid_out(name, array):
        array = array.reshape(batch_shape + array.shape[1:])
        is_timed = name not in ("carry", "seq_lengths")
        return jnp.moveaxis(array, len(batch_shape), 0) if is_timed else array

    def time_major(arrays):
        arguments = {name: laid_out(name, array) for name, array in (arrays | steps).items()}
        final, outputs = matrix_scan(**arguments, time_major=True)
        outputs = jnp.moveaxis(outputs, 0, len(batch_shape))
        return final.reshape(arrays["carry"].shape), outputs.reshape(arrays["value"].shape)

    got, expected = (
        with_gradients(f)(arrays, cotangent_for(arrays)) for f in (time_major, scan(None, **steps))
    )
    assert_close(got, expected)


def test_queries_and_keys_may_each_have_fewer_heads():
    arrays = draw(heads=6, key_heads=2) | {"query": draw(heads=6, key_heads=3)["query"]}
    matrix_cases.assert_matches_by_hand(None, arrays)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_types_have_a_float32_state(dtype):
    arrays = draw(steps=200)
    halves = arrays | {name: arrays[name].astype(dtype) for name in ("query", "key", "value")}
    del halves["carry"]
    final, outputs = matrix_scan(**halves)
    assert (final.dtype, outputs.dtype) == (jnp.float32, dtype)
    expected = by_hand(halves | {"carry": 0 * arrays["carry"]})
    assert_close(final, expected[0])
    assert_close(outputs, expected[1], jnp.finfo(dtype).eps)
    half_carry = jax.eval_shape(scan(None), halves | {"carry": final.astype(dtype)})[0]
    assert half_carry.dtype == dtype


def test_float64_runs_in_chunks_and_the_kernel_refuses_it():
    arrays = jax.tree.map(np.float64, draw())
    with jax.enable_x64():
        assert_close(matrix_scan(**arrays), by_hand(arrays), 1e-13)
        with pytest.raises(ValueError, match=r'implementation="cpu".*float64'):
            matrix_scan(**arrays, implementation="cpu")


def test_a_single_step_that_the_kernel_does_not_serve_is_not_a_chunk():
    arrays = draw(steps=1)
    arguments, train = (arrays, cotangent_for(arrays)), with_gradients(scan(None))
    expected = train(*arguments)
    with jax.enable_x64():
        wide = jax.tree.map(np.float64, arguments)
        assert "is_finite" not in jax.jit(scan(None)).lower(wide[0]).as_text()
        assert_close(train(*wide), expected)


@pytest.mark.parametrize("sizes", [(0, 4, 2, 3, 5), (2, 0, 2, 3, 5), (2, 4, 2, 3, 0)])
def test_an_empty_call_keeps_its_carry(sizes):
    arrays = draw(*sizes)
    assert_close(matrix_scan(**arrays), (arrays["carry"], arrays["value"]))


def test_a_wrong_traced_flag_makes_only_its_own_row_nan():
    mask = np.ones((3, 21), np.float32)
    mask[1, 4] = -1
    outputs = jax.jit(lambda mask: matrix_scan(**draw(), mask=mask)[1])(mask)
    assert np.isnan(outputs).all((1, 2, 3)).tolist() == [False, True, False]
    assert np.isfinite(outputs[::2]).all()


@pytest.mark.parametrize(
    "name, shape, message",
    [
        ("value", (21, 5), r"`value` has shape \(21, 5\)"),
        ("query", (3, 20, 2, 3), r"`query`.*batch and time axes"),
        ("key", (3, 21, 3, 3), r"`key` has 3 heads.*divide the 2"),
        ("key", (3, 21, 2, 4), r"`query` and `key`.*one last size"),
        ("log_decay", (3, 21, 2, 5), r"`log_decay`.*\(3, 21, 2\).*\(3, 21, 2, 3\)"),
        ("beta", (3, 21, 2, 1), r"`beta`.*\(3, 21, 2\)"),
        ("carry", (3, 2, 5, 3), r"`carry`.*\(3, 2, 3, 5\)"),
    ],
)
def test_a_wrong_shape_is_named(name, shape, message):
    with pytest.raises(ValueError, match=message):
        matrix_scan(**draw() | {name: np.ones(shape, np.float32)})


@pytest.mark.parametrize("index", range(8))
def test_the_handler_checks_each_buffer(index):
    shapes = [(2, 4, 1, 3)] * 2 + [(2, 4, 2, 5), (2, 4, 2, 1), (2, 4, 2, 1), (2, 2, 3, 5)]
    buffers = [np.ones(shape, np.float32) for shape in shapes] + [np.ones((2, 4), bool)] * 2
    results = [jax.ShapeDtypeStruct(shapes[n], np.float32) for n in (5, 2)]
    call = jax.ffi.ffi_call("jax_rnn_cpu_matrix_forward", results)
    buffers[index] = buffers[index][:1]
    with pytest.raises(jax.errors.JaxRuntimeError, match="wrong shape"):
        jax.block_until_ready(call(*buffers, time_major=False, reverse=False))
