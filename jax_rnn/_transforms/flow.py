"""Which of a loop's operands reach which of its results, so that zeros stay symbolic.

A zero that is made into an array meets the step's derivatives, and zero times infinity is NaN.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self, TypeAlias

Flags: TypeAlias = tuple[bool, ...]


class Leaf(NamedTuple):
    """One array among a kernel's operands."""

    field: str
    number: int


class Flow(NamedTuple):
    """For each leaf of one step's results, the operands whose tangents reach it."""

    carry: Sequence[frozenset[Leaf]]
    outputs: Sequence[frozenset[Leaf]]

    @classmethod
    def dense(cls, operands: Iterable[Leaf], outputs: int) -> Self:
        """Everything reaches everything."""
        leaves = frozenset(operands)
        return cls([leaves] * sum(leaf.field == "carry" for leaf in leaves), [leaves] * outputs)

    def reached_by(self, moving: Iterable[Leaf]) -> tuple[Flags, Flags]:
        """The leaves of the carry and of the outputs that have tangents at some step."""
        reached = set(moving)
        while True:
            carry = {Leaf("carry", n) for n, sources in enumerate(self.carry) if sources & reached}
            if carry <= reached:
                break
            reached |= carry
        return self.carry_flags(reached), tuple(bool(each & reached) for each in self.outputs)

    def needed_for(self, carry: Flags, outputs: Flags) -> set[Leaf]:
        """The operands whose tangents reach these results, over any number of steps."""
        pending = [Leaf("carry", number) for number, is_used in enumerate(carry) if is_used]
        for sources, is_used in zip(self.outputs, outputs, strict=True):
            if is_used:
                pending += sources
        needed = set()
        while pending:
            leaf = pending.pop()
            if leaf not in needed and leaf.field == "carry":
                pending += self.carry[leaf.number]
            needed.add(leaf)
        return needed

    def carry_flags(self, leaves: set[Leaf]) -> Flags:
        """Which leaves of the carry are among these."""
        return tuple(Leaf("carry", number) in leaves for number in range(len(self.carry)))
