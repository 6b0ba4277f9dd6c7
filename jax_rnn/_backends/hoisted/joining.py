"""Makes one product of several. On a GPU a small product costs a launch, whatever its size."""

import collections
import functools

import jax
import jax.numpy as jnp

from jax_rnn._compiler.equations import stock_equation
from jax_rnn._compiler.graph import Node, Ref
from jax_rnn._compiler.passes import Pass
from jax_rnn._compiler.shared import Matrix, Shared


def join_products(one: Pass) -> None:
    """Nodes change in place, and keep their values."""
    _join_side_by_side(one)
    _join_sums(one)


def _is_plain_product(one: Pass, node: Node) -> bool:
    return node.op == "product" and node.detail.blocks == 1 and node not in one.loads


def _kind(product: Node) -> tuple[object, ...]:
    matrix = product.detail
    return product.dtype, product.inputs[0].node.dtype, matrix.value.dtype, matrix.precision


def _stacked(products: list[Node], axis: int) -> Matrix:
    blocks = [node.detail.upright for node in products]
    shape = list(blocks[0].shape)
    shape[axis] = sum(block.shape[axis] for block in blocks)
    value = Shared(tuple(shape), blocks[0].dtype, lambda *own: jnp.concatenate(own, axis), blocks)
    return Matrix(value, 1, shape[1], shape[2], False, products[0].detail.precision)


def _join_side_by_side(one: Pass) -> None:
    """`v @ a` and `v @ b` become parts of `v @ [a, b]`."""
    siblings = collections.defaultdict(list)
    for node in one.nodes():
        if _is_plain_product(one, node):
            siblings[node.inputs, _kind(node)].append(node)
    for products in siblings.values():
        if len(products) > 1:
            joined = one.graph.product(
                products[0].inputs[0], _stacked(products, 2), products[0].dtype
            )
            start = 0
            for node in products:
                node.op, node.inputs = "join", (Ref(joined, start, node.width),)
                start += node.width


def _join_sums(one: Pass) -> None:
    """`u @ a + v @ b` becomes `[u, v] @ [a; b]`, if the carry reaches both."""
    nodes, reached, _ = one.sort()
    uses, absorbed = one.uses(), set()

    def is_own(ref: Ref) -> bool:
        return ref == ref.node.whole and uses[ref.node] == 1 and ref.node not in one.loads

    def terms(node: Node) -> list[Ref]:
        found, pending = [], list(reversed(node.inputs))
        while pending:
            ref = pending.pop()
            if is_own(ref) and _is_sum(ref.node):
                absorbed.add(ref.node)
                pending += reversed(ref.node.inputs)
            else:
                found.append(ref)
        return found

    for root in reversed(nodes):
        if root in absorbed or root in one.loads or not _is_sum(root):
            continue
        found = terms(root)
        products = [r.node for r in found if is_own(r) and _is_plain_product(one, r.node)]
        products = [node for node in products if node in reached]
        products = [node for node in products if _kind(node) == _kind(products[0])]
        if len(products) > 1:
            vector = one.graph.join([node.inputs[0] for node in products])
            joined = one.graph.product(vector, _stacked(products, 1), root.dtype).whole
            others = [ref for ref in found if ref.node not in products]
            root.op, root.inputs = (
                "join",
                (functools.reduce(functools.partial(_add, one), others, joined),),
            )


def _is_sum(node: Node) -> bool:
    return node.op == "map" and node.detail.name in ("add", "add_any")


def _add(one: Pass, a: Ref, b: Ref) -> Ref:
    return one.graph.add("map", [a, b], a.width, a.node.dtype, stock_equation(jax.lax.add)).whole
