"""What XLA's GPU compiler makes of the default call, for one H100 and for four."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from h100.compiler import compile_for_h100, devices
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_rnn
from jax_rnn import ElmanSpec, GRUSpec, LSTMSpec
from jax_rnn._backends.cudnn import calls
from jax_rnn._backends.cudnn.runtime import BACKWARD, FORWARD, INFER

ROWS, STEPS = 64, 50
STACK = LSTMSpec(80, 256, 2, bidirectional=True)
KINDS = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)


def arguments(spec, dtype="float32", steps=(), mesh=None):
    """The flat vector, the inputs, and the keyword arguments named in `steps`."""

    def array(shape, dtype, *axes):
        sharding = mesh and jax.NamedSharding(mesh, P(*axes))
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    flags = array((ROWS, STEPS), bool, "data")
    options = {"seq_lengths": array((ROWS,), "int32", "data"), "mask": flags, "resets": flags}
    return (
        array((jax_rnn.params_size(spec),), dtype),
        array((ROWS, STEPS, spec.input_size), dtype, "data"),
        {name: options[name] for name in steps},
    )


def loss(spec, **options):
    def function(flat, inputs, steps):
        return jnp.square(jax_rnn.rnn(spec, flat, inputs, **steps, **options)[1]).sum()

    return function


def four(kind):
    return jax.sharding.Mesh(np.array(devices(4)), ("data",), axis_types=(kind,))


def assert_rows_stay_on_their_devices(program):
    assert "all-reduce" in program.hlo  # Of the weights' gradient.
    assert not re.search("all-gather|all-to-all|collective-permute", program.hlo)


@pytest.mark.parametrize(
    "spec, dtype, steps",
    [
        (STACK, "float32", ()),
        (STACK, "bfloat16", ("seq_lengths",)),
        (GRUSpec(128, 128, reverse=True), "float32", ("mask",)),
        (ElmanSpec(128, 768), "float16", ()),
    ],
)
def test_the_default_is_one_cudnn_call_a_pass_and_no_loop(spec, dtype, steps):
    inference = compile_for_h100(loss(spec), *arguments(spec, dtype, steps))
    training = compile_for_h100(jax.grad(loss(spec)), *arguments(spec, dtype, steps))
    assert (inference.kernel_calls, inference.loops) == ([INFER], [])
    assert (training.kernel_calls, training.loops) == ([BACKWARD, FORWARD], [])


def test_the_reserve_is_never_copied():
    program = compile_for_h100(jax.grad(loss(STACK)), *arguments(STACK))
    reserve = rf"= u8\[[\d,]*{calls.reserve_bytes_per_row(STACK, 'float32', STEPS)}\]\S* ([\w-]+)\("
    makers = set(re.findall(reserve, program.hlo))
    assert makers and makers <= {"get-tuple-element", "bitcast"}


def test_in_cudnns_layout_inference_launches_nothing_else():
    spec = GRUSpec(128, 128)
    flat, inputs, _ = arguments(spec)
    carry = (jax.ShapeDtypeStruct((STEPS, 128), "float32"),)
    program = compile_for_h100(
        lambda *arrays: jax_rnn.rnn(spec, *arrays, time_major=True), flat, inputs, carry
    )
    assert [launch.kind for launch in program.outside] == ["CustomCall"]


@pytest.mark.parametrize(
    "spec, steps", [(GRUSpec(128, 128), ("resets",)), (LSTMSpec(64, 64, cell_clip=1.0), ())]
)
def test_what_cudnn_refuses_compiles_as_loops(spec, steps):
    program = compile_for_h100(jax.grad(loss(spec)), *arguments(spec, steps=steps))
    assert program.kernel_calls == []
    assert sum(any(launch.is_product for launch in body) for body in program.loops) >= 2


@KINDS
def test_four_devices_each_run_cudnn_once_a_pass_on_their_own_rows(kind):
    placed = arguments(STACK, steps=("seq_lengths",), mesh=four(kind))
    program = compile_for_h100(jax.grad(loss(STACK)), *placed)
    assert program.kernel_calls == [BACKWARD, FORWARD]
    assert re.search(rf"\(f32\[{STEPS},{ROWS // 4},512\].*{FORWARD}", program.hlo)
    assert_rows_stay_on_their_devices(program)


def test_four_devices_under_shard_map():
    mesh = four(AxisType.Auto)
    total = jax.shard_map(
        lambda *local: jax.lax.psum(loss(STACK)(*local), "data"),
        mesh=mesh,
        in_specs=(P(), P("data"), P("data")),
        out_specs=P(),
    )
    program = compile_for_h100(jax.grad(total), *arguments(STACK, mesh=mesh))
    assert program.kernel_calls == [BACKWARD, FORWARD]
    assert_rows_stay_on_their_devices(program)


@KINDS
def test_four_devices_each_loop_over_their_own_rows(kind):
    spec = GRUSpec(128, 128)
    placed = arguments(spec, steps=("resets",), mesh=four(kind))
    program = compile_for_h100(jax.grad(loss(spec)), *placed)
    assert program.kernel_calls == [] and program.loops
    assert_rows_stay_on_their_devices(program)
