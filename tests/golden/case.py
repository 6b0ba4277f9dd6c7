"""Reading one recorded case, and comparing a computation with it."""

import json
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

FOLDER = Path(os.environ.get("JAX_RNN_GOLDEN") or Path(__file__).parent / "data")

# Bounds for outputs and for gradients on max|actual - expected| / max(1, max|expected|).
TOLERANCES = {"float16": (2e-2, 5e-2), "float32": (1e-5, 5e-5), "float64": (1e-12, 1e-7)}


def under(prefix, arrays):
    return {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}


class Case:
    """One file, with the right values in place of those that TensorFlow gets wrong."""

    def __init__(self, path):
        self.path = path
        with np.load(path, allow_pickle=False) as file:
            arrays = dict(file)
        self.options = json.loads(str(arrays.pop("options")))
        self.family, self.dtype = self.options["family"], self.options.get("dtype", "float32")
        self.inputs, self.variables = under("in/", arrays), under("var/", arrays)
        self.cotangents = under("cot/", arrays)
        self.outputs = under("out/", arrays) | under("true_out/", arrays)
        self.gradients = under("grad/", arrays) | under("true_grad/", arrays)

    def check(self, forward):
        """Holds `forward(inputs) -> outputs` to every recorded output and gradient, under jit."""

        def run(inputs):
            def loss(differentiated):
                outputs = forward(inputs | differentiated)
                products = [jnp.vdot(outputs[name], c) for name, c in self.cotangents.items()]
                return sum(products), outputs

            if not self.gradients:
                return {}, forward(inputs)
            return jax.grad(loss, has_aux=True)({name: inputs[name] for name in self.gradients})

        gradients, outputs = jax.jit(run)(self.inputs)
        self.check_outputs(outputs)
        assert_close(gradients, self.gradients, TOLERANCES[self.dtype][1], "the gradient of ")

    def check_outputs(self, outputs):
        assert_close(outputs, self.outputs, TOLERANCES[self.dtype][0])


def assert_close(actual, expected, tolerance, label=""):
    for name, want in expected.items():
        got = np.asarray(actual[name])
        assert got.shape == want.shape, label + name
        if want.dtype.kind != "f":
            np.testing.assert_array_equal(got, want, label + name)
            continue
        assert got.dtype == want.dtype, label + name
        got, want = got.astype(np.float64), want.astype(np.float64)
        error = abs(got - want).max() / max(1, abs(want).max())
        assert error <= tolerance, f"{label}{name} is off by {error:.3g}"
