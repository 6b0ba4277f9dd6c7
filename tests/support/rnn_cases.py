"""Seeded inputs for the layers, and the comparison of an implementation with `reference`."""

import dataclasses
import functools
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference

import jax_rnn

IMPLEMENTATIONS = ("xla", "cpu", "cudnn")
STEP_ARGUMENTS = ("seq_lengths", "mask", "resets")
SPECS = {"lstm": jax_rnn.LSTMSpec, "gru": jax_rnn.GRUSpec, "elman": jax_rnn.ElmanSpec}
_STATIC = ("implementation", "checkpoint_every", "time_major")
GATES = {jax_rnn.LSTMSpec: 4, jax_rnn.GRUSpec: 3, jax_rnn.ElmanSpec: 1}

# Bounds for values and for gradients on max|error| / max(1, max|expected|), array by array.
# The half types' are 4 and 8 units in the last place.
TOLERANCES = {
    "float16": (2**-8, 2**-7),
    "bfloat16": (2**-5, 2**-4),
    "float32": (1e-5, 5e-5),
    "float64": (1e-12, 1e-11),
}


def serves(implementation, spec, steps=(), dtype="float32"):
    """Whether `implementation` must serve a call; `steps` names its padding and reset arguments.

    This is the documented table, written down apart from the library's own answer.
    """
    if implementation in (None, "xla", "hoisted"):
        return True
    if implementation in ("cpu", "cuda"):
        return dtype != "float64"
    if any(getattr(spec, name, None) for name in ("gate_fn", "activation_fn")):
        return False
    if not getattr(spec, "reset_after", True):
        return False
    beyond_cudnn = any(getattr(spec, name, None) for name in ("peephole", "cell_clip", "proj_clip"))
    narrows = (getattr(spec, "proj_size", None) or 0) < spec.hidden_size
    return narrows and not beyond_cudnn and "resets" not in steps


def on(*names):
    """Narrows a test's `implementation` fixture to these names; `None` is the default choice.

    Whatever is asked of `"hoisted"` is asked of `"cuda"` too.
    """
    names += ("cuda",) * ("hoisted" in names)
    return pytest.mark.parametrize("implementation", names, indirect=True)


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["params", "inputs", "carry", "steps", "cotangent"],
    meta_fields=["spec"],
)
@dataclasses.dataclass(frozen=True)
class Case:
    """One call's arguments, and a cotangent for its result."""

    spec: Any
    params: tuple
    inputs: np.ndarray
    carry: tuple | None
    steps: dict  # any of seq_lengths, mask and resets
    cotangent: tuple

    def replace(self, **fields):
        return dataclasses.replace(self, **fields)

    def with_steps(self, **steps):
        return self.replace(steps={name: np.asarray(value) for name, value in steps.items()})

    def with_padding(self, value):
        """The same case with `value` in every skipped step of the inputs."""
        inputs = self.inputs.copy()
        inputs[~self.real_steps()] = value
        return self.replace(inputs=inputs)

    def real_steps(self):
        batch, time, _ = self.inputs.shape
        lengths = self.steps.get("seq_lengths", np.full(batch, time))
        return (np.arange(time) < lengths[:, None]) & self.steps.get("mask", True)


class Outcome(NamedTuple):
    values: tuple  # (carry, outputs)
    gradients: tuple  # of (params, inputs, carry)


