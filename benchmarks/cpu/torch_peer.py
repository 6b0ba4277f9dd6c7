"""A case as a `torch.nn` module, with our weights."""

from typing import Any

import numpy as np
import torch

from benchmarks.cases import Case
from benchmarks.timing import Run
from jax_rnn import convert


def runner(
    case: Case,
    params: Any,
    inputs: np.ndarray,
    *,
    threads: int,
    gradient: bool,
    dtype: torch.dtype = torch.float32,
) -> Run:
    """Runs time-major `inputs`, and returns the outputs."""
    kind: Any = {"LSTM": torch.nn.LSTM, "GRU": torch.nn.GRU, "Elman": torch.nn.RNN}[case.cell]
    module = kind(case.input_size, case.hidden_size, case.layers, bidirectional=case.bidirectional)
    state = convert.to_torch(case.spec, params)
    module.load_state_dict({name: torch.tensor(value) for name, value in state.items()})
    module.to(dtype).train(gradient)
    x, weights = torch.from_numpy(inputs).to(dtype), list(module.parameters())

    def run() -> Any:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        with torch.inference_mode(not gradient):
            outputs = module(x)[0]
            if gradient:
                torch.autograd.grad(outputs.square().sum(), weights)
        return outputs.detach()

    return run
