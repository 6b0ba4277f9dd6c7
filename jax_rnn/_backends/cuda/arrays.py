"""The arrays that a kernel takes and gives, in the order of its arguments."""

import enum
from typing import NamedTuple

from jax_rnn._backends.cuda.planes import Carried, Loaded, LookedUp, Product, Step, of_origin
from jax_rnn._compiler.ir import nodes as ir
from jax_rnn._compiler.ir.nodes import Node, Ref

MOST_ARRAYS = 120  # As in ffi/cuda/kernel/arguments.h.


class Extent(enum.IntEnum):
    """What an array has one vector for. As in ffi/cuda/handlers.cc."""

    ONCE = 0
    SET = 1
    ROW = 2
    STEP = 3
    TEAM = 4


def extent_of(node: Node) -> Extent:
    """Of the array that holds a node which the kernel loads."""
    match node.op:
        case ir.Vector():
            return Extent.SET
        case ir.Input("carry" | "d_carry" | "fixed" | "d_fixed"):
            return Extent.ROW
    return Extent.STEP


class Arrays(NamedTuple):
    """The operands are the first three, and the results the rest. After them comes the mail."""

    read: list[Node]
    weights: list[Product]
    places: list[LookedUp]
    final: list[Node]
    written: list[Ref]

    def number(self, field: str, entry: object) -> int:
        """Of the kernel's argument."""
        earlier = self._fields[: self._fields.index(field)]
        return sum(len(getattr(self, each)) for each in earlier) + getattr(self, field).index(entry)

    @property
    def mail(self) -> int:
        """The number of the last argument."""
        return sum(len(getattr(self, field)) for field in self._fields)


def arrays_of(step: Step) -> Arrays:
    """Each once."""
    carry = [origin.ref.node for origin in of_origin(step.carry, Carried).values()]
    loaded = [origin.ref.node for origin in of_origin(step.planes, Loaded).values()]
    return Arrays(
        list(dict.fromkeys([*carry, *loaded])),
        step.products,
        list(of_origin(step.planes, LookedUp).values()),
        list(dict.fromkeys(carry)),
        list(dict.fromkeys(store.written for store in step.stores)),
    )
