"""Runs a pass as a `lax.scan`, between work on all steps at once."""

import collections
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_rnn._backends.hoisted.joining import join_products
from jax_rnn._base.sharding import laid_out_as, vary_like, with_rows_placed_like
from jax_rnn._base.types import PyTree
from jax_rnn._compiler import understood
from jax_rnn._compiler.graph import Node, Ref, ordered
from jax_rnn._compiler.kernel import CompiledKernel, Ran, Settings
from jax_rnn._compiler.passes import Pass
from jax_rnn._compiler.shared import Shared, evaluator
from jax_rnn._compiler.split import Abilities
from jax_rnn._transforms import groups

_BY_STEP = ("inputs", "d_outputs")
_NOT_FUSED = ("product", "reduce", "fold")
_REDUCERS: dict[str, Callable[..., jax.Array]] = {"sum": jnp.sum, "max": jnp.max, "min": jnp.min}


class _Schedule(NamedTuple):
    """What crosses the loop's edge. Each array that the loop writes costs it a launch."""

    hoisted: list[Node]  # Done for all steps before it. Elementwise work fuses, and stays inside.
    written: list[list[Node]]  # In one array for each type.
    saved: list[list[Node]]  # The residuals: arrays of `written`, and what never enters the loop.


def _schedule(one: Pass) -> _Schedule:
    nodes, reached, needed = one.sort()
    inside = reached & needed | set(one.carry)
    results = [*(ref.node for ref in one.outputs), *one.totals, *one.saves]
    after = ordered(results, lambda node: node in inside or node in one.loads)
    by_type = collections.defaultdict(list)
    for node in after:
        if node in inside:
            by_type[node.dtype].append(node)

    def is_hoisted(node: Node) -> bool:
        return node not in reached and node.op in _NOT_FUSED and node not in one.loads

    stops = set(filter(is_hoisted, nodes)) | set(one.loads)
    in_loop = ordered((ref.node for ref in one.new_carry), stops.__contains__)
    written = list(by_type.values())
    saved = [own for own in written if set(own) & set(one.saves)]
    saved += [[node] for node in one.saves if node not in inside]
    return _Schedule(list(filter(is_hoisted, in_loop)), written, saved)


