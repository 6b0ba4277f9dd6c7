"""Every test here runs on the simulator, even where there is a GPU."""

import jax
import pytest
from cuda_kernel import simulation


@pytest.fixture(autouse=True)
def simulated():
    with simulation.installed(), jax.default_matmul_precision("highest"):
        yield


@pytest.fixture(params=simulation.PLANS)
def link(request):
    with simulation.over(request.param):
        yield request.param
