"""Matrix states against Transformers, xlstm and flash-linear-attention: values and gradients."""

import importlib.metadata
import runpy
import warnings

import any_cell
import jax
import matrix_cases
import numpy as np
import pytest
import torch
from rnn_cases import assert_close, assert_gradients_close
from transformers import Mamba2Config, Qwen3NextConfig
from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet
from xlstm.blocks.mlstm.layer import mLSTMLayer, mLSTMLayerConfig

import jax_rnn
from jax_rnn import convert

WIDTH, STEPS = 12, 21
INPUTS, COTANGENT = any_cell.normal_like([np.empty((2, STEPS, WIDTH))] * 2, 0)


def qwen(**options):
    config = Qwen3NextConfig(
        hidden_size=WIDTH, num_hidden_layers=1, linear_num_value_heads=4, linear_num_key_heads=2,
        linear_key_head_dim=5, linear_value_head_dim=3, linear_conv_kernel_dim=3, **options,
    )  # fmt: skip
    return Qwen3NextGatedDeltaNet(config, 0)


def mamba(**options):
    config = Mamba2Config(
        hidden_size=WIDTH, num_hidden_layers=1, num_heads=4, head_dim=6, state_size=5, n_groups=2,
        chunk_size=8, **options,
    )  # fmt: skip
    return Mamba2Mixer(config, 0)


def mlstm(width=WIDTH, **options):
    config = mLSTMLayerConfig(
        embedding_dim=width, context_length=STEPS, round_proj_up_to_multiple_of=8, **options
    )
    return mLSTMLayer(config)


def with_drawn_weights(module):
    torch.manual_seed(0)
    for weight in module.parameters():
        torch.nn.init.normal_(weight, std=0.4)
    return module.eval()


def mlstm_by_steps(module, inputs):
    """Its parallel form has another stabilizer, which shows through the divisor's epsilon."""
    states, outputs = {}, []
    for x in inputs.split(1, dim=1):
        y, states = module.step(x, **states)
        outputs.append(y)
    return torch.cat(outputs, 1)


@pytest.mark.parametrize(
    "make, options",
    [
        (qwen, {"rms_norm_eps": 1e-3}),
        (mamba, {}),
        (mamba, {"use_bias": True, "use_conv_bias": False, "layer_norm_epsilon": 1e-2}),
        (mlstm, {"num_heads": 3}),
        (mlstm, {"num_heads": 2, "bias": True, "qkv_proj_blocksize": 2, "conv1d_kernel_size": 2}),
    ],
)
def test_a_converted_layer_has_the_same_outputs_and_gradients(make, options):
    module, inputs = with_drawn_weights(make(**options)), torch.tensor(INPUTS, requires_grad=True)
    with warnings.catch_warnings(action="error"):
        spec, params = convert.from_torch(module)
    expected = module(inputs)
    expected.backward(torch.tensor(COTANGENT))
    # Conversion only moves entries, so it converts the gradients too.
    gradients = {name: weight.grad for name, weight in module.named_parameters()}
    _, d_params = convert.from_torch(gradients, **vars(spec))

    @jax.jit
    def train(*arguments):
        outputs, pull_back = jax.vjp(lambda *a: jax_rnn.rnn(spec, *a)[1], *arguments)
        return outputs, pull_back(COTANGENT)

    outputs, got = train(params, INPUTS)
    assert_close(outputs, expected.detach().numpy())
    assert_gradients_close(got, (d_params, inputs.grad.numpy()))
    if make is mlstm:
        with torch.no_grad():
            assert_close(outputs, mlstm_by_steps(module, inputs).numpy())


def test_an_mlstm_is_drawn_from_the_same_distributions():
    torch.manual_seed(0)
    spec, (theirs,) = convert.from_torch(mlstm(256, num_heads=128))
    (ours,) = jax.jit(jax_rnn.init)(jax.random.key(0), spec)
    for own, other in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        got, expected = (np.quantile(a, [0.2, 0.4, 0.6, 0.8]) for a in (own, other))
        np.testing.assert_allclose(got, expected, atol=0.15 * np.ptp(expected))


