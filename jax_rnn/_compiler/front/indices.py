"""Works out the indices that a jaxpr computes from literals alone."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

_MOST_INDICES = 2**20

# Which operands of an indexing primitive are its indices.
OPERANDS = {
    "dynamic_slice": slice(1, None),
    "dynamic_update_slice": slice(2, None),
    "gather": slice(1, 2),
    "scatter": slice(1, 2),
    "scatter-add": slice(1, 2),
}


def _broadcast(params: Mapping[str, Any], array: np.ndarray) -> np.ndarray:
    sizes = dict(zip(params["broadcast_dimensions"], array.shape, strict=True))
    return array.reshape([sizes.get(axis, 1) for axis in range(len(params["shape"]))])


_READINGS: dict[str, Callable[..., Any]] = {
    "add": lambda _, a, b: a + b,
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda params, *parts: np.concatenate(parts, params["dimension"]),
    "convert_element_type": lambda _, a: a,
    "iota": lambda params: np.indices(params["shape"], sparse=True)[params["dimension"]],
    "lt": lambda _, a, b: a < b,
    "mul": lambda _, a, b: a * b,
    "select_n": lambda _, which, *cases: np.choose(which, cases),
}


def evaluate(eqn: Any, operands: list[object]) -> np.ndarray | None:
    """The equation's result, if it is made of known integers in one of the ways of indexing."""
    if eqn.primitive.name not in _READINGS or not all(map(is_known, operands)):
        return None
    aval = eqn.outvars[0].aval
    if aval.dtype.kind not in "biu" or aval.size > _MOST_INDICES:
        return None
    result = _READINGS[eqn.primitive.name](eqn.params, *map(np.asarray, operands))
    return np.broadcast_to(result, aval.shape).astype(aval.dtype)


def is_known(value: object) -> bool:
    """Whether it is an array of integers that no call can change."""
    is_on_host = hasattr(value, "__array__") and not isinstance(value, jax.Array)
    return is_on_host and np.asarray(value).dtype.kind in "biu"
