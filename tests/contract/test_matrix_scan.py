"""`matrix_scan` under JAX's transformations. tests/matrix has its shapes and its hard numbers."""

import any_cell
import jax
import jax.numpy as jnp
import matrix_cases
import numpy as np
import pytest
from matrix_cases import by_hand, cotangent_for, draw, draw_steps, scan, with_gradients
from rnn_cases import assert_close, assert_gradients_close

ARRAYS, STEPS = draw(steps=5), draw_steps(steps=5)


@pytest.fixture(autouse=True)
def exactly_on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]), jax.default_matmul_precision("highest"):
        yield


def loss(implementation, **options):
    def of_arrays(arrays):
        final, outputs = scan(implementation, **STEPS, **options)(arrays)
        return jnp.sum(jnp.sin(outputs)) + jnp.sum(final**2)

    return of_arrays


@pytest.mark.parametrize("name", ["cpu", "chunked", "xla"])
def test_padding_resets_and_a_carry_under_strict_settings(name):
    steps = draw_steps()
    arrays = matrix_cases.with_nan_in_padding(draw(heads=4, key_heads=2), steps)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        matrix_cases.assert_matches_by_hand(name, arrays, **steps)


def test_vmap_of_the_gradient_keeps_the_kernel():
    def gradients(value):
        return jax.grad(loss(None))(ARRAYS | {"value": value})

    values = any_cell.normal_like(np.empty((3, 2, *ARRAYS["value"].shape[1:])), 0)
    mapped = jax.jit(jax.vmap(gradients, in_axes=1)).lower(values).compile()
    assert "jax_rnn_cpu_matrix_backward" in mapped.as_text()
    each = [jax.jit(gradients)(values[:, member]) for member in range(2)]
    assert_close(mapped(values), jax.tree.map(lambda *leaves: np.stack(leaves), *each))


def test_jvp_is_the_central_difference():
    tangents = any_cell.normal_like(ARRAYS, 1)
    _, changes = jax.jit(lambda *a: jax.jvp(scan(None, **STEPS), *a))((ARRAYS,), (tangents,))
    ahead, behind = (
        by_hand(
            {name: ARRAYS[name] + size * np.float64(t) for name, t in tangents.items()}, **STEPS
        )
        for size in (1e-6, -1e-6)
    )
    assert_gradients_close(changes, [(a - b) / 2e-6 for a, b in zip(ahead, behind, strict=True)])


def test_a_second_derivative_is_the_scans():
    def penalty(name):
        def of_key(key):
            return jnp.sum(jax.grad(lambda k: loss(name)(ARRAYS | {"key": k}))(key) ** 2)

        return jax.jit(jax.grad(of_key))(ARRAYS["key"])

    assert_gradients_close(penalty(None), penalty("xla"))


def test_the_gradient_transposes_back_to_the_jvp():
    tangents, function = any_cell.normal_like(ARRAYS, 1), scan(None, **STEPS)

    @jax.jit
    def both(arrays):
        results, pull_back = jax.vjp(jax.checkpoint(function), arrays)
        (pushed,) = jax.linear_transpose(pull_back, results)((tangents,))
        return pushed, jax.jvp(function, (arrays,), (tangents,))[1]

    assert_close(*both(ARRAYS))


def test_an_export_with_symbolic_sizes_holds_no_kernel():
    arrays = draw(beta=False)
    carry = arrays.pop("carry")
    sizes = dict.fromkeys(arrays, "rows, steps, ...") | {"carry": "rows, ..."}
    arrays["carry"], resets = carry, draw_steps()["resets"]
    types = jax.export.symbolic_args_specs((arrays, resets), (sizes, "rows, steps"))
    function = jax.jit(lambda arrays, resets: scan(None, resets=resets, reverse=True)(arrays))
    exported = jax.export.export(function)(*types)
    assert "@jax_rnn_cpu" not in exported.mlir_module()
    assert_close(exported.call(arrays, resets), by_hand(arrays, resets=resets, reverse=True))


def test_an_unused_output_gives_a_nan_query_no_way_in():
    arrays = ARRAYS | {"query": np.full_like(ARRAYS["query"], np.nan)}
    got, expected = (
        with_gradients(lambda a, name=name: scan(name, **STEPS)(a)[0])(
            arrays, cotangent_for(arrays)[0]
        )
        for name in (None, "xla")
    )
    assert_close(got, expected)
