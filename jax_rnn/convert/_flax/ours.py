"""The modules of `jax_rnn.linen` and `jax_rnn.nnx`, live or from their checkpoints."""

import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from jax_rnn._flax.stored import NORMS, START
from jax_rnn._params import CellParams, Params
from jax_rnn._weights.flat import from_flat, params_size
from jax_rnn.convert._core.arrays import Deferred, Scope, join_name
from jax_rnn.convert._core.choose import SourceRNN, refused
from jax_rnn.convert._core.doubts import is_from
from jax_rnn.convert._core.stack import (
    NONLINEARITY,
    SPEC_TYPES,
    Cell,
    StockSpec,
    Unrecorded,
    count_gates,
    is_stock,
    make_cell,
)

STORED = re.compile(r"(?:cells/|cell_)\d+/[^/]+|flat")
_IN_A_CELL = re.compile(r"(?:(.*)/)?(cells/|cell_)(\d+)/([^/]+)")
_SHOWN_BY_SHAPES = ("input_size", "hidden_size", "num_layers", "bias", "proj_size", "peephole")
_DIRECTIONS = Unrecorded(
    "Its two cells may be one layer both ways, or two layers. Pass bidirectional=True or False."
)
_NORMALIZED = (
    "is layer-normalized, which a spec and its parameters cannot express. The module's "
    "`to_research` gives them with the norms, for `jax_rnn.research.rnn`."
)
_LEARNS_START = (
    "has a learned carry, which a spec and its parameters cannot hold. The module's "
    "`to_research` gives them with that carry."
)


def find(
    leaves: Mapping[str, Any], modules: Mapping[str, Any], options: Mapping[str, Any]
) -> Iterator[SourceRNN]:
    """Our stacks and cells. `options` give the sizes of a flat vector."""
    stacks: dict[str, dict[int, Scope]] = {}
    for key, leaf in leaves.items():
        if match := _IN_A_CELL.fullmatch(key):
            cells = stacks.setdefault(match[1] or "", {})
            scope = cells.setdefault(int(match[3]), Scope(key[: match.start(4)], {}))
            cells[int(match[3])] = Scope(scope.prefix, {**scope.arrays, match[4]: leaf})
    readers = {
        name: functools.partial(_read_tree, name, cells)
        for name, cells in stacks.items()
        if any("w_ih" in scope or "w_hh" in scope for scope in cells.values())
    }
    for key, leaf in leaves.items():
        name, _, last = key.rpartition("/")
        if last == "flat" and (isinstance(leaf, Deferred) or getattr(leaf, "ndim", 0) == 1):
            readers[name] = functools.partial(
                _read_flat, name, Scope(key[:-4], {last: leaf}), options
            )
    for name, read in readers.items():
        module = modules.get(name)
        live = any(is_from(base, "jax_rnn") for base in type(module).__mro__)
        if any(key.startswith(join_name(name, f"{NORMS}/cell_")) for key in leaves):
            yield refused(name, _NORMALIZED)
        elif any(key.startswith(join_name(name, f"{START}/cell_")) for key in leaves):
            yield refused(name, _LEARNS_START)
        else:
            yield SourceRNN(name, functools.partial(_read_live, name, module) if live else read)


def _read_tree(name: str, scopes: Mapping[int, Scope]) -> list[Cell]:
    if gaps := set(range(len(scopes))) - set(scopes):
        raise ValueError(f"Cell {min(gaps)} of {name!r} is missing from its stack.")
    fields = {"w_ih", "w_hh", *(key for scope in scopes.values() for key in scope.arrays)}
    if fields & {"b_ih", "b_hh"}:
        fields |= {"b_ih", "b_hh"}
    cells = []
    for _, scope in sorted(scopes.items()):
        scope.allow_only(*CellParams._fields)
        params = CellParams(
            **{f: scope.get(f, 1 if f[0] == "b" else 2) for f in CellParams._fields if f in fields}
        )
        rows, width = params.w_hh.shape
        if params.w_hr is None and rows % 4 == 0 and rows > 4 * width:
            scope.get("w_hr", 2)  # Only a projection makes an LSTM's state so narrow.
        gates = count_gates(name, params.w_hh) if params.w_hr is None else 4
        cell = make_cell(name, gates, params)
        cells.append(cell.with_options(nonlinearity=NONLINEARITY) if gates == 1 else cell)
    return [cell.with_options(bidirectional=_is_bidirectional(cells)) for cell in cells]


def _is_bidirectional(cells: list[Cell]) -> bool | Unrecorded:
    """Tells it from the number of features that each cell reads."""
    widths, state = [cell.params.w_ih.shape[1] for cell in cells], cells[0].params.w_hh.shape[1]
    if widths == [state, state]:
        return _DIRECTIONS
    return len(cells) % 2 == 0 and widths == widths[:1] * 2 + [2 * state] * (len(cells) - 2)


def _read_flat(name: str, scope: Scope, options: Mapping[str, Any]) -> list[Cell]:
    vector = scope.get("flat", 1)
    sizes = {key: options[key] for key in (*_SHOWN_BY_SHAPES, "bidirectional") if key in options}
    if "input_size" in sizes and "hidden_size" in sizes:
        for spec_type in SPEC_TYPES.values():
            fields = {field.name for field in dataclasses.fields(spec_type)}
            spec = spec_type(**{key: size for key, size in sizes.items() if key in fields})
            if params_size(spec) == len(vector):
                unrecorded = {"nonlinearity": NONLINEARITY} if spec.num_gates == 1 else {}
                return _cells(name, spec, from_flat(spec, vector), unrecorded)
    raise ValueError(
        f"{join_name(name, 'flat')!r} is a flat vector of {len(vector)} numbers, which records no "
        "shapes. Pass the `input_size` and `hidden_size` that it was made for, and `num_layers`, "
        "`bidirectional`, `bias`, `proj_size` and `peephole` if they were set."
    )


def _read_live(name: str, module: Any) -> list[Cell]:
    linen = hasattr(module, "variables")
    spec, params = module.to_params(module.variables["params"]) if linen else module.to_params()
    if not is_stock(spec):
        raise ValueError(
            f"{name!r} has a {type(spec).__name__}. Its `to_params` gives that as it is."
        )
    options = {
        field.name: getattr(spec, field.name)
        for field in dataclasses.fields(spec)
        if field.name not in _SHOWN_BY_SHAPES and getattr(spec, field.name) != field.default
    }
    cells = _cells(name, spec, params, options)
    if spec.reverse and not module.keep_order:
        cells[-1] = cells[-1].reversed(flips_time="reverse=True without keep_order")
    return cells


def _cells(name: str, spec: StockSpec, params: Params, options: Mapping[str, Any]) -> list[Cell]:
    options = {"bidirectional": spec.bidirectional, **options}
    return [make_cell(name, spec.num_gates, cell, **options) for cell in params]
