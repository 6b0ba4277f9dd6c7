"""The minGRU, the LRU and the sLSTM against public PyTorch code: outputs and every gradient."""

import any_cell
import jax
import numpy as np
import pytest
import torch
from LRU_pytorch import LRU
from minGRU_pytorch import minGRU
from rnn_cases import assert_close, assert_gradients_close
from torch.func import functional_call
from xlstm.blocks.slstm.cell import sLSTMCell_vanilla, sLSTMCellConfig
from xlstm.blocks.slstm.src.vanilla import slstm_forward, slstm_forward_pointwise_slstm

import jax_rnn

KEY = jax.random.key(0)
INPUTS, UNITS, STATES, HEADS = 6, 12, 7, 3


def min_gru(p, x):
    gate, candidate = p.w_ih.chunk(2)
    module = minGRU(INPUTS, expansion_factor=UNITS / INPUTS, proj_out=False)
    return functional_call(module, {"to_hidden_and_gate.weight": torch.cat([candidate, gate])}, x)


def lru(p, x):
    weights = {name: getattr(p, name) for name in ("nu_log", "theta_log", "gamma_log")}
    weights |= {"B": p.b_real + 1j * p.b_imag, "C": p.c_real + 1j * p.c_imag, "D": p.d}
    return functional_call(LRU(INPUTS, UNITS, STATES), weights, x)


def slstm(p, x):
    by_head = p.w_hh.reshape(4, HEADS, UNITS // HEADS, -1).transpose(0, 1).flatten(1, 2)
    from_x, start = x.transpose(0, 1) @ p.w_ih.T, torch.zeros(4, len(x), UNITS)
    states, *_ = slstm_forward(from_x, start, by_head, p.b_ih, slstm_forward_pointwise_slstm)
    return states[0, 1:].transpose(0, 1)


@pytest.mark.parametrize(
    "spec, peer",
    [
        (jax_rnn.MinGRUSpec(INPUTS, UNITS, bias=False, positive=True), min_gru),
        (jax_rnn.LRUSpec(INPUTS, UNITS, state_size=STATES), lru),
        (jax_rnn.SLSTMSpec(INPUTS, UNITS, num_heads=HEADS), slstm),
    ],
    ids=["mingru-pytorch", "lru-pytorch", "xlstm"],
)
def test_outputs_and_gradients(spec, peer):
    (params,) = any_cell.normal_like(jax.eval_shape(jax_rnn.init, KEY, spec), 0, 0.4)
    inputs, cotangent = any_cell.normal_like([np.empty((3, 9, n)) for n in (INPUTS, UNITS)], 1)
    tensors = jax.tree.map(lambda leaf: torch.tensor(leaf, requires_grad=True), (params, inputs))
    expected = peer(*tensors)
    expected.backward(torch.tensor(cotangent))

    outputs, pullback = jax.vjp(lambda p, x: jax_rnn.rnn(spec, (p,), x)[1], params, inputs)
    assert_close(outputs, expected.detach().numpy())
    assert_gradients_close(pullback(cotangent), jax.tree.map(lambda t: t.grad.numpy(), tensors))


def test_an_lru_is_drawn_from_the_same_distributions():
    torch.manual_seed(0)
    peer = LRU(200, 100, 20_000, rmin=0.4, rmax=0.9, max_phase=2.0).requires_grad_(False)
    spec = jax_rnn.LRUSpec(200, 100, state_size=20_000, r_min=0.4, r_max=0.9, max_phase=2.0)
    (ours,) = jax.jit(jax_rnn.init)(KEY, spec)
    matrices = peer.B.real, peer.B.imag, peer.C.real, peer.C.imag, peer.D
    for own, other in zip(
        ours, (peer.nu_log, peer.theta_log, peer.gamma_log, *matrices), strict=True
    ):
        got, expected = (np.quantile(np.asarray(a), [0.25, 0.5, 0.75]) for a in (own, other))
        np.testing.assert_allclose(got, expected, atol=0.05 * np.ptp(expected))


def test_an_slstm_starts_with_the_same_bias_and_feedback():
    config = sLSTMCellConfig(UNITS, HEADS, backend="vanilla", bias_init="small_init")
    peer = sLSTMCell_vanilla(config).requires_grad_(False)
    (ours,) = jax_rnn.init(KEY, jax_rnn.SLSTMSpec(INPUTS, UNITS, num_heads=HEADS))
    assert_close(ours.b_ih, peer._bias_.numpy())
    assert not ours.w_hh.any() and not peer._recurrent_kernel_.any()
