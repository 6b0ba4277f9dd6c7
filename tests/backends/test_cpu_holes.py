"""Masks whose holes span more steps than the CPU kernel looks at in one go."""

import jax
import numpy as np
import pytest
import rnn_cases as cases

from jax_rnn import GRUSpec
from jax_rnn._backends import cpu


@cases.on("cpu")
@pytest.mark.parametrize("batch, time", [(128, 90), (37, 400), (2, 3000)])
def test_long_rows_with_holes_match_the_reference(implementation, batch, time):
    case = cases.draw(GRUSpec(2, 17, bidirectional=True), batch, time, ("mask", "resets"))
    rng = np.random.default_rng(0)
    mask = rng.random((batch, time)) < np.linspace(0.98, 0.02, batch)[:, None]
    mask[::3, time // 2 : time // 2 + time // 8] = False
    case = case.with_steps(mask=mask, resets=case.steps["resets"]).with_padding(np.nan)
    expected = cases.expected(case)
    for threads, slices in [(1, 1), (4, 2)]:
        with cpu.forced(threads=threads, slices=slices):
            cases.assert_outcome(jax.device_get(cases.train(case, "cpu")), expected)
