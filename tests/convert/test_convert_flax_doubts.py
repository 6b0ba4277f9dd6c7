"""Flax models that compute more than their cells' weights show, and some that only seem to."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from convert_checks import assert_same, built, despite, run, variables_of
from flax import nnx
from rnn_cases import assert_close

from jax_rnn.convert import from_flax

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X = np.random.default_rng(0).standard_normal((2, 5, 3), np.float32)


def bound(module):
    return module.bind(variables_of(module, X))


class Doubled(nn.GRUCell):
    def __call__(self, carry, x):
        return super().__call__(carry, 2 * x)


class StartsAtOne(nn.GRUCell):
    def initialize_carry(self, rng, input_shape):
        return 1 + super().initialize_carry(rng, input_shape)


class Skipping(nn.RNN):
    def __call__(self, x):
        return x + super().__call__(x)


class Hiding(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.RNN(nn.GRUCell(3), reverse=True)(x)


class Learned(nn.Module):
    def setup(self):
        self.rnn = nn.RNN(nn.GRUCell(3))
        self.h0 = self.param("h0", nn.initializers.zeros, (2, 3))

    def __call__(self, x):
        return self.rnn(x, initial_carry=self.h0)


class Renamed(nn.GRUCell):
    def describe(self):
        return "a GRU"


@pytest.mark.parametrize(
    "module, message",
    [
        (nn.RNN(Doubled(3)), "'cell' is a Doubled with a `__call__` of its own"),
        (nn.RNN(StartsAtOne(3)), "`initialize_carry` of its own"),
        (Skipping(nn.GRUCell(3)), "Skipping with a `__call__`"),
        (Hiding(), "compact method.*`reverse`"),
    ],
)
def test_linen_modules_that_are_warned_of(module, message):
    with pytest.warns(UserWarning, match=message) as caught:
        from_flax(bound(module))
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    "module, message",
    [
        (nn.RNN(nn.LSTMCell(3, carry_init=nn.initializers.normal())), "`carry_init`.*`carry`"),
        (Learned(), "'h0' beside it"),
        (nn.WeightNorm(nn.RNN(nn.GRUCell(3)), use_scale=False), "inside a WeightNorm"),
    ],
)
def test_linen_modules_that_are_known_to_differ(module, message):
    despite(message, from_flax, bound(module))


@pytest.mark.parametrize(
    "cell",
    [Renamed(3), nn.remat(nn.GRUCell)(3), nn.GRUCell(3, carry_init=nn.initializers.constant(0))],
)
def test_linen_cells_with_the_stock_equations_convert_in_silence(cell):
    module = bound(nn.RNN(cell))
    assert_same(from_flax(module), from_flax(module.variables))


class Halved(nnx.GRUCell):
    def __call__(self, carry, x):
        return super().__call__(carry, x / 2)


class Squashing(nnx.Linear):
    def __call__(self, x):
        return jax.nn.tanh(super().__call__(x))


def cell_with(**parts):
    def make(rngs):
        cell = nnx.GRUCell(3, 2, rngs=rngs)
        for name, part in parts.items():
            setattr(cell, name, part(rngs))
        return cell

    return make


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda r: Halved(3, 2, rngs=r), "Halved with a `__call__`"),
        (cell_with(dense_i=lambda r: Squashing(3, 6, rngs=r)), "dense_i' is a Squashing"),
    ],
)
def test_nnx_modules_that_are_warned_of_alone_and_in_a_dict(make, message):
    module = built(make)
    for source in (module, {"model": module}):
        with pytest.warns(UserWarning, match=message):
            from_flax(source)


@pytest.mark.parametrize(
    "make, message",
    [
        (
            cell_with(mix=lambda r: nnx.Sequential(nnx.Linear(2, 2, rngs=r))),
            "also holds.*mix/layers",
        ),
        (lambda r: nnx.WeightNorm(nnx.GRUCell(3, 2, rngs=r), rngs=r), "inside a WeightNorm"),
    ],
)
def test_nnx_modules_that_are_known_to_differ(make, message):
    module = built(make)
    for source in (module, {"model": module}):
        despite(message, from_flax, source)


class Normalized(nn.Module):
    """The wrappers are siblings of what they wrap."""

    def setup(self):
        self.plain, self.scaled = nn.RNN(nn.GRUCell(3)), nn.RNN(nn.GRUCell(3))
        self.norm, self.head = nn.WeightNorm(self.scaled), nn.WeightNorm(nn.Dense(2))

    def __call__(self, x):
        return self.head(self.norm(self.plain(x)))


def test_weight_norm_is_refused_only_for_the_cell_that_it_wraps():
    module = bound(nn.WeightNorm(nn.RNN(nn.GRUCell(4))))
    for source in (module, module.variables):
        with pytest.raises(ValueError, match=r"inside a WeightNorm.*kernel/scale"):
            from_flax(source)
    variables = variables_of(Normalized(), X)
    assert_same(from_flax(variables, prefix="plain"), from_flax(variables["params"]["plain"]))
    with pytest.raises(ValueError, match="inside a WeightNorm"):
        from_flax(variables, prefix="scaled")


def test_spectral_norm_is_refused():
    module = nn.SpectralNorm(nn.RNN(nn.GRUCell(4)))
    shapes = jax.eval_shape(lambda: module.init(jax.random.key(0), X, update_stats=False))
    with pytest.raises(ValueError, match=r"SpectralNorm.*kernel/sigma"):
        from_flax(jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), shapes))


class Nested(nn.Module):
    def setup(self):
        cell = nn.GRUCell(2, activation_fn=jax.nn.relu)
        self.parts = {"towers": [{"back": nn.RNN(cell, reverse=True, keep_order=True)}]}

    def __call__(self, x):
        return self.parts["towers"][0]["back"](x)


def test_submodules_in_containers_keep_their_options():
    variables = variables_of(Nested(), X)
    expected = jax.jit(Nested().apply)(variables, X)
    for source in (Nested().bind(variables), {"model": Nested().bind(variables)}):
        assert_close(run(*from_flax(source), X)[1], expected)


def test_layers_that_take_different_axes_for_time_are_no_stack():
    layers = [nn.RNN(nn.GRUCell(3)), nn.RNN(nn.GRUCell(3), time_major=True)]
    with pytest.raises(ValueError, match="2 RNNs"):
        from_flax(bound(nn.Sequential(layers)))
