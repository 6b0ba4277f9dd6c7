"""The cells of Flax Linen and NNX."""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from jax_rnn._optional import require
from jax_rnn._params import CellParams, Params
from jax_rnn._spec import Spec
from jax_rnn.convert import _files
from jax_rnn.convert._activations import as_nonlinearity
from jax_rnn.convert._arrays import (
    Scope,
    by_scope,
    candidate_bias,
    concatenate,
    flatten,
    join_name,
    scope_at,
)
from jax_rnn.convert._choose import Found, Prefix, convert, natural_order, pair, refused
from jax_rnn.convert._stack import NONLINEARITY, Cell, count_gates, make_cell

_LSTM = (("ii", "if", "ig", "io"), ("hi", "hf", "hg", "ho"))
_GRU = (("ir", "iz", "in"), ("hr", "hz", "hn"))
_FUSED = (("dense_i",), ("dense_h",))
_SIMPLE = (("i",), ("h",))
# An optimizer's moments mirror the parameters' tree.
_OPTIMIZER_STATE = re.compile(r"(^|/)(opt_state|optimizer_state|param_states|\d+/(mu|nu))/")
TREE_READERS = {"msgpack": _files.read_msgpack, "orbax": _files.read_orbax}


def from_flax(source: Any, *, prefix: Prefix = None, **spec_options: Any) -> tuple[Spec, Params]:
    """Converts `LSTMCell`, `OptimizedLSTMCell`, `GRUCell` and `SimpleCell`, of Linen and NNX.

    The cells may be inside `RNN`, `Bidirectional` or any model. An optimizer's state is ignored.
    Parameters may be traced, so a model can keep its Flax tree and convert it inside `jax.jit`.

    Args:
        source: An NNX module or state; a bound Linen module, its variables or a `TrainState`; or
            a path: an Orbax checkpoint or a manager's directory (its newest step), a msgpack file
            from `flax.serialization`, `.npz` or `.safetensors`.
        prefix: Chooses among several cells by path. A list of paths stacks them, and with
            `bidirectional=True` is read in pairs, forward then backward.
        **spec_options: What parameters alone do not record: `gate_fn`, `activation_fn` and
            `reverse` if they are not Flax's defaults, and a `SimpleCell`'s `nonlinearity`.

    Returns:
        `(spec, params)`, for `jax_rnn.rnn`.

    Raises:
        ValueError: If the source holds no RNN or several, is incomplete or damaged, or cannot be
            converted exactly.
    """
    source, modules = _read_module(source)
    needed = "a Flax module or its parameters, or an Orbax, msgpack, .npz or .safetensors file"
    scopes = by_scope(parameter_leaves(_files.as_tree(source, TREE_READERS, needed)), depth=2)
    cells = {
        name: Found(name, functools.partial(_read_cell, name, scope_at(name, arrays), modules))
        for name, scope in scopes.items()
        if _layout(arrays := {k.replace("if_/", "if/"): v for k, v in scope.items()}) is not None
    }
    sought = "parameters such as 'hi/kernel', 'hr/kernel' or 'dense_h/kernel'"
    found = _with_wrappers(cells, modules)
    return convert(found, prefix, spec_options, sought=sought)


def parameter_leaves(tree: Any) -> dict[str, Any]:
    """Leaves by path, without boxes around the values and without an optimizer's copies."""
    leaves = {
        re.sub(r"/(raw_)?value$", "", name.replace(".", "/")): value
        for name, value in flatten(tree, "/").items()
    }
    return {name: value for name, value in leaves.items() if not _OPTIMIZER_STATE.search(name)}


def _is_flax(value: Any, package: str, name: str) -> bool:
    return any(
        base.__name__ == name and base.__module__.startswith(package)
        for base in type(value).__mro__
    )


def _read_module(source: Any) -> tuple[Any, dict[str, Any]]:
    """A live module's parameters, and its submodules by path. Anything else passes through."""
    if _is_flax(source, "flax.nnx", "Module"):
        nnx = require("flax.nnx", "flax")

        modules = {"/".join(map(str, path)): node for path, node in nnx.iter_graph(source)}
        return nnx.state(source, nnx.Not(nnx.RngState)), modules
    if _is_flax(source, "flax.linen", "Module"):
        if source.scope is None:
            raise TypeError(
                f"`source` is an unbound {type(source).__name__}, which holds no parameters. Pass "
                "module.bind(variables), or the variables."
            )
        return source.variables.get("params", {}), dict(_linen_modules(source, len(source.path)))
    return source, {}


