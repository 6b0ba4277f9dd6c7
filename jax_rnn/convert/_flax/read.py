"""The RNNs in a Flax model or checkpoint, and how its wrappers connect them."""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from jax_rnn._base.types import PyTree
from jax_rnn._params import Params
from jax_rnn.convert._core.arrays import by_scope, flatten, join_name, scope_at, under, with_slashes
from jax_rnn.convert._core.choose import (
    Contents,
    SourceRNN,
    convert,
    doubted,
    natural_order,
    pair,
    refused,
)
from jax_rnn.convert._core.doubts import stored_states, unused_arrays
from jax_rnn.convert._core.files import TREE_READERS, as_tree
from jax_rnn.convert._core.stack import Cell, StockSpec
from jax_rnn.convert._core.types import FilePath, Prefix, SpecOption
from jax_rnn.convert._flax import ours
from jax_rnn.convert._flax.cells import layout_of, read_cell, rescaled_weights
from jax_rnn.convert._flax.modules import as_run, is_a, is_module, module_doubts, open_modules

# An optimizer's moments mirror the parameters' tree.
_OPTIMIZER_STATE = re.compile(r"(^|/)(opt_state|optimizer_state|param_states|\d+/(mu|nu))/")
_DENSE = re.compile(r"[^/]+/(kernel|bias)")


def from_flax(
    source: PyTree | FilePath,
    *,
    prefix: Prefix = None,
    strict: bool = True,
    **spec_options: SpecOption,
) -> tuple[StockSpec, Params]:
    """Converts `LSTMCell`, `OptimizedLSTMCell`, `GRUCell` and `SimpleCell`, of Linen and NNX.

    It also reads the modules of `jax_rnn.linen` and `jax_rnn.nnx`, and their checkpoints. The cells
    may be inside `RNN`, `Bidirectional` or any model. An optimizer's state is ignored.
    Parameters may be traced, so a model can keep its Flax tree and convert it inside `jax.jit`.

    Args:
        source: An NNX module or state; a bound Linen module, its variables or a `TrainState`; or
            a path: an Orbax checkpoint or a manager's directory (its newest step), a msgpack file
            from `flax.serialization`, `.npz` or `.safetensors`.
        prefix: Chooses among several cells by path. A list of paths stacks them, and with
            `bidirectional=True` is read in pairs, forward then backward.
        strict: Whether to refuse a cell with further arrays, a wrapper that normalizes its weights,
            or a start that is not zeros. If False, that is a warning.
        **spec_options: What parameters alone do not record: `gate_fn`, `activation_fn` and
            `reverse` if they are not Flax's defaults, and a `SimpleCell`'s `nonlinearity`. Our own
            checkpoints record no option that leaves the shapes alone, and a flat one no sizes.

    Returns:
        `(spec, params)`, for `jax_rnn.rnn`.

    Raises:
        ValueError: If the source holds no RNN or several, is incomplete or damaged, or cannot be
            converted exactly.

    Warns:
        UserWarning: If a cell or its wrapper has code of its own, gives its outputs last step
            first, or is hidden in a compact method of a bound module.

    Examples:
        >>> import flax.linen as nn, jax, jax.numpy as jnp, jax_rnn
        >>> from jax_rnn import convert
        >>> layer, x = nn.RNN(nn.GRUCell(4)), jnp.ones((2, 5, 3))
        >>> variables = layer.init(jax.random.key(0), x)
        >>> spec, params = convert.from_flax(variables)
        >>> carry, y = jax_rnn.rnn(spec, params, x)
        >>> bool(jnp.allclose(y, layer.apply(variables, x), atol=1e-3))
        True
    """
    return convert(contents(source, spec_options), prefix, strict, spec_options)


