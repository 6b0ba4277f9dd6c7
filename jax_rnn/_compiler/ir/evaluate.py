"""What each node means, in plain JAX. The hoisted scan runs on it, and tests hold passes to it."""

import collections
import functools
import math
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_rnn._base.sharding import explicit_axes, laid_out_as, vary_like, with_rows_placed_like
from jax_rnn._base.types import PyTree, Shape
from jax_rnn._compiler.ir import nodes as ir
from jax_rnn._compiler.ir import strides
from jax_rnn._compiler.ir.nodes import Node, Ref
from jax_rnn._compiler.ir.operations import OPERATIONS, is_integer
from jax_rnn._compiler.ir.program import needed_for
from jax_rnn._compiler.ir.shared import Shared

_FEW_PIECES = 16
_REDUCERS: dict[str, Callable[..., jax.Array]] = {"sum": jnp.sum, "max": jnp.max, "min": jnp.min}


class Values:
    """Computes nodes on demand. An array has only those of `like`'s leading axes that it needs.

    Args:
        shared: Computes a value that all rows share.
        like: An array with all the leading axes: rows, or steps and rows.
    """

    def __init__(self, shared: Callable[[Shared], jax.Array], like: jax.Array) -> None:
        self._shared, self._like, self._leading = shared, like, like.shape[:-1]
        self._known: dict[Node, list[tuple[Ref, jax.Array]]] = collections.defaultdict(list)

    def give(self, refs: Iterable[Ref], arrays: Iterable[jax.Array]) -> None:
        """Notes the values of some columns. No other columns of those nodes may be read."""
        for ref, array in zip(refs, arrays, strict=True):
            self._known[ref.node].append((ref, array))

    def full(self, ref: Ref) -> jax.Array:
        """The columns, with all the leading axes."""
        return self._spread(self._read(ref), self._leading, ref.width)

    def total(self, node: Node) -> jax.Array:
        """A node that adds up over all steps and rows."""
        inputs = list(map(self.full, node.inputs))
        if isinstance(node.op, ir.SumByIndex | ir.OpaqueSum):
            total = functools.partial(_total_of_rows, node.op, node.width)
            return laid_out_as(total, inputs[0], ())(*inputs)
        if isinstance(node.op, ir.OuterOfParts):
            left, right = (array.reshape(*self._leading, node.op.parts, -1) for array in inputs)
            return _dot(
                left, right, (((0, 1, 2),) * 2, ((), ())), node.op.precision, node.dtype
            ).ravel()
        if not isinstance(outer := node.op, ir.Outer):
            return inputs[0].sum((0, 1))

        def add_up(a: jax.Array, b: jax.Array) -> jax.Array:
            axes = ((0, 1), (0, 1)), ((2,), (2,))
            return _dot(a, b, axes, outer.precision, node.dtype).ravel()

        left, right = (array.reshape(*self._leading, outer.blocks, -1) for array in inputs)
        return laid_out_as(add_up, left, ())(left, right)

    def _read(self, ref: Ref) -> jax.Array:
        for node in needed_for([ref], self._known.__contains__):
            if node not in self._known:
                self.give([node.whole], [self._compute(node)])
        for known, array in self._known[ref.node]:
            if known.start <= ref.start and ref.stop <= known.stop:
                return _columns(array, ref.start - known.start, ref.stop - known.start)
        raise LookupError(f"columns {ref.start}:{ref.stop} of a node were not given")

    def _spread(self, array: jax.Array, leading: Shape, width: int) -> jax.Array:
        spread = jnp.broadcast_to(array, (*leading, width))
        is_new = array.ndim < spread.ndim and leading == self._leading
        return with_rows_placed_like(spread, self._like) if is_new else spread

    def _compute(self, node: Node) -> jax.Array:
        if isinstance(node.op, ir.Join) and (view := _as_a_view(node)):
            return _permuted(self._compute(view[0]), view[1])
        arrays = list(map(self._read, node.inputs))
        leading = max((array.shape[:-1] for array in arrays), key=len, default=())
        pairs = zip(arrays, node.inputs, strict=True)
        if isinstance(node.op, ir.Take | ir.Put) and arrays[0].ndim == 1 < len(leading) + 1:
            # Indices that all rows share stay one vector.
            others = [self._spread(array, leading, ref.width) for array, ref in list(pairs)[1:]]
            return _for_each_row(functools.partial(_indexed, node.op, arrays[0]), others)
        arrays = [self._spread(array, leading, ref.width) for array, ref in pairs]
        match node.op:
            case ir.Number(value=value):
                number = node.dtype.type(int(value)) if is_integer(node.dtype) else value
                return jnp.full(1, number, node.dtype)
            case ir.Map("bitcast"):
                return lax.bitcast_convert_type(arrays[0], node.dtype)
            case ir.Vector(value):
                return self._shared(value)
            case ir.Map(name, integers):
                return OPERATIONS[name].function(*arrays, *integers).astype(node.dtype)
            case ir.Join():
                return jnp.concatenate(arrays, -1)
            case ir.Permute(columns=columns):
                return _permuted(arrays[0], columns)
            case ir.Reduce(kind):
                parts = arrays[0].reshape(*leading, node.width, -1)
                return _REDUCERS[kind](parts, axis=-1).astype(node.dtype)
            case ir.Fold(kind):
                parts = arrays[0].reshape(*leading, -1, node.width)
                return _REDUCERS[kind](parts, axis=-2).astype(node.dtype)
            case ir.ArgReduce(kind):
                parts = arrays[0].reshape(*leading, node.width, -1)
                find = lax.argmax if kind == "max" else lax.argmin
                return find(parts, parts.ndim - 1, node.dtype)
            case ir.Largest(length):
                parts = arrays[0].reshape(*leading, -1, length)
                return lax.top_k(parts, node.width // parts.shape[-2])[1].reshape(*leading, -1)
            case ir.RunningSum(length, reverse):
                parts = arrays[0].reshape(*leading, -1, length)
                return lax.cumsum(parts, parts.ndim - 1, reverse).reshape(*leading, -1)
            case ir.Take() | ir.Put():
                return _for_each_row(functools.partial(_indexed, node.op), arrays)
            case ir.Lookup(size, table):
                look_up = functools.partial(_indexed, ir.Take(size))
                return _for_each_row(lambda indices: look_up(indices, self._shared(table)), arrays)
            case ir.ProductOfParts(matrix, precision):
                parts = arrays[0].reshape(*leading, -1, matrix.depth)
                sums = _product(parts, self._shared(matrix.upright), precision, node.dtype)
                return sums.reshape(*leading, -1)
            case ir.PackedProduct(place, matrices, vectors):
                return place.times(arrays[0], self._shared(matrices), self._shared(vectors))
            case ir.Opaque(_, function, shared):
                return _for_each_row(
                    functools.partial(function, *map(self._shared, shared)), arrays
                )
            case ir.Product(matrix, precision):
                return _product(arrays[0], self._shared(matrix.upright), precision, node.dtype)
        raise LookupError(f"{node.op} has no value at a step, and was not given one")


def _as_a_view(join: Node) -> tuple[Node, np.ndarray] | None:
    """If many pieces only transpose or repeat a few nodes: the join of those, and the columns.

    XLA takes long to compile a concatenation of hundreds.
    """
    sources = dict.fromkeys(ref.node for ref in join.inputs)
    if len(join.inputs) <= max(_FEW_PIECES, len(sources)):
        return None
    firsts = dict(zip(sources, np.cumsum([0, *(node.width for node in sources)]), strict=False))
    pieces = [firsts[r.node] + r.start + np.arange(r.width) * (not r.repeated) for r in join.inputs]
    columns, width = np.concatenate(pieces), sum(node.width for node in sources)
    if len(np.unique(columns)) < width or strides.axes_of(columns) is None:
        return None
    return Node(ir.Join(), tuple(node.whole for node in sources), width, join.dtype), columns


def _columns(array: jax.Array, start: int, stop: int) -> jax.Array:
    if stop - start == array.shape[-1]:
        return array
    return lax.slice_in_dim(array, start, stop, axis=array.ndim - 1)


def _for_each_row(function: Callable[..., jax.Array], arrays: list[jax.Array]) -> jax.Array:
    for _ in arrays[0].shape[:-1]:
        function = jax.vmap(function)
    return laid_out_as(function, arrays[0], explicit_axes(arrays[0])[:-1])(*arrays)


def _indexed(op: ir.Take | ir.Put, indices: jax.Array, *vectors: jax.Array) -> jax.Array:
    """For one row. In `lax`, an index below zero does not count from the end."""
    indices, vectors = vary_like((indices, vectors), indices, vectors)
    entries = [vector.reshape(-1, op.size) for vector in vectors]
    if isinstance(op, ir.Take):
        taken = lax.GatherDimensionNumbers((1,), (0,), (0,))
        return lax.gather(entries[0], indices[:, None], taken, (1, op.size), mode="clip").ravel()
    put, written = lax.scatter_add if op.adds else lax.scatter, entries[0]
    numbers = lax.ScatterDimensionNumbers((1,), (0,), (0,))
    return put(entries[1], indices[:, None], written, numbers, mode="drop").ravel()


def _total_of_rows(op: ir.SumByIndex | ir.OpaqueSum, width: int, *arrays: jax.Array) -> jax.Array:
    if isinstance(op, ir.OpaqueSum):
        pairs = zip(arrays, op.shapes, strict=True)
        return op.function(*(array.reshape(-1, *shape) for array, shape in pairs))
    indices, entries = (array.ravel() for array in arrays)
    return _indexed(ir.Put(op.size, adds=True), indices, entries, jnp.zeros(width, entries.dtype))


def _permuted(array: jax.Array, columns: np.ndarray) -> jax.Array:
    """XLA fuses a transpose or a broadcast, where a gather would need its table."""
    axes = strides.axes_of(columns)
    if axes is None:
        return jnp.take(array, columns, axis=-1, mode="clip")
    leading, rank = array.shape[:-1], array.ndim - 1
    stored = sorted(
        (n for n, axis in enumerate(axes) if axis.stride), key=lambda n: -axes[n].stride
    )
    sizes = [axes[n].size for n in stored]
    block = _columns(array, columns[0], columns[0] + math.prod(sizes)).reshape(*leading, *sizes)
    block = block.transpose(*range(rank), *(rank + np.argsort(stored)))
    block = jnp.expand_dims(block, [rank + n for n, axis in enumerate(axes) if not axis.stride])
    return jnp.broadcast_to(block, (*leading, *(axis.size for axis in axes))).reshape(*leading, -1)


def _product(
    vectors: jax.Array, blocks: jax.Array, precision: PyTree, dtype: np.dtype
) -> jax.Array:
    leading, last = vectors.shape[:-1], vectors.ndim - 1
    if len(blocks) == 1:
        return _dot(vectors, blocks.squeeze(0), (((last,), (0,)), ((), ())), precision, dtype)
    parts = vectors.reshape(*leading, len(blocks), -1)
    sums = _dot(parts, blocks, (((last + 1,), (1,)), ((last,), (0,))), precision, dtype)
    return jnp.moveaxis(sums, 0, -2).reshape(*leading, -1)


def _dot(
    a: jax.Array, b: jax.Array, axes: Sequence[PyTree], precision: PyTree, dtype: np.dtype
) -> jax.Array:
    return lax.dot_general(a, b, axes, precision, dtype)  # type: ignore[arg-type]
