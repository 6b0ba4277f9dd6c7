"""Follows "Adding a cell" in docs/contributing.md, with the page's own code."""

import dataclasses
import functools
import re
import runpy
from pathlib import Path

import any_cell
import jax
import numpy as np
import pytest
from rnn_cases import assert_close

import jax_rnn
from jax_rnn._cells.protocol import cell_of, register

PAGE = Path(__file__).resolve().parents[2] / "docs" / "contributing.md"


@pytest.fixture(scope="module")
def new_spec(tmp_path_factory):
    section = PAGE.read_text(encoding="utf-8").partition("## Adding a cell")[2]
    file = tmp_path_factory.mktemp("cell") / "indrnn.py"
    file.write_text(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], encoding="utf-8")
    return runpy.run_path(str(file))["IndRNNSpec"]


def numpy_step(params, h, x):
    return (np.tanh(x @ params["w"] + params["u"] * h),) * 2


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_the_new_cell_is_a_layer(new_spec, implementation):
    spec, steps = new_spec(3, 40, bidirectional=True), any_cell.draw_steps()
    start = jax.device_get(jax_rnn.zero_carry(spec, 4))
    params = jax_rnn.init(jax.random.key(0), spec)
    any_cell.assert_matches(
        functools.partial(jax_rnn.rnn, spec, **steps, implementation=implementation),
        lambda *arguments: any_cell.run(spec, numpy_step, *arguments, start, **steps),
        *(params, *any_cell.normal_like((np.empty((4, 6, 3)), start), 0)),
    )
    assert jax_rnn.to_flat(spec, params).shape == (2 * (3 * 40 + 40),)


@pytest.mark.parametrize("implementation", ["cudnn"], indirect=True)
def test_a_hand_written_kernel_refuses_it(new_spec, implementation):
    spec = new_spec(3, 5)
    with pytest.raises(ValueError, match="IndRNNSpec"):
        jax_rnn.rnn(spec, np.ones(20, np.float32), np.ones((2, 3)), implementation=implementation)


@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize("base", [jax_rnn.MinGRUSpec, jax_rnn.SLSTMSpec, jax_rnn.GRUSpec])
def test_a_reset_restores_the_zero_carry_of_a_subclass(base, implementation):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class OnesSpec(base):
        pass

    @register(OnesSpec)
    class OnesCell(type(cell_of(base(3, 5)))):
        def zero_carry(self, batch_shape, dtype):
            return jax.tree.map(lambda zeros: zeros + 1, super().zero_carry(batch_shape, dtype))

    spec, x = OnesSpec(3, 5), any_cell.normal_like(np.empty((2, 4, 3)), 0)
    params = jax_rnn.init(jax.random.key(0), spec)
    run = functools.partial(jax_rnn.rnn, spec, params, implementation=implementation)
    assert_close(run(x, resets=[[0, 0, 1, 0]] * 2)[1][:, 2:], run(x[:, 2:])[1])
    assert cell_of(base(3, 5)).starts_at_zero
