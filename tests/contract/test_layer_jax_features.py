"""JAX's debugging switches, solvers and serialization, on the layers."""

import importlib.util
import pkgutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rnn_cases as cases
from jax.experimental import checkify, jet
from jax.scipy.sparse.linalg import gmres

import jax_rnn
from jax_rnn import ElmanSpec, GRUSpec, LSTMSpec

CASE = cases.draw(LSTMSpec(2, 4), 3, 4)


@cases.on("xla", "cpu", "hoisted")
@pytest.mark.parametrize("switch, last", [(jax.debug_nans, 0.0), (jax.debug_infs, 1.0)])
@pytest.mark.parametrize("jit", [False, True], ids=["eager", "jit"])
def test_a_debugging_switch_catches_what_the_layer_makes(implementation, switch, last, jit):
    """The arguments are finite. The first layer overflows, and the second multiplies by `last`."""
    spec = ElmanSpec(1, 1, 2, bias=False, nonlinearity="relu")
    params = [jax_rnn.CellParams(*np.float32([[[w]], [[1]]])) for w in (1e30, last)]

    def run(x):
        return jax_rnn.rnn(spec, params, x, implementation=implementation)[1]

    with switch(True), pytest.raises(FloatingPointError):
        (jax.jit(run) if jit else run)(np.full((2, 1), 1e30, np.float32))


@cases.on("cpu")
def test_debug_nans_catches_a_nan_in_the_backward_pass(implementation):
    spec, params = cases.sum_cell([0.0])

    def run(x):
        return jax_rnn.rnn(spec, params, x, (np.float32([1]),), implementation=implementation)[1]

    with jax.debug_nans(True):
        outputs, pullback = jax.vjp(run, np.ones((2, 1), np.float32))
        with pytest.raises(FloatingPointError):
            pullback(jnp.full_like(outputs, 3e38))


def outputs_of(implementation):
    return lambda x: cases.layer(CASE, implementation)(CASE.params, x, CASE.carry)[1]


def test_the_transpose_of_a_vjp_is_the_jvp(implementation):
    x, direction = CASE.inputs, CASE.inputs[::-1]

    def transposed():
        outputs, pullback = jax.vjp(outputs_of(implementation), x)
        return jax.linear_transpose(pullback, outputs)((direction,))[0]

    expected = jax.jit(lambda: jax.jvp(outputs_of("xla"), (x,), (direction,))[1])()
    cases.assert_gradients_close(jax.jit(transposed)(), expected)


def test_gmres_solves_a_gauss_newton_system():
    @jax.jit
    def residual(x):
        function = outputs_of(None)
        pullback = jax.vjp(function, x)[1]

        def operator(v):
            return pullback(jax.jvp(function, (x,), (v,))[1])[0] + v

        return operator(gmres(operator, x, restart=8, maxiter=1)[0]) - x

    assert abs(residual(CASE.inputs)).max() < 1e-4


@cases.on("xla")
def test_checkify_finds_a_nan_in_the_scan(implementation):
    run = jax.jit(checkify.checkify(outputs_of(implementation), checkify.nan_checks))
    assert run(CASE.inputs)[0].get() is None
    assert "nan" in run(np.full_like(CASE.inputs, np.inf))[0].get()


def test_jet_takes_a_step_of_the_scan():
    def function(x):
        return jax_rnn.step(CASE.spec, CASE.params, CASE.carry, x, implementation="xla")[1]

    def slope(x):
        return jax.jvp(function, (x,), (direction,))[1]

    x, direction = CASE.inputs[:, 0], CASE.inputs[:, 1]
    series = jax.jit(lambda: jet.jet(function, (x,), ((direction, 0 * direction),))[1])()
    cases.assert_gradients_close(series, jax.jit(lambda: jax.jvp(slope, (x,), (direction,)))())


def public_values():
    names = [module.name for module in pkgutil.iter_modules(jax_rnn.__path__)]
    names.remove("keras")  # It needs Keras, and has only layers.
    if importlib.util.find_spec("flax") is None:  # As on the newest JAX.
        names = [name for name in names if name not in ("linen", "nnx")]
    modules = [importlib.import_module(f"jax_rnn.{name}") for name in names if name[0] != "_"]
    return [getattr(module, name) for module in (jax_rnn, *modules) for name in module.__all__]


def stored_and_read(function, *arguments):
    return jax.export.deserialize(jax.export.export(jax.jit(function))(*arguments).serialize())


def test_every_public_named_tuple_can_be_serialized():
    kinds = [value for value in public_values() if hasattr(value, "_fields")]
    tuples = [kind(*np.zeros(len(kind._fields), np.float32)) for kind in kinds]
    assert {jax_rnn.CellParams, jax_rnn.LSTMCarry} < set(kinds)
    assert list(map(type, stored_and_read(lambda a: a, tuples).call(tuples))) == kinds


@pytest.mark.parametrize(
    "spec",
    [LSTMSpec(2, 4, 2, proj_size=2, residual=True), GRUSpec(2, 4), ElmanSpec(2, 4, bias=False)],
    ids=cases.SPECS,
)
def test_an_exported_step_takes_its_spec_and_can_be_serialized(spec):
    case = cases.draw(spec)
    arguments = spec, case.params, case.carry, case.inputs[:, 0]
    got = stored_and_read(jax_rnn.step, *arguments).call(*arguments)
    cases.assert_close(got, jax.jit(jax_rnn.step)(*arguments))


def test_a_spec_that_holds_a_function_says_why_it_cannot_be_serialized():
    with pytest.raises(TypeError, match="close over the spec"):
        stored_and_read(lambda spec, x: x, GRUSpec(2, 4, gate_fn=jnp.sin), 1.0)
