"""The forward and backward passes of a loop, as graphs. The backward pass is another cell."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from jax_rnn._base.tracing import has_tracers
from jax_rnn._base.types import PyTree, Shape
from jax_rnn._compiler import equations, rules
from jax_rnn._compiler.emitter import Unsupported
from jax_rnn._compiler.equations import Var, stock_equation
from jax_rnn._compiler.graph import Graph, Node, Ref, ordered
from jax_rnn._compiler.rows import Builder, Rows, Value
from jax_rnn._compiler.shared import Shared, in_order
from jax_rnn._compiler.split import Abilities
from jax_rnn._transforms.flow import Flow
from jax_rnn._transforms.kernel import PerOperand, Results

T = TypeVar("T")


class Core(NamedTuple):
    """The part of a step that stays in the loop."""

    # From a `PerOperand` of lists, with `[*row_shape, width]` for all but the weights, to the
    # lists of the new carry and of the results.
    step: Callable[[PerOperand], tuple[list[jax.Array], list[jax.Array]]]
    types: PerOperand
    row_shape: Shape
    flow: Flow


class Place(NamedTuple):
    """Where an input node's values come from."""

    kind: str  # A field of `PerOperand`, "saved", "d_carry", "d_outputs" or "d_fixed".
    number: int


@dataclasses.dataclass
class Pass:
    """One run through time."""

    graph: Graph
    carry: list[Node]
    new_carry: list[Ref]
    outputs: list[Ref]  # For each step.
    totals: list[Node] = dataclasses.field(default_factory=list)
    saves: list[Node] = dataclasses.field(default_factory=list)
    loads: list[Node] = dataclasses.field(default_factory=list)  # What the forward pass saved.

    def nodes(self) -> list[Node]:
        """All that it needs, in order."""
        results = [ref.node for ref in (*self.new_carry, *self.outputs)]
        return ordered([*results, *self.totals, *self.saves], set(self.loads).__contains__)

    def inputs_of(self, node: Node) -> tuple[Ref, ...]:
        """The node's inputs, unless this pass reads it from memory."""
        return () if node in self.loads else node.inputs

    def uses(self) -> collections.Counter[Node]:
        """How often each node is read."""
        refs = [ref for node in self.nodes() for ref in self.inputs_of(node)]
        nodes = [ref.node for ref in (*refs, *self.new_carry, *self.outputs)]
        return collections.Counter([*nodes, *self.saves])

    def sort(self) -> tuple[list[Node], set[Node], set[Node]]:
        """The nodes, those that this pass's carry reaches, and those that it needs."""
        nodes, reached = self.nodes(), set(self.carry)
        for node in nodes:
            if any(ref.node in reached for ref in self.inputs_of(node)):
                reached.add(node)
        needed = ordered((ref.node for ref in self.new_carry), set(self.loads).__contains__)
        return nodes, reached, set(needed)


class Training(NamedTuple):
    """Both passes of a gradient.

    The backward pass carries those cotangents of the carry that are not zero, then the gradients of
    the fixed values that move. Its outputs are the gradients of the inputs that move.
    """

    forward: Pass
    backward: Pass
    weight_gradients: list[Shared]  # Of the weights that move.


def _trace(
    function: Callable[..., PyTree],
    types: dict[str, list[PyTree]],
    rows: Shape,
    abilities: Abilities,
) -> tuple[Builder, dict[str, list[Node]], PyTree]:
    """Runs `function(arrays by kind)` on a graph. Returns its inputs too."""
    closed, result_types = jax.make_jaxpr(function, return_shape=True)(types)
    if has_tracers(closed.consts):
        raise Unsupported("a custom rule closes over a traced value")
    builder, arguments = Builder(rows, abilities.accepts), list(map(Var, closed.in_avals))
    places = jax.tree.leaves(
        {kind: [Place(kind, n) for n in range(len(own))] for kind, own in types.items()},
        is_leaf=lambda leaf: isinstance(leaf, Place),
    )
    known: dict[Var, Value] = {}
    nodes: dict[str, list[Node]] = collections.defaultdict(list)
    for var, place in zip(arguments, places, strict=True):
        shape, dtype = var.aval.shape, var.aval.dtype
        if place.kind == "weights":
            known[var] = Shared(shape, dtype, leaf=place.number)
        else:
            known[var] = value = builder.input(place, shape, dtype, tuple(range(len(rows))))
            nodes[place.kind].append(builder.graph.gather(value.columns).node)
            nodes[place.kind][-1].varies = place.kind in ("carry", "d_carry")
    steps, results = equations.flatten(closed, arguments, keep_rules=False)
    steps, results = equations.without_repeats(steps, results)
    values = rules.run(builder, steps, known, results, abilities.maps)
    return builder, nodes, jax.tree.unflatten(jax.tree.structure(result_types), values)