def draw(spec, batch=3, time=5, steps=(), *, seed=0, dtype="float32"):
    """Draws a case. Nothing in it is zero, since zero biases and carries hide faults."""
    rng = np.random.default_rng(seed)

    def normal(*shape, scale=1.0):
        return (scale * rng.standard_normal(shape)).astype(jnp.dtype(dtype))

    hidden, gates = spec.hidden_size, GATES[type(spec)] * spec.hidden_size
    projected = getattr(spec, "proj_size", None)
    out, directions = projected or hidden, 1 + spec.bidirectional
    widths = [spec.input_size] * directions + [out * directions] * (
        directions * (spec.num_layers - 1)
    )

    def cell_params(width):
        return jax_rnn.CellParams(
            normal(gates, width, scale=width**-0.5),
            # Small enough to contract, or a long sequence would amplify rounding without bound.
            normal(gates, out, scale=0.6 * out**-0.5),
            normal(gates, scale=0.3) if spec.bias else None,
            normal(gates, scale=0.3) if spec.bias else None,
            normal(out, hidden, scale=hidden**-0.5) if projected else None,
            normal(3, hidden, scale=0.5) if getattr(spec, "peephole", False) else None,
        )

    def carry():
        if isinstance(spec, jax_rnn.LSTMSpec):
            return tuple(
                jax_rnn.LSTMCarry(normal(batch, hidden), normal(batch, out)) for _ in widths
            )
        return tuple(normal(batch, out) for _ in widths)

    lengths = np.int32([time, time // 2, 0, *rng.integers(time + 1, size=batch)])
    choices = {
        "seq_lengths": rng.permutation(lengths[:batch]),
        "mask": rng.random((batch, time)) < 0.7,
        "resets": rng.random((batch, time)) < 0.3,
    }
    return Case(
        spec,
        tuple(map(cell_params, widths)),
        normal(batch, time, spec.input_size),
        carry(),
        {name: choices[name] for name in steps},
        (carry(), normal(batch, time, out * directions)),
    )


def sum_cell(input_weights=(1.0,), **options):
    """A ReLU Elman layer of one unit that outputs running sums, and its parameters."""
    spec = jax_rnn.ElmanSpec(1, 1, bias=False, nonlinearity="relu", **options)
    one = np.ones((1, 1), np.float32)
    return spec, tuple(jax_rnn.CellParams(w * one, one, *[None] * 4) for w in input_weights)


def layer(case, implementation, **options):
    """`rnn` as a function of the arguments that have gradients: params, inputs and carry."""
    return functools.partial(
        jax_rnn.rnn, case.spec, **case.steps, implementation=implementation, **options
    )


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def inner(tree, other):
    """The inner product of two trees."""
    return sum(jax.tree.leaves(jax.tree.map(jnp.vdot, tree, other)))


def loss(case, implementation, **options):
    """The scalar function of (params, inputs, carry) whose gradients `expected` gives."""
    return lambda *args: inner(layer(case, implementation, **options)(*args), case.cotangent)


@functools.partial(jax.jit, static_argnames=_STATIC)
def infer(case, implementation, **options):
    return layer(case, implementation, **options)(case.params, case.inputs, case.carry)


@functools.partial(jax.jit, static_argnames=_STATIC)
def train(case, implementation, **options):
    function = layer(case, implementation, **options)
    values, pullback = jax.vjp(function, case.params, case.inputs, case.carry)
    return Outcome(values, pullback(case.cotangent))


def run_reference(case):
    return reference.rnn(case.spec, case.params, case.inputs, case.carry, **case.steps)


def expected(case, result=None):
    """The reference's values and gradients."""
    result = result or run_reference(case)
    d_params, d_inputs, d_carry = result.pullback(*case.cotangent)
    gradients = (d_params, d_inputs, None if case.carry is None else d_carry)
    return Outcome((result.carry, result.outputs), gradients)


def assert_close(actual, desired, tolerance=TOLERANCES["float32"][0]):
    """Compares two trees leaf by leaf. A NaN or an infinity in either one fails."""
    leaves = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(desired), strict=True)
    for (path, got), want in leaves:
        got, want = np.asarray(got).astype(np.float64), np.asarray(want).astype(np.float64)
        where = jax.tree_util.keystr(path)
        assert got.shape == want.shape, where
        error = abs(got - want).max(initial=0) / abs(want).max(initial=1)
        assert error <= tolerance, f"{where} is off by {error:.3g}"


def assert_gradients_close(actual, desired):
    assert_close(actual, desired, TOLERANCES["float32"][1])


def assert_outcome(actual, desired, dtype="float32"):
    for got, want, tolerance in zip(actual, desired, TOLERANCES[dtype], strict=True):
        assert_close(got, want, tolerance)


def assert_matches_reference(case, implementation, desired=None, **options):
    """Checks training, and inference too where that is a kernel of its own."""
    desired, dtype = desired or expected(case), case.inputs.dtype.name
    assert_outcome(train(case, implementation, **options), desired, dtype)
    if implementation != "xla":
        assert_close(infer(case, implementation, **options), desired.values, TOLERANCES[dtype][0])


def assert_served_as_documented(case, implementation):
    """The reference's result where the implementation serves the case; otherwise a refusal."""
    if serves(implementation, case.spec, case.steps, case.inputs.dtype.name):
        assert_matches_reference(case, implementation)
    else:
        with pytest.raises(ValueError, match=implementation):
            infer(case, implementation)


def kernel_calls(lowered):
    """The names of the library's custom calls in a lowered function."""
    return re.findall(r"custom_call @(jax_rnn_\w+)", lowered.as_text())
