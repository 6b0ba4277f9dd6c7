"""PyTorch modules that compute more than their weights show, and some that only seem to."""

import copy

import pytest
import torch
from convert_checks import assert_same, despite
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from jax_rnn.convert import from_torch, load_all

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Residual(nn.LSTM):
    def forward(self, x, state=None):
        y, state = super().forward(x, state)
        return x + y, state


class Scaled(nn.GRUCell):
    def __init__(self):
        super().__init__(3, 4)
        self.gain = nn.Parameter(torch.ones(4))

    def forward(self, x, h):
        return self.gain * super().forward(x, h)


class Wide(nn.GRU):
    def reset_parameters(self):
        for weight in self.parameters():
            nn.init.normal_(weight)


def changed(change):
    change(module := nn.GRU(3, 4))
    return module


def with_start(value):
    model = nn.ModuleDict({"rnn": nn.GRU(3, 4)})
    model.h0 = nn.Parameter(torch.full((1, 1, 4), value))
    return model


class AlwaysNoisy(nn.Module):
    def forward(self, weight):
        return nn.functional.dropout(weight)


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: Residual(4, 4), "Residual with a `forward` of its own"),
        (lambda: changed(lambda m: setattr(m, "forward", abs)), "`forward` of its own"),
        (lambda: changed(lambda m: m.register_forward_hook(max)), "forward hook max"),
        (lambda: changed(lambda m: m.register_forward_pre_hook(min)), "forward hook min"),
    ],
)
def test_what_is_warned_of(make, message):
    source = make()
    for converter in (from_torch, load_all):
        with pytest.warns(UserWarning, match=message) as caught:
            converter(source)
        assert caught[0].filename == __file__


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: nn.Sequential(Scaled()), r"also holds \['0.gain'\]"),
        (lambda: nn.Sequential(Scaled()).state_dict(), r"also holds \['0.gain'\]"),
        (lambda: with_start(0.5), "'h0' beside it.*`carry`"),
        (lambda: with_start(0.5).state_dict(), "'h0' beside it"),
        (
            lambda: parametrize.register_parametrization(
                nn.GRU(3, 4), "weight_hh_l0", AlwaysNoisy()
            ),
            "random even in eval mode",
        ),
    ],
)
def test_what_is_known_to_differ(make, message):
    source = make()
    for converter in (from_torch, load_all):
        despite(message, converter, source)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Wide(3, 4),
        lambda: with_start(0.0),
        lambda: prune.l1_unstructured(nn.GRU(3, 4), "weight_ih_l0", 0.5),
        lambda: nn.ModuleDict({"rnn": nn.GRU(3, 4), "head": nn.Linear(4, 1)}),
    ],
)
def test_the_stock_equations_convert_in_silence(make):
    module = make()
    assert_same(from_torch(module), from_torch(module.state_dict()))


def test_weight_dropout_in_training_mode_gives_the_undropped_weights():
    module = nn.LSTM(3, 8)
    expected = from_torch(module)
    parametrize.register_parametrization(module, "weight_hh_l0", nn.Dropout(0.5))
    seed = torch.get_rng_state()
    assert_same(from_torch(module.train()), expected)
    assert all(part.training for part in module.modules())
    assert torch.equal(torch.get_rng_state(), seed)


def test_converting_does_not_advance_a_power_iteration():
    module = parametrizations.spectral_norm(nn.GRU(3, 16), "weight_hh_l0").train()
    module.parametrizations.weight_hh_l0.original.data.normal_()
    before = copy.deepcopy(module.state_dict())
    converted = from_torch(module)
    assert all(map(torch.equal, module.state_dict().values(), before.values()))
    assert_same(converted, from_torch(module.eval()))
