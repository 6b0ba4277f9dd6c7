"""`linear_scan` keeps sharded rows on their devices. It needs four."""

import any_cell
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from on_four_devices import GRADIENT, KINDS, make_mesh, place, run_locally
from rnn_cases import assert_close

from jax_rnn import linear_scan


@KINDS
@pytest.mark.parametrize("implementation", [None, "associative"])
def test_the_gradient_keeps_rows_in_place(kind, implementation):
    def loss(a, b, steps):
        return jnp.sum(linear_scan(a, b, **steps, implementation=implementation)[1] ** 2)

    a, b = any_cell.normal_like([np.empty(3), np.empty((4, 6, 3))], 0)
    gradient, steps, mesh = jax.grad(loss, (0, 1)), any_cell.draw_steps(), make_mesh(kind)
    expected = jax.jit(gradient)(a, b, steps)
    with jax.set_mesh(mesh):
        got = run_locally(gradient, place(a, mesh), *place((b, steps), mesh, "data"), kernel="")
    assert_close(got, expected, GRADIENT)


@KINDS
def test_a_wrong_flag_makes_only_its_own_row_nan(kind):
    mask, mesh = np.ones((4, 6), np.float32), make_mesh(kind)
    mask[2, 3] = -np.inf
    with jax.set_mesh(mesh):
        b, mask = place((np.ones((4, 6, 3), np.float32), mask), mesh, "data")
        outputs = run_locally(lambda b, mask: linear_scan(0.5, b, mask=mask)[1], b, mask, kernel="")
    assert np.isnan(np.asarray(outputs)).all((1, 2)).tolist() == [False, False, True, False]
