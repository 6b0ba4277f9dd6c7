"""An operation is compiled only with the parameters and types that the compiler knows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from own_scan import H, W, X, assert_like_scan, gradient_of, twice

import jax_rnn
from jax_rnn._compiler.front import understood

EDGES = W > 0.3
DECLINED = {
    "update_jaxpr": lambda z: z.at[:, :8].apply(jnp.tanh),
    "precision": lambda z: jnp.dot(z, W, precision=lax.DotAlgorithmPreset.F16_F16_F16),
    "a product in bool": lambda z: z + ~((z > 0) @ EDGES),
    "product in bool": lambda z: z + jnp.einsum("bi,bi->b", z > 0, z > 0.5)[:, None],
    "rounds its factors": lambda z: lax.dot(z, W, preferred_element_type=jnp.bfloat16) + z,
    "`cond`": lambda z: lax.platform_dependent(z, cpu=jnp.tanh, cuda=jnp.cos, default=jnp.sin),
}
if jax.__version_info__ >= (0, 10):
    DECLINED["out_dtype"] = lambda z: z + lax.mul(z, jnp.ones_like(z), out_dtype=jnp.bfloat16)


@pytest.mark.parametrize("cause", DECLINED)
def test_what_is_not_understood_is_named_and_runs_as_the_scan(cause):
    def cell(h, x):
        return twice(DECLINED[cause](h @ W + x) / 2)

    for emitter in ("cpu", "hoisted"):
        with pytest.raises(ValueError, match=cause):
            jax_rnn.unroll(cell, H, X, implementation=emitter)
    assert_like_scan(lambda run: run(cell, H, X), on=[None])


def test_an_unknown_parameter_is_not_ignored(monkeypatch):
    monkeypatch.setitem(understood.PARAMETERS, "integer_pow", {})
    line = jax_rnn.explain_unroll(lambda h, x: twice(jnp.tanh(h @ W + x) ** 3), H, X)
    assert line.startswith("xla") and "`integer_pow`" in line and "`y`" in line


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_keys_may_be_outputs_of_a_checkpointed_loop(implementation):
    def keys(**options):
        def cell(h, x, key):
            return jnp.tanh(h @ W + x), jax.random.split(key, 4)

        options |= {"key": jax.random.key(0), "implementation": implementation}
        return jax.random.key_data(jax_rnn.unroll(cell, H, X, **options)[1])

    np.testing.assert_array_equal(keys(checkpoint_every=4), keys())


@pytest.mark.parametrize("emitter", ["cpu", "hoisted"])
def test_a_long_chain_does_not_overflow_the_stack(emitter):
    def loss(run, w):
        def cell(h, x):
            for _ in range(350):
                h = h + w * h
            return twice(h + x)

        return run(cell, H, X)[1].sum()

    def run(*arguments):
        return jax_rnn.unroll(*arguments, implementation=emitter)

    lowered = jax.jit(lambda w: gradient_of(loss)(run, w)).lower(H[0] / 1e4)
    assert lowered.out_info.shape == (16,)


def test_a_step_that_is_too_wide_to_compile_quickly_is_left_to_the_scan():
    def cell(h, x):
        return twice(jnp.tanh(2 * h + x) * jnp.sin(h[:, ::-1]))

    arrays = [jax.ShapeDtypeStruct(shape, "f") for shape in [(2, 2**20), (2, 3, 2**20)]]
    lines = []
    jax.eval_shape(lambda *a: lines.append(jax_rnn.explain_unroll(cell, *a)), *arrays)
    assert lines[0].startswith("xla") and "so wide" in lines[0]


def test_a_matrix_is_not_copied_for_many_vectors_of_a_row():
    w, h = np.zeros((128, 128), "f"), np.zeros((2, 100, 128), "f")
    arguments = lambda h, x: twice(h @ w + x), h, np.stack([h, h], 1)
    assert jax_rnn.explain_unroll(*arguments).startswith("cpu")  # It holds the matrix once.
    with pytest.raises(ValueError, match="100 vectors"):
        jax_rnn.explain_unroll(*arguments, implementation="hoisted")
