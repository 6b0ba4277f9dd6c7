"""Makes one product of several. On a GPU a small product costs a launch, whatever its size."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable

import jax

from jax_rnn._compiler.emitter import Target
from jax_rnn._compiler.ir import nodes as ir
from jax_rnn._compiler.ir.nodes import Node, Ref
from jax_rnn._compiler.ir.program import Program, Sweep
from jax_rnn._compiler.ir.shared import as_total, joined_matrix
from jax_rnn._compiler.passes.rewriting import Rewriter, rewritten
from jax_rnn._compiler.passes.scheduling import Stage, schedule


def join_side_by_side(program: Program, target: Target) -> Program:
    """`v @ a` and `v @ b` become parts of `v @ [a, b]`, if they are done at the same stage."""
    return program.map(_join_side_by_side) if target.joins_products else program


def join_sums(program: Program, target: Target) -> Program:
    """`u @ a + v @ b` becomes `[u, v] @ [a; b]`, if the carry reaches both."""
    return program.map(_join_sums) if target.joins_products else program


def join_outers(program: Program, target: Target) -> Program:
    """The gradients of matrices that multiply one vector, or give one sum, become one."""
    return program.map(_join_outers) if target.joins_products else program


def _siblings(nodes: Iterable[Node], key: Callable[[Node], Hashable]) -> dict[Node, list[Node]]:
    """For each node that shares its key with another, all that have that key."""
    groups = collections.defaultdict(list)
    for node in nodes:
        groups[key(node)].append(node)
    return {node: group for group in groups.values() if len(group) > 1 for node in group}


def _places(sweep: Sweep) -> Callable[[Ref], tuple[int, int]]:
    """An order for the vectors that are joined, so that passes make one join and not two."""
    numbers = {node: number for number, node in enumerate(sweep.nodes)}
    return lambda ref: (numbers[ref.node], ref.start)


def _plain_products(nodes: Iterable[Node]) -> dict[Node, ir.Product]:
    return {n: n.op for n in nodes if isinstance(n.op, ir.Product) and n.op.matrix.blocks == 1}


def _types(node: Node, product: ir.Product) -> Hashable:
    return node.dtype, node.inputs[0].dtype, product.matrix.value.dtype, product.precision


def _joined(products: list[ir.Product], *, side_by_side: bool) -> ir.Product:
    matrix = joined_matrix([product.matrix for product in products], side_by_side=side_by_side)
    return dataclasses.replace(products[0], matrix=matrix)


def _join_side_by_side(sweep: Sweep) -> Sweep:
    stages, products = schedule(sweep).stages, _plain_products(sweep.nodes)
    siblings = _siblings(products, lambda n: (n.inputs, stages[n], _types(n, products[n])))

    def join(rewriter: Rewriter, node: Node) -> None:
        if node not in siblings:
            return
        product = _joined([products[each] for each in siblings[node]], side_by_side=True)
        joined, start = (
            rewriter.graph.product(rewriter.read(node.inputs[0]), product, node.dtype),
            0,
        )
        for sibling in siblings[node]:
            rewriter.replace(sibling, [joined.part(start, sibling.width)])
            start += sibling.width

    return rewritten(sweep.nodes, join).finish(sweep)


def _join_sums(sweep: Sweep) -> Sweep:
    stages, products, uses = schedule(sweep).stages, _plain_products(sweep.nodes), sweep.uses()

    place = _places(sweep)

    def is_read_only_here(ref: Ref) -> bool:
        return ref == ref.node.whole and uses[ref.node] == 1

    sums = [node for node in sweep.nodes if node.op == ir.Map("add")]
    partial_sums = {r.node for node in sums for r in node.inputs if is_read_only_here(r)} & set(
        sums
    )
    whole_sums = set(sums) - partial_sums

    def terms_of(node: Node) -> list[Ref]:
        terms, pending = [], list(reversed(node.inputs))
        while pending:
            ref = pending.pop()
            if ref.node in partial_sums:
                pending += reversed(ref.node.inputs)
            else:
                terms.append(ref)
        return terms

    def join(rewriter: Rewriter, node: Node) -> None:
        if node not in whole_sums:
            return
        terms, graph = terms_of(node), rewriter.graph
        joinable = [r.node for r in terms if r.node in products and is_read_only_here(r)]
        joinable = [each for each in joinable if stages[each] != Stage.BEFORE]
        alike = _siblings(joinable, lambda each: _types(each, products[each]))
        if not alike:
            return
        group = sorted(next(iter(alike.values())), key=lambda each: place(each.inputs[0]))
        vector = graph.join([rewriter.read(each.inputs[0]) for each in group])
        product = _joined([products[each] for each in group], side_by_side=False)
        others = [rewriter.read(ref) for ref in terms if ref.node not in group]
        add = functools.partial(graph.map, "add")
        rewriter.replace(
            node, [functools.reduce(add, others, graph.product(vector, product, node.dtype))]
        )

    return rewritten(sweep.nodes, join).finish(sweep)


def _join_outers(sweep: Sweep) -> Sweep:
    """Each is joined with those that share whichever of its two operands more of them share."""
    outers = [
        node for node in sweep.totals if isinstance(node.op, ir.Outer) and node.op.blocks == 1
    ]
    counts = collections.Counter(pair for node in outers for pair in enumerate(node.inputs))
    sides = {node: max(enumerate(node.inputs), key=counts.__getitem__) for node in outers}
    siblings = _siblings(outers, lambda n: (sides[n], n.op, n.dtype, *(r.dtype for r in n.inputs)))
    rewriter = rewritten(sweep.nodes, lambda *_: None)
    place = _places(sweep)
    for first, group in siblings.items():
        if first is not group[0]:
            continue
        side, common = sides[first]
        ordered = sorted(group, key=lambda node: place(node.inputs[1 - side]))
        others = [node.inputs[1 - side] for node in ordered]
        operands = [rewriter.graph.join(list(map(rewriter.read, others)))]
        operands.insert(side, rewriter.read(common))
        shape = operands[0].width, operands[1].width
        total = as_total(rewriter.graph.add(first.op, operands, shape[0] * shape[1], first.dtype))
        cuts = itertools.pairwise(itertools.accumulate((ref.width for ref in others), initial=0))
        for node, cut in zip(ordered, cuts, strict=True):
            part = functools.partial(_part_of_matrix, shape, 1 - side, *cut)
            rewriter.replace_total(node, total.derive(part, (node.width,)))
    return rewriter.finish(sweep)


def _part_of_matrix(
    shape: tuple[int, int], axis: int, start: int, stop: int, flat: jax.Array
) -> jax.Array:
    return jax.lax.slice_in_dim(flat.reshape(shape), start, stop, axis=axis).ravel()
