"""Equinox's LSTM and GRU cells."""

import functools
import itertools
from pathlib import Path
from typing import Any

import numpy as np

from jax_rnn._params import CellParams, Params
from jax_rnn._spec import Spec
from jax_rnn.convert import _files
from jax_rnn.convert._arrays import Scope, by_scope, candidate_bias, scope_at
from jax_rnn.convert._choose import Found, Prefix, convert
from jax_rnn.convert._flax import TREE_READERS, parameter_leaves
from jax_rnn.convert._stack import Cell, count_gates, make_cell

_FIELDS = ("weight_ih", "weight_hh", "bias", "bias_n")


def from_equinox(source: Any, *, prefix: Prefix = None, **spec_options: Any) -> tuple[Spec, Params]:
    """Converts `eqx.nn.LSTMCell` and `eqx.nn.GRUCell`.

    Args:
        source: A cell, or a model or mapping that holds one; or a path: a file from
            `eqx.tree_serialise_leaves`, Orbax, `.npz` or `.safetensors`. The first stores no names,
            so a cell there is known by its arrays' shapes, and `"leaf_3"` starts at array 3.
        prefix: Chooses among several cells by path. A list of paths stacks them, and with
            `bidirectional=True` is read in pairs, forward then backward.
        **spec_options: Further options of the spec, such as `reverse`.

    Returns:
        `(spec, params)`, for `jax_rnn.rnn`.

    Raises:
        ValueError: If the source holds no RNN or several, or is incomplete or damaged.
    """
    needed = "an Equinox module, or a .eqx, Orbax, .npz or .safetensors file"
    if _files.is_path(source) and not Path(source).suffix and not Path(source).exists():
        source = Path(source).with_suffix(".eqx")  # Equinox adds it when saving.
    tree = _files.as_tree(source, {**TREE_READERS, "npy": _read_leaves}, needed)
    found = [
        Found(name, functools.partial(_read_cell, name, scope_at(name, arrays)))
        for name, arrays in by_scope(parameter_leaves(tree)).items()
        if "weight_ih" in arrays or "weight_hh" in arrays
    ]
    return convert(found, prefix, spec_options, sought="'weight_ih' and 'weight_hh' of a cell")


def _read_leaves(path: Path) -> dict[str, dict[str, np.ndarray]]:
    arrays = _files.read_npy_run(path)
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
