"""Every test here runs on the stand-in, even where there is a GPU."""

import jax
import pytest
from cudnn import stand_in

from jax_rnn._backends import cudnn


@pytest.fixture(autouse=True)
def kernel(monkeypatch):
    monkeypatch.setattr(cudnn, "KERNEL", stand_in.shared_kernel())
    with jax.default_device(jax.devices("cpu")[0]):
        yield cudnn.KERNEL
