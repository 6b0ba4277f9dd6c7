"""The handler holds every buffer and number to what the kernel expects, and loads ahead."""

from unittest import mock

import jax
import numpy as np
import pytest
from cuda_kernel import simulation
from cuda_kernel.cells import arrays_of_gated, gated, unrolled

from jax_rnn._backends.cuda import runtime


def run_with(change):
    """Runs a kernel after `change(operands, attributes)`."""
    ffi_call = jax.ffi.ffi_call

    def changed_call(*target):
        def call(*operands, **attributes):
            operands = list(operands)
            change(operands, attributes)
            return ffi_call(*target)(*operands, **attributes)

        return call

    with mock.patch.object(jax.ffi, "ffi_call", changed_call):
        jax.block_until_ready(jax.jit(unrolled(gated, "cuda"))(*arrays_of_gated()))


@pytest.mark.parametrize(
    "name, value, message",
    [
        ("rows", 4, "array 0 has 144 bytes, not 4 times 48"),
        ("steps", 6, "not 18 times"),
        ("steps", 0, "steps is out of range"),
        ("groups", 2**31, "groups is out of range"),
        ("sets", 2, "do not divide"),
        ("link", 3, "link is out of range"),
        ("extents", [0], "not those that the kernel takes"),
    ],
)
def test_a_wrong_number_is_refused(name, value, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        run_with(lambda _, attributes: attributes.update({name: np.int64(value)}))


def test_a_missing_or_short_array_is_refused():
    with pytest.raises(jax.errors.JaxRuntimeError, match="not those that the kernel takes"):
        run_with(lambda operands, _: operands.pop())
    with pytest.raises(jax.errors.JaxRuntimeError, match="array 2 has"):
        run_with(lambda operands, _: operands.append(operands.pop()[..., 4:]))


def test_an_image_that_does_not_load_is_an_error():
    with pytest.raises(jax.errors.JaxRuntimeError, match="cuModuleLoadData"):
        run_with(lambda _, attributes: attributes.update(key="other", image=b"/"))


def test_a_kernel_is_loaded_once_and_never_while_executing():
    """A new key stands for an executable that another process compiled."""
    before = simulation.read("loads")
    with mock.patch.object(runtime.Runtime, "has_room", lambda *_: True):
        for _ in range(2):
            run_with(lambda _, attributes: attributes.update(key="from another process"))
    assert simulation.read("loads") == before + 1
    assert simulation.read("loads_while_executing") == 0