def contents(source: Any, spec_options: Mapping[str, SpecOption]) -> Contents:
    """The RNNs in whatever `from_flax` takes."""
    needed = "a Flax module or its parameters, or an Orbax, msgpack, .npz or .safetensors file"
    tree = source if is_module(source) else as_tree(source, TREE_READERS, needed)
    leaves, modules = open_modules(tree)
    leaves = parameter_leaves(leaves)
    bare = [*_find_cells(leaves, modules), *ours.find(leaves, modules, spec_options)]
    rescaled = dict(rescaled_weights(leaves))
    cells = {}
    for cell in bare:
        in_place = SourceRNN(cell.name, functools.partial(_read_in_place, cell, rescaled, modules))
        cells[cell.name] = doubted(in_place, functools.partial(_doubts, cell.name, leaves, modules))
    sought = "parameters such as 'hi/kernel', 'hr/kernel', 'dense_h/kernel' or 'cells/0/w_hh'"
    return Contents(_with_wrappers(cells, modules), sought)


def parameter_leaves(tree: Any) -> dict[str, Any]:
    """Leaves by path, without boxes around the values and without an optimizer's copies."""
    leaves = {
        re.sub(r"/(raw_)?value$", "", with_slashes(name)): value
        for name, value in flatten(tree, "/").items()
    }
    return {name: value for name, value in leaves.items() if not _OPTIMIZER_STATE.search(name)}


def _find_cells(leaves: Mapping[str, Any], modules: Mapping[str, Any]) -> Iterator[SourceRNN]:
    for name, scope in by_scope(leaves, depth=2).items():
        arrays = {key.replace("if_/", "if/"): value for key, value in scope.items()}
        if layout_of(arrays) is not None:
            read = functools.partial(read_cell, name, scope_at(name, arrays), modules.get(name))
            yield SourceRNN(name, read)


def _read_in_place(
    cell: SourceRNN, rescaled: Mapping[str, str], modules: Mapping[str, Any]
) -> list[Cell]:
    """The cell as the modules around it run it."""
    for key, variable in under(cell.name, rescaled).items():
        if _DENSE.fullmatch(key):
            raise ValueError(
                f"{cell.name!r} is inside a WeightNorm or SpectralNorm, as {variable!r} shows, so "
                "its stored weights are not those that it runs with. Replace them with the "
                "rescaled ones, and leave that wrapper's variables out."
            )
    return as_run(cell.name, cell.cells, modules)


def _doubts(name: str, leaves: Mapping[str, Any], modules: Mapping[str, Any]) -> Iterator[str]:
    inside = under(name, leaves)
    used = ours.STORED if any(map(ours.STORED.fullmatch, inside)) else _DENSE
    others = {k: v for k, v in inside.items() if not (used.fullmatch(k) or k.startswith("rngs/"))}
    yield from unused_arrays(name, others)
    for place in dict.fromkeys([name, name.removesuffix("/cell")]):
        yield from stored_states(place, leaves, "/")
    yield from module_doubts(name, modules)


def _with_wrappers(cells: Mapping[str, SourceRNN], modules: Mapping[str, Any]) -> list[SourceRNN]:
    """Adds each `Bidirectional`, and links the layers of each `Sequential`."""
    layers = {name.removesuffix("/cell"): cell for name, cell in cells.items()}
    paired = {}
    for name in cells:
        if match := re.fullmatch(r"(?:(.*)/)?(?:forward|backward)_rnn/cell", name):
            paired[match[1] or ""] = _bidirectional(match[1] or "", cells, modules)
    layers.update(paired)
    for name, layer in layers.items():
        match = re.fullmatch(r"(?:(.*)/)?layers([/_])(\d+)", name)
        if match and is_a(modules.get(match[1] or ""), "Sequential"):
            below = join_name(match[1] or "", f"layers{match[2]}{int(match[3]) - 1}")
            time_axes = {getattr(modules.get(path), "time_major", False) for path in (below, name)}
            layer.follows = layers.get(below) if len(time_axes) == 1 else None
    return sorted([*paired.values(), *cells.values()], key=lambda rnn: natural_order(rnn.name))


def _bidirectional(
    name: str, cells: Mapping[str, SourceRNN], modules: Mapping[str, Any]
) -> SourceRNN:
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
