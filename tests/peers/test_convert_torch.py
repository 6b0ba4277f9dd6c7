"""PyTorch's modules and files, against PyTorch's own outputs."""

import argparse
import dataclasses
import warnings

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import torch
from convert_checks import assert_same, case_for, run, stacked_states
from rnn_cases import assert_close, draw
from torch import nn
from torch.nn.utils import parametrizations, prune

import jax_rnn
from jax_rnn.convert import from_torch, to_torch

pytestmark = pytest.mark.filterwarnings("error::UserWarning:test_convert_torch")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_matches(module, converted):
    spec, params = converted
    inputs, carry = case_for(spec)
    states = [torch.from_numpy(state) for state in stacked_states(carry)]
    with torch.no_grad():
        x = torch.from_numpy(inputs).transpose(0, 1)
        outputs, final = module.eval()(x, states if len(states) == 2 else states[0])
    ours = run(spec, params, inputs, carry)
    assert_close((stacked_states(ours[0]), ours[1]), (final, outputs.transpose(0, 1)))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(3, 5, 2, bidirectional=True, dropout=0.25),
        lambda: nn.LSTM(3, 5, 2, bidirectional=True, proj_size=2),
        lambda: nn.LSTM(3, 4, bias=False),
        lambda: nn.GRU(3, 4, 11),
        lambda: nn.GRU(3, 4, bidirectional=True, bias=False),
        lambda: nn.RNN(3, 4, 2, nonlinearity="relu"),
        lambda: nn.RNN(3, 4, bidirectional=True),
    ],
)
def test_modules_come_in_and_go_out(make):
    module = make()
    spec, params = from_torch(module)
    assert spec.dropout == module.dropout
    assert_matches(module, (spec, params))
    fresh = make()
    fresh.load_state_dict({k: torch.from_numpy(v) for k, v in to_torch(spec, params).items()})
    assert_same(from_torch(fresh), (spec, params))


@pytest.mark.parametrize(
    "make", [nn.LSTMCell, nn.GRUCell, lambda *sizes: nn.RNNCell(*sizes, nonlinearity="relu")]
)
def test_cells(make):
    cell = make(3, 4)
    spec, params = from_torch(cell)
    inputs, carry = case_for(spec)
    states = [torch.from_numpy(state[0]) for state in stacked_states(carry)]
    with torch.no_grad():
        expected = cell(torch.from_numpy(inputs[:, 0]), states if len(states) == 2 else states[0])
    final, _ = run(spec, params, inputs[:, :1], carry)
    assert_close([state[0] for state in stacked_states(final)], expected)


def test_forget_bias_goes_out_in_the_bias():
    case = draw(jax_rnn.LSTMSpec(3, 4, 2, forget_bias=1.0))
    module = nn.LSTM(3, 4, 2)
    state = to_torch(case.spec, case.params)
    module.load_state_dict({key: torch.from_numpy(value) for key, value in state.items()})
    assert_matches(module, (case.spec, case.params))


def test_a_model_with_several_keeps_each_ones_settings():
    model = nn.ModuleDict(
        {"a": nn.RNN(3, 4, nonlinearity="relu"), "b": nn.RNN(4, 4), "head": nn.Linear(4, 1)}
    )
    for name in "ab":
        assert_matches(model[name], from_torch(model, prefix=name))
    with pytest.raises(ValueError, match="differ in nonlinearity"):
        from_torch(model, prefix=["a", "b"])


def test_the_result_does_not_follow_later_training():
    module = nn.GRU(16, 16)
    _, params = from_torch(module)
    before = np.array(params[0].w_hh)
    with torch.no_grad():
        module.weight_hh_l0.zero_()
    np.testing.assert_array_equal(params[0].w_hh, before)


def legacy_weight_norm(module, name, dim):
    with warnings.catch_warnings(action="ignore"):
        return nn.utils.weight_norm(module, name, dim)


@pytest.mark.parametrize("dim", [0, 1, None])
@pytest.mark.parametrize("normalize", [legacy_weight_norm, parametrizations.weight_norm])
def test_weight_norm(normalize, dim):
    module = normalize(nn.LSTM(3, 4), "weight_hh_l0", dim)
    with torch.no_grad():  # As training does, which leaves the older kind's plain weight stale.
        for parameter in module.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    for converted in [from_torch(module), from_torch(module.state_dict())]:
        assert_matches(module, converted)


