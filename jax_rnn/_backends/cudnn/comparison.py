"""Seeded problems of any size, and how far an answer to one may lie from the reference's."""

import functools
from typing import NamedTuple

import jax
import numpy as np

from jax_rnn._backends.cudnn import reference
from jax_rnn._backends.cudnn.cells import Mode, cell_of
from jax_rnn._spec import GatedSpec
from jax_rnn._transforms.kernel import Operands, PerOperand, Results
from jax_rnn._weights.flat import params_size
from jax_rnn._weights.trees import build_carry

# Bounds on |error| / |expected| for each array: far above rounding, far below a wrong equation.
TOLERANCES = {"float16": 1e-2, "bfloat16": 6e-2, "tf32": 1e-2, "float32": 1e-4, "float64": 1e-9}


class Answer(NamedTuple):
    """What cuDNN's three passes give."""

    inference: Results
    training: Results
    gradients: PerOperand


def _draw_weights(rng: np.random.Generator, spec: GatedSpec) -> np.ndarray:
    """Random weights. For a ReLU, they keep every unit well to one side of its kink.

    Otherwise rounding would carry a unit across, and change its gradient altogether.
    """
    kinked = cell_of(spec).mode == Mode.RELU
    flat = rng.normal(0, 0.15 if kinked else 0.7, params_size(spec))
    for cell in reference.split_weights(spec, flat):
        for part in cell.values():
            part *= part.shape[1] ** -0.5 if part.ndim == 2 else 0.5
        if kinked:
            cell["b_ih"] += 4.0 * (np.arange(spec.hidden_size) % 2) - 2
    return flat


def draw(spec: GatedSpec, dtype: np.dtype, rows: int, steps: int) -> tuple[Operands, Results]:
    """One group's operands without a mask, and cotangents."""
    rng = np.random.default_rng(0)

    def uniform(bound: float, *shape: int) -> np.ndarray:
        return rng.uniform(-bound, bound, (rows, *shape)).astype(dtype)

    weights = _draw_weights(rng, spec).astype(dtype)
    carry = build_carry(spec, functools.partial(uniform, 0.25))
    cotangents = build_carry(spec, functools.partial(uniform, 1))
    operands = Operands(weights, uniform(1.5, steps, spec.input_size), carry, None, None)
    return operands, Results(cotangents, uniform(1, steps, spec.output_size))


def expected(spec: GatedSpec, operands: Operands, cotangents: Results) -> Answer:
    """The reference's answer."""
    results, gradients = reference.run(spec, operands, cotangents)
    return Answer(results, results, gradients)


def errors(spec: GatedSpec, actual: Answer, desired: Answer) -> dict[str, float]:
    """The relative error of each array, under a name such as "gradients.weights[1]['w_hh']"."""

    def by_name(answer: Answer) -> dict[str, np.ndarray]:
        answer = jax.tree.map(lambda array: np.asarray(array).astype(np.float64), answer)
        weights = reference.split_weights(spec, answer.gradients.weights)
        answer = answer._replace(gradients=answer.gradients._replace(weights=weights))
        return {jax.tree_util.keystr(path)[1:]: a for path, a in jax.tree.leaves_with_path(answer)}

    got = by_name(actual)
    return {
        name: float(np.linalg.norm(got[name] - want) / np.linalg.norm(want))
        for name, want in by_name(desired).items()
    }
