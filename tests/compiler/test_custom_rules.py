"""A custom rule or an effect counts wherever it is, and acts just as often as in the scan."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cell_fuzz import HIDDEN_RULES, clip_gradient
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from own_scan import H, W, X, assert_like_scan, gradient_of, has_compiled_gradient, scan, twice
from rnn_cases import assert_close

import jax_rnn

_clip_p = core.Primitive("clip_cotangent")
_clip_p.def_impl(lambda a: a)
_clip_p.def_abstract_eval(lambda a: a)
ad.deflinear2(_clip_p, lambda g, _: [jnp.clip(g, -0.1, 0.1)])
batching.defvectorized(_clip_p)
mlir.register_lowering(_clip_p, lambda _, a: [a])


@jax.custom_jvp
def clip_in_a_rule(a):
    return a


clip_in_a_rule.defjvp(lambda primals, tangents: (primals[0], _clip_p.bind(tangents[0])))

RULES = pytest.mark.parametrize("rule", [*HIDDEN_RULES, _clip_p.bind, clip_in_a_rule])


@RULES
@pytest.mark.parametrize("place", ["carry", "outputs"])
def test_a_rule_on_a_weight_acts_at_each_step(rule, place):
    def loss(run, w):
        def cell(h, x):
            if place == "carry":
                return twice(jnp.tanh(h @ rule(w) + x))
            return jnp.tanh(h @ W + x), jnp.sort(h @ rule(w))

        return jnp.sin(run(cell, H, X)[1]).sum()

    assert_like_scan(gradient_of(loss), W, on=[None])


@RULES
def test_a_rule_that_the_loop_and_a_late_output_share_acts_once(rule):
    def loss(run, w):
        def cell(h, x):
            u = rule(x @ w)
            h = jnp.tanh(h @ W + u + jnp.sort(u))
            return h, (h + u, h.argmax(-1))

        return run(cell, H, X)[1][0].sum()

    assert_like_scan(gradient_of(loss), W)


def test_a_rule_under_its_newer_name_acts_at_each_step():
    def loss(run, w):
        clip = jax.custom_vjp(lambda a: a)
        clip.defvjp(lambda a: (a, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))
        return run(lambda h, x: twice(jnp.tanh(h @ clip(w) + x)), H, X)[1].sum()

    with contextlib.ExitStack() as stack:
        if jax.__version_info__ >= (0, 12):
            stack.callback(jax.config.update, "jax_custom_vjp3", jax.config.jax_custom_vjp3)
            jax.config.update("jax_custom_vjp3", True)
        assert_like_scan(gradient_of(loss), W, on=[None])


def test_a_rule_for_vmap_is_not_used_to_map_over_time():
    doubled = jax.custom_batching.custom_vmap(lambda a: a)
    doubled.def_vmap(lambda size, mapped, a: (2 * a, mapped[0]))
    assert_like_scan(lambda run: run(lambda h, x: twice(jnp.tanh(h @ W + doubled(x))), H, X))


def test_a_rule_on_a_replicated_weight_works_in_shard_map():
    mesh = jax.make_mesh((1,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (jax.P(), jax.P("d"), jax.P("d")), "out_specs": jax.P("d")}

    def loss(run, w):
        def local(w, h, xs):
            return run(lambda h, x: twice(jnp.tanh(h @ clip_gradient(w) + x)), h, xs)[1]

        return jax.shard_map(local, mesh=mesh, **specs)(w, H, X).sum()

    assert_like_scan(gradient_of(loss), W, on=[None])


def test_the_gradient_of_a_table_with_a_rule_is_not_held_for_every_step():
    embed = jax.custom_vjp(lambda table, ids: table[ids])
    embed.defvjp(
        lambda table, ids: (table[ids], (table, ids)),
        lambda saved, g: (jnp.zeros_like(saved[0]).at[saved[1]].add(g), None),
    )

    def loss(run, table, ids):
        return run(lambda h, x: twice(jnp.tanh(h @ W + embed(table, x))), H, ids)[1].sum()

    table, ids = np.tile(W, (500, 1)), np.arange(800).reshape(4, 200)
    gradient = jax.jit(lambda *a: gradient_of(loss)(jax_rnn.unroll, *a))
    held = gradient.lower(table, ids).compile().memory_analysis().temp_size_in_bytes
    assert held < 10 * table.nbytes
    assert_like_scan(gradient_of(loss), table, ids[:, :5])


def surrogate(kind, slope):
    """A step function, whose derivative is given in one of three ways."""

    def step(v):
        return (v > 0).astype(v.dtype)

    def bump(v):
        return 1 / (1 + slope() * jnp.abs(v)) ** 2

    spike = (jax.custom_vjp if kind == "defvjp" else jax.custom_jvp)(step)
    if kind == "defvjp":
        spike.defvjp(lambda v: (spike(v), v), lambda v, g: (g * bump(v),))
    elif kind == "defjvp":
        spike.defjvp(lambda v, t: (spike(*v), t[0] * bump(*v)))
    else:
        spike.defjvps(lambda t, _, v: t * bump(v))
    return spike


def spiking_loss(run, w, spike):
    return jnp.sin(run(lambda h, x: twice(0.5 * h + spike(h) @ w + x), H, X)[1]).sum()


KINDS = pytest.mark.parametrize("kind", ["defvjp", "defjvp", "defjvps"])


@KINDS
def test_cells_that_differ_only_in_a_rule_get_their_own(kind):
    for slope in (1.0, 25.0):
        spike = surrogate(kind, lambda slope=slope: slope)
        got, want = (gradient_of(spiking_loss)(run, W, spike) for run in (jax_rnn.unroll, scan))
        assert_close(got, want, 5e-5)


def test_a_rule_of_the_users_on_a_function_of_jaxs_is_told_apart():
    for slope in (1.0, 0.5):
        leaky = jax.custom_jvp(jax.nn.relu)
        leaky.defjvps(lambda t, _, v, slope=slope: slope * t)
        assert_like_scan(lambda run, w, f=leaky: gradient_of(spiking_loss)(run, w, f), W, on=[None])


@KINDS
def test_a_rule_may_close_over_a_traced_value_and_stay_compiled(kind):
    def gradient(run, w, slope):
        return gradient_of(spiking_loss)(run, w, surrogate(kind, lambda: slope))

    slopes = np.float32([0.5, 3])
    want = np.stack([gradient(scan, W, slope) for slope in slopes])
    ours = functools.partial(gradient, jax_rnn.unroll, W)
    assert_close(np.stack([jax.jit(ours)(slope) for slope in slopes]), want, 5e-5)
    assert_close(jax.jit(jax.vmap(ours))(slopes), want, 5e-5)
    assert has_compiled_gradient(gradient, W, 0.5)


def test_forward_mode_of_a_rule_that_closes_over_a_traced_value():
    def tangent(run, slope):
        spike = surrogate("defjvp", lambda: slope)
        return jax.jvp(lambda w: spiking_loss(run, w, spike), (W,), (W,))

    assert_close(jax.jit(functools.partial(tangent, jax_rnn.unroll))(0.5), tangent(scan, 0.5), 5e-5)


@pytest.mark.parametrize("half", ["forward", "backward", "jvp"])
@pytest.mark.parametrize("place", ["carry", "inputs"])
def test_an_effect_in_a_rule_happens_as_in_the_scan(half, place):
    seen = []

    def note(where, value):
        if where == half:
            jax.debug.callback(lambda a: seen.append(float(a)), value.sum(), ordered=True)
        return value

    if half == "jvp":
        tap = jax.custom_jvp(lambda a: a)
        tap.defjvp(lambda a, t: (note("jvp", *a), *t))
    else:
        tap = jax.custom_vjp(lambda a: a)
        tap.defvjp(lambda a: (note("forward", a), None), lambda _, g: (note("backward", g),))

    def loss(run, w):
        def cell(h, x):
            return twice(jnp.tanh(tap(h @ w) + x if place == "carry" else h @ W + tap(x @ w)))

        return run(cell, H, X)[1].sum()

    for run in (scan, jax_rnn.unroll):
        jax.jit(jax.grad(lambda w, run=run: loss(run, w)))(W).block_until_ready()
        jax.effects_barrier()
    assert len(seen) == 12
    np.testing.assert_allclose(seen[6:], seen[:6], rtol=1e-4)


def test_noise_that_has_no_key_is_drawn_at_each_step():
    def cell(h, x):
        return jnp.tanh(h @ W + x), lax.rng_uniform(0.0, 1.0, (4, 16))

    assert "effects" in jax_rnn.explain_unroll(cell, H, X)
