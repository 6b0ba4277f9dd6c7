"""The interpreter's own elementwise functions, against float64 over their whole range."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_rnn
from jax_rnn._backends import cpu

EDGES = [0.0, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 88.5, 89.0, 4097.0, 2.0**23 + 1, 3e38, np.inf, np.nan]
SIZES = np.concatenate([np.geomspace(1e-30, 1e30, 601), np.linspace(0, 12, 1201), EDGES])
POINTS = np.float32([*SIZES, *-SIZES])
PAIRS = np.float32(np.meshgrid(*[[*EDGES, 0.3, 7.7, -0.3, -1, -2, -3, -7.7, -np.inf]] * 2))


def _round_away(x):
    return np.copysign(np.floor(abs(x) + 0.5), x)


# The function, its float64 reading, and the absolute error that it may have near its zeros.
UNARY = {
    "acos": (lax.acos, np.arccos, 0),
    "asin": (lax.asin, np.arcsin, 0),
    "asinh": (lax.asinh, np.arcsinh, 0),
    "atan": (lax.atan, np.arctan, 0),
    "atanh": (lax.atanh, np.arctanh, 0),
    "ceil": (lax.ceil, np.ceil, 0),
    "cos": (lax.cos, np.cos, 1e-7),
    "cosh": (lax.cosh, np.cosh, 0),
    "erf": (lax.erf, np.vectorize(math.erf), 0),
    "erfc": (lax.erfc, np.vectorize(math.erfc), 1e-9),
    "exp": (lax.exp, np.exp, 0),
    "expm1": (lax.expm1, np.expm1, 0),
    "floor": (lax.floor, np.floor, 0),
    "inverse cube": (lambda x: x**-3, lambda x: 1 / (x**3 * (abs(x**3) >= 2.0**-126)), 0),
    "log": (lax.log, np.log, 0),
    "log1p": (lax.log1p, np.log1p, 0),
    "logistic": (lax.logistic, lambda x: 1 / (1 + np.exp(-x)), 1e-12),
    "round": (lax.round, _round_away, 0),
    "round to even": (jnp.round, np.round, 0),
    "rsqrt": (lax.rsqrt, lambda x: 1 / np.sqrt(x), 0),
    "sign": (lax.sign, np.sign, 0),
    "sin": (lax.sin, np.sin, 1e-7),
    "sinh": (lax.sinh, np.sinh, 0),
    "tanh": (lax.tanh, np.tanh, 0),
}
BINARY = {
    "atan2": (lax.atan2, np.arctan2, 0),
    "max": (lax.max, np.maximum, 0),
    "min": (lax.min, np.minimum, 0),
    "pow": (lax.pow, np.power, 0),
    "rem": (lax.rem, np.fmod, 0),
}


@pytest.mark.parametrize("name", UNARY | BINARY)
def test_a_function_is_right_to_a_few_roundings(name):
    function, reading, absolute = (UNARY | BINARY)[name]
    operands = [POINTS] if name in UNARY else [side.ravel() for side in PAIRS]

    @jax.jit
    def run(*operands):
        def cell(carry, _):
            return (function(*carry), *carry[1:]), None

        return jax_rnn.unroll(cell, operands, None, length=1, batch_ndim=0, implementation="cpu")

    with np.errstate(all="ignore"):
        expected = np.float32(reading(*map(np.float64, operands)))
    for isa in cpu.instruction_sets():
        with cpu.forced(isa):
            got = np.asarray(run(*operands)[0][0])
        # Denormals count as zero.
        np.testing.assert_allclose(got, expected, 1.5e-6, max(absolute, 2e-38), err_msg=isa)
