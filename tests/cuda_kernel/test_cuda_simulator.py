"""The simulator finds faults that are planted in the source, and waits behave as promised."""

import re

import jax
import pytest
from cuda_kernel import simulation
from cuda_kernel.cells import arrays_of_gated, assert_like_scan, gated

from jax_rnn._backends.cuda import check
from jax_rnn._backends.cuda.formats import Format
from jax_rnn._backends.cuda.layout import Link


def trial(link, right="", wrong="", format=Format.TF32):
    """What goes wrong in the self-check's kernel once `right` has been replaced in its source."""
    edited = []

    def edit(text):
        edited.append(right in text)
        return text.replace(right, wrong)

    try:
        return check._compare(simulation.HostRuntime(edit), link, format)
    except jax.errors.JaxRuntimeError as error:
        return str(error)
    finally:
        assert any(edited)


@pytest.mark.parametrize("link, format", list(zip([*Link, Link.MAIL], Format, strict=True)))
def test_nothing_is_found_where_nothing_is_planted(link, format):
    assert trial(link, format=format) is None


PLANTED = {
    "no barrier before a product": (Link.ALONE, "sync_block();\n      stored_", "stored_", "races"),
    "no barrier before a flag": (
        Link.MAIL,
        "sync_block();\n      Box0::ann",
        "Box0::ann",
        "are wrong",
    ),
    "no barrier after the start": (
        Link.CLUSTER,
        "start();\n  sync_cluster();",
        "start();",
        "started",
    ),
    "too many bytes": (Link.CLUSTER, "turn), kBytesSent)", "turn), kBytesSent + 4)", "gave up"),
    "too few bytes": (
        Link.CLUSTER,
        "turn), kBytesSent)",
        "turn), kBytesSent - 16)",
        "peer|gave up",
    ),
    "a row past the end": (Link.ALONE, ": a.rows - 1)", ": a.rows)", "outside an array"),
    "a step past the end": (Link.ALONE, "- step - ahead : 0", "- step - ahead : -1", "outside an"),
    "lanes in another order": (
        Link.ALONE,
        "weights, low, high)",
        "weights, high, low)",
        "are wrong",
    ),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_found(name):
    link, right, wrong, finding = PLANTED[name]
    assert re.search(finding, trial(link, right, wrong))


@pytest.mark.parametrize(
    "link, right, wrong, finding",
    [
        ("cluster", "+ team.turn % 2 * kWords", "", "not waited for|another message"),
        ("mail", "+ team.turn % 2)", ")", "is off by"),
    ],
)
def test_one_copy_in_place_of_two_is_found(link, right, wrong, finding):
    """It takes a cell with one exchange a step, since a second would hold a fast block back."""
    emitter = simulation.new_emitter(simulation.HostRuntime(lambda s: s.replace(right, wrong)))
    errors = jax.errors.JaxRuntimeError, AssertionError
    with simulation.installed(link, emitter), pytest.raises(errors, match=finding):
        assert_like_scan(gated, *arrays_of_gated(steps=20))


@pytest.mark.parametrize("link", [Link.CLUSTER, Link.MAIL])
def test_a_wait_outlasts_a_card_that_is_taken_away_for_hours(link):
    """The quick tries are cut short, since the simulator would take long over them."""
    with simulation.settings(late_sweeps=40, microseconds_a_sweep=3600 * 10**6):
        assert trial(link, "kQuickTries = 1024", "kQuickTries = 4") is None
        naive = "kQuickTries = 1024;\nconstexpr u32 kLongestTry = 100'000"
        assert "gave up" in trial(link, naive, "kQuickTries = 4;\nconstexpr u32 kLongestTry = ~0u")
