"""What the converters' tests share."""

import re

import jax
import numpy as np
import pytest
from flax import nnx
from rnn_cases import assert_close, draw

import jax_rnn

run = jax.jit(jax_rnn.rnn)


def case_for(spec, seed=0):
    """Inputs and a nonzero carry for `spec`, as NumPy arrays."""
    case = draw(spec, seed=seed)
    return case.inputs, case.carry


def randomized(tree, seed=0):
    """The tree with every floating leaf redrawn, so that no bias is zero."""
    rng = np.random.default_rng(seed)

    def redraw(leaf):
        if not jax.numpy.issubdtype(getattr(leaf, "dtype", int), np.floating):
            return leaf
        return rng.normal(0, 0.5, leaf.shape).astype(leaf.dtype)

    return jax.tree.map(redraw, tree)


def variables_of(module, *inputs):
    return randomized(jax.eval_shape(module.init, jax.random.key(0), *inputs))


def built(make):
    """An NNX module with random parameters, without compiling its initializers."""
    module = nnx.eval_shape(lambda: make(nnx.Rngs(0)))
    nnx.update(module, randomized(nnx.state(module, nnx.Param)))
    return module


def assert_same(converted, expected):
    """Two `(spec, params)` are equal bit for bit."""
    assert converted[0] == expected[0]
    assert jax.tree.structure(converted[1]) == jax.tree.structure(expected[1])
    assert_close(converted[1], expected[1], tolerance=0)


def first_h(converted, x=0.0, c=0.0):
    """The first output of a cell with one input and one unit, from h = 0."""
    spec, params = converted
    zero = np.zeros((1, 1), np.float32)
    state = jax_rnn.LSTMCarry(zero + c, zero) if isinstance(spec, jax_rnn.LSTMSpec) else zero
    return run(spec, params, zero[None] + x, (state,))[1].item()


def stacked_states(carry):
    """A carry as `[h]` or `[h, c]`, each `[cells, batch, features]`."""
    if isinstance(carry[0], tuple):
        return [np.stack([h for _, h in carry]), np.stack([c for c, _ in carry])]
    return [np.stack(carry)]


def despite(message, converter, source, **options):
    """Converts a source that is refused with `message`, which `strict=False` makes a warning."""
    with pytest.raises(ValueError, match=f"{message}.*pass strict=False"):
        converter(source, **options)
    with pytest.warns(UserWarning) as caught:
        converted = converter(source, strict=False, **options)
    assert any(re.search(message, str(warning.message)) for warning in caught)
    return converted