def _linen_modules(module: Any, depth: int) -> Iterator[tuple[str, Any]]:
    yield "/".join(module.path[depth:]), module
    module._try_setup()  # Submodules made in `setup` become attributes only once it has run.
    for name, value in list(vars(module).items()):
        for child in value if isinstance(value, list | tuple) else [value]:
            if name != "parent" and _is_flax(child, "flax.linen", "Module") and child.scope:
                yield from _linen_modules(child, depth)


def _layout(arrays: Mapping[str, Any]) -> tuple[tuple[str, ...], tuple[str, ...]] | None:
    """The names of a cell's input and recurrent layers, if these arrays are a cell's."""
    layers = {key.partition("/")[0] for key in arrays if key.endswith("/kernel")}
    for layout in (_LSTM, _GRU):
        if len(layers & {*layout[0], *layout[1]}) >= 2:
            return layout
    if layers & {"dense_i", "dense_h"}:
        return _FUSED
    return _SIMPLE if layers == {"i", "h"} else None


def _read_cell(name: str, scope: Scope, modules: Mapping[str, Any]) -> list[Cell]:
    if "if/kernel" in scope and "hn/kernel" in scope:
        raise ValueError(f"{name!r} is an MGUCell, which has no equal here. See jax_rnn.unroll.")
    layout = _layout(scope.arrays)
    assert layout is not None
    w_ih, w_hh = (concatenate([scope.get(f"{d}/kernel", 2).T for d in side]) for side in layout)
    gates = count_gates(name, w_hh)
    biased = layout[1] if gates == 4 else layout[0]
    bias = concatenate([scope.get(f"{dense}/bias", 1) for dense in biased])
    b_hh = None
    if layout is _GRU:
        b_hh = candidate_bias(scope.get("hn/bias", 1))
        biased = (*biased, "hn")
    scope.allow_only(
        *(f"{dense}/kernel" for side in layout for dense in side),
        *(f"{dense}/bias" for dense in biased),
        *(key for key in scope.arrays if key.startswith("rngs/")),
    )
    options = _options(name, gates, modules.get(name))
    cell = make_cell(name, gates, CellParams(w_ih, w_hh, bias, b_hh), **options)
    for rnn in modules.values():
        if _is_flax(rnn, "flax", "RNN") and rnn.reverse and rnn.cell is modules.get(name):
            flips = None if rnn.keep_order else "reverse=True without keep_order"
            cell = cell.reversed(flips_time=flips)
    return [cell]


def _options(name: str, gates: int, module: Any) -> dict[str, Any]:
    live = hasattr(module, "activation_fn")
    if gates == 1:
        if getattr(module, "residual", False):
            raise ValueError(f"{name!r} has residual=True, which an ElmanSpec cannot express.")
        nonlinearity = as_nonlinearity(name, module.activation_fn) if live else NONLINEARITY
        return {"nonlinearity": nonlinearity}
    options: dict[str, Any] = {"reset_after": True} if gates == 3 else {}
    if live:
        options.update(gate_fn=module.gate_fn, activation_fn=module.activation_fn)
    return options


def _with_wrappers(cells: Mapping[str, Found], modules: Mapping[str, Any]) -> list[Found]:
    """Adds each `Bidirectional`, and links the layers of each `Sequential`."""
    layers = {name.removesuffix("/cell"): cell for name, cell in cells.items()}
    paired = {}
    for name in cells:
        if match := re.fullmatch(r"(?:(.*)/)?(?:forward|backward)_rnn/cell", name):
            paired[match[1] or ""] = _bidirectional(match[1] or "", cells, modules)
    layers.update(paired)
    for name, layer in layers.items():
        match = re.fullmatch(r"(?:(.*)/)?layers([/_])(\d+)", name)
        if match and _is_flax(modules.get(match[1] or ""), "flax", "Sequential"):
            below = join_name(match[1] or "", f"layers{match[2]}{int(match[3]) - 1}")
            layer.follows = layers.get(below)
    return sorted([*paired.values(), *cells.values()], key=lambda found: natural_order(found.name))


def _bidirectional(name: str, cells: Mapping[str, Found], modules: Mapping[str, Any]) -> Found:
    paths = [join_name(name, f"{side}_rnn/cell") for side in ("forward", "backward")]
    missing = "is missing. If the directions share a cell, name it twice in `prefix`."
    both = pair(name, *(cells.get(path) or refused(path, missing) for path in paths))
    merge_fn = getattr(modules.get(name), "merge_fn", None)
    if merge_fn is None or getattr(merge_fn, "__module__", "").startswith("flax."):
        return both
    return refused(
        name,
        f"has a merge_fn of its own, but a spec always concatenates. Pass prefix={paths} and "
        "bidirectional=True, and merge the two halves of the outputs yourself.",
    )
