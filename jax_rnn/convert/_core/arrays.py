"""Named arrays out of whatever holds them, and the few operations that conversion needs."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

MAX_DEPTH = 64
_FLOAT_TYPES = ("float16", "bfloat16", "float32", "float64")


@dataclasses.dataclass(frozen=True)
class Deferred:
    """An array that stays in its file until it is needed."""

    load: Callable[[], Any]


def flatten(
    tree: Any,
    separator: str,
    *,
    is_leaf: Callable[[Any], bool] | None = None,
    nodes: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """The leaves of nested mappings, sequences and pytrees, by their joined keys.

    `nodes`, if given, is filled with the containers in the same way.
    """
    leaves: dict[str, Any] = {}
    enclosing: list[int] = []

    def visit(path: tuple[str, ...], node: Any) -> None:
        children = None if is_leaf and is_leaf(node) else _children(node)
        if children is None:
            name = separator.join(path)
            if name in leaves:
                raise ValueError(f"`source` has two entries named {name!r}. Rename one.")
            if node is not None:
                leaves[name] = node
        elif id(node) not in enclosing:
            if len(path) == MAX_DEPTH:
                raise ValueError(f"`source` is nested more than {MAX_DEPTH} deep, at {path[0]!r}.")
            if nodes is not None:
                nodes[separator.join(path)] = node
            enclosing.append(id(node))
            for key, child in children:
                visit((*path, str(key)), child)
            enclosing.pop()

    visit((), tree)
    return leaves


def _children(node: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(node, np.lib.npyio.NpzFile):
        return [(key, Deferred(functools.partial(node.get, key))) for key in node.files]
    if isinstance(node, Mapping):
        return list(node.items())
    if isinstance(node, list | tuple) and not hasattr(node, "_fields"):
        return list(enumerate(node))
    pairs, _ = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    if node is None or (pairs and not pairs[0][0]):
        return None
    return [(jax.tree_util.keystr(path, simple=True), child) for path, child in pairs]


def by_scope(leaves: Mapping[str, Any], depth: int = 1) -> dict[str, dict[str, Any]]:
    """Groups names joined by "/" under all but their last `depth` parts."""
    scopes: dict[str, dict[str, Any]] = {}
    for name, value in leaves.items():
        parts = name.split("/")
        scopes.setdefault("/".join(parts[:-depth]), {})["/".join(parts[-depth:])] = value
    return scopes


def under(name: str, leaves: Mapping[str, Any]) -> dict[str, Any]:
    """The leaves inside `name`, by the rest of their names."""
    prefix = f"{name}/" if name else ""
    return {key[len(prefix) :]: leaf for key, leaf in leaves.items() if key.startswith(prefix)}


def with_slashes(name: str) -> str:
    """A name whose parts are joined by "/", where it had dots, or commas as in JaxMARL's files."""
    return name.replace(".", "/").replace(",", "/")


def join_name(*parts: str) -> str:
    """Joins the parts that are not empty with "/"."""
    return "/".join(filter(None, parts))


def as_weights(name: str, value: Any, ndim: int | None = None) -> Any:
    """Any framework's floating array as NumPy, in its own type. Tracers pass through."""
    if isinstance(value, Deferred):
        value = value.load()
    if not isinstance(value, jax.core.Tracer):
        try:
            value = _from_tensor(value) if hasattr(value, "detach") else np.asarray(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"The values of {name!r} cannot be read: {error}") from error
        if value.dtype == np.dtype("V2"):  # NumPy's files keep only the width of a bfloat16.
            value = value.view(jnp.bfloat16)
        value = value.astype(value.dtype.newbyteorder("=")) if not value.dtype.isnative else value
    if value.dtype.name not in _FLOAT_TYPES:
        raise ValueError(
            f"{name!r} has type {value.dtype}, but weights must be one of "
            f"{', '.join(_FLOAT_TYPES)}. Convert the model as it was before any quantization."
        )
    if ndim is not None and (value.ndim != ndim or value.size == 0):
        raise ValueError(
            f"{name!r} has shape {value.shape}, but must have {ndim} axes and not be empty."
        )
    return value


def _from_tensor(tensor: Any) -> np.ndarray:
    tensor = tensor.detach().cpu()
    if str(tensor.dtype) == "torch.bfloat16":
        return tensor.float().numpy().astype(jnp.bfloat16)
    return tensor.numpy()


@dataclasses.dataclass(frozen=True)
class Scope:
    """The arrays of one cell, with errors that give their full names."""

    prefix: str  # Ends in its separator, unless empty.
    arrays: Mapping[str, Any]

    def __contains__(self, key: str) -> bool:
        return key in self.arrays

    def get(self, key: str, ndim: int | None) -> Any:
        """The array called `key`, which must be there."""
        if key not in self.arrays:
            raise ValueError(
                f"{self.prefix + key!r} is missing; beside it are {sorted(self.arrays)}. "
                "Convert a checkpoint that has all of the RNN's weights."
            )
        return as_weights(self.prefix + key, self.arrays[key], ndim)

    def optional(self, key: str, ndim: int | None) -> Any:
        """The array called `key`, or None."""
        return self.get(key, ndim) if key in self.arrays else None

    def allow_only(self, *keys: str) -> None:
        """Refuses a cell with further weights, whose equations cannot be the usual ones."""
        if others := sorted(self.prefix + key for key in self.arrays if key not in keys):
            raise ValueError(
                f"The cell also has {others}, for which the usual equations have no place, so it "
                "cannot be converted exactly. Leave them out of `source` if the cell ignores them."
            )


def scope_at(name: str, arrays: Mapping[str, Any]) -> Scope:
    """A scope whose names are joined by "/"."""
    return Scope(f"{name}/" if name else "", arrays)


def concatenate(parts: Sequence[Any], axis: int = 0) -> Any:
    """Joins arrays in NumPy, which compiles nothing, unless one is traced."""
    if len({part.shape[:axis] + part.shape[axis + 1 :] for part in parts}) > 1:
        raise ValueError(f"The gates' shapes {[part.shape for part in parts]} do not fit together.")
    traced = any(isinstance(part, jax.core.Tracer) for part in parts)
    return (jnp if traced else np).concatenate(parts, axis)


def reorder_gates(array: Any, order: Sequence[int]) -> Any:
    """Splits the first axis in equal gates, and puts gate `order[k]` in place k."""
    size = array.shape[0] // len(order)
    return concatenate([array[gate * size : (gate + 1) * size] for gate in order])


def split_kernel(scope: Scope, key: str, gates: int, width: int | None = None) -> tuple[Any, Any]:
    """The input and recurrent matrices of a kernel that multiplies `[x, h]`."""
    kernel = scope.get(key, 2)
    rows, columns = kernel.shape
    width = width or columns // gates
    if columns % gates or rows <= width:
        raise ValueError(
            f"{scope.prefix + key!r} has shape {kernel.shape}, but must be "
            f"[inputs + units, {gates} * units]."
        )
    return kernel[:-width].T, kernel[-width:].T


def candidate_bias(bias: Any) -> Any:
    """`b_hh` of a GRU that has a recurrent bias in its candidate only."""
    return concatenate([np.zeros(2 * len(bias), bias.dtype), bias])
