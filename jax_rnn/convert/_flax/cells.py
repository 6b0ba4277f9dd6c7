"""Flax's own cells, from their parameters and, where there is one, their module."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from jax_rnn._params import CellParams
from jax_rnn.convert._activations import as_nonlinearity
from jax_rnn.convert._core.arrays import Scope, candidate_bias, concatenate
from jax_rnn.convert._core.stack import NONLINEARITY, Cell, count_gates, make_cell

Layout: TypeAlias = tuple[tuple[str, ...], tuple[str, ...]]  # The input and recurrent layers.

LSTM: Layout = (("ii", "if", "ig", "io"), ("hi", "hf", "hg", "ho"))
GRU: Layout = (("ir", "iz", "in"), ("hr", "hz", "hn"))
FUSED: Layout = (("dense_i",), ("dense_h",))
SIMPLE: Layout = (("i",), ("h",))


def layout_of(arrays: Mapping[str, Any]) -> Layout | None:
    """The names of a cell's layers, if these arrays are a cell's."""
    layers = {key.partition("/")[0] for key in arrays if key.endswith("/kernel")}
    for layout in (LSTM, GRU):
        if len(layers & {*layout[0], *layout[1]}) >= 2:
            return layout
    if layers & {"dense_i", "dense_h"}:
        return FUSED
    return SIMPLE if layers == {"i", "h"} else None


def read_cell(name: str, scope: Scope, module: Any) -> list[Cell]:
    """Converts a cell. `module` is None if only parameters are at hand."""
    if "if/kernel" in scope and "hn/kernel" in scope:
        raise ValueError(f"{name!r} is an MGUCell, which has no equal here. See jax_rnn.unroll.")
    layout = layout_of(scope.arrays)
    assert layout is not None
    w_ih, w_hh = (concatenate([scope.get(f"{d}/kernel", 2).T for d in side]) for side in layout)
    gates = count_gates(name, w_hh)
    biased = layout[1] if gates == 4 else layout[0]
    bias = concatenate([scope.get(f"{dense}/bias", 1) for dense in biased])
    b_hh = None
    if layout is GRU:
        b_hh = candidate_bias(scope.get("hn/bias", 1))
        biased = (*biased, "hn")
    scope.allow_only(
        *(f"{dense}/kernel" for side in layout for dense in side),
        *(f"{dense}/bias" for dense in biased),
        *(key for key in scope.arrays if key.startswith("rngs/")),
    )
    options = _options(name, gates, module)
    return [make_cell(name, gates, CellParams(w_ih, w_hh, bias, b_hh), **options)]


def _options(name: str, gates: int, module: Any) -> dict[str, Any]:
    if gates == 1:
        if getattr(module, "residual", False):
            raise ValueError(f"{name!r} has residual=True, which an ElmanSpec cannot express.")
        if not hasattr(module, "activation_fn"):
            return {"nonlinearity": NONLINEARITY}
        return {"nonlinearity": as_nonlinearity(name, module.activation_fn)}
    functions = {k: getattr(module, k) for k in ("gate_fn", "activation_fn") if hasattr(module, k)}
    return {"reset_after": True, **functions} if gates == 3 else functions


def rescaled_weights(leaves: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each weight that Linen's `WeightNorm` or `SpectralNorm` acts on, and their variable for it.

    They name that variable after the weight's path from the wrapped module, and may be its parent
    or its sibling. So the weight is the one whose path agrees longest, from the end and the start.
    """
    paths = {name: name.split("/") for name in leaves}
    for variable, (*target, last) in paths.items():
        if last in ("scale", "sigma") and target[-1:] in (["kernel"], ["bias"]):
            scores = {
                name: (_agreement(path[::-1], target[::-1]), _agreement(path, target))
                for name, path in paths.items()
                if path[-2:] == target[-2:]
            }
            best = max(scores.values(), default=None)
            yield from ((name, variable) for name, score in scores.items() if score == best)


def _agreement(first: list[str], second: list[str]) -> int:
    differing = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