def test_pruning():
    module = prune.l1_unstructured(nn.GRU(3, 4), "weight_ih_l0", 0.5)
    assert_matches(module, from_torch(module.state_dict()))


def test_other_parametrizations_convert_live_and_are_refused_saved():
    module = parametrizations.spectral_norm(nn.GRU(3, 4), "weight_hh_l0").eval()
    assert_matches(module, from_torch(module))
    for saved in (module, nn.utils.spectral_norm(nn.GRU(3, 4), "weight_hh_l0")):
        with pytest.raises(ValueError, match=r"weight_hh_l0.*spectral norm"):
            from_torch(saved.state_dict())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_types_are_kept_in_every_container(dtype, tmp_path):
    module = nn.LSTM(3, 4).to(getattr(torch, dtype))
    torch.save(module.state_dict(), tmp_path / "a.pt")
    safetensors.torch.save_file(module.state_dict(), tmp_path / "a.safetensors")
    for source in (module, tmp_path / "a.pt", tmp_path / "a.safetensors"):
        (cell,) = from_torch(source)[1]
        assert cell.w_hh.dtype == jnp.dtype(dtype)
        assert_close(cell.w_hh, module.weight_hh_l0.detach().double(), tolerance=0)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("name", ["last.ckpt", "misnamed.safetensors"])
def test_a_training_checkpoint(zipped, name, tmp_path):
    model = nn.ModuleDict({"rnn": nn.GRU(3, 4), "head": nn.Linear(4, 2)})
    optimizer = torch.optim.Adam(model.parameters())
    model["rnn"](torch.ones(2, 3))[0].sum().backward()
    optimizer.step()
    checkpoint = {
        "model": nn.DataParallel(model).state_dict(),
        "optimizer": optimizer.state_dict(),
        "args": argparse.Namespace(lr=0.1),
        "best": np.float64(0.5),
        "history": np.arange(3),
    }
    torch.save(checkpoint, tmp_path / name, _use_new_zipfile_serialization=zipped)
    allowed = set(torch.serialization.get_safe_globals())
    assert_same(from_torch(tmp_path / name), from_torch(model))
    assert set(torch.serialization.get_safe_globals()) == allowed

    whole = (tmp_path / name).read_bytes()
    for size in (20, len(whole) // 2, len(whole) - 9):
        (tmp_path / name).write_bytes(whole[:size])
        with pytest.raises(ValueError, match=f"{name}.*truncated"):
            from_torch(tmp_path / name)


def test_a_pickled_module_is_not_loaded(tmp_path):
    torch.save(nn.GRU(3, 4), tmp_path / "whole.pt")
    with pytest.raises(ValueError, match=r"pickled torch\.nn\.modules\.rnn\.GRU.*weights_only"):
        from_torch(tmp_path / "whole.pt")


@pytest.mark.filterwarnings("ignore")
def test_torchscript_converts_once_loaded(tmp_path):
    module = nn.RNN(3, 4, nonlinearity="relu")
    torch.jit.script(module).save(tmp_path / "script.pt")
    with pytest.raises(ValueError, match=r"TorchScript.*torch\.jit\.load"):
        from_torch(tmp_path / "script.pt")
    assert_same(from_torch(torch.jit.load(tmp_path / "script.pt")), from_torch(module))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", [nn.LSTM, nn.GRUCell])
def test_quantized_modules_are_refused(make):
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(make(3, 4)))
    with pytest.raises(ValueError, match="'0' is quantized"):
        from_torch(model)


def test_a_cell_of_the_users_own_is_refused():
    class LSTMCell(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight_ih, self.weight_hh = (
                nn.Parameter(torch.ones(8, 3)),
                nn.Parameter(torch.ones(8, 2)),
            )

    with pytest.raises(ValueError, match=r"not one of torch\.nn's.*state_dict"):
        from_torch(LSTMCell())


def test_a_module_without_values_is_refused():
    with pytest.raises(ValueError, match=r"weight_ih_l0.* cannot be read"):
        from_torch(nn.GRU(3, 4, device="meta"))


def test_dropout_can_be_changed():
    spec, _ = from_torch(module := nn.GRU(3, 4, 2, dropout=0.5))
    assert from_torch(module, dropout=0.0)[0] == dataclasses.replace(spec, dropout=0.0)
