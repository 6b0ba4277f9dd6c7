"""Each pass keeps a program's values, and together they leave none of the known waste."""

import dataclasses
import functools
import re

import cell_fuzz
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from own_scan import H, W, X, assert_like_scan, gradient_of, twice
from rnn_cases import assert_close

import jax_rnn
from jax_rnn._compiler import passes
from jax_rnn._compiler.front import core
from jax_rnn._compiler.ir import nodes as ir
from jax_rnn._compiler.ir import strides
from jax_rnn._compiler.ir.evaluate import Values
from jax_rnn._compiler.ir.program import Program, Sweep
from jax_rnn._compiler.ir.shared import evaluator
from jax_rnn._compiler.ir.verify import Malformed, verify

EMITTERS = pytest.mark.parametrize("emitter", ["cpu", "hoisted"])


def one_step(program, weights):
    """All that the program gives for one step of two rows. Inputs are drawn by their names."""

    def run(sweep, saved):
        values = Values(evaluator(weights.__getitem__), np.zeros((1, 2, 1), "f"))
        for node in sweep.nodes:
            if isinstance(node.op, ir.Input):
                rng = np.random.default_rng([node.op.number, *node.op.kind.encode()])
                drawn = np.maximum(rng.normal(size=(1, 2, node.width)), -0.5) + 0.5
                array = saved[node.op.number] if node.op.kind == "saved" else drawn
                values.give([node.whole], [jnp.asarray(array, node.dtype)])
        leaves = dict(enumerate(weights)) | {node: values.total(node) for node in sweep.totals}
        gradients = list(map(evaluator(leaves.__getitem__), sweep.weight_gradients))
        results = list(map(values.full, (*sweep.new_carry, *sweep.outputs)))
        return results + gradients, list(map(values.full, sweep.saves))

    results, saved = run(program.forward, [])
    return results + (run(program.backward, saved)[0] if program.backward else [])


@pytest.mark.parametrize("seed", range(40, 44))
def test_each_pass_keeps_the_values(seed, monkeypatch):
    programs, for_gradients = [], core.for_gradients

    def noting(step, target, *flags):
        programs.append((for_gradients(step, target, *flags), step.types.weights, target))
        return programs[-1][0]

    monkeypatch.setattr(core, "for_gradients", noting)
    drawn = cell_fuzz.draw(seed)
    cell_fuzz.call(drawn, "hoisted", jax_rnn.explain_unroll)(*cell_fuzz.arrays(drawn))
    ((program, types, target),) = programs
    rng = np.random.default_rng(seed)
    weights = [rng.normal(0, 0.3, t.shape).astype(t.dtype) for t in types]
    versions = [program]
    for run_pass in passes.PASSES:
        versions.append(run_pass(versions[-1], target))
    first, *later = jax.jit(lambda weights: [one_step(v, weights) for v in versions])(weights)
    for results in later:
        assert_close(results, first)


def test_a_transposed_matrix_state_is_not_joined_from_its_rows():
    def step(state, x):
        state = (
            jax.nn.sigmoid(x[:, :2, None, None]) * state + x[:, None, :, None] * x[:, None, None]
        )
        return state, jnp.einsum("bhkv,bk->bhv", state, x)

    rng = np.random.default_rng(0)
    arrays = [np.float32(rng.normal(size=shape)) for shape in [(3, 2, 40, 40), (3, 4, 40)]]
    ours, scan = (
        jax.jit(functools.partial(jax_rnn.unroll, step, implementation=name)).lower(*arrays)
        for name in ("hoisted", "xla")
    )
    assert ours.as_text().count("stablehlo.slice") < 40
    assert_close(ours.compile()(*arrays), scan.compile()(*arrays))


def test_the_verifier_refuses_what_is_malformed():
    graph, f32 = ir.Graph(), np.dtype("f")
    h = graph.add(ir.Input("carry", 0), [], 4, f32)
    total = graph.add(ir.Sum(), [h.whole], 4, f32)
    sound = Sweep((h,), (graph.map("tanh", h.whole),), ())
    verify(Program(sound))
    faults = {
        "columns 2:6": graph.map("tanh", h.whole.part(2, 4)),
        "a Map of": graph.map("add", h.whole),
        r"cannot be float32\[4\]": graph.map("lt", h.whole, h.whole),
        "a repeated column": ir.Ref(h, 0, 4, repeated=True),
        "a total is read": graph.map("tanh", total.whole),
        "the carry changes": h.whole.part(0, 2),
    }
    for message, new_carry in faults.items():
        with pytest.raises(Malformed, match=message):
            verify(Program(dataclasses.replace(sound, new_carry=(new_carry,))))
    with pytest.raises(Malformed, match="not saved"):
        verify(Program(sound, sound))


@pytest.mark.parametrize(
    "view, is_strided",
    [
        (np.arange(24).reshape(2, 3, 4).transpose(2, 0, 1), True),
        (np.broadcast_to(np.arange(5, 8)[:, None], (2, 3, 4)), True),
        (np.arange(24).reshape(6, 4)[:, :2], False),
        (np.arange(24)[::-1], False),
    ],
)
def test_a_permutation_is_evaluated_by_its_strides_where_it_has_them(view, is_strided):
    graph, array = ir.Graph(), np.float32(np.random.default_rng(0).normal(size=(2, 24)))
    source = graph.add(ir.Input("inputs", 0), [], 24, array.dtype).whole
    permuted = graph.add(ir.Permute.of(view.ravel()), [source], view.size, array.dtype)
    values = Values(None, array)
    values.give([source], [array])
    np.testing.assert_array_equal(values.full(permuted.whole), array[:, view.ravel()])
    assert (strides.axes_of(view.ravel()) is not None) == is_strided


