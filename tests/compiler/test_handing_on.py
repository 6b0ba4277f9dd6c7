"""By default a backend that declines hands on to the next. A named one raises."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from own_scan import H, W, X, assert_like_scan, gradient_of, twice
from rnn_cases import assert_close

import jax_rnn
from jax_rnn._backends.hoisted.scan import HoistedScan


@pytest.fixture
def hoisted_sweeps(monkeypatch):
    """For each sweep that the hoisted scan runs, whether it is a backward one."""
    sweeps, run = [], HoistedScan.run

    def noting(self, call, schedule, arrays, mask):
        sweeps.append("d_carry" in arrays)
        return run(self, call, schedule, arrays, mask)

    monkeypatch.setattr(HoistedScan, "run", noting)
    jax.clear_caches()
    with jax.default_device(jax.devices("cpu")[0]):
        yield sweeps


def cell_with(function, w):
    return lambda h, x: twice(function(h @ w + x))


def loss_with(function):
    return lambda run, w: run(cell_with(function, w), H, X)[1].sum()


@pytest.mark.parametrize(
    "function, cause",
    [
        (lambda z: jnp.cbrt(2 + jnp.tanh(z)), "`cbrt`"),
        (lambda z: jnp.tanh(z) + (z > 0).astype(jnp.float16), "float16"),
    ],
)
def test_what_the_interpreter_lacks_goes_to_the_hoisted_scan(function, cause, hoisted_sweeps):
    line = jax_rnn.explain_unroll(cell_with(function, W), H, X)
    assert line.startswith("hoisted") and cause in line
    assert_like_scan(gradient_of(loss_with(function)), W, on=[None])
    assert True in hoisted_sweeps
    with pytest.raises(ValueError, match=f'"cpu" cannot run this call: .*{cause}'):
        jax_rnn.unroll(cell_with(function, W), H, X, implementation="cpu")


def test_the_backward_pass_alone_is_handed_on(hoisted_sweeps):
    odd = jax.custom_vjp(jnp.tanh)
    odd.defvjp(lambda z: (jnp.tanh(z), z), lambda z, g: (g / jnp.cbrt(8 + z * z),))
    line = jax_rnn.explain_unroll(cell_with(odd, W), H, X)
    assert line.startswith("cpu") and 'handed on to "hoisted"' in line
    assert_like_scan(gradient_of(loss_with(odd)), W, on=[None])
    assert hoisted_sweeps == [False, True]


@pytest.mark.parametrize("kind", ["unroll", "rnn"])
def test_an_export_is_handed_on(kind, hoisted_sweeps):
    spec, lengths = jax_rnn.ElmanSpec(16, 16, bias=False), [6, 0, 2, 5]

    def loss(w):
        if kind == "unroll":
            return jax_rnn.unroll(cell_with(jnp.tanh, w), H, X, seq_lengths=lengths)[1].sum()
        return jax_rnn.rnn(spec, (jax_rnn.CellParams(w, w),), X, seq_lengths=lengths)[1].sum()

    run = jax.jit(jax.value_and_grad(loss))
    exported = jax.export.export(run)(W)
    assert True in hoisted_sweeps and "jax_rnn_cpu" not in exported.mlir_module()
    assert_close(exported.call(W), run(W), 5e-5)


def test_a_kernel_that_fails_its_check_is_handed_on(hoisted_sweeps, monkeypatch):
    spec = jax_rnn.GRUSpec(16, 16)
    params = jax_rnn.init(jax.random.key(0), spec)
    monkeypatch.setattr(jax_rnn._backends.cpu.KERNEL, "distrust", lambda *_: "it is off today")
    line = jax_rnn.explain(spec, params, X)
    assert line.startswith("hoisted") and "it is off today" in line
    with pytest.warns(RuntimeWarning, match="it is off today"):
        got = jax.jit(functools.partial(jax_rnn.rnn, spec))(params, X)
    assert hoisted_sweeps == [False]
    assert_close(got, jax_rnn.rnn(spec, params, X, implementation="xla"))


def test_float64_is_hoisted_unless_there_is_no_product_to_move():
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        arrays = np.float64(H), np.float64(X)
        assert jax_rnn.explain_unroll(cell_with(jnp.tanh, W), *arrays).startswith("hoisted")
        line = jax_rnn.explain_unroll(lambda h, x: twice(h / 2 + x), *arrays)
    assert line.startswith("xla") and "no product" in line
