"""A Flax module used directly inside `unroll` or `teacher_force` works, or is told the way."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from rnn_cases import assert_close

import jax_rnn
from jax_rnn.decoding import teacher_force

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
loops = pytest.mark.parametrize("loop", [jax_rnn.unroll, teacher_force])
KEY, X, H = jax.random.key(0), np.ones((2, 4, 3), np.float32), np.ones((2, 32), np.float32)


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


@loops
def test_linen_dropout_that_would_repeat_gets_a_warning(loop):
    dropout = nn.Dropout(0.5, deterministic=False)
    bound = dropout.bind({}, rngs={"dropout": KEY})
    with pytest.warns(UserWarning, match="same dropout mask"):
        jax.eval_shape(lambda: loop(lambda h, x: (h, bound(h)), H, X))

    def body(model):
        return loop(lambda h, x: (h, dropout.apply({}, h, rngs=model.make_rng("dropout"))), H, X)

    with pytest.warns(UserWarning, match="same dropout mask"):
        jax.eval_shape(lambda: Model(body).apply({}, rngs={"dropout": KEY}))


@loops
def test_nnx_dropout_that_has_no_key_is_refused(loop):
    dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"jax_rnn\.nnx\.RNN.*key="):
        loop(lambda h, x: (h, dropout(h)), H, X)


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