def passes_of(cell, emitter, units=16, inputs=8):
    """The sections of each listed pass, by their titles."""
    arrays = np.zeros((4, units), "f"), np.zeros((4, 5, inputs), "f")
    text = jax_rnn.explain_unroll(cell, *arrays, implementation=emitter, verbose=True)
    return dict(re.findall(r"^# ([^\n]*)\n(.*?)(?=\n\n|\Z)", text, re.M | re.S))


def products_in_loop(listing):
    in_loop = re.search(r"in the loop:\n((?:  .*\n)*)", listing)[1]
    return re.findall(r"product\(.* as (\w+)\)", in_loop)


def gru_by_gate(h, x, w, u):
    r, z = (jax.nn.sigmoid(x @ w[n] + h @ u[n]) for n in range(2))
    h = (1 - z) * jnp.tanh(x @ w[2] + r * (h @ u[2])) + z * h
    return h, h


def test_a_gru_with_a_matrix_for_each_gate_has_one_product_in_each_loop():
    w, u = ([np.ones((depth, 16), "f") for _ in range(3)] for depth in (8, 16))
    listings = passes_of(functools.partial(gru_by_gate, w=w, u=u), "hoisted")
    assert products_in_loop(listings["forward pass"]) == ["16x48"]
    assert products_in_loop(listings["backward pass"]) == ["48x16"]
    assert listings["backward pass"].count("outer(") == 2


@EMITTERS
def test_the_inputs_columns_of_a_joint_product_leave_both_loops(emitter):
    w, u = np.ones((2, 24, 16), "f")

    def cell(h, x):
        both = jnp.concatenate([h, x], -1)
        return (jax.nn.sigmoid(both @ w) * jnp.tanh(both @ u),) * 2

    for listing in passes_of(cell, emitter).values():
        weights = sum(
            np.prod(list(map(int, size.split("x")))) for size in products_in_loop(listing)
        )
        assert weights == 2 * 16 * 16


@EMITTERS
def test_a_gru_saves_five_vectors(emitter):
    w, u = np.ones((8, 384), "f"), np.ones((128, 384), "f")

    def cell(h, x):
        (x_r, x_z, x_n), (h_r, h_z, h_n) = (jnp.split(sums, 3, -1) for sums in (x @ w, h @ u))
        r, z = jax.nn.sigmoid(x_r + h_r), jax.nn.sigmoid(x_z + h_z)
        return ((1 - z) * jnp.tanh(x_n + r * h_n) + z * h,) * 2

    assert "# 640 values" in passes_of(cell, emitter, 128)["forward pass of a gradient"]


def fast_weights(state, x):
    query, key, value = jnp.split(x, 3, -1)
    state = 0.9 * state + key[:, :, None] * value[:, None, :]
    return state, jnp.einsum("bi,bij->bj", query, state)


def test_a_matrix_state_is_not_written_at_every_step():
    state, x = (
        np.zeros((4, 48, 48), "f"),
        np.float32(np.random.default_rng(0).normal(size=(4, 200, 144))),
    )
    ours, scan = (
        jax.jit(functools.partial(jax_rnn.unroll, fast_weights, implementation=name))
        for name in ("hoisted", "xla")
    )
    compiled = ours.lower(state, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * x.nbytes + 20 * state.nbytes
    assert len(ours.lower(state, x).as_text()) < 4 * len(scan.lower(state, x).as_text())
    assert_close(compiled(state, x), scan(state, x))


def test_jacfwd_of_a_step_computes_the_values_once():
    spec = jax_rnn.GRUSpec(8, 32)
    params, h, x = (
        jax_rnn.init(jax.random.key(0), spec),
        np.ones((4, 32), "f"),
        np.ones((4, 8), "f"),
    )

    def jacobian(implementation):
        def step(h, x):
            return jax_rnn.step(spec, params, (h,), x, implementation=implementation)[1]

        return jax.jit(jax.vmap(jax.jacfwd(step))).lower(h, x).compile()

    ours, scan = jacobian(None), jacobian("xla")
    assert ours.cost_analysis()["flops"] < 1.2 * scan.cost_analysis()["flops"]
    assert_close(ours(h, x), scan(h, x))


@EMITTERS
@pytest.mark.parametrize(
    "function", [jax.lax.erf, jax.lax.erfc, jnp.sinc, lambda z: jnp.log2(1 + z * z)]
)
def test_functions_that_newer_jax_spells_otherwise_compile(function, emitter):
    def cell(w):
        return lambda h, x: twice(function(h @ w + x) / 2)

    assert "gradients" not in jax_rnn.explain_unroll(cell(W), H, X, implementation=emitter)
    assert_like_scan(gradient_of(lambda run, w: run(cell(w), H, X)[1].sum()), W, on=[emitter])
