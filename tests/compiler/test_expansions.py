"""Keys in the carry, inner loops, complex numbers, and operations that only XLA has."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cell_fuzz import clip_gradient
from jax import lax
from own_scan import H, W, X, assert_like_scan, gradient_of, has_compiled_gradient, twice
from rnn_cases import TOLERANCES, assert_close

import jax_rnn

EMITTERS = ["cpu", "hoisted"]
FLAGS = {"mask": X[..., 0] > -0.7, "resets": X[..., 1] > 0.7, "seq_lengths": [6, 3, 0, 5]}


def normal_rows(keys):
    return jax.vmap(lambda key: jax.random.normal(key, (16,)))(keys)


def split_key(keys):
    keys = jax.vmap(jax.random.split)(keys)
    return keys[:, 0], normal_rows(keys[:, 1])


def fold_counter(counts):
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(3), counts)
    return counts + 1, normal_rows(keys) * jax.random.uniform(keys[0], (16,))


NOISES = {
    "typed": (split_key, jax.random.split(jax.random.key(0), 4)),
    "untyped": (split_key, jax.random.split(jax.random.PRNGKey(0), 4)),
    "counter": (fold_counter, np.arange(4, dtype=np.int32)),
}


@pytest.mark.parametrize("kind", NOISES)
@pytest.mark.parametrize("options", [{}, FLAGS | {"reverse": True}], ids=["plain", "flags"])
def test_noise_from_the_carry_is_the_scans_bit_for_bit(kind, options):
    advance, first = NOISES[kind]

    def outcome(implementation):
        def loss(w):
            def cell(carry, x):
                source, noise = advance(carry[1])
                h = jnp.tanh(carry[0] @ w * jnp.sort(x).mean() + x + noise)
                return (h, source), (h, noise)

            (_, last), (hs, noises) = jax_rnn.unroll(
                cell, (H, first), X, implementation=implementation, **options
            )
            return jnp.sin(hs).sum(), (
                jax.random.key_data(last) if kind == "typed" else last,
                noises,
            )

        return jax.jit(jax.grad(loss, has_aux=True))(W)

    gradient, drawn = outcome("xla")
    for got in map(outcome, EMITTERS):
        assert_close(got[0], gradient, TOLERANCES["float32"][1])
        jax.tree.map(np.testing.assert_array_equal, got[1], drawn)


def loss_of(operation):
    def loss(run, w):
        return jnp.sin(run(lambda h, x: twice(jnp.tanh(operation(w, h, x))), H, X)[1]).sum()

    return loss


def substeps(w, h, x):
    def euler(i, h):
        noise = jax.random.normal(jax.random.fold_in(jax.random.key(0), i), (16,))
        return h + clip_gradient(jnp.tanh(h @ w)) * x[:, i, None] + w[i] * noise / (i + 1)

    return lax.fori_loop(1, 4, euler, h)


def nested_scans(w, h, x):
    def layer(h, own):
        h = lax.fori_loop(0, 2, lambda _, v: jnp.sin(v @ own), h)
        return h, h[:, :8]

    last, halves = lax.scan(layer, h + x, jnp.stack([w, w.T]), reverse=True)
    return last + jnp.concatenate(list(halves), -1)


def running(w, h, x):
    heads = (h @ w + x).reshape(4, 2, 8)
    heads = heads.cumsum(1) + lax.cumsum(heads, 2, reverse=True) + lax.cummax(heads, 2)
    return (heads / 4 + jnp.tanh(heads).cumprod(2)).reshape(4, 16)


@pytest.mark.parametrize("operation", [substeps, nested_scans, running])
def test_work_along_a_row_compiles_in_both_passes(operation):
    gradient = gradient_of(loss_of(operation))
    assert has_compiled_gradient(gradient, W)
    assert_like_scan(gradient, W, on=EMITTERS)


def test_products_that_product_dtype_does_not_round_stay_unrounded():
    def run(operation, **options):
        return jax_rnn.unroll(
            lambda h, x: twice(jnp.tanh(operation(jnp.asarray(W), h, x))), H, X, **options
        )

    for operation in (nested_scans, convolution):
        assert_close(run(operation, product_dtype="bfloat16"), run(operation, implementation="xla"))


def test_complex_numbers_keep_jaxs_convention_for_gradients():
    def loss(run, arrays):
        w, first, inputs = arrays

        def cell(z, x):
            z = (
                jnp.exp(1j * w[0].real - 0.3) * z
                + jnp.roll(z, 1, 1).conj() @ w / 3
                + x * z.imag / 4
            )
            z = (
                jnp.where(
                    z.real > -9,
                    jnp.tanh(z / 9) * jnp.log(z + 9) / 4 + z / (2 + abs(z) + 0.1j * z**2),
                    0,
                )
                + x.real @ w
            )
            return z, (z, jnp.angle(z))

        last, (zs, angles) = run(cell, first, inputs)
        return (zs * (1 + 2j)).real.sum() + abs(last).sum() + jnp.cos(angles).sum()

    arrays = W + 1j * W.T, H + 1j * H[::-1], X - 0.5j * X[::-1]
    assert has_compiled_gradient(gradient_of(loss), arrays)
    assert_like_scan(
        lambda *a: jax.tree.map(lambda g: (g.real, g.imag), gradient_of(loss)(*a)),
        arrays,
        on=EMITTERS,
    )


def test_a_complex_carry_is_padded_and_reset_and_its_modulus_has_a_slope_at_zero():
    def gradient(implementation):
        def loss(w):
            def cell(z, x):
                return twice((z * jnp.tanh(abs(z))) @ (w + 1j * w.T) + x)

            options = FLAGS | {"implementation": implementation}
            return jax_rnn.unroll(cell, 0j * H, X, **options)[1].imag.sum()

        return jax.jit(jax.grad(loss))(W / 2)

    for emitter in EMITTERS:
        assert_close(gradient(emitter), gradient("xla"), TOLERANCES["float32"][1])


def convolution(w, h, x):
    image = jnp.concatenate([x.reshape(-1, 4, 2, 2), h.reshape(-1, 4, 2, 2)], -1)
    kernel, layout = w.ravel()[:72].reshape(3, 3, 4, 2), ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(image, kernel, (1, 1), "SAME", None, None, layout).reshape(
        -1, 16
    )


def solves(w, h, x):
    square = (h @ w).reshape(-1, 4, 4)
    positive, right = square @ square.mT + 2 * jnp.eye(4), x.reshape(-1, 4, 4)
    by_factor = jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(positive), True), right)
    return (by_factor + jnp.linalg.solve(positive + square / 9, right)).reshape(-1, 16)


def ranks(w, h, x):
    z = h @ w + x
    pooled = lax.reduce_window(z, -jnp.inf, lax.max, (1, 3), (1, 1), "SAME")
    return jnp.sort(z) - pooled + jax.scipy.special.digamma(2 + z * z)


@pytest.mark.parametrize("operation", [convolution, solves, ranks])
def test_the_hoisted_scan_keeps_what_only_xla_can_do(operation):
    line = jax_rnn.explain_unroll(
        lambda h, x: twice(operation(W, h, x)), H, X, implementation="hoisted"
    )
    assert "gradients are" not in line
    assert_like_scan(gradient_of(loss_of(operation)), W, on=["hoisted"])


@pytest.mark.parametrize("seed", range(4))
def test_the_interpreter_does_a_convolution_of_any_layout_and_geometry(seed):
    rng = np.random.default_rng(seed)
    layout = ["".join(rng.permutation(list(letters))) for letters in ("NCHW", "OIHW", "NCHW")]
    strides, lhs_gaps, rhs_gaps = rng.integers(1, 3, (3, 2)).tolist()
    padding = [(int(rng.integers(-1, 3)), 3), (2, int(rng.integers(3)))]

    def operation(w, h, x):
        image = jnp.einsum(f"NCHW->{layout[0]}", (h + x).reshape(-1, 2, 4, 2))
        kernel = jnp.einsum(f"OIHW->{layout[1]}", w.ravel()[:36].reshape(3, 2, 3, 2))
        sums = lax.conv_general_dilated(
            image, kernel, strides, padding, lhs_gaps, rhs_gaps, tuple(layout)
        )
        sums = jnp.einsum(f"{layout[2]}->NCHW", sums).reshape(4, -1)
        return sums @ jnp.resize(W, (sums.shape[1], 16))

    assert has_compiled_gradient(gradient_of(loss_of(operation)), W)
    assert_like_scan(gradient_of(loss_of(operation)), W, on=["cpu"])


def test_the_inputs_convolution_and_the_kernels_gradient_leave_the_loop():
    def cell(h, x):
        return twice(convolution(jnp.asarray(W), h, x))

    text = jax_rnn.explain_unroll(cell, H, X, implementation="hoisted", verbose=True)
    loops = [
        part.partition("after the loop")[0].partition("carry =")[0]
        for part in text.split("in the loop:")[1:]
    ]
    assert [part.count("conv_general_dilated") for part in loops] == [1, 1, 1]


def test_explain_names_every_obstacle_its_leaf_and_a_way_round():
    def cell(carry, x):
        h = carry["h"] @ W + x
        h = lax.while_loop(lambda v: v.max() > 9, jnp.tanh, h - h.mean())
        key = jax.vmap(jax.random.fold_in)(carry["key"], h.argmax(1))
        return {"h": h + h[h.argmin(1)], "key": key}, h

    first = {"h": H, "key": NOISES["typed"][1]}
    obstacles = jax_rnn.explain_unroll(cell, first, X).split("; and ")
    wanted = [
        ("`carry['key']` works in key", "pass `key` to `unroll`"),
        ("`reduce_sum` at", "mixes the rows", "`carry['h']`", "an `axis`"),
        ("`while` at", "test_expansions.py", "Python integers"),
        ("`gather` at", "`jnp.take_along_axis`"),
    ]
    assert len(obstacles) == len(wanted), obstacles
    for obstacle, words in zip(obstacles, wanted, strict=True):
        assert all(each in obstacle for each in words), obstacle


def test_a_long_inner_loop_matters_only_on_the_carrys_path():
    long = functools.partial(lax.fori_loop, 0, 2000, lambda _, v: jnp.sin(v))
    assert jax_rnn.explain_unroll(lambda h, x: twice(h @ W + long(x)), H, X).startswith("cpu")
    assert "up to 1024" in jax_rnn.explain_unroll(lambda h, x: twice(long(h @ W + x)), H, X)