class HoistedScan(CompiledKernel):
    name = "hoisted"
    platform = None
    skips_steps = False

    @classmethod
    def abilities(cls) -> Abilities:
        def accepts(dtype: np.dtype) -> bool:
            return jnp.issubdtype(dtype, jnp.floating) or dtype == np.bool_

        return Abilities(understood.ELEMENTWISE, accepts)

    def prepare(self, one: Pass, other: Pass | None = None) -> None:
        for own in filter(None, (one, other)):
            join_products(own)

    def describe(self, product_dtype: str | None) -> str:
        _, reached, needed = self.inference.sort()
        count = sum(node.op == "product" for node in reached & needed)
        return f"a scan with {count} product{'s' * (count != 1)} left in the loop"

    def bytes_held(self) -> int:
        nodes, reached, needed = self.inference.sort()
        outside = [n for n in nodes if n.op == "product" and n not in reached & needed]
        return sum(node.width * node.dtype.itemsize for node in outside)

    def residual_types(self, call: Settings, steps: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        return tuple(
            jax.ShapeDtypeStruct((steps, sum(node.width for node in own)), own[0].dtype)
            for own in _schedule(self.training.forward).saved
        )

    def run(self, call: Settings, one: Pass, arrays: dict[str, PyTree], mask: PyTree) -> Ran:
        is_backward = "d_carry" in arrays
        saved = _schedule(self.training.forward).saved if is_backward else []
        arrays = arrays | {
            "weights": groups.repeat(arrays["weights"], groups.count(arrays["carry"]))
        }
        run = functools.partial(_run, one, saved, call.reverse != is_backward)
        # With time first throughout, XLA cancels the transposes of the residuals.
        timed = {kind: _swap(arrays[kind]) for kind in (*_BY_STEP, "saved") if kind in arrays}
        carry, outputs, residuals, totals = groups.for_each(run, arrays | timed)
        by_node = dict(zip(one.totals, totals, strict=True))
        return Ran(carry, _swap(outputs), tuple(_swap(residuals)), by_node)


def _swap(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    return jax.tree.map(lambda array: array.swapaxes(1, 2), list(arrays))


def _unpacked(layout: Iterable[list[Node]], arrays: Iterable[jax.Array]) -> dict[Node, jax.Array]:
    values: dict[Node, jax.Array] = {}
    for nodes, array in zip(layout, arrays, strict=True):
        values.update(
            zip(nodes, lax.split(array, [n.width for n in nodes], array.ndim - 1), strict=True)
        )
    return values


def _run(one: Pass, saved: list[list[Node]], reverse: bool, arrays: dict[str, PyTree]) -> PyTree:
    schedule, nodes = _schedule(one), one.nodes()
    lead = arrays["inputs"][0]
    evaluate = evaluator(arrays["weights"].__getitem__)
    for node in nodes:  # The loop must find these done.
        if node.op in ("shared", "product") and node not in one.loads:
            evaluate(node.detail if node.op == "shared" else node.detail.upright)
    given = {
        n: arrays[n.detail.kind][n.detail.number]
        for n in nodes
        if n.op == "input" and n not in one.loads
    }
    given = {node: array for node, array in given.items() if node not in one.carry}
    residuals = arrays.get("saved", [])
    outside = _Values(evaluate, lead, given | _unpacked(saved, residuals))
    streams = [node for node in given if node.detail.kind in _BY_STEP] + schedule.hoisted

    like = arrays["carry"][0]

    def step(carry: list[jax.Array], xs: PyTree) -> PyTree:
        known = given | _unpacked(saved, xs[1]) | dict(zip(streams, xs[0], strict=True))
        inside = _Values(evaluate, like, known | dict(zip(one.carry, carry, strict=True)))
        written = [
            jnp.concatenate([inside.full(n.whole) for n in own], -1) for own in schedule.written
        ]
        return vary_like(list(map(inside.full, one.new_carry)), carry), written

    initial = [arrays[node.detail.kind][node.detail.number] for node in one.carry]
    xs = [outside.full(node.whole) for node in streams], residuals
    carry, written = lax.scan(step, initial, xs, length=len(lead), reverse=reverse)
    outside.known |= _unpacked(schedule.written, written)
    kept = [
        written[schedule.written.index(own)]
        if own in schedule.written
        else outside.full(own[0].whole)
        for own in schedule.saved
    ]
    results = (
        carry,
        list(map(outside.full, one.outputs)),
        kept,
        list(map(outside.total, one.totals)),
    )
    return vary_like(results, arrays)


class _Values:
    """Computes nodes on demand. An array has only those of `like`'s leading axes that it needs."""

    def __init__(
        self,
        evaluate: Callable[[Shared], jax.Array],
        like: jax.Array,
        known: Mapping[Node, jax.Array],
    ) -> None:
        self._evaluate, self._like, self.known = evaluate, like, dict(known)
        self._leading = like.shape[:-1]

    def _read(self, ref: Ref) -> jax.Array:
        for node in ordered([ref.node], self.known.__contains__):
            if node not in self.known:
                self.known[node] = self._compute(node)
        array, width = self.known[ref.node], 1 if ref.repeated else ref.width
        if width == ref.node.width:
            return array
        return lax.slice_in_dim(array, ref.start, ref.start + width, axis=array.ndim - 1)

    def full(self, ref: Ref) -> jax.Array:
        """With all the leading axes."""
        return self._spread(self._read(ref), self._leading, ref.width)

    def _spread(self, array: jax.Array, leading: tuple[int, ...], width: int) -> jax.Array:
        spread = jnp.broadcast_to(array, (*leading, width))
        is_new = array.ndim < spread.ndim and leading == self._leading
        return with_rows_placed_like(spread, self._like) if is_new else spread

    def _compute(self, node: Node) -> jax.Array:
        if node.op == "literal":
            return jnp.full(1, node.detail, node.dtype)
        if node.op == "shared":
            return self._evaluate(node.detail)
        arrays = list(map(self._read, node.inputs))
        leading = max((array.shape[:-1] for array in arrays), key=len)
        pairs = zip(arrays, node.inputs, strict=True)
        arrays = [self._spread(array, leading, ref.width) for array, ref in pairs]
        if node.op == "map":
            return node.detail.run_anywhere(*arrays)[0]
        if node.op == "join":
            return jnp.concatenate(arrays, -1)
        if node.op == "permute":
            return jnp.take(arrays[0], node.detail, axis=-1, mode="clip")
        if node.op == "reduce":
            return _REDUCERS[node.detail](arrays[0].reshape(*leading, node.width, -1), axis=-1)
        if node.op == "fold":
            return _REDUCERS[node.detail](arrays[0].reshape(*leading, -1, node.width), axis=-2)
        matrix, weights = node.detail, self._evaluate(node.detail.upright)
        if matrix.blocks == 1:
            return _dot(
                node, matrix.precision, arrays[0], weights[0], ((len(leading),), (0,)), ((), ())
            )
        parts, last = arrays[0].reshape(*leading, matrix.blocks, -1), len(leading) + 1
        sums = _dot(node, matrix.precision, parts, weights, ((last,), (1,)), ((last - 1,), (0,)))
        return jnp.moveaxis(sums, 0, -2).reshape(*leading, node.width)

    def total(self, node: Node) -> jax.Array:
        """A node that adds up over all steps and rows."""
        if node.op == "sum":
            return self.full(node.inputs[0]).sum((0, 1))
        blocks, precision = node.detail
        a, b = (self.full(ref).reshape(*self._leading, blocks, -1) for ref in node.inputs)

        def outer(a: jax.Array, b: jax.Array) -> jax.Array:
            return _dot(node, precision, a, b, ((0, 1), (0, 1)), ((2,), (2,))).ravel()

        return laid_out_as(outer, a, ())(a, b)


def _dot(node: Node, precision: PyTree, a: jax.Array, b: jax.Array, *axes: PyTree) -> jax.Array:
    return lax.dot_general(a, b, axes, precision, node.dtype)  # type: ignore[arg-type]
