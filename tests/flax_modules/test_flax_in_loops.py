"""A Flax module used directly inside one of our loops works, or is told the way."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from flax import nnx
from rnn_cases import assert_close
from step_loops import KEY, LOOPS, H, X

import jax_rnn
from jax_rnn.decoding import teacher_force

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
loops = pytest.mark.parametrize("loop", [jax_rnn.unroll, teacher_force])
every_loop = pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)


class Model(nn.Module):
    body: object

    @nn.compact
    def __call__(self):
        return self.body(self)


def small_cell():
    return nn.SimpleCell(32, recurrent_kernel_init=nn.initializers.normal())


@loops
def test_a_linen_cell_cannot_create_its_parameters_inside(loop):
    with pytest.raises(ValueError, match=r"jax_rnn\.linen\.RNN"):
        Model(lambda _: loop(small_cell(), H, X)).init(KEY)


def test_a_linen_cell_that_has_its_parameters_works():
    def body(_):
        cell = small_cell()
        return cell(H, X[:, 0])[1], jax_rnn.unroll(cell, H, X)[1][:, 0]

    assert_close(*jax.jit(Model(body).init_with_output)(KEY)[0])


@every_loop
def test_linen_dropout_that_would_repeat_is_refused(loop):
    dropout = nn.Dropout(0.5, deterministic=False)
    with pytest.raises(ValueError, match="same dropout mask"):
        loop(dropout.bind({}, rngs={"dropout": KEY}))

    def by_hand(model):
        return loop(lambda h: dropout.apply({}, h, rngs=model.make_rng("dropout")))

    def inline(model):
        return loop(nn.Dropout(0.5, deterministic=False))

    def lifted(model):
        return loop(nn.remat(nn.Dropout)(0.5, deterministic=False))

    def jitted(model):
        return loop(nn.jit(nn.Dropout)(0.5, deterministic=False))

    for body in (by_hand, inline, lifted, jitted):
        with pytest.raises(ValueError, match="same dropout mask"):
            Model(body).apply({}, rngs={"dropout": KEY})


@every_loop
def test_a_jitted_module_without_noise_works_in_init_and_apply(loop):
    model = Model(lambda _: loop(nn.jit(nn.Dropout)(0.5, deterministic=True)))
    want = loop(lambda h: h)
    assert_close(model.init_with_output(KEY)[0], want)
    assert_close(model.apply({}, rngs={"dropout": KEY}), want)


@pytest.mark.parametrize("name", [None, "named"])
def test_names_and_later_draws_are_those_of_one_call_of_the_step(name):
    def run(loop):
        def body(model):
            def layer(h):
                model.make_rng("dropout")
                return nn.jit(nn.Dense)(32, name=name)(h)

            return loop(layer), nn.Dropout(0.5, deterministic=False)(H), model.make_rng("dropout")

        params = {name or "JitDense_0": {"kernel": jnp.eye(32), "bias": jnp.ones(32)}}
        *outputs, key = Model(body).apply({"params": params}, rngs={"dropout": KEY})
        return outputs, jax.random.uniform(key)

    assert_close(run(lambda layer: LOOPS["unroll"](layer)[:, 0]), run(lambda layer: layer(H)))


def test_a_jitted_module_may_draw_with_the_key_of_the_step():
    def body(_):
        dropout = nn.jit(nn.Dropout)(0.5, deterministic=False)
        return jax_rnn.unroll(lambda h, x, key: (h, dropout(h, rng=key)), H, X, key=KEY)[1]

    assert len(jnp.unique(Model(body).apply({}, rngs={"dropout": KEY})[0], axis=0)) == 4


@pytest.mark.parametrize("kind", [jax_rnn.LSTMSpec, jax_rnn.GRUSpec])
@pytest.mark.parametrize("name", ["activation_fn", "gate_fn"])
def test_dropout_in_a_function_of_a_spec_is_refused(kind, name):
    def run(dropout):
        spec = kind(3, 32, **{name: lambda h: dropout(h)})
        return jax_rnn.rnn(spec, jax_rnn.init(KEY, kind(3, 32)), X)

    with pytest.raises(ValueError, match="same dropout mask"):
        run(nn.Dropout(0.5, deterministic=False).bind({}, rngs={"dropout": KEY}))
    with pytest.raises(ValueError, match="An NNX module changed its state"):
        run(nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    idle = Model(lambda _: run(nn.jit(nn.Dropout)(0.5, deterministic=True)))
    assert_close(idle.apply({}, rngs={"dropout": KEY}), run(lambda h: h))


@every_loop
def test_nnx_dropout_that_has_no_key_is_refused(loop):
    with pytest.raises(ValueError, match=r"jax_rnn\.nnx\.RNN.*key="):
        loop(nnx.Dropout(0.5, rngs=nnx.Rngs(0)))


@every_loop
def test_a_linen_layer_that_only_reads_works_beside_a_stream(loop):
    def body(_):
        dense, dropout = nn.Dense(32), nn.Dropout(0.5, deterministic=True)
        dense(H)
        kernel = dense.variables["params"]["kernel"]
        return loop(lambda h: dropout(dense(h))), loop(lambda h: h @ kernel)

    assert_close(*jax.jit(Model(body).init_with_output)({"params": KEY, "dropout": KEY})[0])


def test_a_model_that_is_applied_inside_the_step_may_draw_under_a_transformation():
    def step(h, x, key):
        model = Model(lambda _: jax.vmap(nn.Dropout(0.5, deterministic=False))(h))
        return h, model.apply({}, rngs={"dropout": key})

    assert len(jnp.unique(jax_rnn.unroll(step, H, X, key=KEY)[1][0], axis=0)) == 4


def test_dropout_that_takes_the_key_of_the_step_draws_a_mask_a_step():
    def body(model):
        inline, pure = nn.Dropout(0.5), nn.Dropout(0.5, parent=None)
        module = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

        def step(h, x, key):
            from_linen = inline(h, False, key), pure.apply({}, h, False, rngs={"dropout": key})
            return h, (*from_linen, module(h, rngs=nnx.Rngs(dropout=key)))

        return teacher_force(step, H, X, key=model.make_rng("dropout")).outputs

    for outputs in jax.jit(lambda: Model(body).apply({}, rngs={"dropout": KEY}))():
        assert len(jnp.unique(outputs[0], axis=0)) == 4
