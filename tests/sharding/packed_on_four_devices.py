"""Packed weights keep sharded rows on their devices. It needs four."""

import jax
import rnn_cases
from on_four_devices import KINDS, make_mesh, place, run_locally

import jax_rnn


@KINDS
def test_rows_stay_in_place(kind):
    case, mesh = rnn_cases.draw(jax_rnn.GRUSpec(3, 5), 8, 4, ("seq_lengths",)), make_mesh(kind)

    def run(params, inputs, steps):
        packed = jax_rnn.pack(case.spec, params, dtype="int8")
        return jax_rnn.rnn(case.spec, packed, inputs, **steps, implementation="cpu")

    rows = case.inputs, case.steps
    expected = jax.jit(run)(case.params, *rows)
    with jax.set_mesh(mesh):
        got = run_locally(
            run, place(case.params, mesh), *place(rows, mesh, "data"), kernel="jax_rnn_cpu_infer"
        )
    rnn_cases.assert_close(got, expected)
