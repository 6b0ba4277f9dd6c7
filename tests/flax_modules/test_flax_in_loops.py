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

    for body in (by_hand, inline, lifted):
        with pytest.raises(ValueError, match="same dropout mask"):
            Model(body).apply({}, rngs={"dropout": KEY})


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