def _refs(builder: Builder, values: Sequence[Value]) -> list[Ref]:
    axes = tuple(range(len(builder.batch_shape)))
    return [builder.graph.gather(builder.as_rows(value, axes).columns) for value in values]


def _with_rows(core: Core) -> Core:
    """With no batch axis, a sum over rows could not be told from any other, so it is given one."""
    if core.row_shape:
        return core
    rows = jax.tree.map(lambda aval: aval.update(shape=(2, *aval.shape)), core.types[1:])
    step = jax.vmap(core.step, [PerOperand(None, 0, 0, 0)])
    return Core(step, PerOperand(core.types.weights, *rows), (2,), core.flow)


def inference(core: Core, abilities: Abilities) -> Pass:
    """The forward pass that saves nothing."""
    step, types, rows, _ = _with_rows(core)
    builder, nodes, (carry, outputs) = _trace(
        lambda arrays: step(PerOperand(**arrays)), types._asdict(), rows, abilities
    )
    return Pass(builder.graph, nodes["carry"], _refs(builder, carry), _refs(builder, outputs))


def training(
    core: Core, moving: PerOperand, possible: Results, used: Results, abilities: Abilities
) -> Training:
    """Differentiates the step before it is flattened, so that custom rules keep their meaning.

    Args:
        core: The step.
        moving: Which operands have tangents.
        possible: Which results have tangents. What the forward pass saves serves all of them,
            since it runs before JAX knows which the loss uses.
        used: Which of those have cotangents.
        abilities: The emitter's.
    """
    step, types, rows, _ = _with_rows(core)

    def both_passes(arrays: dict[str, list[jax.Array]]) -> PyTree:
        try:
            results, gradients = _differentiate(step, arrays, moving, possible)
            if used == possible:
                return results, gradients, gradients
            return results, gradients, _differentiate(step, arrays, moving, used)[1]
        except Exception as error:  # A user's rule may refuse what the scan never asks of it.
            cause = str(error).partition("\n")[0]
            raise Unsupported(f"the whole step cannot be differentiated: {cause}") from error

    d_carry, d_outputs = map(list, _result_types(step, types))
    all_types = {**types._asdict(), "d_carry": d_carry, "d_outputs": d_outputs}
    builder, nodes, traced = _trace(both_passes, all_types, rows, abilities)
    (carry, outputs), of_possible, of_used = traced
    forward = Pass(builder.graph, nodes["carry"], _refs(builder, carry), _refs(builder, outputs))
    backward = _backward(builder, nodes["d_carry"], of_possible, moving, possible)
    cotangents = {*backward.carry, *nodes["d_outputs"]}
    forward.saves = _cheapest_to_save(backward, cotangents, set(nodes["carry"]))
    if used != possible:
        backward = _backward(builder, nodes["d_carry"], of_used, moving, used)
    backward.loads = forward.saves
    if set(backward.nodes()) & set(nodes["carry"]) - set(backward.loads):
        raise Unsupported("the gradient of some outputs needs more than that of all")
    return Training(forward, backward, of_used.weights)


def _differentiate(
    step: Callable[[PerOperand], PyTree],
    arrays: dict[str, list[jax.Array]],
    moving: PerOperand,
    used: Results,
) -> tuple[PyTree, PerOperand]:
    """The step's results, and the gradients of the operands that move."""

    def of_moving(parts: PerOperand) -> PyTree:
        given = {kind: iter(part) for kind, part in parts._asdict().items()}

        def merged(kind: str, flags: tuple[bool, ...]) -> list[jax.Array]:
            pairs = zip(arrays[kind], flags, strict=True)
            return [next(given[kind]) if moves else array for array, moves in pairs]

        results = step(PerOperand(*map(merged, PerOperand._fields, moving)))
        return _flagged(results, used), results

    parts = PerOperand(*_flagged([arrays[kind] for kind in PerOperand._fields], moving))
    _, pull_back, results = jax.vjp(of_moving, parts, has_aux=True)
    return results, pull_back(_flagged((arrays["d_carry"], arrays["d_outputs"]), used))[0]


def _flagged(lists: Iterable[list[T]], flags: Iterable[Sequence[bool]]) -> list[list[T]]:
    return [list(itertools.compress(*pair)) for pair in zip(lists, flags, strict=True)]


