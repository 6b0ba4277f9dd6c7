"""Draws whole calls from a `random.Random`, for the property tests and for tools/soak.py."""

from typing import Any, NamedTuple

import jax
import numpy as np
import rnn_cases as cases


class Layout(NamedTuple):
    """What a call is compiled for. Any number of cases can share one."""

    spec: Any
    batch: int
    time: int
    steps: tuple
    dtype: str


def draw_layout(random, implementation, *, largest=(14, 18, 40)):
    """A layout that `implementation` serves, up to `largest` in (batch, time, features)."""
    batch, time, width = largest
    inputs, hidden = random.randint(1, width), random.randint(1, width)
    kind = random.choice(["lstm", "gru", "elman"])
    options = random.choice([{}, {"bidirectional": True}, {"reverse": True}])
    options["num_layers"] = random.choice([1, 1, 2])
    functions = {"gate_fn": jax.nn.sigmoid, "activation_fn": jax.nn.soft_sign}
    extras = {
        "lstm": [
            {"peephole": True},
            {"forget_bias": 1.0},
            {"cell_clip": 0.7},
            {"proj_size": (hidden + 1) // 2},
            {"proj_size": (hidden + 2) // 3, "proj_clip": 0.2},
            functions,
        ],
        "gru": [{"reset_after": False}, functions],
        "elman": [{"nonlinearity": "relu"}],
    }[kind]

    def build(**more):
        return cases.SPECS[kind](inputs, hidden, **(options | more))

    for extra in [{"bias": False}, *extras]:
        if random.randrange(3) == 2 and cases.serves(implementation, build(**extra)):
            options |= extra
    spec = build()
    steps = [s for s in cases.STEP_ARGUMENTS if cases.serves(implementation, spec, [s])]
    dtypes = [d for d in cases.TOLERANCES if cases.serves(implementation, spec, dtype=d)]
    return Layout(
        spec,
        random.randint(1, batch),
        random.randint(1, time),
        tuple(name for name in steps if random.randrange(2)),
        random.choice(["float32"] * 4 + dtypes),
    )


def draw_case(random, layout):
    """New numbers for `layout`, with masks and resets from none to all, and junk in the padding."""
    seed = random.randrange(2**32)
    case = cases.draw(*layout[:4], seed=seed, dtype=layout.dtype)
    rng = np.random.default_rng([seed, 1])
    for name in ("mask", "resets"):
        if name in case.steps:
            density = random.choice([0.7, 0.3, 0.95, 0.05, 1.0, 0.0])
            case.steps[name] = rng.random(case.steps[name].shape) < density
    return case.with_padding(random.choice([np.nan, np.inf, 7.0]))


def check(case, implementation):
    """Holds a drawn case to the reference. Returns whether its gradients could be compared.

    They cannot where a ReLU or a clip is within rounding of its corner, and may take either slope.
    """
    dtype = case.inputs.dtype.name
    reference, tolerance = cases.run_reference(case), cases.TOLERANCES[dtype][0]
    with jax.enable_x64(dtype == "float64"):
        if reference.margin > tolerance:
            cases.assert_matches_reference(case, implementation, cases.expected(case, reference))
            return True
        got = cases.train(case, implementation)
    cases.assert_close(got.values, (reference.carry, reference.outputs), tolerance)
    assert all(np.isfinite(np.asarray(leaf)).all() for leaf in jax.tree.leaves(got.gradients))
    return False
