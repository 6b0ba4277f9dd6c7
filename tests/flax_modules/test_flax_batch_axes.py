"""`RNN` finds a cell's batch axes wherever they are, even if another axis has their size."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from rnn_cases import assert_close

import jax_rnn.linen
import jax_rnn.nnx

both = pytest.mark.parametrize("framework", ["linen", "nnx"])
X = np.random.default_rng(0).standard_normal((3, 4, 5), np.float32)
MASK = np.array([[1, 0, 1, 1], [1, 1, 0, 0], [0, 1, 1, 0]], bool)
RESETS = np.array([[0, 0, 1, 0], [0, 1, 0, 0], [0, 0, 0, 0]], bool)


def layer_of(framework, step, start, **options):
    """`start(batch_shape)` gives the first carry."""

    class Linen(nn.RNNCellBase):
        num_feature_axes = 1

        def __call__(self, carry, x):
            return step(carry, x)

        def initialize_carry(self, rng, input_shape):
            return start(input_shape[:-1])

    class NNX(nnx.RNNCellBase):
        num_feature_axes = 1

        def __call__(self, carry, x):
            return step(carry, x)

        def initialize_carry(self, input_shape, rngs=None):
            return start(input_shape[:-1])

    if framework == "nnx":
        return jax_rnn.nnx.RNN(NNX(), return_carry=True, **options)
    return jax_rnn.linen.RNN(Linen(), return_carry=True, **options).bind({})


def two_layers(h, x):
    a = jnp.tanh(x + h[0])
    return (jnp.stack([a, jnp.tanh(a - h[1])]),) * 2


def layers_first(batch_shape):
    return jnp.ones((2, *batch_shape, 5))


def by_rows(x, reverse=False, **marks):
    """The same cell with the batch first, in the layout of Flax's results."""

    def step(h, x):
        return jax.tree.map(lambda a: jnp.moveaxis(a, 0, -2), two_layers(jnp.moveaxis(h, -2, 0), x))

    start, count = jnp.ones((*x.shape[:-2], 2, 5)), x.ndim - 2
    options = {"reset_carry": start, "batch_ndim": count, "reverse": reverse}
    final, y = jax_rnn.unroll(step, start, x, **options, **marks, implementation="xla")
    return jnp.moveaxis(final, -2, 0), jnp.moveaxis(jnp.moveaxis(y, -2, 0), -2, count)


@both
@pytest.mark.parametrize("rows", [2, 3])
@pytest.mark.parametrize("reverse", [False, True])
def test_layers_may_come_first(framework, rows, reverse):
    x, lengths = X[:rows], np.array([4, 1, 2])[:rows]
    for marks in ({"seq_lengths": lengths}, {"mask": MASK[:rows], "resets": RESETS[:rows]}):
        layer = layer_of(framework, two_layers, layers_first, reverse=reverse, keep_order=True)
        assert_close(layer(x, **marks), by_rows(x, reverse, **marks))


@both
def test_layers_may_come_before_two_batch_axes(framework):
    x, lengths = np.stack([X[:2], X[1:]]), np.array([[4, 1], [2, 3]])
    layer = layer_of(framework, two_layers, layers_first)
    got = layer(x, seq_lengths=lengths, initial_carry=layers_first((2, 2)))
    assert_close(got, by_rows(x, seq_lengths=lengths))


@both
def test_an_array_that_only_has_the_size_of_the_batch_has_no_rows(framework):
    def step(carry, x):
        return (carry[0] + x, carry[1] + 1), carry[1]

    layer = layer_of(framework, step, lambda batch: (jnp.zeros((*batch, 5)), jnp.zeros(3)))
    (sums, counts), outputs = layer(X, mask=MASK)
    assert_close(sums, (X * MASK[..., None]).sum(1))
    assert (counts.tolist(), outputs.tolist()) == ([4] * 3, [[0, 1, 2, 3]] * 3)


@both
@pytest.mark.parametrize("start", [lambda batch: jnp.zeros((*batch, 5)), lambda _: 0 * X[:, 0]])
def test_a_cell_that_is_tied_to_one_batch_has_it_first(framework, start):
    layer = layer_of(framework, lambda h, x: (h + x * X[:, 0],) * 2, start)
    assert_close(layer(X, mask=MASK)[0], (X * MASK[..., None]).sum(1) * X[:, 0])


@both
def test_a_carry_that_merges_the_batch_with_another_axis_is_refused(framework):
    layer = layer_of(framework, lambda h, x: (h + x.ravel(), x), lambda b: jnp.zeros(5 * b[0]))
    assert_close(layer(X)[0], X.sum(1).ravel())
    with pytest.raises(ValueError, match=r"shape \(15,\) that merges the batch"):
        layer(X, resets=RESETS)


@both
@pytest.mark.parametrize("start", [lambda _: layers_first((2,)), lambda _: 1 / 0])
def test_the_step_shows_the_axes_where_initialize_carry_does_not(framework, start):
    layer = layer_of(framework, two_layers, start)
    got = layer(X[:2], mask=MASK[:2], initial_carry=layers_first((2,)))
    assert_close(got, by_rows(X[:2], mask=MASK[:2]))


def test_a_linen_cell_with_parameters_gives_the_real_steps_of_flax():
    class TwoLayers(nn.RNNCellBase):
        num_feature_axes = 1

        @nn.compact
        def __call__(self, h, x):
            h = two_layers(h, nn.Dense(5)(x))[0]
            return h, h[1]

        def initialize_carry(self, rng, input_shape):
            return layers_first(input_shape[:-1])

    def run(rnn):
        layer = rnn(TwoLayers())
        variables = layer.init(jax.random.key(0), X[:2], seq_lengths=jnp.array([4, 1]))
        outputs = layer.apply(variables, X[:2], seq_lengths=jnp.array([4, 1]))
        return variables, outputs[0], outputs[1, 0]

    assert_close(*jax.jit(lambda: [run(jax_rnn.linen.RNN), run(nn.RNN)])())
