"""Outputs and every gradient against `torch.nn.LSTM`, `GRU` and `RNN` on packed sequences."""

import jax
import numpy as np
import pytest
import rnn_cases as cases
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from jax_rnn import ElmanSpec, GRUSpec, LSTMSpec

SPECS = {
    "lstm": LSTMSpec(7, 19, 2, bidirectional=True),
    "lstm-no_bias": LSTMSpec(7, 19, bias=False),
    "lstm-projection": LSTMSpec(7, 19, 2, bidirectional=True, proj_size=4),
    "gru": GRUSpec(7, 19, 2, bidirectional=True),
    "gru-no_bias": GRUSpec(7, 19, bias=False),
    "elman-tanh": ElmanSpec(7, 19, 3),
    "elman-relu": ElmanSpec(7, 19, 2, bidirectional=True, nonlinearity="relu"),
}


def torch_module(spec):
    options = {"bias": spec.bias, "bidirectional": spec.bidirectional, "batch_first": True}
    sizes = spec.input_size, spec.hidden_size, spec.num_layers
    if isinstance(spec, LSTMSpec):
        return torch.nn.LSTM(*sizes, proj_size=spec.proj_size or 0, **options)
    if isinstance(spec, GRUSpec):
        return torch.nn.GRU(*sizes, **options)
    return torch.nn.RNN(*sizes, nonlinearity=spec.nonlinearity, **options)


def torch_outcome(case):
    """PyTorch's values and gradients in float64, arranged as ours are."""
    module, is_lstm = torch_module(case.spec).double(), isinstance(case.spec, LSTMSpec)
    params, inputs, carry = jax.tree.map(
        lambda leaf: torch.tensor(leaf, dtype=torch.float64, requires_grad=True),
        (case.params, case.inputs, case.carry),
    )
    # PyTorch lists its parameters in the order of our leaves.
    weights = dict(zip(module.state_dict(), jax.tree.leaves(params), strict=True))
    stacked = jax.tree.map(lambda *cells: torch.stack(cells), *carry)
    lengths = torch.tensor(case.steps["seq_lengths"])
    packed = pack_padded_sequence(inputs, lengths, batch_first=True, enforce_sorted=False)

    state = (stacked.h, stacked.c) if is_lstm else stacked
    packed, state = torch.func.functional_call(module, weights, (packed, state))
    outputs, _ = pad_packed_sequence(packed, batch_first=True, total_length=inputs.shape[1])
    values = (tuple(zip(*state[::-1], strict=True)) if is_lstm else tuple(state), outputs)

    cotangents = [torch.tensor(leaf).double() for leaf in jax.tree.leaves(case.cotangent)]
    torch.autograd.backward(jax.tree.leaves(values), cotangents)
    return cases.Outcome(
        jax.tree.map(lambda leaf: leaf.detach().numpy(), values),
        jax.tree.map(lambda leaf: leaf.grad.numpy(), (params, inputs, carry)),
    )


def draw(name):
    return cases.draw(SPECS[name], 7, 9).with_steps(seq_lengths=[3, 8, 1, 1, 5, 8, 2])


@pytest.mark.parametrize("name", SPECS)
def test_the_reference_is_pytorch(name):
    cases.assert_outcome(cases.expected(draw(name)), torch_outcome(draw(name)), "float64")


@pytest.mark.parametrize(
    "implementation, name",
    [
        (implementation, name)
        for implementation in cases.IMPLEMENTATIONS
        for name, spec in SPECS.items()
        if cases.serves(implementation, spec)
    ],
    indirect=["implementation"],
)
def test_implementation_is_pytorch(implementation, name):
    case = draw(name).with_padding(np.nan)
    cases.assert_matches_reference(case, implementation, torch_outcome(case))
