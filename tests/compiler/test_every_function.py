"""A seeded part of `function_sweep`. The soak runs all of it."""

import random

import function_sweep
import jax
import pytest

from jax_rnn._base.tracing import nested_equations
from jax_rnn._compiler.front import understood

# Each version of JAX gets other functions.
NAMES = random.Random(jax.__version__).sample(function_sweep.names(), 200)


@pytest.mark.parametrize("seed", range(8))
def test_a_drawn_function_gives_the_scans_results(seed):
    names = NAMES[seed::8]
    cases = next(filter(None, (list(function_sweep.cases_of(name)) for name in names)))
    random.Random(seed).shuffle(cases)
    assert any(function_sweep.check(case).keys() - {"unstable"} for case, _ in cases)


def test_every_parameter_of_a_translated_primitive_has_been_judged():
    """A parameter that JAX adds only stops cells from compiling, but someone should decide that."""
    names = [name for name in function_sweep.names() if name.startswith("lax.")]
    names += ["jnp.asarray", "jnp.unstack", "jnp.max", "jnp.min", "jnp.sum", "jnp.flip"]
    found = {}
    for name in names:
        for _, closed in function_sweep.cases_of(
            name, [["f(a)", "f(a, b)", "f(a > 0, b > 0)"]], [False]
        ):
            for eqn in nested_equations(closed.jaxpr.eqns):
                found.setdefault(eqn.primitive.name, set()).update(eqn.params)
    translated = found.keys() & understood.PARAMETERS.keys()
    unjudged = {
        name: left
        for name in translated
        if (left := found[name] - {*understood.PARAMETERS[name], *understood.PLACEMENT})
    }
    assert len(translated) > 70 and not unjudged
