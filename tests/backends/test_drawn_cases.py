"""Drawn specs, shapes, masks, resets and types: every implementation gives the same result."""

import jax
import numpy as np
import rnn_cases as cases
import rnn_fuzz
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from jax_rnn import GRUSpec, LSTMSpec


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # Shrinking would compile hundreds of functions.
        suppress_health_check=list(HealthCheck),
    )


@seeded(10)
@given(random=st.randoms(use_true_random=True))
def test_drawn_calls_match_the_reference(implementation, random):
    layout = rnn_fuzz.draw_layout(random, implementation)
    for _ in range(3):
        rnn_fuzz.check(rnn_fuzz.draw_case(random, layout), implementation)


flags = st.lists(st.lists(st.booleans(), min_size=6, max_size=6), min_size=2, max_size=2)
lengths = st.lists(st.integers(-2, 8), min_size=2, max_size=2)


@cases.on("cpu")
@seeded(150)
@given(seq_lengths=lengths, mask=flags, resets=flags)
def test_kernel_and_scan_agree_on_any_mask_and_resets(implementation, seq_lengths, mask, resets):
    case = cases.draw(LSTMSpec(2, 3, bidirectional=True), 2, 6)
    case = case.with_steps(seq_lengths=seq_lengths, mask=mask, resets=resets).with_padding(np.nan)
    scan = cases.train(case, "xla")
    cases.assert_outcome(scan, cases.expected(case))
    cases.assert_matches_reference(case, implementation, scan)


@seeded(30)
@given(cut=st.integers(0, 6), seed=st.integers(0, 2**32 - 1))
def test_a_sequence_can_be_run_in_two_calls(implementation, cut, seed):
    whole = cases.draw(GRUSpec(2, 3, 2), 2, 6, seed=seed).with_steps(seq_lengths=[6, 6])
    carry, head = jax.device_get(
        cases.infer(whole.with_steps(seq_lengths=[cut] * 2), implementation)
    )
    rest = whole.replace(inputs=np.roll(whole.inputs, -cut, axis=1), carry=carry)
    carry, tail = cases.infer(rest.with_steps(seq_lengths=[6 - cut] * 2), implementation)
    joined = head + np.roll(np.asarray(tail), cut, axis=1)
    cases.assert_close((carry, joined), cases.expected(whole).values)
