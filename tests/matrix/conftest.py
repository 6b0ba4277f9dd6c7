"""The native kernel needs the CPU, and an accelerator would round the products."""

import jax
import pytest


@pytest.fixture(autouse=True)
def exactly_on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]), jax.default_matmul_precision("highest"):
        yield