@pytest.mark.parametrize("make, option", [(qwen, "num_key_heads"), (mamba, "num_groups")])
def test_a_state_dict_must_be_told_how_its_keys_are_shared(make, option, tmp_path):
    model = torch.nn.ModuleDict({"first": make(), "second": make()})
    torch.save(model.state_dict(), path := tmp_path / "model.pt")
    with pytest.raises(ValueError, match=f"does not say what `{option}` is for 'second'"):
        convert.from_torch(path, prefix="second")
    with pytest.raises(ValueError, match=f"`{option}` must divide its 4 heads"):
        convert.from_torch(path, prefix="second", **{option: 5})
    spec, params = convert.from_torch(path, prefix=["first", "second"], **{option: 2})
    each = convert.load_all(model)
    assert spec.num_layers == 2 and getattr(spec, option) == 2
    assert_close(params, each["first"][1] + each["second"][1], 0)


def test_beside_an_lstm_a_layer_must_be_named():
    model = torch.nn.ModuleDict({"lstm": torch.nn.LSTM(3, 4), "mixer": mamba()})
    assert isinstance(convert.from_torch(model)[0], jax_rnn.LSTMSpec)
    assert isinstance(convert.from_torch(model, prefix="mixer")[0], jax_rnn.Mamba2Spec)


def lookalike():
    module = torch.nn.Module()
    for name, part in [*mamba().named_children(), *mamba().named_parameters(recurse=False)]:
        setattr(module, name, part)
    return module


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: qwen(hidden_act="gelu"), "hidden_act='gelu'"),
        (lambda: mamba(time_step_limit=(0.0, 0.5)), "time_step_limit"),
        (lookalike, "is a Module, not Transformers'"),
        (lambda: mlstm().state_dict() | {"extra.weight": torch.ones(2)}, "extra.weight"),
        (lambda: mlstm().state_dict() | {"k_proj.weight": torch.ones(3, 8, 8)}, "k_proj.weight"),
        (lambda: mlstm().state_dict() | {"proj_up.bias": torch.ones(48)}, "proj_down.bias.*miss"),
        (lambda: {"layer.igate_preact.weight": torch.ones(2, 3)}, "igate_preact.*is not"),
    ],
)
def test_what_no_spec_expresses_is_refused_by_name(make, message):
    with pytest.raises(ValueError, match=message):
        convert.from_torch(make())


def test_a_hook_inside_a_layer_is_a_doubt():
    module = qwen()
    module.out_proj.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="'out_proj' has the forward hook"):
        convert.from_torch(module)


def naive_reference(family):
    """Importing the package would need Triton."""
    path = importlib.metadata.distribution("fla-core").locate_file(f"fla/ops/{family}/naive.py")
    return runpy.run_path(str(path))[f"naive_recurrent_{family}"]


@pytest.mark.parametrize(
    "family, kind",
    [
        ("gated_delta_rule", {}),
        ("kda", {"decay": "key", "key_heads": 2}),
        ("simple_gla", {"beta": False}),
        ("gla", {"decay": "key", "beta": False}),
    ],
)
def test_matrix_scan_matches_flash_linear_attention(family, kind):
    arrays = matrix_cases.draw(2, 37, 4, 6, 5, **kind)
    cotangent = matrix_cases.cotangent_for(arrays)
    t = {name: torch.tensor(array, requires_grad=True) for name, array in arrays.items()}
    gates = {"gk" if family == "gla" else "g": t["log_decay"]}
    gates |= {"beta": t["beta"]} if "beta" in t else {}
    outputs, final = naive_reference(family)(
        t["query"] * 6**0.5, t["key"], t["value"], **gates,  # It scales the query.
        initial_state=t["carry"], output_final_state=True,
    )  # fmt: skip
    torch.autograd.backward([final, outputs], list(map(torch.tensor, cotangent)))
    for name in ("cpu", "chunked") if family == "kda" else ("cpu",):
        results, gradients = matrix_cases.with_gradients(matrix_cases.scan(name))(arrays, cotangent)
        assert_close(results, (final.detach().numpy(), outputs.detach().numpy()))
        assert_gradients_close(gradients, {key: value.grad.numpy() for key, value in t.items()})
