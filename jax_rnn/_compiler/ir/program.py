"""A loop's sweeps through time: the forward one, and for a gradient the backward one."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from jax_rnn._compiler.ir.nodes import Node, Ref
from jax_rnn._compiler.ir.order import in_order
from jax_rnn._compiler.ir.shared import Shared, leaves_of


@dataclasses.dataclass(frozen=True)
class Sweep:
    """One run through time.

    A backward sweep is a cell like any other. It carries the cotangents of the carry that are not
    zero, then the gradients of the fixed values. Its outputs are the gradients of the inputs.
    """

    carry: tuple[Node, ...]
    new_carry: tuple[Ref, ...]
    outputs: tuple[Ref, ...]
    saves: tuple[Ref, ...] = ()  # The backward sweep's "saved" inputs.
    weight_gradients: tuple[Shared, ...] = ()  # Functions of the weights and of `totals`.

    @functools.cached_property
    def totals(self) -> list[Node]:
        """The nodes that add up over all rows and steps."""
        return [leaf for leaf in leaves_of(self.weight_gradients) if isinstance(leaf, Node)]

    @property
    def results(self) -> list[Ref]:
        """All that it gives at a step."""
        return [*self.new_carry, *self.outputs, *self.saves, *(t.whole for t in self.totals)]

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """All that the results need, each after its inputs."""
        return needed_for(self.results)

    def uses(self) -> collections.Counter[Node]:
        """How often each node is read."""
        refs = [ref for node in self.nodes for ref in node.inputs]
        return collections.Counter(ref.node for ref in (*refs, *self.results))


class Program(NamedTuple):
    """What the passes work on. Until they have chosen what to save, the sweeps share nodes."""

    forward: Sweep
    backward: Sweep | None = None
    # The backward sweep for cotangents of every result. It decides what is saved, because the
    # forward sweep runs before JAX knows which results the loss uses.
    full_backward: Sweep | None = None

    @property
    def sweeps(self) -> list[Sweep]:
        """Those that it has."""
        return [sweep for sweep in self if sweep is not None]

    def map(self, change: Callable[[Sweep], Sweep]) -> "Program":
        """Changes each sweep."""
        backward, full = (None if sweep is None else change(sweep) for sweep in self[1:])
        return Program(change(self.forward), backward, full)


def needed_for(
    refs: Iterable[Ref], is_given: Callable[[Node], bool] = lambda _: False
) -> list[Node]:
    """The nodes that the references need, each after its inputs. A given node needs none."""

    def inputs_of(node: Node) -> list[Node]:
        return [] if is_given(node) else [ref.node for ref in node.inputs]

    return in_order((ref.node for ref in refs), inputs_of)


def reached_by(sources: Iterable[Node], nodes: Iterable[Node]) -> set[Node]:
    """The sources, and those of the ordered nodes that depend on them."""
    reached = set(sources)
    for node in nodes:
        if any(ref.node in reached for ref in node.inputs):
            reached.add(node)
    return reached
