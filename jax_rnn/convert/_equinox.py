"""Equinox's LSTM and GRU cells."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jax_rnn._base.types import PyTree
from jax_rnn._params import CellParams, Params
from jax_rnn.convert._core.arrays import (
    Scope,
    by_scope,
    candidate_bias,
    flatten,
    scope_at,
    under,
    with_slashes,
)
from jax_rnn.convert._core.choose import Contents, SourceRNN, convert, doubted
from jax_rnn.convert._core.doubts import (
    COMPARE,
    Difference,
    inherits,
    own_code,
    stored_states,
    unused_arrays,
)
from jax_rnn.convert._core.files import TREE_READERS, as_tree, is_path, read_npy_run
from jax_rnn.convert._core.stack import Cell, StockSpec, count_gates, make_cell
from jax_rnn.convert._core.types import FilePath, Prefix, SpecOption
from jax_rnn.convert._flax.read import parameter_leaves

_FIELDS = ("weight_ih", "weight_hh", "bias", "bias_n")


def from_equinox(
    source: PyTree | FilePath,
    *,
    prefix: Prefix = None,
    strict: bool = True,
    **spec_options: SpecOption,
) -> tuple[StockSpec, Params]:
    """Converts `eqx.nn.LSTMCell` and `eqx.nn.GRUCell`.

    Args:
        source: A cell, or a model or mapping that holds one; or a path: a file from
            `eqx.tree_serialise_leaves`, Orbax, `.npz` or `.safetensors`. The first stores no names,
            so a cell there is known by its arrays' shapes, and `"leaf_3"` starts at array 3.
        prefix: Chooses among several cells by path. A list of paths stacks them, and with
            `bidirectional=True` is read in pairs, forward then backward.
        strict: Whether to refuse a cell with further arrays, a wrapper that normalizes its weights,
            or a learned initial state. If False, that is a warning.
        **spec_options: Further options of the spec, such as `reverse`.

    Returns:
        `(spec, params)`, for `jax_rnn.rnn`.

    Raises:
        ValueError: If the source holds no RNN or several, or is incomplete or damaged.

    Warns:
        UserWarning: If a cell has a `__call__` of its own.
    """
    return convert(contents(source), prefix, strict, spec_options)


def contents(source: Any) -> Contents:
    """The RNNs in whatever `from_equinox` takes."""
    needed = "an Equinox module, or a .eqx, Orbax, .npz or .safetensors file"
    tree = as_tree(with_suffix(source), {**TREE_READERS, "npy": _read_leaves}, needed)
    leaves = parameter_leaves(tree)
    nodes: dict[str, Any] = {}
    flatten(tree, "/", nodes=nodes)
    modules = {with_slashes(k): v for k, v in nodes.items() if inherits(v, "Module", "equinox")}
    rnns = [
        doubted(
            SourceRNN(name, functools.partial(_read_cell, name, scope_at(name, arrays))),
            functools.partial(_doubts, name, leaves, modules),
        )
        for name, arrays in by_scope(leaves).items()
        if "weight_ih" in arrays or "weight_hh" in arrays
    ]
    return Contents(rnns, "'weight_ih' and 'weight_hh' of a cell")


def with_suffix(source: Any) -> Any:
    """The path that Equinox wrote when it was given `source`, if that one does not exist."""
    if is_path(source) and not Path(source).suffix and not Path(source).exists():
        saved = Path(source).with_suffix(".eqx")
        return saved if saved.expanduser().exists() else source
    return source


def _doubts(name: str, leaves: Mapping[str, Any], modules: Mapping[str, Any]) -> Iterator[str]:
    yield from stored_states(name, leaves, "/")
    changes = list(
        own_code(name, modules[name], ["__call__"], "equinox") if name in modules else ()
    )
    yield from changes
    if changes or name not in modules:  # A stock `__call__` reads no further array.
        yield from unused_arrays(name, {k: v for k, v in under(name, leaves).items() if "/" in k})
    wrapper = modules.get(name.rpartition("/")[0])
    if any(inherits(wrapper, norm, "equinox") for norm in ("WeightNorm", "SpectralNorm")):
        yield Difference(
            f"{name!r} is inside a {type(wrapper).__name__}, and the result has its weights as "
            f"they are stored, before that rescales them. {COMPARE}"
        )


def _read_leaves(path: Path) -> dict[str, dict[str, np.ndarray]]:
    arrays = read_npy_run(path)
    shapes = [array.shape for array in arrays]
    cells = {}
    for index, (first, second) in enumerate(itertools.pairwise(shapes)):
        if len(first) == len(second) == 2 and first[0] == second[0]:
            rows, hidden = second
            if rows in (3 * hidden, 4 * hidden):
                has_bias = shapes[index + 2 : index + 3] == [(rows,)]
                count = (4 if rows == 3 * hidden else 3) if has_bias else 2
                cells[f"leaf_{index}"] = dict(zip(_FIELDS[:count], arrays[index:], strict=False))
    return cells


def _read_cell(name: str, scope: Scope) -> list[Cell]:
    w_ih, w_hh = scope.get("weight_ih", 2), scope.get("weight_hh", 2)
    gates = count_gates(name, w_hh)
    if gates == 1:
        raise ValueError(f"{name!r} has one gate, so it is neither an LSTMCell nor a GRUCell.")
    sizes = ("input_size", "hidden_size", "use_bias")
    scope.allow_only(*_FIELDS[: 4 if gates == 3 else 3], *sizes)
    if gates == 4:
        return [make_cell(name, 4, CellParams(w_ih, w_hh, scope.optional("bias", 1)))]
    b_ih = b_hh = None
    if "bias" in scope or "bias_n" in scope:
        b_ih, candidate = scope.get("bias", 1), scope.get("bias_n", 1)
        b_hh = candidate_bias(candidate)
    return [make_cell(name, 3, CellParams(w_ih, w_hh, b_ih, b_hh), reset_after=True)]
