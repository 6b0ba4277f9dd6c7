"""The helper's counts, on programs whose launches are known."""

import jax
import jax.numpy as jnp
from h100.compiler import compile_for_h100

MATRIX = jax.ShapeDtypeStruct((256, 256), "float32")


def repeat(times, step, state):
    return jax.lax.scan(lambda state, _: (step(state), None), state, length=times)[0]


def products(launches):
    return sum(launch.is_product for launch in launches)


def test_a_fused_expression_is_one_launch():
    program = compile_for_h100(lambda x: jnp.tanh(x) * 2 + x, MATRIX)
    assert (len(program.outside), program.loops) == (1, [])


def test_a_loops_body_is_its_work_and_its_counter():
    (body,) = compile_for_h100(lambda x: repeat(9, jnp.tanh, x), MATRIX).loops
    assert len(body) == 2


def test_each_product_is_counted_in_its_own_loop():
    def function(x, w):
        def outer(x):
            return repeat(5, lambda x: jnp.tanh(x @ w) @ w.T, jnp.sin(x @ w)) @ x @ x

        return repeat(7, jnp.cos, repeat(3, outer, x)) @ w

    program = compile_for_h100(function, MATRIX, MATRIX)
    assert [products(body) for body in program.loops] == [3, 2, 0]
    assert products(program.outside) == 1
