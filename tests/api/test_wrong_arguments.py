"""Every public function answers a wrong argument with an error of our own that names it."""

import importlib
import pkgutil

import pytest
import wrong_arguments
from public_calls import CALLS

import jax_rnn
from jax_rnn import convert

IN_PEER_TESTS = (convert.from_onnx, convert.to_onnx)


def test_every_public_callable_has_a_call():
    names = [module.name for module in pkgutil.iter_modules(jax_rnn.__path__)]
    names.remove("keras")  # Keras checks its layers' arguments.
    modules = [importlib.import_module(f"jax_rnn.{name}") for name in names if name[0] != "_"]
    covered = [*(call.covers for call in CALLS), *IN_PEER_TESTS]
    missed = [
        f"{module.__name__}.{name}"
        for module in (jax_rnn, *modules)
        for name in module.__all__
        if callable(value := getattr(module, name))
        and not hasattr(value, "_fields")  # A named tuple is checked where it is used.
        and value not in covered
    ]
    assert not missed


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.label)
def test_wrong_arguments_get_our_own_error(call):
    values = wrong_arguments.NEVER_RIGHT
    if not call.label.startswith(("linen", "nnx")):  # These hand their values on to the others.
        values = values | wrong_arguments.SELDOM_RIGHT
    faults = list(wrong_arguments.faults(call, values))
    assert not faults, "\n".join(faults)