def _backward(
    builder: Builder, d_carry: list[Node], gradients: PerOperand, moving: PerOperand, used: Results
) -> Pass:
    graph = builder.graph
    if any(isinstance(g, Rows) or not (g.is_total or g.literal == 0) for g in gradients.weights):
        raise Unsupported("a weight's gradient is not a sum over the rows")
    carried = list(itertools.compress(d_carry, used.carry))
    is_carried = itertools.compress(used.carry, moving.carry)
    new_carried = _refs(builder, list(itertools.compress(gradients.carry, is_carried)))
    for number, ref in enumerate(_refs(builder, gradients.fixed)):
        so_far = graph.add("input", [], ref.width, ref.node.dtype, Place("d_fixed", number))
        terms = [graph.columns(so_far.whole), graph.columns(ref)]
        carried.append(so_far)
        new_carried.append(
            graph.gather(builder.map(stock_equation(jax.lax.add), terms, so_far.dtype))
        )
    parts = in_order(gradients.weights, lambda value: value.inputs)
    totals = list(dict.fromkeys(value.leaf for value in parts if isinstance(value.leaf, Node)))
    backward = Pass(graph, carried, new_carried, _refs(builder, gradients.inputs), totals)
    _narrow_products(backward, graph)
    return backward


def _result_types(step: Callable[..., PyTree], types: PerOperand) -> PyTree:
    closed, shapes = jax.make_jaxpr(step, return_shape=True)(types)
    return jax.tree.unflatten(jax.tree.structure(shapes), closed.out_avals)


def _narrow_products(backward: Pass, graph: Graph) -> None:
    """Drops the columns that nothing reads, such as those for x in the gradient of `[x, h] @ w`."""
    nodes = backward.nodes()
    used: dict[Node, list[int]] = collections.defaultdict(list)
    for ref in (*backward.new_carry, *backward.outputs, *(r for n in nodes for r in n.inputs)):
        used[ref.node] += [ref.start, ref.start + (1 if ref.repeated else ref.width)]
    narrowed: dict[Node, tuple[Node, int]] = {}
    reached = {node for node in nodes if node.op == "input" and node.detail.kind.startswith("d_")}
    for node in nodes:
        if any(ref.node in reached for ref in node.inputs):
            reached.add(node)
        if (
            node.op == "product"
            and node in reached
            and node.detail.blocks == 1
            and np.ptp(used[node]) < node.width
        ):
            columns = range(min(used[node]), max(used[node]))
            matrix = node.detail.part(range(node.detail.depth), columns)
            narrowed[node] = graph.product(node.inputs[0], matrix, node.dtype), -columns.start
    replace(backward, narrowed)


def replace(one: Pass, moved: dict[Node, tuple[Node, int]]) -> None:
    """Makes a pass read some nodes' columns from other nodes, at an offset."""

    def follow(ref: Ref) -> Ref:
        node, offset = moved.get(ref.node, (ref.node, 0))
        return ref._replace(node=node, start=ref.start + offset)

    for node in [*one.nodes(), *(node for node, _ in moved.values())] if moved else ():
        node.inputs = tuple(map(follow, node.inputs))
    one.new_carry, one.outputs = list(map(follow, one.new_carry)), list(map(follow, one.outputs))


def _cheapest_to_save(backward: Pass, cotangents: set[Node], carry: set[Node]) -> list[Node]:
    """The narrowest set of values from which the backward pass gets the rest without a product.

    It is a minimum cut between what cannot be recomputed and what the cotangents meet. Of those
    that tie, it is the one nearest the latter, which leaves the least to recompute.
    """
    nodes = backward.nodes()
    for node in nodes:
        if node.op in ("sum", "outer") or any(ref.node in cotangents for ref in node.inputs):
            cotangents.add(node)
    # Each node is an edge from (node, 0) to (node, 1), as wide as it is. Edges point at the source.
    room: dict[object, dict[object, float]] = collections.defaultdict(dict)

    def connect(later: object, earlier: object, width: float = np.inf) -> None:
        room[later][earlier] = width
        room[earlier].setdefault(later, 0)

    for ref in (*backward.new_carry, *backward.outputs):
        connect("needed", (ref.node, 1))
    for node in nodes:
        for ref in node.inputs:
            connect("needed" if node in cotangents else (node, 0), (ref.node, 1))
        if node not in cotangents:
            connect((node, 1), (node, 0), node.width)
            if node.op == "product" or node in carry:
                connect((node, 0), "lost")
    while True:
        came_from: dict[object, object] = {"needed": None}
        queue: list[object] = ["needed"]
        for here in queue:
            fresh = [to for to, left in room[here].items() if left > 0 and to not in came_from]
            came_from.update(dict.fromkeys(fresh, here))
            queue += fresh
        if "lost" not in came_from:
            cut = [node for node in nodes if (node, 1) in came_from and (node, 0) not in came_from]
            return [node for node in cut if node not in cotangents]
        path: list[object] = ["lost"]
        while (earlier := came_from[path[-1]]) is not None:
            path.append(earlier)
        flow = min(room[a][b] for b, a in itertools.pairwise(path))
        for b, a in itertools.pairwise(path):
            room[a][b] -= flow
            room[b][a] += flow
