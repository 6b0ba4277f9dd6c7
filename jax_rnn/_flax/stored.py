"""The trees that the modules store: nested dictionaries of arrays, with strings for keys."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jax_rnn._base.rows import at_least_float32
from jax_rnn._base.types import PyTree, Shape
from jax_rnn._cells import cell_of
from jax_rnn._cells.layer_norm import LayerNormParams, check_layer_norm, init_layer_norm
from jax_rnn._cells.shapes import cell_carry_types
from jax_rnn._checks.arrays import is_float
from jax_rnn._checks.named import named_like
from jax_rnn._checks.trees import as_reset_carry
from jax_rnn._params import Carry, CellParams, StackParams
from jax_rnn._spec import Spec
from jax_rnn._weights.flat import to_flat
from jax_rnn._weights.trees import check_cell_count, param_types, zero_carry

Stored: TypeAlias = Mapping[str, PyTree]
Path: TypeAlias = tuple[str, ...]

NORMS, START = "norms", "initial_carry"


class Weights(NamedTuple):
    """All that a module learns, as the functions take it."""

    params: StackParams | jax.Array
    norms: tuple[LayerNormParams, ...] | None = None
    start: Carry | None = None  # The learned carry, without batch axes.


class Layout(NamedTuple):
    """Which entries a module stores."""

    flat: bool
    numbered: bool  # Whether cells are under `cells/<n>`, and not under `cell_<n>`.
    layer_norm: bool = False
    learns_start: bool = False

    def param_names(self, spec: Spec) -> list[str]:
        """The top-level entries that hold the cells' parameters."""
        if self.flat or self.numbered:
            return ["flat" if self.flat else "cells"]
        return list(dict.fromkeys(path[0] for path in paths_of(param_types(spec))))

    def extra_names(self) -> list[str]:
        """The other top-level entries."""
        return [NORMS] * self.layer_norm + [START] * self.learns_start

    def write_params(self, spec: Spec, params: StackParams) -> Stored:
        """The entries of `param_names`."""
        if self.flat:
            return {"flat": to_flat(spec, params)}
        if self.numbered:
            return {"cells": {str(n): _present(cell) for n, cell in enumerate(params)}}
        return nest(params)

    def write_extras(
        self, spec: Spec, dtype: np.dtype, norms: object = None, start: object = None
    ) -> Stored:
        """The entries of `extra_names`, from the given values or else the usual first ones."""
        stored = {}
        if self.layer_norm:
            norms = init_layer_norm(spec) if norms is None else check_layer_norm(spec, norms)
            stored[NORMS] = nest(jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), norms))
        if self.learns_start:
            first = zero_carry(spec, (), dtype)
            if start is not None:
                given = tuple(check_cell_count("reset_carry", start, spec, "zero_carry"))
                named = map(functools.partial(named_like, "reset_carry"), given, first)
                first = as_reset_carry(tuple(named), first)
            stored[START] = nest(_learnable(first))
        return stored

    def read(self, spec: Spec, stored: Stored) -> Weights:
        """Inverts both."""
        if self.flat:
            params = stored["flat"]
        elif self.numbered:
            params = read_numbered(stored["cells"])
        else:
            cells = {name: stored[name] for name in stored if name.startswith("cell_")}
            params = unnest(cells, param_types(spec))
        norms = None
        if self.layer_norm:
            norms = unnest(stored[NORMS], jax.eval_shape(lambda: init_layer_norm(spec)), NORMS)
        return Weights(
            params, norms, read_start(spec, stored[START]) if self.learns_start else None
        )


def read_numbered(cells: Stored) -> tuple[CellParams, ...]:
    """The parameters under `cells`."""
    if numbers := [index for index in cells if not isinstance(index, str)]:
        raise ValueError(
            f"`cells` has the integer keys {numbers}, but this module numbers its cells with "
            "strings, so a checkpoint was put beside its weights and not in their place. Restore "
            "it without `nnx.restore_int_paths`, into a new module. `Stack` takes every route."
        )
    return tuple(
        CellParams._make(map(cells[index].get, CellParams._fields))
        for index in sorted(cells, key=int)
    )


def read_start(spec: Spec, stored: Stored) -> Carry:
    """The learned carry. Counters and other leaves that cannot be learned are `zero_carry`'s."""
    learned = unnest(
        stored, _learnable((cell_carry_types(cell_of(spec), ()),) * spec.num_cells), START
    )
    return completed(learned, zero_carry(spec))


def start_for(start: Carry, batch_shape: Shape) -> Carry:
    """The learned carry, once for each row."""
    rows = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (*batch_shape, *leaf.shape)), start)
    return widened(rows)


def widened(carry: Carry) -> Carry:
    """The carry in at least float32. A half type would round away a slow cell's every step."""
    return jax.tree.map(lambda a: a.astype(at_least_float32(a.dtype)) if is_float(a) else a, carry)


def paths_of(cells: Sequence[PyTree]) -> list[Path]:
    """Where each leaf of one entry a cell is stored."""
    paths = [
        (f"cell_{path[0].idx}", *map(_key_name, path[1:]))
        for path, _ in jax.tree.leaves_with_path(tuple(cells))
    ]
    if twice := [path for path in set(paths) if paths.count(path) > 1]:
        raise ValueError(f"Two arrays would be stored as {'/'.join(twice[0])!r}. Rename one.")
    return paths


def nest(cells: Sequence[PyTree]) -> Stored:
    """One entry a cell as `cell_<n>/<path in the entry>`."""
    tree: dict[str, PyTree] = {}
    for (*folders, name), leaf in zip(paths_of(cells), jax.tree.leaves(cells), strict=True):
        place = tree
        for folder in folders:
            place = place.setdefault(folder, {})
        place[name] = leaf
    return tree


def unnest(stored: Stored, like: Sequence[PyTree], name: str = "the parameters") -> PyTree:
    """Inverts `nest`, given any tree with the structure of what was stored."""
    found, paths = _by_path(stored), paths_of(like)
    if set(found) != set(paths):
        missing, extra = (
            sorted(map("/".join, set(a) - set(b))) for a, b in ((paths, found), (found, paths))
        )
        raise ValueError(
            f"What is stored as {name} does not fit the spec: {missing} are missing, and {extra} "
            "are left over. Use the spec that it was made for."
        )
    return jax.tree.unflatten(jax.tree.structure(tuple(like)), map(found.get, paths))


def _by_path(tree: PyTree, path: Path = ()) -> dict[Path, jax.Array]:
    if not isinstance(tree, Mapping):
        return {path: tree}
    return {p: a for key in tree for p, a in _by_path(tree[key], (*path, str(key))).items()}


def _key_name(key: object) -> str:
    """Flax's pure dictionaries turn a key such as "0" into an integer, which msgpack refuses."""
    name = jax.tree_util.keystr((key,), simple=True)
    return f"item_{name}" if name.lstrip("+-").isdigit() else name


def _present(cell: CellParams) -> dict[str, jax.Array]:
    return {name: array for name, array in cell._asdict().items() if array is not None}


def _learnable(carry: Carry) -> Carry:
    return jax.tree.map(lambda a: a if jnp.issubdtype(a.dtype, jnp.inexact) else None, carry)


def completed(partial: PyTree, whole: PyTree) -> PyTree:
    """`partial`, with what `whole` has wherever it has None."""

    def choose(given: PyTree, default: PyTree) -> PyTree:
        return default if given is None else given

    return jax.tree.map(choose, partial, whole, is_leaf=lambda leaf: leaf is None)
