"""What every exporter refuses, and our cells in Flax's."""

import dataclasses

import flax.linen as nn
import jax
import numpy as np
import pytest
import reference
from flax import nnx
from rnn_cases import assert_close, draw

from jax_rnn import ElmanSpec, GRUSpec, LSTMSpec, convert, to_flat

EXPORTERS = [convert.to_torch, convert.to_onnx, convert.to_flax]
FLAX_CELLS = {LSTMSpec: "LSTMCell", GRUSpec: "GRUCell", ElmanSpec: "SimpleCell"}
SPECS = [
    LSTMSpec(3, 4, forget_bias=1.0),
    LSTMSpec(3, 4, bias=False, forget_bias=0.5),
    GRUSpec(3, 4),
    GRUSpec(3, 4, bias=False),
    ElmanSpec(3, 4),
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class GatedTwice(GRUSpec):
    twice: bool = False


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_an_unknown_option_is_refused_by_name(exporter):
    with pytest.raises(ValueError, match="twice=True"):
        exporter(GatedTwice(3, 4, twice=True), draw(GRUSpec(3, 4)).params)


def test_an_unknown_option_at_its_default_is_no_obstacle():
    case = draw(GRUSpec(3, 4))
    exported = convert.to_torch(GatedTwice(3, 4), case.params)
    assert_close(exported, convert.to_torch(case.spec, case.params), tolerance=0)


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_an_unknown_kind_of_spec_is_refused_by_name(exporter):
    unrelated = dataclasses.make_dataclass("NewSpec", ["input_size", "hidden_size"])
    derived = type("NewSpec", (GRUSpec,), {"__module__": GRUSpec.__module__})
    for spec_type in (unrelated, derived):
        with pytest.raises(TypeError, match="got NewSpec"):
            exporter(spec_type(3, 4), draw(GRUSpec(3, 4)).params)


def assert_one_step_alike(case, cell):
    inputs = case.inputs[:, :1]
    expected = reference.rnn(case.spec, case.params, inputs, case.carry)
    assert_close(cell(case.carry[0], inputs[:, 0]), (expected.carry[0], expected.outputs[:, 0]))


@pytest.mark.parametrize("spec", SPECS)
def test_linen_cells_compute_the_same(spec):
    case = draw(spec)
    (tree,) = convert.to_flax(spec, case.params)
    cell = getattr(nn, FLAX_CELLS[type(spec)])(4)
    own = jax.eval_shape(cell.init, jax.random.key(0), case.carry[0], case.inputs[:, 0])
    assert jax.tree.structure(tree) == jax.tree.structure(own["params"])
    assert_one_step_alike(case, lambda *args: jax.jit(cell.apply)({"params": tree}, *args))


@pytest.mark.parametrize("spec", SPECS)
def test_nnx_cells_compute_the_same(spec):
    case = draw(spec)
    if spec == GRUSpec(3, 4):
        with pytest.raises(ValueError, match=r"params\[0\]` has a nonzero b_hn"):
            convert.to_flax(spec, case.params, api="nnx")
        b_hh = np.where(np.arange(12) < 8, case.params[0].b_hh, 0)
        case = case.replace(params=(case.params[0]._replace(b_hh=b_hh),))
    (tree,) = convert.to_flax(spec, case.params, api="nnx")
    cell = nnx.eval_shape(lambda: getattr(nnx, FLAX_CELLS[type(spec)])(3, 4, rngs=nnx.Rngs(0)))
    graph, state = nnx.split(cell)
    nnx.replace_by_pure_dict(state, tree)
    assert_one_step_alike(case, jax.jit(lambda *args: nnx.merge(graph, state)(*args)))


def test_a_stack_goes_to_flax_cell_by_cell():
    case = draw(GRUSpec(3, 4, 2, bidirectional=True))
    trees = jax.jit(convert.to_flax)(case.spec, to_flat(case.spec, case.params))
    back = convert.from_flax(trees, prefix=list("0123"), bidirectional=True)
    expected = reference.rnn(case.spec, case.params, case.inputs)
    assert_close(reference.rnn(*back, case.inputs).outputs, expected.outputs)


@pytest.mark.parametrize(
    "spec, option",
    [
        (LSTMSpec(3, 4, proj_size=2), "proj_size"),
        (LSTMSpec(3, 4, peephole=True), "peephole"),
        (LSTMSpec(3, 4, cell_clip=1.0), "cell_clip"),
        (GRUSpec(3, 4, reset_after=False), "reset_after"),
    ],
)
def test_what_flax_cannot_express_is_refused(spec, option):
    with pytest.raises(ValueError, match=f"`spec` has {option}="):
        convert.to_flax(spec, draw(spec).params)
